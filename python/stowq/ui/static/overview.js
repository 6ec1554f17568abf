// The first page: counts, charts, and a row for each group.

import { Chart, roundTop } from "./chart.js";
import { h, update } from "./dom.js";
import { capital, counted, duration, number, rate, short, size } from "./format.js";
import { act, empty, figure, pill, table } from "./parts.js";
import { link } from "./route.js";

const ROUND_SECONDS = [10, 30, 60, 120, 240, 600, 1200, 3600, 7200, 14400, 43200, 86400];

const MESSAGES = {
  one: "message",
  ready: ["Ready", "messages"],
  delayed: ["Delayed", "messages", { state: "delayed" }],
  in_flight: ["In flight", "held"],
  dead: ["Dead letters", "dead"],
};
const JOBS = {
  one: "job",
  ready: ["Queued", "jobs", { state: "queued" }],
  delayed: ["Scheduled", "jobs", { state: "scheduled" }],
  in_flight: ["Running", "jobs", { state: "running" }],
  dead: ["Dead jobs", "dead"],
};

// What a location calls its contents, and for each count its title and the page that lists it.
const wordsOf = ({ kind }) => (kind === "tasks" ? JOBS : MESSAGES);

const charts = (words) => [
  new Chart({
    title: "Depth",
    about: `${words.one}s`,
    tick: short,
    exact: number,
    series: [
      { name: words.ready[0], tone: "ready", read: (point) => point.ready },
      { name: words.delayed[0], tone: "delayed", read: (point) => point.delayed },
      { name: "Dead", tone: "dead", read: (point) => point.dead },
    ],
  }),
  new Chart({
    title: "Throughput",
    about: "per second",
    tick: short,
    exact: rate,
    series: [
      { name: "In", tone: "ready", read: (point) => point.enqueue_rate },
      { name: "Out", tone: "held", read: (point) => point.ack_rate },
    ],
  }),
  new Chart({
    title: "Lag",
    about: "time behind",
    tick: duration,
    exact: duration,
    top: (most) => ROUND_SECONDS.find((top) => top >= most) ?? roundTop(most / 86400) * 86400,
    series: [
      {
        name: `Oldest ${words.ready[0].toLowerCase()} ${words.one}`,
        tone: "lag",
        read: (point) => point.oldest_age,
      },
    ],
  }),
];

function tiles({ totals, workers }, words) {
  const tile = (title, value, href, tone) =>
    h(href ? "a" : "div", { class: `card tile ${tone ?? ""}`, href },
      h("span", { class: "muted" }, title), h("strong", null, value));
  const count = (field) => {
    const [title, ...place] = words[field];
    return tile(title, number(totals[field]), link(...place), field === "dead" && totals.dead ? "alarm" : "");
  };
  return [
    ["ready", "delayed", "in_flight", "dead"].map(count),
    workers && tile("Workers", number(workers.serving), link("workers")),
    tile("Expired", number(totals.expired)),
    tile("Dropped", number(totals.dropped)),
    tile("On disk", size(totals.disk_bytes)),
  ];
}

function switchOf({ queue, group, paused }) {
  if (group == null) return null;
  const [name, verb] = paused ? ["resume", "Resumed"] : ["pause", "Paused"];
  const what = [queue, group].filter(Boolean).join(", ");
  return h("button", {
    class: "small",
    "aria-label": `${capital(name)} ${what}`,
    onclick: () => act(name, { queue, group }, (count) => `${verb} ${counted(count, "group")}.`),
  }, capital(name));
}

function drain({ flow, ready }) {
  if (!flow || !ready) return "–";
  return flow.time_to_drain == null ? "not draining" : duration(flow.time_to_drain);
}

function groupTable({ groups, noun, kind }, words) {
  if (!groups.length) return empty("Nothing to show yet", `Each ${noun} appears here once it is made.`);
  const paused = (row) => row.paused && [" ", pill("paused")];
  const dead = ({ queue, group, dead }) =>
    dead ? h("a", { class: "alarm", href: link("dead", { queue, group }) }, number(dead)) : "0";
  const columns = [
    { title: capital(noun), cell: (row) => [row.queue, kind === "tasks" && paused(row)], when: kind !== "queue" },
    {
      title: "Group",
      cell: (row) => [row.group ?? h("i", null, "none yet"), paused(row)],
      when: kind !== "tasks",
    },
    figure(words.ready[0], (row) => number(row.ready)),
    figure(words.delayed[0], (row) => number(row.delayed)),
    figure(words.in_flight[0], (row) => number(row.in_flight)),
    figure("Dead", dead),
    { ...figure("Expired", (row) => number(row.expired)), when: groups.some((row) => row.expired) },
    figure("Lag", (row) => number(row.lag)),
    figure("Oldest", (row) => duration(row.oldest_age)),
    figure("In/s", (row) => (row.flow ? rate(row.flow.enqueue_rate) : "–")),
    figure("Out/s", (row) => (row.flow ? rate(row.flow.ack_rate) : "–")),
    figure("Drains in", drain),
    { title: "Delivery", class: "number changes", cell: switchOf },
  ];
  return h("div", { class: "card" }, table("Groups", columns, groups, (r) => [r.queue, r.group]));
}

export function overviewPage(root) {
  const [top, bottom] = [h("div", { class: "tiles" }), h("div")];
  let drawn;
  return (overview) => {
    const words = wordsOf(overview);
    if (!drawn) {
      drawn = charts(words);
      root.append(top, h("div", { class: "charts" }, drawn.map((chart) => chart.element)), bottom);
    }
    update(top, tiles(overview, words));
    for (const chart of drawn) chart.draw(overview.points);
    update(bottom, groupTable(overview, words));
  };
}
