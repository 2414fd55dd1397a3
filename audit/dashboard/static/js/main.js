// The frame: navigation, the account, and which page is shown.

import { get, send, session } from "./api.js";
import { fill, h } from "./dom.js";
import { number } from "./format.js";
import { icon } from "./icons.js";
import { approvalsPage } from "./pages/approvals.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { searchPage } from "./pages/search.js";
import { tracePage } from "./pages/trace.js";
import { violationsPage } from "./pages/violations.js";
import { badge, failure, iconButton } from "./parts.js";
import { isAbort, newestOnly, poll } from "./tasks.js";

const SECTIONS = [
  { path: "/", title: "Overview", symbol: "overview", page: overviewPage },
  { path: "/traces", title: "Traces", symbol: "traces", page: searchPage, item: tracePage },
  { path: "/violations", title: "Violations", symbol: "alert", page: violationsPage },
  { path: "/approvals", title: "Approvals", symbol: "inbox", page: approvalsPage },
  { path: "/policies", title: "Policies", symbol: "file", page: policiesPage },
];

const main = document.getElementById("main");
const signedIn = new AbortController();
const nextVisit = newestOnly(signedIn.signal);
const waiting = badge("wait", { hidden: true, title: "Waiting calls" });

function sectionOf(path) {
  return SECTIONS.find((section) => section.path === `/${path.split("/")[1]}`);
}

async function render() {
  const section = sectionOf(location.pathname);
  const id = location.pathname.split("/")[2];
  const signal = nextVisit();
  document.title = `${section.title} · execproof`;
  fill(
    document.getElementById("nav"),
    SECTIONS.map(({ path, title, symbol }) =>
      h(
        "a",
        { href: path, "aria-current": path === section.path && "page" },
        icon(symbol),
        title,
        path === "/approvals" && waiting,
      ),
    ),
  );
  try {
    await (id ? section.item(main, signal, id) : section.page(main, signal));
  } catch (error) {
    if (!signal.aborted) fill(main, h("div.card", failure(error, render)));
  }
}

function followLink(event) {
  const anchor = event.target.closest("a[href^='/']");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey || !sectionOf(anchor.pathname)) return;
  event.preventDefault();
  history.pushState(null, "", anchor.href);
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
  render();
}

function focusSearch(event) {
  const search = main.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  search.focus();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = dark ? "light" : "dark"));
}

async function signOut() {
  await send("DELETE", "/session");
  location.assign("/signin");
}

async function countWaiting() {
  const { count } = await get("/approvals", { limit: 0 }, signedIn.signal);
  fill(waiting, number(count));
  waiting.hidden = !count;
}

Object.assign(session, await get("/session"));
const roles = session.roles.filter((role) => role !== "viewer").join(", ") || "viewer";
fill(
  document.getElementById("account"),
  h(
    "div.who",
    { title: `${session.name}: ${roles}` },
    h("p.clip", session.name),
    h("p.clip.muted.small", roles),
  ),
  iconButton("theme", "Switch between light and dark", switchTheme),
  iconButton("leave", "Sign out", signOut),
);
addEventListener("click", followLink);
addEventListener("keydown", focusSearch);
addEventListener("popstate", render);
addEventListener("answered", countWaiting);
addEventListener("unhandledrejection", (event) => isAbort(event.reason) && event.preventDefault());
// The same URL now gives the sign-in form, and leads back here.
addEventListener("signedout", () => location.reload(), { once: true });
document.querySelector(".skip").addEventListener("click", (event) => {
  event.preventDefault();
  main.focus();
});
render();
poll(3, signedIn.signal, countWaiting);
countWaiting().catch(() => {}); // the inbox itself says what is wrong
