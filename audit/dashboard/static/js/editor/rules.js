// The pane beside the YAML. Each edit in its form is written into the draft at once.

import { send } from "../api.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";
import { icon } from "../icons.js";
import { actionButton } from "../parts.js";
import { newestOnly, sleep } from "../tasks.js";
import { NEW_RULE, ruleForm, ruleList } from "./form.js";

/** `draft` has `text`, `checked`, and `replace(text)`, which resolves once the new text is checked. */
export function rulesPane(draft, signal, reveal) {
  const element = h("section.card");
  const nextChange = newestOnly(signal);
  let editing = false;
  let entries = [];
  let written = Promise.resolve("");

  function list() {
    nextChange();
    [editing, written] = [false, Promise.resolve("")];
    const { valid, rules } = draft.checked;
    entries = rules ?? entries;
    const add = h(
      "button.button.push",
      { disabled: !valid, onclick: () => edit({ rule: NEW_RULE }) },
      icon("plus"),
      "New rule",
    );
    fill(
      element,
      h(
        "div.card-head",
        h("h2", "Rules"),
        !valid && h("span.muted", "Correct the YAML to use the form."),
        add,
      ),
      h("div.scrolls", ruleList(entries, !valid, edit)),
    );
    return add;
  }

  function edit(entry) {
    const [before, replacing] = [draft.text, entry.rule.policy_id || null];
    const problem = h("p.notice.warn", { role: "status" });
    const form = ruleForm(entry, draft.checked.counters, signal, () => (written = write()));

    // Gives what keeps the form out of the draft, if anything does.
    async function write() {
      const signal = nextChange();
      let { rule, missing: trouble = "" } = form.read();
      try {
        await sleep(200, signal);
        if (rule)
          await draft.replace(
            (await send("POST", "/drafts/rule", { text: before, rule, replacing }, signal)).text,
          );
        const line = draft.checked.rules?.find((found) => found.rule.policy_id === rule?.policy_id)?.line;
        if (line) reveal(line);
      } catch (error) {
        if (signal.aborted) return "";
        trouble = sentence(error.message);
      }
      fill(problem, trouble);
      return trouble;
    }

    async function leave(text) {
      nextChange();
      await draft.replace(text);
      list().focus();
    }

    async function done() {
      written = write();
      if (!(await written) && draft.checked.valid) list().focus();
    }

    const remove = async () =>
      leave((await send("POST", "/drafts/rule", { text: before, replacing }, signal)).text);
    editing = true;
    fill(
      element,
      h(
        "div.card-head",
        h("h2", replacing ? "Edit the rule" : "New rule"),
        h(
          "div.row.push",
          replacing && actionButton(".danger", "Delete", remove),
          actionButton("", "Cancel", () => leave(before)),
          actionButton("", "Done", done),
        ),
      ),
      h("div.scrolls", form.element),
      h("div.remarks", problem),
    );
    form.focus();
    element.firstChild.scrollIntoView({ block: "nearest" }); // the list may have been scrolled past it
    if (entry.line) reveal(entry.line);
  }

  return {
    element,
    list,
    refresh: () => editing || list(),
    /** Waits for the form's last edit, and throws if the draft does not hold it. */
    async settle() {
      const trouble = await written;
      if (trouble) throw new Error(`The rule is not finished. ${trouble}`);
    },
  };
}
