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
from typing import Any, TypeVar

from stowq._admin.forward.sink import Copy, Sink, Waiting
from stowq._admin.forward.sources import Sources
from stowq._admin.store import Store, label
from stowq._backend.location import remote, shown
from stowq._backend.queue import Batch, Message, Reader
from stowq._errors import Corrupt, Error, LeaseLost
from stowq._os.descriptors import raise_limit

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


class Pump:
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
        self, location: str, url: str, name: str | None, group: str | None, burst: bool
    ) -> None:
        if remote(location):
            raise ValueError(f"forward reads a directory, and {shown(location)} is a URL")
        raise_limit()
        with Store(location) as store, ExitStack() as stack, suppress(_Stopped):
            if store.kind == "streams" and name is None:
                # A later stream is another sender's, and must not flow into this one's queue.
                name = store.one_name(None)
                self._tell(f"Forwarding only the stream {name}.")
            self._sources = sources = stack.enter_context(closing(Sources(store, name, group)))
            sink = stack.enter_context(closing(_sink(url, store)))
            self._patiently(lambda: sink.connect(list(dict(sources.open_readers()))), give_up=burst)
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
            except Waiting as error:
                why = error
        if refused is None:
            batch.release()
            refused = self._patiently(sending.finish, after=why)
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

    def _patiently(
        self, attempt: Callable[[], T], *, give_up: bool = False, after: Waiting | None = None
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
            except Waiting as why:
                after = why
            else:
                if told:
                    self._tell("The broker answers again.")
                return result


def _sink(url: str, store: Store) -> Sink:
    scheme = url.strip().partition("://")[0].lower()
    if scheme == "kafka":
        from stowq._admin.forward.to_kafka import KafkaSink

        return KafkaSink(url, needs_topic=store.kind == "queue")
    if scheme in ("nats", "tls"):
        from stowq._admin.forward.to_nats import NatsSink

        return NatsSink(url, store)
    raise ValueError("the URL must start with nats://, tls:// or kafka://")
