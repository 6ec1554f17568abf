"""One handle on a queue, on the loop: the calls that span several of its parts."""

import asyncio
from array import array
from collections import deque
from collections.abc import Sequence, Set
from contextlib import AsyncExitStack
from typing import Self
from weakref import WeakSet

from stowq._errors import Closed
from stowq._units import Place
from stowq.nats._client.address import Address
from stowq.nats._client.connection import RETRY_SECONDS
from stowq.nats._client.loop import spawn
from stowq.nats._client.pulls import Scan
from stowq.nats._queue.fetcher import Fetcher, ReaderOptions
from stowq.nats._queue.gc import GarbageCollector
from stowq.nats._queue.groups import Groups
from stowq.nats._queue.storage import Options, Storage, check_group_name, check_options
from stowq.nats._queue.wire import Outgoing
from stowq.nats._queue.writer import Writer


class Session:
    """All that one handle on a queue has on the loop. A forked child opens its own."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.groups = Groups(storage)
        self.collector = GarbageCollector(self.groups)
        self.writer = Writer(self.groups, self.collector)
        self.appended: deque[Outgoing] = deque()
        """Callers add to it on their own threads."""
        self._flushed = array("q")
        """The positions of what was appended and is stored, until a commit returns them."""
        self._closing: asyncio.Task[None] | None = None
        self._committing = asyncio.Lock()
        self._fetchers: WeakSet[Fetcher] = WeakSet()
        self._has_read = False
        self._collecting = spawn(self.collector.run())

    @classmethod
    async def open(
        cls, address: Address, options: Options, create: bool = False, groups: Sequence[str] = ()
    ) -> Self:
        session = cls(await Storage.open(address, options, create))
        try:
            for name in groups:
                await session.add_group(name, "earliest")
        except BaseException:
            await session.close()
            raise
        return session

    async def store(self, messages: Sequence[Outgoing], timeout: float | None) -> list[int]:
        """Commit what was appended, and then store `messages`."""
        if self.has_uncommitted:
            await self.commit(timeout)
        await self.writer.store(messages, timeout)
        return [message.position for message in messages]

    @property
    def has_uncommitted(self) -> bool:
        return bool(self.appended or self._flushed)

    async def flush(self, timeout: float | None) -> None:
        async with self._committing:
            try:
                await self.writer.store(list(self.appended.copy()), timeout)
            finally:
                while self.appended and self.appended[0].position:
                    self._flushed.append(self.appended.popleft().position)

    async def commit(self, timeout: float | None) -> Sequence[int]:
        await self.flush(timeout)
        positions, self._flushed = self._flushed, array("q")
        return positions.tolist()

    async def sync(self, timeout: float | None) -> None:
        await self.store((), timeout)
        await self.collector.collect()

    async def set_completed(self, completed: bool) -> None:
        if completed:
            await self.commit(None)
        await self.storage.set_completed(completed)

    async def group_names(self) -> list[str]:
        await self.collector.remove_orphans()
        return sorted(self.storage.manifest.groups)

    async def configure(self, options: Options) -> None:
        check_options(options)
        # What the old limits have dropped must not come back with the new ones.
        await self.storage.refresh()
        await self.collector.expire()
        await self.collector.forget_dropped()
        await self.storage.configure(options)
        for ledger in await self.groups.all():
            await ledger.enforce_max_dead()

    async def locate(self, start: Place) -> int:
        await self.collector.forget_dropped()
        return await self.storage.locate(start)

    async def add_group(self, name: str, start: Place) -> None:
        check_group_name(name)
        if name not in (await self.storage.refresh()).groups:
            await self.collector.forget_dropped()
        await self.groups.add(name, start)

    async def seek(self, group: str, to: Place) -> None:
        await self.collector.forget_dropped()
        await self.groups.seek(group, to)

    async def add_private_group(self, name: str, start: Place) -> None:
        await self.collector.owners.acquire(name)
        await self.groups.add(name, start, private=True)

    async def remove_group(self, name: str) -> None:
        await self.groups.remove(name)
        if name in self.collector.owners.ours:
            await self.collector.owners.release(name)

    async def drop_before(self, position: int, group: str = "default") -> int:
        """Make `group` skip what waits below `position`. Returns how many that was."""
        counts = await self.groups.stats_of(group)
        count = max(position - 1 - counts.consumer.cursor, 0)
        count += sum(at < position and at <= counts.consumer.cursor for at in counts.waiting)
        return await self.collector.drop(counts, count, position)

    async def purge_below(self, floor: int) -> None:
        """Purge what is settled below `floor`, whatever would keep it."""
        if (count := floor - (await self.storage.stream.span()).first) > 0:
            await self.collector.prune(at_least=count)

    async def open_fetcher(self, group: str, options: ReaderOptions) -> Fetcher:
        fetcher = Fetcher(self.groups, await self.groups.for_reader(group), options)
        if self._closing:
            raise Closed(f"the queue {self.storage.address} is closed")
        await fetcher.open()
        self._fetchers.add(fetcher)
        self._has_read = True
        return fetcher

    async def expire_held(self, group: str, positions: Set[int]) -> int:
        """Settle those of the expired messages at `positions` that this handle's readers hold."""
        count = 0
        for holds in [fetcher.holds for fetcher in self._fetchers]:
            held = (holds.held[at] for at in positions & holds.held.keys())
            count += await holds.expire(
                [d for d in held if d.ledger.name == group and d.is_expired]
            )
        return count

    async def open_scan(self) -> Scan:
        return Scan(self.storage.stream, self.storage.all_subjects, 1)

    async def close(self) -> None:
        """Every call has the outcome of the first, so that none returns over a lost write."""
        self._closing = self._closing or spawn(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        self.writer.closing = True
        self.storage.changed.notify()
        self._collecting.cancel()
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self.storage.close)
            steps.callback(self.collector.owners.stop)
            if self._has_read or self.storage.limits.drops_oldest:
                steps.push_async_callback(self.collector.before_closing)
            for fetcher in list(self._fetchers):
                steps.push_async_callback(fetcher.close)
            while self.appended:
                await self.store((), RETRY_SECONDS)
