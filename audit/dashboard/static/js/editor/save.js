// The last look before a draft is saved.

import { session } from "../api.js";
import { fill, h } from "../dom.js";
import { sentence } from "../format.js";
import { actionButton, field } from "../parts.js";
import { diffView } from "./results.js";

/** `save(comment)` writes the file. `discard()` takes up the newer version after a conflict. */
export function saveDialog(name, checked, save, discard) {
  const button = actionButton(".primary", "Save and enforce", confirm);
  // Not on a held key, which may be the one that opened the dialog.
  const onkeydown = ({ key, repeat, isComposing }) =>
    key === "Enter" && !repeat && !isComposing && button.click();
  const comment = h("input", { maxlength: 1000, autofocus: true, onkeydown });
  const problem = h("div.stack", { role: "alert" });

  async function confirm() {
    try {
      await save(comment.value);
      dialog.close();
    } catch (error) {
      const takeNewer = () => discard().then(() => dialog.close());
      fill(
        problem,
        h("p.notice.bad", sentence(error.message)),
        error.status === 409 &&
          h("div.row", actionButton(".danger", "Discard my changes and load the newer file", takeNewer)),
      );
    }
  }

  const dialog = h(
    "dialog.card",
    { "aria-label": `Save ${name}`, onclose: () => dialog.remove() },
    h(
      "div.stack.loose",
      h(
        "div",
        h("h2", `Save ${name}`),
        h(
          "p.muted",
          `Agents that read this file enforce it within a second. The log records it under the name ${session.name}.`,
        ),
      ),
      diffView(checked.diff),
      checked.remarks
        .filter(({ severity }) => severity === "problem")
        .map(({ message }) => h("p.notice.warn", message)),
      field("Why this change?", comment),
      problem,
      h("div.row", h("button.button.push", { onclick: () => dialog.close() }, "Cancel"), button),
    ),
  );
  return dialog;
}
