"""Storing messages: in order, once each, and within the queue's limits."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from math import inf
from time import monotonic

import msgspec
from nats.aio.msg import Msg

from stowq._errors import Closed, Full, TooLarge
from stowq._os.waiting import Backoff
from stowq.nats import _batches, _wire
from stowq.nats._groups import Groups
from stowq.nats._link import Headers, Request
from stowq.nats._loop import log
from stowq.nats._outgoing import Outgoing, own_id
from stowq.nats._room import Room, Rooms
from stowq.nats._stream import WRONG_SEQUENCE, Json
from stowq.nats._upkeep import Upkeep

_EXPECTED = "Nats-Expected-Last-Sequence"
_NEVER = 2**62
# From this version on, a lone server looks at conditions before it looks at ids.
_CONDITIONS_FIRST = (2, 12)
# No server takes this, and each looks at the id before it says so.
_NO_SUCH_ROLLUP = {"Nats-Rollup": "none"}
_ROLLUP_FAILED = 10111
# What a limit, a chain or an alias may add to a message's headers.
_HEADER_RESERVE = 64
_LEAST_PATIENCE = 1


class _Answer(msgspec.Struct):
    seq: int = 0
    error: Json | None = None


_decode = msgspec.json.Decoder(_Answer).decode


class Writer:
    def __init__(self, groups: Groups, upkeep: Upkeep) -> None:
        self._site = groups.site
        self._rooms = Rooms(groups, upkeep)
        self._arrivals = asyncio.Lock()
        self._bounded = asyncio.Lock()
        self._has_blocked = False
        self._batch_size = _batches.LARGEST
        self.closing = False

    def check_size(self, message: Outgoing) -> None:
        site, size, headers = self._site, len(message.body), _wire.size(message.headers)
        if size > site.limits.max_item_bytes:
            limit = f"max_item_bytes is {site.limits.max_item_bytes:,}"
        elif size + headers + _HEADER_RESERVE > site.link.max_payload:
            limit = f"the server's max_payload, headers included, is {site.link.max_payload:,}"
        elif headers + _HEADER_RESERVE > _wire.MAX_HEADER_BYTES:
            size, limit = headers, f"JetStream takes headers of up to {_wire.MAX_HEADER_BYTES:,}"
        elif site.limits.max_bytes is not None and self._cost(message) > site.limits.max_bytes:
            limit = f"max_bytes is {site.limits.max_bytes:,}"
        else:
            return
        raise TooLarge(f"{size:,} bytes do not fit in {site.address}: {limit}")

    def try_from_thread(self, message: Outgoing) -> bool:
        """The quick way for a caller's thread to store one message, if all is ordinary.

        After False the caller must `store` it. If this try did store it, its id will show that.
        """
        site, limits = self._site, self._site.limits
        if limits.bounded or not site.is_fresh or not (limits.dedup_window or message.has_own_id):
            return False
        self.check_size(message)
        site.link.ask_from_thread(self._request(message, None), partial(self._note, message))
        return message.position > 0

    def _note(self, message: Outgoing, reply: Msg | None) -> None:
        """Give `message` its position, if `reply` confirms it."""
        if reply and reply.data and not (answer := _decode(reply.data)).error:
            message.position = answer.seq
            self._site.link.note_stored(self._site.id, answer.seq)

    async def store(self, messages: Sequence[Outgoing], timeout: float | None) -> None:
        """Give each message its position."""
        site = self._site
        async with self._arrivals:  # so that calls are stored in the order in which they came
            await site.refresh_if_stale()
        for message in messages:
            self.check_size(message)
            if not site.limits.dedup_window and not message.has_own_id:
                message.id = message.headers[_wire.ID] = own_id()
        patience = None if timeout is None else max(timeout, _LEAST_PATIENCE)
        if site.limits.bounded:
            await self._store_bounded(messages, timeout, patience)
        else:
            await self.send(messages, patience)

    async def send(self, messages: Sequence[Outgoing], patience: float | None = None) -> None:
        """In order, whatever the queue's limits."""
        if len(messages) < 2 or self._site.link.version < _batches.FIRST_TO_REFUSE:
            for run in _runs(messages):
                await self._send(run, patience)
            return
        fewest = _batches.SMALLEST
        if self._site.bucket.replicas == 1:
            fewest = _batches.SMALLEST_IN_FILES
            await self._send_chains([message for message in messages if not message.position])
        messages = [message for message in messages if not message.position]
        batched = len(messages) >= fewest and await self._site.allow_batches()
        for index, message in enumerate(messages):
            while not message.position:
                ahead = messages[index : index + self._batch_size] if batched else ()
                if not await self._send_batch([m for m in ahead if not m.position], patience):
                    # Alone it is sent until the server takes it, or says what is wrong.
                    await self._send([message], patience)

    async def _send_chains(self, messages: Sequence[Outgoing]) -> None:
        """Until one breaks. A user's id is no link, since another write may have stored it."""
        site = self._site
        for start in range(0, len(messages), _batches.LARGEST):
            part = messages[start : start + _batches.LARGEST]
            links = takewhile(lambda message: message.has_own_id, part)
            chain = _batches.chained([self._request(message, None) for message in links])
            for message, reply in zip(part, await site.link.ask(chain), strict=False):
                self._note(message, reply)
            if not all(message.position for message in part):
                return

    async def _send_batch(self, messages: Sequence[Outgoing], patience: float | None) -> bool:
        """Whether any of them got its position."""
        site = self._site
        requests = [self._request(message, None) for message in messages]
        count = _batches.fitting(site.link, requests)
        if count < _batches.SMALLEST:
            return False
        outcome = await _batches.send(site.link, requests[:count])
        if outcome == "repeats":
            await self._find_repeats(messages[:count], patience)
            return any(message.position for message in messages)
        if outcome == "failed":
            self._batch_size = max(count // 2, _batches.SMALLEST)
            return False
        self._batch_size = min(self._batch_size * 2, _batches.LARGEST)
        for message, position in zip(messages, outcome, strict=False):
            message.position = position
        site.link.note_stored(site.id, outcome[-1])
        return True

    async def _find_repeats(self, messages: Sequence[Outgoing], patience: float | None) -> None:
        """Give those whose ids the server knows their first positions, and store nothing."""
        site = self._site
        if site.link.version < _CONDITIONS_FIRST:
            for message in messages:
                await self._send([message], patience, _NEVER)
            return
        questions: list[Request] = [
            (site.now_subject, b"", {_wire.ID: message.headers[_wire.ID]} | _NO_SUCH_ROLLUP)
            for message in messages
        ]
        replies = await site.link.exchange(questions, patience, site.check_exists)
        for message, reply in zip(messages, replies, strict=True):
            answer = _decode(reply.data)
            if answer.error and answer.error.get("err_code") != _ROLLUP_FAILED:
                raise site.stream.error({"error": answer.error})
            message.position = 0 if answer.error else answer.seq

    async def _send(
        self, messages: Sequence[Outgoing], patience: float | None = None, after: int | None = None
    ) -> int | None:
        """With `after`, a message is stored only right after it. If not, the last is returned."""
        site, settled = self._site, False
        while messages:
            requests = [self._request(message, after) for message in messages]
            replies = await site.link.exchange(requests, patience, site.check_exists)
            error = None
            for message, reply in zip(messages, replies, strict=True):
                answer = _decode(reply.data)
                message.position = 0 if answer.error else answer.seq
                error = error or answer.error
            site.link.note_stored(site.id, answer.seq)
            if error and error.get("err_code") == WRONG_SEQUENCE:
                return int(error["description"].rpartition(" ")[2])
            if error:
                raise site.stream.error({"error": error})
            # A 2.10 cluster calls an id a duplicate, at sequence 0, once a write with it was begun,
            # even if that write failed. If it still does so after all earlier writes have ended,
            # the id is useless, and every producer goes on to the same alias.
            messages = [message for message in messages if not message.position]
            if messages and not settled:
                await site.link.exchange(
                    [(site.now_subject, b"", {_EXPECTED: str(_NEVER)})], patience
                )
            for message in messages if settled else ():
                message.next_alias()
            settled = not settled
        return None

    async def _store_bounded(
        self, messages: Sequence[Outgoing], timeout: float | None, patience: float | None
    ) -> None:
        """One at a time, each on condition that nothing was stored since room was counted."""
        deadline = inf if timeout is None else monotonic() + timeout
        backoff, costs = Backoff(0.002, 0.1), list(map(self._cost, messages))
        # A batch that can fit waits for room for all of it, so that `Full` means none was stored.
        whole = len(messages) > 1 and self._rooms.could_hold(len(messages), sum(costs))
        whole = whole and all(message.has_own_id for message in messages)
        for message, cost in zip(messages, costs, strict=True):
            asked = message.has_own_id
            while not message.position:
                async with self._bounded:
                    need = (len(messages), sum(costs)) if whole else (1, cost)
                    room = self._rooms.known(*need)
                    if room is None and not asked:
                        # A repeat needs no room.
                        asked = True
                        room = await self._rooms.count(*need, drop=False)
                        if not room.fits(*need):
                            await self._find_repeats([message], patience)
                            whole = whole and not message.position
                            continue
                    room = room or await self._rooms.count(*need, drop=True)
                    if room.fits(*need):
                        await self._send_into(room, message, cost, patience)
                        whole = whole and not message.position
                        backoff.reset()
                        # What broke the condition may be this very write, whose answer was lost.
                        asked = False
                        continue
                self._refuse_unless_waiting(room.lack(*need), deadline)
                await self._site.changed.wait(min(backoff.next(), deadline - monotonic()))

    async def _send_into(
        self, room: Room, message: Outgoing, cost: int, patience: float | None
    ) -> None:
        last = await self._send([message], patience, room.last)
        if last is not None:
            room.lose_to_others(last)
            if message.has_own_id and self._site.link.version < _CONDITIONS_FIRST:
                message.next_alias()
        elif message.position > room.last:
            room.use(message.position, cost)

    def _refuse_unless_waiting(self, lack: str, deadline: float) -> None:
        address = self._site.address
        if self.closing and deadline == inf:
            raise Closed(f"the queue {address} was closed during a wait for room")
        if self._site.limits.overflow == "reject" or monotonic() >= deadline:
            raise Full(f"{address} is full ({lack}): settle messages, or raise it with configure")
        if not self._has_blocked:
            self._has_blocked = True
            log.warning("%s is full (%s), so writes wait for readers to settle", address, lack)

    def _request(self, message: Outgoing, after: int | None) -> Request:
        headers: Headers = message.headers
        later = _wire.DUE in headers or _wire.AGAIN in headers
        if after is not None:
            headers = {_EXPECTED: str(after)} | headers
        return self._site.later_subject if later else self._site.now_subject, message.body, headers

    def _cost(self, message: Outgoing) -> int:
        """No less than the bytes that the stream counts for it."""
        framing = len(self._site.later_subject) + 34 + _HEADER_RESERVE
        return len(message.body) + _wire.size(message.headers) + framing


def _runs(messages: Sequence[Outgoing]) -> Iterator[Sequence[Outgoing]]:
    """Stretches with no key twice, since what is sent again in a failover lands after the rest."""
    start, keys = 0, set[str]()
    for index, message in enumerate(messages):
        if (key := message.headers.get(_wire.KEY)) is not None:
            if key in keys:
                yield messages[start:index]
                start, keys = index, set()
            keys.add(key)
    yield messages[start:]
