// The first page: counts, charts, and a row for each group.

import { Chart, roundTop } from "./chart.js";
import { h, update } from "./dom.js";
import { capital, counted, duration, number, rate, short, size } from "./format.js";
import { act, empty, pill, table } from "./parts.js";
import { link } from "./route.js";

const ROUND_SECONDS = [10, 30, 60, 120, 240, 600, 1200, 3600, 7200, 14400, 43200, 86400];

const charts = () => [
  new Chart({
    title: "Depth",
    about: "messages",
    tick: short,
    exact: number,
    series: [
      { name: "Ready", tone: "ready", read: (point) => point.ready },
      { name: "Delayed", tone: "delayed", read: (point) => point.delayed },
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
    series: [{ name: "Oldest ready message", tone: "lag", read: (point) => point.oldest_age }],
  }),
];

function tiles(totals) {
  const tile = (title, value, href, tone) =>
    h(href ? "a" : "div", { class: `card tile ${tone ?? ""}`, href },
      h("span", { class: "muted" }, title), h("strong", null, value));
  return [
    tile("Ready", number(totals.ready), link("messages")),
    tile("Delayed", number(totals.delayed), link("messages", { state: "delayed" })),
    tile("In flight", number(totals.in_flight), link("held")),
    tile("Dead letters", number(totals.dead), link("dead"), totals.dead ? "alarm" : ""),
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

function groupTable({ groups, noun, kind }) {
  if (!groups.length) return empty("Nothing to show yet", `Each ${noun} appears here once it is made.`);
  const figure = (title, cell) => ({ title, class: "number", cell });
  const dead = ({ queue, group, dead }) =>
    dead ? h("a", { class: "alarm", href: link("dead", { queue, group }) }, number(dead)) : "0";
  const columns = [
    { title: capital(noun), cell: (row) => row.queue, when: kind !== "queue" },
    {
      title: "Group",
      cell: (row) => [row.group ?? h("i", null, "none yet"), " ", row.paused && pill("paused")],
    },
    figure("Ready", (row) => number(row.ready)),
    figure("Delayed", (row) => number(row.delayed)),
    figure("In flight", (row) => number(row.in_flight)),
    figure("Dead", dead),
    figure("Lag", (row) => number(row.lag)),
    figure("Oldest", (row) => duration(row.oldest_age)),
    figure("In/s", (row) => (row.flow ? rate(row.flow.enqueue_rate) : "–")),
    figure("Out/s", (row) => (row.flow ? rate(row.flow.ack_rate) : "–")),
    figure("Drains in", drain),
    figure("Delivery", switchOf),
  ];
  return h("div", { class: "card" }, table("Groups", columns, groups, (r) => [r.queue, r.group]));
}

export function overviewPage(root) {
  const [top, bottom, drawn] = [h("div", { class: "tiles" }), h("div"), charts()];
  root.append(top, h("div", { class: "charts" }, drawn.map((chart) => chart.element)), bottom);
  return (overview) => {
    update(top, tiles(overview.totals));
    for (const chart of drawn) chart.draw(overview.points);
    update(bottom, groupTable(overview));
  };
}
