"""Draining local queues to a broker: receive a batch, have the broker confirm it, ack it.

A held message cannot be dropped to make room for a new one. So a batch is released as soon as the
broker keeps it waiting, or at once if its queue drops its oldest, and its copies go on being sent.
Then it is received again, and settled by what the broker said. Priorities, tenants and limits may
bring other messages first: those are the next batch, and the confirmed ones are settled in place.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from stowq._admin.growths import Barriers, finish_growths
from stowq._admin.selection import tenant_limits
from stowq._admin.store import DEFAULT_GROUP, Group, Store, label
from stowq._backend.queue import Batch, Message, Reader, Record
from stowq._errors import (
    Closed,
    Corrupt,
    Error,
    LeaseLost,
    NotFound,
    Repartitioned,
    Stalled,
    Unsupported,
)
from stowq._native import Retry
from stowq._os.waiting import Backoff, Deadline, stall_timeout
from stowq._queue.readers import Readers, report_or_raise

T = TypeVar("T")

OWN_GROUP = "forward"
_BATCH = 1000
_BATCH_BYTES = 4 << 20
_SEARCH_SECONDS = 1
# Nothing announces that another member of the group has committed what a barrier waits for.
_BARRIER_SECONDS = 0.1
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
    priority: int
    tenant: str | None
    expires: datetime | None
    position: int

    @classmethod
    def of(cls, source: str, record: Record[Any]) -> Self:
        # The time and the body tell apart the directories of two machines, and an edited message.
        body, key, time = record.raw, record.key, record.timestamp
        digest = sha256(f"{source} {record.position} {time} {key!r} ".encode())
        digest.update(body)
        rest = record.priority, record.tenant, record.expires, record.position
        return cls(digest.hexdigest()[:32], body, record.codec, key, record.headers, time, *rest)


_Held: TypeAlias = list[tuple[Message[Any], Copy]]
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
        self._barriers = Barriers(store)
        self._outdated: set[str] = set()
        """The partitions whose readers have found that their topic has grown."""
        self._next_search: Deadline | None = None
        self._until_stopped = Deadline(None)
        self._refusals: dict[str, str] = {}
        """Why the broker refused each message that has not been received again since, by id."""
        self._new_groups: list[Group] = []
        self.forwarded = self.dead = 0

    def stop(self) -> None:
        """End after the batch in hand, or at once if the broker is away or a queue is stalled.

        It is safe in a signal handler.
        """
        self._until_stopped.expire()
        self._readers.stop()

    def run(self, sink: Sink, *, burst: bool) -> None:
        """Until `stop`, or the end of a complete queue, or with `burst` until nothing is ready."""
        try:
            self._drain(sink, burst=burst)
        except Exception:
            if not (self.forwarded or self.dead):
                self._remove_new_groups()
            raise

    def _remove_new_groups(self) -> None:
        """A group that nobody drains keeps every later message for ever."""
        for group in self._new_groups:
            with suppress(Error, OSError), stall_timeout(0):
                stats = group.stats()  # Another process may have begun to use it.
                if not (stats.acked or stats.dead_lettered or stats.in_flight or stats.paused):
                    group.queue.remove_group(group.name)

    def _drain(self, sink: Sink, *, burst: bool) -> None:
        readers = self._readers
        with readers, self._barriers, stall_timeout(self._until_stopped):
            try:
                self._retry(lambda: sink.connect(list(readers.by_name())), give_up=burst)
                while not readers.stopped:
                    self._open_new_queues()
                    if found := readers.take(self._receive):
                        source, (reader, batch, drops_oldest) = found
                        with self._store.if_available(source):
                            self._forward(sink, source, reader, batch, drops_oldest)
                    elif self._outdated or (self._barriers.any_closed and self._bound_readers()):
                        continue
                    elif self._is_finished(burst):
                        return
                    else:
                        readers.wait(_BARRIER_SECONDS if self._barriers.any_closed else None)
            except (BrokerUnavailable, Stalled):
                if not readers.stopped:  # A wait that `stop` has cut short is no error.
                    raise
            finally:
                for reader in readers.by_name().values():
                    reader.close()  # What it holds goes back.

    def _open_new_queues(self) -> None:
        if self._next_search and self._next_search.left() and not self._outdated:
            return
        self._store.refresh()  # It closes a deleted queue, and so its reader.
        finish_growths(self._store, self._names(), self._outdated)
        self._outdated = set()
        store, known = self._store, self._readers.by_name()
        for name in self._names():
            if name not in known:
                try:
                    with store.if_available(name):
                        self._readers.add(name, self._open(name))
                except NotFound:
                    # A topic names its partitions before it has made them, or its groups.
                    if not self._next_search or store.kind == "queue":
                        raise
        self._bound_readers()
        self._next_search = Deadline(_SEARCH_SECONDS)

    def _names(self) -> list[str]:
        with suppress(NotFound):  # The stream has been deleted, and may be made again.
            return self._store.names(self._wanted)
        return []

    def _bound_readers(self) -> bool:
        """True if any may read further now. One partition alone has no others to wait for."""
        return "/" not in (self._wanted or "") and self._barriers.bound(self._readers.by_name())

    def _open(self, name: str) -> Reader[Any]:
        queue, group_name = self._store.queue(name), self._group_name
        if group_name is None and self._store.kind != "queue":
            group_name = OWN_GROUP
        if group_name and group_name not in self._store.group_names(name):
            self._new_groups.append(Group(name, group_name, self._store))
            if self._group_name is None:
                queue.add_group(group_name)
        return queue.reader(group_name or DEFAULT_GROUP, retry=_FOR_EVER)

    def _is_finished(self, burst: bool) -> bool:
        if self._readers.have_ended and self._store.kind == "queue":
            return True
        return burst and not self._may_get_more()

    def _may_get_more(self) -> bool:
        """A killed forwarder's messages take a moment to come back, and a rate holds some back."""
        if self._readers.stalled:
            return True
        for name, reader in self._readers.by_name().items():
            with self._store.if_available(name):
                stats = (group := Group(name, reader.group, self._store)).stats()
                is_waiting = stats.ready and not stats.paused
                if stats.in_flight or (is_waiting and tenant_limits(group).rate):
                    return True
        return False

    def _count_damage(self, damage: Corrupt) -> None:
        self._tell(str(damage))
        self.dead += len(damage.positions)

    def _bounds(self, source: str) -> tuple[int, int, bool]:
        """The most messages and bytes in a batch, and whether the queue drops its oldest."""
        count, size, options = _BATCH, _BATCH_BYTES, self._store.queue(source).options
        if drops_oldest := options["overflow"] == "drop_oldest":
            # Even for a moment, a writer must find something that it may drop.
            count = min(count, max((options["max_items"] or 2 * count) // 2, 1))
            size = min(size, (options["max_bytes"] or 4 * size) // 4)
        return count, size, drops_oldest

    def _receive(
        self, source: str, reader: Reader[Any]
    ) -> tuple[Reader[Any], Batch[Any], bool] | None:
        # A stall here leaves nothing half done, so the other queues can go on.
        with self._store.if_available(source), stall_timeout(0):
            count, size, drops_oldest = self._bounds(source)
            try:
                if batch := reader.recv_many(count, max_bytes=size, timeout=0):
                    return reader, batch, drops_oldest
            except Repartitioned:
                self._outdated.add(source)
        return None

    def _forward(
        self, sink: Sink, source: str, reader: Reader[Any], batch: Batch[Any], drops_oldest: bool
    ) -> None:
        place, held = label(source, reader.group), _with_copies(source, batch)
        if self._refusals:
            held = self._settle(place, held, set())
        while held:
            copies = [copy for _, copy in held]
            finish, refused, outage = sink.send(source, copies), None, None
            if not drops_oldest:
                try:
                    refused = finish()
                except BrokerUnavailable as error:
                    outage = error
            if is_released := refused is None:
                batch.release()
            if refused is None:
                refused = self._retry(finish, outage=outage)
            self.forwarded += len(copies) - len(refused)
            if not (refused or is_released):
                batch.ack()
                return
            self._refusals |= {copies[index].id: why for index, why in refused.items()}
            confirmed = {c.id: m.position for m, c in held if c.id not in self._refusals}
            if is_released:
                if (again := self._receive_again(source, reader, len(copies))) is not None:
                    batch = again
                held = _with_copies(source, again or ())
            unseen = confirmed.keys() - {copy.id for _, copy in held}
            held = self._settle(place, held, confirmed.keys())
            for position in sorted(confirmed[id] for id in unseen):
                self._store.queue(source).cancel(position, group=reader.group)
            # The rest is sent at once, since giving it back would cost its tenants their turns.
            # But a topic's other partitions must get theirs.
            if held and (self._readers.stopped or self._store.kind != "queue"):
                batch.release()
                return

    def _receive_again(self, source: str, reader: Reader[Any], count: int) -> Batch[Any] | None:
        """In a plain queue a released batch comes first, unless it has been dropped since."""
        while True:
            try:
                return reader.recv_many(count, max_bytes=self._bounds(source)[1], timeout=0)
            except Corrupt as damage:
                report_or_raise(damage, self._count_damage)
            except Repartitioned:
                self._outdated.add(source)
                self._open_new_queues()
            except Stalled:
                if self._readers.stopped:
                    raise
            except Closed:
                if reader.closed:
                    raise
                return None

    def _settle(self, place: str, held: _Held, confirmed: Container[str]) -> _Held:
        """Settle those that the broker has answered. Returns the others that are still held."""
        rest: _Held = []
        for message, copy in held:
            if copy.id in confirmed:
                message.ack()
            else:
                rest.append((message, copy))
        if not any(copy.id in self._refusals for _, copy in rest):
            return rest
        for message, copy in rest:
            with suppress(LeaseLost):  # It went back with an earlier one of its key.
                if why := self._refusals.get(copy.id):
                    message.reject(why)
                    del self._refusals[copy.id]
                    self.dead += 1
                    self._tell(f"Position {message.position} ({place}) is a dead letter: {why}")
                else:
                    message.release()
        return []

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


def _with_copies(source: str, messages: Iterable[Message[Any]]) -> _Held:
    return [(message, Copy.of(source, message)) for message in messages]
