"""What the page may ask and do at a tasks location. It is served as `_api.py` is."""

from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from itertools import pairwise
from math import isfinite
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stowq._admin.payloads import tagged
from stowq._admin.store import Store
from stowq._admin.text import json_text
from stowq._errors import NotFound
from stowq.tasks._schedules import list_schedules
from stowq.tasks._store import notes
from stowq.tasks._store.reports import STATES, JobCounts, JobInfo, JobStats, State, TaskStats
from stowq.tasks._store.status import arguments_text, value_text
from stowq.ui._graph import Neighbourhood
from stowq.ui._text import MOST_EDITED, block, last_failures, line, pairs, term

_PAGE = 50
_MOST_TASKS = 500
_MOST_WORKERS = 200
_MOST_STEPS = 200
_JOBS_OF_A_WORKER = 3


class Asked(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class OfQueue(Asked, kw_only=True):
    queue: str | None = None


class Page(OfQueue, kw_only=True):
    skip: Annotated[int, Meta(ge=0, le=2**31)] = 0


class Filter(OfQueue, kw_only=True):
    state: State | None = None
    task: str | None = None
    tenant: str | None = None
    before: str | None = None
    enqueued: Annotated[datetime, Meta(tz=True)] | None = None
    """Of the job `before`, which may expire while its page is open."""


class Search(Asked, kw_only=True):
    text: str


class One(Asked, kw_only=True):
    id: str


class Cancel(One, kw_only=True):
    running: bool = False


def jobs(store: Store, asked: Filter) -> dict[str, Any]:
    def page(before: str | datetime | None) -> list[JobInfo]:
        return store.jobs.jobs(
            state=asked.state,
            task=asked.task,
            queue=asked.queue,
            tenant=asked.tenant,
            limit=_PAGE + 1,
            before=before,
        )

    try:
        found = page(asked.before)
    except NotFound:
        if asked.enqueued is None:
            raise
        found = page(asked.enqueued)
    stats = store.jobs.stats()
    return {
        "jobs": [_row(each) for each in found[:_PAGE]],
        "more": len(found) > _PAGE,
        "counts": _counts(stats, asked),
        "tasks": [term(name) for name in list(stats.tasks)[:_MOST_TASKS]],
    }


def _counts(stats: JobStats, asked: Filter) -> dict[str, int] | None:
    """By state, unless the filter is finer than the counts that the store keeps."""
    parts: list[JobCounts]
    if asked.tenant is not None or None not in (asked.task, asked.queue):
        return None
    if asked.task is not None:
        parts = [each for name, each in stats.tasks.items() if name == asked.task]
    else:
        parts = [each for name, each in stats.queues.items() if asked.queue in (None, name)]
    return {state: sum(getattr(each, state) for each in parts) for state in STATES}


def find(store: Store, asked: Search) -> dict[str, Any]:
    for look_up in (store.jobs.parse_id, store.jobs.named):
        with suppress(NotFound, ValueError):
            return {"id": store.jobs.job_id(*look_up(asked.text))}
    raise NotFound("no job has that id or name. Give a whole id, or an exact name")


def job(store: Store, asked: One) -> dict[str, Any]:
    place = store.jobs.parse_id(asked.id)
    info, status = store.jobs.info(*place), store.jobs.status(*place)
    steps, outcome = store.jobs.steps(*place), status.outcome
    has_result = outcome is not None and info.state == "succeeded"
    return _row(info) | {
        "position": status.position if info.state == "dead" else None,
        "arguments": _whole_arguments(info),
        "result": line(value_text(outcome.value)) if outcome and has_result else None,
        "is_stopping": info.state == "running" and notes.must_stop(store.jobs, [status.key])[0],
        "key": line(info.key),
        "headers": pairs(info.headers),
        "worker": info.worker,
        "expires_at": info.expires_at,
        "steps": [
            {"name": line(each.name), "time": each.finished_at, "result": line(each.result)}
            for each in steps[-_MOST_STEPS:]
        ],
        "earlier_steps": max(len(steps) - _MOST_STEPS, 0),
        "failures": last_failures(info.failures),
    }


def graph(store: Store, asked: One) -> dict[str, Any]:
    near = Neighbourhood(store.jobs, store.jobs.info(*store.jobs.parse_id(asked.id)))
    columns = near.columns()
    return {
        "when": near.when,
        "jobs": [_label(each) | {"column": columns[each.id]} for each in near.jobs.values()],
        "edges": near.edges,
        "rests": [each._asdict() for each in near.rests()],
    }


def tasks(store: Store, asked: Asked) -> dict[str, Any]:
    found = list(store.jobs.stats().tasks.items())
    return {
        "tasks": [_task(name, stats) for name, stats in found[:_MOST_TASKS]],
        "more": max(len(found) - _MOST_TASKS, 0),
    }


def _task(name: str, stats: TaskStats) -> dict[str, Any]:
    sizes = (upper - lower for lower, upper in pairwise([0, *stats.durations.values()]))
    buckets = [
        {"bound": bound if isfinite(bound) else None, "jobs": size}
        for bound, size in zip(stats.durations, sizes, strict=True)
    ]
    return asdict(stats) | {"task": term(name), "durations": buckets}


def workers(store: Store, asked: OfQueue) -> dict[str, Any]:
    found = [each for each in store.jobs.workers() if asked.queue in (None, *each.queues)]

    def labels(job_ids: list[str]) -> list[dict[str, Any]]:
        shown = []
        for each in job_ids[:_JOBS_OF_A_WORKER]:
            with suppress(NotFound):
                shown.append(_label(store.jobs.info(*store.jobs.parse_id(each))))
        return shown

    return {
        "workers": [
            asdict(each)
            | {"host": line(each.host), "busy": len(each.running)}
            | {"running": labels(list(each.running))}
            for each in found[:_MOST_WORKERS]
        ],
        "more": max(len(found) - _MOST_WORKERS, 0),
    }


def schedules(store: Store, asked: Page) -> dict[str, Any]:
    found = [each for each in list_schedules(store.jobs) if asked.queue in (None, each.queue)]
    end = asked.skip + _PAGE
    return {
        "schedules": [
            {
                "name": line(each.name),
                "task": term(each.task),
                "queue": each.queue,
                "cron": line(each.cron),
                "every": each.every,
                "tz": line(each.tz),
                "arguments": _short_arguments(each.arguments),
                "next_at": each.next_at,
                "is_stored": each.is_stored,
            }
            for each in found[asked.skip : end]
        ],
        "next": end if len(found) > end else None,
    }


def _label(info: JobInfo) -> dict[str, Any]:
    return {"id": info.id, "task": term(info.task), "name": line(info.name), "state": info.state}


def _row(info: JobInfo) -> dict[str, Any]:
    progress = info.progress
    return _label(info) | {
        "queue": info.queue,
        "tenant": term(info.tenant),
        "priority": info.priority,
        "attempts": info.attempts,
        "reason": line(info.reason),
        "progress": progress and asdict(progress) | {"note": line(progress.note)},
        "preview": _short_arguments(info.arguments),
        "enqueued_at": info.enqueued_at,
        "due_at": info.due_at,
        "started_at": info.started_at,
        "finished_at": info.finished_at,
    }


def _short_arguments(arguments: object) -> str | None:
    if arguments is None or isinstance(arguments, str):
        return line(arguments)
    return line(arguments_text(msgspec.msgpack.encode(arguments)))


def _whole_arguments(info: JobInfo) -> str | None:
    """None if only a short text of them is kept, or if they are too large for a page."""
    if info.arguments is None or isinstance(info.arguments, str):
        return None
    with suppress(TypeError, RecursionError):
        if len(msgspec.msgpack.encode(info.arguments)) <= MOST_EDITED:
            return block(json_text(tagged(info.arguments), indent=2))
    return None


def cancel_job(store: Store, asked: Cancel) -> int:
    return int(store.jobs.cancel(*store.jobs.parse_id(asked.id), running=asked.running))


def retry_job(store: Store, asked: One) -> int:
    return int(store.jobs.retry(*store.jobs.parse_id(asked.id)))


VIEWS = (jobs, find, job, graph, tasks, workers, schedules)
ACTIONS = (cancel_job, retry_job)
