"""The loop: receive a batch, have the broker confirm it, ack it.

A held message cannot be dropped to make room for a new one. So a batch is released as soon as the
broker keeps it waiting, or at once if its queue drops its oldest, and its copies go on being sent.
Then it is received again, and settled by what the broker said.
"""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from time import monotonic
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from stowq._admin.store import DEFAULT_GROUP, Store, label
from stowq._backend.location import remote, shown
from stowq._backend.queue import Batch, Message, Reader, Record
from stowq._errors import Corrupt, Error, LeaseLost, NotFound, Unsupported
from stowq._native import Retry
from stowq._os.descriptors import raise_limit


class BrokerUnavailable(Exception):
    """The broker is away or has no room. Calling again goes on from where the call stopped."""


class Copy(NamedTuple):
    """What is sent of a message. It outlives the hold on it."""

    id: str
    """The same each time that the message is sent, with nothing to remember."""
    body: bytes
    codec: str
    key: str | None
    headers: dict[str, str]
    time: datetime

    @classmethod
    def of(cls, source: str, record: Record[Any]) -> Self:
        # The time and the body tell apart the directories of two machines, and a mended message.
        body, key, time = record.raw, record.key, record.timestamp
        digest = sha256(f"{source} {record.position} {time} {key!r} ".encode())
        digest.update(body)
        return cls(digest.hexdigest()[:32], body, record.codec, key, record.headers, time)


class Sending(Protocol):
    def finish(self) -> dict[int, str]:
        """Returns once all is confirmed, with the reasons for what can never be taken, by index."""


class Sink(Protocol):
    def connect(self, sources: Sequence[str]) -> None:
        """Reach the broker, and get ready for these queues. Others may follow."""

    def send(self, source: str, copies: Sequence[Copy]) -> Sending:
        """Begin to store messages of the queue `source`, keeping the order of each key."""

    def close(self) -> None: ...


OWN_GROUP = "forward"
_LOOK_EVERY = 1
# Neither an outage nor any number of kills may make a dead letter.
_FOR_EVER = Retry(attempts=None)


class Sources:
    """A reader on each queue of `store`, or on those of the topic or stream `wanted`."""

    def __init__(self, store: Store, wanted: str | None, group_name: str | None) -> None:
        if store.kind == "tasks":
            raise Unsupported(
                "jobs cannot be forwarded, since their ids and results belong to the directory: "
                "finish them with `stowq worker --burst`"
            )
        store.names(wanted)  # a mistyped name is an error at the start
        self._readers: dict[str, Reader[Any]] = {}
        self._look_at = 0.0
        self._store = store
        self._wanted = wanted
        self._group_name = group_name

    def open_readers(self) -> list[tuple[str, Reader[Any]]]:
        """The store closes the reader of a queue that it finds deleted."""
        return [(name, reader) for name, reader in self._readers.items() if not reader.closed]

    def follow(self) -> None:
        """Read the queues that are there now, if it is time to look."""
        if monotonic() < self._look_at:
            return
        self._store.refresh()
        self._readers, names = dict(self.open_readers()), []
        with suppress(NotFound):  # the stream has been deleted, and may be made again
            names = self._store.names(self._wanted)
        for name in names:
            if name not in self._readers:
                try:
                    with self._store.unless_deleted(name):
                        self._readers[name] = self._open(name)
                except NotFound:
                    # A topic names its partitions before it has made them, or its groups.
                    if not self._look_at or self._store.kind == "queue":
                        raise
        self._look_at = monotonic() + _LOOK_EVERY

    def are_busy(self) -> bool:
        """A killed forwarder's messages take a moment to come back."""
        return any(
            self._store.queue(name).stats(reader.group).in_flight
            for name, reader in self.open_readers()
        )

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _open(self, name: str) -> Reader[Any]:
        queue, group_name = self._store.queue(name), self._group_name
        if group_name is None and self._store.kind != "queue":
            queue.add_group(group_name := OWN_GROUP)
        return queue.reader(group_name or DEFAULT_GROUP, retry=_FOR_EVER)


T = TypeVar("T")

_BATCH = 1000
_BATCH_BYTES = 4 << 20
_PAUSE = 0.25


class _Stopped(Exception):
    pass


@dataclass
class Totals:
    forwarded: int = 0
    dead: int = 0


