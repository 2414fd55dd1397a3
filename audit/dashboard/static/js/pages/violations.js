import { get, link } from "../api.js";
import { fill, h } from "../dom.js";
import { currentQuery, filterBar, pager } from "../filters.js";
import { counted } from "../format.js";
import { icon } from "../icons.js";
import { badge, empty, pageHead, show, table, time, traceUrl, verdictBadge } from "../parts.js";
import { newestOnly, poll } from "../tasks.js";

const FILTERS = [
  { name: "policy", label: "Policy", names: "policies" },
  { name: "tool", label: "Tool", names: "tools" },
  { name: "agent", label: "Agent", names: "agents" },
  { name: "user", label: "User" },
  { name: "session", label: "Session" },
  { name: "blocked", label: "Outcome", options: [["true", "Blocked"], ["false", "Reported"]] },
];

const COLUMNS = [
  { title: "Time", width: "150px", cell: (found) => time(found.time) },
  {
    title: "Policy",
    kind: ".lead",
    cell: (found) => [
      h("a.title.clip", { href: traceUrl(found.trace_id, found.seq) }, found.policy_id),
      h("p.clip.muted", { title: found.reason }, found.reason),
    ],
  },
  {
    title: "Outcome",
    width: "170px",
    cell: (found) => h("div.row", verdictBadge(found.effect), h("span.muted.small", found.blocked ? "blocked" : "reported")),
  },
  { title: "Tool and agent", width: "20%", cell: (found) => [h("p.clip.mono", found.tool), h("p.clip.muted", found.agent)] },
  { title: "User and session", width: "15%", cell: (found) => [h("p.clip", found.user_id), h("p.clip.muted.small", found.session)] },
];

export function violationsPage(main, signal) {
  const results = h("div.card");
  const state = h("span", { role: "status" });
  const exportLink = h("a.button", { download: true }, icon("download"), "Export CSV");
  const nextLoad = newestOnly(signal);
  const filters = filterBar(FILTERS, "all", signal, load);
  let shown = [];
  fill(main, pageHead("Violations", "One row for each policy that a step broke.", state, exportLink), filters.element, results);
  load();

  async function load() {
    const signal = nextLoad();
    const { cursor } = currentQuery();
    const read = () => get("/violations", { ...filters.parameters(), cursor }, signal);
    exportLink.href = link("/api/violations.csv", filters.parameters());
    fill(state, !cursor && badge("good.live", "Live"));
    await show(results, signal, async () => draw(await read()));
    if (cursor) return;
    poll(2, signal, async () => update(await read()), () => fill(state, badge("bad.live", "Reconnecting")));
  }

  function update(page) {
    if (state.textContent !== "Live") fill(state, badge("good.live", "Live"));
    const known = new Set(shown);
    if (page.violations.length === known.size && page.violations.every(({ id }) => known.has(id))) return;
    const focused = results.contains(document.activeElement) && document.activeElement.href;
    fill(results, draw(page));
    results.querySelectorAll("tbody tr").forEach((row, index) => row.classList.toggle("fresh", !known.has(shown[index])));
    [...results.querySelectorAll("a")].find((anchor) => anchor.href === focused)?.focus({ preventScroll: true });
  }

  function draw({ violations, next }) {
    shown = violations.map(({ id }) => id);
    if (violations.length) return [table(COLUMNS, violations), h("div.card-foot", counted(violations.length, "violation"), pager(next))];
    if (filters.narrowed()) return empty("search", "No violation matches", h("a", { href: "/violations" }, "Clear the filters"));
    return empty("verified", "No violations", "New ones appear here as they happen.");
  }
}
