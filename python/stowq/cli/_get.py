"""`stowq get`."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import sys
import termios
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import click

from stowq import Corrupt
from stowq._admin.browse import OnDamage, record_fields
from stowq._admin.directory import enclosing
from stowq._admin.payloads import exact_bytes, one_line
from stowq._admin.store import Group, Store, descriptor_budget, listed
from stowq._admin.text import json_text
from stowq._backend.queue import Message, Reader
from stowq._os.descriptors import raise_limit
from stowq._os.waiting import LONGEST_SLEEP
from stowq.cli._parameters import group_option, json_option, location_argument, queue_option
from stowq.cli._terminal import note, passing_damage

_FILE_BATCH = 1000
# The wait between looks at what has no descriptor to wake us.
_POLL_MS = 50


@click.command(
    epilog="""\b
Examples:
  stowq get data/jobs --count 1
  stowq get data/jobs --follow --json | jq .value
  stowq get data/jobs --count 1 --raw > photo.jpg
  stowq get data/bus --topic orders --group audit"""
)
@location_argument
@click.option("--count", "-n", type=click.IntRange(0), metavar="N", help="Take at most this many.")
@click.option("--follow", "-f", is_flag=True, help="Wait for more when none is ready.")
@click.option("--raw", is_flag=True, help="Write text and bytes unchanged, with no newline.")
@json_option
@queue_option
@group_option
def get(
    location: str,
    count: int | None,
    follow: bool,
    raw: bool,
    as_json: bool,
    queue_name: str | None,
    group_name: str | None,
) -> None:
    """Print messages, one a line, and ack each once it is written out.

    Text with control characters is printed as a JSON string. To look without taking, use tail.
    Outside a plain queue it needs --group, and on a bus it joins that group as a member.
    """
    if raw and as_json:
        raise click.UsageError("choose one of --raw and --json")
    if raw and sys.stdout.isatty():
        raise click.UsageError(
            "--raw does not write to a terminal: redirect it to a file or a pipe"
        )

    def rendered(name: str, message: Message[Any]) -> bytes:
        if raw:
            return exact_bytes(message)
        if as_json:
            fields = record_fields(name, message) | {"attempt": message.attempt}
            return f"{json_text(fields)}\n".encode()
        return f"{one_line(message)}\n".encode()

    raise_limit()
    with passing_damage() as on_damage, Store(location) as store, _standard_output() as output:
        if group_name is None and store.kind != "queue":
            known = sorted({group.name for group in store.groups(queue_name)})
            raise ValueError(
                "get takes messages away from a group, so name one with --group; "
                f"{store.shown} has {listed(known)}. `stowq tail` shows messages and takes none"
            )
        # A stream's queue is there to be read. A partition has an owner, and a job a worker.
        if (outer := enclosing(location)) and outer[1] != "streams":
            raise ValueError(
                f"{store.shown} is a part of {outer[0]}, whose application would miss what get "
                "takes: give get that directory, with --queue and --group. `stowq tail` takes none"
            )
        printer = _Printer(output, rendered, sys.maxsize if count is None else count, on_damage)
        printer.run(sources(store, queue_name, group_name), follow=follow)


class _Printer:
    def __init__(
        self,
        output: _Output,
        rendered: Callable[[str, Message[Any]], bytes],
        count: int,
        on_damage: OnDamage,
    ) -> None:
        self._output = output
        self._rendered = rendered
        self._left = count
        self._on_damage = on_damage

    def run(self, sources: Sequence[Source], *, follow: bool) -> None:
        if not follow:
            self._one_by_one(sources, tell=True)
        elif len(sources) == 1 or sum(each.descriptors for each in sources) <= descriptor_budget():
            self._together(sources)
        else:
            while self._left:
                self._one_by_one(sources, tell=False)
                self._output.wait_for_any([None])

    def _one_by_one(self, sources: Sequence[Source], *, tell: bool) -> None:
        for source in sources:
            if not self._left:
                return
            with source.opened():
                while self._left and self._print(source, patient=True):
                    pass
                if tell and self._left and (others := source.left_to_others()):
                    note(f"Other members of the group have {listed(others)}.")

    def _together(self, sources: Sequence[Source]) -> None:
        with ExitStack() as stack:
            for source in sources:
                stack.enter_context(source.opened())
            while self._left:
                busy = [self._left and self._print(each, patient=False) for each in sources]
                if not any(busy):
                    self._output.wait_for_any([each.fileno() for each in sources])

    def _print(self, source: Source, *, patient: bool) -> bool:
        """Print and settle one batch. False if none was ready."""
        try:
            taken = source.take(min(self._left, self._output.batch), patient=patient)
        except Corrupt as error:
            # Damaged messages become dead letters, but a damaged ledger stays in the way.
            if not error.positions:
                raise
            self._on_damage(str(error))
            return True
        if taken.messages:
            # On an error the source closes, which releases the batch free of charge.
            self._output.write(b"".join(self._rendered(*each) for each in taken.messages))
            taken.settle()
            self._left -= len(taken.messages)
        return bool(taken.messages)


class _Output:
    """Standard output, where a write returns only once its bytes are in other hands.

    A file is synced. A pipe that holds one page is writable only while it is empty, which tells
    when its reader has taken a message: so `get | head -1` acks one, not a buffer's worth.
    """

    def __init__(self, descriptor: int, *, is_pipe: bool) -> None:
        self._descriptor = descriptor
        self._is_pipe = is_pipe
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self.batch = _FILE_BATCH if self._is_file else 1

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            with suppress(BlockingIOError):
                rest = rest[os.write(self._descriptor, rest) :]
            self._wait_until_writable()
        if self._is_file:
            os.fsync(self._descriptor)
        # A pipe that could not be made small is writable while it still holds the message.
        while self._is_pipe and self._unread():
            poll = select.poll()
            poll.register(self._descriptor, 0)
            if poll.poll(1) and self._unread():
                raise BrokenPipeError

    def _unread(self) -> int:
        count = array("i", [0])
        fcntl.ioctl(self._descriptor, termios.FIONREAD, count)
        return count[0]

    def _wait_until_writable(self) -> None:
        poll = select.poll()
        poll.register(self._descriptor, select.POLLOUT)
        while not (ready := poll.poll(LONGEST_SLEEP * 1000)):
            pass
        [(_, events)] = ready
        if not events & (select.POLLOUT | select.POLLNVAL):
            raise BrokenPipeError

    def wait_for_any(self, descriptors: Sequence[int | None]) -> None:
        """Sleep a while, or until one of `descriptors` is readable or nobody reads the output.

        None stands for something that has no descriptor, and makes the sleep short.
        """
        poll = select.poll()
        poll.register(self._descriptor, 0)
        for descriptor in descriptors:
            if descriptor is not None:
                poll.register(descriptor, select.POLLIN)
        longest = _POLL_MS if None in descriptors else LONGEST_SLEEP * 1000
        if self._descriptor in dict(poll.poll(longest)):
            raise BrokenPipeError


@contextmanager
def _standard_output() -> Iterator[_Output]:
    descriptor = sys.stdout.fileno()
    with ExitStack() as stack:
        is_pipe = False
        if sys.platform == "linux" and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            is_pipe = True
            size = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
            # Refused while the pipe holds more than a page of another program's output.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1)
                stack.callback(fcntl.fcntl, descriptor, fcntl.F_SETPIPE_SZ, size)
        yield _Output(descriptor, is_pipe=is_pipe)


if TYPE_CHECKING:
    from stowq.bus._event import EventOf
    from stowq.bus._groups.consumer import Consumer

_BATCH_BYTES = 4 * 2**20
# A consumer cannot bound a batch by its bytes.
_BATCH_EVENTS = 100
_DESCRIPTORS_PER_READER = 7
# How long the other members get to hand over a newcomer's share of the partitions.
_HANDOVER_SECONDS = 1


class Taken(NamedTuple):
    """Messages, each with its queue's name, and the call that acks them all."""

    messages: Sequence[tuple[str, Message[Any]]]
    settle: Callable[[], None]


