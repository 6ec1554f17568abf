"""What a worker was asked to do, and the checks that make it fail at its start and not in a job."""

import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from stowq._errors import DiskFull, StorageError
from stowq._native import seconds
from stowq._os import descriptors
from stowq._os.processes import DESCRIPTORS_PER_CHILD
from stowq._units import Duration, Size, size_in_bytes, whole_number
from stowq.tasks._definition import at_least_one
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._registry import Registry
from stowq.tasks._store.ids import checked_queue
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._worker.log import log, log_to_stderr

# Far above any use. They turn a slip of the finger into an error instead of a fork bomb.
_MAX_PROCESSES = 512
_MAX_CONCURRENCY = 100_000
# A smaller `max_memory` is a number whose unit was forgotten.
_LEAST_MEMORY = 1_000_000
# For results, locks and the worker's own channels, and a few that are left for the jobs.
_SPARE_DESCRIPTORS = 64


class Options(NamedTuple):
    """The arguments of `Tasks.worker`, as plain data."""

    processes: int
    concurrency: int
    queues: Sequence[str]
    """In order of priority. If there are none, every queue is served in turn."""
    grace: float
    burst: bool
    max_jobs: int | None
    max_memory: int | None


def checked_options(
    processes: int,
    concurrency: int,
    queues: Iterable[str] | None,
    grace: Duration,
    burst: bool,
    max_jobs: int | None,
    max_memory: Size | None,
    reload: bool = False,
) -> Options:
    if reload and (burst or not processes):
        other = "--burst" if burst else "--processes 0"
        raise ValueError(f"--reload keeps restarting processes, so it cannot go with {other}")
    if isinstance(queues, str):
        raise TypeError(f"queues must be a list of names, such as {queues.split(',')!r}")
    names = list(dict.fromkeys(map(checked_queue, queues or ())))
    if queues is not None and not names:
        raise ValueError("queues is empty: leave it out to serve every queue")
    memory = None if max_memory is None else size_in_bytes("max_memory", max_memory)
    if memory is not None and memory < _LEAST_MEMORY:
        raise ValueError(f"max_memory is {memory:,} bytes: give a size such as '500MB'")
    if whole_number("processes", processes) > _MAX_PROCESSES:
        raise ValueError(f"processes must be at most {_MAX_PROCESSES:,}, not {processes:,}")
    if at_least_one("concurrency", concurrency) > _MAX_CONCURRENCY:
        raise ValueError(f"concurrency must be at most {_MAX_CONCURRENCY:,}, not {concurrency:,}")
    max_jobs = None if max_jobs is None else at_least_one("max_jobs", max_jobs)
    if (max_jobs or memory) and not processes:
        raise ValueError("max_jobs and max_memory replace a process, and processes=0 has none")
    grace = seconds("grace", grace)
    return Options(processes, concurrency, names, grace, bool(burst), max_jobs, memory)


class Source(NamedTuple):
    """How a fresh interpreter gets the application, as plain data."""

    loader: str
    """The "module:function" that imports it, and returns it."""
    arguments: Sequence[Any]
    directory: str
    log_level: int | str


@dataclass(frozen=True)
class Plan:
    registry: Registry
    store: JobStore
    options: Options
    source: Source | None = None
    """Without one, processes are forks."""
    relays_outbox: bool = True

    @classmethod
    def load(cls, source: Sequence[Any], options: Sequence[Any], relays_outbox: bool) -> Self:
        """Import the application. The arguments may have come through JSON."""
        source = Source(*source)
        try:
            registry = resolve_name(source.loader)(*source.arguments)._registry
        except WorkerFailed:
            raise
        except (Exception, SystemExit) as error:
            trace = traceback.TracebackException.from_exception(error)
            # The first two frames are this one and the loader's.
            trace.stack[:] = [each for each in trace.stack[2:] if "importlib" not in each.filename]
            why = "".join(trace.format()).rstrip()
            raise WorkerFailed(f"an import failed, so no job was taken:\n{why}") from None
        log_to_stderr(source.log_level)
        return cls(registry, registry.store, Options(*options), source, relays_outbox)

    def for_child(self, *, relays_outbox: bool) -> Self | list[Any]:
        """The plan itself for a fork, and the arguments of `load` for a fresh interpreter."""
        if self.source:
            return [self.source, self.options, relays_outbox]
        return replace(self, relays_outbox=relays_outbox)

    def queues(self) -> Sequence[str]:
        """Those to serve now."""
        return self.options.queues or self._every_queue()

    def log_ready(self) -> None:
        processes, concurrency, by_priority, *_ = self.options
        queues = (" > " if by_priority else ", ").join(self.queues())
        event = "worker ready on %s: queues %s, processes %d, concurrency %d"
        log.info(event, self.store.shown, queues, processes, concurrency)

    def check(self) -> None:
        """Raise if the worker could not do its work, and open its queues."""
        store = self.store
        if store.test_backend:
            raise RuntimeError("no worker runs under testing(): call drain() instead")
        for task in self.registry.tasks.values():
            task.signature.check()
        known = self._every_queue()
        if unknown := [name for name in self.options.queues if name not in known]:
            raise ValueError(
                f"there is no queue {unknown[0]!r}: no task names it, and {store.shown} "
                f"has only {', '.join(known)}"
            )
        self.raise_descriptor_limit(len(known), descriptors.count_open())
        self.require_descriptors(len(queues := self.queues()), 0)
        try:
            store.backend.check_writable()
        except (DiskFull, StorageError) as error:
            raise WorkerFailed(f"the worker could not store results: {error}") from error
        for name in queues:
            with suppress(DiskFull):  # A queue that has no room to be made has no jobs yet.
                store.queue(name)

    def raise_descriptor_limit(self, queues: int, others: int) -> int:
        """Try to allow `queues` beside `others` open files, and return how many that takes."""
        # A job holds a lock for each limit on how many run at once.
        tasks, most = self.registry.tasks.values(), self.options.concurrency
        slots = min(sum(task.concurrency or 0 for task in tasks), most)
        slots += most * any(task.tenant_concurrency for task in tasks)
        needed = others + _SPARE_DESCRIPTORS + queues * self.store.backend.descriptors_per_queue
        needed += max(slots, DESCRIPTORS_PER_CHILD * self.options.processes)
        descriptors.allow(needed)
        return needed

    def require_descriptors(self, queues: int, others: int) -> None:
        if (needed := self.raise_descriptor_limit(queues, others)) > descriptors.limit():
            raise WorkerFailed(
                f"serving {queues} queue{'s' * (queues != 1)} takes up to {needed} file "
                f"descriptors, and the limit on open files is {descriptors.limit()}: raise it with "
                "`ulimit -n` or systemd's LimitNOFILE, or share the queues among workers with "
                "--queues"
            )

    def _every_queue(self) -> list[str]:
        """Also those that no task names any more, which may still hold jobs."""
        return list(dict.fromkeys([*self.registry.queue_names, *self.store.backend.queue_names()]))
