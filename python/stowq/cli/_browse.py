"""`stowq peek` and `stowq tail`."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from heapq import merge
from itertools import islice, repeat
from queue import Queue as Mailbox
from typing import Any, get_args

import click

from stowq._admin.browse import Located, OnDamage, State, oldest_first, record_fields, skip_damage
from stowq._admin.directory import task_name
from stowq._admin.payloads import one_line, preview
from stowq._admin.store import Store, descriptor_budget
from stowq._backend.queue import Record
from stowq._os.descriptors import raise_limit
from stowq.cli._parameters import (
    POSITION,
    group_option,
    json_option,
    location_argument,
    queue_option,
)
from stowq.cli._terminal import (
    cell,
    duration_text,
    note,
    passing_damage,
    print_json,
    print_rows,
    say,
)

_PREVIEW = 200
_MAILBOX = 64
_DESCRIPTORS_TO_FOLLOW = 4
_BETWEEN_ROUNDS = 0.2


@click.command(
    epilog="""\b
Examples:
  stowq peek data/jobs
  stowq peek data/jobs --state held
  stowq peek data/bus --topic orders --group billing --count 100 --json"""
)
@location_argument
@click.option(
    "--count", "-n", type=click.IntRange(0), default=10, metavar="N", help="How many. [default: 10]"
)
@click.option(
    "--state",
    "states",
    type=click.Choice(get_args(State)),
    multiple=True,
    default=("ready", "delayed", "held"),
    help="Only these. [default: all but dead]",
)
@click.option("--from", "start", type=POSITION, default=0, metavar="POSITION", help="Start here.")
@json_option
@queue_option
@group_option
def peek(
    location: str,
    count: int,
    states: tuple[State, ...],
    start: int,
    as_json: bool,
    queue_name: str | None,
    group_name: str | None,
) -> None:
    """Show the oldest unsettled messages, and who holds them. It takes nothing."""
    with passing_damage(), Store(location) as store:
        groups = store.groups(queue_name, group_name)
        found = oldest_first(groups, states, start, count)
        if as_json:
            for each in found:
                print_json(_fields(each))
        elif found:
            several = len({group.name for group in groups}) > 1
            print_rows([_row(store, each, show_group=several) for each in found])
        elif not groups:
            note("No group reads this yet. `stowq tail` shows what is stored.")
        else:
            note(f"No message is {' or '.join(states)}.")


def _fields(each: Located) -> dict[str, Any]:
    fields = record_fields(each.group.queue_name, each.record)
    fields |= {"group": each.group.name, "state": each.state}
    if holding := each.holding:
        fields |= {"pid": holding.pid, "held_since": holding.since, "attempt": holding.attempt}
    return fields


def _row(store: Store, each: Located, *, show_group: bool) -> dict[str, object]:
    now, record, holding = datetime.now(UTC), each.record, each.holding
    return {
        store.noun: each.group.queue_name,
        "group": each.group.name if show_group else None,
        "position": record.position,
        "state": each.state,
        "age": duration_text((now - record.timestamp).total_seconds()),
        "pid": holding and holding.pid,
        "held for": holding and duration_text((now - holding.since).total_seconds()),
        "key": record.key,
        "task": task_name(store.kind, record),
        "value": preview(record, _PREVIEW),
    }


@click.command(
    epilog="""\b
Examples:
  stowq tail data/jobs
  stowq tail data/bus --topic orders --follow --json | jq .value"""
)
@location_argument
@click.option(
    "--count", "-n", type=click.IntRange(0), default=10, metavar="N", help="How many. [default: 10]"
)
@click.option("--follow", "-f", is_flag=True, help="Go on to print each new message.")
@json_option
@queue_option
def tail(location: str, count: int, follow: bool, as_json: bool, queue_name: str | None) -> None:
    """Show the newest stored messages, whether settled or not. It takes nothing."""

    def show(name: str, record: Record[Any]) -> None:
        if as_json:
            print_json(record_fields(name, record))
        else:
            place = f"{name}:{record.position}" if name else record.position
            say(f"{cell(record.timestamp)}  {place}  {one_line(record)}")

    raise_limit()
    with passing_damage() as on_damage, Store(location) as store, ExitStack() as stack:
        ends: dict[str, int] = {}
        newest: list[tuple[str, Record[Any]]] = []
        for name in store.names(queue_name):
            with store.unless_deleted(name):
                ends[name] = end = store.queue(name)._inner.locate("latest")
                own = _newest(store, name, count, end, on_damage)
                together = list(merge(newest, own, key=lambda named: named[1].timestamp))
                newest = together[max(len(together) - count, 0) :]
        for name, record in newest:
            show(name, record)
        if not follow:
            return
        if len(ends) * _DESCRIPTORS_TO_FOLLOW > descriptor_budget():
            arrivals = _in_rounds(store, ends, on_damage)
        else:
            replays = {
                name: stack.enter_context(store.queue(name).replay(end, follow=True))
                for name, end in ends.items()
            }
            arrivals = _as_they_come(
                {name: _followed(store, name, each, on_damage) for name, each in replays.items()}
            )
        for name, record in arrivals:
            show(name, record)


def _followed(
    store: Store, name: str, replay: Iterator[Record[Any]], on_damage: OnDamage
) -> Iterator[Record[Any]]:
    with store.unless_deleted(name):
        yield from skip_damage(replay, on_damage)


def _in_rounds(
    store: Store, ends: dict[str, int], on_damage: OnDamage
) -> Iterator[tuple[str, Record[Any]]]:
    """New records, from more queues than can be open at once."""
    while ends:
        time.sleep(_BETWEEN_ROUNDS)
        ends, starts = {}, ends
        for name, start in starts.items():
            with store.unless_deleted(name):
                queue = store.queue(name)
                if (end := queue._inner.locate("latest")) > start:
                    with queue.replay(start) as replay:
                        for record in skip_damage(replay, on_damage):
                            if record.position >= end:
                                break
                            yield name, record
                ends[name] = end


def _newest(
    store: Store, name: str, count: int, end: int, on_damage: OnDamage
) -> list[tuple[str, Record[Any]]]:
    queue = store.queue(name)
    with queue.replay(min(queue._inner.locate_last(count), end)) as replay:
        records = islice(skip_damage(replay, on_damage), count)
        return [(name, record) for record in records if record.position < end]


def _as_they_come(replays: dict[str, Iterator[Record[Any]]]) -> Iterator[tuple[str, Record[Any]]]:
    if len(replays) <= 1:
        for name, replay in replays.items():
            yield from zip(repeat(name), replay)
        return
    mailbox: Mailbox[tuple[str, Record[Any]] | Exception] = Mailbox(_MAILBOX)

    def forward(name: str) -> None:
        try:
            for record in replays[name]:
                mailbox.put((name, record))
        except Exception as error:
            mailbox.put(error)

    for name in replays:
        threading.Thread(target=forward, args=(name,), daemon=True).start()
    while not isinstance(arrival := mailbox.get(), Exception):
        yield arrival
    raise arrival
