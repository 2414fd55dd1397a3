import { get, link } from "../api.js";
import { barChart, legend } from "../chart.js";
import { fill, h, percent } from "../dom.js";
import { filterBar, PERIOD } from "../filters.js";
import { counted, number, relative, sentence } from "../format.js";
import { badge, card, empty, facts, noTraces, pageHead, show, VERDICTS } from "../parts.js";
import { newestOnly } from "../tasks.js";

const CALL_LAYERS = [...VERDICTS].map(([verdict, look]) => ({
  ...look,
  of: (bucket) => bucket[verdict] ?? 0,
}));
const VIOLATION_LAYERS = [
  { label: "Blocked", tone: "bad", of: (bucket) => bucket.violations_blocked ?? 0 },
  {
    label: "Reported",
    tone: "warn",
    of: (bucket) => (bucket.violations ?? 0) - (bucket.violations_blocked ?? 0),
  },
];
const ANCHOR_TONES = { ok: "good", waiting: "plain", failing: "warn", alarm: "bad" };

export function overviewPage(main, signal) {
  const body = h("div.stack.loose");
  const nextLoad = newestOnly(signal);
  const filters = filterBar([PERIOD], "24h", signal, load);
  fill(main, pageHead("Overview", "What your agents did, and what was stopped.", filters.element), body);
  load();

  function load() {
    const signal = nextLoad();
    show(body, signal, async () => {
      const [data, waiting] = await Promise.all([
        get("/overview", filters.parameters(), signal),
        get("/approvals", { limit: 0 }, signal).then(
          ({ count }) => number(count),
          () => "Unknown",
        ),
      ]);
      const period = filters.values();
      return [
        tiles(data.totals, waiting, period),
        data.totals.traces || data.totals.calls ? activity(data, period) : nothing(data),
      ];
    });
  }
}

function tiles(totals, waiting, period) {
  const tile = (label, value, href) => h("a.card.tile", { href }, h("span.muted", label), h("strong", value));
  return h(
    "div.tiles",
    tile("Traces", number(totals.traces), link("/traces", period)),
    tile("Tool calls", number(totals.calls), link("/traces", period)),
    tile("Calls blocked", number(totals.blocked), link("/violations", { ...period, blocked: "true" })),
    tile("Violations", number(totals.violations), link("/violations", period)),
    tile("Waiting for approval", waiting, "/approvals"),
  );
}

function nothing(data) {
  const state = data.log.size
    ? empty("clock", "Nothing in this period", h("a", { href: "/?range=all" }, "Show all time"))
    : noTraces();
  return [h("div.card", state), evidence(data)];
}

function activity(data, period) {
  const chart = (title, layers, path) =>
    card(
      title,
      legend(layers),
      h(
        "div.card-body",
        barChart(title, data.series, data.bucket_seconds, layers, (since, until) =>
          link(path, { since, until }),
        ),
      ),
    );
  return [
    h(
      "div.panels",
      chart("Calls by verdict", CALL_LAYERS, "/traces"),
      chart("Violations", VIOLATION_LAYERS, "/violations"),
    ),
    h(
      "div.panels",
      ranking("Most broken policies", data.policies, "warn", (policy) =>
        link("/violations", { ...period, policy }),
      ),
      ranking("Most called tools", data.tools, "good", (tool) => link("/traces", { ...period, tool })),
      evidence(data),
    ),
  ];
}

function ranking(title, items, tone, urlOf) {
  const part = (tone, count) => h(`i.${tone}`, { style: { width: percent(count, items[0].count) } });
  const row = ({ name, count, blocked }) =>
    h(
      "a",
      { href: urlOf(name) },
      h("span.mono.clip", name),
      h("span.number.small", blocked > 0 && h("span.muted", `${number(blocked)} blocked of `), number(count)),
      h("span.meter", part("bad", blocked), part(tone, count - blocked)),
    );
  return card(
    title,
    null,
    items.length ? h("div.card-body.stack.ranking", items.map(row)) : empty("check", "None in this period"),
  );
}

function evidence({ log, anchors }) {
  const anchor = ({ name, kind, state, time, size, reference, error }) =>
    h(
      "div.stack.tight",
      h(
        "div.row",
        h("strong", name),
        h("span.muted", kind),
        h("span.push", badge(ANCHOR_TONES[state], sentence(state))),
      ),
      facts([
        ["Last anchor", time && relative(time)],
        ["Covers", size > 0 && counted(size, "entry", "entries")],
        ["Reference", reference && h("code", reference)],
      ]),
      error && h("p.notice.bad", error),
    );
  const none = [
    "No anchor is set, so only your own keys vouch for the log. Add one with ",
    h("code", "execproof anchor add"),
    ".",
  ];
  return card(
    "Log and anchors",
    null,
    h(
      "div.card-body.stack.loose",
      facts([
        ["Log", counted(log.size, "entry", "entries")],
        ["Last signed", log.signed && relative(log.signed)],
      ]),
      anchors.length ? anchors.map(anchor) : h("p.notice.plain", none),
    ),
  );
}
