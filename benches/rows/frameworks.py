"""Row 25: Celery and Dramatiq on stowq, against the same on Redis."""

import gc
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import psutil

from benches.harness import Ratio, Row, Trial

_PROCESSES = 2
_PATIENCE = 240
_BOTH = (
    "stowq syncs each message and each result. Redis is local and has its defaults, so it syncs "
    "no write. The framework has its defaults, and keeps its results where its messages are. The "
    "CPU time includes the server's."
)


class Framework(NamedTuple):
    send: Callable[[int], Any]
    result: Callable[[Any], Any]
    start_workers: Callable[[], object]
    handle: Callable[[Any], Any] = lambda sent: sent
    """What `result` is given for a job that was sent."""


def _job(number: int) -> tuple[int, float]:
    return number, time.monotonic()


def start_redis(trial: Trial) -> str:
    """The URL of a new Redis with its defaults."""
    port = trial.free_port()
    trial.start("redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", trial.path)
    log = trial.path.parent / "log"
    trial.wait_until(lambda: "ready to accept connections" in log.read_text().lower())
    return f"redis://127.0.0.1:{port}"


def celery_app(broker: str, backend: str) -> Any:
    from celery import Celery

    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # They could name another broker.
    return Celery("bench", broker=broker, backend=backend)


def run_celery_worker(trial: Trial, app: Any) -> None:
    output = os.open(trial.path.parent / "log", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    logfile = str(trial.path / "log")
    app.worker_main(["worker", "--concurrency", str(_PROCESSES), "--logfile", logfile])


def _celery(trial: Trial, on_redis: bool) -> Framework:
    if on_redis:
        url = start_redis(trial)
        app = celery_app(f"{url}/0", f"{url}/1")
    else:
        import stowq.contrib.celery  # noqa: F401 - it registers the scheme

        app = celery_app(url := f"stowq://{trial.path}/celery", url)
    task = app.task(name="job")(_job)
    return Framework(
        task.delay,
        lambda task_id: app.AsyncResult(task_id).get(_PATIENCE),
        partial(trial.fork, run_celery_worker, trial, app),
        # On Redis a sender that keeps its results is told of each, which would slow the workers.
        attrgetter("id"),
    )


def _dramatiq(trial: Trial, on_redis: bool) -> Framework:
    import dramatiq
    from dramatiq.results import Results

    if on_redis:
        from dramatiq.brokers.redis import RedisBroker
        from dramatiq.results.backends import RedisBackend

        url = start_redis(trial)
        # The client gives up on a blocking read after five seconds, unless it is told otherwise.
        backend = RedisBackend(url=f"{url}?socket_timeout={_PATIENCE}")
        broker = RedisBroker(url=url)
    else:
        from stowq.contrib.dramatiq import Broker, ResultBackend

        broker, backend = Broker(path := trial.path / "dramatiq"), ResultBackend(path)
    broker.add_middleware(Results(backend=backend, store_results=True))
    actor = dramatiq.actor(_job, broker=broker)

    def work() -> None:
        broker.emit_after("process_boot")
        dramatiq.Worker(broker).start()
        signal.pause()

    return Framework(
        actor.send,
        partial(backend.get_result, block=True, timeout=_PATIENCE * 1000),
        lambda: [trial.fork(work) for _ in range(_PROCESSES)],
    )


def _cpu_seconds() -> float:
    """Of this process and all that it has started."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in [own, *own.children(recursive=True)])


def _measure(
    trial: Trial, make: Callable[[Trial, bool], Framework], on_redis: bool, count: int, work: str
) -> float:
    framework, numbers = make(trial, on_redis), range(trial.scaled(count))
    first = framework.send(-1)
    start, cpu = time.monotonic(), _cpu_seconds()
    sent = [framework.send(number) for number in numbers]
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


for _name, _make, _count in [("Celery", _celery, 3000), ("Dramatiq", _dramatiq, 15_000)]:
    for _work, _goal, _title, _method in [
        ("enqueue", 1, "sending jobs one at a time", "No worker runs meanwhile."),
        (
            "drain",
            1.2,
            "draining empty jobs with results",
            f"{_PROCESSES} worker processes start on a backlog. The jobs that run between the "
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
