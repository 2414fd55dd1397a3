import { get, link } from "../api.js";
import { fill, h } from "../dom.js";
import { currentQuery, filterBar, pager, PERIOD } from "../filters.js";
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
  {
    name: "blocked",
    label: "Outcome",
    options: [
      ["true", "Blocked"],
      ["false", "Reported"],
    ],
  },
  PERIOD,
];

function excerpt(text) {
  return h("p.clip.muted.mono", { title: text }, text);
}

/** What a trace declared beyond the user's id and the session. */
function declared(text) {
  try {
    const { user, context } = JSON.parse(text);
    const pairs = Object.entries({ ...context, ...user, id: undefined }).filter(
      ([, value]) => value !== undefined,
    );
    return pairs.map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join(", ");
  } catch {
    return text; // cut short or erased
  }
}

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
    width: "140px",
    cell: (found) =>
      h("div.row", verdictBadge(found.effect), h("span.muted.small", found.blocked ? "blocked" : "reported")),
  },
  {
    title: "Step",
    kind: ".whole",
    cell: (found) => [h("p.clip", found.tool || "Text"), excerpt(found.content)],
  },
  {
    title: "User and context",
    width: "16%",
    cell: (found) => [h("p.clip", found.user_id || found.session), excerpt(declared(found.context))],
  },
  { title: "Agent", width: "10%", cell: (found) => h("p.clip", found.agent) },
];

export function violationsPage(main, signal) {
  const results = h("div.card");
  const state = h("span", { role: "status" });
  const exportLink = h("a.button", { download: true }, icon("download"), "Export CSV");
  const nextLoad = newestOnly(signal);
  const filters = filterBar(FILTERS, "all", signal, load);
  let shown; // the ids on the page
  fill(
    main,
    pageHead("Violations", "One row for each policy that a step broke.", state, exportLink),
    filters.element,
    results,
  );
  load();

  async function load() {
    const signal = nextLoad();
    const { cursor } = currentQuery();
    const read = (brief) => get("/violations", { ...filters.parameters(), cursor, brief }, signal);
    shown = null;
    exportLink.href = link("/api/violations.csv", filters.parameters());
    fill(state, !cursor && badge("good.live", "Live"));
    await show(results, signal, async () => draw(await read()));
    if (cursor) return;
    poll(
      2,
      signal,
      () => update(read),
      () => fill(state, badge("bad.live", "Reconnecting")),
    );
  }

  async function update(read) {
    const { violations } = await read(true);
    if (state.textContent !== "Live") fill(state, badge("good.live", "Live"));
    const known = new Set(shown);
    if (violations.length === shown?.length && violations.every(({ id }) => known.has(id))) return;
    const page = await read();
    const focused = results.contains(document.activeElement) && document.activeElement.href;
    fill(results, draw(page));
    results
      .querySelectorAll("tbody tr")
      .forEach((row, index) => row.classList.toggle("fresh", !known.has(shown[index])));
    [...results.querySelectorAll("a")]
      .find((anchor) => anchor.href === focused)
      ?.focus({ preventScroll: true });
  }

  function draw({ violations, next }) {
    shown = violations.map(({ id }) => id);
    if (violations.length)
      return [
        table(COLUMNS, violations),
        h("div.card-foot", counted(violations.length, "violation"), pager(next)),
      ];
    if (filters.narrowed())
      return empty("search", "No violation matches", h("a", { href: "/violations" }, "Clear the filters"));
    return empty("verified", "No violations", "New ones appear here as they happen.");
  }
}
