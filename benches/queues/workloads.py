"""The pieces of work that the rows share, each for any queue."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from benches.harness import Trial
from benches.harness.trial import MESSAGE_BYTES
from benches.queues.adapter import Adapter

BATCH = 1000
_CONTENDED_SECONDS = 0.5
_MOST_PER_PROCESS = 40_000
Convert = Callable[[list[Any]], list[Any]]


def batches(values: Sequence[Any], size: int = BATCH) -> Iterator[Any]:
    return (values[start : start + size] for start in range(0, len(values), size))


def order(number: int) -> dict[str, Any]:
    """A typical message, of 200 bytes as JSON."""
    return {
        "id": 1_000_000 + number,
        "event": "order.created",
        "customer": f"customer-{number % 10_000:04}@example.com",
        "items": [{"sku": "A-1042", "quantity": 2}, {"sku": "B-77", "quantity": 1}],
        "total": 129.95,
        "currency": "EUR",
        "express": True,
    }


@dataclass(frozen=True)
class Load:
    """How many messages stowq and a peer get, and of what kind. A `size` of None means dicts."""

    ours: int
    peers: int
    size: int | None = MESSAGE_BYTES

    def values(self, kind: type[Adapter], trial: Trial, *, multiple_of: int = 1) -> list[Any]:
        full = self.ours if kind.role == "ours" else int(self.peers * kind.pace)
        count = trial.scaled(full, multiple_of=multiple_of)
        if self.size is None:
            return list(map(order, range(count)))
        return kind.values(trial.messages(count, self.size))

    def codec(self, kind: type[Adapter]) -> tuple[Convert, Convert]:
        """To and from what `kind` stores. For dicts a peer gets msgspec, which stowq uses too."""
        if self.size is not None or kind.holds in ("anything", "json"):
            return _unchanged, _unchanged
        if kind.holds == "text":
            return _each(lambda v: msgspec.json.encode(v).decode()), _each(msgspec.json.decode)
        return _each(msgspec.msgpack.Encoder().encode), _each(msgspec.msgpack.Decoder().decode)


def put_singly(kind: type[Adapter], load: Load, trial: Trial, *, sync: bool) -> None:
    values = load.values(kind, trial)
    with kind.warmed_up(trial, sync=sync) as queue:
        put = queue.put
        with trial.timed(len(values)):
            for value in values:
                put(value)
    _check_stored(kind, load, trial, values)


def put_from_processes(kind: type[Adapter], processes: int, trial: Trial) -> float:
    """Runs for a fixed time. With a fixed count, a peer would be charged for the last process
    to wake from SQLite's back-off, while the others had nothing left to do.
    """
    # In a process of its own, since SQLite's connections and threads must not cross a fork.
    trial.fork(lambda: kind.warmed_up(trial, sync=True).close()).result()
    seconds = _CONTENDED_SECONDS * trial.scale

    def produce(number: int, ready: Callable[[], None]) -> tuple[list[Any], int]:
        values = kind.values(trial.messages(_MOST_PER_PROCESS, start=number * _MOST_PER_PROCESS))
        with kind(trial.path, sync=True) as queue:
            ready()
            end = time.monotonic() + seconds
            for in_time, value in enumerate(values):
                queue.put(value)
                if time.monotonic() > end:
                    return values[: in_time + 1], in_time
        raise AssertionError("it ran out of messages: is the directory in memory, not on a disk?")

    results = trial.together(0, [partial(produce, number) for number in range(processes)])
    sent = [value for values, _ in results for value in values]
    with kind(trial.path, sync=False) as queue:
        trial.check(sent, queue.stored(len(sent)))
    return float(sum(in_time for _, in_time in results) / seconds)


def put_in_batches(kind: type[Adapter], load: Load, trial: Trial) -> None:
    values = load.values(kind, trial, multiple_of=BATCH)
    work, (encode, _) = list(batches(values)), load.codec(kind)
    with kind.warmed_up(trial, sync=True) as queue, trial.timed(len(values)):
        for batch in work:
            queue.put_many(encode(batch))
    _check_stored(kind, load, trial, values)


def take(kind: type[Adapter], load: Load, trial: Trial, *, batched: bool) -> None:
    values = load.values(kind, trial, multiple_of=BATCH if batched else 1)
    encode, decode = load.codec(kind)
    with kind.warmed_up(trial, sync=False) as queue:
        for batch in batches(values):
            queue.fill(encode(batch))
    # A new handle, so that nothing comes from a cache that the writer filled.
    with kind(trial.path, sync=False) as queue:
        receive = queue.take_many if batched else queue.take
        for expected in batches(values):
            with trial.timed(len(expected)):
                received = decode(receive(len(expected)))
            trial.check(expected, received)


def take_in_processes(kind: type[Adapter], processes: int, trial: Trial) -> None:
    values = trial.messages(trial.scaled(160_000, multiple_of=processes))
    with kind(trial.path, sync=False) as queue:
        queue.put_many(values)

    def work(ready: Callable[[], None]) -> list[bytes]:
        queue = kind(trial.path, sync=False)
        ready()
        return queue.take(len(values) // processes)

    shares = trial.together(len(values), [work] * processes)
    trial.check(values, sorted(value for share in shares for value in share))


def _check_stored(kind: type[Adapter], load: Load, trial: Trial, values: list[Any]) -> None:
    _, decode = load.codec(kind)
    with kind(trial.path, sync=False) as queue:
        trial.check(values, decode(queue.stored(len(values))))


def _unchanged(values: list[Any]) -> list[Any]:
    return values


def _each(convert: Callable[[Any], Any]) -> Convert:
    return lambda values: list(map(convert, values))
