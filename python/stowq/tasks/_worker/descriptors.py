"""A process's limit on open files, against what a worker's queues need."""

from __future__ import annotations

import os
import resource
from contextlib import suppress

from stowq.tasks._errors import WorkerFailed
from stowq.tasks._worker.plan import Plan

# For results, locks and the worker's own pipes, and a few that are left for the jobs.
_HEADROOM = 64
_USUAL_LIMIT = 1024


def count_open() -> int:
    with suppress(OSError):
        return len(os.listdir("/dev/fd"))
    return 0


def make_room(plan: Plan, queues: int, others: int) -> bool:
    """Raise the soft limit if it is too low for `queues` beside `others` open files.

    Returns whether the limit is now enough.
    """
    needed = _needed(plan, queues, others)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return True
    # macOS refuses a limit that its hard limit seems to allow, so there is a second try.
    for wanted in (max(2 * needed, _USUAL_LIMIT), needed):
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return limit >= needed
    return False


def require(plan: Plan, queues: int, others: int) -> None:
    if not make_room(plan, queues, others):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        needed = _needed(plan, queues, others)
        raise WorkerFailed(
            f"serving {queues} queue{'s' * (queues != 1)} takes up to {needed} file "
            f"descriptors, and the limit on open files is {limit}: raise it with `ulimit -n` or "
            "systemd's LimitNOFILE, or share the queues among workers with --queues"
        )


def _needed(plan: Plan, queues: int, others: int) -> int:
    # A job under `concurrency=` holds a lock, and the supervisor a channel to each process.
    slots = min(
        plan.concurrency, sum(task.concurrency or 0 for task in plan.registry.tasks.values())
    )
    for_queues = queues * plan.store.backend.descriptors_per_queue
    return others + _HEADROOM + for_queues + max(slots, plan.processes)
