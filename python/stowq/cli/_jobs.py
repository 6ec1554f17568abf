"""`stowq job`, `workers` and `schedules`."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

import click
import msgspec

from stowq._admin.payloads import tagged
from stowq._admin.store import Store, listed
from stowq._admin.text import cell, counted, duration_text, json_text, shortened, visible
from stowq._errors import Corrupt, NotFound
from stowq._os.descriptors import raise_limit
from stowq.cli import _parameters as params
from stowq.cli._terminal import (
    TENANT_WIDTH,
    confirm,
    looking,
    note,
    print_json,
    print_rows,
    report,
    say,
)
from stowq.tasks._schedules import list_schedules
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.reports import STATES, JobInfo, JobProgress
from stowq.tasks._store.status import WAITING

_LISTED = 100
_PAGE = 1000
_NEIGHBOURS = 100
_PREVIEW = 120
_NOTE_WIDTH = 40
_BODIES = ("arguments", "result", "headers")

_id_argument = partial(click.argument, "job_id")
_text_option = partial(click.option, metavar="NAME", callback=params.parsed_by(params.not_blank))


@contextmanager
def _opened(location: str) -> Iterator[Store]:
    raise_limit()
    with Store(location) as store:
        if store.kind != "tasks":
            raise NotFound(f"{store.shown} is not a tasks directory")
        yield store


@click.group(
    epilog="""\b
Examples:
  stowq job list data/tasks --state running
  stowq job show data/tasks default.17.0c5e83a1f2b94d7e6a30
  stowq job cancel data/tasks --task send_welcome

