"""What a worker was asked to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from stowq._native import seconds
from stowq._units import Duration
from stowq.tasks._definition import at_least_one
from stowq.tasks._registry import Registry
from stowq.tasks._store.ids import checked_queue
from stowq.tasks._store.jobs import JobStore

# Far above any use. They turn a slip of the finger into an error instead of a fork bomb.
_MAX_PROCESSES = 512
_MAX_CONCURRENCY = 100_000


@dataclass(frozen=True)
class Plan:
    registry: Registry
    store: JobStore
    processes: int
    concurrency: int
    queues: tuple[str, ...]
    by_priority: bool
    grace: float
    burst: bool
    relays_outbox: bool = True

    @classmethod
    def checked(
        cls,
        registry: Registry,
        store: JobStore,
        processes: int,
        concurrency: int,
        queues: Iterable[str] | None,
        grace: Duration,
        burst: bool,
    ) -> Plan:
        if isinstance(queues, str):
            raise TypeError(f"queues must be a list of names, such as {queues.split(',')!r}")
        names = tuple(dict.fromkeys(map(checked_queue, queues or ())))
        if queues is not None and not names:
            raise ValueError("queues is empty: leave it out to serve every queue")
        return cls(
            registry,
            store,
            _up_to(_MAX_PROCESSES, "processes", processes),
            _up_to(_MAX_CONCURRENCY, "concurrency", concurrency),
            names,
            bool(names),
            seconds("grace", grace),
            burst,
        )


def every_queue(plan: Plan) -> tuple[str, ...]:
    """Also those that no task names any more, which may still hold jobs."""
    return tuple(dict.fromkeys([*plan.registry.queue_names, *plan.store.backend.queue_names()]))


def _up_to(limit: int, name: str, value: int) -> int:
    if at_least_one(name, value) > limit:
        raise ValueError(f"{name} must be at most {limit:,}, not {value:,}")
    return value
