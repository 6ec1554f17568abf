// The picture of a job's graph. The server chooses the jobs and their columns.

import { h, svg } from "../dom.js";
import { number } from "../format.js";
import { jobTitle } from "../parts.js";
import { link } from "../route.js";

const [WIDTH, HEIGHT] = [172, 42];
const [COLUMN, ROW] = [WIDTH + 60, HEIGHT + 16];
const [INSET, MARGIN] = [10, 3];
// As many letters of the monospace font as fit in a node.
const LETTERS = 21;

// A task's name ends with what tells it apart, and a job's name may too.
function ending(text, most) {
  const letters = [...text];
  return letters.length > most ? `…${letters.slice(1 - most).join("")}` : text;
}

function jobNode(job, isCentre) {
  const [task, title] = [job.task?.shown ?? "job", jobTitle(job)];
  const about = `${task}, ${title}, ${job.state}`;
  return svg("a", {
    class: job.state,
    href: link("job", { id: job.id }),
    "aria-label": about,
    "aria-current": isCentre && "true",
  },
    svg("title", null, about),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text", { class: "name", x: INSET, y: 18 }, ending(task, LETTERS)),
    svg("text", { x: INSET, y: 33 },
      svg("tspan", null, job.state), " ", ending(title, LETTERS - job.state.length - 1)));
}

const restNode = (rest) =>
  svg("g", { class: "rest" },
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text", { x: WIDTH / 2, y: 25, "text-anchor": "middle" }, `${number(rest.number)} more`));

// A job's other neighbours on the side of the centre are mostly the siblings of what is drawn
// there, which a node of their own would count twice. So they are a note on the job.
const othersNote = ({ side, number: count }) =>
  svg("text", { class: "others", x: side < 0 ? 4 : WIDTH - 4, y: HEIGHT + 11, "text-anchor": side < 0 ? "start" : "end" },
    side < 0 ? `waits for ${number(count)} more` : `${number(count)} more wait for it`);

// An edge that skips columns arches over the nodes between its ends.
function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x - 2, to.y + HEIGHT / 2];
  const bend = (COLUMN - WIDTH) / 2;
  const curve = (xa, ya, xb, yb) => `C${xa + bend},${ya} ${xb - bend},${yb} ${xb},${yb}`;
  const [left, right] = [from.x + COLUMN, to.x - COLUMN + WIDTH];
  const path = skips(from, to)
    ? `${curve(x1, y1, left, MARGIN)} H${right} ${curve(right, MARGIN, x2, y2)}`
    : curve(x1, y1, x2, y2);
  const kind = from.number || to.number ? "edge rest" : "edge";
  return svg("path", { class: kind, d: `M${x1},${y1} ${path}`, "marker-end": "url(#arrow)" });
}

const skips = (from, to) => to.column - from.column > 1;

// `centre` is the page's job, whose state is newer than the graph's.
export function graphPicture({ jobs, edges, rests }, centre) {
  const nodes = new Map(jobs.map((job) => [job.id, { ...job }]));
  if (nodes.has(centre.id)) nodes.get(centre.id).state = centre.state;
  const links = edges.map((ends) => ends.map((id) => nodes.get(id)));
  for (const rest of rests) {
    const job = nodes.get(rest.of);
    if (rest.side * job.column < 0) {
      job.others = rest;
      continue;
    }
    const node = { ...rest, id: `${rest.of} ${rest.side}`, column: job.column + rest.side };
    nodes.set(node.id, node);
    links.push(rest.side < 0 ? [node, job] : [job, node]);
  }
  const all = [...nodes.values()];
  const numbers = all.map((node) => node.column);
  const [first, last] = [Math.min(...numbers), Math.max(...numbers)];
  const peers = (node) => all.filter((each) => each.column === node.column);
  const rows = Math.max(...all.map((node) => peers(node).length));
  const top = MARGIN + (links.some((ends) => skips(...ends)) ? INSET : 0);
  for (const node of all) {
    node.x = MARGIN + (node.column - first) * COLUMN;
    node.y = top + (peers(node).indexOf(node) + (rows - peers(node).length) / 2) * ROW;
  }
  const size = { width: (last - first) * COLUMN + WIDTH + 2 * MARGIN, height: top + rows * ROW };
  return h("div", { class: "scroll" },
    svg("svg", { class: "graph", role: "group", "aria-label": "Each job waits for those that point to it", ...size },
      svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" },
        svg("path", { d: "M0,0 8,4 0,8z" })),
      svg("g", null, links.map((ends) => edge(...ends))),
      all.map((node) =>
        svg("g", { transform: `translate(${node.x} ${node.y})`, "data-key": node.id },
          node.number ? restNode(node) : jobNode(node, node.id === centre.id),
          node.others && othersNote(node.others)))));
}

// Where the picture is wider than the window, scrolls it to the page's job.
export function revealCentre(root) {
  const node = root.querySelector(".graph [aria-current]");
  if (!node) return;
  const frame = node.closest(".scroll");
  const middle = (element) => element.getBoundingClientRect().x + element.getBoundingClientRect().width / 2;
  frame.scrollLeft += middle(node) - middle(frame);
}
