// Dead letters, grouped by cause.

import { dropLetter, dropping, positionButton, retryLetter, showMessage } from "./detail.js";
import { h, update } from "./dom.js";
import { counted, number } from "./format.js";
import {
  act, ago, confirmed, contentColumns, empty, jobLink, pill, placeColumns, table,
} from "./parts.js";
import { go, link, route, scope } from "./route.js";
import { ask } from "./server.js";

const nounOf = ({ kind }) => (kind === "tasks" ? "dead job" : "dead letter");
const done = (verb, overview) => (count) => `${verb} ${counted(count, nounOf(overview))}.`;

function letterTable(overview, letters) {
  const button = (verb, row, onclick, tone = "") =>
    h("button", {
      class: `small ${tone}`,
      "aria-label": `${verb} message ${row.position}`,
      onclick,
    }, verb);
  const columns = [
    ...placeColumns(overview),
    {
      title: overview.kind === "tasks" ? "Job" : "Position",
      cell: (row) => (row.job ? jobLink({ id: row.job }) : positionButton(row)),
    },
    { title: "Died", cell: (row) => ago(row.died) },
    { title: "Attempts", class: "number", cell: (row) => row.attempts },
    ...contentColumns(letters).slice(1),
    {
      title: "Actions",
      class: "number changes",
      cell: (row) => [
        button("Retry", row, () => retryLetter(row)),
        button("Edit", row, () => showMessage(row, { editing: true })),
        button("Drop", row, () => dropLetter(row), "danger"),
      ],
    },
  ];
  return table("Dead letters", columns, letters, (row) => [row.queue, row.group, row.position]);
}

function card(overview, search, cause) {
  const { id, count, letters } = cause;
  const skip = Number(route().skip ?? 0);
  // What died after this page was drawn is not touched.
  const shown = { ...search, cause: id, until: cause.last, count };
  async function drop() {
    const question = `Drop ${counted(count, nounOf(overview))}?`;
    if (await confirmed(question, dropping(count, overview.kind === "tasks"), "Drop")) {
      await act("drop-cause", shown, done("Dropped", overview));
    }
  }
  const retry = () => act("retry-cause", shown, done("Retried", overview));
  const onward = route().cause
    ? ["Next page", { skip: skip + letters.length }]
    : [`List all ${number(count)}`];
  return h("section", { class: "card cause", "data-key": id },
    h("div", { class: "heading" },
      h("strong", { class: "count" }, number(count)),
      h("div", { class: "grow" },
        h("h2", null, cause.error),
        h("p", { class: "muted" }, cause.task && [pill(cause.task, "task"), " "],
          "Last ", ago(cause.last), ", first ", ago(cause.first), ", cause ", h("code", null, id))),
      h("div", { class: "buttons changes" },
        h("button", { class: "danger", onclick: drop }, `Drop ${number(count)}`),
        h("button", { class: "primary", onclick: retry }, `Retry ${number(count)}`))),
    cause.traceback !== "" && h("details", null,
      h("summary", null, "Traceback"), h("pre", { tabindex: 0 }, cause.traceback)),
    letterTable(overview, letters),
    skip + letters.length < count &&
      h("a", { class: "more", href: link("dead", { ...search, cause: id, ...onward[1] }) }, onward[0]));
}

function toolbar(overview, { total, read }, { error, cause }) {
  const find = (event) => {
    event.preventDefault();
    go("dead", { error: event.target.elements.error.value });
  };
  const part = read < total && `, of which the first ${number(read)} are grouped here`;
  return h("div", { class: "toolbar" },
    h("p", { class: "grow" }, h("b", null, counted(total, nounOf(overview))), part,
      (error || cause) && [". ", h("a", { href: link("dead") }, "Show every cause")]),
    h("form", { onsubmit: find, role: "search" },
      h("input", {
        name: "error",
        type: "search",
        value: error,
        placeholder: "Text in the error",
        "aria-label": "Text in the error",
      }),
      h("button", null, "Find")),
    !error && !cause &&
      h("button", { class: "changes", onclick: () => act("retry-all", scope(), done("Retried", overview)) },
        "Retry all"));
}

export function deadPage(root) {
  let found, foundFor;
  return async (overview) => {
    const { error, cause, skip } = route();
    const search = { ...scope(), error };
    // Grouping reads every letter, so it is done again only when there is news.
    const news = `${overview.totals.dead} ${overview.totals.dead_lettered}`;
    if (news !== foundFor) {
      found = await ask("causes", search);
      if (cause) {
        const { letters } = await ask("letters", { ...search, cause, skip });
        found.causes = found.causes.filter(({ id }) => id === cause).map((c) => ({ ...c, letters }));
      }
      foundFor = news;
    }
    if (!found.total) {
      const advice = "One comes here when it is rejected, or has failed all of its attempts.";
      return update(root, empty(`No ${nounOf(overview)}s`, advice));
    }
    update(root,
      toolbar(overview, found, { error, cause }),
      found.causes.map((each) => card(overview, search, each)),
      !found.causes.length && empty("None matches", `Other ${nounOf(overview)}s remain.`),
      found.more > 0 && !cause &&
        h("p", { class: "muted" }, `And ${counted(found.more, "rarer cause")}: use Find.`));
  };
}
