// A group's largest tenants. Counting them reads the backlog, so it is done once, and then on request.

import { h, update } from "./dom.js";
import { capital, clock, counted, duration, number } from "./format.js";
import { empty, figure, table, termLink } from "./parts.js";
import { refresh } from "./route.js";
import { Refusal, ask } from "./server.js";

function limits({ rate, concurrency }, areJobs) {
  const set = [
    rate && `start ${rate}`,
    concurrency && `have ${number(concurrency)} in flight`,
  ].filter(Boolean);
  if (set.length) return `Each tenant may ${set.join(", and ")}.`;
  return areJobs ? "Limits for tenants are in each task's code." : "Tenants have no limits.";
}

function tenantTable({ tenants, messages }, { queue }, areJobs) {
  const name = ({ tenant }) => {
    if (!tenant) return h("i", null, "no tenant");
    return areJobs ? termLink("tenant", tenant, { queue }) : tenant.shown;
  };
  const share = (row) => {
    const value = (row.ready + row.delayed + row.in_flight) / messages;
    return h("div", { class: "progress" },
      h("progress", { value, "aria-hidden": "true" }), `${Math.round(value * 100)}%`);
  };
  const columns = [
    { title: "Tenant", class: "value", cell: name },
    { title: "Share of the backlog", cell: share },
    figure(areJobs ? "Queued" : "Ready", (row) => number(row.ready)),
    figure(areJobs ? "Scheduled" : "Delayed", (row) => number(row.delayed)),
    figure(areJobs ? "Running" : "In flight", (row) => number(row.in_flight)),
    figure("Oldest", (row) => duration(row.oldest_age)),
  ];
  return h("div", { class: "card" }, table("Tenants", columns, tenants, (row) => row.tenant?.exact ?? null));
}

export function tenantsPage(root) {
  let isWanted = true;
  const again = h("button", {
    onclick: () => {
      isWanted = true;
      refresh();
    },
  }, "Count again");
  const [about, list] = [h("p", { class: "grow" }), h("div", { class: "page" })];
  root.append(h("div", { class: "toolbar" }, about, again), list);
  let place;
  return async ({ groups, noun, kind, now }) => {
    if (!isWanted) return;
    if (!groups.length) return update(list, empty("Nothing to show yet", `There is no ${noun}.`));
    isWanted = false;
    // Of several groups, the one with the largest backlog. It then stays.
    const { queue, group } = groups.reduce((most, each) => (each.lag > most.lag ? each : most));
    place ??= { queue, group };
    update(about, h("span", { class: "muted" }, "Reading the backlog…"));
    let found;
    try {
      found = await ask("tenants", place);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      return update(about, h("span", { class: "alarm", role: "alert" }, `${capital(error.message)}.`));
    }
    const areJobs = kind === "tasks";
    const where = areJobs ? `queue ${place.queue}` : `group ${place.group}`;
    update(about,
      h("b", null, limits(found, areJobs)), " ",
      h("span", { class: "muted" }, `Counted at ${clock(now)} in ${where}.`,
        groups.length > 1 && " Choose another at the top of the page."));
    update(list,
      found.tenants.length
        ? tenantTable(found, place, areJobs)
        : empty("No tenants", "A tenant is listed while it has something waiting or under way."),
      found.more > 0 && h("p", { class: "muted" }, `And ${counted(found.more, "smaller tenant")}.`));
  };
}
