"""Row 14: rows 1, 3 and 6 on NATS, against nats-py used directly on the same server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import stowq
from benches.harness import Ratio, Row, Trial

_BATCH = 1000
_SINGLES, _BATCHED = 4000, 20_000
_SERVER = "One server with file storage, on loopback, where the client's own cost shows most."

single = Row(
    "14a",
    "`enqueue` on NATS, one at a time",
    targets=[Ratio(0.8, "limit")],
    method=f"{_SERVER} The limit awaits nats-py's `publish`. stowq's call also crosses to the "
    "connection's thread and back.",
)
batched = Row(
    "14b",
    "`enqueue_many` of 1,000 on NATS",
    targets=[Ratio(0.8, "limit")],
    method="The limit is nats-py's `publish_async`, awaiting all confirmations after each 1,000.",
)
received = Row(
    "14c",
    "`recv_many` of 1,000, `.values` and `ack` on NATS",
    targets=[Ratio(0.8, "limit")],
    method="The limit is nats-py's `fetch` and `ack`, awaiting only the last ack of each 1,000.",
)


def contender(row: Row, name: str) -> Callable[[Callable[[Trial], None]], object]:
    return row.contender(name, modules=["nats"], programs=["nats-server"])


def direct(row: Row) -> Callable[[Callable[[Trial], Awaitable[None]]], object]:
    return lambda measure: contender(row, "limit")(lambda trial: asyncio.run(measure(trial)))


def start_server(trial: Trial) -> str:
    port = trial.free_port()
    trial.start("nats-server", "--jetstream", "-sd", trial.path, "-a", "127.0.0.1", "-p", port)
    trial.wait_for_port(port)
    return f"nats://127.0.0.1:{port}"


def batches(trial: Trial) -> list[Sequence[bytes]]:
    sent = trial.messages(trial.scaled(_BATCHED, multiple_of=_BATCH))
    return [sent[start : start + _BATCH] for start in range(0, len(sent), _BATCH)]


def joined(parts: Sequence[Sequence[bytes]]) -> list[bytes]:
    return [message for part in parts for message in part]


@contender(single, "stowq")
def enqueue_singly(trial: Trial) -> None:
    sent = trial.messages(trial.scaled(_SINGLES))
    with stowq.nats.Queue(f"{start_server(trial)}/jobs") as queue:
        with trial.timed(len(sent)):
            for message in sent:
                queue.enqueue(message)
        trial.check(sent, (record.value for record in queue.replay()))


@contender(batched, "stowq")
def enqueue_batches(trial: Trial) -> None:
    parts = batches(trial)
    with stowq.nats.Queue(f"{start_server(trial)}/jobs") as queue:
        for part in parts:
            with trial.timed(len(part)):
                queue.enqueue_many(part, atomic=False)
        trial.check(joined(parts), (record.value for record in queue.replay()))


@contender(received, "stowq")
def receive_batches(trial: Trial) -> None:
    sent, values = joined(batches(trial)), []
    with stowq.nats.Queue(f"{start_server(trial)}/jobs") as queue:
        queue.enqueue_many(sent, atomic=False)
        reader = queue.reader()
        with trial.timed(len(sent)):
            while len(values) < len(sent):
                batch = reader.recv_many(_BATCH)
                values += batch.values
                batch.ack()
    trial.check(sent, values)


@asynccontextmanager
async def jetstream(trial: Trial) -> AsyncIterator[Any]:
    import nats

    async with await nats.connect(start_server(trial)) as client:
        context = client.jetstream()
        await context.add_stream(name="jobs", subjects=["jobs"])
        yield context


async def publish_batch(context: Any, part: Sequence[bytes]) -> None:
    confirmations = [await context.publish_async("jobs", message) for message in part]
    for confirmation in confirmations:
        await confirmation


async def fetch_all(subscription: Any, count: int) -> list[bytes]:
    values: list[bytes] = []
    while len(values) < count:
        *others, last = batch = await subscription.fetch(min(_BATCH, count - len(values)))
        values += [message.data for message in batch]
        for message in others:
            await message.ack()
        await last.ack_sync()
    return values


@direct(single)
async def publish_singly(trial: Trial) -> None:
    sent = trial.messages(trial.scaled(_SINGLES))
    async with jetstream(trial) as context:
        with trial.timed(len(sent)):
            for message in sent:
                await context.publish("jobs", message)
        trial.check(sent, await fetch_all(await context.pull_subscribe("jobs", "all"), len(sent)))


@direct(batched)
async def publish_batches(trial: Trial) -> None:
    parts = batches(trial)
    async with jetstream(trial) as context:
        for part in parts:
            with trial.timed(len(part)):
                await publish_batch(context, part)
        sent = joined(parts)
        trial.check(sent, await fetch_all(await context.pull_subscribe("jobs", "all"), len(sent)))


@direct(received)
async def fetch_batches(trial: Trial) -> None:
    parts = batches(trial)
    sent = joined(parts)
    async with jetstream(trial) as context:
        for part in parts:
            await publish_batch(context, part)
        subscription = await context.pull_subscribe("jobs", "all")
        with trial.timed(len(sent)):
            values = await fetch_all(subscription, len(sent))
    trial.check(sent, values)
