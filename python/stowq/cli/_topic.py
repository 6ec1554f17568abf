"""`stowq topic`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast, get_args

import click

from stowq import Bus, NotFound, Retention
from stowq._admin.browse import record_fields
from stowq._admin.stats import read_stats
from stowq._admin.store import Store
from stowq._admin.text import counted, size_text
from stowq._os.descriptors import raise_limit
from stowq._queue.options import given
from stowq.bus import Topic, TopicOptions
from stowq.bus._arguments import checked_name, one_of
from stowq.bus._event import EventOf
from stowq.bus._latest import newest_by_key
from stowq.bus._options import Limits, Ordering, from_stored, to_stored
from stowq.bus._routing import BUILT_IN
from stowq.cli import _parameters as params
from stowq.cli._configure import COUNT, OVERFLOW, SIZE, TIME, Unit, losses_of, stored_options
from stowq.cli._terminal import confirm, note, print_json, print_rows, report, table

_ORDERING = Unit("WHAT", partial(one_of, "it", choices=get_args(Ordering)), str)
_SWITCH = Unit(
    "yes|no",
    lambda text: one_of("it", text, ("yes", "no")) == "yes",
    lambda is_on: "yes" if is_on else "no",
)
_OPTIONS = {
    "partitions": (COUNT, "How many partitions. More can be added later, never fewer."),
    "capacity": (COUNT, "Most uncommitted events in a partition."),
    "max_bytes": (SIZE, "Most disk space of a partition."),
    "overflow": (OVERFLOW, "At a limit: block, reject or drop_oldest."),
    "retention_count": (COUNT, "Keep at most this many in a partition, read or not."),
    "retention_age": (TIME, "Keep none older than this, read or not."),
    "keep": (TIME, "How long committed events stay, for replay."),
    "ordering": (_ORDERING, "One at a time for each: key, partition or none."),
    "max_dead": (COUNT, "Most dead letters of a group; past it the oldest goes."),
    "compression": (COUNT, "The zstd level for new events."),
    "compact": (_SWITCH, "Keep each key's newest event for ever, and no older one."),
    "dedup_window": (TIME, "How long a dedup id is remembered."),
}
_name_argument = click.argument(
    "name", metavar="TOPIC", callback=params.parsed_by(partial(checked_name, "topic"))
)


@click.group()
def topic() -> None:
    """List, make, configure and delete the topics of a bus, beside its live members."""


def _command(*examples: str) -> Callable[[params.Handler], click.Command]:
    def decorate(handler: params.Handler) -> click.Command:
        topic.add_command(command := params.dir_command(*examples)(handler))
        return command

    return decorate


@contextmanager
def _existing_bus(location: str) -> Iterator[Bus]:
    raise_limit()
    with Bus(location, create=False) as bus:
        yield bus


@_command("stowq topic list data/bus")
@params.json_option
def list_(location: str, as_json: bool) -> None:
    """Show each topic with its partitions."""
    with _existing_bus(location) as bus:
        stored = sorted(bus._catalog.topics().items())
    if as_json:
        for name, settings in stored:
            print_json({"topic": name, **asdict(from_stored(settings))})
    elif stored:
        print_rows([{"topic": name, "partitions": each["partitions"]} for name, each in stored])
    else:
        note("There is no topic yet.")


@_command("stowq topic create data/bus orders --partitions 8 --keep 30d")
@_name_argument
@stored_options(_OPTIONS)
@click.option("--partitioner", type=click.Choice(list(BUILT_IN)), help="The hash that places keys.")
@params.json_option
def create(
    location: str, name: str, partitioner: str | None, as_json: bool, **flags: list[Any] | None
) -> None:
    """Make a topic, and the bus if there is none. It may be repeated with the same options."""
    options = given(_changes(TopicOptions(), flags) | {"partitioner": partitioner})
    to_stored(options)  # A bad value must leave no bus behind.
    raise_limit()
    with Bus(location) as bus:
        opener: Callable[..., Topic[Any]] = bus.topic
        _show(opener(name, **options), as_json)


@_command(
    "stowq topic configure data/bus orders",
    "stowq topic configure data/bus orders --partitions 12",
    "stowq topic configure data/bus orders --max-bytes 2GB --retention-age none",
)
@_name_argument
@stored_options(_OPTIONS)
@params.yes_option
@params.json_option
def configure(
    location: str, name: str, yes: bool, as_json: bool, **flags: list[Any] | None
) -> None:
    """Show a topic's options, after changing any that are given. "none" restores the default."""
    with _existing_bus(location) as bus:
        found = bus.topic(name, create=False)
        if changes := _changes(before := found.options, flags):
            to_stored(changes)
            with Store(location) as store:
                if losses := _losses(store, name, before, changes):
                    confirm("\n".join(losses), yes=yes)
                found.configure(**changes)
                for partition in store.names(name):
                    with store.if_available(partition):
                        store.queue(partition).sync()  # It deletes what the new limits give up.
        _show(found, as_json)