class Forwarder:
    """`stop` may be called from a signal handler. `tell` gets remarks for the operator."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self.totals = Totals()
        self._tell = tell
        self._stopping = False
        self._sources: Sources

    def stop(self) -> None:
        """End after the batch in hand, or at once if the broker is away."""
        self._stopping = True

    def run(
        self,
        location: str,
        open_sink: Callable[[Store], Sink],
        name: str | None,
        group_name: str | None,
        burst: bool,
    ) -> None:
        if remote(location):
            raise ValueError(f"forward reads a directory, and {shown(location)} is a URL")
        raise_limit()
        with Store(location) as store, ExitStack() as stack, suppress(_Stopped):
            if store.kind == "streams" and name is None:
                # A later stream is another sender's, and must not flow into this one's queue.
                name = store.one_name(None)
                self._tell(f"Forwarding only the stream {name}.")
            self._sources = sources = stack.enter_context(closing(Sources(store, name, group_name)))
            sink = stack.enter_context(closing(open_sink(store)))
            self._retry(lambda: sink.connect(list(dict(sources.open_readers()))), give_up=burst)
            while not self._stopping:
                sources.follow()
                moved = False
                for source, reader in sources.open_readers():
                    with store.unless_deleted(source):
                        moved |= self._forward(sink, source, reader, store.queue(source).options)
                if moved:
                    continue
                if burst and not sources.are_busy():
                    return
                poll = select.poll()
                for _, reader in sources.open_readers():
                    poll.register(reader.fileno(), select.POLLIN)
                poll.poll(_PAUSE * 1000)

    def _forward(
        self, sink: Sink, source: str, reader: Reader[Any], options: Mapping[str, Any]
    ) -> bool:
        count, size = _BATCH, _BATCH_BYTES
        if drops_oldest := options["overflow"] == "drop_oldest":
            # Even for a moment, a writer must find something that it may drop.
            count = min(count, max((options["max_items"] or 2 * count) // 2, 1))
            size = min(size, (options["max_bytes"] or 4 * size) // 4)
        if not (batch := self._receive(reader, count, size)):
            return False
        copies = [Copy.of(source, message) for message in batch]
        sending, refused, why = sink.send(source, copies), None, None
        if not drops_oldest:
            try:
                refused = sending.finish()
            except BrokerUnavailable as error:
                why = error
        if refused is None:
            batch.release()
            refused = self._retry(sending.finish, after=why)
            answers = {copy.id: refused.get(index) for index, copy in enumerate(copies)}
            self._settle_released(source, reader, answers)
        elif refused:
            pairs = [(message, refused.get(index)) for index, message in enumerate(batch)]
            self._settle(label(source, reader.group), pairs)
        else:
            batch.ack()
        self.totals.forwarded += len(copies) - len(refused)
        return True

    def _receive(self, reader: Reader[Any], count: int, size: int) -> Batch[Any]:
        while True:
            try:
                return reader.recv_many(count, max_bytes=size, timeout=0)
            except Corrupt as error:
                # Damaged messages become dead letters, but a damaged ledger stays in the way.
                if not error.positions:
                    raise
                self._tell(str(error))
                self.totals.dead += len(error.positions)

    def _settle_released(
        self, source: str, reader: Reader[Any], answers: Mapping[str, str | None]
    ) -> None:
        """What was released comes first, unless it has been dropped since."""
        pairs, others = [], []
        for message in self._receive(reader, len(answers), _BATCH_BYTES):
            if (id := Copy.of(source, message).id) in answers:
                pairs.append((message, answers[id]))
            else:
                others.append(message)
        self._settle(label(source, reader.group), pairs)
        for message in others:
            with suppress(LeaseLost):  # it went back with an earlier one of its key
                message.release()

    def _settle(self, place: str, pairs: Sequence[tuple[Message[Any], str | None]]) -> None:
        """Each message comes with the reason why it was refused, if it was."""
        for message, why in pairs:
            if not why:
                message.ack()
        for message, why in pairs:
            if why:
                with suppress(LeaseLost):  # it went back with an earlier one of its key
                    message.reject(why)
                    self.totals.dead += 1
                    self._tell(f"Position {message.position} ({place}) is a dead letter: {why}")

    def _retry(
        self,
        attempt: Callable[[], T],
        *,
        give_up: bool = False,
        after: BrokerUnavailable | None = None,
    ) -> T:
        told = False
        while True:
            if after:
                if give_up:
                    raise Error(str(after))
                if not told:
                    self._tell(f"Waiting: {after}")
                if self._stopping:
                    raise _Stopped
                told = True
                time.sleep(_PAUSE)
            # A new topic needs its group at once, or its other groups would free its events.
            self._sources.follow()
            try:
                result = attempt()
            except BrokerUnavailable as why:
                after = why
            else:
                if told:
                    self._tell("The broker answers again.")
                return result
