// A text area for YAML, with colours, line numbers and marked lines.

import { h } from "../dom.js";

const TOKEN = /((?:^|(?<=\s))#.*$|(?<=^\s*(?:- )?)[\w<]+(?=:(?: |$))|"[^"]*"|(?<!\w)'[^']*')/;

function colouredLine(text) {
  const line = h("div.line");
  // Appended as it is, since the copy must have the very characters of the text above it.
  text.split(TOKEN).forEach((part, index) => {
    const kind = part.startsWith("#") ? "comment" : /^['"]/.test(part) ? "string" : "key";
    line.appendChild(h(index % 2 ? `span.t-${kind}` : "span")).textContent = part;
  });
  return line;
}

export function yamlEditor(onInput) {
  const copy = h("pre", { "aria-hidden": "true" });
  const area = h("textarea", { "aria-label": "YAML", spellcheck: "false", autocapitalize: "off", oninput });
  const element = h("div.scrolls", h("div.yaml", copy, area));
  let shown = [];

  function paint() {
    const lines = area.value.split("\n");
    lines.forEach((text, index) => {
      if (index >= shown.length) copy.append(colouredLine(text));
      else if (text !== shown[index]) copy.children[index].replaceWith(colouredLine(text));
    });
    while (copy.children.length > lines.length) copy.lastChild.remove();
    shown = lines;
    area.scrollTo(0, 0);
  }

  function oninput() {
    paint();
    onInput();
  }

  function reveal(line) {
    element.scrollTop = (copy.children[line - 1]?.offsetTop ?? 0) - element.clientHeight / 3;
  }

  return {
    element,
    reveal,
    get text() {
      return area.value;
    },
    set text(text) {
      area.value = text;
      paint();
    },
    /** `tones` maps line numbers to tones. */
    mark(tones) {
      [...copy.children].forEach((line, index) => (line.className = `line ${tones.get(index + 1) ?? ""}`));
    },
    goTo(line) {
      const start = shown.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
      area.setSelectionRange(start, start);
      area.focus({ preventScroll: true });
      reveal(line);
    },
  };
}
