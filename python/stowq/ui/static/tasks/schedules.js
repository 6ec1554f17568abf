// The schedules, by name, with their next ticks.

import { h, update } from "../dom.js";
import { moment, span } from "../format.js";
import { ago, empty, placeColumns, table, termLink } from "../parts.js";
import { link, route, scope } from "../route.js";
import { sparingly } from "../server.js";

const timetable = ({ cron, tz, every }) =>
  cron ? [h("code", null, cron), " ", h("span", { class: "muted" }, tz)] : `every ${span(every)}`;

const nextTick = ({ next_at }) =>
  next_at
    ? [ago(next_at), " ", h("span", { class: "muted" }, moment(next_at))]
    : h("i", null, "unknown: this server lacks the time zone, or the extra “cron”");

export function schedulesPage(root) {
  const { skip } = route();
  const read = sparingly("schedules", { queue: scope().queue, skip });
  const pager = (title, fields) => h("a", { class: "button", href: link("schedules", fields) }, title);
  return async (overview) => {
    const { schedules, next } = await read();
    const columns = [
      { title: "Name", class: "clip", cell: (row) => (row.is_stored ? row.name : h("i", null, "@app.cron")) },
      { title: "Task", class: "clip", cell: (row) => termLink("task", row.task) },
      placeColumns(overview)[0],
      { title: "When", cell: timetable },
      { title: "Next tick", cell: nextTick },
      { title: "Arguments", class: "value", cell: (row) => h("code", null, row.arguments) },
    ];
    const advice = ["One that ", h("code", null, "@app.cron"), " declares is listed only while a worker runs."];
    update(root,
      schedules.length
        ? h("div", { class: "card" }, table("Schedules", columns, schedules, (row) => [row.name, row.is_stored]))
        : empty("No schedules", advice),
      h("div", { class: "buttons", "data-key": "pager" },
        skip != null && pager("First page"),
        next != null && pager("Next page", { skip: next })));
  };
}
