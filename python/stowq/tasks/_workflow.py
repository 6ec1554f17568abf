"""`Workflow`: the checked options of `using` that name a job, or make it wait for others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self, get_args

from msgspec.structs import replace

from stowq.tasks._job import Job
from stowq.tasks._running import RunningJob, current_job
from stowq.tasks._store import ids
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.layout import JOB_NAME, Flow
from stowq.tasks._store.reports import When

MOST_AFTER = 1_000_000


@dataclass(frozen=True, slots=True)
class Workflow:
    option: str | None
    """Which of `job_name`, `unique` and `debounce` was given."""
    _flow: Flow
    _samples: list[Job[Any]]
    """Of the jobs in `after`, one for each store that they were found through."""

    @classmethod
    def of(
        cls,
        store: JobStore,
        task: str,
        names: Mapping[str, str | None],
        after: Iterable[Job[Any] | RunningJob | str] | None,
        when: When,
    ) -> Self | None:
        given = [option for option, name in names.items() if name is not None]
        if when != "succeeded":
            if when not in get_args(When):
                raise ValueError(f'when must be "succeeded", "ended" or "failed", not {when!r}')
            if after is None:
                raise ValueError(f"when={when!r} needs after=[...]: the jobs that it is about")
        if not given and after is None:
            return None
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each name the job: give only one of them")
        flow, option = Flow(replaces=given == ["debounce"]), given[0] if given else None
        if option:
            name = ids.checked_name(option, names[option])
            # `unique` and `debounce` share their names, which are the task's own.
            flow.claim = JOB_NAME + name if option == "job_name" else f"unique {task}\n{name}"
        jobs = [] if after is None else _jobs(store, after)
        flow.when = None if after is None else when
        flow.after = [ids.key_of(job.queue, job._ref) for job in jobs]
        return cls(option, flow, list({job._store: job for job in jobs}.values()))

    def flow(self, store: JobStore) -> Flow:
        """For a job that is enqueued now, in `store`."""
        for job in self._samples:
            if not _is_same(job._store, store):
                raise ValueError(
                    f"job {job.id} in after belongs to {job._store.shown}, and a job can wait only "
                    f"for those of its own application, at {store.shown}"
                )
        parent = current_job() if self.option == "job_name" else None
        if parent and _is_same(parent.store, store):
            return replace(self._flow, parent=parent.store_key)
        return self._flow


def _jobs(store: JobStore, after: Iterable[Job[Any] | RunningJob | str]) -> list[Job[Any]]:
    if isinstance(after, str | Job) or not isinstance(after, Iterable):
        raise TypeError("after must be a list of jobs, such as [job]")
    jobs = []
    for each in islice(after, MOST_AFTER + 1):
        if isinstance(each, Job):
            jobs.append(each)
        elif isinstance(each, str):
            jobs.append(Job(store, *store.parse_id(each), lambda name: None))
        elif isinstance(each, RunningJob):
            jobs.append(Job(each.store, *ids.from_key(each.store_key), lambda name: None))
        else:
            raise TypeError(f"after takes jobs or their ids, not {type(each).__name__}")
    if len(jobs) > MOST_AFTER:
        raise ValueError(f"after takes up to {MOST_AFTER:,} jobs: join them in several groups")
    return jobs


def _is_same(one: JobStore, other: JobStore) -> bool:
    return one is other or one.backend.secret == other.backend.secret
