// What the list of jobs and a job's own page share: its progress, and what can be done to it.

import { h } from "../dom.js";
import { amount } from "../format.js";
import { act, confirmed, jobTitle } from "../parts.js";

const WAITING = ["blocked", "queued", "scheduled"];

export const progressText = ({ done, total }) => amount(done) + (total == null ? "" : ` of ${amount(total)}`);

export const progressBar = ({ progress, state }) =>
  progress.total > 0 &&
  h("progress", { class: state, value: progress.done, max: progress.total, title: progressText(progress) });

// A job that has started since its button was drawn is left to run.
async function cancel(job) {
  const [title, running] = [jobTitle(job), job.state === "running"];
  const [verb, consequence, done] = running
    ? ["Stop", "Its worker interrupts it, as at a timeout, and it is not retried.", "Stopping"]
    : ["Cancel", "It will not run, and nor will the jobs that wait for its success.", "Cancelled"];
  if (!(await confirmed(`${verb} job ${title}?`, consequence, `${verb} job`))) return;
  await act("cancel-job", { id: job.id, running }, (count) =>
    count ? `${done} job ${title}.` : `Job ${title} had ${running ? "" : "started or "}ended, and was left alone.`);
}

const retry = (job) =>
  act("retry-job", { id: job.id }, (count) =>
    count ? `Retried job ${jobTitle(job)}.` : `Job ${jobTitle(job)} is no longer dead.`);

// The button for a job's state, if it has one.
export function actionButton(job, { small = false } = {}) {
  const button = (verb, tone, action) =>
    h("button", {
      class: `changes ${small ? "small" : ""} ${tone}`,
      "aria-label": small && `${verb} job ${jobTitle(job)}`,
      "data-key": verb,
      onclick: () => action(job),
    }, verb);
  if (job.state === "dead") return button("Retry", small ? "" : "primary", retry);
  if (job.state === "running") return !job.is_stopping && button("Stop", "danger", cancel);
  return WAITING.includes(job.state) && button("Cancel", "danger", cancel);
}
