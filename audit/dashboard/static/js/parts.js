// Parts that several pages use.

import { link } from "./api.js";
import { fill, h } from "./dom.js";
import { moment, sentence } from "./format.js";
import { icon } from "./icons.js";
import { isAbort } from "./tasks.js";

export const VERDICTS = new Map([
  ["ALLOW", { label: "Allow", tone: "good" }],
  ["ALERT", { label: "Alert", tone: "warn" }],
  ["REQUIRE_APPROVAL", { label: "Needs approval", tone: "wait" }],
  ["DENY", { label: "Deny", tone: "bad" }],
]);

const JSON_TOKEN = /("(?:[^"\\]|\\.)*":?|-?\d[\d.eE+-]*|true|false|null)/;
const MAX_COLOURED = 60_000;

export function badge(tone, ...children) {
  return h(`span.badge.${tone}`, ...children);
}

export function verdictBadge(verdict) {
  const { label, tone } = VERDICTS.get(verdict) ?? { label: verdict.slice(0, 24), tone: "plain" };
  return verdict && badge(tone, label);
}

export function time(at) {
  return h("time", { datetime: at, title: at }, moment(at));
}

export function traceUrl(traceId, step) {
  return link(`/traces/${encodeURIComponent(traceId)}`, { step });
}

export function pageHead(title, subtitle, ...actions) {
  return h("div.page-head", h("div", h("h1", title), h("p.muted", subtitle)), h("div.row", actions));
}

export function card(title, extras, ...children) {
  return h("section.card", h("div.card-head", h("h2", title), h("div.row.push", extras)), children);
}

/** Pairs of a name and a value, without those that have no value. */
export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.map(([name, value]) => value && [h("dt", name), h("dd", value)]),
  );
}

export function field(label, control, kind = "") {
  return h(`label.field${kind}`, label, control);
}

export function select(attributes, options) {
  return h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value }, label)),
  );
}

export function offer(datalist, values) {
  fill(
    datalist,
    values.map((value) => h("option", { value })),
  );
}

export function iconButton(name, label, onclick) {
  return h("button.button.quiet", { type: "button", title: label, "aria-label": label, onclick }, icon(name));
}

export function copyButton(label, text) {
  const copy = () => navigator.clipboard.writeText(text).then(() => toast("good", "Copied."));
  return navigator.clipboard && iconButton("copy", label, copy);
}

/** A button that ignores clicks while its work runs, and shows a failure. It keeps the keyboard's focus. */
export function actionButton(kind, children, work) {
  async function onclick() {
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    try {
      await work();
    } catch (error) {
      if (!isAbort(error)) toast("bad", sentence(error.message));
    }
    button.ariaDisabled = null;
  }
  const button = h(`button.button${kind}`, { type: "button", onclick }, children);
  return button;
}

export function segments(label, options, chosen, onChoose) {
  function choose(value) {
    buttons.forEach((button, index) => (button.ariaPressed = String(options[index][0] === value)));
    onChoose(value);
  }
  const buttons = options.map(([value, text]) =>
    h(
      "button.button",
      { type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) },
      text,
    ),
  );
  return h("div.segments", { role: "group", "aria-label": label }, buttons);
}

export function toast(tone, message) {
  const note = h(`p.notice.${tone}`, message);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), tone === "bad" ? 9000 : 4000);
}

/** Columns are `{title, width, kind, cell(item)}`. A click on a row follows its `a.title`. */
export function table(columns, items) {
  function open(event) {
    if (!event.target.closest("a, button") && getSelection().isCollapsed) {
      event.currentTarget.querySelector("a.title")?.click();
    }
  }
  const head = columns.map(({ title, width = "auto", kind = "" }) =>
    h(`th${kind}`, { style: { width } }, title),
  );
  const row = (item) =>
    h(
      "tr.opens",
      { onclick: open },
      columns.map(({ kind = "", cell }) => h(`td${kind}`, cell(item))),
    );
  return h("table", h("thead", h("tr", head)), h("tbody", items.map(row)));
}

/** Coloured as it is written. It is never parsed, which would round long numbers. */
export function jsonTokens(text) {
  if (text.length > MAX_COLOURED) return text;
  return text.split(JSON_TOKEN).map((part, index) => {
    if (index % 2 === 0) return part;
    return h(`span.t-${part.endsWith(":") ? "key" : part.startsWith('"') ? "string" : "literal"}`, part);
  });
}

export function loading() {
  return h("div.skeleton", { role: "progressbar", "aria-label": "Loading" }, h("i"), h("i"), h("i"), h("i"));
}

export function empty(iconName, title, ...explanation) {
  return h("div.state.plain", icon(iconName), h("h2", title), h("p", explanation));
}

export function noTraces() {
  const how = "Run an agent with a Guard, or bring in past conversations with ";
  return empty("traces", "No traces yet", how, h("code", "execproof import FILE"), ".");
}

export function failure(error, retry) {
  const missing = error.status === 404;
  return h(
    "div.state.bad",
    { role: "alert" },
    icon("alert"),
    h("h2", missing ? "Not found" : "This could not be loaded"),
    h("p", sentence(error.message)),
    retry && h("button.button", { onclick: retry }, "Try again"),
  );
}

/** Fills `place` with what `build` gives, or with its failure. Slow work shows a placeholder. */
export async function show(place, signal, build) {
  const slow = setTimeout(() => signal.aborted || fill(place, loading()), place.firstChild ? 250 : 0);
  try {
    const built = await build();
    if (!signal.aborted) fill(place, built);
  } catch (error) {
    if (!signal.aborted)
      fill(
        place,
        failure(error, () => show(place, signal, build)),
      );
  } finally {
    clearTimeout(slow);
  }
}
