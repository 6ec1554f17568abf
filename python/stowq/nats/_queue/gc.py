"""Garbage collection: purging what is settled, and dropping what a limit says must go."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from math import inf

from stowq._backend.front.arguments import now
from stowq._errors import DiskFull, Error, LeaseLost, NotFound
from stowq.nats._client.loop import log
from stowq.nats._client.namespace import Leases
from stowq.nats._client.pulls import Inbox
from stowq.nats._queue.deliveries import FOR_EVER, admit, drop, release
from stowq.nats._queue.groups import Groups, GroupStats
from stowq.nats._queue.ledger import Ledger
from stowq.nats._queue.storage import Manifest

_INTERVAL = 30
_CLOSING_SECONDS = 2
_PART = 1000
_WORTH_A_DELAY = 64 << 20


class GarbageCollector:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._storage = storage = groups.storage
        self.owners = Leases(storage.namespace, f"queue.{storage.id}.private")
        """The leases of the processes that own private groups."""

    async def run(self) -> None:
        """Every open handle runs this, and in each interval one of them does the work."""
        while True:
            await asyncio.sleep(_INTERVAL * random.uniform(1, 1.5))
            try:
                if await self._is_our_turn("upkeep"):
                    await self.collect()
            except Error as error:
                log.info("garbage collection of %s is put off: %s", self._storage.address, error)

    async def before_closing(self) -> None:
        """Prune, or else a queue that only short-lived processes read would never shrink."""
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                if self._storage.connection.connected and await self._is_our_turn("parting"):
                    await self.prune()

    async def collect(self) -> None:
        with suppress(DiskFull):  # These write, and only the prune can make room.
            await self.remove_orphans()
            await self._delete_stray_consumers()
            await self.expire()
            for ledger in await self._groups.all():
                with suppress(LeaseLost):
                    await self.settle_expired(await self._groups.stats(ledger))
        await self.forget_dropped()
        await self.prune()
        for ledger in await self._groups.all():
            with suppress(LeaseLost):
                floor = (await ledger.consumer_state()).floor
                await ledger.metadata.collect_garbage(floor, ledger.generation)
                await ledger.enforce_max_dead()

    async def remove_orphans(self) -> None:
        """Remove the private groups whose process has died."""
        groups = (await self._storage.refresh()).groups
        if private := {name for name, group in groups.items() if group.private}:
            alive = await self.owners.read()
            for name in private - alive.keys():
                with suppress(NotFound):
                    await self._groups.remove(name)

    async def prune(self, *, at_least: int = 0) -> bool:
        """Purge what all have settled and nothing keeps, or else the oldest `at_least` of that."""
        storage, ledgers = self._storage, await self._groups.all()
        lanes, span = storage.lanes, await storage.stream.span()
        try:
            settled = await self._settled_below(ledgers)
        except LeaseLost:
            return False
        if settled <= span.first:
            return False
        limits, moment = storage.limits, await self._server_time() * 1e6
        floor = await storage.stream.first_since(round(moment - limits.keep), span)
        floor = max(floor, await self._dropped_below(ledgers))
        # A server that restarts learns the ids of the window from the messages that it still has.
        remembered = await storage.stream.first_since(round(moment - limits.dedup_window), span)
        floor = min(settled, max(min(floor, remembered), span.first + at_least))
        if floor <= span.first:
            return False
        # A purge delays redeliveries, but a busy queue may always have some, so for enough space it
        # goes ahead. Not in a topic, whose order is worth more.
        freed = span.size * (floor - span.first) // max(span.end - span.first, 1)
        urgent = at_least or (freed >= _WORTH_A_DELAY and not storage.is_partition)
        if not urgent and await self._has_redeliveries(ledgers):
            return False
        return await self._purge_below(floor, ledgers, lanes)

    async def forget_dropped(self) -> None:
        """Put what a limit has dropped out of everyone's reach, for good. `prune` frees it."""
        storage, ledgers = self._storage, await self._groups.all()
        lanes = storage.lanes
        if (floor := await self._dropped_below(ledgers)) > storage.manifest.floor:
            with suppress(LeaseLost, DiskFull):
                floor = min(floor, await self._settled_below(ledgers))
                await self._raise_floor(floor, ledgers, lanes)

    async def _settled_below(self, ledgers: list[Ledger]) -> int:
        floors = [(await each.consumer_state()).floor for each in ledgers]
        return min(floors, default=self._storage.manifest.settled)

    async def _dropped_below(self, ledgers: list[Ledger]) -> int:
        """The limits keep nothing below this position, once every group is past it."""
        storage, limits = self._storage, self._storage.limits
        floors = [storage.manifest.floor]
        if limits.keep_items is not None:
            floors.append(await storage.locate_last(limits.keep_items))
        # For what was settled, a queue's `keep` outranks its limits. A topic's does not.
        if limits.max_age is not None and limits.keep <= limits.max_age:
            floors.append(await storage.first_since(now() - limits.max_age))
        if limits.drops_oldest and (limits.retry_room or not limits.keep):
            floors += [(await each.counters()).crowded_out + 1 for each in ledgers]
        return max(floors)

    async def _has_redeliveries(self, ledgers: list[Ledger]) -> bool:
        """At a purge a server from 2.10 on puts them off for `ack_wait`, so others overtake."""
        with suppress(LeaseLost):
            for ledger in ledgers:
                counts = await self._groups.stats(ledger)
                if counts.abandoned or counts.redeliveries:
                    return True
        return False

    async def expire(self) -> None:
        """Apply `max_age`. Readers do too, to what they are given."""
        if (max_age := self._storage.limits.max_age) is None:
            return
        young = await self._storage.first_since(now() - max_age)
        for ledger in await self._groups.views():
            with suppress(LeaseLost):
                counts = await self._groups.stats(ledger)
                if ledger is None:
                    await self.drop(counts, min([young, *counts.delayed]) - counts.consumer.floor)
                    continue
                old, unread = now() - max_age, await self._groups.undelivered(counts, below=young)
                lanes = Counter(priority for _, priority in unread)
                lanes.update(
                    counts.returned[at] for at, t in counts.redeliveries.items() if t < old
                )
                await self._receive(ledger, lanes, below=0)  # `admit` drops the old ones.

    async def settle_expired(self, counts: GroupStats) -> bool:
        """Settle the expired messages that come first, as a reader would. False if none do."""
        if counts.ledger is None or self._storage.holds_jobs or not counts.expired:
            return False
        unread = await self._groups.undelivered(counts, len(counts.expired))
        lanes = Counter(p for _, p in takewhile(lambda it: it[0] in counts.expired, unread))
        lanes.update(p for at, p in counts.returned.items() if at in counts.expired)
        await self._receive(counts.ledger, lanes, below=0)
        after = await counts.ledger.consumer_state()
        return after.floor > counts.consumer.floor

    async def drop(self, counts: GroupStats, count: int, below: float = inf) -> int:
        """Drop up to `count` of a group's oldest ready messages, and return how many that was.

        With `below`, only this group skips what is below that position, and no room is made.
        """
        if count <= 0:
            return 0
        if counts.ledger is None:
            span = await self._storage.stream.span()
            first = max(span.first, self._storage.manifest.unclaimed)
            floor = min(first + count, span.end)
            return floor - first if await self._purge_below(floor, [], None, first) else 0
        lanes = Counter({0: count})
        if counts.consumer.lanes:
            oldest = await self._groups.undelivered(counts, count)
            oldest += [(at, counts.returned[at]) for at in counts.redeliveries]
            lanes = Counter(priority for _, priority in sorted(oldest)[:count])
        return await self._receive(counts.ledger, lanes, below)

    async def _receive(self, ledger: Ledger, lanes: Mapping[int, int], below: float) -> int:
        """Take so many from each lane, drop those below `below`, and return how many that was.

        It receives as a reader would, which spares what is held, delayed or dead.
        """
        if not lanes:
            return 0
        inbox, spared, dropped = Inbox(self._storage.stream), [], 0
        await inbox.open()
        try:
            for priority, left in lanes.items():
                count = left
                while count > 0:
                    await ledger.fetch(inbox, priority, min(count, _PART))
                    if not inbox.arrived:
                        break
                    since, arrived = inbox.since, inbox.collect()
                    await self._storage.refresh()
                    deliveries = await admit(ledger, arrived, since, FOR_EVER)
                    spared += [each for each in deliveries if each.position >= below]
                    going = [each for each in deliveries if each.position < below]
                    await drop(ledger, going, for_room=below == inf)
                    dropped += len(going)
                    count -= len(arrived)
        finally:
            await inbox.close()
        spared += await admit(ledger, inbox.collect(), inbox.since, FOR_EVER)
        await release(ledger, spared)
        return dropped

    async def _purge_below(
        self, floor: int, ledgers: list[Ledger], lanes: list[int] | None, first: int = 0
    ) -> bool:
        try:
            reached = await self._raise_floor(floor, ledgers, lanes, first)
        except DiskFull:
            # Only a purge makes room for the manifest. Till then nobody can add or move a group.
            if not ledgers or ledgers != await self._groups.all() or lanes != self._storage.lanes:
                raise
            await self._storage.stream.purge_below(floor)
            reached = await self._raise_floor(floor, ledgers, lanes, first)
        await self._storage.stream.purge_below(min(reached, floor))
        return reached >= floor

    async def _raise_floor(
        self, floor: int, ledgers: list[Ledger], lanes: list[int] | None, first: int = 0
    ) -> int:
        """Only if the groups are still `ledgers`: a new or moved one may need the messages.

        `lanes` are those that `floor` allows for. A newer one may have unsettled messages below it.
        """
        expected = {(each.id, each.generation) for each in ledgers}

        def raise_floor(manifest: Manifest) -> None:
            groups = manifest.groups.values()
            present = {(each.id, each.generation) for each in groups}
            has_new_lane = lanes is not None and len(manifest.priorities) >= len(lanes)
            if present == expected and not has_new_lane and floor > manifest.floor:
                manifest.dropped += 0 if groups else max(floor - max(first, manifest.unclaimed), 0)
                manifest.pruned |= bool(groups)
                manifest.floor = floor
                for group in groups:
                    group.cancelled = [at for at in group.cancelled if at >= floor]

        return (await self._storage.change(raise_floor)).floor

    async def _delete_stray_consumers(self) -> None:
        """Delete those that a crash left behind in `seek` or `remove_group`."""
        # Listed first: a consumer is made only once the manifest has its group.
        names = (await self._storage.stream.call("CONSUMER.NAMES"))["consumers"] or []
        wanted = {each.consumer for each in await self._groups.all()}
        for name in names:
            # As `Ledger.consumer_of` makes them.
            ours = re.fullmatch(r"(.+_[0-9a-f]{12}_\d+)(_p-?\d+)?", name)
            if ours and ours[1] not in wanted:
                await self._groups.delete_consumer(name)

    async def _is_our_turn(self, job: str) -> bool:
        """True for one caller in each interval, among all processes."""
        bucket, key = self._storage.bucket, f"queue.{self._storage.id}.{job}"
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
            return (await self._storage.bucket.clock())()
        except DiskFull:
            return now() / 1e6
