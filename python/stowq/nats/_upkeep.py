"""Work that no call asks for: purging what is settled, and dropping what a limit says must go."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from math import inf

from stowq._backend.front.arguments import now
from stowq._errors import DiskFull, Error, LeaseLost, NotFound
from stowq._native import Retry
from stowq.nats import _deliveries, _inspection
from stowq.nats._admission import admit
from stowq.nats._deliveries import Delivery
from stowq.nats._groups import Groups
from stowq.nats._ledger import Ledger, is_consumer_name
from stowq.nats._loop import log
from stowq.nats._manifest import Manifest
from stowq.nats._pulls import Inbox, fetch
from stowq.nats._roster import Roster

_INTERVAL = 30
_PARTING_TIME = 2
_PART = 1000
_WORTH_A_DELAY = 64 << 20
_FOR_EVER = Retry(attempts=None)


class Upkeep:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._site = site = groups.site
        self.owners = Roster(site.bucket, f"queue.{site.id}.private", site.ack_wait)
        """Of the private groups."""

    async def run(self) -> None:
        """Every open handle offers, and one in each interval does the work."""
        while True:
            await asyncio.sleep(_INTERVAL * random.uniform(1, 1.5))
            try:
                if await self._take_turn("upkeep"):
                    await self.sweep()
            except Error as error:
                log.info("upkeep of %s is put off: %s", self._site.address, error)

    async def before_closing(self) -> None:
        """Or else a queue that only short-lived processes read would never shrink."""
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_PARTING_TIME):
                if self._site.link.connected and await self._take_turn("parting"):
                    await self.prune()

    async def sweep(self) -> None:
        with suppress(DiskFull):  # these write, and only the prune can make room
            await self.remove_orphans()
            await self._delete_stray_consumers()
            await self.expire()
        await self.forget_dropped()
        await self.prune()
        for ledger in await self._groups.all():
            with suppress(LeaseLost):
                await ledger.notes.tidy((await ledger.standing()).floor, ledger.generation)
                await ledger.enforce_max_dead()

    async def remove_orphans(self) -> None:
        """Private groups whose process has died."""
        private = [
            name for name, each in (await self._site.refresh()).groups.items() if each.private
        ]
        if private:
            alive = await self.owners.read()
            for name in set(private) - alive.keys():
                with suppress(NotFound):
                    await self._groups.remove(name)

    async def prune(self, *, at_least: int = 0) -> bool:
        """Purge what all have settled and nothing keeps, or else the oldest `at_least` of that."""
        site, ledgers = self._site, await self._groups.all()
        span = await site.stream.span()
        try:
            floors = [(await each.standing()).floor for each in ledgers]
        except LeaseLost:
            return False
        settled = min(floors, default=site.manifest.settled)
        if settled <= span.first:
            return False
        limits, moment = site.limits, await self._server_time() * 1e6
        floor = await site.stream.first_since(round(moment - limits.keep), span)
        floor = max(floor, await self._dropped_below(ledgers))
        # A server that restarts learns the ids of the window from the messages that it still has.
        remembered = await site.stream.first_since(round(moment - limits.dedup_window), span)
        floor = min(settled, max(min(floor, remembered), span.first + at_least))
        if floor <= span.first:
            return False
        # A busy queue may always have redeliveries. A topic's order is worth more than the space.
        freed = span.size * (floor - span.first) // max(span.end - span.first, 1)
        urgent = at_least or (freed >= _WORTH_A_DELAY and "/topics/" not in site.address.name)
        if not urgent and await self._has_redeliveries(ledgers):
            return False
        return await self._purge_below(floor, ledgers)

    async def forget_dropped(self) -> None:
        """Put what a limit has dropped out of everyone's reach, for good. `prune` frees it."""
        site, ledgers = self._site, await self._groups.all()
        if (floor := await self._dropped_below(ledgers)) > site.manifest.floor:
            with suppress(LeaseLost, DiskFull):
                floors = [(await each.standing()).floor for each in ledgers]
                settled = min(floors, default=site.manifest.settled)
                await self._raise_floor(min(floor, settled), ledgers)

    async def _dropped_below(self, ledgers: list[Ledger]) -> int:
        """The limits keep nothing below this position, once every group is past it."""
        site, limits = self._site, self._site.limits
        floors = [site.manifest.floor]
        if limits.keep_items is not None:
            floors.append(await _inspection.locate_last(site, limits.keep_items))
        # For what was settled, a queue's `keep` outranks its limits. A topic's does not.
        if limits.max_age is not None and limits.keep <= limits.max_age:
            floors.append(await site.first_since(now() - limits.max_age))
        if limits.drops_oldest and (limits.retry_room or not limits.keep):
            floors += [(await each.tally()).crowded_out + 1 for each in ledgers]
        return max(floors)

    async def _has_redeliveries(self, ledgers: list[Ledger]) -> bool:
        """At a purge a server from 2.10 on puts them off for `ack_wait`, so others overtake."""
        with suppress(LeaseLost):
            for ledger in ledgers:
                census = await self._groups.census(ledger)
                if census.abandoned or any(at <= census.standing.cursor for at in census.waiting):
                    return True
        return False

    async def expire(self) -> None:
        """Apply `max_age`. Readers do too, to what they are given."""
        site = self._site
        if site.limits.max_age is None:
            return
        young = await site.first_since(now() - site.limits.max_age)
        for ledger in await self._groups.views():
            with suppress(LeaseLost):
                census = await self._groups.census(ledger)
                old = now() - (site.limits.max_age or 0)
                count = max(young - 1 - census.standing.cursor, 0)
                cursor = census.standing.cursor
                count += sum(since < old for at, since in census.waiting.items() if at <= cursor)
                if ledger is None:
                    await self.drop(None, min([young, *census.delayed]) - census.standing.floor)
                elif count:
                    await self._take(ledger, count, lambda _: False, for_room=False)

    async def drop(self, ledger: Ledger | None, count: int, below: int | None = None) -> int:
        """Drop up to `count` of a group's oldest ready messages, and return how many that was.

        It is for the queue's room, unless the group alone skips what is `below` a position.
        """
        if count <= 0:
            return 0
        if ledger is not None:
            end = inf if below is None else below
            return await self._take(
                ledger, count, lambda d: d.position < end, for_room=below is None
            )
        span = await self._site.stream.span()
        first = max(span.first, self._site.manifest.unclaimed)
        floor = min(first + count, span.end)
        return floor - first if await self._purge_below(floor, [], first) else 0

    async def _take(
        self, ledger: Ledger, count: int, doomed: Callable[[Delivery], bool], *, for_room: bool
    ) -> int:
        """Receive as a reader would, which spares what is held, delayed or dead."""
        inbox, spared, dropped = Inbox(self._site.stream), [], 0
        await inbox.open()
        try:
            while count > 0:
                await fetch(inbox, ledger.consumer, min(count, _PART), ledger.keeps_pulls_open)
                if not inbox.arrived:
                    break
                since, arrived = inbox.since, inbox.collect()
                await self._site.refresh()
                deliveries = await admit(ledger, arrived, since, _FOR_EVER)
                spared += [each for each in deliveries if not doomed(each)]
                going = list(filter(doomed, deliveries))
                await _deliveries.drop(ledger, going, for_room=for_room)
                dropped += len(going)
                count -= len(arrived)
        finally:
            await inbox.close()
        spared += await admit(ledger, inbox.collect(), inbox.since, _FOR_EVER)
        await _deliveries.release(ledger, spared)
        return dropped

    async def _purge_below(self, floor: int, ledgers: list[Ledger], first: int = 0) -> bool:
        try:
            reached = await self._raise_floor(floor, ledgers, first)
        except DiskFull:
            # Only a purge makes room for the manifest. Till then nobody can add or move a group.
            if not ledgers or ledgers != await self._groups.all():
                raise
            await self._site.stream.purge_below(floor)
            reached = await self._raise_floor(floor, ledgers, first)
        await self._site.stream.purge_below(min(reached, floor))
        return reached >= floor

    async def _raise_floor(self, floor: int, ledgers: list[Ledger], first: int = 0) -> int:
        """Only if the groups are still `ledgers`: a new or moved one may need the messages."""
        surveyed = {(each.id, each.generation) for each in ledgers}

        def raise_floor(manifest: Manifest) -> None:
            groups = manifest.groups.values()
            present = {(each.id, each.generation) for each in groups}
            if present == surveyed and floor > manifest.floor:
                manifest.dropped += 0 if groups else max(floor - max(first, manifest.unclaimed), 0)
                manifest.pruned |= bool(groups)
                manifest.floor = floor
                for group in groups:
                    group.cancelled = [at for at in group.cancelled if at >= floor]

        return (await self._site.change(raise_floor)).floor

    async def _delete_stray_consumers(self) -> None:
        """Those that a crash left behind in `seek` or `remove_group`."""
        # Listed first: a consumer is made only once the manifest has its group.
        names = (await self._site.stream.call("CONSUMER.NAMES"))["consumers"] or []
        wanted = {each.consumer for each in await self._groups.all()}
        for name in set(names) - wanted:
            if is_consumer_name(name):
                await self._groups.delete_consumer(name)

    async def _take_turn(self, chore: str) -> bool:
        bucket, key = self._site.bucket, f"queue.{self._site.id}.{chore}"
        last = await bucket.read(key)
        if last and await self._server_time() - last.time / 1e6 < _INTERVAL:
            return False
        try:
            return await bucket.write(key, b"", last.seq if last else 0) is not None
        except DiskFull:
            return True

    async def _server_time(self) -> float:
        """Reading the server's clock takes a write, so on a full server it is ours."""
        try:
            return (await self._site.bucket.clock())()
        except DiskFull:
            return now() / 1e6
