"""A bus on JetStream: a queue for each partition, and settings and groups in the bucket."""

import asyncio
import json
from collections.abc import Callable, Mapping, Set
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Self, TypeVar

from nats.aio.msg import Msg

from stowq._backend.bus import BACKSTOP, ID, Deleted, Settings, unique_name
from stowq._backend.front.handles import Reader
from stowq._errors import Error, Unsupported
from stowq._native import Retry
from stowq._os.fork import after_fork
from stowq._os.loops import on_callers_side
from stowq.nats._client import loop
from stowq.nats._client.address import Address
from stowq.nats._client.connection import Unreachable
from stowq.nats._client.loop import log
from stowq.nats._client.namespace import Leases, LeaseTable, Namespace, open_namespace
from stowq.nats._client.stream import Stored
from stowq.nats._queue.deliveries import FOR_EVER
from stowq.nats._queue.fetcher import ReaderOptions
from stowq.nats._queue.holds import BusQuarantine
from stowq.nats._queue.queue import Queue
from stowq.nats._queue.reader import ReaderBackend
from stowq.nats._queue.removal import delete_queue, purge_keys
from stowq.nats._queue.storage import check_options

R = TypeVar("R")

# No topic can have this name.
_NOTES = "_"


class StoredCatalog:
    """The key "topics": their settings, and what deletions have left to note.

    A handle finds its streams by name. So once a bus has deleted a topic, each new one has its
    streams in a place that is named by its id too.
    """

    def __init__(self, entry: Stored | None) -> None:
        self.topics: dict[str, Settings] = json.loads(entry.body) if entry else {}
        notes = self.topics.pop(_NOTES, {})
        self.has_deleted = bool(notes)
        self.places: dict[str, str] = notes.get("places", {})
        """By topic, where that is not its name."""
        self.deleted: dict[str, str] = notes.get("deleted", {})
        """The places that are yet to be swept, each with its topic's `unique_name`."""

    def place_of(self, topic: str, id: str | None) -> str | None:
        is_there = topic in self.topics and self.topics[topic].get(ID) == id
        return self.places.get(topic, topic) if is_there else None

    def forget(self, place: str) -> None:
        self.deleted.pop(place, None)

    def encoded(self) -> bytes:
        notes = {_NOTES: {"places": self.places, "deleted": self.deleted}}
        return json.dumps(self.topics | notes if self.has_deleted else self.topics).encode()


class Membership:
    """A lease in the group's table, which lists the partitions that the member owns."""

    def __init__(
        self, namespace: Namespace, key: str, member: str, changed: Callable[[], object]
    ) -> None:
        self._process = loop.this_process()
        self._connection = namespace.connection
        self._leases = Leases(namespace, key)
        self._leases.on_renewal = self._compare
        self._changed_subject = f"stowq-changed.{key}"
        self._member = member
        self._changed = changed
        self._seen: object = None
        self._left = False

    async def join(self) -> Self:
        await self._connection.subscribe(self._changed_subject, self._on_changed)
        try:
            await self._leases.acquire(self._member)
        except BaseException:
            await self._connection.unsubscribe(self._changed_subject, self._on_changed)
            raise
        await self._connection.send(self._changed_subject)
        return self

    def members(self) -> list[str]:
        with suppress(Unreachable):
            loop.run(self._leases.read())
        return list({self._member, *self._leases.live})

    def claim(self, partitions: Set[int]) -> Set[int]:
        return loop.run(self._claim(partitions), shielded=True)

    def leave(self) -> None:
        if not self._left and self._process is loop.this_process():
            self._left = True
            loop.finish(self._leave())

    async def _claim(self, partitions: Set[int]) -> Set[int]:
        def free(leases: LeaseTable) -> list[int]:
            others = (lease for name, lease in leases.items() if name != self._member)
            taken = {partition for lease in others for partition in lease.owns}
            return sorted(set(partitions) - taken)

        def take(leases: LeaseTable) -> None:
            leases[self._member].owns = free(leases)

        # Through an outage a member keeps what it has, until its lease may have ended.
        with suppress(Unreachable):
            leases, before = await self._leases.read(), self._owned()
            has_lease = self._member in leases and self._leases.is_valid
            if not has_lease or before != set(free(leases)):
                await self._leases.change(take)
                if before - self._owned():
                    await self._connection.send(self._changed_subject)
        return self._owned() & set(partitions) if self._leases.is_valid else set()

    async def _leave(self) -> None:
        await self._connection.unsubscribe(self._changed_subject, self._on_changed)
        try:
            if self._connection.connected:
                await self._leases.release(self._member)
                await self._connection.send(self._changed_subject)
                await self._connection.flush()
        except Error as error:
            log.warning("the group learns of a leave only when the lease ends: %s", error)
        finally:
            self._leases.stop()

    def _owned(self) -> set[int]:
        lease = self._leases.live.get(self._member)
        return set(lease.owns) if lease else set()

    def _compare(self) -> None:
        """Nobody announces a member's death, so each renewal looks for changes in the table."""
        seen = self._leases.is_valid, {name: each.owns for name, each in self._leases.live.items()}
        if seen != self._seen:
            self._seen = seen
            self._changed()

    async def _on_changed(self, _: Msg) -> None:
        self._seen = None
        self._changed()


