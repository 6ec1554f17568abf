// The list of jobs, newest first, with its filters and the search for one job.

import { actionButton, progressBar, progressText } from "./actions.js";
import { h, update } from "../dom.js";
import { capital, number } from "../format.js";
import { ago, empty, jobLink, optional, pill, placeColumns, table, termLink } from "../parts.js";
import { filters, go, link, route, scope } from "../route.js";
import { ask } from "../server.js";

const STATES = ["blocked", "scheduled", "queued", "running", "succeeded", "dead", "cancelled"];

function searchForm() {
  const problem = h("p", { class: "alarm", role: "alert", hidden: true });
  async function find(event) {
    event.preventDefault();
    try {
      go("job", await ask("find", { text: event.target.elements.text.value }));
    } catch (error) {
      Object.assign(problem, { textContent: `${capital(error.message)}.`, hidden: false });
    }
  }
  const about = "Job id or name";
  return h("form", { class: "search", role: "search", onsubmit: find },
    h("input", { name: "text", type: "search", required: true, placeholder: about, "aria-label": about }),
    h("button", null, "Find"),
    problem);
}

function filterForm(tasks, { state, task, tenant }) {
  const apply = (event) => {
    event.preventDefault();
    const { elements } = event.currentTarget;
    go("jobs", { state, task: elements.task.value, tenant: elements.tenant.value });
  };
  const isListed = !task || tasks.some(({ exact }) => exact === task);
  const options = [{ exact: "", shown: "All" }, ...tasks, ...(isListed ? [] : [{ exact: task, shown: task }])];
  return h("form", { class: "filters", onsubmit: apply },
    h("label", null, "Task ",
      h("select", { name: "task", onchange: ({ target }) => target.form.requestSubmit() },
        options.map(({ exact, shown }) =>
          h("option", { value: exact, selected: exact === (task ?? ""), "data-key": exact }, shown)))),
    h("label", null, "Tenant ", h("input", { name: "tenant", type: "search", value: tenant, placeholder: "All" })),
    h("button", null, "Filter"));
}

function stateTabs(counts, chosen) {
  const all = counts && Object.values(counts).reduce((sum, count) => sum + count);
  const tab = (state, title, count) =>
    h("a", { href: link("jobs", { ...chosen, state }), "aria-current": state === chosen.state && "true" },
      title, counts && [" ", h("span", { class: "muted" }, number(count))]);
  return h("nav", { class: "segments", "aria-label": "States" },
    tab(undefined, "All", all), STATES.map((state) => tab(state, capital(state), counts?.[state])));
}

const stateCell = (job) =>
  h("div", { class: "progress" },
    pill(job.state),
    job.due_at && ago(job.due_at),
    job.state === "running" && job.progress && (progressBar(job) || progressText(job.progress)));

function jobTable(overview, jobs, chosen) {
  const columns = [
    { title: "Job", class: "clip", cell: jobLink },
    { title: "State", cell: stateCell },
    { title: "Task", class: "clip", cell: (job) => termLink("task", job.task, chosen) },
    placeColumns(overview)[0],
    optional(jobs, "tenant", "Tenant", "clip", (tenant) => termLink("tenant", tenant, chosen)),
    optional(jobs, "priority", "Priority", "number"),
    { title: "Enqueued", cell: (job) => job.enqueued_at && ago(job.enqueued_at) },
    { title: "Arguments", class: "value", cell: (job) => h("code", null, job.preview) },
    { title: "Actions", class: "number changes", cell: (job) => actionButton(job, { small: true }) },
  ];
  return h("div", { class: "card" }, table("Jobs", columns, jobs, (job) => job.id));
}

export function jobsPage(root) {
  const [chosen, { before, enqueued }] = [filters(), route()];
  const [form, list] = [h("div"), h("div", { class: "page" }, h("p", { class: "muted" }, "Reading the jobs…"))];
  root.append(h("div", { class: "toolbar" }, searchForm(), form), list);
  const pager = (title, fields) => h("a", { class: "button", href: link("jobs", { ...chosen, ...fields }) }, title);
  return async (overview) => {
    const { queue } = scope();
    const { jobs, more, counts, tasks } = await ask("jobs", { queue, ...chosen, before, enqueued });
    const isNarrowed = before || queue || Object.values(chosen).some(Boolean);
    const advice = isNarrowed
      ? ["None matches. ", h("a", { href: "#/jobs" }, "Show every job")]
      : "A job is listed from when it is enqueued until its result expires.";
    update(form, filterForm(tasks, chosen));
    update(list,
      h("div", { class: "toolbar" }, stateTabs(counts, chosen)),
      jobs.length ? jobTable(overview, jobs, chosen) : empty("No jobs", advice),
      h("div", { class: "buttons", "data-key": "pager" },
        before != null && pager("Newest"),
        more && pager("Older", { before: jobs.at(-1).id, enqueued: jobs.at(-1).enqueued_at })));
  };
}
