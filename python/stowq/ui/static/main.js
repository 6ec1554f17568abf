// The frame around the pages, and the loop that keeps them current.

import { deadPage } from "./dead.js";
import { h, update } from "./dom.js";
import { capital, number } from "./format.js";
import { heldPage } from "./held.js";
import { messagesPage } from "./messages.js";
import { overviewPage } from "./overview.js";
import { setServerTime } from "./parts.js";
import { filters, go, link, refresh, route, scope } from "./route.js";
import { Refusal, ask, hasToken, keepToken, takeTokenFromLink } from "./server.js";
import { jobPage } from "./tasks/job.js";
import { jobsPage } from "./tasks/jobs.js";
import { schedulesPage } from "./tasks/schedules.js";
import { tasksPage } from "./tasks/tasks.js";
import { workersPage } from "./tasks/workers.js";
import { tenantsPage } from "./tenants.js";

const ofTasks = ({ kind }) => kind === "tasks";
const ofMessages = ({ kind }) => kind !== "tasks";
// `make` fills an element, and returns what draws it from each overview. A page with a `title` has
// a tab where `when` holds. One that is `unscoped` shows the same whichever queue is chosen.
const PAGES = {
  overview: { make: overviewPage, title: "Overview" },
  held: { make: heldPage, title: "In flight", when: ofMessages },
  messages: { make: messagesPage, title: "Messages", when: ofMessages },
  jobs: { make: jobsPage, title: "Jobs", when: ofTasks },
  job: { make: jobPage, under: "jobs", unscoped: true },
  tasks: { make: tasksPage, title: "Tasks", when: ofTasks, unscoped: true },
  workers: { make: workersPage, title: "Workers", when: ofTasks },
  schedules: { make: schedulesPage, title: "Schedules", when: ofTasks },
  tenants: { make: tenantsPage, title: "Tenants", when: (overview) => overview.has_tenants },
  dead: { make: deadPage, title: "Dead letters" },
};
const THEMES = ["system", "light", "dark"];
const POLL_MILLISECONDS = 1000;
const MOST_POINTS = 900;

const byId = (id) => document.getElementById(id);
const pageName = () => (Object.hasOwn(PAGES, route().page) ? route().page : "overview");

// What is on screen: {page, scope, draw, points}. An answer that outlives it is thrown away.
let view;
let timer;

function open() {
  takeTokenFromLink();
  const [page, scopeText] = [pageName(), JSON.stringify(scope())];
  const root = h("div", { class: "page" });
  const hadFocus = byId("page").contains(document.activeElement);
  byId("page").replaceChildren(root);
  if (hadFocus) byId("page").focus();
  const points = view?.scopeText === scopeText ? view.points : [];
  view = { scopeText, draw: PAGES[page].make(root), points };
  poll();
}

async function poll() {
  clearTimeout(timer);
  const mine = view;
  if (mine.busy) {
    mine.stale = true;
    return;
  }
  Object.assign(mine, { busy: true, stale: false });
  try {
    const overview = await ask("overview", { ...scope(), after: mine.points.at(-1)?.time });
    if (mine !== view) return;
    mine.points = overview.points = [...mine.points, ...overview.points].slice(-MOST_POINTS);
    drawFrame(overview);
    await mine.draw(overview);
    if (mine === view) showStatus(true, overview.errors.map(unreadable));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (mine !== view) return;
    if (error.status === 401) return askForToken();
    const way = error.status === 404 ? h("a", { href: "#/overview" }, "Show everything") : "Trying again.";
    showStatus(false, [h("p", null, `${capital(error.message)}. `, way)]);
  } finally {
    mine.busy = false;
  }
  if (mine === view && !document.hidden) timer = setTimeout(poll, mine.stale ? 0 : POLL_MILLISECONDS);
}

const unreadable = ({ queue, error }) => h("p", null, `Cannot read ${queue || "the queue"}: ${error}`);

function showStatus(live, troubles) {
  update(byId("trouble"), troubles);
  byId("trouble").hidden = !troubles.length;
  byId("status").textContent = live ? "Live" : "Not updating";
  document.body.classList.toggle("stale", !live);
}

