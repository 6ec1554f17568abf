"""stowq's tasks and other task runners behind one interface. benches/README.md says how each is
set up, and why."""

from dataclasses import replace
from functools import partial

from benches.runners.libraries import (
    celery_app,
    dbos_app,
    dramatiq_app,
    huey_app,
    rq_app,
    taskiq_app,
)
from benches.runners.runner import Runner
from benches.runners.stowq_tasks import stowq_app


def variant(runner: Runner, name: str, **options: object) -> Runner:
    return replace(runner, name=name, make=partial(runner.make, **options))


STOWQ = Runner("stowq", stowq_app, jobs=8000)
STOWQ_IN_BATCHES = replace(variant(STOWQ, "stowq", batched=True), jobs=50_000)

CELERY = Runner("Celery", celery_app, jobs=1500, modules=["celery"], on_redis=True, acks=False)
PREFETCHING_CELERY = variant(CELERY, "Celery, prefetching 64", worker_prefetch_multiplier=64)

DRAMATIQ = Runner("Dramatiq", dramatiq_app, jobs=5000, modules=["dramatiq"], on_redis=True)

RQ = Runner("RQ", rq_app, jobs=800, modules=["rq"], on_redis=True)

TASKIQ = Runner("taskiq", taskiq_app, jobs=4000, modules=["taskiq_redis", "uvloop"], on_redis=True)
TASKIQ_ON_A_LIST = replace(variant(TASKIQ, "taskiq, on a list", acks=False), acks=False)

HUEY = Runner("huey", huey_app, jobs=3000, modules=["huey"], acks=False)
UNSYNCED_HUEY = replace(variant(HUEY, "huey, not syncing", fsync=False), jobs=6000)
HUEY_ON_REDIS = replace(variant(HUEY, "huey, on Redis", on_redis=True), jobs=6000, on_redis=True)

DBOS = Runner("DBOS", dbos_app, jobs=300, modules=["dbos"])
TUNED_DBOS = variant(DBOS, "DBOS, tuned", wal=True, polling_interval_sec=0.01)