To retry many jobs at once, see `stowq dead`."""
)
def job() -> None:
    """List, show, retry and cancel jobs."""


@job.command(
    "list",
    epilog=params.examples(
        "stowq job list data/tasks --state blocked",
        "stowq job list data/tasks --task send_welcome --tenant acme --json | jq -r .id",
    ),
)
@params.location_argument
@click.option("--state", type=click.Choice(STATES), help="Only jobs in this state.")
@_text_option("--task", help="Only this task's jobs.")
@click.option("--tenant", metavar="NAME", help="Only this tenant's jobs.")
@click.option("--queue", "-q", metavar="NAME", help="Only this queue's jobs.")
@params.count_option(help=f"How many. [default: {_LISTED}, or all with --json]")
@params.json_option
@looking()
def list_jobs(location: str, count: int | None, as_json: bool, **wanted: Any) -> None:
    """List jobs, newest first. Those that have ended are listed while their result is kept."""
    with _opened(location) as store:
        store.names(wanted["queue"])  # A mistyped name is an error.
        if wanted["task"]:
            wanted["task"] = _full_name(store.jobs, wanted["task"])
        if as_json:
            for info in islice(_newest(store.jobs, wanted, count), count):
                print_json(_fields(info))
            return
        most = _LISTED if count is None else count
        found = list(islice(_newest(store.jobs, wanted, most + 1), most + 1))
    if found[:most]:
        print_rows([_row(info) for info in found[:most]])
    if len(found) > most:
        note("There are more: --count lists them.")
    elif not found:
        is_narrowed = any(each is not None for each in wanted.values())
        note("No job matches." if is_narrowed else "There are no jobs.")


def _newest(jobs: JobStore, wanted: dict[str, Any], count: int | None) -> Iterator[JobInfo]:
    before, size = None, min(count or _PAGE, _PAGE)
    while page := jobs.jobs(**wanted, limit=size, before=before):
        yield from page
        if len(page) < size:
            return
        before = page[-1]


def _full_name(jobs: JobStore, name: str) -> str:
    """The task that `name` or its last parts mean. An unknown one is named, and matches nothing."""
    known = jobs.stats().tasks
    matches = [name] if name in known else [each for each in known if each.endswith(f".{name}")]
    if len(matches) > 1:
        raise ValueError(f"{name!r} may be any of {listed(matches)}: give the full name")
    if not matches:
        note(visible(f"No job has been of the task {name!r}; there are {listed(known)}."))
    return matches[0] if matches else name


def _fields(report: Any) -> dict[str, Any]:
    """A job or a schedule as plain JSON data."""
    fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    try:
        return fields | {"arguments": tagged(report.arguments)}
    except (RecursionError, TypeError):
        return fields | {"arguments": "(they have no form in JSON)"}


def _arguments_text(report: Any) -> str | None:
    arguments = _fields(report)["arguments"]
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={json_text(value)}" for name, value in arguments.items())
    return arguments and shortened(arguments, _PREVIEW)


def _row(info: JobInfo) -> dict[str, object]:
    return {
        "id": info.id,
        "task": info.task,
        "state": info.state,
        "attempts": info.attempts,
        "enqueued": info.enqueued_at,
        "priority": info.priority or None,
        "tenant": info.tenant and shortened(info.tenant, TENANT_WIDTH),
        "name": info.name and shortened(info.name, _NOTE_WIDTH),
        "progress": info.progress and shortened(_progress_text(info.progress), _NOTE_WIDTH),
        "arguments": _arguments_text(info),
    }


def _progress_text(progress: JobProgress) -> str:
    amount = f"{progress.done}" + ("" if progress.total is None else f" of {progress.total}")
    return f"{amount}: {progress.note}" if progress.note else amount


@job.command("show", epilog="Example: stowq job show data/tasks ID --json")
@params.location_argument
@_id_argument(metavar="ID")
@params.json_option
@looking()
def show_job(location: str, job_id: str, as_json: bool) -> None:
    """Print a job's state, arguments, progress, result, steps, neighbours and failures."""
    with _opened(location) as store:
        jobs = store.jobs
        place = jobs.parse_id(job_id)
        status, info, steps = jobs.status(*place), jobs.info(*place), jobs.steps(*place)
        graph, facts = jobs.graph(*place, _NEIGHBOURS), _fields(info)
        with suppress(Corrupt):
            if record := status.record():
                facts["arguments"] = _plain(record.raw)
        if status.outcome and info.state == "succeeded":
            facts["result"] = _plain(bytes(status.outcome.value))
    if as_json:
        brief: dict[str, object] = {"when": graph.when, "after": _briefly(graph.after)}
        brief |= {"after_count": graph.after_count, "dependants": _briefly(graph.dependants)}
        print_json(facts | {"steps": steps} | brief | {"dependant_count": graph.dependant_count})
        return
    facts["progress"] = info.progress and _progress_text(info.progress)
    facts |= {"headers": info.headers or None, "priority": info.priority or None, "failures": None}
    for name, fact in facts.items():
        if fact is not None or name == "result":
            text = json_text(fact) if name in _BODIES else cell(fact)
            say(f"{name.removesuffix('_at'):<10} {text}")
    if steps:
        say("\nSteps")
        print_rows([{"step": s.name, "finished": s.finished_at, "value": s.result} for s in steps])
    condition = "any has failed" if graph.when == "failed" else f"all have {graph.when}"
    _show_neighbours(f"Waits for {{}}, until {condition}", graph.after, graph.after_count)
    _show_neighbours("Awaited by {}", graph.dependants, graph.dependant_count)
    for number, failure in enumerate(info.failures, start=1):
        say(f"\nFailure {number}, {cell(failure.time)}: {visible(failure.error)}")
        if failure.traceback:
            say(failure.traceback.rstrip())


def _briefly(jobs: Sequence[JobInfo]) -> list[dict[str, object]]:
    return [{"id": each.id, "task": each.task, "state": each.state} for each in jobs]


def _show_neighbours(title: str, jobs: Sequence[JobInfo], count: int) -> None:
    if count:
        say("\n" + title.format(counted(count, "job")))
        if jobs:
            print_rows(_briefly(jobs))
        if count > len(jobs):
            say(f"and {count - len(jobs):,} not shown")


def _plain(body: bytes) -> Any:
    try:
        return tagged(msgspec.msgpack.decode(body))
    except (msgspec.DecodeError, RecursionError, TypeError):
        return tagged(body)


@job.command("retry", epilog="Example: stowq job retry data/tasks ID")
@params.location_argument
@_id_argument(metavar="ID")
@params.json_option
def retry_job(location: str, job_id: str, as_json: bool) -> None:
    """Run a dead job again, with fresh attempts."""
    with _opened(location) as store:
        place = store.jobs.parse_id(job_id)
        if not store.jobs.retry(*place):
            state = store.jobs.status(*place).state
            raise click.ClickException(f"only a dead job can be retried: its state is {state}")
        job_id = store.jobs.job_id(*place)
    report(as_json, f"Job {job_id} is queued again.", id=job_id, retried=True)


