"""`stowq get`."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import click

import stowq
from stowq._admin.browse import record_fields
from stowq._admin.directory import enclosing
from stowq._admin.payloads import exact_bytes, one_line
from stowq._admin.store import Store, descriptor_budget, listed
from stowq._admin.text import counted, json_text
from stowq._backend.queue import Message
from stowq._os import commands
from stowq._os.descriptors import raise_limit
from stowq._os.fork import load
from stowq._os.pipes import ConfirmedOutput, confirmed_stdout
from stowq._os.signals import on_stop_signals
from stowq._queue.codec import TOMBSTONE
from stowq._queue.readers import Readers
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import PROBLEM_FOUND, note, passing_damage

if TYPE_CHECKING:
    from stowq.bus import Topic
    from stowq.bus._event import EventOf
    from stowq.streams._settings import DeliverySettings

_FILE_BATCH = 1000
_BATCH_BYTES = 4 * 2**20
# A consumer cannot bound a batch by its bytes.
_BATCH_EVENTS = 100
_DESCRIPTORS_PER_READER = 7
# How long the other members get to hand over a newcomer's share of the partitions.
_HANDOVER_SECONDS = 1
_PAUSE_BETWEEN_ROUNDS = 0.05

_Named: TypeAlias = tuple[str, Message[Any]]
"""A message, and its queue's name."""


class _Taken(NamedTuple):
    messages: Sequence[_Named]
    ack: Callable[[], None]
    nack: Callable[[str], None] | None = None
    """A consumer of a topic has none."""


@params.dir_command(
    "stowq get data/jobs --count 1",
    "stowq get data/jobs --follow --json | jq .value",
    "stowq get data/jobs --count 1 --raw > photo.jpg",
    "stowq get data/jobs --follow --exec 'node worker.js'",
    "stowq get data/bus --topic orders --group audit",
)
@params.count_option(help="Take at most this many.")
@click.option("--follow", "-f", is_flag=True, help="Wait for more when none is ready.")
@click.option("--raw", is_flag=True, help="Write text and bytes unchanged, with no newline.")
@click.option(
    "--exec",
    "command",
    metavar="COMMAND",
    help="Give each message to this shell command's input, and ack it if that exits with 0.",
)
@params.json_option
@params.scope_options
def get(
    scope: Scope, count: int | None, follow: bool, raw: bool, command: str | None, as_json: bool
) -> None:
    """Print messages, one a line, and ack each once it is written out.

    Text with control characters is printed as a JSON string. To look without taking, use tail.
    Even with --follow, it ends when a complete queue has nothing left.
    Outside a plain queue it needs --group, and on a bus it joins that group as a member.
    """
    if raw and as_json:
        raise click.UsageError("choose one of --raw and --json")
    if command is not None and not command.strip():
        raise click.UsageError("--exec needs a command: an empty one would ack every message")
    if command and (problem := commands.syntax_error(command)):
        raise click.UsageError(f"the shell cannot read the command of --exec: {problem}")
    if raw and not command and sys.stdout.isatty():
        raise click.UsageError(
            "--raw does not write to a terminal: redirect it to a file or a pipe"
        )

    def rendered(name: str, message: Message[Any]) -> bytes:
        if raw or (command and not as_json):
            return exact_bytes(message)
        if as_json:
            fields = record_fields(name, message) | {"attempt": message.attempt}
            return f"{json_text(fields)}\n".encode()
        return f"{one_line(message)}\n".encode()

    raise_limit()
    outlet = _executing(command, rendered) if command else _printing(rendered)
    with passing_damage() as on_damage, outlet as (output, hand_over), scope as store:
        if scope.group_name is None and store.kind != "queue":
            known = sorted({group.name for group in scope.groups()})
            raise ValueError(
                "get takes messages away from a group, so name one with --group; "
                f"{store.shown} has {listed(known)}. `stowq tail` shows messages and takes none"
            )
        # A stream's queue is there to be read. A partition has an owner, and a job a worker.
        if (outer := enclosing(scope.location)) and outer[1] != "streams":
            raise ValueError(
                f"{store.shown} is a part of {outer[0]}, whose application would miss what get "
                "takes: give get that directory, with --queue and --group. `stowq tail` takes none"
            )
        groups = scope.groups_of_one_name()
        # A topic is read as a whole, by a member of the group.
        names = list(dict.fromkeys(group.queue_name.partition("/")[0] for group in groups))
        if "/" in (scope.queue_name or "") and len(store.names(names[0])) > 1:
            raise ValueError(
                f"a member of a group does not choose its partitions: say --topic {names[0]}, "
                "or look at one with `stowq peek`"
            )
        left = sys.maxsize if count is None else count
        # One at a time to a pipe, so that `get | head -1` acks one, and not a whole buffer.
        batch_size = _FILE_BATCH if output.is_file and not command else 1

        kind: type[_Source] = _QueueSource
        if store.kind == "bus":
            kind = _SubscriberSource if command else _TopicSource

        def take_from(some_names: Sequence[str], *, waits: bool) -> None:
            nonlocal left

            def take(name: str, source: _Source) -> _Taken | None:
                taken = source.take(min(left, batch_size), is_last=not waits)
                return taken if taken and taken.messages else None

            # On an error the sources close, which releases what they hold at no cost in attempts.
            with ExitStack() as stack, Readers[_Source](on_damage) as readers:
                for name in some_names if left else ():
                    readers.add(name, kind(stack, store, name, groups[0].name))
                while left:
                    if found := readers.take(take):
                        hand_over(found[1])
                        left -= len(found[1].messages)
                    elif readers.have_ended and len(some_names) == len(names):
                        left = 0
                    elif waits or readers.stalled:
                        readers.wait()
                        output.check_has_reader()
                    else:
                        for source in () if follow else readers.by_name().values():
                            if others := source.left_to_others():
                                note(f"Other members of the group have {listed(others)}.")
                        return

        all_fit = len(names) == 1 or len(groups) * _DESCRIPTORS_PER_READER <= descriptor_budget()
        if follow and all_fit:
            take_from(names, waits=True)
        while left:
            for name in names:
                take_from([name], waits=False)
            if not follow:
                return
            time.sleep(_PAUSE_BETWEEN_ROUNDS)
            output.check_has_reader()


