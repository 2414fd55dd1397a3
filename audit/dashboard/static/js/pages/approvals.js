import { can, get, send, session } from "../api.js";
import { fill, h } from "../dom.js";
import { number, relative } from "../format.js";
import { icon } from "../icons.js";
import {
  actionButton,
  badge,
  card,
  empty,
  facts,
  failure,
  jsonTokens,
  loading,
  pageHead,
  table,
  time,
  toast,
  traceUrl,
} from "../parts.js";
import { isAbort, newestOnly, poll } from "../tasks.js";

const STATUSES = {
  approved: ["good", "Approved"],
  used: ["good", "Approved and used"],
  rejected: ["bad", "Rejected"],
  expired: ["plain", "Expired"],
};

const SETTLED = [
  { title: "Asked", width: "150px", cell: (call) => time(call.requested) },
  {
    title: "Call",
    kind: ".lead",
    cell: (call) => [
      h("a.title.clip", { href: traceUrl(call.trace_id) }, call.tool),
      h("p.clip.muted.mono", call.params.slice(0, 300)),
    ],
  },
  { title: "Answer", width: "160px", cell: (call) => badge(...STATUSES[call.status]) },
  { title: "By", width: "28%", cell: (call) => [h("p.clip", call.approver), h("p.wrap.muted", call.note)] },
];

export function approvalsPage(main, signal) {
  const [state, waiting, settled] = [h("div.card", loading()), h("div.stack.loose"), h("div")];
  const cards = new Map(); // kept between refreshes, so that a comment being typed is not lost
  const nextLoad = newestOnly(signal);
  let settledBefore = "";
  const about = can("approver")
    ? `Your answers are recorded under the name ${session.name}.`
    : "Answering needs the role approver.";
  fill(main, pageHead("Approvals", about), waiting, state, settled);
  refresh().catch(fail);
  poll(1.5, signal, refresh, fail);

  function fail(error) {
    if (isAbort(error)) return;
    fill(state, failure(error));
    state.hidden = false;
  }

  async function refresh() {
    const inbox = await get("/approvals", {}, nextLoad());
    const open = new Set(inbox.waiting.map(({ id }) => id));
    for (const [id, shown] of cards) if (!open.has(id)) retire(id, shown);
    for (const call of inbox.waiting) {
      if (!cards.has(call.id)) cards.set(call.id, waiting.appendChild(approvalCard(call, answered)));
      fill(
        cards.get(call.id).querySelector(".deadline"),
        icon("clock"),
        `Expires ${relative(call.deadline)}`,
      );
    }
    const more = inbox.count - inbox.waiting.length;
    fill(
      state,
      more
        ? h("p.card-body.muted", `${number(more)} more are waiting.`)
        : empty("inbox", "No call is waiting", "Calls that a policy holds for a person appear here."),
    );
    state.hidden = cards.size > 0 && !more;
    waiting.hidden = !cards.size;
    const settledNow = inbox.settled.map(({ id, status }) => id + status).join();
    if (settledNow !== settledBefore)
      fill(settled, settledNow && card("Recently settled", null, table(SETTLED, inbox.settled)));
    settledBefore = settledNow;
  }

  // Removing a card under the pointer would slide the next call's Approve button into its place.
  function retire(id, shown) {
    if (waiting.matches(":hover") && cards.size > 1) {
      shown.querySelectorAll("button, input").forEach((control) => (control.disabled = true));
      fill(shown.querySelector(".deadline"), "No longer waiting");
      return;
    }
    if (shown.contains(document.activeElement)) main.focus({ preventScroll: true });
    shown.remove();
    cards.delete(id);
  }

  function answered() {
    dispatchEvent(new Event("answered"));
    return refresh();
  }
}

function approvalCard(call, onAnswer) {
  const comment = h("input", {
    "aria-label": "Comment",
    placeholder: "Comment, kept with the evidence",
    maxlength: 1000,
  });
  const answer = (decision, done) => async () => {
    await send("POST", `/approvals/${call.id}`, { decision, comment: comment.value });
    toast("good", `${done} ${call.tool}.`);
    await onAnswer();
  };
  return h(
    "article.card.approval",
    h("div.card-head", h("h3.wrap", call.tool), h("span.push", badge("wait.deadline"))),
    h(
      "div.card-body",
      h("div.stack.tight", h("p.muted.small", "The exact arguments"), h("pre.code", jsonTokens(call.params))),
      facts([
        ["Why", call.reason],
        ["Policy", call.policy_ids.join(", ")],
        ["Agent", call.agent],
        ["User", call.user_id],
        ["Asked", time(call.requested)],
        ["Trace", h("a.mono", { href: traceUrl(call.trace_id) }, call.trace_id)],
      ]),
    ),
    can("approver") &&
      h(
        "div.card-foot",
        comment,
        h(
          "div.row.push",
          actionButton(".danger", [icon("cross"), "Reject"], answer("reject", "Rejected")),
          actionButton(".primary", [icon("check"), "Approve"], answer("approve", "Approved")),
        ),
      ),
  );
}
