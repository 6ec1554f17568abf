"""`stowq cancel`, `pause`, `resume`, `seek` and `job`."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from datetime import datetime
from typing import Any, cast

import click
import msgspec

from stowq import NotFound
from stowq._admin.browse import waiting_before
from stowq._admin.payloads import tagged
from stowq._admin.store import DEFAULT_GROUP, Group, Store, listed
from stowq._admin.text import json_text, parse_moment
from stowq._backend.queue import Place
from stowq._errors import Corrupt
from stowq.cli._parameters import (
    group_option,
    json_option,
    location_argument,
    parsed_by,
    positions_argument,
    queue_option,
    yes_option,
)
from stowq.cli._terminal import cell, confirm, counted, looking, print_json, report, safe, say
from stowq.tasks._job import find_job
from stowq.tasks._store.jobs import JobStore

_id_argument = click.argument("job_id", metavar="ID")
_BODIES = ("arguments", "result")


@click.command(
    epilog="""\b
Examples:
  stowq cancel data/jobs 17 18
  stowq cancel data/tasks --all --queue reports --yes"""
)
@location_argument
@positions_argument
@click.option("--all", "everything", is_flag=True, help="Every ready or delayed message.")
@yes_option
@json_option
@queue_option
@group_option
def cancel(
    location: str,
    positions: tuple[int, ...],
    everything: bool,
    yes: bool,
    as_json: bool,
    queue_name: str | None,
    group_name: str | None,
) -> None:
    """Settle ready or delayed messages of one group, so that it never gets them."""
    if bool(positions) == everything:
        raise click.UsageError("give either positions or --all")
    with Store(location) as store:
        if everything:
            done, missed = (
                _cancel_all(store.groups_of_one_name(queue_name, group_name), yes=yes),
                [],
            )
        else:
            group = store.one_group(queue_name, group_name)
            chosen = [_waiting(group, position) for position in sorted(set(positions))]
            amount = counted(len(chosen), "waiting message")
            confirm(f"This cancels {amount} for good.{_whose(group)}", yes=yes)
            missed = [each for each in chosen if not group.queue.cancel(each, group=group.name)]
            done = len(chosen) - len(missed)
    report(as_json, f"Cancelled {counted(done, 'message')}.", cancelled=done, missed=missed)
    if missed:
        raise click.ClickException(f"a reader took these first: {listed(missed)}")


def _cancel_all(groups: list[Group], *, yes: bool) -> int:
    def waiting(group: Group) -> int:
        stats = group.stats()
        return stats.ready + stats.delayed

    if not (total := sum(map(waiting, groups))):
        return 0
    amount = counted(total, "waiting message")
    consequence = f"This cancels {amount} for good, and any that come before you answer."
    confirm(consequence + _whose(groups[0]), yes=yes)
    done = 0
    for group in groups:
        done += waiting(group)
        # One write however many wait, where `cancel` would sync for each.
        group.queue.seek("latest", group=group.name)
    return done


def _whose(group: Group) -> str:
    """Names the group in a question, since a sole group is chosen without --group."""
    return "" if group.name == DEFAULT_GROUP else f" The group is {group.name}."


def _waiting(group: Group, position: int) -> int:
    progress = group.queue._inner.progress(position, group.name)
    if progress is None:
        raise NotFound(f"there is no message at position {position}; nothing was changed")
    if progress.state not in ("ready", "delayed"):
        raise ValueError(
            f"message {position} is {progress.state}, not waiting; nothing was changed"
        )
    return position


@click.command(
    epilog="""\b
Examples:
  stowq pause data/jobs
  stowq pause data/bus --topic orders --group billing"""
)
@location_argument
@json_option
@queue_option
@group_option
def pause(location: str, as_json: bool, queue_name: str | None, group_name: str | None) -> None:
    """Stop deliveries to every group, or to those named. Producers and work in hand go on."""
    _pause(True, location, as_json, queue_name, group_name)


@click.command(
    epilog="""\b