class Source(Protocol):
    descriptors: int
    """About how many it needs while it is open."""

    def opened(self) -> AbstractContextManager[None]:
        """At the end of the block, what was taken and not settled goes back."""

    def take(self, most: int, *, patient: bool) -> Taken:
        """What is ready. If `patient`, that includes partitions on their way from other members."""

    def fileno(self) -> int | None:
        """A descriptor that turns readable when `take` is worth calling, if there is one."""

    def left_to_others(self) -> list[str]:
        """The partitions that it does not get."""


def sources(store: Store, wanted: str | None, group_name: str | None) -> Sequence[Source]:
    """One for each queue or topic that `wanted` means, and that has the group."""
    groups = store.groups_of_one_name(wanted, group_name)
    if store.kind != "bus":
        return [_QueueSource(group) for group in groups]
    if wanted and "/" in wanted and len(store.names(topic := wanted.partition("/")[0])) > 1:
        raise ValueError(
            f"a member of a group does not choose its partitions: say --topic {topic}, "
            "or look at one with `stowq peek`"
        )
    topics = Counter(group.queue_name.partition("/")[0] for group in groups)
    return [_TopicSource(store, name, count, groups[0].name) for name, count in topics.items()]


class _QueueSource:
    descriptors = _DESCRIPTORS_PER_READER
    _reader: Reader[Any]

    def __init__(self, group: Group) -> None:
        self._group = group

    @contextmanager
    def opened(self) -> Iterator[None]:
        group = self._group
        with group.store.open(group.queue_name) as queue, queue.reader(group.name) as self._reader:
            yield

    def take(self, most: int, *, patient: bool) -> Taken:
        batch = self._reader.recv_many(most, max_bytes=_BATCH_BYTES, timeout=0)
        return Taken([(self._group.queue_name, message) for message in batch], batch.ack)

    def fileno(self) -> int:
        return self._reader.fileno()

    def left_to_others(self) -> list[str]:
        return []


class _TopicSource:
    _consumer: Consumer[Any]

    def __init__(self, store: Store, topic: str, partitions: int, group_name: str) -> None:
        self._store, self._topic, self._partitions, self._group_name = (
            store,
            topic,
            partitions,
            group_name,
        )
        self.descriptors = partitions * _DESCRIPTORS_PER_READER

    @contextmanager
    def opened(self) -> Iterator[None]:
        from stowq.bus import Bus

        with (
            Bus(self._store.location, create=False) as bus,
            bus.topic(self._topic).consumer(self._group_name, auto_commit=False) as self._consumer,
        ):
            yield

    def take(self, most: int, *, patient: bool) -> Taken:
        most = min(most, _BATCH_EVENTS)
        # Asked first, or a partition could arrive between an empty look and the question.
        may_get_more = patient and self.left_to_others()
        events = self._consumer.recv_many(most, timeout=_HANDOVER_SECONDS if may_get_more else 0)
        messages = [
            (f"{self._topic}/{event.partition}", cast("EventOf[Any]", event)._contents)
            for event in events
        ]
        return Taken(cast("list[tuple[str, Message[Any]]]", messages), self._consumer.commit)

    def fileno(self) -> None:
        return None

    def left_to_others(self) -> list[str]:
        others = set(range(self._partitions)) - set(self._consumer.assignment)
        return [f"{self._topic}/{index}" for index in sorted(others)]
