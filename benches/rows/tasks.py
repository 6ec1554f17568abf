"""Rows 11, 17 and 18: stowq's tasks against other task runners."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from benches import runners
from benches.harness import BEST_ACKING_PEER, BEST_PEER, Ratio, Row, Trial
from benches.runners.runner import PROCESSES, App, Runner, async_job, job

# The middles of the thirds of a second, so that a runner that polls each second is met evenly.
_IDLE_SECONDS = (7 / 6, 9 / 6, 11 / 6)
_IN_BATCHES = "stowq, `enqueue_many`"
_CONCURRENT = "stowq, `concurrency=100`"
_SYNCS = (
    "stowq syncs each job, and each result before its job is acked. Redis has its defaults, so it "
    "syncs no write. DBOS and huey use SQLite and sync, unless the name says otherwise."
)
_DRAIN = (
    f"{PROCESSES} worker processes start on a backlog. It is timed from the first job's start "
    "until every job has started and the last one's result is stored, so no runner pays for its "
    f"start-up. Each logs to a file what its command logs by default. {_SYNCS}"
)


def _send(trial: Trial, app: App, numbers: Sequence[int]) -> list[Any]:
    with trial.timed(len(numbers)):
        sent = app.send(numbers)
    sent = list(map(app.handle, sent))
    gc.collect()
    return sent


def _finish(trial: Trial, app: App, numbers: Sequence[int], sent: list[Any]) -> list[float]:
    """Read every job's stored result, and return when each job started."""
    returned, starts = zip(*map(app.result, sent), strict=True)
    trial.check(numbers, returned)
    app.stop_workers()
    return list(starts)


def drain(runner: Runner, trial: Trial, function: Callable[[int], Any] = job) -> float:
    app, numbers = runner.make(trial, function), range(trial.scaled(runner.jobs))
    sent = _send(trial, app, numbers)
    app.start_workers()
    app.result(sent[-1])
    stored = time.monotonic()
    starts = _finish(trial, app, numbers, sent)
    return len(numbers) / (max(stored, *starts) - min(starts))


def enqueue(runner: Runner, trial: Trial) -> None:
    app, numbers = runner.make(trial, job), range(trial.scaled(runner.jobs))
    first = app.handle(*app.send([-1]))  # It connects, or makes the files.
    sent = _send(trial, app, numbers)
    app.start_workers()
    _finish(trial, app, [-1, *numbers], [first, *sent])


def start_when_idle(runner: Runner, trial: Trial) -> float:
    app = runner.make(trial, job)
    app.start_workers()
    waits = []
    for number, idle in enumerate([0, *_IDLE_SECONDS]):
        time.sleep(idle)
        sent = time.monotonic()
        returned, started = app.result(app.handle(*app.send([number])))
        trial.check([number], [returned])
        waits.append(started - sent)
    app.stop_workers()
    return 1000 * statistics.median(waits[1:])  # The first waited for the workers to come up.


def race(row: Row, measure: Callable[[Runner, Trial], float | None], *among: Runner) -> None:
    for runner in among:
        runner.enter(row, measure)


_ASYNC_STOWQ = replace(runners.STOWQ_IN_BATCHES, jobs=15_000)
_PEERS = (
    runners.CELERY,
    runners.DRAMATIQ,
    runners.RQ,
    runners.TASKIQ,
    runners.DBOS,
    runners.TUNED_DBOS,
    runners.HUEY,
    runners.HUEY_ON_REDIS,
)

race(
    Row(
        "11b",
        "Tasks: time to start a job when idle",
        unit="ms",
        targets=[Ratio(20, "huey"), Ratio(None, BEST_PEER)],
        method="From just before the enqueue to the first line of the task. The median of "
        f"{len(_IDLE_SECONDS)} jobs, each after one to two idle seconds. {_SYNCS}",
        max_rounds=3,
    ),
    start_when_idle,
    runners.STOWQ,
    *_PEERS,
)

race(
    Row(
        "17",
        "Tasks: draining empty jobs with results",
        unit="jobs/s",
        targets=[Ratio(25, BEST_PEER), Ratio(None, BEST_ACKING_PEER), Ratio(None, "Celery")],
        method=_DRAIN,
        aliases=["11", "11a"],
    ),
    drain,
    runners.STOWQ_IN_BATCHES,
    *_PEERS,
    runners.PREFETCHING_CELERY,
    runners.TASKIQ_ON_A_LIST,
    runners.UNSYNCED_HUEY,
)

race(
    Row(
        "17-async",
        "Tasks: draining empty `async def` jobs with results",
        unit="jobs/s",
        targets=[Ratio(25, BEST_PEER), Ratio(None, BEST_PEER, ours=_CONCURRENT)],
        method="As row 17. Celery and huey have no `async def` tasks. By default a process of "
        "stowq runs one job at a time, and one of taskiq 100.",
    ),
    partial(drain, function=async_job),
    _ASYNC_STOWQ,
    runners.variant(_ASYNC_STOWQ, _CONCURRENT, concurrency=100),
    runners.DRAMATIQ,
    runners.RQ,
    runners.TASKIQ,
    runners.TASKIQ_ON_A_LIST,
    runners.DBOS,
    runners.TUNED_DBOS,
)

race(
    Row(
        "18",
        "Tasks: enqueueing jobs one at a time",
        unit="jobs/s",
        targets=[
            Ratio(1.3, BEST_PEER),
            Ratio(30, BEST_PEER, ours=_IN_BATCHES),
            Ratio(None, BEST_ACKING_PEER),
        ],
        method="The workers start afterwards, and every result is checked. `enqueue_many` takes "
        f"1,000 at a time; row 18-batch has the peers' own batches. {_SYNCS}",
    ),
    enqueue,
    runners.STOWQ,
    replace(runners.STOWQ_IN_BATCHES, name=_IN_BATCHES),
    *(replace(peer, jobs=peer.jobs // 2) for peer in (*_PEERS, runners.UNSYNCED_HUEY)),
)

race(
    Row(
        "18-batch",
        "Tasks: enqueueing jobs in batches",
        unit="jobs/s",
        targets=[Ratio(None, BEST_PEER)],
        method="As row 18, with up to 1,000 jobs in a call: RQ's `enqueue_many`, and one "
        "transaction for DBOS. The other peers send each job by itself.",
    ),
    enqueue,
    runners.STOWQ_IN_BATCHES,
    runners.variant(runners.RQ, "RQ", batched=True),
    runners.variant(runners.TUNED_DBOS, "DBOS, tuned", batched=True),
)