Examples:
  stowq resume data/jobs
  stowq resume data/streams --stream github --group relay-1"""
)
@location_argument
@json_option
@queue_option
@group_option
def resume(location: str, as_json: bool, queue_name: str | None, group_name: str | None) -> None:
    """Start deliveries again to every group, or to those named."""
    _pause(False, location, as_json, queue_name, group_name)


def _pause(
    is_paused: bool, location: str, as_json: bool, queue_name: str | None, group_name: str | None
) -> None:
    with Store(location) as store:
        if not (groups := store.groups(queue_name, group_name)):
            raise NotFound(f"no group reads {queue_name or store.shown} yet")
        for group in groups:
            (group.queue.pause if is_paused else group.queue.resume)(group.name)
    verb = "paused" if is_paused else "resumed"
    text = "\n".join(f"{verb.capitalize()} {group.label}." for group in groups)
    report(as_json, text, **{verb: [group.fields() for group in groups]})


def _place(text: str) -> Place:
    if text in ("earliest", "latest"):
        return cast("Place", text)
    if text.isdecimal():
        return int(text)
    try:
        return parse_moment(text)
    except ValueError as error:
        raise ValueError(f"{error}; a position, earliest or latest will also do") from None


@click.command(
    epilog="""\b
Examples:
  stowq seek data/jobs latest
  stowq seek data/jobs 1500
  stowq seek data/bus 2h --topic orders --group billing
  stowq seek data/bus 2030-01-31T03:00Z --topic orders --group billing"""
)
@location_argument
@click.argument("to", callback=parsed_by(_place))
@yes_option
@json_option
@queue_option
@group_option
def seek(
    location: str,
    to: Place,
    yes: bool,
    as_json: bool,
    queue_name: str | None,
    group_name: str | None,
) -> None:
    """Make one group go on from TO: a position, a time, "earliest" or "latest".

    Forward skips messages. Back delivers again those that the queue still keeps.
    """
    with Store(location) as store:
        if isinstance(to, str | datetime):
            groups = store.groups_of_one_name(queue_name, group_name)
        else:
            groups = [store.one_group(queue_name, group_name)]
            if to > (end := groups[0].queue._inner.locate("latest")):
                raise NotFound(f"position {to} is past the end, which is {end}")
        # Fixed now, so that what arrives during the question is not skipped uncounted.
        targets = {group: group.queue._inner.locate(to) for group in groups}
        if skipped := sum(waiting_before(group, target) for group, target in targets.items()):
            amount = counted(skipped, "waiting message")
            confirm(f"This skips up to {amount}.{_whose(groups[0])}", yes=yes)
        lines, moved = [], []
        for group, target in targets.items():
            group.queue.seek(target, group=group.name)
            ready = group.stats().ready
            lines.append(
                f"Moved {group.label} to position {target}: {counted(ready, 'message')} ready."
            )
            moved.append(group.fields() | {"position": target, "ready": ready})
    report(as_json, "\n".join(lines), moved=moved)


@click.group(
    epilog="""\b
Examples:
  stowq job show data/tasks default.17.0c5e83a1f2b94d7e6a30
  stowq job retry data/tasks default.17.0c5e83a1f2b94d7e6a30

For many jobs at once, see `stowq dead` and `stowq peek`."""
)
def job() -> None:
    """Show, retry or cancel a job by its id."""


@job.command("show", epilog="Example: stowq job show data/tasks ID --json")
@location_argument
@_id_argument
@json_option
@looking()
def show_job(location: str, job_id: str, as_json: bool) -> None:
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


@job.command("retry", epilog="Example: stowq job retry data/tasks ID")
@location_argument
@_id_argument
@json_option
def retry_job(location: str, job_id: str, as_json: bool) -> None:
    """Run a dead job again, with fresh attempts."""
    with JobStore(location, create=False) as jobs:
        found = find_job(jobs, job_id)
        if not found.retry():
            raise click.ClickException(
                f"only a dead job can be retried: its state is {found.state}"
            )
        report(as_json, f"Job {found.id} is queued again.", id=found.id, retried=True)


@job.command("cancel", epilog="Example: stowq job cancel data/tasks ID")
@location_argument
@_id_argument
@json_option
def cancel_job(location: str, job_id: str, as_json: bool) -> None:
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
