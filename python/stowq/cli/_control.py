"""`stowq cancel`, `pause`, `resume`, `seek` and `job`."""

import dataclasses
from contextlib import suppress
from datetime import datetime
from typing import Any, cast

import click
import msgspec

from stowq import NotFound
from stowq._admin.browse import waiting_before
from stowq._admin.payloads import tagged
from stowq._admin.store import DEFAULT_GROUP, Group, listed
from stowq._admin.text import cell, counted, json_text, parse_moment, visible
from stowq._errors import Corrupt
from stowq._units import Place
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import confirm, looking, print_json, report, say
from stowq.tasks._job import find_job
from stowq.tasks._store.jobs import JobStore

_id_argument = click.argument("job_id", metavar="ID")
_BODIES = ("arguments", "result")


@params.dir_command(
    "stowq cancel data/jobs 17 18", "stowq cancel data/tasks --all --queue reports --yes"
)
@params.positions_argument
@click.option("--all", "everything", is_flag=True, help="Every ready or delayed message.")
@params.yes_option
@params.json_option
@params.scope_options
def cancel(
    scope: Scope, positions: tuple[int, ...], everything: bool, yes: bool, as_json: bool
) -> None:
    """Settle ready or delayed messages of one group, so that it never gets them."""
    if bool(positions) == everything:
        raise click.UsageError("give either positions or --all")
    with scope:
        if everything:
            done, missed = _cancel_all(scope.groups_of_one_name(), yes=yes), []
        else:
            group, chosen = scope.one_group(), sorted(set(positions))
            for position in chosen:
                _check_waiting(group, position)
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


def _check_waiting(group: Group, position: int) -> None:
    progress = group.queue._inner.progress(position, group.name)
    if progress is None:
        raise NotFound(f"there is no message at position {position}; nothing was changed")
    if progress.state not in ("ready", "delayed"):
        raise ValueError(
            f"message {position} is {progress.state}, not waiting; nothing was changed"
        )


@params.dir_command("stowq pause data/jobs", "stowq pause data/bus --topic orders --group billing")
@params.json_option
@params.scope_options
def pause(scope: Scope, as_json: bool) -> None:
    """Stop deliveries to every group, or to those named. Producers and work in hand go on."""
    _pause(scope, as_json, is_paused=True)


@params.dir_command(
    "stowq resume data/jobs", "stowq resume data/streams --stream github --group relay-1"
)
@params.json_option
@params.scope_options
def resume(scope: Scope, as_json: bool) -> None:
    """Start deliveries again to every group, or to those named."""
    _pause(scope, as_json, is_paused=False)


def _pause(scope: Scope, as_json: bool, *, is_paused: bool) -> None:
    with scope as store:
        if not (groups := scope.groups()):
            raise NotFound(f"no group reads {scope.queue_name or store.shown} yet")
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


@params.dir_command(
    "stowq seek data/jobs latest",
    "stowq seek data/jobs 1500",
    "stowq seek data/bus 2h --topic orders --group billing",
    "stowq seek data/bus 2030-01-31T03:00Z --topic orders --group billing",
)
@click.argument("to", callback=params.parsed_by(_place))
@params.yes_option
@params.json_option
@params.scope_options
def seek(scope: Scope, to: Place, yes: bool, as_json: bool) -> None:
    """Make one group go on from TO: a position, a time, "earliest" or "latest".

    Forward skips messages. Back delivers again those that the queue still keeps.
    """
    with scope:
        if isinstance(to, str | datetime):
            groups = scope.groups_of_one_name()
        else:
            groups = [scope.one_group()]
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
@params.location_argument
@_id_argument
@params.json_option
@looking()
def show_job(location: str, job_id: str, as_json: bool) -> None:
    """Print a job's state, arguments, result, and every failure with its traceback."""
    with JobStore(location, create=False) as jobs:
        found = find_job(jobs, job_id)
        status = jobs.status(*jobs.parse_id(job_id))
        info = found.info()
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
        say(f"\nFailure {number}, {cell(failure.time)}: {visible(failure.error)}")
        if failure.traceback:
            say(failure.traceback.rstrip())


@job.command("retry", epilog="Example: stowq job retry data/tasks ID")
@params.location_argument
@_id_argument
@params.json_option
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
@params.location_argument
@_id_argument
@params.json_option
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