_Render: TypeAlias = Callable[[str, Message[Any]], bytes]
_Outlet: TypeAlias = tuple[ConfirmedOutput, Callable[[_Taken], None]]
"""Standard output, and the call that hands messages over and settles them."""


@contextmanager
def _printing(rendered: _Render) -> Iterator[_Outlet]:
    with confirmed_stdout() as output:

        def write(taken: _Taken) -> None:
            output.write(b"".join(rendered(*each) for each in taken.messages))
            taken.ack()

        yield output, write


@contextmanager
def _executing(command: str, rendered: _Render) -> Iterator[_Outlet]:
    """An error or a signal leaves the message in hand unsettled, so it spends no attempt."""
    output, failures = ConfirmedOutput(sys.stdout.fileno(), is_pipe=False), 0

    def execute(taken: _Taken) -> None:
        nonlocal failures
        [(name, message)] = taken.messages
        ending = commands.run(command, rendered(name, message), _variables(name, message))
        if not ending.status:
            taken.ack()
            return
        output.check_has_reader()  # A closed output is no fault of the message.
        if not ending.has_started:
            raise click.ClickException(
                f"the command {ending}, which means that a program is missing or cannot be run. "
                "The message is back, with no attempt spent"
            )
        assert taken.nack is not None
        taken.nack(f"the command {ending}" + (ending.last_errors and f": {ending.last_errors}"))
        failures += 1
        place = f"Position {message.position}" + (name and f" of {name!r}")
        note(f"{place} failed attempt {message.attempt}: the command {ending}.")

    def stop(number: int) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with on_stop_signals(stop):
        yield output, execute
    if failures:
        note(f"{counted(failures, 'attempt')} failed.")
        raise click.exceptions.Exit(PROBLEM_FOUND)


