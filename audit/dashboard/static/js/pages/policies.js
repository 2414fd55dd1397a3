import { can, get, link, send, suggest } from "../api.js";
import { fill, h } from "../dom.js";
import { addedLines, backtestView, diffView, historyView } from "../editor/results.js";
import { rulesPane } from "../editor/rules.js";
import { saveDialog } from "../editor/save.js";
import { yamlEditor } from "../editor/yaml.js";
import { currentQuery, RANGES, rangeStart } from "../filters.js";
import { icon } from "../icons.js";
import {
  actionButton,
  badge,
  empty,
  failure,
  loading,
  pageHead,
  segments,
  select,
  show,
  toast,
} from "../parts.js";
import { isAbort, newestOnly, sleep } from "../tasks.js";

const TABS = [
  ["changes", "Changes"],
  ["backtest", "Backtest"],
  ["history", "History"],
];
const TONES = { error: "bad", problem: "warn", note: "plain" };

// By file name. They outlast a visit to another page, such as a trace from the backtest.
const unsaved = new Map();
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

export async function policiesPage(main, signal) {
  fill(main, h("div.card", loading()));
  const { files } = await get("/policies", {}, signal);
  if (!files.length) {
    const how = [
      "Start the dashboard with ",
      h("code", "execproof serve --policies FILE"),
      ", or set ",
      h("code", "policies"),
      " in execproof.toml.",
    ];
    return fill(
      main,
      pageHead("Policies", "What your agents may do."),
      h("div.card", empty("file", "No policy file to edit", how)),
    );
  }
  const name = currentQuery().file ?? files[0];
  const path = `/policies/${encodeURIComponent(name)}`;
  const others =
    files.length > 1 &&
    h(
      "nav.row",
      { "aria-label": "Files" },
      files.map((file) =>
        h(`a.button${file === name ? "" : ".quiet"}`, { href: link("/policies", { file }) }, file),
      ),
    );
  try {
    await edit(main, signal, path, unsaved.get(name)?.file ?? (await get(path, {}, signal)), others);
  } catch (error) {
    // One file that cannot be read must not hide the others.
    if (!signal.aborted) fill(main, pageHead("Policies"), others, h("div.card", failure(error)));
  }
}

async function edit(main, signal, path, file, others) {
  const [status, remarks, results] = [
    h("div.row.push", { role: "status" }),
    h("div.remarks.stack.tight"),
    h("div"),
  ];
  const [nextCheck, nextResult] = [newestOnly(signal), newestOnly(signal)];
  let checking;
  let tab = "changes";
  let tested = null; // the last backtest, with the text that it ran on

  const yaml = yamlEditor(() => {
    rules.list();
    checking = check(250);
  });
  const draft = {
    checked: null,
    get text() {
      return yaml.text;
    },
    replace(text) {
      yaml.text = text;
      return (checking = check(0));
    },
  };
  const rules = rulesPane(draft, signal, yaml.reveal);
  const range = select({ "aria-label": "Period of the backtest", value: "7d" }, RANGES);
  const agent = select({ "aria-label": "Agent of the backtest" }, [["", "All agents"]]);
  const tabs = segments("Results", TABS, tab, (chosen) => {
    tab = chosen;
    showResults();
  });
  const panel = h("section.card", h("div.card-head", tabs), results);
  const about = can("editor")
    ? "Change a rule, test it on history, then save it."
    : "You can try changes here. Saving needs the role editor.";

  yaml.text = unsaved.get(file.name)?.text ?? file.text;
  await draft.replace(yaml.text);
  if (signal.aborted) return;
  fill(
    main,
    pageHead(
      "Policies",
      about,
      agent,
      range,
      actionButton("", [icon("clock"), "Run backtest"], backtest),
      can("editor") && actionButton(".primary", "Review and save", review),
    ),
    others,
    h(
      "div.editor",
      rules.element,
      h("section.card", h("div.card-head", h("h2.clip", file.name), status), yaml.element, remarks),
    ),
    panel,
  );
  suggest("/names", {}, signal, ({ agents }) =>
    agent.append(...agents.map((value) => h("option", { value }, value))),
  );

  async function check(delay) {
    const signal = nextCheck();
    if (yaml.text === file.text) unsaved.delete(file.name);
    else unsaved.set(file.name, { file, text: yaml.text });
    try {
      await sleep(delay, signal);
      draft.checked = await send("POST", "/drafts/check", { text: yaml.text, base: file.text }, signal);
    } catch (error) {
      if (isAbort(error)) return;
      draft.checked = {
        valid: false,
        diff: [],
        remarks: [{ line: 1, severity: "error", message: error.message }],
      };
    }
    const { valid, diff, remarks: found } = draft.checked;
    yaml.mark(
      new Map([
        ...addedLines(diff).map((line) => [line, "good"]),
        ...found.map(({ line, severity }) => [line, TONES[severity]]),
      ]),
    );
    fill(
      status,
      diff.length > 0 && badge("warn", "Unsaved"),
      valid ? badge("good", icon("check"), "Valid") : badge("bad", icon("cross"), "Not valid"),
    );
    fill(
      remarks,
      found.map(({ line, severity, message }) =>
        h(`button.notice.${TONES[severity]}`, { onclick: () => yaml.goTo(line) }, `Line ${line}: ${message}`),
      ),
    );
    rules.refresh();
    if (tab !== "history") showResults();
  }

  function showResults() {
    const signal = nextResult();
    const { diff } = draft.checked;
    const views = {
      changes: () =>
        diff.length
          ? h("div.card-body", diffView(diff))
          : empty("file", "No changes", "The draft is the same as the file."),
      history: async () => historyView((await get(`${path}/history`, {}, signal)).saves),
      backtest: async () => {
        if (!tested)
          return empty(
            "clock",
            "Not run yet",
            "A backtest replays stored traces under the draft. It changes nothing.",
          );
        const stale =
          tested.text !== yaml.text &&
          h("div.card-body", h("p.notice.warn", "The draft has changed since this backtest."));
        return [stale, backtestView(await tested.report)];
      },
    };
    return show(results, signal, views[tab]);
  }

  async function settle() {
    await rules.settle();
    await checking;
    if (!draft.checked.valid)
      throw new Error(`Line ${draft.checked.remarks[0].line}: ${draft.checked.remarks[0].message}`);
  }

  async function backtest() {
    await settle();
    tested = {
      text: yaml.text,
      report: send(
        "POST",
        "/drafts/backtest",
        { text: yaml.text, since: rangeStart(range.value), agent: agent.value },
        signal,
      ),
    };
    tabs.children[1].click();
    await tested.report.catch(() => {}); // shown in the panel
    await showResults();
    panel.scrollIntoView({ behavior: "smooth", block: "start" });
  }

  async function review() {
    await settle();
    if (!draft.checked.diff.length) return toast("plain", "There is nothing to save.");
    const text = yaml.text;
    const adopt = async (current) => {
      file = current;
      await draft.replace(file.text);
      rules.list();
    };
    const save = async (comment) => {
      const { version } = await send("PUT", path, { text, version: file.version, comment });
      await adopt({ ...file, text, version });
      tabs.children[2].click();
      toast("good", `Saved ${file.name}.`);
    };
    main
      .appendChild(saveDialog(file.name, draft.checked, save, async () => adopt(await get(path))))
      .showModal();
  }
}
