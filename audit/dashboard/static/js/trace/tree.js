// The shape of a trace: an instruction holds what followed it, and a call holds its approval and result.

import { h } from "../dom.js";
import { icon } from "../icons.js";

const KINDS = new Map([
  ["start", { label: "Start", symbol: "start", tone: "plain" }],
  ["instruction", { label: "Instruction", symbol: "person", tone: "accent" }],
  ["thought", { label: "Thought", symbol: "thought", tone: "plain" }],
  ["action", { label: "Call", symbol: "action", tone: "good" }],
  ["observation", { label: "Result", symbol: "result", tone: "plain" }],
  ["answer", { label: "Answer", symbol: "answer", tone: "accent" }],
  ["approval", { label: "Approval", symbol: "inbox", tone: "wait" }],
  ["usage", { label: "Model call", symbol: "overview", tone: "plain" }],
  ["end", { label: "End", symbol: "end", tone: "plain" }],
]);

export function isNotable(step) {
  return step.violations.length > 0 || step.flags.includes("blocked");
}

export function lookOf(step) {
  const look = KINDS.get(step.kind) ?? { label: step.kind, symbol: "info", tone: "plain" };
  const refused = step.flags.includes("blocked") || step.verdict === "DENY";
  const tone = refused ? "bad" : step.violations.length || step.flags.includes("failed") ? "warn" : look.tone;
  return { ...look, tone, name: step.kind === "action" ? step.tool : look.label };
}

export function kindIcon(step) {
  const { symbol, tone } = lookOf(step);
  return h(`span.kind.${tone}`, icon(symbol));
}

export function buildTree(steps) {
  const nodes = steps.map((step) => ({
    ...step,
    children: [],
    from: step.offset,
    to: step.offset,
    open: true,
  }));
  const calls = new Map(
    nodes.filter((node) => node.kind === "action" && node.call).map((node) => [node.call, node]),
  );
  const roots = [];
  let turn = null;
  for (const node of nodes) {
    const call = ["observation", "approval"].includes(node.kind) && calls.get(node.call);
    if (call && node.kind === "observation") [call.partner, node.partner] = [node, call];
    node.parent = call || (["instruction", "start", "end"].includes(node.kind) ? null : turn);
    (node.parent?.children ?? roots).push(node);
    if (node.kind === "instruction") turn = node;
  }
  let [first, last] = [0, 0];
  for (const node of nodes) {
    node.depth = 0;
    for (let above = node.parent; above; above = above.parent) {
      node.depth += 1;
      above.from = Math.min(above.from, node.offset);
      above.to = Math.max(above.to, node.offset);
    }
    [first, last] = [Math.min(first, node.offset), Math.max(last, node.offset)];
  }
  return {
    nodes,
    roots,
    first,
    seconds: last - first,
    timed: !nodes.some((node) => node.flags.includes("untimed")),
  };
}

export function unfolded(nodes) {
  return nodes.flatMap((node) => (node.open ? [node, ...unfolded(node.children)] : [node]));
}
