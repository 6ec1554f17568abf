// Pieces that several pages use.

import { h } from "./dom.js";
import { capital, duration } from "./format.js";
import { link, refresh } from "./route.js";
import { tell } from "./server.js";

const TOAST_MILLISECONDS = 6000;
let skew = 0;
let toastTimer;

// Ages are taken by the server's clock, which stamped the messages.
export function setServerTime(seconds) {
  skew = seconds * 1000 - Date.now();
}

export const secondsSince = (time) => (Date.now() + skew - Date.parse(time)) / 1000;

export function ago(time) {
  const seconds = secondsSince(time);
  const text = seconds < -1 ? `in ${duration(-seconds)}` : `${duration(seconds)} ago`;
  return h("time", { datetime: time, title: time }, text);
}

export const pill = (text, tone = text) => h("span", { class: `pill ${tone}` }, text);

export const empty = (title, ...advice) =>
  h("div", { class: "empty card", "data-key": title }, h("h2", null, title), h("p", null, advice));

// `columns` are {title, cell, class, when}. A column whose `when` is false is left out.
export function table(caption, columns, rows, key) {
  const shown = columns.filter((column) => column.when !== false);
  const head = shown.map((each) => h("th", { scope: "col", class: each.class }, each.title));
  const line = (row) =>
    h("tr", { "data-key": JSON.stringify(key(row)) },
      shown.map((each) => h("td", { class: each.class }, each.cell(row))));
  return h("div", { class: "scroll" },
    h("table", { "aria-label": caption },
      h("thead", null, h("tr", null, head)),
      h("tbody", null, rows.map(line))));
}

// The columns that say where a row is from, where the directory has more than one such place.
export function placeColumns({ noun, choices }) {
  const several = (field) => new Set(choices.map((each) => each[field])).size > 1;
  return [
    { title: capital(noun), cell: (row) => row.queue, when: several("queue") },
    { title: "Group", cell: (row) => row.group, when: several("group") },
  ];
}

export const figure = (title, cell) => ({ title, class: "number", cell });

// A column that is there only if one of `rows` has its field.
export const optional = (rows, field, title, kind, show = (value) => value) => ({
  title,
  class: kind,
  cell: (row) => (row[field] ? show(row[field]) : null),
  when: rows.some((row) => row[field]),
});

// Of the pairs whose fact is known.
export const definitions = (pairs) =>
  h("dl", null,
    pairs.filter(([, fact]) => fact || fact === "").map(([name, fact]) => [h("dt", null, name), h("dd", null, fact)]));

export const failure = ({ number, time, text }, index) =>
  h("details", { open: index === 0, "data-key": `failure ${number}` },
    h("summary", null, `Failure ${number}, `, ago(time)), h("pre", { tabindex: 0 }, text));

// The end of an id is its signature, which tells it from any other.
export const jobTitle = ({ id, name }) => name ?? `…${id.slice(-8)}`;

export const jobLink = (job) =>
  h("a", { href: link("job", { id: job.id }), title: job.id, class: !job.name && "id" }, jobTitle(job));

// A task or a tenant, as a link to its jobs.
export const termLink = (field, term, fields) =>
  term && h("a", { class: "plain", href: link("jobs", { ...fields, [field]: term.exact }) }, term.shown);

export const contentColumns = (rows) => [
  optional(rows, "task", "Task", "clip"),
  optional(rows, "key", "Key", "clip"),
  optional(rows, "tenant", "Tenant", "clip", (tenant) => tenant.shown),
  optional(rows, "priority", "Priority", "number"),
  optional(rows, "expires", "Expires", null, ago),
  { title: "Value", class: "value", cell: (row) => h("code", null, row.preview) },
];

export function toast(text, tone = "") {
  const place = document.getElementById("toast");
  place.replaceChildren(h("div", { class: `toast ${tone}` }, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => place.replaceChildren(), TOAST_MILLISECONDS);
}

// Does something on the server, and says how it went. `describe` gets the count of changes.
export async function act(name, fields, describe) {
  try {
    toast(describe((await tell(name, fields)).count));
  } catch (error) {
    toast(`${capital(error.message)}.`, "bad");
  }
  refresh();
}

export function modal(label, kind, ...children) {
  const dialog = h("dialog", { class: kind, "aria-label": label }, children);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function confirmed(question, consequence, verb) {
  const dialog = modal(question, "question",
    h("h2", null, question),
    h("p", null, consequence),
    h("div", { class: "buttons" },
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Keep"),
      h("button", { class: "primary danger", onclick: () => dialog.close("yes") }, verb)));
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"));
  });
}
