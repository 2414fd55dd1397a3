// What a draft would change: in the file, and in stored history.

import { h } from "../dom.js";
import { counted, number } from "../format.js";
import { badge, empty, facts, table, time, traceUrl, verdictBadge } from "../parts.js";

const DIFF_TONES = { "+": ".good", "-": ".bad", "@": ".plain" };

export function diffView(lines) {
  return h(
    "pre.code.diff",
    lines.map((line) => h(`div${DIFF_TONES[line[0]] ?? ""}`, line)),
  );
}

/** The numbers of the draft's lines that the diff adds. */
export function addedLines(diff) {
  let line = 0;
  return diff.flatMap((text) => {
    if (text.startsWith("@@")) line = Number(text.match(/\+(\d+)/)[1]) - 1;
    else if (!text.startsWith("-")) line += 1;
    return text.startsWith("+") ? [line] : [];
  });
}

const CHANGES = [
  { title: "Time", width: "150px", cell: (change) => time(new Date(change.time / 1000).toISOString()) },
  {
    title: "Step",
    kind: ".lead",
    cell: (change) =>
      h("a.title.clip", { href: traceUrl(change.trace_id, change.seq) }, change.tool || change.kind),
  },
  {
    title: "Verdict",
    width: "260px",
    cell: (change) =>
      h(
        "div.row",
        verdictBadge(change.verdict_before),
        change.verdict_after === change.verdict_before
          ? h("span.muted", "as before")
          : ["→", verdictBadge(change.verdict_after)],
      ),
  },
  {
    title: "Because",
    cell: (change) => [
      change.fires.map((name) => h("p.clip", `${name} would fire`)),
      change.stops.map((name) => h("p.clip.muted", `${name} would not fire`)),
    ],
  },
];

const OTHER_AGENTS =
  "No rule here allows some of these calls. If their agents use another policy file, choose one agent and run again.";

export function backtestView(report) {
  if (!report.traces) return empty("clock", "No traces in this period");
  const tile = (label, value) => h("div.tile", h("span.muted", label), h("strong", number(value)));
  const policies = [...new Set([...Object.keys(report.violations), ...Object.keys(report.unevaluated)])];
  const counts = (name) => [
    counted(Object.hasOwn(report.violations, name) ? report.violations[name] : 0, "violation"),
    Object.hasOwn(report.unevaluated, name) && `, ${number(report.unevaluated[name])} not evaluable`,
  ];
  const left = report.changed - report.changes.length;
  return [
    h(
      "div.tiles",
      tile("Calls replayed", report.actions),
      tile("Steps that change", report.changed),
      tile("Newly blocked", report.newly_blocked),
      tile("Newly allowed", report.newly_allowed),
    ),
    Object.hasOwn(report.violations, "execproof.not_allowed") &&
      h("div.card-body", h("p.notice.plain", OTHER_AGENTS)),
    policies.length > 0 && h("div.card-body", facts(policies.map((name) => [name, counts(name)]))),
    report.changes.length > 0 && table(CHANGES, report.changes),
    h(
      "div.card-foot",
      `${counted(report.traces, "trace")} replayed, with counters from zero. An imported step is reported and never blocked.`,
      report.erased > 0 && ` ${counted(report.erased, "erased step")} left out.`,
      left > 0 && ` ${number(left)} more changes are not listed.`,
    ),
  ];
}

const SAVES = [
  { title: "Saved", width: "150px", cell: (save) => time(save.time) },
  { title: "By", width: "20%", cell: (save) => h("p.clip", save.by) },
  {
    title: "Comment",
    kind: ".lead",
    cell: (save) => h("p.wrap", !save.saved && badge("bad", "Not written"), save.comment),
  },
  {
    title: "Version",
    width: "120px",
    cell: (save) => h("code", { title: save.after }, save.after.slice(0, 10)),
  },
  { title: "Log entry", width: "100px", kind: ".number.minor", cell: (save) => number(save.log_index) },
];

export function historyView(saves) {
  return saves.length
    ? table(SAVES, saves)
    : empty("clock", "No saves yet", "Each save from this page is recorded in the signed log.");
}
