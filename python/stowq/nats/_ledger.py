"""One generation of one group: a JetStream consumer, with the notes and tallies that go with it."""

from __future__ import annotations

import asyncio
import heapq
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stowq._errors import LeaseLost
from stowq.nats._manifest import Group
from stowq.nats._notes import Note, Notes
from stowq.nats._site import Site
from stowq.nats._stream import NANOSECONDS, NO_CONSUMER, Json, code

ACK = b"+ACK"
RENEW = b"+WPI"
# Far enough for any delay, and near enough not to overflow the server's clock.
_LONGEST_NAK = 100 * 365 * 86_400 * NANOSECONDS
_CONSUMER_EXISTS = (10013, 10105)
_MAX_WAITING_PULLS = 65_536


class Standing(NamedTuple):
    """Where the consumer is."""

    cursor: int
    """The highest sequence that it has delivered."""
    pending: int
    """Delivered and not acked: held, or waiting to be delivered again."""
    floor: int
    """All below is acked."""


class Tally(msgspec.Struct):
    dead_lettered: int = 0
    dropped: int = 0
    discarded: int = 0
    """Acks that were no reader's: of what was dead, cancelled, dropped or another group's."""
    crowded_out: int = 0
    """The highest position that was dropped to make room."""


def nak(delay: int) -> bytes:
    """Deliver it again after `delay` microseconds."""
    return b'-NAK {"delay":%d}' % min(delay * 1000, _LONGEST_NAK) if delay > 0 else b"-NAK"


def consumer_name(name: str, group: Group) -> str:
    return f"{name.replace('.', '=')}_{group.id}_{group.generation}"


def is_consumer_name(name: str) -> bool:
    return re.fullmatch(r".+_[0-9a-f]{12}_\d+", name) is not None


class Ledger:
    def __init__(self, site: Site, name: str, group: Group) -> None:
        self.site = site
        self.name = name
        self.id = group.id
        self.generation = group.generation
        self.start = group.start
        self.passed_before = group.passed
        self.consumer = consumer_name(name, group)
        self.holders_subject = f"stowq-holders.{group.id}"
        self.notes = Notes(site.bucket, group.id)
        self._tally_key = f"group.{group.id}.tally"

    @property
    def group(self) -> Group | None:
        """As last read. None if the group has since been removed, or moved by `seek`."""
        group = self.site.manifest.groups.get(self.name)
        return group if group and consumer_name(self.name, group) == self.consumer else None

    def is_current(self, position: int, note: Note) -> bool:
        """Of the notes from before a seek, only dead letters below its target count."""
        return note.generation == self.generation or (
            note.state == "dead" and position < self.start
        )

    async def standing(self) -> Standing:
        info = await self._info()
        cursor = max(info["delivered"]["stream_seq"], self.start - 1)
        pending = info["num_ack_pending"]
        floor = max(info["ack_floor"]["stream_seq"] + 1, self.start) if pending else cursor + 1
        # A floor that leaves no room for what is pending is wrong, and must not guide a purge.
        return Standing(cursor, pending, floor if floor <= cursor + 1 - pending else self.start)

    async def keeps_pulls_open(self) -> bool:
        """Whether pulls wait at the server, with no new message there for them."""
        info = await self._info()
        return bool(info["num_waiting"]) and not info["num_pending"]

    def passed(self, standing: Standing) -> int:
        """How many messages the group has finished with, ever."""
        return self.passed_before + standing.cursor + 1 - self.start - standing.pending

    async def check_current(self) -> None:
        await self.site.refresh()
        if self.group is None:
            raise LeaseLost(f"the group {self.name!r} of {self.site.address} was moved or removed")

    async def answer(
        self, answers: Sequence[tuple[str, bytes]], patience: float | None = None
    ) -> None:
        """Send acks and NAKs, and wait until the server has them."""
        requests = [(reply, body, None) for reply, body in answers]
        await self.site.link.exchange(requests, patience, self.check_current)

    async def tally(self) -> Tally:
        return await self.site.bucket.load(self._tally_key, Tally) or Tally()

    async def count(
        self, *, dead_lettered: int = 0, dropped: int = 0, discarded: int = 0, crowded_out: int = 0
    ) -> None:
        def added(tally: Tally | None) -> Tally:
            tally = tally or Tally()
            tally.dead_lettered += dead_lettered
            tally.dropped += dropped
            tally.discarded += discarded
            tally.crowded_out = max(tally.crowded_out, crowded_out)
            return tally

        if dead_lettered or dropped or discarded:
            await self.site.bucket.update(self._tally_key, Tally, added)

    async def dead(self) -> list[tuple[int, int, Note]]:
        """Position, revision and note of each dead letter, in no order."""
        notes = await self.notes.all()
        return [(at, over, note) for at, (over, note) in notes.items() if note.state == "dead"]

    async def enforce_max_dead(self) -> None:
        if (limit := self.site.limits.max_dead) is not None:
            dead = await self.dead()
            deleted = await self.notes.delete(heapq.nsmallest(len(dead) - limit, dead))
            await self.count(dropped=sum(deleted))

    async def _info(self) -> Json:
        """The consumer is made here if it is missing, so that a crash leaves no half-made group."""
        stream = self.site.stream
        info = await stream.call("CONSUMER.INFO", consumer=self.consumer, allow=[NO_CONSUMER])
        while code(info):
            await self.check_current()
            if code(info) in _CONSUMER_EXISTS:
                await asyncio.sleep(0.05)
                verb, body = "CONSUMER.INFO", None
            else:
                verb, body = "CONSUMER.DURABLE.CREATE", self._definition()
            info = await stream.call(verb, body, self.consumer, [NO_CONSUMER, *_CONSUMER_EXISTS])
        return info

    def _definition(self) -> dict[str, object]:
        config = {
            "durable_name": self.consumer,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.start,
            "ack_policy": "explicit",
            "ack_wait": round(self.site.ack_wait * NANOSECONDS),
            # Every NAK counts as a delivery, so attempts are counted in the notes.
            "max_deliver": -1,
            # Delayed messages are pending too, and would starve the ready ones.
            "max_ack_pending": -1,
            "max_waiting": _MAX_WAITING_PULLS,
            # This filter lets everything through. But on 2.9 any purge makes a consumer that has
            # no filter forget all its pending messages, which are then never delivered again.
            "filter_subject": self.site.subjects,
        }
        return {"stream_name": self.site.stream.name, "config": config}
