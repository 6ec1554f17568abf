"""All that one handle on a queue has on the loop. A forked child opens its own."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from weakref import WeakSet

from stowq._backend.queue import Place as Start
from stowq._errors import Closed
from stowq._native import Retry
from stowq._reports import Stats
from stowq.nats import _inspection
from stowq.nats._address import Address
from stowq.nats._groups import Groups
from stowq.nats._intake import Intake
from stowq.nats._isolation import Turns
from stowq.nats._link import PATIENCE
from stowq.nats._loop import spawn
from stowq.nats._manifest import check_group_name, check_options
from stowq.nats._outgoing import Outgoing
from stowq.nats._site import Site
from stowq.nats._upkeep import Upkeep
from stowq.nats._writer import Writer


class Session:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.groups = Groups(site)
        self.upkeep = Upkeep(self.groups)
        self.writer = Writer(self.groups, self.upkeep)
        self.appended: deque[Outgoing] = deque()
        """Callers add to it on their own threads."""
        self._closing: asyncio.Task[None] | None = None
        self._committing = asyncio.Lock()
        self._intakes: WeakSet[Intake] = WeakSet()
        self._private: set[str] = set()
        self._has_read = False
        self._chore = spawn(self.upkeep.run())

    @classmethod
    async def open(
        cls,
        address: Address,
        options: Mapping[str, int | None] | None = None,
        create: bool = False,
        groups: Sequence[str] = (),
    ) -> Session:
        session = cls(await Site.open(address, options or {}, create))
        try:
            for name in groups:
                await session.add_group(name, "earliest")
        except BaseException:
            await session.close()
            raise
        return session

    async def store(self, messages: Sequence[Outgoing], timeout: float | None) -> list[int]:
        """Commit what was appended, and then store `messages`."""
        if self.appended:
            async with self._committing:
                try:
                    await self.writer.store(list(self.appended.copy()), timeout)
                finally:
                    while self.appended and self.appended[0].position:
                        self.appended.popleft()
        await self.writer.store(messages, timeout)
        return [message.position for message in messages]

    async def sync(self, timeout: float | None) -> None:
        await self.store((), timeout)
        await self.upkeep.sweep()

    async def stats(self, group: str) -> Stats:
        await self.site.refresh_if_stale()
        await self.upkeep.expire()
        return await _inspection.stats(self.groups, group)

    async def group_names(self) -> list[str]:
        await self.upkeep.remove_orphans()
        return sorted(self.site.manifest.groups)

    async def configure(self, options: Mapping[str, int | None]) -> None:
        check_options(options)
        # What the old limits have dropped must not come back with the new ones.
        await self.site.refresh()
        await self.upkeep.expire()
        await self.upkeep.forget_dropped()
        await self.site.configure(options)
        for ledger in await self.groups.all():
            await ledger.enforce_max_dead()

    async def locate(self, start: Start) -> int:
        await self.upkeep.forget_dropped()
        return await self.site.locate(start)

    async def add_group(self, name: str, start: Start) -> None:
        check_group_name(name)
        if name not in (await self.site.refresh()).groups:
            await self.upkeep.forget_dropped()
        await self.groups.add(name, start)

    async def seek(self, group: str, to: Start) -> None:
        await self.upkeep.forget_dropped()
        await self.groups.seek(group, to)

    async def add_private_group(self, name: str, start: Start) -> None:
        await self.upkeep.owners.enter(name)
        self._private.add(name)
        await self.groups.add(name, start, private=True)

    async def remove_group(self, name: str) -> None:
        await self.groups.remove(name)
        if name in self._private:
            self._private.remove(name)
            await self.upkeep.owners.leave(name)

    async def drop_before(self, position: int, group: str = "default") -> int:
        ledger, census = await _inspection.census(self.groups, group)
        count = max(position - 1 - census.standing.cursor, 0)
        count += sum(at < position and at <= census.standing.cursor for at in census.waiting)
        return await self.upkeep.drop(ledger, count, position)

    async def purge_below(self, floor: int) -> None:
        """Purge what is settled below `floor`, whatever would keep it."""
        if (count := floor - (await self.site.stream.span()).first) > 0:
            await self.upkeep.prune(at_least=count)

    async def open_intake(
        self,
        name: str,
        retry: Retry,
        lease: float | None = None,
        ordered: bool = False,
        turn: Turns | None = None,
    ) -> Intake:
        ledger = await self.groups.for_reader(name)
        intake = Intake(self.groups, ledger, lease, retry, ordered, turn)
        if self._closing:
            raise Closed(f"the queue {self.site.address} is closed")
        await intake.open()
        self._intakes.add(intake)
        self._has_read = True
        return intake

    async def close(self) -> None:
        """Every call has the outcome of the first, so that none returns over a lost write."""
        self._closing = self._closing or spawn(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        self.writer.closing = True
        self.site.changed.notify()
        self._chore.cancel()
        async with AsyncExitStack() as steps:
            steps.push_async_callback(self.site.close)
            steps.callback(self.upkeep.owners.stop)
            if self._has_read or self.site.limits.drops_oldest:
                steps.push_async_callback(self.upkeep.before_closing)
            for intake in list(self._intakes):
                steps.push_async_callback(intake.close)
            while self.appended:
                await self.store((), PATIENCE)