@_command("stowq topic latest data/bus prices")
@_name_argument
@click.option("--json", is_flag=True, expose_value=False, help="The output is always JSON Lines.")
def latest(location: str, name: str) -> None:
    """Write each key's newest event as `export` does, but for deleted keys. It takes nothing."""
    with _existing_bus(location) as bus:
        found = bus.topic(name, create=False)
        for _, event in sorted(newest_by_key(found._partitions, found._current_layout).items()):
            record: Any = cast("EventOf[Any]", event)._contents
            print_json(record_fields(f"{name}/{event.partition}", record))


@_command("stowq topic delete-key data/bus prices sku-17")
@_name_argument
@click.argument("keys", nargs=-1, required=True, metavar="KEY...")
@params.timeout_option
@params.json_option
def delete_key(
    location: str, name: str, keys: tuple[str, ...], timeout: float | None, as_json: bool
) -> None:
    """Remove keys from a compacted topic, by publishing a tombstone for each."""
    with _existing_bus(location) as bus:
        found = bus.topic(name, create=False)
        if not found.options.compact:
            raise ValueError(f"the topic {name!r} is not compacted, so it has no keys to delete")
        for key in keys:
            found.delete(key, timeout=timeout)
    report(as_json, f"Deleted {counted(len(keys), 'key')}.", deleted=list(keys))


@_command("stowq topic delete data/bus orders --yes")
@_name_argument
@params.yes_option
@params.json_option
def delete(location: str, name: str, yes: bool, as_json: bool) -> None:
    """Delete a topic with its events, groups and dead letters. Its live members stop."""
    with _existing_bus(location) as bus:
        if not yes:
            confirm(_loss_of_topic(location, name), yes=False)
        bus.delete_topic(name)
    report(as_json, f"Deleted the topic {name}.", deleted=name)


def _loss_of_topic(location: str, name: str) -> str:
    with Store(location) as store:
        try:
            counts, errors = read_stats(store, name)
        except NotFound:
            raise NotFound(f"{store.shown} has no topic {name!r}") from None
    if errors:
        return f"This deletes the topic {name}, with all that it holds. Not all of it can be read."
    size = sum({each.queue: each.stats.disk_bytes for each in counts}.values())
    groups = len({each.group for each in counts} - {None})
    lag, dead = sum(each.lag for each in counts), sum(each.stats.dead for each in counts)
    return (
        f"This deletes the topic {name}: {size_text(size)}, with {counted(groups, 'group')}, "
        f"{counted(lag, 'uncommitted event')} and {counted(dead, 'dead letter')}."
    )


def _changes(before: TopicOptions, flags: dict[str, list[Any] | None]) -> dict[str, Any]:
    changes = {name: value[0] for name, value in flags.items() if value}
    if changes.keys() & {"retention_count", "retention_age"}:
        old = asdict(before.retention) if before.retention else {}
        new = {part: changes.pop(f"retention_{part}", old.get(part)) for part in ("count", "age")}
        changes["retention"] = Retention(**new) if given(new) else None
    return changes


def _losses(store: Store, name: str, before: TopicOptions, changes: dict[str, Any]) -> list[str]:
    defaults = TopicOptions()
    wanted = {k: getattr(defaults, k) if v is None else v for k, v in changes.items()}
    old, new = (Limits.of(each).as_queue_options() for each in (before, replace(before, **wanted)))
    differences = {option: value for option, value in new.items() if value != old.get(option)}
    losses: list[str] = []
    if differences.pop("_compact", None):
        losses.append(f"This lets {name} delete each committed event whose key has a later one.")
    elif old.get("_compact") and not new.get("_compact"):
        losses.append(f"This lets {name} delete each key's newest event once it is past `keep`.")
    for partition in store.names(name):
        with store.if_available(partition):
            losses += losses_of(store, partition, differences)
    return losses


def _show(found: Topic[Any], as_json: bool) -> None:
    options = asdict(found.options)
    if as_json:
        print_json({"topic": found.name, **options, "groups": found.groups})
        return
    options |= {f"retention_{part}": value for part, value in (options["retention"] or {}).items()}
    options["keep"] = Limits.of(found.options).kept_for
    rows = [
        (name, "none" if options.get(name) is None else str(unit.show(options[name])))
        for name, (unit, _) in _OPTIONS.items()
    ]
    rows += [("partitioner", options["partitioner"]), ("groups", ", ".join(found.groups) or "none")]
    click.echo(table(["option", found.name], rows))