function drawTabs(overview) {
  const { dead } = overview.totals;
  const current = PAGES[pageName()].under ?? pageName();
  const tab = ([name, { title }]) =>
    h("a", { href: link(name), "aria-current": name === current && "page" },
      name === "dead" && ofTasks(overview) ? "Dead jobs" : title,
      name === "dead" && dead > 0 && [" ", h("span", { class: "badge" }, number(dead))]);
  const pages = Object.entries(PAGES).filter(([, { title, when }]) => title && (when?.(overview) ?? true));
  update(byId("tabs"), pages.map(tab));
}

// Why jobs do not start, if it is for lack of a worker.
function notice({ workers, groups }) {
  if (!workers) return null;
  if (!workers.all) return [h("b", null, "No worker is running."), " No job starts, and no schedule ticks."];
  const idle = groups.filter(({ queue, lag }) => lag > 0 && workers.unserved.includes(queue));
  const names = idle.map(({ queue }) => queue).join(", ");
  return names ? [h("b", null, `No worker serves the queue${idle.length > 1 ? "s" : ""} ${names}.`), " Jobs wait there."] : null;
}

function drawFrame(overview) {
  const { location, kind, noun, now, totals, choices } = overview;
  setServerTime(now);
  document.title = `${totals.dead ? `(${number(totals.dead)}) ` : ""}${location.split("/").at(-1)} · stowq`;
  byId("controls").hidden = byId("kind").hidden = false;
  update(byId("location"), location);
  update(byId("kind"), kind);
  update(byId("queue-noun"), capital(noun));
  byId("completed").hidden = !totals.completed;
  byId("read-only").hidden = !overview.read_only;
  document.body.classList.toggle("read-only", overview.read_only);
  drawTabs(overview);
  update(byId("notice"), notice(overview));
  byId("notice").hidden = !byId("notice").hasChildNodes();
  // A topic stands before its partitions, and means them all.
  const namesOf = ({ queue }) => [queue.split("/")[0], queue];
  const within = choices.filter((each) => !scope().queue || namesOf(each).includes(scope().queue));
  drawChoice("queue", choices.flatMap(namesOf));
  drawChoice("group", within.map((each) => each.group));
}

function drawChoice(field, names) {
  const [select, chosen] = [byId(field), scope()[field] ?? ""];
  const distinct = [...new Set([...names, chosen].filter(Boolean))];
  select.parentElement.hidden = PAGES[pageName()].unscoped || (distinct.length < 2 && !chosen);
  update(select, ["", ...distinct].map((name) => h("option", { value: name }, name || "All")));
  if (select.value !== chosen) select.value = chosen;
}

function askForToken() {
  const submit = (event) => {
    event.preventDefault();
    keepToken(event.target.elements.token.value.replace(/^.*#token=/, ""));
    open();
  };
  view = { busy: true };
  byId("controls").hidden = byId("trouble").hidden = byId("notice").hidden = true;
  byId("status").textContent = "";
  document.body.classList.remove("stale");
  byId("page").replaceChildren(
    h("div", { class: "empty card" },
      h("h2", null, hasToken() ? "That token is not valid" : "A token is needed"),
      h("p", null, "Open the link that ", h("code", null, "stowq ui"), " printed, or paste it here."),
      h("form", { onsubmit: submit },
        h("input", { name: "token", type: "password", required: true, "aria-label": "Token" }),
        h("button", { class: "primary" }, "Open"))));
  byId("page").querySelector("input").focus();
}

function setTheme(theme) {
  localStorage.setItem("stowq-theme", theme);
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
  byId("theme").onclick = () => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
}

setTheme(localStorage.getItem("stowq-theme") ?? "system");
byId("queue").onchange = ({ target }) => go(pageName(), { ...filters(), queue: target.value, group: null });
byId("group").onchange = ({ target }) => go(pageName(), { ...filters(), group: target.value });
addEventListener("hashchange", open);
addEventListener("stowq-refresh", poll);
document.addEventListener("visibilitychange", refresh);
open();
