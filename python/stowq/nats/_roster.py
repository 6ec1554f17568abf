"""Who is alive, and what each one owns: a lease in the bucket that stands in for a seat."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

import msgspec

from stowq._errors import Error
from stowq.nats._bucket import Bucket
from stowq.nats._loop import log, spawn
from stowq.nats._places import RENEWALS


class Lease(msgspec.Struct):
    ends: float
    """By the server's clock."""
    owns: list[int] = []


Leases: TypeAlias = dict[str, Lease]


class Roster:
    """One key with everybody's lease, so that a single compare-and-set decides who owns what."""

    def __init__(self, bucket: Bucket, key: str, ack_wait: float) -> None:
        self.leases: Leases = {}
        """The live ones, as last read."""
        self.on_renewal: Callable[[], object] = lambda: None
        self._bucket = bucket
        self._key = key
        self._interval = ack_wait / RENEWALS
        self._trusted = ack_wait
        # Past every hold that its owner renewed, so that a successor finds those messages ready.
        self._length = ack_wait + self._interval + 0.5
        self._ours: set[str] = set()
        self._renewed_at = 0.0
        self._keeper: asyncio.Task[None] | None = None

    @property
    def is_sure(self) -> bool:
        """Whether the leases of this process cannot have ended."""
        return monotonic() < self._renewed_at + self._trusted

    async def read(self) -> Leases:
        clock = await self._bucket.clock()
        self.leases = _live(await self._bucket.load(self._key, Leases), clock())
        return self.leases

    async def enter(self, name: str, limit: int | None = None) -> bool:
        """Take a lease, unless there are `limit` already. It is renewed until `leave`."""

        def admit(leases: Leases) -> None:
            if limit is None or len(leases.keys() - {name}) < limit:
                leases.setdefault(name, Lease(0))

        if limit is not None and len(await self.read()) >= limit:
            return False
        if name not in await self.change(admit, name):
            return False
        self._ours.add(name)
        self._keeper = self._keeper or spawn(self._keep())
        return True

    async def leave(self, name: str) -> None:
        self._ours.discard(name)
        await self.change(lambda leases: leases.pop(name, None))

    async def change(self, mutate: Callable[[Leases], object], *entering: str) -> Leases:
        """Renews ours too. One that had ended comes back owning nothing."""
        clock, asked = await self._bucket.clock(), monotonic()

        def changed(stored: Leases | None) -> Leases:
            leases = _live(stored, clock())
            for name in self._ours:
                leases.setdefault(name, Lease(0))
            mutate(leases)
            for name in leases.keys() & {*self._ours, *entering}:
                leases[name].ends = clock() + self._length
            return leases

        self.leases = await self._bucket.update(self._key, Leases, changed)
        self._renewed_at = asked
        return self.leases

    def stop(self) -> None:
        """Let our leases run out."""
        self._ours.clear()
        if self._keeper:
            self._keeper.cancel()

    async def _keep(self) -> None:
        try:
            while self._ours:
                await asyncio.sleep(self._interval)
                try:
                    async with asyncio.timeout(self._trusted / 2):
                        await self.change(lambda _: None)
                except (Error, TimeoutError) as error:
                    log.warning(
                        "a lease at %s was not renewed: %r", self._bucket.link.servers, error
                    )
                self.on_renewal()
        finally:
            self._keeper = None


def _live(leases: Leases | None, moment: float) -> Leases:
    return {name: lease for name, lease in (leases or {}).items() if lease.ends > moment}
