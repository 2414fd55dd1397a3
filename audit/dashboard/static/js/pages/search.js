import { get, link } from "../api.js";
import { fill, h } from "../dom.js";
import { currentQuery, filterBar, pager, PERIOD } from "../filters.js";
import { counted, duration, moment, number } from "../format.js";
import { badge, empty, failure, loading, noTraces, pageHead, table, time, traceUrl, VERDICTS } from "../parts.js";
import { newestOnly } from "../tasks.js";

const PAGE = 25;
const WHOLE_ID = /^[0-9a-f]{32}$/i;
const SHORT_ID = /^[0-9a-f]{8,31}$/i; // as pages show it; an order's number may look the same
const FILTERS = [
  { name: "text", label: "Text", placeholder: "Any text, or a trace id", wide: true },
  { name: "inside_words", label: "Inside words", check: true },
  PERIOD,
  { name: "user", label: "User" },
  { name: "session", label: "Session" },
  { name: "agent", label: "Agent", names: "agents" },
  { name: "tool", label: "Tool", names: "tools" },
  { name: "verdict", label: "Verdict", options: [...VERDICTS].map(([value, { label }]) => [value, label]) },
  { name: "violations", label: "With violations", check: true },
];

export function searchPage(main, signal) {
  const results = h("div.card");
  const nextLoad = newestOnly(signal);
  const filters = filterBar(FILTERS, "all", signal, load);
  fill(main, pageHead("Traces", "Every recorded run, newest first."), filters.element, results);
  load();

  // The server answers quickly with what it has found so far, so a rare match takes several requests.
  async function load() {
    const signal = nextLoad();
    const parameters = filters.parameters();
    const traces = [];
    let page = { next: currentQuery().cursor };
    fill(results, loading());
    try {
      if (await openById(WHOLE_ID, parameters.text, signal)) return;
      do {
        page = await get(
          "/traces",
          { ...parameters, cursor: page.next, limit: PAGE - traces.length },
          signal,
        );
        traces.push(...page.traces);
        if (traces.length === PAGE) page.searched_to = null;
        draw(traces, page, parameters.text, page.traces.length > 0);
      } while (page.searched_to);
      if (traces.length || !parameters.text || currentQuery().cursor) return;
      if (await openById(SHORT_ID, parameters.text, signal)) return;
      if (!parameters.inside_words) await lookInsideWords();
    } catch (error) {
      if (!signal.aborted) fill(results, failure(error, load));
    }
  }

  // It reads all text, so it is for this search only: the next one uses the index again.
  function lookInsideWords() {
    const { text, inside_words } = filters.element.elements;
    inside_words.checked = true;
    text.addEventListener("input", () => (inside_words.checked = false), { once: true });
    history.replaceState(null, "", link("/traces", { ...currentQuery(), inside_words: "true" }));
    return load();
  }

  async function openById(shape, text, signal) {
    const found = shape.test(text) && (await get(`/traces/${text}`, {}, signal).catch(() => null));
    signal.throwIfAborted();
    if (!found) return false;
    history.replaceState(null, "", traceUrl(found.trace_id));
    dispatchEvent(new PopStateEvent("popstate"));
    return true;
  }

  function draw(traces, page, text, grown) {
    const status = page.searched_to
      ? `Still searching, now at ${moment(page.searched_to)}`
      : counted(traces.length, "trace");
    const foot = h(
      "div.card-foot",
      h("span", { role: "status" }, status),
      !page.searched_to && pager(page.next),
    );
    if (traces.length && !grown) results.lastChild.replaceWith(foot);
    else if (traces.length) fill(results, table(columns(text), traces), foot);
    else if (page.searched_to) fill(results, loading(), foot);
    else if (filters.narrowed())
      fill(results, empty("search", "No trace matches", h("a", { href: "/traces" }, "Clear the filters")));
    else fill(results, noTraces());
  }
}

function highlighted(excerpt, text) {
  const at = excerpt.toLowerCase().indexOf(text.toLowerCase());
  return at < 0
    ? excerpt
    : [excerpt.slice(0, at), h("mark", excerpt.slice(at, at + text.length)), excerpt.slice(at + text.length)];
}

function columns(text) {
  const summary = (trace) => [
    h(
      "a.title.clip",
      { href: traceUrl(trace.trace_id, trace.step) },
      trace.instruction || (trace.erased ? "(erased)" : trace.tools[0]) || trace.trace_id,
    ),
    trace.excerpt
      ? h("p.clip.muted", highlighted(trace.excerpt, text))
      : h(
          "p.clip.muted.mono",
          [trace.trace_id.slice(0, 8), trace.tools.join(", ")].filter(Boolean).join(" · "),
        ),
  ];
  const outcome = ({ blocked, violations }) =>
    h(
      "div.row",
      blocked > 0 && badge("bad", `${number(blocked)} blocked`),
      violations > blocked && badge("warn", counted(violations, "violation")),
      !blocked && !violations && h("span.muted", "No violation"),
    );
  const started = (trace) => [
    time(trace.started),
    h("p.muted.small", trace.imported ? "imported" : duration(trace.seconds)),
  ];
  return [
    { title: "Started", width: "150px", cell: started },
    { title: "Trace", kind: ".lead", cell: summary },
    { title: "Agent", width: "12%", cell: (trace) => h("p.clip", trace.agent) },
    {
      title: "User and session",
      width: "15%",
      cell: (trace) => [h("p.clip", trace.user_id), h("p.clip.muted.small", trace.session)],
    },
    { title: "Calls", width: "64px", kind: ".number.minor", cell: (trace) => number(trace.calls) },
    { title: "Outcome", width: "140px", cell: outcome },
  ];
}
