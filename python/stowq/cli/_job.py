"""`stowq job`: one job by its id, without importing the application."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from typing import Any

import click
import msgspec

from stowq._admin.payloads import tagged
from stowq._admin.text import json_text
from stowq._errors import Corrupt
from stowq.cli._parameters import json_option, location_argument
from stowq.cli._terminal import cell, print_json, report, safe, say
from stowq.tasks._job import find_job
from stowq.tasks._store.jobs import JobStore

_id_argument = click.argument("job_id", metavar="ID")
_BODIES = ("arguments", "result")


@click.group(
    epilog="""\b
Examples:
  stowq job show data/tasks default.17.0c5e83a1f2b94d7e6a30
  stowq job retry data/tasks default.17.0c5e83a1f2b94d7e6a30

For many jobs at once, see `stowq dead` and `stowq peek`."""
)
def job() -> None:
    """Show, retry or cancel a job by its id."""


@job.command(epilog="Example: stowq job show data/tasks ID --json")
@location_argument
@_id_argument
@json_option
def show(location: str, job_id: str, as_json: bool) -> None:
    """Print a job's state, arguments, result, and every failure with its traceback."""
    with JobStore(location, create=False) as jobs:
        found = find_job(jobs, job_id)
        status = jobs.status(*jobs.parse_id(job_id))
        info = status.info(found.id)
        facts = {"id": info.id, "queue": found.queue} | dataclasses.asdict(info)
        with suppress(Corrupt):
            if record := status.record():
                facts["arguments"] = _plain(record.raw)
        if status.outcome and info.state == "succeeded":
            facts["result"] = _plain(bytes(status.outcome.value))
    if as_json:
        print_json(facts)
        return
    for name, fact in facts.items():
        if name != "failures" and (fact is not None or name in _BODIES):
            text = json_text(fact) if name in _BODIES else cell(fact)
            say(f"{name.removesuffix('_at'):<10} {text}")
    for number, failure in enumerate(info.failures, start=1):
        say(f"\nFailure {number}, {cell(failure.time)}: {safe(failure.error)}")
        if failure.traceback:
            say(failure.traceback.rstrip())


@job.command(epilog="Example: stowq job retry data/tasks ID")
@location_argument
@_id_argument
@json_option
def retry(location: str, job_id: str, as_json: bool) -> None:
    """Run a dead job again, with fresh attempts."""
    with JobStore(location, create=False) as jobs:
        found = find_job(jobs, job_id)
        if not found.retry():
            raise click.ClickException(
                f"only a dead job can be retried: its state is {found.state}"
            )
        report(as_json, f"Job {found.id} is queued again.", id=found.id, retried=True)


@job.command(epilog="Example: stowq job cancel data/tasks ID")
@location_argument
@_id_argument
@json_option
def cancel(location: str, job_id: str, as_json: bool) -> None:
    """Cancel a job that is queued or scheduled."""
    with JobStore(location, create=False) as jobs:
        found = find_job(jobs, job_id)
        if not found.cancel():
            raise click.ClickException(
                f"only a queued or scheduled job can be cancelled: its state is {found.state}"
            )
        report(as_json, f"Job {found.id} is cancelled.", id=found.id, cancelled=True)


def _plain(body: bytes) -> Any:
    try:
        return tagged(msgspec.msgpack.decode(body))
    except (msgspec.DecodeError, RecursionError, TypeError):
        return tagged(body)
