"""`stowq cancel`, `pause`, `resume`, `seek`, `complete` and `reopen`."""

from datetime import datetime
from typing import cast

import click

from stowq import NotFound
from stowq._admin import growths, removal
from stowq._admin.browse import waiting_before
from stowq._admin.selection import check_may_complete
from stowq._admin.store import DEFAULT_GROUP, Group, Store, listed
from stowq._admin.text import counted, parse_moment
from stowq._units import Place
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import confirm, report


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
            missed = [each for each in chosen if not removal.cancel(group, each)]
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
    # Dependants hear only at the end, or the callbacks that one queue's jobs set off would be
    # cancelled with the next queue.
    with removal.Removal(removal.CANCELLED) as removing:
        for group in groups:
            done += waiting(group)
            removing.seek(group, None)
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
        for group, target in targets.items():
            growths.check_seek(group, target)
        if skipped := sum(waiting_before(group, target) for group, target in targets.items()):
            amount = counted(skipped, "waiting message")
            again = sum(_settled_from(group, target) for group, target in targets.items())
            repeats = f" It delivers again about {again:,} that are settled." if again else ""
            confirm(f"This skips up to {amount}.{repeats}{_whose(groups[0])}", yes=yes)
        lines, moved = [], []
        with removal.Removal(removal.SKIPPED) as removing:
            for group, target in targets.items():
                removing.seek(group, target)
        for group, target in targets.items():
            ready = group.stats().ready
            lines.append(
                f"Moved {group.label} to position {target}: {counted(ready, 'message')} ready."
            )
            moved.append(group.fields() | {"position": target, "ready": ready})
    report(as_json, "\n".join(lines), moved=moved)


def _settled_from(group: Group, target: int) -> int:
    """About how many stored messages from `target` on were settled ahead of older ones."""
    stats = group.stats()
    unsettled = stats.ready + stats.delayed + stats.in_flight - waiting_before(group, target)
    return max(group.queue._inner.count(target, stats.tip) - unsettled, 0)


@params.dir_command(
    "stowq complete data/jobs", "stowq complete data/jobs && stowq get data/jobs -f"
)
@params.json_option
def complete(location: str, as_json: bool) -> None:
    """End a queue's stream for every process. Writes fail, and readers end once all is settled."""
    with Store(location) as store:
        check_may_complete(store)
        store.queue("").complete()
    report(as_json, "The queue is complete: `stowq reopen` undoes that.", completed=True)


@params.dir_command("stowq reopen data/jobs")
@params.json_option
def reopen(location: str, as_json: bool) -> None:
    """Undo `complete`, so that writes and receives go on."""
    with Store(location) as store:
        for name in store.names():
            with store.if_available(name):
                store.queue(name).reopen()
    report(as_json, "The queue is open.", completed=False)
