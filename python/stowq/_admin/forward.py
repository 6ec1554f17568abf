"""Draining local queues to a broker: receive a batch, have the broker confirm it, ack it.

A held message cannot be dropped to make room for a new one. So a batch is released as soon as the
broker keeps it waiting, or at once if its queue drops its oldest, and its copies go on being sent.
Then it is received again, and settled by what the broker said.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from stowq._admin.store import DEFAULT_GROUP, Store, label
from stowq._backend.queue import Batch, Reader, Record
from stowq._errors import Corrupt, Error, LeaseLost, NotFound, Stalled, Unsupported
from stowq._native import Retry
from stowq._os.waiting import Backoff, Deadline, stall_timeout
from stowq._queue.readers import Readers, report_or_raise

T = TypeVar("T")

OWN_GROUP = "forward"
_BATCH = 1000
_BATCH_BYTES = 4 << 20
_SEARCH_SECONDS = 1
# Neither an outage nor any number of kills may make a dead letter.
_FOR_EVER = Retry(attempts=None)


class BrokerUnavailable(Exception):
    """The broker is away or has no room. Calling again goes on from where the call stopped."""


class Copy(NamedTuple):
    """What is sent of a message. It can be used after the message is released."""

    id: str
    """The same each time that the message is sent, with nothing to remember."""
    body: bytes
    codec: str
    key: str | None
    headers: dict[str, str]
    time: datetime

    @classmethod
    def of(cls, source: str, record: Record[Any]) -> Self:
        # The time and the body tell apart the directories of two machines, and an edited message.
        body, key, time = record.raw, record.key, record.timestamp
        digest = sha256(f"{source} {record.position} {time} {key!r} ".encode())
        digest.update(body)
        return cls(digest.hexdigest()[:32], body, record.codec, key, record.headers, time)


Finish: TypeAlias = Callable[[], dict[int, str]]
"""Returns once all is confirmed, with the reasons for what can never be taken, by index."""


class Sink(Protocol):
    def connect(self, sources: Sequence[str]) -> None:
        """Reach the broker, and get ready for these queues. Others may follow."""

    def send(self, source: str, copies: Sequence[Copy]) -> Finish:
        """Begin to store messages of the queue `source`, keeping the order of each key."""

    def close(self) -> None: ...


class Forwarder:
    """Drains each queue of `store`, or the topic or stream `wanted`, as queues come and go.

    `tell` gets remarks for the operator. `forwarded` and `dead` count the messages.
    """

    def __init__(
        self, store: Store, wanted: str | None, group_name: str | None, tell: Callable[[str], None]
    ) -> None:
        if store.kind == "tasks":
            raise Unsupported(
                "jobs cannot be forwarded, since their ids and results belong to the directory: "
                "finish them with `stowq worker --burst`"
            )
        if store.kind == "streams" and wanted is None:
            # A later stream is another sender's, and must not flow into this one's queue.
            wanted = store.one_name(None)
            tell(f"Forwarding only the stream {wanted}.")
        store.names(wanted)  # A mistyped name is an error at the start.
        self._store, self._wanted, self._group_name, self._tell = store, wanted, group_name, tell
        self._readers = Readers[Reader[Any]](self._count_damage)
        self._next_search: Deadline | None = None
        self._until_stopped = Deadline(None)
        self.forwarded = self.dead = 0

    def stop(self) -> None:
        """End after the batch in hand, or at once if the broker is away or a queue is stalled.

        It is safe in a signal handler.
        """
        self._until_stopped.expire()
        self._readers.stop()

    def run(self, sink: Sink, *, burst: bool) -> None:
        """Until `stop`, or with `burst` until nothing is ready."""
        readers = self._readers
        with readers, stall_timeout(self._until_stopped):
            try:
                self._retry(lambda: sink.connect(list(readers.by_name())), give_up=burst)
                while not readers.stopped:
                    self._open_new_queues()
                    if found := readers.take(self._receive):
                        source, (reader, batch, drops_oldest) = found
                        with self._store.if_available(source):
                            self._forward(sink, source, reader, batch, drops_oldest)
                    elif burst and not self._may_get_more():
                        return
                    else:
                        readers.wait()
            except (BrokerUnavailable, Stalled):
                if not readers.stopped:  # A wait that `stop` has cut short is no error.
                    raise
            finally:
                for reader in readers.by_name().values():
                    reader.close()  # What it holds goes back.

    def _open_new_queues(self) -> None:
        if self._next_search and self._next_search.left():
            return
        self._store.refresh()  # It closes a deleted queue, and so its reader.
        store, names, known = self._store, [], self._readers.by_name()
        with suppress(NotFound):  # The stream has been deleted, and may be made again.
            names = store.names(self._wanted)
        for name in names:
            if name not in known:
                try:
                    with store.if_available(name):
                        self._readers.add(name, self._open(name))
                except NotFound:
                    # A topic names its partitions before it has made them, or its groups.
                    if not self._next_search or store.kind == "queue":
                        raise
        self._next_search = Deadline(_SEARCH_SECONDS)

    def _open(self, name: str) -> Reader[Any]:
        queue, group_name = self._store.queue(name), self._group_name
        if group_name is None and self._store.kind != "queue":
            queue.add_group(group_name := OWN_GROUP)
        return queue.reader(group_name or DEFAULT_GROUP, retry=_FOR_EVER)

    def _may_get_more(self) -> bool:
        """A killed forwarder's messages take a moment to come back."""
        return bool(self._readers.stalled) or any(
            self._store.queue(name).stats(reader.group).in_flight
            for name, reader in self._readers.by_name().items()
        )

    def _count_damage(self, damage: Corrupt) -> None:
        self._tell(str(damage))
        self.dead += len(damage.positions)

    def _receive(
        self, source: str, reader: Reader[Any]
    ) -> tuple[Reader[Any], Batch[Any], bool] | None:
        # A stall here leaves nothing half done, so the other queues can go on.
        with self._store.if_available(source), stall_timeout(0):
            count, size, options = _BATCH, _BATCH_BYTES, self._store.queue(source).options
            if drops_oldest := options["overflow"] == "drop_oldest":
                # Even for a moment, a writer must find something that it may drop.
                count = min(count, max((options["max_items"] or 2 * count) // 2, 1))
                size = min(size, (options["max_bytes"] or 4 * size) // 4)
            if batch := reader.recv_many(count, max_bytes=size, timeout=0):
                return reader, batch, drops_oldest
        return None

    def _forward(
        self, sink: Sink, source: str, reader: Reader[Any], batch: Batch[Any], drops_oldest: bool
    ) -> None:
        copies = [Copy.of(source, message) for message in batch]
        finish, refused, outage = sink.send(source, copies), None, None
        if not drops_oldest:
            try:
                refused = finish()
            except BrokerUnavailable as error:
                outage = error
        is_released = refused is None
        if refused is None:
            batch.release()
            refused = self._retry(finish, outage=outage)
            batch = self._receive_again(reader, len(copies))
        if refused or is_released:
            answers = {copy.id: refused.get(index) for index, copy in enumerate(copies)}
            self._settle(source, reader.group, batch, answers)
        else:
            batch.ack()
        self.forwarded += len(copies) - len(refused)

    def _receive_again(self, reader: Reader[Any], count: int) -> Batch[Any]:
        """A released batch comes first, unless it has been dropped since."""
        while True:
            try:
                return reader.recv_many(count, max_bytes=_BATCH_BYTES, timeout=0)
            except Corrupt as damage:
                report_or_raise(damage, self._count_damage)
            except Stalled:
                if self._readers.stopped:
                    raise

    def _settle(
        self, source: str, group: str, batch: Batch[Any], answers: Mapping[str, str | None]
    ) -> None:
        """`answers` has the id of each message that was sent, and why it was refused, if it was."""
        place, rest = label(source, group), []
        for message in batch:
            if (id := Copy.of(source, message).id) in answers and not answers[id]:
                message.ack()
            else:
                rest.append((message, answers.get(id)))
        for message, why in rest:
            with suppress(LeaseLost):  # It went back with an earlier one of its key.
                if why:
                    message.reject(why)
                    self.dead += 1
                    self._tell(f"Position {message.position} ({place}) is a dead letter: {why}")
                else:
                    message.release()

    def _retry(
        self, attempt: Callable[[], T], *, give_up: bool = False, outage: Exception | None = None
    ) -> T:
        """Call `attempt` until the broker answers. `outage` is an error that has already come."""
        told, backoff = False, Backoff(0.05, 0.25)
        while True:
            if outage:
                if give_up:
                    raise Error(str(outage))
                if not told:
                    self._tell(f"Waiting: {outage}")
                if self._readers.stopped:
                    raise outage
                told = True
                self._readers.wait_for_wake(backoff.next())
            # A new topic needs its group at once, or its other groups would free its events.
            self._open_new_queues()
            try:
                result = attempt()
            except BrokerUnavailable as error:
                outage = error
            else:
                if told:
                    self._tell("The broker answers again.")
                return result
