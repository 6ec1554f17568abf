// A worker for a stream's pull group, in Node 20 or later, with no packages.
//
//   CONSUME_KEY=... node worker.mjs http://127.0.0.1:5000/streams/orders/groups/packers
//
// Put your own work in `handle`. It may be called twice for a message, so make it safe to repeat.

import { setTimeout as sleep } from "node:timers/promises";

const [groupUrl] = process.argv.slice(2);
const key = process.env.CONSUME_KEY;
const leaseSeconds = Number(process.env.LEASE_SECONDS ?? 30);
const concurrency = Number(process.env.CONCURRENCY ?? 4);

// `signal` is aborted if the lease is lost, since another worker may have the message by then.
async function handle(body, signal) {
  const { order, seconds = 0 } = JSON.parse(body);
  await sleep(seconds * 1000, null, { signal });
  console.log(`packed ${order}`);
}

// Tries until a server answers, which carries the worker over a restart. Null once `signal` aborts.
async function call(route, fields, signal) {
  for (let pause = 50; !signal?.aborted; pause = Math.min(2 * pause, 2000)) {
    try {
      const response = await fetch(`${groupUrl}/${route}`, {
        method: "POST",
        headers: { "X-API-Key": key },
        body: JSON.stringify(fields),
        signal,
      });
      if (response.ok) return await response.json();
      const reason = `${response.status} ${(await response.text()).trim()}`;
      if (response.status < 500 && ![408, 429].includes(response.status)) fail(reason);
      console.error(`${route}: ${reason}`);
    } catch (error) {
      if (signal?.aborted) break;
      console.error(`${route}: ${error.cause?.message ?? error.message}`);
    }
    await sleep(pause);
  }
  return null;
}

async function keepLease(receipts, work) {
  const { signal } = work;
  while (await sleep((leaseSeconds * 1000) / 3, true, { signal }).catch(() => false)) {
    const lost = await call("extend", { receipts, leaseSeconds }, signal);
    if (lost?.length) work.abort();
  }
}

async function settle(message) {
  const body = message.body ?? Buffer.from(message.bodyBase64, "base64");
  const receipts = [message.receipt];
  const work = new AbortController();
  const keeping = keepLease(receipts, work);
  const lost = await handle(body, work.signal).then(
    () => call("ack", { receipts }),
    (error) => call("nack", { receipts, error: String(error?.stack ?? error).slice(0, 4000) }),
  );
  work.abort();
  await keeping;
  if (lost.length) console.error(`message ${message.position}: its receipt was no longer good`);
}

async function receiveUntil(stopped) {
  while (!stopped.aborted) {
    const messages = await call("receive", { waitSeconds: 20, leaseSeconds }, stopped);
    for (const message of messages ?? []) await settle(message);
  }
}

function fail(reason) {
  console.error(reason);
  process.exit(1);
}

if (!(URL.canParse(groupUrl) && key && leaseSeconds > 0 && concurrency >= 1)) {
  fail("usage: CONSUME_KEY=KEY [LEASE_SECONDS=30] [CONCURRENCY=4] node worker.mjs GROUP_URL");
}
// The first signal lets the work in hand finish.
const stop = new AbortController();
for (const name of ["SIGINT", "SIGTERM"]) process.once(name, () => stop.abort());
await Promise.all(Array.from({ length: concurrency }, () => receiveUntil(stop.signal)));
