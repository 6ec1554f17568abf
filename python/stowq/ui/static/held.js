// Who holds what, and for how long.

import { positionButton } from "./detail.js";
import { h, update } from "./dom.js";
import { duration, number } from "./format.js";
import { contentColumns, empty, placeColumns, secondsSince, table } from "./parts.js";
import { scope } from "./route.js";
import { ask } from "./server.js";

export function heldPage(root) {
  return async (overview) => {
    const { holdings, more } = await ask("holdings", scope());
    if (!holdings.length) {
      const why = overview.totals.paused ? "delivery is paused" : "no worker is taking them";
      const waiting = overview.totals.ready > 0 && ` Messages are ready, so perhaps ${why}.`;
      update(root, empty("Nothing is in flight", "No process holds a message now.", waiting));
      return;
    }
    const columns = [
      { title: "Process", cell: (row) => (row.pid ? `PID ${row.pid}` : "An HTTP worker") },
      { title: "Held for", class: "number", cell: (row) => duration(secondsSince(row.since)) },
      ...placeColumns(overview),
      {
        title: "Position",
        cell: (row) => [positionButton(row), row.count > 1 && ` and ${number(row.count - 1)} more`],
      },
      { title: "Attempt", class: "number", cell: (row) => row.attempt },
      ...contentColumns(holdings),
    ];
    update(root,
      h("div", { class: "card" },
        table("Held messages", columns, holdings, (row) => [row.queue, row.group, row.position])),
      more > 0 && h("p", { class: "muted" }, `And ${number(more)} more, held for less long.`));
  };
}
