// One message, whole, with what can be done to a dead letter.

import { h } from "./dom.js";
import { capital, counted, size } from "./format.js";
import { act, ago, confirmed, definitions, failure, jobTitle, modal, pill, toast } from "./parts.js";
import { refresh } from "./route.js";
import { ask, tell } from "./server.js";

const placeOf = ({ queue, group, position }) => ({ queue, group, position });

export const positionButton = (row) =>
  h("button", {
    class: "link",
    "aria-label": `Show message ${row.position}`,
    onclick: () => showMessage(row),
  }, row.position);

const nameOf = ({ job, position }) => (job ? `dead job ${jobTitle({ id: job })}` : `dead letter ${position}`);

export const retryLetter = (row) => act("retry-letter", placeOf(row), () => `Retried ${nameOf(row)}.`);

export const dropping = (count, areJobs) =>
  areJobs
    ? `This cancels ${counted(count, "job")} for good.`
    : `This deletes ${counted(count, "message")} for good.`;

export async function dropLetter(row) {
  const question = `Drop ${nameOf(row)}?`;
  if (!(await confirmed(question, dropping(1, row.job), "Drop"))) return false;
  await act("drop-letter", placeOf(row), () => `Dropped ${nameOf(row)}.`);
  return true;
}

function facts(message) {
  const pairs = [
    ["Queue", message.queue || null],
    ["Group", message.group],
    ["Task", message.task],
    ["Key", message.key],
    ["Tenant", message.tenant?.shown],
    ["Priority", message.priority],
    ["Stored", ago(message.timestamp)],
    ["Expires", message.expires && ago(message.expires)],
    ["Due", message.due && ago(message.due)],
    ["Attempts", message.attempts],
    ["Body", message.codec && `${size(message.size)}, ${message.codec}`],
  ];
  return definitions(pairs);
}

function editor(message, close) {
  const text = h("textarea", { rows: 12, spellcheck: "false", "aria-label": "New value" });
  text.value = message.body;
  const problem = h("p", { class: "alarm", role: "alert" });
  async function save(event) {
    event.preventDefault();
    try {
      await tell("edit-letter", { ...placeOf(message), text: text.value });
    } catch (error) {
      problem.textContent = `${capital(error.message)}.`;
      return;
    }
    close();
    toast(`Changed ${nameOf(message)}, and retried it.`);
    refresh();
  }
  return h("form", { onsubmit: save }, text, problem,
    h("div", { class: "buttons" },
      h("button", { type: "button", onclick: close }, "Cancel"),
      h("button", { class: "primary" }, "Save and retry")));
}

export async function showMessage(row, { editing = false } = {}) {
  let message;
  try {
    message = await ask("message", placeOf(row));
  } catch (error) {
    return toast(`${capital(error.message)}.`, "bad");
  }
  const close = () => dialog.close();
  const edit = () => {
    value.replaceChildren(editor(message, close));
    value.querySelector("textarea").focus();
  };
  const isDead = message.state === "dead";
  const value = h("div", null,
    h("pre", { tabindex: 0 }, message.body),
    isDead && !message.editable && h("p", { class: "muted changes" },
      "This value cannot be edited here: use ", h("code", null, "stowq dead edit --file"), "."),
    isDead && h("div", { class: "buttons changes" },
      h("button", { class: "danger", onclick: async () => (await dropLetter(message)) && close() },
        "Drop"),
      message.editable && h("button", { onclick: edit }, "Edit"),
      h("button", { class: "primary", onclick: () => retryLetter(message).then(close) }, "Retry")));
  const title = message.job ? `Job ${jobTitle({ id: message.job })}` : `Message ${message.position}`;
  const state = pill(message.state === "held" ? "in flight" : message.state, message.state);
  const dialog = modal(title, "detail",
    h("div", { class: "heading" },
      h("h2", null, title, " ", state),
      h("button", { class: "quiet", onclick: close }, "Close")),
    facts(message),
    h("h3", null, "Value"),
    value,
    message.headers.length > 0 && [h("h3", null, "Headers"), definitions(message.headers)],
    message.failures.length > 0 && [h("h3", null, "Failures"), message.failures.map(failure)]);
  if (editing && isDead && message.editable) edit();
}
