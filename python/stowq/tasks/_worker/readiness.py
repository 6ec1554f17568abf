"""What a worker checks before it forks, so that it fails at its start and not in a job."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from stowq._errors import DiskFull, StorageError
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._worker import descriptors
from stowq.tasks._worker.plan import Plan, every_queue


def ready(plan: Plan) -> Plan:
    """The plan with its queues named and open."""
    store = plan.store
    if not store.has_workers:
        raise RuntimeError("no worker runs under testing(): call drain() instead")
    for task in plan.registry.tasks.values():
        task.signature.check()
    known = every_queue(plan)
    if unknown := [name for name in plan.queues if name not in known]:
        raise ValueError(
            f"there is no queue {unknown[0]!r}: no task names it, and {store.shown} "
            f"has only {', '.join(known)}"
        )
    queues = plan.queues or known
    descriptors.make_room(plan, len(known), descriptors.count_open())
    descriptors.require(plan, len(queues), 0)
    try:
        store.backend.check_writable()
    except (DiskFull, StorageError) as error:
        raise WorkerFailed(f"the worker could not store results: {error}") from error
    for name in queues:
        with suppress(DiskFull):  # a queue that has no room to be made has no jobs yet
            store.queue(name)
    return replace(plan, queues=queues)
