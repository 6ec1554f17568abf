"""`stowq configure`."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import click

import stowq
from stowq import NotFound, Unsupported
from stowq._admin import removal
from stowq._admin.browse import waiting_before
from stowq._admin.store import DEFAULT_GROUP, Group, Store
from stowq._admin.text import counted, duration_text, parse_duration, size_text
from stowq._backend.queue import Record
from stowq._queue.options import Overflow
from stowq._units import size_in_bytes
from stowq.bus._options import Limits, TopicOptions
from stowq.cli import _parameters as params
from stowq.cli._parameters import Handler
from stowq.cli._terminal import confirm, looking, print_json, table
from stowq.streams import _changes
from stowq.streams._catalog import Catalog
from stowq.streams._settings import MAX_DEDUP_WINDOW_SECONDS, MAX_RETENTION_HOURS, relay_number

if TYPE_CHECKING:
    from stowq.bus import Topic


class Unit(NamedTuple):
    metavar: str
    parse: Callable[[str], object]
    show: Callable[[Any], str]


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _overflow(text: str) -> str:
    if (name := text.replace("-", "_")) not in get_args(Overflow):
        raise ValueError(f"{text!r} is not block, reject or drop_oldest")
    return name


def _time_text(seconds: float) -> str:
    if seconds >= _FOR_EVER:
        return "for ever"
    return duration_text(seconds) if seconds >= 60 else f"{seconds:g}s"


_FOR_EVER = 100 * 365 * 24 * 3600
COUNT = Unit("N", _whole_number, str)
SIZE = Unit("SIZE", partial(size_in_bytes, "it"), size_text)
TIME = Unit("DURATION", parse_duration, _time_text)
OVERFLOW = Unit("POLICY", _overflow, str)
_OPTIONS = {
    "max_items": (COUNT, "Most messages that the slowest group may have unsettled."),
    "max_bytes": (SIZE, "Most disk space, dead letters included."),
    "max_age": (TIME, "Drop what has waited this long."),
    "overflow": (OVERFLOW, "At a limit: block, reject or drop_oldest."),
    "max_item_bytes": (SIZE, "The largest message."),
    "max_dead": (COUNT, "Most dead letters; past it the oldest goes."),
    "keep": (TIME, "How long settled messages stay, for replay and seek."),
    "dedup_window": (TIME, "How long a dedup id is remembered."),
    "compression": (COUNT, "The zstd level for new messages."),
    "section_bytes": (SIZE, "The size of a section file."),
    "items_per_section": (COUNT, "Most messages in a section file."),
}
# A bus writes its topics' settings over their partitions' options, so the change is made there.
_OF_A_TOPIC = {
    "max_items": "capacity",
    "max_age": "retention",
    "max_dead": "max_dead",
    "overflow": "overflow",
    "max_bytes": "max_bytes",
    "keep": "keep",
    "compression": "compression",
}


def stored_options(options: dict[str, tuple[Unit, str]]) -> Callable[[Handler], Handler]:
    """Add a flag for each of `options`. The command gets None, or the value in a list."""
    return partial(_add_options, options)


def _add_options(options: dict[str, tuple[Unit, str]], command: Handler) -> Handler:
    def or_none(unit: Unit, text: str) -> list[object]:
        # In a list, to tell "none" from an option that was left out.
        return [None if text.lower() == "none" else unit.parse(text)]

    for name, (unit, summary) in reversed(options.items()):
        flag, callback = "--" + name.replace("_", "-"), params.parsed_by(partial(or_none, unit))
        command = click.option(flag, metavar=unit.metavar, callback=callback, help=summary)(command)
    return command


@params.dir_command(
    "stowq configure data/jobs",
    "stowq configure data/jobs --max-bytes 2GB --keep 7d",
    "stowq configure data/jobs --max-items none",
    "stowq configure data/jobs --remove-group old-reports",
)
@stored_options(_OPTIONS)
@click.option("--add-group", metavar="NAME", help="Make a group that gets all that is stored.")
@click.option("--remove-group", metavar="NAME", help="Delete a group, with its dead letters.")
@params.yes_option
@params.json_option
@params.queue_option
def configure(
    location: str,
    add_group: str | None,
    remove_group: str | None,
    yes: bool,
    as_json: bool,
    queue_name: str | None,
    **options: list[object] | None,
) -> None:
    """Show the stored options, after changing any that are given. "none" lifts a limit."""
    changes = {name: given[0] for name, given in options.items() if given}
    only_looks = not changes and add_group is None and remove_group is None
    with looking() if only_looks else nullcontext(), Store(location) as store:
        _check_request(store, queue_name, changes, add_group, remove_group)
        names = store.names(queue_name)
        leaving = store.groups(queue_name, remove_group) if remove_group is not None else []
        losses = [_loss_of_group(group) for group in leaving]
        for name in names:
            with store.if_available(name):
                losses += losses_of(store, name, changes)
        if losses:
            confirm("\n".join(losses), yes=yes)
        # Groups are removed last: a change may be refused, or may keep what only they kept.
        if store.kind == "bus":
            _change_topics(store, names, changes, add_group, leaving)
        else:
            with removal.Removal(removal.OVER_A_LIMIT) as removing:
                for name in names:
                    workers = Group(name, DEFAULT_GROUP, store)
                    removing.mark(workers, _over_the_limits(workers, changes) if losses else ())
                    _change_queue(store, name, changes, add_group)
                    if losses and store.has_jobs:
                        store.queue(name).sync()  # The drops come before dependants are told.
            for group in leaving:
                _remove_group(group)
        for name in names:
            with store.if_available(name):
                if changes:
                    # There may be no worker to delete what the new limits give up.
                    store.queue(name).sync()
                _show(store, name, as_json)


def _check_request(
    store: Store,
    queue_name: str | None,
    changes: dict[str, Any],
    added: str | None,
    removed: str | None,
) -> None:
    if changes and store.kind == "streams" and not queue_name:
        raise ValueError("name one stream with --stream")
    if changes and store.kind == "bus":
        if not queue_name or "/" in queue_name:
            raise ValueError("name one whole topic with --topic")
        if changes.keys() - _OF_A_TOPIC.keys():
            raise Unsupported(
                "a topic takes only --max-items, --max-bytes, --max-age, --max-dead, --overflow, "
                "--keep and --compression here; `stowq topic configure` has all of its options"
            )
    if store.kind == "bus" and "/" in (queue_name or "") and (added, removed) != (None, None):
        raise ValueError("a group reads all partitions: name the whole topic with --topic")
    if store.kind in ("tasks", "broker") and removed == DEFAULT_GROUP:
        raise ValueError(
            "workers would make the default group again, and run finished jobs a second time: "
            "`stowq cancel --all` gives up its backlog"
        )
    if store.kind == "streams" and added is not None and relay_number(added) is not None:
        raise ValueError(f"{added} is a relay's name: add a relay through the server")


def _change_queue(store: Store, name: str, changes: dict[str, Any], added: str | None) -> None:
    if changes_retention := store.kind == "streams" and "keep" in changes:
        # A server writes the stream's retention over the queue's `keep`.
        if (hours := (changes["keep"] or 0) / 3600) > MAX_RETENTION_HOURS:
            raise ValueError(f"a stream keeps messages for at most {MAX_RETENTION_HOURS:,} hours")
        _changes.change_stream(Catalog(store.location), name, {"retentionHours": hours})
    if store.kind == "streams" and "dedup_window" in changes:
        # And its `dedupWindowSeconds` over the queue's window.
        if (window := changes["dedup_window"] or 0) > MAX_DEDUP_WINDOW_SECONDS or window % 1:
            raise ValueError("a stream's dedup window is whole seconds, up to a year")
        _changes.change_stream(Catalog(store.location), name, {"dedupWindowSeconds": int(window)})
    if changes:
        store.queue(name).configure(**changes)
    if changes_retention:
        with stowq.Queue(store.queue(name).path, create=False) as queue:
            _changes.apply_retention(queue)
    if added is not None:
        store.queue(name).add_group(added)


def _remove_group(group: Group) -> None:
    if group.store.kind == "streams" and (number := relay_number(group.name)) is not None:
        # A server would make the group of a relay again, and send it all that is kept.
        with suppress(NotFound):
            return _changes.delete_relay(Catalog(group.store.location), group.queue_name, number)
    elif group.store.kind == "streams":
        with suppress(NotFound):  # It is a program's group, and no pull group.
            catalog = Catalog(group.store.location)
            return _changes.delete_group(catalog, group.queue_name, group.name)
    with group.if_available():
        group.queue.remove_group(group.name)


def _change_topics(
    store: Store, names: list[str], changes: dict[str, Any], added: str | None, leaving: list[Group]
) -> None:
    """Through the bus, which knows a group's live members and what retention has dropped."""
    for topic in _topics(store, names if changes or added is not None else []):
        settings = {_OF_A_TOPIC[option]: value for option, value in changes.items()}
        if "max_age" in changes:
            count = topic.options.retention.count if topic.options.retention else None
            bounds = {"count": count, "age": changes["max_age"]}
            limited = any(bound is not None for bound in bounds.values())
            settings["retention"] = stowq.Retention(**bounds) if limited else None
        if settings:
            topic.configure(**settings)
        if added is not None:
            topic.add_group(added)
    for topic in _topics(store, [group.queue_name for group in leaving]):
        topic.remove_group(leaving[0].name)


