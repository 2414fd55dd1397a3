// The list of steps. Only the rows in view exist, so its speed does not depend on the trace's length.

import { fill, h, percent } from "../dom.js";
import { counted, duration } from "../format.js";
import { icon } from "../icons.js";
import { badge, empty, verdictBadge } from "../parts.js";
import { kindIcon, lookOf, unfolded } from "./tree.js";

const ROW = 34; // pixels, as in trace.css
const SPARE_ROWS = 12;

function outcome(node) {
  if (node.flags.includes("blocked")) return badge("bad", node.kind === "action" ? "Blocked" : "Withheld");
  if (node.verdict && node.verdict !== "ALLOW") return verdictBadge(node.verdict);
  if (node.violations.length) return badge("warn", counted(node.violations.length, "violation"));
  return node.flags.includes("failed") && badge("warn", "Failed");
}

function matches(node, words) {
  return [node.kind, node.tool, node.verdict, node.preview, ...node.violations]
    .join(" ")
    .toLowerCase()
    .includes(words);
}

export function stepList(tree, signal, onSelect, onEnter) {
  const sheet = h("div", { role: "none" });
  const element = h(
    "div.steps",
    { tabindex: 0, role: "tree", "aria-label": "Steps", onscroll: slide, onkeydown },
    sheet,
  );
  let [rows, nested, selected] = [[], true, null];
  const drawn = new Map(); // elements by their row's index
  const resized = new ResizeObserver(slide);
  resized.observe(element);
  signal.addEventListener("abort", () => resized.disconnect());

  function timing(node, tone) {
    const length = node.to - node.from;
    const left = `min(${percent(node.from - tree.first, tree.seconds)}, 100% - 3px)`;
    return [
      h(
        `span.track${nested ? "" : ".long"}`,
        h(`i.${tone}`, { style: { left, width: percent(length, tree.seconds) } }),
      ),
      h("span.when.number", nested ? length > 0 && duration(length) : duration(node.offset)),
    ];
  }

  function row(node, index) {
    const folds = nested && node.children.length > 0;
    const { name, tone } = lookOf(node);
    return h(
      "div.step",
      {
        id: `step-${node.seq}`,
        role: "treeitem",
        "aria-level": nested ? node.depth + 1 : 1,
        "aria-selected": String(node === selected),
        "aria-expanded": folds && String(node.open),
        style: { top: `${index * ROW}px`, "--depth": nested ? node.depth : 0 },
        onclick: (event) => (folds && event.target.closest(".twist") ? fold(node, !node.open) : select(node)),
      },
      nested && h("span.twist", folds && icon("chevron")),
      kindIcon(node),
      h("span.name.clip", name),
      h("span.preview.clip", node.preview),
      node.erased && badge("plain", "Erased"),
      outcome(node),
      tree.timed && timing(node, tone),
    );
  }

  // Scrolling keeps the rows that stay in view.
  function slide() {
    if (!rows.length) return;
    const first = Math.max(0, Math.floor(element.scrollTop / ROW) - SPARE_ROWS);
    const end = Math.min(rows.length, first + Math.ceil(element.clientHeight / ROW) + 2 * SPARE_ROWS);
    for (const [index, shown] of drawn) {
      if (index >= first && index < end) continue;
      shown.remove();
      drawn.delete(index);
    }
    for (let index = end - 1; index >= first; index -= 1) {
      if (drawn.has(index)) continue;
      drawn.set(index, sheet.insertBefore(row(rows[index], index), drawn.get(index + 1) ?? null));
    }
  }

  function draw() {
    drawn.clear();
    fill(
      sheet,
      !rows.length &&
        empty("search", "No step matches", "The filter reads names and the start of each text."),
    );
    slide();
  }

  function setRows(nodes) {
    rows = nodes;
    sheet.style.height = rows.length ? `${rows.length * ROW}px` : "";
  }

  function fold(node, open) {
    node.open = open;
    setRows(unfolded(tree.roots));
    draw();
  }

  function reveal(centred) {
    const top = rows.indexOf(selected) * ROW;
    const [above, below] = [element.scrollTop - top, top + ROW - element.scrollTop - element.clientHeight];
    if (Math.max(above, below) > ROW || (centred && below > -3 * ROW))
      element.scrollTop = top - element.clientHeight / 2;
    else if (above > 0) element.scrollTop -= above;
    else if (below > 0) element.scrollTop += below;
    draw();
  }

  function select(node) {
    if (!node || node === selected) return;
    const first = !selected;
    selected = node;
    for (let above = node.parent; nested && above; above = above.parent) if (!above.open) fold(above, true);
    element.setAttribute("aria-activedescendant", `step-${node.seq}`);
    reveal(first);
    onSelect(node);
  }

  function onkeydown(event) {
    const move = (by) => select(rows[Math.min(Math.max(rows.indexOf(selected) + by, 0), rows.length - 1)]);
    const page = Math.floor(element.clientHeight / ROW);
    const folds = nested && selected?.children.length > 0;
    const act = {
      ArrowDown: () => move(1),
      ArrowUp: () => move(-1),
      PageDown: () => move(page),
      PageUp: () => move(-page),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      ArrowRight: () => folds && (selected.open ? move(1) : fold(selected, true)),
      ArrowLeft: () => (folds && selected.open ? fold(selected, false) : nested && select(selected?.parent)),
      Enter: onEnter,
    }[event.key];
    if (!act || event.altKey || event.metaKey) return;
    event.preventDefault();
    act();
  }

  function arrange(view, filter) {
    nested = view === "tree" && !filter;
    const flat = () =>
      tree.nodes
        .filter((node) => matches(node, filter.toLowerCase()))
        .sort((a, b) => (tree.timed ? a.offset - b.offset : 0));
    setRows(nested ? unfolded(tree.roots) : flat());
    reveal();
  }

  return { element, arrange, select };
}