def _variables(name: str, message: Message[Any]) -> dict[str, str]:
    return {
        "STOWQ_QUEUE": name,
        "STOWQ_POSITION": str(message.position),
        "STOWQ_ATTEMPT": str(message.attempt),
        # No variable can hold a zero byte.
        "STOWQ_KEY": (message.key or "").replace("\0", "\N{REPLACEMENT CHARACTER}"),
        "STOWQ_DELETED": "1" if message.codec == TOMBSTONE else "",
    }


class _QueueSource:
    """One of a group's readers of a queue. `stack` closes it."""

    closed = False

    def __init__(self, stack: ExitStack, store: Store, name: str, group_name: str) -> None:
        self._name = name
        stack.enter_context(queue := store.open(name))
        if own := _stream_policy(store, queue.path, group_name):
            self._reader = queue.reader(group_name, retry=own.retry, on_dead=own.reader_on_dead)
        else:
            self._reader = queue.reader(group_name)
        stack.enter_context(self._reader)

    def take(self, most: int, *, is_last: bool) -> _Taken:
        batch = self._reader.recv_many(most, max_bytes=_BATCH_BYTES, timeout=0)
        return _Taken([(self._name, message) for message in batch], batch.ack, batch.nack)

    def fileno(self) -> int:
        return self._reader.fileno()

    def left_to_others(self) -> list[str]:
        return []


def _stream_policy(store: Store, path: str, group_name: str) -> "DeliverySettings | None":
    """The retry fields of a stream's pull group or relay, which its queue does not know."""
    if store.owner != "streams":
        return None
    place = Path(path)
    stream = load("stowq.streams._catalog").read(place.parents[1]).streams.get(place.name)
    known = (*stream.groups.values(), *stream.relays.values()) if stream else ()
    return next((each for each in known if each.group == group_name), None)


def _open_topic(stack: ExitStack, store: Store, name: str) -> "Topic[Any]":
    return stack.enter_context(stowq.Bus(store.location, create=False)).topic(name, create=False)


class _TopicSource:
    """A member of a topic's group. `stack` closes it."""

    closed = False

    def __init__(self, stack: ExitStack, store: Store, name: str, group_name: str) -> None:
        self._topic = topic = _open_topic(stack, store, name)
        self._consumer = stack.enter_context(topic.consumer(group_name, auto_commit=False))

    def take(self, most: int, *, is_last: bool) -> _Taken:
        """If finding nothing `is_last`, it waits for partitions that others are handing over."""
        # Asked first, or a partition could arrive between an empty receive and the question.
        timeout = _HANDOVER_SECONDS if is_last and self.left_to_others() else 0
        events = self._consumer.recv_many(min(most, _BATCH_EVENTS), timeout=timeout)
        messages: list[tuple[str, Any]] = [
            (f"{event.topic}/{event.partition}", cast("EventOf[Any]", event)._contents)
            for event in events
        ]
        return _Taken(messages, self._consumer.commit)

    def fileno(self) -> None:
        return None

    def left_to_others(self) -> list[str]:
        own = set(self._consumer.assignment)
        indexes = range(self._topic.partitions)
        return [f"{self._topic.name}/{index}" for index in indexes if index not in own]


class _SubscriberSource:
    """A member of a topic's group that can fail one event, which a consumer cannot."""

    closed = False

    def __init__(self, stack: ExitStack, store: Store, name: str, group_name: str) -> None:
        self._topic = _open_topic(stack, store, name)
        self._subscriber = self._topic._subscriber(group_name)
        stack.callback(self._subscriber.member.close)
        self._subscriber.member.join()

    def take(self, most: int, *, is_last: bool) -> _Taken | None:
        timeout = _HANDOVER_SECONDS if is_last and self.left_to_others() else 0
        if (event := self._subscriber.take(timeout)) is None:
            return None
        named = f"{event.topic}/{event.partition}", cast("Message[Any]", event._claim)
        settle = partial(self._subscriber.settle, event)
        return _Taken([named], partial(settle, None), settle)

    def fileno(self) -> None:
        return None

    def left_to_others(self) -> list[str]:
        (member := self._subscriber.member).rebalance()
        indexes = range(len(member.topic.partitions))
        return [f"{self._topic.name}/{index}" for index in indexes if index not in member.owned]


_Source: TypeAlias = _QueueSource | _TopicSource | _SubscriberSource
