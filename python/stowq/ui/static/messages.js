// The message browser: one page of one group of one queue, from any position on.

import { positionButton } from "./detail.js";
import { h, update } from "./dom.js";
import { capital } from "./format.js";
import { ago, contentColumns, empty, table } from "./parts.js";
import { go, link, route } from "./route.js";
import { ask } from "./server.js";

const STATES = {
  ready: "Ready",
  delayed: "Delayed",
  held: "In flight",
  dead: "Dead",
  stored: "All stored",
};

function toolbar(place, state, start) {
  const jump = (event) => {
    event.preventDefault();
    go("messages", { ...place, state, start: event.target.elements.start.value });
  };
  const tab = ([name, title]) =>
    h("a", {
      href: link("messages", { state: name }),
      "aria-current": name === state && "true",
    }, title);
  return h("div", { class: "toolbar" },
    h("nav", { class: "segments", "aria-label": "States" }, Object.entries(STATES).map(tab)),
    h("form", { onsubmit: jump },
      h("label", null, "From position ",
        h("input", { name: "start", type: "number", min: 0, value: start })),
      h("button", null, "Go")));
}

export function messagesPage(root) {
  let place;
  return async ({ groups, noun }) => {
    if (!groups.length) return update(root, empty("Nothing to show yet", `There is no ${noun}.`));
    const { state = "ready", start } = route();
    // Of several groups, the first that has something to show. It then stays.
    const { queue, group } = groups.find((each) => each[state === "held" ? "in_flight" : state]) ?? groups[0];
    place ??= { queue, group };
    const { messages, damage, next, newest } = await ask("messages", { ...place, state, start });
    const columns = [
      { title: "Position", cell: (row) => positionButton({ ...place, ...row }) },
      { title: "Stored", cell: (row) => ago(row.timestamp) },
      ...contentColumns(messages),
    ];
    const pager = (title, fields) =>
      h("a", { class: "button", href: link("messages", { ...place, state, ...fields }) }, title);
    const where = [place.queue && `${noun} ${place.queue}`, place.group && `group ${place.group}`];
    update(root,
      toolbar(place, state, start),
      groups.length > 1 && h("p", { class: "muted", "data-key": "where" },
        `${capital(where.filter(Boolean).join(", "))}. Choose another at the top of the page.`),
      damage.map((text) => h("p", { class: "alarm", "data-key": text }, text)),
      messages.length
        ? h("div", { class: "card" }, table("Messages", columns, messages, (row) => row.position))
        : empty("No messages", `Nothing under “${STATES[state]}”`, start && ` from ${start} on`, "."),
      h("div", { class: "buttons", "data-key": "pager" },
        start != null && pager("First page"),
        next != null && pager("Next page", { start: next }),
        next != null && pager("Newest", { start: newest, state: "stored" })));
  };
}