class Watch:
    """Hears of changed settings. An announcement can be lost, so it also looks now and then."""

    def __init__(self, namespace: Namespace, changed: Callable[[], object]) -> None:
        self._process = loop.this_process()
        self._namespace = namespace
        self._changed = changed
        self._backstop: asyncio.Task[None] | None = None

    async def start(self) -> Self:
        await self._namespace.connection.subscribe(_subject(self._namespace), self._on_changed)
        self._backstop = loop.spawn(self._keep_looking())
        return self

    def stop(self) -> None:
        if self._process is loop.this_process():
            loop.finish(self._stop())

    async def _stop(self) -> None:
        backstop, self._backstop = self._backstop, None
        if backstop is not None:
            backstop.cancel()
            subject = _subject(self._namespace)
            await self._namespace.connection.unsubscribe(subject, self._on_changed)

    async def _keep_looking(self) -> None:
        seen = None
        await asyncio.sleep(BACKSTOP)
        while not self._namespace.closed:
            with suppress(Error):
                if (entry := await self._namespace.read("topics")) and entry.seq != seen:
                    seen = entry.seq
                    self._changed()
            await asyncio.sleep(BACKSTOP)

    async def _on_changed(self, _: Msg) -> None:
        self._changed()


class BusStorage:
    orders_keys = False

    def __init__(self, address: Address, create: bool) -> None:
        self._namespace = open_namespace(address, "bus", create=create)
        self.path = str(address)
        self._reset_quarantine()
        after_fork(self._reset_quarantine)

    def topics(self) -> dict[str, Settings]:
        return self._namespace.call(read_catalog).topics

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        def edit(catalog: StoredCatalog) -> Settings:
            settings = change(stored := catalog.topics.get(topic))
            if stored is None and catalog.has_deleted:
                catalog.places[topic] = unique_name(topic, settings.get(ID))
            catalog.topics[topic] = settings
            return settings

        return self._edit(edit)

    def _edit(self, edit: Callable[[StoredCatalog], R]) -> R:
        # `edit` may run the caller's code, and so runs on the caller's thread.
        namespace = self._namespace.get()
        while True:
            catalog = StoredCatalog(entry := loop.run(namespace.read("topics")))
            before, result = catalog.encoded(), edit(catalog)
            if (body := catalog.encoded()) == before or loop.run(_store(namespace, body, entry)):
                return result

    def delete_topic(self, topic: str) -> bool:
        def edit(catalog: StoredCatalog) -> bool:
            if (settings := catalog.topics.pop(topic, None)) is not None:
                place = catalog.places.pop(topic, topic)
                catalog.deleted[place] = unique_name(topic, settings.get(ID))
                catalog.has_deleted = True
            return settings is not None

        return self._edit(edit)

    def sweep(self, *, wait: bool) -> None:
        with nullcontext() if wait else suppress(Error):
            for place, name in self._namespace.call(read_catalog).deleted.items():
                loop.run(_remove(self._namespace.get(), place, name))
                self._edit(partial(StoredCatalog.forget, place=place))

    def watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        return loop.run(Watch(self._namespace.get(), on_callers_side(changed)).start()).stop

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Membership:
        namespace = self._namespace.get()
        key = namespace.key("members", topic.replace(".", "="), group.replace(".", "="))
        return loop.run(Membership(namespace, key, member, on_callers_side(changed)).join())

    def close(self) -> None:
        self._namespace.close()

    def open_partition(
        self, topic: str, id: str | None, partition: int, *, type: Any, codec: Any, create: bool
    ) -> Queue[Any]:
        namespace = self._namespace.get()
        if (place := loop.run(read_catalog(namespace)).place_of(topic, id)) is None:
            raise Deleted.topic(topic)
        address = namespace.below(f"topics/{place}/{partition}")
        queue: Queue[Any] | None = None
        try:
            queue = Queue._at(address, type, codec, takes_keys=True, create=create)
        finally:
            may_be_gone = create or queue is None
            if may_be_gone and loop.run(read_catalog(namespace)).place_of(topic, id) is None:
                loop.run(delete_queue(namespace, address))  # It may have come after the sweep.
                raise Deleted.topic(topic) from None
        return queue

    def check_limits(self, limits: Mapping[str, Any]) -> None:
        if "_compact" in limits:
            raise Unsupported(
                "compact=True is not offered on NATS, since JetStream would drop a key's older "
                "events before every group had them: use a bus in a directory"
            )
        check_options(limits)

    # A `BusStorage` is only ever handed the queues that it opened.

    def set_limits(self, queue: Any, limits: Mapping[str, Any]) -> None:
        queue.configure(**limits)
        if "_floor" in limits:
            queue._inner.purge_below(limits["_floor"])

    def reader(self, queue: Any, group: str, *, retry: Retry | None, keyed: bool) -> Reader[Any]:
        # With endless attempts no death can make a dead letter, so there is no need of quarantine.
        quarantine = self._quarantine if retry and retry.attempts else None
        options = ReaderOptions(retry or FOR_EVER, ordered=True, quarantine=quarantine)
        return Reader(ReaderBackend(queue._inner, queue._inner.encoder, group, options), group)

    def _reset_quarantine(self) -> None:
        self._quarantine = BusQuarantine(f"the bus {self.path}")


