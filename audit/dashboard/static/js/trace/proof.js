// The server's verification, link by link from a step to its anchors.

import { h } from "../dom.js";
import { counted, moment, number, sentence } from "../format.js";
import { icon } from "../icons.js";
import { badge } from "../parts.js";

export function verificationBadge({ status, level, meaning, pending, faults = {} }) {
  if (status === "failed") return badge("bad", icon("broken"), "Verification failed");
  if (status === "pending") return badge("wait", icon("clock"), `${counted(pending, "step")} not yet sealed`);
  return h(
    "span.row",
    badge("good", { title: meaning }, icon("verified"), `Verified: ${level}`),
    Object.entries(faults).map(([name, text]) => badge("warn", { title: sentence(text) }, sentence(name))),
  );
}

function chainLink(tone, title, ...children) {
  return h(
    `li.${tone}`,
    icon({ good: "done", bad: "broken" }[tone] ?? "circle"),
    h("strong", title),
    children,
  );
}

function hash(label, value) {
  return h("p.wrap.muted", `${label} `, h("code", value));
}

function inclusion(hashes) {
  return (
    hashes.length > 0 &&
    h(
      "details",
      h("summary", `Inclusion proof, ${counted(hashes.length, "hash", "hashes")}`),
      h("pre.code", hashes.join("\n")),
    )
  );
}

function anchorLink({ anchor, kind, time, reference, meaning }) {
  return chainLink(
    "good",
    `Anchored at ${anchor}${time ? `, ${moment(time)}` : ""}`,
    reference && hash(kind, reference),
    h("p.muted", meaning),
  );
}

export function proofChain(found, step) {
  const own = hash("Hash", step.hash);
  if (found.status === "failed")
    return h("ol.chain", chainLink("bad", "The trace does not verify", h("p.wrap", found.error), own));
  if (!found.step)
    return h(
      "ol.chain",
      chainLink("wait", "Not yet sealed", h("p.muted", "A trace is sealed when it ends or goes idle."), own),
    );
  if (found.step.hash !== step.hash)
    return h("ol.chain", chainLink("bad", "The step changed while it was read", own));
  const { seal, log, checkpoint, anchors } = found;
  const verdict = {
    recomputed: "Its verdict was recomputed from the policy.",
    "not recomputable": "Its verdict cannot be recomputed: an input is masked, erased or elsewhere.",
  };
  return h(
    "ol.chain",
    chainLink("good", "Signed by an enrolled writer", own, h("p.muted", verdict[found.step.verdict])),
    chainLink(
      "good",
      `In the trace's seal of ${counted(seal.size, "step")}`,
      hash("Root", seal.root),
      Object.values(found.faults).map((fault) => h("p.warn.toned", `${sentence(fault)}.`)),
      inclusion(found.step.proof),
    ),
    chainLink(
      "good",
      `In the log as entry ${number(log.index)}, ${moment(seal.logged)}`,
      inclusion(log.proof),
      h(
        "details",
        h("summary", `Signed checkpoint of ${counted(checkpoint.size, "entry", "entries")}`),
        h("pre.code", checkpoint.note),
      ),
    ),
    anchors.length
      ? anchors.map(anchorLink)
      : chainLink("plain", "Not anchored", h("p.muted", found.meaning)),
  );
}
