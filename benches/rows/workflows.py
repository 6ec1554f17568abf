"""Rows 23 and 24: a fan-out and its join against Celery, and a job of steps against DBOS."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benches.harness import Ratio, Row, Trial
from benches.runners.libraries import dbos_config, new_celery, run_celery_worker
from benches.runners.runner import PROCESSES, log_to_file

_FAN_OUT = 1000
_STEPS = 10
_PREFETCHING = "Celery, prefetching 64"
_DBOS_WITH_WAL = "DBOS, with a write-ahead log"

fan = Row(
    "23",
    f"Tasks: fanning out to {_FAN_OUT:,} jobs and joining them",
    unit="jobs/s",
    targets=[Ratio(20, "Celery"), Ratio(None, _PREFETCHING)],
    method=f"{PROCESSES} worker processes that have already run a small one. It is timed from "
    "before the first enqueue until the caller has the result of the join, which reads every job's "
    "result. stowq uses `enqueue_many` and `after`, and syncs. Celery uses a chord, with a local "
    "Redis as its broker and result back end, which with its defaults syncs no write. Celery's "
    "guide advises more prefetching for short tasks, so that is measured too. Each logs to a file "
    "what its command logs by default.",
)
steps = Row(
    "24",
    f"Tasks: a job of {_STEPS} steps",
    unit="jobs/s",
    targets=[Ratio(5, "DBOS"), Ratio(None, _DBOS_WITH_WAL)],
    method="One job after another, each waited for, and each step synced before the next begins. "
    "stowq's job goes through its queue to a worker's thread. DBOS's workflow is called directly, "
    "which is its quickest way, since its queues poll. It uses SQLite as it comes, with a rollback "
    "journal, and also a database that was first put in WAL mode, which syncs less often.",
)


def _echo(number: int) -> int:
    return number


def _time_fans(trial: Trial, run: Callable[[range], list[int]], times: int) -> None:
    run(range(2 * PROCESSES))
    numbers = range(trial.scaled(_FAN_OUT))
    for _ in range(times):
        with trial.timed(len(numbers)):
            joined = run(numbers)
        trial.check(numbers, joined)


@fan.contender("stowq")
def stowq_fan(trial: Trial) -> None:
    import stowq

    log_to_file(trial)
    app = stowq.Tasks(trial.path / "tasks")
    echo = app.task(_echo)

    @app.task(name="join")
    def join() -> list[int]:
        me = stowq.tasks.current_job()
        assert me is not None
        return [job.result() for job in me.after]

    def run(numbers: range) -> list[int]:
        jobs = echo.enqueue_many((number,) for number in numbers)
        return join.using(after=jobs).enqueue().result(60)

    with app.worker(processes=PROCESSES):
        _time_fans(trial, run, times=5)


def celery_fan(trial: Trial, **settings: Any) -> None:
    from celery import chord

    app = new_celery(trial, **settings)
    echo = app.task(name="echo")(_echo)

    @app.task(name="join")
    def join(results: list[int]) -> list[int]:
        return results

    trial.fork(run_celery_worker, trial, app)
    _time_fans(trial, lambda numbers: chord(map(echo.s, numbers))(join.s()).get(60), times=1)


_CELERY: dict[str, Any] = {"modules": ["celery", "redis"], "programs": ["redis-server"]}
fan.contender("Celery", **_CELERY, acks=False)(celery_fan)
fan.contender(_PREFETCHING, **_CELERY, acks=False)(
    partial(celery_fan, worker_prefetch_multiplier=64)
)


def _time_jobs(trial: Trial, run: Callable[[int], int], count: int) -> None:
    run(0)
    numbers = range(trial.scaled(count))
    with trial.timed(len(numbers)):
        results = [run(number) for number in numbers]
    trial.check([number + _STEPS for number in numbers], results)


def _increment(number: int) -> int:
    return number + 1


@steps.contender("stowq")
def stowq_steps(trial: Trial) -> None:
    import stowq

    log_to_file(trial)
    app = stowq.Tasks(trial.path / "tasks")

    @app.task(name="count")
    def count(number: int) -> int:
        me = stowq.tasks.current_job()
        assert me is not None
        for step in range(_STEPS):
            number = me.step(f"step {step}", _increment, number)
        return number

    with app.worker(processes=0):
        _time_jobs(trial, lambda number: count.enqueue(number).result(60), 300)


def dbos_steps(trial: Trial, *, wal: bool) -> None:
    from dbos import DBOS

    log_to_file(trial)
    DBOS(config=dbos_config(trial, wal=wal))
    increment = DBOS.step()(_increment)

    @DBOS.workflow()
    def count(number: int) -> int:
        for _ in range(_STEPS):
            number = increment(number)
        return number

    DBOS.launch()
    _time_jobs(trial, count, 60)


steps.contender("DBOS", modules=["dbos"])(partial(dbos_steps, wal=False))
steps.contender(_DBOS_WITH_WAL, modules=["dbos"])(partial(dbos_steps, wal=True))
