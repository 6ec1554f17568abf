"""The other task runners. Each is given the address of this trial's own Redis or SQLite file."""

import inspect
import os
import signal
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

from benches.harness import Trial
from benches.queues.workloads import batches
from benches.runners.runner import (
    LOOK_SECONDS,
    PATIENCE,
    PROCESSES,
    App,
    Outcome,
    log_to_file,
    on_standby,
    one_by_one,
    polled,
    start_redis,
)

Function = Callable[[int], Any]


def new_celery(trial: Trial, *, on_redis: bool = True, **settings: Any) -> Any:
    from celery import Celery

    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # They could name another broker.
    if on_redis:
        url = start_redis(trial)
        broker, backend = f"{url}/0", f"{url}/1"
    else:
        import stowq.contrib.celery  # noqa: F401 - it registers the scheme

        broker = backend = f"stowq://{trial.path}/celery"
    app = Celery("bench", broker=broker, backend=backend)
    app.conf.update(settings)
    return app


def run_celery_worker(trial: Trial, app: Any) -> None:
    output = os.open(trial.path.parent / "log", os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    logfile = str(trial.path / "log")
    app.worker_main(["worker", "--concurrency", str(PROCESSES), "--logfile", logfile])


def celery_app(trial: Trial, function: Function, **options: Any) -> App:
    app = new_celery(trial, **options)
    return App(
        one_by_one(app.task(name="job")(function).delay),
        lambda task_id: app.AsyncResult(task_id).get(PATIENCE),
        partial(trial.fork, run_celery_worker, trial, app),
        # On Redis a sender that keeps its results is told of each, which would slow the workers.
        attrgetter("id"),
    )


def dramatiq_app(trial: Trial, function: Function, *, on_redis: bool = True) -> App:
    import dramatiq
    from dramatiq.middleware import AsyncIO
    from dramatiq.results import Results

    log_to_file(trial)
    if on_redis:
        from dramatiq.brokers.redis import RedisBroker
        from dramatiq.results.backends import RedisBackend

        url = start_redis(trial)
        # The client gives up on a blocking read after five seconds, unless it is told otherwise.
        backend = RedisBackend(url=f"{url}?socket_timeout={PATIENCE}")
        broker = RedisBroker(url=url)
    else:
        from stowq.contrib.dramatiq import Broker, ResultBackend

        broker, backend = Broker(path := trial.path / "dramatiq"), ResultBackend(path)
    dramatiq.set_broker(broker)  # Or whatever asks for the global one would get a default address.
    broker.add_middleware(Results(backend=backend, store_results=True))
    if inspect.iscoroutinefunction(function):
        broker.add_middleware(AsyncIO())
    actor = dramatiq.actor(function, broker=broker)

    def work() -> None:
        broker.emit_after("process_boot")
        dramatiq.Worker(broker).start()
        signal.pause()

    return App(
        one_by_one(actor.send),
        partial(backend.get_result, block=True, timeout=PATIENCE * 1000),
        lambda: [trial.fork(work) for _ in range(PROCESSES)],
    )


def rq_app(trial: Trial, function: Function, *, batched: bool = False) -> App:
    from redis import Redis
    from rq import Queue, SimpleWorker

    log_to_file(trial)
    url = start_redis(trial)

    def work() -> None:
        SimpleWorker(["default"], connection=Redis.from_url(url)).work()

    start_workers = on_standby(trial, [work] * PROCESSES)
    queue = Queue(connection=Redis.from_url(url))

    def send_batches(numbers: Sequence[int]) -> list[Any]:
        calls = [Queue.prepare_data(function, (number,)) for number in numbers]
        return [job for batch in batches(calls) for job in queue.enqueue_many(batch)]

    return App(
        send_batches if batched else one_by_one(partial(queue.enqueue, function)),
        polled(methodcaller("return_value")),
        start_workers,
    )


def taskiq_app(trial: Trial, function: Function, *, acks: bool = True) -> App:
    import uvloop
    from taskiq.cli.worker.args import WorkerArgs
    from taskiq.cli.worker.run import start_listen
    from taskiq_redis import ListQueueBroker, RedisAsyncResultBackend, RedisStreamBroker

    log_to_file(trial)
    url = start_redis(trial)

    def declare() -> Any:
        """Once in each process, since a broker's name as a consumer must be its own."""
        broker = (RedisStreamBroker if acks else ListQueueBroker)(url, socket_timeout=PATIENCE)
        return broker.with_result_backend(RedisAsyncResultBackend(url)).task("job")(function)

    def work() -> None:
        start_listen(WorkerArgs(broker=declare().broker, modules=[]))

    start_workers = on_standby(trial, [work] * PROCESSES)
    task, run = declare(), uvloop.new_event_loop().run_until_complete
    run(task.broker.startup())

    async def send(numbers: Sequence[int]) -> list[Any]:
        return [await task.kiq(number) for number in numbers]

    def result(sent: Any) -> Outcome:
        outcome: Outcome = (
            run(sent.wait_result(LOOK_SECONDS, PATIENCE)).raise_for_error().return_value
        )
        return outcome

    return App(lambda numbers: run(send(numbers)), result, start_workers)


def huey_app(trial: Trial, function: Function, *, on_redis: bool = False, **options: Any) -> App:
    from huey import RedisHuey, SqliteHuey

    log_to_file(trial)
    if on_redis:
        huey = RedisHuey(url=start_redis(trial), **options)
    else:
        huey = SqliteHuey(filename=str(trial.path / "huey.db"), **options)
    task = huey.task()(function)
    huey.storage.close()  # A SQLite connection must not cross a fork.

    def work() -> None:
        huey.create_consumer(workers=PROCESSES, worker_type="process").run()

    start_workers = on_standby(trial, [work])
    return App(one_by_one(task), polled(methodcaller("get", preserve=True)), start_workers)


def dbos_config(trial: Trial, *, wal: bool) -> Any:
    """For a new database that syncs each commit."""
    # It reads these at its import, and with them could report to its cloud.
    if found := [name for name in os.environ if name.startswith("DBOS_")]:
        raise RuntimeError(f"unset {', '.join(found)} to measure DBOS")
    with closing(sqlite3.connect(path := trial.path / "dbos.sqlite")) as database:
        database.execute(f"PRAGMA journal_mode={'WAL' if wal else 'DELETE'}")
        # DBOS leaves this as SQLite was built. 2 is FULL.
        assert database.execute("PRAGMA synchronous").fetchone() == (2,), "it would not sync"
    # It has no key for Conductor, and so connects to nothing.
    config = {"name": "bench", "system_database_url": f"sqlite:///{path}", "enable_otlp": False}
    return config | {"run_admin_server": False, "console_log_level": "WARNING"}


def dbos_app(
    trial: Trial, function: Function, *, wal: bool = False, batched: bool = False, **queue: Any
) -> App:
    from dbos import DBOS, DBOSClient
    from sqlalchemy import create_engine

    log_to_file(trial)
    config = dbos_config(trial, wal=wal)

    def launch(executor: str) -> None:
        DBOS(config=config | {"executor_id": executor})
        DBOS.workflow(name="job")(function)
        DBOS.launch()

    def prepare() -> None:
        launch("preparing")
        DBOS.register_queue("jobs", **queue)

    def work(number: int) -> None:
        launch(f"worker-{number}")
        signal.pause()

    trial.fork(prepare).result()
    start_workers = on_standby(trial, [partial(work, number) for number in range(PROCESSES)])
    client = DBOSClient(system_database_url=config["system_database_url"], application_name="bench")
    options: Any = {"queue_name": "jobs", "workflow_name": "job"}
    engine = create_engine(config["system_database_url"])

    def send_batches(numbers: Sequence[int]) -> list[Any]:
        sent = []
        for batch in batches(numbers):
            with engine.begin() as transaction:
                sent += [client.enqueue_in_transaction(transaction, options, n) for n in batch]
        return sent

    return App(
        send_batches if batched else one_by_one(partial(client.enqueue, options)),
        methodcaller("get_result", polling_interval_sec=LOOK_SECONDS),
        start_workers,
    )
