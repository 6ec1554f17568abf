"""A bus on JetStream: a queue for each partition, and settings and groups in the bucket."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any

from nats.aio.msg import Msg

from stowq._backend.bus import Settings
from stowq._backend.queue import Place as Start
from stowq._errors import Error
from stowq._native import Retry
from stowq.nats import _loop
from stowq.nats._address import Address
from stowq.nats._errors import Unreachable
from stowq.nats._isolation import Turns
from stowq.nats._link import log
from stowq.nats._outgoing import start_of
from stowq.nats._places import Home, Place
from stowq.nats._queue import Queue
from stowq.nats._reader import Reader
from stowq.nats._roster import Leases, Roster
from stowq.nats._session import Session
from stowq.nats._stream import Stored

_FOR_EVER = Retry(attempts=None)


class Partition(Queue[Any]):
    """It has one reader to a group at a time, so its keys are in order."""

    _stores_keys = True

    def _locate(self, to: Start) -> int:
        """A purge stops at the first unsettled event, so some may be stored below `_floor`."""
        return max(super()._locate(to), self._options().get("_floor") or 0)


class BusStorage:
    orders_keys = False

    def __init__(self, address: Address, create: bool) -> None:
        self._home = Home(address, "bus", create)
        self._turn = _loop.PerProcess[Turns]()
        self.path = str(address)

    def topics(self) -> dict[str, Settings]:
        return (
            self._home.call(lambda at: at.bucket.load(at.key("topics"), dict[str, Settings])) or {}
        )

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        # `change` is the caller's code, and so runs on the caller's thread.
        while True:
            entry = self._home.call(lambda at: at.bucket.read(at.key("topics")))
            topics: dict[str, Settings] = json.loads(entry.body) if entry else {}
            settings = change(topics.get(topic))
            if settings == topics.get(topic) or self._write(topics | {topic: settings}, entry):
                return settings

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Membership:
        loop, place = self._home.live()
        return loop.run(Membership(loop, place, topic, group, member, changed).join())

    def close(self) -> None:
        self._home.close()

    def open_partition(
        self, topic: str, partition: int, *, type: Any, codec: Any, create: bool
    ) -> Partition:
        return Partition._at(
            self._home.below(f"topics/{topic}/{partition}"), type, codec, create=create
        )

    # A `BusStorage` is only ever handed the queues that it opened.

    def set_limits(self, queue: Any, limits: Mapping[str, Any]) -> None:
        queue.configure(**limits)
        if "_floor" in limits:
            queue._call(partial(_purge_below, limits["_floor"]))

    async def store_async(self, queue: Any, prepared: Any, timeout: float | None) -> Sequence[int]:
        return list(await queue._store_async(prepared, timeout))

    def drop_before(self, queue: Any, group: str, position: int) -> int:
        return int(queue._call(lambda session: session.drop_before(group, position)))

    def add_private_group(self, queue: Any, name: str, start: Start) -> None:
        queue._call(lambda session: session.add_private_group(name, start_of(start)))

    def reader(self, queue: Any, group: str, *, retry: Retry | None, keyed: bool) -> Reader[Any]:
        if retry is None or retry.attempts is None:  # No death can make a dead letter.
            return Reader(queue, group, None, retry or _FOR_EVER, True)
        turn = self._turn.get(lambda _: Turns(f"the bus {self.path}"))
        return Reader(queue, group, None, retry, True, turn)

    def _write(self, topics: dict[str, Settings], over: Stored | None) -> bool:
        body, revision = json.dumps(topics).encode(), over.seq if over else 0
        return bool(self._home.call(lambda at: at.bucket.write(at.key("topics"), body, revision)))


async def _purge_below(floor: int, session: Session) -> None:
    if (count := floor - (await session.site.stream.span()).first) > 0:
        await session.upkeep.prune(at_least=count)


class Membership:
    def __init__(
        self,
        loop: _loop.Loop,
        place: Place,
        topic: str,
        group: str,
        member: str,
        changed: Callable[[], None],
    ) -> None:
        key = place.key("members", topic.replace(".", "="), group.replace(".", "="))
        self._loop = loop
        self._link = place.link
        self._roster = Roster(place.bucket, key, place.marker.ack_wait)
        self._roster.on_renewal = self._compare
        self._news = f"stowq-changed.{key}"
        self._member = member
        self._changed = changed
        self._seen: object = None
        self._left = False

    async def join(self) -> Membership:
        await self._link.listen(self._news, self._on_news)
        try:
            await self._roster.enter(self._member)
        except BaseException:
            await self._link.unlisten(self._news, self._on_news)
            raise
        await self._link.send(self._news)
        return self

    def members(self) -> list[str]:
        return list({self._member, *self._loop.run(self._read())})

    def claim(self, partitions: Set[int]) -> Set[int]:
        return self._loop.run(self._claim(partitions), shielded=True)

    def leave(self) -> None:
        if not self._left and self._loop is _loop.current():
            self._left = True
            self._loop.finish(self._leave())

    async def _read(self) -> Leases:
        with suppress(Unreachable):
            await self._roster.read()
        return self._roster.leases

    async def _claim(self, partitions: Set[int]) -> Set[int]:
        def free(leases: Leases) -> list[int]:
            taken = {
                n for name, lease in leases.items() if name != self._member for n in lease.owns
            }
            return sorted(set(partitions) - taken)

        def take(leases: Leases) -> None:
            leases[self._member].owns = free(leases)

        # Through an outage a member keeps what it has, until its lease may have ended.
        with suppress(Unreachable):
            leases, before = await self._roster.read(), self._owned()
            if (
                before != set(free(leases))
                or self._member not in leases
                or not self._roster.is_sure
            ):
                await self._roster.change(take)
                if before - self._owned():
                    await self._link.send(self._news)
        return self._owned() & set(partitions) if self._roster.is_sure else set()

    async def _leave(self) -> None:
        await self._link.unlisten(self._news, self._on_news)
        try:
            if self._link.connected:
                await self._roster.leave(self._member)
                await self._link.send(self._news)
                await self._link.flush()
        except Error as error:
            log.warning("the group learns of a leave only when the lease ends: %s", error)
        finally:
            self._roster.stop()

    def _owned(self) -> set[int]:
        lease = self._roster.leases.get(self._member)
        return set(lease.owns) if lease else set()

    def _compare(self) -> None:
        """A death is announced by nobody, and shows at a renewal."""
        seen = self._roster.is_sure, {name: each.owns for name, each in self._roster.leases.items()}
        if seen != self._seen:
            self._seen = seen
            self._changed()

    async def _on_news(self, _: Msg) -> None:
        self._seen = None
        self._changed()
