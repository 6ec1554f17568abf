"""Forwarding to NATS: a queue to a queue, and a topic to a topic, partition by partition.

A topic there cannot grow. What was placed among another number of partitions is placed anew.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from stowq import nats
from stowq._admin.forward import BrokerUnavailable, Copy, Finish
from stowq._admin.growths import index_of, topic_of
from stowq._admin.store import Store
from stowq._backend.bus import Settings
from stowq._backend.front.arguments import Attributes, microseconds
from stowq._errors import DiskFull, Full, NotFound, TooLarge, Unsupported
from stowq.bus import Bus
from stowq.bus._layout import GROWTHS, Layout
from stowq.bus._routing import BUILT_IN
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
        self._counts: dict[str, int] = {}
        """How many partitions each topic has there."""

    def connect(self, sources: Sequence[str]) -> None:
        with _waiting_out_outages():
            if self._as_topics is None:
                self._as_topics = kind(self._url) != "queue"
            for source in sources:
                self._queue(self._own_place(source, self._settings(source)))

    def send(self, source: str, copies: Sequence[Copy]) -> Finish:
        messages = list(map(_outgoing, copies))
        refused: dict[int, str] = {}
        settings = self._settings(source)

        def finish() -> dict[int, str]:
            with _waiting_out_outages():
                try:
                    for place, indexes in self._by_place(source, settings, copies).items():
                        _store(self._queue(place), {n: messages[n] for n in indexes}, refused)
                except NotFound as error:
                    # The broker has come back empty, and what it had confirmed is gone too.
                    self.close()
                    for message in messages:
                        message.position = 0
                    raise BrokerUnavailable(f"{error}, so it is made again") from error
            return refused

        return finish

    def close(self) -> None:
        self._counts.clear()
        while self._queues:
            self._queues.popitem()[1].close()

    def _queue(self, place: str) -> nats.Queue[Any]:
        """The partition of that name, or for "" the URL's queue, which is made if it is missing."""
        if place not in self._queues:
            url = url_below(self._url, f"topics/{place}") if place else self._url
            self._queues[place] = nats.Queue(url, create=not place)
        return self._queues[place]

    def _settings(self, source: str) -> Settings:
        return self._store.topics.get(topic_of(source), {})

    def _own_place(self, source: str, settings: Settings) -> str:
        if not self._as_topics:
            return ""
        topic = topic_of(source)
        return f"{topic}/{index_of(source) % self._count(topic, settings)}"

    def _by_place(
        self, source: str, settings: Settings, copies: Sequence[Copy]
    ) -> Mapping[str, Sequence[int]]:
        """The indexes of the copies that go to each queue."""
        own, topic = self._own_place(source, settings), topic_of(source)
        if not (own and settings.get(GROWTHS)):
            return {own: range(len(copies))}
        layout, count, index = Layout.of(settings), self._count(topic, settings), index_of(source)
        counts = [*map(len, layout.growths), layout.partitions]
        places: dict[str, list[int]] = {}
        for number, copy in enumerate(copies):
            place = own
            if copy.key is not None and counts[layout.generation(index, copy.position)] != count:
                if (partitioner := BUILT_IN.get(settings["partitioner"])) is None:
                    raise Unsupported(
                        f"topic {topic!r} has a partitioner of your own and has been given more "
                        "partitions, so forward cannot keep its keys together in a topic on NATS: "
                        "forward it to a queue or to Kafka, or publish it again from Python"
                    )
                place = f"{topic}/{partitioner(copy.key, count)}"
            places.setdefault(place, []).append(number)
        return places

    def _count(self, topic: str, settings: Settings) -> int:
        """The topic is made with the local one's partitions and partitioner, so keys stay put."""
        if topic not in self._counts:
            count, partitioner = settings["partitions"], settings["partitioner"]
            partitioner = _unused if partitioner == "custom" else partitioner
            with Bus(self._url) as there:
                made = there._catalog.topics().get(topic, {}).get("partitions")
                if made and made in map(len, settings.get(GROWTHS, ())):
                    count = made
                there.topic(topic, partitions=count, partitioner=partitioner)
            self._counts[topic] = count
        return self._counts[topic]


def _store(queue: nats.Queue[Any], messages: dict[int, Outgoing], refused: dict[int, str]) -> None:
    """Store those that have no position yet, and add to `refused` those that are too large."""
    session, unsent = queue._inner.get(), []
    if not session.storage.connection.connected:
        raise nats.Unreachable(f"lost the connection to {session.storage.connection.servers}")
    for index, message in messages.items():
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
    raise AssertionError("forward places the events itself")
