// Which page is shown, and of what. It lives in the fragment, so Back and reload work.

import { given } from "./server.js";

export function route() {
  const [page, query] = location.hash.replace(/^#\/?/, "").split("?");
  return { ...Object.fromEntries(new URLSearchParams(query)), page: page || "overview" };
}

export function scope() {
  const { queue, group } = route();
  return { queue, group };
}

export function filters() {
  const { state, task, tenant } = route();
  return { state, task, tenant };
}

// A link to `page` of the present queue and group, unless `fields` names others.
export function link(page, fields) {
  const query = String(new URLSearchParams(given({ ...scope(), ...fields })));
  return `#/${page}${query && `?${query}`}`;
}

export function go(page, fields) {
  location.hash = link(page, fields);
}

export const refresh = () => dispatchEvent(new Event("stowq-refresh"));
