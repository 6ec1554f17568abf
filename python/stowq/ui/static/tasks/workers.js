// The live worker processes, and what each is running.

import { h, update } from "../dom.js";
import { counted, number } from "../format.js";
import { ago, empty, figure, jobLink, table } from "../parts.js";
import { link, scope } from "../route.js";
import { ask } from "../server.js";

function runningJobs({ running, busy }) {
  if (!busy) return h("i", null, "idle");
  const rest = busy - running.length;
  return [
    running.map((job) => h("div", { "data-key": job.id }, jobLink(job), " ", job.task?.shown)),
    rest > 0 && h("a", { class: "muted", href: link("jobs", { state: "running" }) }, `and ${number(rest)} more`),
  ];
}

const COLUMNS = [
  { title: "Process", cell: (row) => `PID ${row.pid}` },
  { title: "Host", class: "clip", cell: (row) => row.host },
  { title: "Queues", class: "clip", cell: (row) => row.queues.join(", ") },
  { title: "Started", cell: (row) => ago(row.started_at) },
  figure("Busy", (row) => `${number(row.busy)} of ${number(row.concurrency)}`),
  { title: "Running", class: "value", cell: runningJobs },
];

export function workersPage(root) {
  return async () => {
    const { queue } = scope();
    const { workers, more } = await ask("workers", { queue });
    if (!workers.length) {
      const title = queue ? `No worker serves the queue ${queue}` : "No worker is running";
      return update(root, empty(title, "Start one with ", h("code", null, "stowq worker MODULE:APP"), "."));
    }
    update(root,
      h("div", { class: "card" }, table("Workers", COLUMNS, workers, (row) => [row.host, row.pid, row.started_at])),
      more > 0 && h("p", { class: "muted" }, `And ${counted(more, "newer worker")}.`));
  };
}
