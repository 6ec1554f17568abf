"""Row 25: Celery and Dramatiq on stowq, against the same on Redis."""

import gc
import time
from collections.abc import Callable
from functools import partial

import psutil

from benches.harness import Ratio, Row, Trial
from benches.runners.libraries import celery_app, dramatiq_app
from benches.runners.runner import PROCESSES, App, job

_BOTH = (
    "stowq syncs each message and each result. Redis is local and has its defaults, so it syncs "
    "no write. The framework has its defaults, and keeps its results where its messages are. The "
    "CPU time includes the server's."
)


def _cpu_seconds() -> float:
    """Of this process and all that it has started."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in [own, *own.children(recursive=True)])


def _measure(
    trial: Trial, make: Callable[..., App], on_redis: bool, count: int, work: str
) -> float:
    framework, numbers = make(trial, job, on_redis=on_redis), range(trial.scaled(count))
    [first] = framework.send([-1])
    start, cpu = time.monotonic(), _cpu_seconds()
    sent = framework.send(numbers)
    seconds, cpu = time.monotonic() - start, _cpu_seconds() - cpu

    first, sent = framework.handle(first), list(map(framework.handle, sent))
    gc.collect()
    framework.start_workers()
    framework.result(first)
    start, before = time.monotonic(), _cpu_seconds()
    framework.result(sent[-1])
    end, after = time.monotonic(), _cpu_seconds()
    results = [framework.result(each) for each in sent]
    trial.check(numbers, [number for number, _ in results])
    done = len(numbers)
    if work == "drain":
        done, seconds, cpu = sum(start < at < end for _, at in results), end - start, after - before
    trial.note("CPU µs for each job", cpu / done * 1e6)
    return done / seconds


for _name, _make, _count in [("Celery", celery_app, 2000), ("Dramatiq", dramatiq_app, 8000)]:
    for _work, _goal, _title, _method in [
        ("enqueue", 1, "sending jobs one at a time", "No worker runs meanwhile."),
        (
            "drain",
            1.2,
            "draining empty jobs with results",
            f"{PROCESSES} worker processes start on a backlog. The jobs that run between the "
            "first job's result and the last one's are counted.",
        ),
    ]:
        _row = Row(
            f"25-{_name.lower()}-{_work}",
            f"{_name}: {_title}",
            unit="jobs/s",
            targets=[Ratio(_goal, "Redis")],
            method=f"{_method} {_BOTH}",
        )
        _run = partial(_measure, make=_make, count=_count, work=_work)
        _row.contender("stowq", modules=[_name.lower()])(partial(_run, on_redis=False))
        _row.contender("Redis", modules=[_name.lower(), "redis"], programs=["redis-server"])(
            partial(_run, on_redis=True)
        )
