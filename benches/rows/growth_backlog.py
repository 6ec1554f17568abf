"""Growth with what a queue holds: a ready backlog, and messages that cannot be delivered yet."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import stowq
from benches.harness import AtMost, Row, Trial
from benches.queues.stowq_queues import take_singly
from benches.queues.workloads import batches

_CHUNK = 10_000
_OPENINGS = 7
_MILLION, _TEN_MILLION = "1 million waiting", "10 million waiting"
# A new interpreter, since a fork would share the memory of the one that filled the queue.
_OPEN = """
import json, sys, time, psutil, stowq
start = time.perf_counter()
with stowq.Queue(sys.argv[1]) as queue:
    message = queue.reader().try_recv()
    milliseconds = 1000 * (time.perf_counter() - start)
    assert (message is None) == (sys.argv[2] == "0")
    print(json.dumps([milliseconds, psutil.Process().memory_info().rss / 1e6]))
"""

backlog = Row(
    "growth-backlog",
    "Open and first `recv` with a backlog",
    unit="ms",
    targets=[
        # An empty queue has no section to open and no message to claim.
        AtMost(3, "time, 10 million against none", lambda m: m[_TEN_MILLION] / m["empty"]),
        AtMost(
            20,
            "MB of memory above an empty queue's",
            lambda m: m[f"{_TEN_MILLION}: resident MB"] - m["empty: resident MB"],
        ),
        AtMost(
            2,
            "sections' worth of disk once all is acked",
            lambda m: m[f"{_TEN_MILLION}: MiB left"] / 64,
        ),
    ],
    method="Then every message is acked, and the directory is measured without a call to `sync`.",
    suite="growth",
)


def open_with_backlog(count: int, trial: Trial) -> float:
    starts = range(0, int(count * trial.scale), _CHUNK)
    with stowq.Queue(trial.path, groups=["default"]) as queue:
        for start in starts:
            queue.enqueue_many(trial.messages(_CHUNK, start=start))
    command = [sys.executable, "-c", _OPEN, str(trial.path), str(count)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(_OPENINGS)]
    milliseconds, resident = map(statistics.median, zip(*runs, strict=True))
    trial.note("resident MB", resident)
    with stowq.Queue(trial.path) as queue:
        reader = queue.reader()
        for start in starts:
            with reader.recv_many(_CHUNK, linger=10) as batch:
                trial.check(trial.messages(_CHUNK, start=start), batch.values)
        trial.check([None], [reader.try_recv()])
    files = [path for path in trial.path.rglob("*") if path.is_file()]
    trial.note("MiB left", sum(path.stat().st_size for path in files) / 2**20)
    return float(milliseconds)


for name, count in {"empty": 0, _MILLION: 1_000_000, _TEN_MILLION: 10_000_000}.items():
    backlog.contender(name, role="ours")(partial(open_with_backlog, count))

# Each makes `values` undeliverable in its own way, and returns how many the queue counts so.
Park = Callable[[stowq.Queue[Any], stowq.Reader[Any], list[bytes]], int]


def delay(queue: stowq.Queue[Any], reader: stowq.Reader[Any], values: list[bytes]) -> int:
    for batch in batches(values, _CHUNK):
        queue.enqueue_many(stowq.Item(value, delay=3600 + n) for n, value in enumerate(batch))
    assert reader.try_recv() is None
    return queue.stats().delayed


def kill(queue: stowq.Queue[Any], reader: stowq.Reader[Any], values: list[bytes]) -> int:
    for batch in batches(values, _CHUNK):
        queue.enqueue_many(batch)
        for message in reader.recv_many(len(batch), linger=10):
            message.reject("no such customer")
    return queue.stats().dead


def block(queue: stowq.Queue[Any], reader: stowq.Reader[Any], values: list[bytes]) -> int:
    queue.enqueue(b"held until the reader closes", key="hot")
    reader.recv()
    for batch in batches(values, _CHUNK):
        queue.enqueue_many(stowq.Item(value, key="hot") for value in batch)
    assert reader.try_recv() is None
    return queue.stats().ready


def flow_past(park: Park, parked: int, trial: Trial) -> float:
    parked = int(parked * trial.scale)
    # More events than there are parked messages, so that the ledger's snapshots are paid for.
    flowing = trial.messages(trial.scaled(600_000))
    with stowq.Queue(trial.path, durability="process") as queue:
        reader, values = queue.reader(), trial.messages(parked)
        with trial.timed(0):
            trial.check([parked], [park(queue, reader, values)])
        if parked:
            trial.note("µs to park one", 1e6 * trial.seconds / parked)
        trial.seconds = 0
        for batch in batches(flowing):
            with trial.timed(len(batch)):
                queue.enqueue_many(batch)
                received = take_singly(reader, len(batch))
            trial.check(batch, received)
    return 1e6 * trial.seconds / trial.count


for state, park in {"delayed": delay, "dead": kill, "key-blocked": block}.items():
    row = Row(
        f"growth-{state}",
        f"Enqueue, receive and ack past {state} messages",
        unit="µs a message",
        targets=[
            AtMost(1.5, "cost, 1,000,000 against none", lambda m: m["1,000,000"] / m["0"]),
            AtMost(
                1.5,
                "cost of parking one, 1,000,000 against 100,000",
                lambda m: m["1,000,000: µs to park one"] / m["100,000: µs to park one"],
            ),
        ],
        suite="growth",
    )
    for count in (0, 100_000, 1_000_000):
        row.contender(f"{count:,}", role="ours")(partial(flow_past, park, count))
