// A bar of filters whose state is the page's URL, so that any view can be shared.

import { link, suggest } from "./api.js";
import { h } from "./dom.js";
import { field, offer, select } from "./parts.js";

export const RANGES = [
  ["1h", "Last hour", 1],
  ["24h", "Last 24 hours", 24],
  ["7d", "Last 7 days", 7 * 24],
  ["30d", "Last 30 days", 30 * 24],
  ["all", "All time"],
];

/** Stands for the time range in a list of filters. */
export const PERIOD = {};

export function rangeStart(range) {
  const hours = RANGES.find(([name]) => name === range)?.[2];
  return hours && new Date(Date.now() - hours * 3600_000).toISOString();
}

export function currentQuery() {
  return Object.fromEntries(new URLSearchParams(location.search));
}

function localInput(time) {
  const at = new Date(time);
  return isNaN(at) ? "" : new Date(at - at.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

function control({ name, label, options, check, names, placeholder, wide }, value = "") {
  if (check)
    return h(
      "label.check",
      h("input", { name, type: "checkbox", value: "true", checked: value === "true" }),
      label,
    );
  if (options) return field(label, select({ name, value }, [["", "Any"], ...options]));
  const input = h("input", { name, value, placeholder, type: "search", autocomplete: "off", list: names });
  return [field(label, input, wide ? ".wide" : ""), names && h("datalist", { id: names })];
}

/** `onChange` runs after the URL has changed. `parameters()` gives the filters as the API takes them. */
export function filterBar(filters, defaultRange, signal, onChange) {
  const query = currentQuery();
  const range = query.since || query.until ? "custom" : (query.range ?? defaultRange);
  const bounds = [
    ["since", "From"],
    ["until", "Until"],
  ].map(([name, label]) =>
    field(
      label,
      h("input", { name, type: "datetime-local", step: 1, value: localInput(query[name]) }),
      ".moment",
    ),
  );
  const period = [
    field("Time", select({ name: "range", value: range }, [...RANGES, ["custom", "Custom"]]), ".range"),
    bounds,
  ];
  const form = h(
    "form.filters",
    { role: "search", onsubmit: apply, onchange: apply, oninput: ({ target }) => delete query[target.name] },
    filters.map((filter) => (filter === PERIOD ? period : control(filter, query[filter.name]))),
    h("button", { hidden: true }),
  );

  function values() {
    const found = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
    // Until it is edited, a filter is exactly the URL's, even one that its control cannot hold.
    for (const { name } of form.querySelectorAll("[type=search], select:not([name=range])"))
      found[name] = query[name] ?? found[name];
    const custom = found.range === "custom";
    for (const name of ["since", "until"])
      found[name] = custom && found[name] && new Date(found[name]).toISOString();
    return { ...found, range: !custom && found.range };
  }

  function showBounds() {
    bounds.forEach((bound) => (bound.hidden = form.elements.range.value !== "custom"));
  }

  function apply(event) {
    event.preventDefault();
    showBounds();
    const chosen = values();
    const url = link(location.pathname, { ...chosen, range: chosen.range !== defaultRange && chosen.range });
    if (url !== location.pathname + location.search) history.pushState(null, "", url);
    else if (event.type === "change") return;
    onChange();
  }

  function parameters() {
    const { range, ...rest } = values();
    return { ...rest, since: rest.since || rangeStart(range) };
  }

  showBounds();
  const lists = [...form.querySelectorAll("datalist")];
  if (lists.length)
    suggest("/names", {}, signal, (names) => lists.forEach((list) => offer(list, names[list.id])));
  return { element: form, values, parameters, narrowed: () => Object.values(parameters()).some(Boolean) };
}

/** Links to the newest page and to the next, which keep the filters. */
export function pager(next) {
  const { cursor, ...query } = currentQuery();
  return h(
    "div.row",
    cursor && h("a.button", { href: link(location.pathname, query) }, "Newest"),
    next && h("a.button", { href: link(location.pathname, { ...query, cursor: next }) }, "Older"),
  );
}
