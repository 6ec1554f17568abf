// A row for each task: its jobs by state, its rate, its failures and its durations.

import { h, svg, update } from "../dom.js";
import { capital, counted, number, span } from "../format.js";
import { empty, figure, table, termLink } from "../parts.js";
import { link } from "../route.js";
import { ask } from "../server.js";

const STATES = ["blocked", "scheduled", "queued", "running", "dead"];
const [BAR, TALLEST] = [7, 24];
// The counts are of all queues, so the links lead to all.
const EVERYWHERE = { queue: null, group: null };

const range = (buckets, index) =>
  buckets[index].bound == null ? `> ${span(buckets[index - 1].bound)}` : `≤ ${span(buckets[index].bound)}`;

function quantile({ durations, successes }, share) {
  if (!successes) return "–";
  let sum = 0;
  return range(durations, durations.findIndex(({ jobs }) => (sum += jobs) >= share * successes));
}

function histogram({ durations, successes }) {
  if (!successes) return null;
  const most = Math.max(...durations.map(({ jobs }) => jobs));
  const about = durations.map(({ jobs }, index) => `${range(durations, index)}: ${counted(jobs, "job")}`);
  const label = about.filter((_, index) => durations[index].jobs).join(", ");
  return svg("svg", { class: "histogram", role: "img", "aria-label": label, width: BAR * about.length, height: TALLEST },
    durations.map(({ jobs }, index) => {
      const height = jobs ? Math.max((jobs / most) * TALLEST, 3) : 2;
      return svg("rect", { class: jobs > 0 && "filled", x: index * BAR, y: TALLEST - height, width: BAR - 1, height },
        svg("title", null, about[index]));
    }));
}

const stateColumn = (state) =>
  figure(capital(state), (row) =>
    row[state]
      ? h("a", {
          class: state === "dead" && "alarm",
          href: link("jobs", { ...EVERYWHERE, state, task: row.task.exact }),
        }, number(row[state]))
      : h("span", { class: "muted" }, "0"));

const COLUMNS = [
  { title: "Task", class: "clip", cell: (row) => termLink("task", row.task, EVERYWHERE) },
  ...STATES.map(stateColumn),
  figure("Per minute", (row) => number(row.rate * 60)),
  figure("Successes", (row) => number(row.successes)),
  figure("Failures", (row) => number(row.failures)),
  figure("Mean", (row) => (row.successes ? span(row.seconds / row.successes) : "–")),
  figure("95%", (row) => quantile(row, 0.95)),
  { title: "Durations", cell: histogram },
];

export function tasksPage(root) {
  root.append(h("p", { class: "muted" }, "Reading the jobs…"));
  return async () => {
    const { tasks, more } = await ask("tasks", {});
    if (!tasks.length) return update(root, empty("No tasks yet", "A task appears here with its first job."));
    update(root,
      h("div", { class: "card" }, table("Tasks", COLUMNS, tasks, (row) => row.task.exact)),
      h("p", { class: "muted" },
        more > 0 && `And ${counted(more, "more task")}. `,
        "“Per minute” is the successes of the last minute. Failures are failed attempts, and durations are those of successes."));
  };
}
