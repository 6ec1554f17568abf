"""A bus on JetStream: a queue for each partition, and settings and groups in the bucket."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg

from stowq._backend.bus import Settings
from stowq._backend.front.handles import Reader
from stowq._backend.queue import Place as Start
from stowq._errors import Error
from stowq._native import Retry
from stowq._os.fork import after_fork
from stowq._os.loops import on_callers_side
from stowq.nats import _loop
from stowq.nats._address import Address
from stowq.nats._errors import Unreachable
from stowq.nats._isolation import Turns
from stowq.nats._loop import log
from stowq.nats._places import Place, open_place
from stowq.nats._queue import Queue
from stowq.nats._roster import Leases, Roster
from stowq.nats._stream import Stored

_FOR_EVER = Retry(attempts=None)


class BusStorage:
    orders_keys = False

    def __init__(self, address: Address, create: bool) -> None:
        self._home = open_place(address, "bus", create=create)
        self.path = str(address)
        self._reset_quarantine()
        after_fork(self._reset_quarantine)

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
        notify = on_callers_side(changed)
        return self._home.call(lambda at: Membership(at, topic, group, member, notify).join())

    def close(self) -> None:
        self._home.close()

    def open_partition(
        self, topic: str, partition: int, *, type: Any, codec: Any, create: bool
    ) -> Queue[Any]:
        address = self._home.get().below(f"topics/{topic}/{partition}")
        return Queue._at(address, type, codec, takes_keys=True, create=create)

    # A `BusStorage` is only ever handed the queues that it opened.

    def set_limits(self, queue: Any, limits: Mapping[str, Any]) -> None:
        queue.configure(**limits)
        if "_floor" in limits:
            queue._inner.purge_below(limits["_floor"])

    async def store_async(self, queue: Any, prepared: Any, timeout: float | None) -> Sequence[int]:
        return list(await queue._inner.store_async(prepared, timeout))

    def drop_before(self, queue: Any, group: str, position: int) -> int:
        return int(queue._inner.drop_before(position, group))

    def add_private_group(self, queue: Any, name: str, start: Start) -> None:
        queue._inner.add_private_group(name, start)

    def reader(self, queue: Any, group: str, *, retry: Retry | None, keyed: bool) -> Reader[Any]:
        # With endless attempts no death can make a dead letter, so there is no need of quarantine.
        turn = self._turn if retry and retry.attempts else None
        return Reader(queue._inner.ordered_reader(group, retry or _FOR_EVER, turn), group)

    def _reset_quarantine(self) -> None:
        self._turn = Turns(f"the bus {self.path}")

    def _write(self, topics: dict[str, Settings], over: Stored | None) -> bool:
        body, revision = json.dumps(topics).encode(), over.seq if over else 0
        return bool(self._home.call(lambda at: at.bucket.write(at.key("topics"), body, revision)))


class Membership:
    def __init__(
        self, place: Place, topic: str, group: str, member: str, changed: Callable[[], object]
    ) -> None:
        key = place.key("members", topic.replace(".", "="), group.replace(".", "="))
        self._process = _loop.this_process()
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
        return list({self._member, *_loop.run(self._read())})

    def claim(self, partitions: Set[int]) -> Set[int]:
        return _loop.run(self._claim(partitions), shielded=True)

    def leave(self) -> None:
        if not self._left and self._process is _loop.this_process():
            self._left = True
            _loop.finish(self._leave())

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
