"""`stowq peek` and `stowq tail`."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from heapq import merge
from itertools import islice, repeat
from typing import Any

import click

from stowq._admin.browse import Located, State, oldest_first, record_fields, stored
from stowq._admin.growths import topic_of
from stowq._admin.payloads import for_people, preview
from stowq._admin.store import Store, descriptor_budget, skipping_stalled
from stowq._admin.text import cell, duration_text
from stowq._backend.location import remote
from stowq._backend.queue import Record
from stowq._os.descriptors import raise_limit
from stowq._os.waiting import Deadline, stall_timeout
from stowq._queue.readers import OnDamage, Readers
from stowq._units import Place
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import (
    looking,
    note,
    passing_damage,
    print_json,
    print_rows,
    say,
    selection_cells,
)

_PREVIEW = 200
_PAGE = 100
_DESCRIPTORS_TO_FOLLOW = 4
_POLL_SECONDS = 0.1
_LOOK_SECONDS = 1


@params.dir_command(
    "stowq peek data/jobs",
    "stowq peek data/jobs --state held",
    "stowq peek data/bus --topic orders --group billing --count 100 --json",
)
@params.count_option(default=10, help="How many. [default: 10]")
@params.state_option(
    default=("ready", "delayed", "held"), help="Only these. [default: all but dead]"
)
@click.option(
    "--from", "start", type=params.POSITION, default=0, metavar="POSITION", help="Start here."
)
@params.json_option
@params.scope_options
def peek(scope: Scope, count: int, states: tuple[State, ...], start: int, as_json: bool) -> None:
    """Show the oldest unsettled messages, and who holds them. It takes nothing."""
    with looking(), scope:
        groups = scope.groups()
        found = oldest_first(groups, states, start, count)
        if as_json:
            for each in found:
                print_json(_fields(each))
        elif found:
            several = len({group.name for group in groups}) > 1
            print_rows([_row(each, show_group=several) for each in found])
        elif not groups:
            note("No group reads this yet. `stowq tail` shows what is stored.")
        else:
            note(f"No message is {' or '.join(states)}.")


def _fields(each: Located) -> dict[str, Any]:
    fields = record_fields(each.group.queue_name, each.record)
    fields |= {"group": each.group.name, "state": each.state}
    if job := each.group.store.job_id(each.group.queue_name, each.record):
        fields["job"] = job
    if holding := each.holding:
        pid = holding.pid or None
        fields |= {"pid": pid, "held_since": holding.since, "attempt": holding.attempt}
    return fields


def _row(each: Located, *, show_group: bool) -> dict[str, object]:
    now, record, holding = datetime.now(UTC), each.record, each.holding
    return {
        each.group.store.noun: each.group.queue_name,
        "group": each.group.name if show_group else None,
        "position": record.position,
        "state": each.state,
        "age": duration_text((now - record.timestamp).total_seconds()),
        "pid": holding and (holding.pid or None),
        "held for": holding and duration_text((now - holding.since).total_seconds()),
        "key": record.key,
        **selection_cells(record),
        "job": each.group.store.job_id(each.group.queue_name, record),
        "task": each.group.store.task_name(record),
        "value": preview(record, _PREVIEW),
    }


@params.dir_command(
    "stowq tail data/jobs", "stowq tail data/bus --topic orders --follow --json | jq .value"
)
@params.count_option(default=10, help="How many. [default: 10]")
@click.option("--follow", "-f", is_flag=True, help="Print each new one, until it is complete.")
@params.json_option
@params.queue_option
def tail(location: str, count: int, follow: bool, as_json: bool, queue_name: str | None) -> None:
    """Show the newest stored messages, whether settled or not. It takes nothing."""

    def show(name: str, record: Record[Any]) -> None:
        if as_json:
            print_json(record_fields(name, record))
        else:
            place = f"{name}:{record.position}" if name else record.position
            cells = selection_cells(record).items()
            extras = "".join(f"[{title} {cell(value)}]  " for title, value in cells if value)
            say(f"{cell(record.timestamp)}  {place}  {extras}{for_people(record)}")

    raise_limit()
    with passing_damage() as on_problem, Store(location) as store:
        ends: dict[str, int | None] = dict.fromkeys(store.names(queue_name))
        newest: list[tuple[str, Record[Any]]] = []
        with skipping_stalled(lambda _, stall: on_problem(stall)):
            for name in ends:
                with store.if_available(name):
                    queue = store.queue(name)
                    ends[name] = end = queue._inner.locate("latest")
                    start = min(queue._inner.locate_last(count), end)
                    own = zip(repeat(name), islice(stored(queue, start, end, on_problem), count))
                    together = list(merge(newest, own, key=lambda named: named[1].timestamp))
                    newest = together[max(len(together) - count, 0) :]
        for name, record in newest:
            show(name, record)
        if not follow:
            return
        wakes = not remote(location) and len(ends) * _DESCRIPTORS_TO_FOLLOW <= descriptor_budget()
        with Readers[_Follower](on_problem) as readers, stall_timeout(0):
            for name, start_at in ends.items():
                readers.add(name, _Follower(store, name, start_at, on_problem, wakes=wakes))
            next_look = Deadline(_LOOK_SECONDS)
            while readers.by_name():
                if found := readers.take(lambda _, follower: follower.receive()):
                    for record in found[1]:
                        show(found[0], record)
                elif readers.by_name():
                    readers.wait(next_look.left() if store.topics else None)
                if store.topics and not next_look.left():
                    next_look = Deadline(_LOOK_SECONDS)
                    for name in _added_partitions(store, queue_name, readers.by_name().keys()):
                        readers.add(name, _Follower(store, name, 0, on_problem, wakes=False))


def _added_partitions(store: Store, wanted: str | None, followed: Set[str]) -> list[str]:
    store.refresh()
    topics = set() if "/" in (wanted or "") else set(map(topic_of, followed))
    return [name for name in store.names() if topic_of(name) in topics and name not in followed]


@dataclass
class _Follower:
    """The new records of one queue, from `start` on, or from its end when that can be read.

    With `wakes` it keeps a replay open, whose descriptor ends a wait. Otherwise it polls: a server
    has no descriptor, and there may be more queues than can be open at once.
    """

    store: Store
    name: str
    start: int | None
    on_damage: OnDamage
    wakes: bool
    closed: bool = False
    _replay: Any = None
    _next_poll: Deadline = field(default_factory=lambda: Deadline(0))

    def fileno(self) -> int | None:
        return self._replay.fileno() if self._replay else None

    def receive(self) -> list[Record[Any]]:
        with self.store.if_available(self.name), suppress(StopAsyncIteration):
            if self.wakes:
                if self._replay is None:
                    start: Place = "latest" if self.start is None else self.start
                    self._replay = self.store.queue(self.name).replay(start, follow=True)
                return [] if (record := self._replay._poll()) is None else [record]
            with suppress(ConnectionError):  # A server's outage is waited out.
                return [] if self._next_poll.left() else self._poll()
            return []
        self.closed = True
        return []

    def _poll(self) -> list[Record[Any]]:
        self._next_poll, queue = Deadline(_POLL_SECONDS), self.store.queue(self.name)
        # Asked before the end is, so that no message falls between the two.
        is_complete = self.store.kind == "queue" and queue.completed
        end, records = queue._inner.locate("latest"), []
        if self.start is not None and self.start < end:
            records = list(islice(stored(queue, self.start, end, self.on_damage), _PAGE))
        if len(records) == _PAGE:
            end, self._next_poll = records[-1].position + 1, Deadline(0)
        elif is_complete and not records:
            self.closed = True
        self.start = end
        return records
