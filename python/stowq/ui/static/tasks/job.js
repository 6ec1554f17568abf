// One job, whole.

import { actionButton, progressBar, progressText } from "./actions.js";
import { showMessage } from "../detail.js";
import { h, update } from "../dom.js";
import { capital, counted, span } from "../format.js";
import { graphPicture, revealCentre } from "./graph.js";
import { ago, definitions, empty, failure, pill, secondsSince, table, termLink } from "../parts.js";
import { link, route } from "../route.js";
import { Refusal, ask, sparingly } from "../server.js";

const CONDITIONS = {
  succeeded: "its condition: all before it have succeeded",
  ended: "its condition: all before it have ended",
  failed: "its condition: any before it is dead or cancelled",
};

const panel = (title, about, ...children) =>
  h("section", { class: "card panel", "aria-label": title, "data-key": title },
    h("h2", null, title, about && [" ", h("span", { class: "muted" }, about)]), children);

function heading(job) {
  const edit = () => showMessage({ queue: job.queue, position: job.position }, { editing: true });
  return h("section", { class: "card panel", "data-key": "heading" },
    h("div", { class: "heading" },
      h("div", { class: "grow" },
        h("h2", { class: "title" }, job.task?.shown ?? "Job", " ", pill(job.state),
          job.is_stopping && [" ", pill("stopping", "paused")]),
        h("p", { class: "muted" }, h("code", null, job.id))),
      h("div", { class: "buttons" },
        job.state === "dead" && h("button", { class: "changes", onclick: edit }, "Edit arguments"),
        actionButton(job))),
    job.reason && h("p", null, `Cancelled: ${job.reason}.`),
    job.progress && h("div", { class: "progress" },
      progressBar(job), h("span", null, progressText(job.progress)), h("b", null, job.progress.note)));
}

function facts(job) {
  const time = (field) => job[field] && ago(job[field]);
  const seconds = job.finished_at
    ? (Date.parse(job.finished_at) - Date.parse(job.started_at)) / 1000
    : secondsSince(job.started_at);
  return definitions([
    ["Name", job.name],
    ["Task", termLink("task", job.task)],
    ["Queue", job.queue],
    ["Tenant", termLink("tenant", job.tenant)],
    ["Priority", job.priority],
    ["Key", job.key],
    ["Attempts", String(job.attempts)],
    ["Worker", job.worker && `PID ${job.worker}`],
    ["Enqueued", time("enqueued_at")],
    ["Due", time("due_at")],
    ["Expires", !job.attempts && time("expires_at")],
    ["Started", time("started_at")],
    ["Finished", time("finished_at")],
    [job.finished_at ? "Took" : "Running for", job.started_at && span(Math.max(seconds, 0))],
  ]);
}

function values(job) {
  const text = (content) => h("pre", { tabindex: 0 }, content);
  const isShort = job.arguments == null && job.preview;
  return panel("Arguments", isShort ? "in short" : null,
    text(job.arguments ?? (job.preview || (job.preview == null ? "(not kept)" : "(none)"))),
    job.result != null && [h("h3", null, "Result ", h("span", { class: "muted" }, "in short")), text(job.result)],
    job.headers.length > 0 && [h("h3", null, "Headers"), definitions(job.headers)]);
}

function steps({ steps, earlier_steps }) {
  const columns = [
    { title: "Step", class: "clip", cell: (step) => step.name },
    { title: "Finished", cell: (step) => ago(step.time) },
    { title: "Result", class: "value", cell: (step) => h("code", null, step.result) },
  ];
  return panel("Steps", earlier_steps ? `after ${counted(earlier_steps, "earlier step")}` : null,
    table("Steps", columns, steps, (step) => step.name));
}

function draw(root, job, graph) {
  const hasGraph = graph != null && graph.jobs.length + graph.rests.length > 1;
  const isFirstPicture = hasGraph && !root.querySelector(".graph");
  update(root,
    heading(job),
    hasGraph && panel("Graph", CONDITIONS[graph.when], graphPicture(graph, job)),
    h("div", { class: "halves", "data-key": "halves" }, panel("Details", null, facts(job)), values(job)),
    job.failures.length > 0 && panel("Failures", null, job.failures.map(failure)),
    job.steps.length > 0 && steps(job));
  if (isFirstPicture) revealCentre(root);
}

export function jobPage(root) {
  const { id } = route();
  const readGraph = sparingly("graph", { id });
  return async () => {
    try {
      const job = await ask("job", { id });
      // The graph needs the index, which a large backlog makes slow at first.
      if (!root.hasChildNodes()) draw(root, job, null);
      draw(root, job, await readGraph());
    } catch (error) {
      if (!(error instanceof Refusal) || error.status !== 404) throw error;
      const way = h("a", { href: link("jobs") }, "Show the jobs");
      update(root, empty("No such job", `${capital(error.message)}. `, way));
    }
  };
}