@job.command(
    "cancel",
    epilog=params.examples(
        "stowq job cancel data/tasks ID", "stowq job cancel data/tasks --task reindex --running"
    ),
)
@params.location_argument
@_id_argument(metavar="[ID]", required=False)
@_text_option("--task", help="Every waiting job of this task.")
@click.option("--running", is_flag=True, help="Also stop what is running, as a timeout does.")
@params.yes_option
@params.json_option
def cancel_job(
    location: str, job_id: str | None, task: str | None, running: bool, yes: bool, as_json: bool
) -> None:
    """Cancel a job that is blocked, queued or scheduled, or all such jobs of a task.

    With --task it asks first, if its input is a terminal.
    """
    if (job_id is None) == (task is None):
        raise click.UsageError("give either an ID or --task")
    with _opened(location) as store:
        if task is None:
            _cancel_one(store.jobs, str(job_id), running, as_json)
        else:
            _cancel_task(store.jobs, _full_name(store.jobs, task), running, yes, as_json)


def _cancel_one(jobs: JobStore, job_id: str, running: bool, as_json: bool) -> None:
    place = jobs.parse_id(job_id)
    is_cancelled = jobs.cancel(*place, running=running)
    state = status.state if (status := jobs.find(*place)) else "cancelled"
    if not is_cancelled:
        advice = ", and --running stops it" if state == "running" else ""
        raise click.ClickException(
            "only a blocked, queued or scheduled job can be cancelled: "
            f"its state is {state}{advice}"
        )
    job_id, done = jobs.job_id(*place), "asked to stop" if state == "running" else "cancelled"
    report(as_json, f"Job {job_id} is {done}.", id=job_id, cancelled=True)


def _cancel_task(jobs: JobStore, task: str, running: bool, yes: bool, as_json: bool) -> None:
    counts = jobs.stats().tasks.get(task)
    states = [*WAITING, "running"] if running else WAITING
    if total := sum(getattr(counts, state, 0) for state in states):
        consequence = f"This cancels {counted(total, 'job')} of {visible(task)} for good."
        confirm(consequence, yes=yes or not sys.stdin.isatty())
    count = jobs.cancel_task(task, running=running)
    report(as_json, f"Cancelled {counted(count, 'job')}.", task=task, cancelled=count)


@params.dir_command("stowq workers data/tasks", "stowq workers data/tasks --json | jq .running")
@params.json_option
@looking()
def workers(location: str, as_json: bool) -> None:
    """Show each live worker process, with its queues and the jobs that it is running."""
    with _opened(location) as store:
        found, now = store.jobs.workers(), datetime.now(UTC)
    if as_json:
        for each in found:
            print_json(each)
    elif found:
        print_rows(
            [
                {
                    "pid": each.pid,
                    "host": each.host,
                    "queues": ",".join(each.queues),
                    "up": duration_text(max((now - each.started_at).total_seconds(), 0)),
                    "concurrency": each.concurrency,
                    "running": listed(each.running) if each.running else "-",
                }
                for each in found
            ]
        )
    else:
        note("No worker is running.")


@params.dir_command("stowq schedules data/tasks", "stowq schedules data/tasks --json")
@params.json_option
@looking()
def schedules(location: str, as_json: bool) -> None:
    """Show the stored schedules, and those that live workers have from `@app.cron`."""
    with _opened(location) as store:
        found = list_schedules(store.jobs)
    if as_json:
        for each in found:
            print_json(_fields(each))
    elif found:
        print_rows(
            [
                {
                    "name": each.name,
                    "task": each.task,
                    "queue": each.queue,
                    "when": f"{each.cron} ({each.tz})" if each.cron else f"every {each.every:g}s",
                    "next": each.next_at,
                    "from": "schedule()" if each.is_stored else "@cron",
                    "arguments": _arguments_text(each),
                }
                for each in found
            ]
        )
    else:
        note("There are no schedules. Those of `@app.cron` show only while a worker runs.")
