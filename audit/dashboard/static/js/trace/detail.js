// One step: what it said, and why it got its verdict.

import { h } from "../dom.js";
import { counted, duration, number, sentence } from "../format.js";
import { icon } from "../icons.js";
import { badge, copyButton, facts, jsonTokens, time, verdictBadge, VERDICTS } from "../parts.js";
import { kindIcon, lookOf } from "./tree.js";

const TITLES = new Map([
  ["action", "Parameters"],
  ["observation", "Result"],
  ["start", "User and context"],
]);

function section(title, extra, ...children) {
  return h("section.stack", h("div.row", h("h3", title), h("div.row.push", extra)), children);
}

export function stepDetail(step, partner, node, proof) {
  const pair = [step, partner].filter(Boolean).sort((a, b) => a.seq - b.seq);
  return [
    h(
      "div.card-head",
      kindIcon(node),
      h("h2.wrap", step.tool || lookOf(node).label),
      verdictBadge(step.verdict),
      h("span.muted.small.push", `Step ${step.seq}`),
    ),
    verdict(step),
    pair.map(content),
    section("Proof", null, proof),
    section(
      "Record",
      null,
      facts([
        ["Time", step.flags.includes("untimed") ? "The source gave none" : time(step.time)],
        [
          "Took",
          partner && !step.flags.includes("untimed") && duration(Math.abs(node.partner.offset - node.offset)),
        ],
        ["Agent", step.agent],
        ["User", step.user_id],
        ["Session", step.session],
      ]),
      step.detail.text &&
        h("details", h("summary", "The signed detail"), h("pre.code", jsonTokens(step.detail.text))),
    ),
  ];
}

function content(step) {
  const { text, json, bytes, cut } = step.content;
  const title =
    step.flags.includes("failed") && step.kind === "observation"
      ? "Error"
      : (TITLES.get(step.kind) ?? "Content");
  if (step.erased)
    return section(title, null, h("p.notice.plain", "The body was erased. Its hash remains in the trace."));
  if (!text && !TITLES.has(step.kind)) return null;
  return section(
    title,
    copyButton(`Copy the ${title.toLowerCase()}`, text),
    step.flags.includes("digest_only") && h("p.notice.plain", "Only a digest was recorded."),
    h(`pre.code.bounded${json ? "" : ".prose"}`, { tabindex: 0 }, json ? jsonTokens(text) : text),
    cut && h("p.notice.warn", `This is the start of ${number(bytes)} bytes. The proof holds all of them.`),
  );
}

function consequence(step) {
  if (step.flags.includes("blocked"))
    return h(
      "p.notice.bad",
      step.kind === "action" ? "Blocked. The tool did not run." : "Withheld from the caller.",
    );
  if (!step.violations.length) return null;
  return h(
    "p.notice.warn",
    step.flags.includes("imported")
      ? "Reported. An imported step had already happened."
      : "Reported, and not blocked.",
  );
}

function verdict(step) {
  const decisive = step.policies.filter(({ status }) => status === "fired");
  const unexplained = step.violations.filter(
    (found) => !decisive.some((policy) => policy.policy_id === found.policy_id),
  );
  const others = step.policies.filter(
    (policy) => !decisive.includes(policy) && policy.status !== "not targeted",
  );
  const broke = decisive.length + unexplained.length > 0;
  if (!broke && !others.length)
    return (
      step.kind === "action" &&
      !step.erased &&
      section("Verdict", null, h("p.muted", "No policy is on record for this call."))
    );
  return section(
    "Verdict",
    null,
    consequence(step),
    decisive.map(reason),
    unexplained.map((found) => reason({ ...found, status: "fired", evaluations: [] })),
    others.length > 0 &&
      h(
        "details",
        h(
          "summary",
          `${counted(others.length, broke ? "other policy" : "policy", broke ? "other policies" : "policies")} applied`,
        ),
        h("div.stack", others.map(reason)),
      ),
  );
}

function reason({ policy_id, effect, status, description, reason, evaluations, mode }) {
  const fired = status === "fired";
  const tone = fired
    ? (VERDICTS.get(effect)?.tone ?? "bad")
    : ["passed", "permits"].includes(status)
      ? "good"
      : "plain";
  const conditions = evaluations.filter(({ role, outcome }) => role === "condition" || outcome !== "true");
  return h(
    `div.reason.stack.${tone}`,
    h(
      "div",
      h(
        "div.row",
        h("strong.wrap", policy_id),
        fired ? verdictBadge(effect) : badge(tone, sentence(status)),
        mode && mode !== "inline" && badge("plain", sentence(mode)),
      ),
      h("p.muted.wrap", description || (!conditions.length && reason)),
    ),
    conditions.map(evaluation),
  );
}

function evaluation({ source, outcome, values }) {
  const [tone, symbol] =
    outcome === "true" ? ["good", "check"] : outcome === "false" ? ["bad", "cross"] : ["warn", "alert"];
  const read = Object.entries(values).map(([name, value]) =>
    h("p", h("span.muted", name, " = "), jsonTokens(value)),
  );
  return h(
    `div.evaluation.${tone}`,
    icon(symbol),
    h("p", h("span.unseen", outcome === "true" ? "Met: " : "Not met: "), h("code", source)),
    tone === "warn" && h("p.toned", sentence(outcome)),
    read.length > 0 && h("div.values", read),
  );
}
