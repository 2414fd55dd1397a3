// One condition of the rule form: a field, an operator and a value.

import { h } from "../dom.js";
import { iconButton, offer, select } from "../parts.js";

// The words for each operator, and the type of value that it needs, if only one will do.
const OPERATORS = new Map([
  ["<=", ["is at most", "number"]],
  ["<", ["is less than", "number"]],
  [">=", ["is at least", "number"]],
  [">", ["is more than", "number"]],
  ["==", ["is"]],
  ["!=", ["is not"]],
  ["in", ["is one of"]],
  ["not in", ["is none of"]],
  ["contains", ["contains", "text"]],
  ["not contains", ["does not contain", "text"]],
  ["starts with", ["starts with", "text"]],
  ["ends with", ["ends with", "text"]],
  ["present", ["is present", "text"]],
  ["after", ["after a successful", "text"]],
  ["cel", ["CEL", "text"]],
]);
const TYPES = [
  ["text", "as text"],
  ["number", "as a number"],
  ["boolean", "as true or false"],
];
let rows = 0;

/** Lists are written with commas. A value that holds one, or ends in a space, goes in double quotes. */
function splitList(text) {
  const items = text.match(/\s*"(?:[^"]|"")*"\s*(?=,|$)|[^,]+/g) ?? [];
  return items
    .map((item) => item.trim())
    .filter(Boolean)
    .map((item) => item.match(/^"(.*)"$/s)?.[1].replaceAll('""', '"') ?? item);
}

function joinList(values) {
  return values
    .map((value) => (/^$|[,"]|^\s|\s$/.test(value) ? `"${value.replaceAll('"', '""')}"` : value))
    .join(", ");
}

/** `known` holds the suggested `fields` and `tools`. `read()` gives null until the row is filled in. */
export function conditionRow(condition, known, onRemove) {
  const values = h("datalist", { id: `values-${(rows += 1)}` });
  const listed = () => operator.value.endsWith("in");
  const field = h("input.mono", {
    name: "field",
    "aria-label": "Field",
    placeholder: "Field",
    list: "rule-fields",
    value: condition.field,
    oninput: adoptType,
  });
  const operator = select(
    { name: "operator", "aria-label": "Operator", value: condition.operator },
    [...OPERATORS].map(([name, [words]]) => [name, words]),
  );
  const type = select({ name: "type", "aria-label": "Type of the value", value: condition.type }, TYPES);
  const value = h("input.mono", { name: "value", "aria-label": "Value", list: values.id, onfocus: adjust });
  const element = h(
    "div.condition",
    h("div.row", field, operator, value, type, values),
    iconButton("cross", "Remove the condition", onRemove),
  );
  let touched = !condition.values.length;
  value.value = listed() ? joinList(condition.values) : (condition.values[0] ?? "").replace(/\s*\n\s*/g, " ");
  element.addEventListener("input", (event) => {
    touched = true;
    if (event.target === operator)
      type.value = OPERATORS.get(operator.value)[1] ?? suggestion()?.type ?? type.value;
    adjust();
  });

  function suggestion() {
    return known.fields.find((found) => found.field === field.value.trim());
  }

  function adoptType() {
    const found = suggestion();
    if (!found) return;
    type.value = found.type;
    if ((OPERATORS.get(operator.value)[1] ?? found.type) !== found.type) operator.value = "==";
  }

  function adjust() {
    field.hidden = ["after", "cel"].includes(operator.value);
    value.hidden = operator.value === "present";
    type.hidden = Boolean(OPERATORS.get(operator.value)[1]);
    const seen = operator.value === "after" ? known.tools : (suggestion()?.values ?? []);
    value.placeholder = listed()
      ? "Values, with commas between"
      : seen.length
        ? `Value, such as ${seen[0]}`
        : "Value";
    offer(values, seen);
  }

  function read() {
    if ((!field.hidden && !field.value.trim()) || (!value.hidden && !value.value && touched)) return null;
    if (!touched) return condition;
    const written = value.hidden ? [] : listed() ? splitList(value.value) : [value.value.trim()];
    return { field: field.value.trim(), operator: operator.value, type: type.value, values: written };
  }

  adjust();
  return { element, read, focus: () => field.focus() };
}
