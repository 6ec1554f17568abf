"""Rows 19 to 22: choosing the next message, by priority, tenant and limit."""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import stowq
from benches.harness import AtMost, Ratio, Row, Trial
from benches.queues.stowq_queues import take_singly
from benches.queues.workloads import batches

_PRIORITIES, _TENANTS = 10, 1000
_CHUNK = 10_000
_OPENINGS = 5
_RANDOM = random.Random(0)
_PLAIN = "stowq, a plain backlog"
_MILLION, _TEN_MILLION = "1 million waiting", "10 million waiting"
_EMPTY = "stowq, an empty queue"
_ONE_SLOT = "stowq, a worker with one slot"
# A new interpreter, since a fork would share the memory of the one that filled the queue. So
# would `ru_maxrss`, which outlives `exec`.
_FIRST_URGENT = """
import json, sys, time, stowq
start = time.perf_counter()
with stowq.Queue(sys.argv[1]) as queue:
    message = queue.reader().try_recv()
    milliseconds = 1000 * (time.perf_counter() - start)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps([milliseconds, peak * 1024 / 1e6, message.value.decode()]))
    message.release()
"""

# Each gives a message's options from its number.
Assign = Callable[[int], dict[str, Any]]


def in_turn(number: int) -> dict[str, Any]:
    """Each tenant's messages take the priorities in turn, so that every pair of the two occurs."""
    priority = (number + number // _TENANTS) % _PRIORITIES
    return {"priority": priority, "tenant": f"tenant-{number % _TENANTS}"}


def at_random(number: int) -> dict[str, Any]:
    priority, tenant = _RANDOM.randrange(_PRIORITIES), _RANDOM.randrange(_TENANTS)
    return {"priority": priority, "tenant": f"tenant-{tenant}"}


def take_all(assign: Assign | None, trial: Trial) -> None:
    values, received = trial.messages(trial.scaled(500_000)), []
    with stowq.Queue(trial.path, durability="process", groups=["default"]) as queue:
        for batch in batches(values):
            items = (
                (stowq.Item(each, **assign(int(each[:10]))) for each in batch) if assign else batch
            )
            queue.enqueue_many(items)
    # A new handle, so that nothing comes from a cache that the writer filled.
    with stowq.Queue(trial.path, durability="process") as queue:
        reader = queue.reader()
        for batch in batches(values):
            with trial.timed(len(batch)):
                taken = take_singly(reader, len(batch))
            received += taken
    trial.check(values, received)


for row_id, how, assign in [("19", "in turn", in_turn), ("19-random", "at random", at_random)]:
    row = Row(
        row_id,
        f"`recv`, `.value` and `ack` with 10 priorities and 1,000 tenants, given {how}",
        targets=[Ratio(0.7, _PLAIN)],
        method="The plain backlog is the work of row 5.",
    )
    row.contender("stowq")(partial(take_all, assign))
    row.contender(_PLAIN, role="baseline")(partial(take_all, None))

first_urgent = Row(
    "20",
    "The first urgent message behind a backlog in 1,000 tenants, from a new process",
    unit="ms",
    targets=[
        AtMost(500, "ms behind 1 million", lambda m: m[_MILLION]),
        AtMost(32, "MB at the peak behind 1 million", lambda m: m[f"{_MILLION}: peak MB"]),
        AtMost(3, "time, 10 million against 1 million", lambda m: m[_TEN_MILLION] / m[_MILLION]),
    ],
    method="From before the queue is opened until the message is in hand. The figures are of the "
    "first process to read the queue, and the memory is all of its own, the interpreter included.",
    max_rounds=3,
    trial_timeout=900,
)


def find_urgent(count: int, trial: Trial) -> float:
    with stowq.Queue(trial.path, groups=["default"]) as queue:
        for start in range(0, trial.scaled(count), _CHUNK):
            numbered = enumerate(trial.messages(_CHUNK, start=start), start)
            queue.enqueue_many(stowq.Item(v, tenant=f"tenant-{n % _TENANTS}") for n, v in numbered)
        queue.enqueue(b"urgent", priority=10, tenant="tenant-7")
    command = [sys.executable, "-c", _FIRST_URGENT, str(trial.path)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(_OPENINGS)]
    times, peaks, values = zip(*runs, strict=True)
    trial.check(["urgent"] * _OPENINGS, values)
    trial.note("peak MB", peaks[0])
    trial.note("ms in later processes", statistics.median(times[1:]))
    return float(times[0])


for name, count in {_MILLION: 1_000_000, _TEN_MILLION: 10_000_000}.items():
    first_urgent.contender(name, role="ours")(partial(find_urgent, count))

past_limited = Row(
    "21",
    "Tasks: an unlimited job behind 100,000 limited ones",
    unit="ms",
    targets=[Ratio(0.5, _EMPTY)],
    method="From just before `enqueue` to the first line of the task, once the worker is up. The "
    "median of 50 jobs, 20 ms apart. The limit is one start a second.",
)


def _now() -> float:
    return time.monotonic()


def start_behind(backlog: int, trial: Trial) -> float:
    app = stowq.Tasks(trial.path / "tasks")
    free, limited = app.task(_now), app.task(lambda: None, name="limited", rate_limit="1/s")
    if backlog:
        limited.enqueue_many([()] * trial.scaled(backlog))
    waits = []
    with app.worker(processes=2):
        for _ in range(50):
            time.sleep(0.02)
            sent = time.monotonic()
            waits.append(1000 * (free.enqueue().result() - sent))
    trial.check([True] * len(waits), [wait > 0 for wait in waits])
    trial.note("ms for the first", waits[0])
    return statistics.median(waits)


past_limited.contender("stowq")(partial(start_behind, 100_000))
past_limited.contender(_EMPTY, role="baseline")(partial(start_behind, 0))

one_at_a_time = Row(
    "22",
    "Tasks: jobs of 1 ms under `concurrency=1`",
    unit="jobs/s",
    targets=[Ratio(0.7, _ONE_SLOT)],
    method="The limited jobs have a worker of 2 processes with 4 slots each. A job sleeps for "
    "1 ms. Timed from the start of the first job to the end of the last.",
)


def _nap() -> tuple[float, float]:
    start = time.monotonic()
    time.sleep(0.001)
    return start, time.monotonic()


def run_singly(limit: int | None, trial: Trial, **worker: int) -> float:
    app = stowq.Tasks(trial.path / "tasks")
    jobs = app.task(_nap, concurrency=limit).enqueue_many([()] * trial.scaled(3000))
    app.worker(burst=True, **worker).run()
    starts, ends = zip(*sorted(job.result(0) for job in jobs), strict=True)
    overlaps = [start < end for start, end in zip(starts[1:], ends, strict=False)]
    trial.check([False] * (len(jobs) - 1), overlaps)
    return len(jobs) / float(ends[-1] - starts[0])


one_at_a_time.contender("stowq")(partial(run_singly, 1, processes=2, concurrency=4))
one_at_a_time.contender(_ONE_SLOT, role="baseline")(
    partial(run_singly, None, processes=1, concurrency=1)
)