def _topics(store: Store, names: list[str]) -> Iterator["Topic[Any]"]:
    for name in dict.fromkeys(each.partition("/")[0] for each in names):
        # One for each topic, since a bus keeps all of its topics open.
        with stowq.Bus(store.location, create=False) as bus:
            yield bus.topic(name, create=False)


def _show(store: Store, name: str, as_json: bool) -> None:
    queue = store.queue(name)
    options = queue.options
    if as_json:
        print_json({"queue": name, **options, "groups": queue.groups})
        return
    rows = [
        (option, "none" if options.get(option) is None else str(unit.show(options[option])))
        for option, (unit, _) in _OPTIONS.items()
    ]
    rows.append(("groups", ", ".join(queue.groups) or "none"))
    click.echo(table(["option", name or "value"], rows))


def _loss_of_group(group: Group) -> str:
    stats = group.stats()
    unsettled = counted(stats.ready + stats.delayed + stats.in_flight, "unsettled message")
    is_relay = group.store.kind == "streams" and relay_number(group.name) is not None
    what = f"{group.label} and its relay" if is_relay else group.label
    return f"This deletes {what}, with {unsettled} and {counted(stats.dead, 'dead letter')}."


def losses_of(store: Store, name: str, changes: dict[str, Any]) -> Iterator[str]:
    """A sentence for each thing that `changes` would drop from the queue as it is now."""
    queue = store.queue(name)
    new = queue.options | changes
    changes_limit = changes.keys() & {"overflow", "max_items", "max_bytes"}
    drops = changes_limit and new["overflow"] == "drop_oldest"
    groups = store.groups(name)
    for group in groups or [Group(name, DEFAULT_GROUP, store)]:
        stats = queue.stats(group.name)
        lost = {"dead letter": 0, "waiting message": 0}
        if changes.get("max_dead") is not None:
            lost["dead letter"] = stats.dead - new["max_dead"]
        if changes.get("max_age") is not None:
            end = queue._inner.locate(_ago(new["max_age"]))
            lost["waiting message"] = waiting_before(group, end)
        if drops and new["max_items"] is not None:
            over = stats.ready + stats.delayed + stats.in_flight - new["max_items"]
            lost["waiting message"] = max(lost["waiting message"], over)
        for noun, count in lost.items():
            if count > 0:
                yield f"This drops up to {counted(count, noun)} of {group.label}."
    if drops and new["max_bytes"] is not None and stats.disk_bytes > new["max_bytes"]:
        excess = size_text(stats.disk_bytes - new["max_bytes"])
        yield f"This drops the oldest messages, up to {excess} of them."
    elif changes.get("max_bytes") and store.kind == "bus" and stats.disk_bytes > new["max_bytes"]:
        excess = size_text(stats.disk_bytes - new["max_bytes"])
        yield f"This deletes up to {excess} of {name} that is kept for replay."
    if store.kind == "bus" and changes.get("keep", 0) is None:
        changes = changes | {"keep": Limits.of(TopicOptions()).kept_for}
    ends = []
    if "keep" in changes and (keep := changes["keep"] or 0) < queue.options["keep"]:
        ends.append(queue._inner.locate(_ago(keep)))
    if changes.get("_keep_items"):
        ends.append(queue._inner.locate_last(changes["_keep_items"]))
    if ends:
        unsettled = [queue._inner.backlog(group.name)[0] for group in groups]
        if kept := queue._inner.count(0, min([max(ends), *unsettled])):
            yield f"This deletes up to {counted(kept, 'settled message')} kept for replay."


def _over_the_limits(group: Group, changes: dict[str, Any]) -> Iterator[Record[Any]]:
    """The messages that `changes` would drop, but for `max_bytes`, which drops whole files."""
    queue, stats = group.queue, group.stats()
    new = queue.options | changes
    if changes.get("max_dead") is not None and stats.dead > new["max_dead"]:
        letters = queue.dead_letters(group.name)
        deaths = sorted(
            (each.failures[-1].time, each.position) for each in letters if each.failures
        )
        dropped = {position for _, position in deaths[: stats.dead - new["max_dead"]]}
        yield from (each for each in queue.dead_letters(group.name) if each.position in dropped)
    if changes.get("max_age") is not None:
        yield from removal.waiting(group, queue._inner.locate(_ago(new["max_age"])))
    if new["overflow"] == "drop_oldest" and new["max_items"] is not None:
        over = stats.ready + stats.delayed + stats.in_flight - new["max_items"]
        yield from islice(removal.waiting(group, stats.tip), max(over, 0))


def _ago(seconds: float) -> datetime:
    now = datetime.now(UTC)
    return now - timedelta(seconds=min(seconds, now.timestamp()))