def _subject(namespace: Namespace) -> str:
    return f"stowq-changed.{namespace.key('topics')}"


async def _store(namespace: Namespace, body: bytes, over: Stored | None) -> bool:
    if is_stored := await namespace.write(body, over, "topics"):
        await namespace.connection.send(_subject(namespace))
        with suppress(Unreachable):
            await namespace.connection.flush()
    return is_stored


async def read_catalog(namespace: Namespace) -> StoredCatalog:
    return StoredCatalog(await namespace.read("topics"))


async def _remove(namespace: Namespace, place: str, name: str) -> None:
    for relative in await namespace.inner_queues():
        if relative.startswith(f"topics/{place}/"):
            await delete_queue(namespace, namespace.below(relative))
    await purge_keys(namespace, namespace.key("members", name.replace(".", "="), ">"))


async def partitions_of(namespace: Namespace) -> dict[str, str]:
    """Where each partition that exists is, by "topics/TOPIC/N"."""
    found = await namespace.inner_queues()
    catalog = await read_catalog(namespace)
    topic_at = {catalog.places.get(topic, topic): topic for topic in catalog.topics}
    places = {}
    for relative in found:
        place, _, index = relative.removeprefix("topics/").partition("/")
        if place in topic_at:
            places[f"topics/{topic_at[place]}/{index}"] = relative
    return places
