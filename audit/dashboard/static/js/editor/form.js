// The list of rules, and the form for one of them.

import { suggest } from "../api.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";
import { icon } from "../icons.js";
import { badge, field, iconButton, offer, select, verdictBadge } from "../parts.js";
import { newestOnly } from "../tasks.js";
import { conditionRow } from "./conditions.js";

const EFFECTS = [
  ["DENY", "If not, block it"],
  ["REQUIRE_APPROVAL", "If not, ask a person"],
  ["ALERT", "If not, let it through and report it"],
  ["ALLOW", "If so, permit it"],
];
const MOMENTS = {
  action: "When the agent calls",
  result: "When a result comes from",
  instruction: "When the agent gets an instruction",
  answer: "When the agent answers",
};
const NEW_CONDITION = { field: "", operator: "<=", type: "number", values: [] };
export const NEW_RULE = {
  policy_id: "",
  description: "",
  effect: "DENY",
  tools: [],
  conditions: [NEW_CONDITION],
};

export function ruleList(entries, disabled, onOpen) {
  return entries.map((entry) => {
    const { rule, stage, mode, target } = entry;
    return h(
      "button.rule",
      { type: "button", disabled, onclick: () => onOpen(entry) },
      h(
        "span.row",
        h("strong.clip", rule.policy_id),
        h(
          "span.row.push",
          stage !== "action" && badge("plain", sentence(stage)),
          mode !== "inline" && badge("plain", sentence(mode)),
          verdictBadge(rule.effect),
        ),
      ),
      rule.description && h("span.muted.wrap", rule.description),
      stage === "action" &&
        h("span.mono.muted.clip", rule.tools ? rule.tools.join(", ") || "every tool" : target),
    );
  });
}

/** `onChange` runs after each edit. `read()` gives `{rule}`, or `{missing}` to say what it lacks. */
export function ruleForm({ rule, target, stage = "action" }, counters, signal, onChange) {
  const known = { fields: [], tools: [] };
  const tools = rule.tools && [...rule.tools];
  const rows = new Set();
  const nextSuggestion = newestOnly(signal);
  const name = h("input", { value: rule.policy_id, placeholder: "refund_limit" });
  const description = h("input", {
    value: rule.description,
    placeholder: "Told to the agent when the rule stops it",
  });
  const effect = select({ value: rule.effect, "aria-label": "Effect" }, EFFECTS);
  const tool = h("input.mono", {
    list: "rule-tools",
    "aria-label": "Tool",
    placeholder: "Add a tool",
    onchange: addTool,
  });
  const [toolNames, fieldNames] = ["rule-tools", "rule-fields"].map((id) => h("datalist", { id }));
  const [chosen, conditions, hint] = [h("div.row"), h("div.stack.tight"), h("p.muted.small")];
  const fixedTarget = [h("pre.code", target), h("p.muted.small", "Change this target in the YAML.")];
  const group = (title, ...children) => h("fieldset", h("legend", title), h("div.stack.tight", children));
  const element = h(
    "form.rule-form.card-body.stack.loose",
    { oninput: (event) => event.target !== tool && changed(), onsubmit: (event) => event.preventDefault() },
    h("div.pair", field("Name", name), field("Description", description)),
    group(MOMENTS[stage], tools ? [chosen, tool] : target !== "true" && fixedTarget),
    group(
      "All of this must be true",
      conditions,
      h("button.button.quiet", { type: "button", onclick: addBlank }, icon("plus"), "Add a condition"),
    ),
    group("Effect", effect, hint),
    toolNames,
    fieldNames,
  );

  function explain() {
    hint.textContent = rows.size
      ? "A missing field, or one of the wrong type, counts as not true."
      : "With no condition, the effect applies to every such step.";
  }

  function changed() {
    explain();
    onChange();
  }

  function addCondition(condition) {
    const row = conditionRow(condition, known, () => {
      rows.delete(row);
      row.element.remove();
      conditions.nextElementSibling.focus();
      changed();
    });
    rows.add(row);
    conditions.append(row.element);
    return row;
  }

  function addBlank() {
    addCondition(NEW_CONDITION).focus();
    changed();
  }

  function addTool() {
    const added = tool.value.trim();
    tool.value = "";
    if (!added || tools.includes(added)) return;
    tools.push(added);
    showTools();
    changed();
  }

  function showTools() {
    const remove = (name) => () => {
      tools.splice(tools.indexOf(name), 1);
      tool.focus();
      showTools();
      changed();
    };
    const chips = (tools ?? []).map((name) =>
      h("span.chip.row", h("code.wrap", name), iconButton("cross", `Remove ${name}`, remove(name))),
    );
    fill(chosen, chips.length ? chips : h("span.muted", "Any tool"));
    suggest("/fields", { tool: tools }, nextSuggestion(), ({ fields }) => {
      const always = [
        ["agent", "text"],
        ["trace.last_instruction", "text"],
        ...counters.map((counter) => [counter, "number"]),
      ];
      known.fields = [...fields, ...always.map(([field, type]) => ({ field, type, values: [] }))];
      const names = known.fields.map(({ field }) => field);
      offer(fieldNames, names);
    });
  }

  function read() {
    const written = [...rows].map((row) => row.read());
    if (!name.value.trim()) return { missing: "Give the rule a name." };
    if (written.includes(null)) return { missing: "Fill in each condition, or remove it." };
    return {
      rule: {
        policy_id: name.value.trim(),
        description: description.value,
        effect: effect.value,
        tools,
        conditions: written,
      },
    };
  }

  rule.conditions.forEach(addCondition);
  showTools();
  explain();
  suggest("/names", {}, signal, (names) => offer(toolNames, (known.tools = names.tools)));
  return { element, read, focus: () => name.focus({ preventScroll: true }) };
}
