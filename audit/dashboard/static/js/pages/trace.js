import { download, get, link } from "../api.js";
import { fill, h } from "../dom.js";
import { currentQuery } from "../filters.js";
import { counted, duration, number } from "../format.js";
import { icon } from "../icons.js";
import { actionButton, badge, copyButton, failure, loading, segments, show, time } from "../parts.js";
import { newestOnly, poll, sleep } from "../tasks.js";
import { stepDetail } from "../trace/detail.js";
import { stepList } from "../trace/list.js";
import { proofChain, verificationBadge } from "../trace/proof.js";
import { buildTree, isNotable } from "../trace/tree.js";

const VIEWS = [
  ["tree", "Tree"],
  ["timeline", "Timeline"],
];

async function readTrace(id, signal) {
  const trace = await get(`/traces/${id}`, {}, signal);
  for (let start = trace.next; start;) {
    const page = await get(`/traces/${id}`, { start }, signal);
    trace.steps = trace.steps.concat(page.steps);
    start = page.next;
  }
  return trace;
}

export async function tracePage(main, signal, id) {
  fill(main, h("div.card", loading()));
  const trace = await readTrace(id, signal);
  const path = `/traces/${trace.trace_id}`;
  const query = currentQuery();
  const tree = buildTree(trace.steps);
  const mark = h("span", { role: "status" }, badge("plain", icon("shield"), "Verifying"));
  const growth = h("span");
  const alarm = h("p.notice.bad", { role: "alert" });
  const detail = h("div.detail", { tabindex: 0, role: "region", "aria-label": "The selected step" });
  const nextStep = newestOnly(signal);
  let view = query.view === "timeline" ? "timeline" : "tree";
  let selected;
  let unfinished = false;

  const list = stepList(tree, signal, open, () => detail.focus());
  const find = h("input", {
    type: "search",
    "aria-label": "Filter the steps",
    placeholder: "Filter steps",
    oninput: arrange,
  });
  const notable = tree.nodes.filter(isNotable);
  const nextNotable = () => list.select(notable.find((node) => node.seq > selected.seq) ?? notable[0]);
  const toolbar = h(
    "div.card-head",
    segments("View", VIEWS, view, (chosen) => {
      view = chosen;
      arrange();
    }),
    find,
    notable.length > 0 &&
      h(
        "button.button",
        { "aria-label": "Next violation", onclick: nextNotable },
        icon("alert"),
        h("span.roomy", "Next violation"),
      ),
  );
  document.title = `Trace ${trace.trace_id.slice(0, 8)} · execproof`;
  fill(
    main,
    heading(trace, path, [mark, growth]),
    summary(trace, tree),
    alarm,
    h("div.trace", h("div.card", toolbar, list.element), h("div.card", detail)),
  );
  list.arrange(view, "");
  const asked = tree.nodes.find((node) => String(node.seq) === query.step);
  const first = asked ?? notable[0] ?? tree.nodes[1] ?? tree.nodes[0];
  if (!first) return verify(undefined, signal);
  list.select(first);
  list.element.focus({ preventScroll: true });
  poll(3, signal, follow);

  async function follow() {
    if (!unfinished) return;
    const { events } = await get(path, { start: trace.events }, signal);
    if (events > trace.events)
      fill(
        growth,
        h(
          "a.button",
          { href: location.pathname + location.search },
          `Show ${counted(events - trace.events, "new step")}`,
        ),
      );
    else if (mark.querySelector(".wait") && (await verify(undefined, signal)).status !== "pending")
      open(selected);
  }

  function arrange() {
    list.arrange(view, find.value.trim());
    remember();
  }

  function remember() {
    history.replaceState(null, "", link(path, { step: selected?.seq, view: view !== "tree" && view }));
  }

  async function verify(step, signal) {
    const found = await get(`${path}/verification`, { step }, signal);
    fill(mark, verificationBadge(found));
    fill(alarm, found.error && `This trace does not match its evidence: ${found.error}`);
    unfinished = found.status === "pending" || "unfinished" in (found.faults ?? {});
    return found;
  }

  async function open(node) {
    const signal = nextStep();
    const held = Boolean(selected);
    selected = node;
    if (held) await sleep(80, signal); // an arrow key may be held down
    remember();
    const proof = h("div");
    const read = (step) => step && get(`${path}/steps/${step.seq}`, {}, signal);
    let step;
    await show(detail, signal, async () => {
      let partner;
      [step, partner] = await Promise.all([read(node), read(node.partner)]);
      return stepDetail(step, partner, node, proof);
    });
    detail.scrollTop = 0;
    fill(proof, loading());
    try {
      if (held) await sleep(150, signal);
      const found = await verify(node.seq, signal);
      if (step) fill(proof, proofChain(found, step));
    } catch (error) {
      if (signal.aborted) return;
      fill(mark, badge("warn", icon("shield"), "Could not verify"));
      fill(
        proof,
        failure(error, () => open(node)),
      );
    }
  }
}

function heading(trace, path, mark) {
  const save = (kind, label, file) => actionButton(kind, [icon("download"), label], () => download(file));
  return h(
    "div.page-head",
    h(
      "div.row",
      h(
        "h1",
        h("a.muted", { href: "/traces" }, "Traces"),
        h("span.muted", " / "),
        trace.trace_id.slice(0, 8),
      ),
      copyButton("Copy the trace's id", trace.trace_id),
      mark,
      trace.steps[0]?.flags.includes("imported") &&
        badge("plain", { title: "Recorded after the fact, so nothing was blocked." }, "Imported"),
    ),
    h(
      "div.row",
      save("", "Trust file", "/trust"),
      save("", "Report", `${path}/report`),
      save(".primary", "Proof", `${path}/proof`),
    ),
  );
}

function summary(trace, tree) {
  const searchFor = (name, value) =>
    value && h("a", { href: link("/traces", { [name]: value }), title: value }, value);
  const pairs = [
    ["Started", time(trace.started)],
    ["Took", tree.timed && duration(tree.seconds)],
    ["Agent", searchFor("agent", trace.agent)],
    ["User", searchFor("user", trace.user_id)],
    ["Session", searchFor("session", trace.session)],
    ["Steps", number(trace.steps.length)],
    ["Violations", number(trace.steps.reduce((sum, step) => sum + step.violations.length, 0))],
  ];
  return h(
    "dl.trace-facts",
    pairs.map(([name, value]) => value && h("div", h("dt", name), h("dd.clip", value))),
  );
}
