"""Forwarding to NATS: a queue to a queue, and a topic to a topic, partition by partition."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stowq import nats
from stowq._admin.forward import BrokerUnavailable, Copy, Finish
from stowq._admin.store import Store
from stowq._backend.front.arguments import Attributes, microseconds
from stowq._errors import DiskFull, Full, NotFound, TooLarge
from stowq.bus import Bus
from stowq.nats._client.address import url_below
from stowq.nats._queue.wire import TENANT, TIME, Outgoing, outgoing
from stowq.nats._remote import kind

# How long one try lasts, and so how soon an outage is reported and a signal is heeded.
_TRY = 2


class NatsSink:
    """A bus's topics become topics, unless the URL names a queue."""

    def __init__(self, url: str, store: Store) -> None:
        self._url = url
        self._store = store
        self._as_topics = None if store.kind == "bus" else False
        self._queues: dict[str, nats.Queue[Any]] = {}

    def connect(self, sources: Sequence[str]) -> None:
        with _waiting_out_outages():
            if self._as_topics is None:
                self._as_topics = kind(self._url) != "queue"
            for source in sources:
                self._queue(source)

    def send(self, source: str, copies: Sequence[Copy]) -> Finish:
        messages = list(map(_outgoing, copies))
        refused: dict[int, str] = {}

        def finish() -> dict[int, str]:
            with _waiting_out_outages():
                try:
                    _store(self._queue(source), messages, refused)
                except NotFound as error:
                    # The broker has come back empty, and what it had confirmed is gone too.
                    self.close()
                    for message in messages:
                        message.position = 0
                    raise BrokerUnavailable(f"{error}, so it is made again") from error
            return refused

        return finish

    def close(self) -> None:
        while self._queues:
            self._queues.popitem()[1].close()

    def _queue(self, source: str) -> nats.Queue[Any]:
        """Where `source` goes, which is made if it is missing."""
        name = source if self._as_topics else ""
        if name not in self._queues:
            self._queues[name] = self._partition(source) if name else nats.Queue(self._url)
        return self._queues[name]

    def _partition(self, source: str) -> nats.Queue[Any]:
        topic = source.partition("/")[0]
        if not any(name.partition("/")[0] == topic for name in self._queues):
            # It gets the partitions and the partitioner of the local topic, so that keys stay put.
            with Bus(self._store.location, create=False) as here:
                options = here.topic(topic).options
            partitioner: Any = _unused if options.partitioner == "custom" else options.partitioner
            with Bus(self._url) as there:
                there.topic(topic, partitions=options.partitions, partitioner=partitioner)
        return nats.Queue(url_below(self._url, f"topics/{source}"), create=False)


def _store(queue: nats.Queue[Any], messages: list[Outgoing], refused: dict[int, str]) -> None:
    """Store those that have no position yet, and add to `refused` those that are too large."""
    session, unsent = queue._inner.get(), []
    if not session.storage.connection.connected:
        raise nats.Unreachable(f"lost the connection to {session.storage.connection.servers}")
    for index, message in enumerate(messages):
        if message.position or index in refused:
            continue
        try:
            try:
                session.writer.check_size(message)
            except TooLarge:
                # There a tenant is only a label, which must not cost a message its place.
                message.headers.pop(TENANT, None)
                session.writer.check_size(message)
            unsent.append(message)
        except TooLarge as error:
            refused[index] = str(error)
    queue._inner.store(unsent, _TRY)


def _outgoing(copy: Copy) -> Outgoing:
    expires = microseconds(copy.expires) if copy.expires else None
    selection = copy.priority, copy.tenant, expires
    attributes = Attributes(copy.key, copy.headers, None, copy.id, *selection)
    message = outgoing(copy.codec, copy.body, attributes)
    message.headers[TIME] = str(microseconds(copy.time))
    return message


@contextmanager
def _waiting_out_outages() -> Iterator[None]:
    try:
        yield
    except (nats.Unreachable, nats.ServerError, DiskFull, Full) as error:
        raise BrokerUnavailable(str(error)) from error


def _unused(*_: object) -> int:
    raise AssertionError("a forwarded event keeps its partition")
