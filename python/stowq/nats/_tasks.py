"""Tasks on JetStream: a queue for each name, and marks and limits in the bucket."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from hashlib import sha256
from secrets import token_hex
from typing import Any, TypeVar

from stowq._backend.queue import Message, Reader
from stowq._backend.tasks import NOWHERE
from stowq._errors import Error, NotFound
from stowq.nats import _loop
from stowq.nats._address import Address
from stowq.nats._bucket import Write
from stowq.nats._loop import PerProcess
from stowq.nats._places import Place, open_place
from stowq.nats._queue import Queue
from stowq.nats._results import Results
from stowq.nats._roster import Roster
from stowq.nats._scan import pages

T = TypeVar("T")

_BINDING_LIFE = 86_400
# Starts this close together, as a share of the period, are kept as one, at the time of the last.
_RATE_GRAIN = 1 / 64

Starts = list[tuple[float, float, int]]
"""The first and the last time in each grain, and how many starts it had."""


class Store:
    descriptors_per_queue = 2

    def __init__(self, address: Address, create: bool) -> None:
        self._home = open_place(address, "tasks", create=create)
        self._queues: dict[str, Queue[Any]] = {}
        self.secret = self._home.get().marker.secret
        self.results = Results(self._home)
        self.marks = Marks(self._home)
        self.limits = Limits(self._home)
        self.custody = Custody()

    def queue(self, name: str, *, create: bool = True) -> Queue[Any]:
        if name not in self._queues:
            address = self._home.get().below(f"queues/{name}")
            opened = Queue[Any]._at(address, create=create, groups=("default",))
            if self._queues.setdefault(name, opened) is not opened:
                opened.close()
        return self._queues[name]

    def queue_names(self) -> list[str]:
        return [name.removeprefix("queues/") for name in self._home.call(Place.inner_queues)]

    def make_room(self, queue: str, jobs: int, *, most: int | None) -> None:
        """The server's disk is its own to manage."""

    def fit_room(self, jobs: Mapping[str, int]) -> None:
        pass

    def with_room(self, step: Callable[[], T]) -> T:
        return step()

    def check_writable(self) -> None:
        self.results.get("default", NOWHERE)  # which makes their bucket

    def prune(self, now: float) -> None:
        self.results.prune(now)
        spent = []
        for revision, queue, position in self._home.call(lambda at: _old_bindings(at, now)):
            with suppress(NotFound):
                progress = self.queue(queue, create=False)._inner.progress(position)
                if (
                    progress
                    and progress.state == "settled"
                    and not self.results.get(queue, position)
                ):
                    spent.append(revision)
        self._home.call(lambda at: at.bucket.stream.delete(spent))

    def close(self) -> None:
        try:
            for queue in list(self._queues.values()):
                queue.close()
        finally:
            self._home.close()


class Marks:
    def __init__(self, home: PerProcess[Place]) -> None:
        self._home = home

    def read(self, name: str) -> str | None:
        entry = self._home.call(lambda at: at.bucket.read(at.key("mark", _token(name))))
        return entry.body.decode() if entry else None

    def swap(self, name: str, old: str | None, new: str) -> bool:
        async def swap(at: Place) -> bool:
            entry = await at.bucket.read(key := at.key("mark", _token(name)))
            if (entry.body.decode() if entry else None) != old:
                return False
            return await at.bucket.write(key, new.encode(), entry.seq if entry else 0) is not None

        return self._home.call(swap)

    def bind(self, queue: str, positions: Mapping[str, int]) -> dict[str, int]:
        async def bind(at: Place) -> dict[str, int]:
            keys = {name: at.key("bound", queue, _token(name)) for name in positions}
            writes = [Write(key, b"%d" % positions[name], 0) for name, key in keys.items()]
            revisions = await at.bucket.write_many(writes)
            taken = [name for name, revision in zip(keys, revisions, strict=True) if not revision]
            entries = await at.bucket.read_many([keys[name] for name in taken])
            earlier = {name: int(e.body) for name, e in zip(taken, entries, strict=True) if e}
            return {**positions, **earlier}

        return self._home.call(bind)

    def bound(self, queue: str, name: str) -> int | None:
        entry = self._home.call(lambda at: at.bucket.read(at.key("bound", queue, _token(name))))
        return int(entry.body) if entry else None


class Limits:
    def __init__(self, home: PerProcess[Place]) -> None:
        self._home = home
        self._rosters: dict[tuple[Place, str], Roster] = {}

    def take_turn(self, task: str, count: int, period: float) -> float:
        async def take(at: Place) -> float:
            clock, wait = await at.bucket.clock(), 0.0

            def counted(stored: Starts | None) -> Starts:
                nonlocal wait
                moment = clock()
                starts = [each for each in stored or [] if each[1] + period > moment]
                if sum(number for _, _, number in starts) >= count:
                    wait = starts[0][1] + period - moment
                    return stored or []
                wait = 0.0
                if starts and moment - starts[-1][0] < period * _RATE_GRAIN:
                    first, last, number = starts.pop()
                    return [*starts, (first, max(last, moment), number + 1)]
                return [*starts, (moment, moment, 1)]

            await at.bucket.update(at.key("rate", _token(task)), Starts, counted)
            return wait

        return self._home.call(take)

    def take_slot(self, task: str, limit: int) -> Callable[[], object] | None:
        at, name = self._home.get(), token_hex(8)
        fresh = Roster(at.bucket, at.key("slots", _token(task)), at.marker.ack_wait)
        roster = self._rosters.setdefault((at, task), fresh)

        def free() -> None:
            with suppress(Error):  # then its lease runs out
                _loop.finish(roster.leave(name))

        return free if _loop.run(roster.enter(name, limit)) else None


class Custody:
    """Only a holder can settle its messages here, so the process does it all as it leaves."""

    def holder(self, queue: str) -> int:
        return os.getpid()

    def take_over(self, reader: Reader[Any], holder: int, position: int) -> Message[Any] | None:
        return None

    def forgive(self, queue: str, holder: int) -> None:
        pass

    def leave(self, readers: Sequence[Reader[Any]], fail_overdue: Callable[[], object]) -> None:
        fail_overdue()
        for reader in readers:
            reader.close()


async def _old_bindings(at: Place, now: float) -> list[tuple[int, str, int]]:
    bucket, old = at.bucket, list[tuple[int, str, int]]()
    async with aclosing(pages(bucket.stream, bucket.prefix + at.key("bound", ">"))) as scan:
        async for page in scan:
            for entry in page:
                if entry.time / 1e6 > now - _BINDING_LIFE:
                    return old
                if (position := int(entry.body)) != NOWHERE:
                    old.append((entry.seq, entry.subject.split(".")[-2], position))
    return old


def _token(name: str) -> str:
    """Any text as a part of a key."""
    return sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
