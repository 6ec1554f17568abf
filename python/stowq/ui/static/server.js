// Requests to the server. The token comes in the link's fragment, which browsers never send.

const TOKEN = `stowq-token:${location.pathname}`;
const PATIENCE = 30_000;
const LONGEST_PAUSE = 10_000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const keepToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));
export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

export function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  keepToken(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token"));
  history.replaceState(null, "", location.pathname);
}

async function request(url, options) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(TOKEN) ?? ""}` };
  let response;
  try {
    response = await fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE), ...options });
  } catch {
    throw new Refusal("the server does not answer");
  }
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Refusal(answer?.error ?? `the server answered ${response.status}`, response.status);
}

export const given = (fields) =>
  Object.fromEntries(Object.entries(fields).filter(([, value]) => value != null && value !== ""));

export const ask = (name, fields) => request(`api/${name}?${new URLSearchParams(given(fields))}`);

// `ask` for what can be dear. It repeats its last answer until ten times as long as that took has
// passed, so that an open page does not keep the server busy.
export function sparingly(name, fields) {
  let [answer, due] = [null, 0];
  return async () => {
    const start = performance.now();
    if (start < due) return answer;
    answer = await ask(name, fields);
    due = start + Math.min(10 * (performance.now() - start), LONGEST_PAUSE);
    return answer;
  };
}

export const tell = (name, fields) =>
  request(`api/${name}`, { method: "POST", body: JSON.stringify(fields) });
