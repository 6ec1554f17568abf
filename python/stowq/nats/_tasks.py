"""Tasks on JetStream: a queue for each name, with results, marks and limits in buckets."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from hashlib import sha256
from secrets import token_hex
from typing import Any, TypeVar

from nats.aio.msg import Msg

from stowq._backend.queue import Message, Reader
from stowq._backend.tasks import NOWHERE, Result
from stowq._errors import Error, NotFound
from stowq._os.loops import on_callers_side
from stowq.nats._client import loop
from stowq.nats._client.address import Address
from stowq.nats._client.bucket import Bucket, Write
from stowq.nats._client.loop import PerProcess
from stowq.nats._client.namespace import Leases, Namespace, open_namespace
from stowq.nats._client.pulls import pages
from stowq.nats._queue.queue import Queue

_EXPIRES = "Stowq-Expires"
_HEADER_ROOM = 256
_UNLIMITED = -1
# Results expire about in the order of their storing, so a prune passes only this many live ones.
_LOOK_AHEAD = 1000
_BINDING_LIFE = 86_400
# Starts this close together, as a share of the period, are kept as one, at the time of the last.
_RATE_GRAIN = 1 / 64

T = TypeVar("T")
Starts = list[tuple[float, float, int]]
"""The first and the last time in each grain, and how many starts it had."""


class Results:
    """They have a bucket of their own, so that its limit on entries drops nothing else."""

    def __init__(self, namespace: PerProcess[Namespace]) -> None:
        self._namespace = namespace
        self._buckets: dict[Namespace, Bucket] = {}
        self._limit: int | None = None

    @property
    def max_bytes(self) -> int:
        return self._namespace.get().connection.max_payload - _HEADER_ROOM

    def put(self, results: Sequence[Result], *, replace: bool, keep_newest: int | None) -> None:
        over = None if replace else 0
        writes = [
            Write(f"{each.queue}.{each.position}", each.body, over, {_EXPIRES: repr(each.expires)})
            for each in results
        ]
        bucket = self.bucket()
        if (limit := keep_newest or _UNLIMITED) != self._limit:
            loop.run(bucket.stream.update(max_msgs=limit))
            self._limit = limit
        if keep_newest != 0:
            loop.run(bucket.write_many(writes))

    def get(self, queue: str, position: int) -> Result | None:
        if entry := loop.run(self.bucket().read(f"{queue}.{position}")):
            return Result(queue, position, float(entry.headers[_EXPIRES]), entry.body)
        return None

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        async def send(namespace: Namespace, positions: list[int]) -> None:
            for position in positions:
                await namespace.connection.send(_done_subject(namespace, queue, position))

        loop.start(send, self._namespace.get(), list(positions))

    @contextmanager
    def watch(self, queue: str, position: int, wake: Callable[[], object]) -> Iterator[None]:
        namespace, process = self._namespace.get(), loop.this_process()
        subject, notify = _done_subject(namespace, queue, position), on_callers_side(wake)

        async def on_done(_: Msg) -> None:
            notify()

        async def subscribe() -> None:
            await namespace.connection.subscribe(subject, on_done)
            await namespace.connection.flush()

        try:
            loop.run(subscribe(), shielded=True)
            yield
        finally:
            if process is loop.this_process():
                loop.start(namespace.connection.unsubscribe, subject, on_done)

    def bucket(self) -> Bucket:
        """Made at first use, once in each process."""
        namespace = self._namespace.get()
        if namespace not in self._buckets:
            name, root = namespace.address.name, namespace.address.root
            # A bucket's name cannot hold a path.
            suffix = "" if name == root else f"_{sha256(name.encode()).hexdigest()[:12]}"
            bucket = Bucket(namespace.connection, f"stowq-results_{root}{suffix}")
            loop.run(bucket.open(create=True, replicas=namespace.bucket.replicas))
            self._buckets[namespace] = bucket
        return self._buckets[namespace]


def _done_subject(namespace: Namespace, queue: str, position: int) -> str:
    return f"stowq-done.{namespace.address.token}.{queue}.{position}"


class Store:
    descriptors_per_queue = 2

    def __init__(self, address: Address, create: bool) -> None:
        self._namespace = open_namespace(address, "tasks", create=create)
        self._queues: dict[str, Queue[Any]] = {}
        self.secret = self._namespace.get().marker.secret
        self.results = Results(self._namespace)
        self.marks = Marks(self._namespace)
        self.limits = Limits(self._namespace)
        self.custody = Custody()

    def queue(self, name: str, *, create: bool = True) -> Queue[Any]:
        if name not in self._queues:
            address = self._namespace.get().below(f"queues/{name}")
            opened = Queue[Any]._at(address, create=create, groups=("default",))
            if self._queues.setdefault(name, opened) is not opened:
                opened.close()
        return self._queues[name]

    def queue_names(self) -> list[str]:
        inner = self._namespace.call(Namespace.inner_queues)
        return [name.removeprefix("queues/") for name in inner]

    def make_room(self, queue: str, jobs: int, *, most: int | None) -> None:
        """The server's disk is its own to manage."""

    def fit_room(self, jobs: Mapping[str, int]) -> None:
        pass

    def with_room(self, step: Callable[[], T]) -> T:
        return step()

    def check_writable(self) -> None:
        self.results.get("default", NOWHERE)  # which makes their bucket

    def prune(self, now: float) -> None:
        loop.run(_prune_results(self.results.bucket(), now))
        spent = []
        for revision, queue, position in self._namespace.call(lambda it: _old_bindings(it, now)):
            with suppress(NotFound):
                progress = self.queue(queue, create=False)._inner.progress(position)
                is_settled = progress is not None and progress.state == "settled"
                if is_settled and not self.results.get(queue, position):
                    spent.append(revision)
        self._namespace.call(lambda it: it.bucket.stream.delete(spent))

    def close(self) -> None:
        try:
            for queue in list(self._queues.values()):
                queue.close()
        finally:
            self._namespace.close()


class Marks:
    def __init__(self, namespace: PerProcess[Namespace]) -> None:
        self._namespace = namespace

    def read(self, name: str) -> str | None:
        entry = self._namespace.call(lambda it: it.read("mark", _token(name)))
        return entry.body.decode() if entry else None

    def swap(self, name: str, old: str | None, new: str) -> bool:
        async def swap(namespace: Namespace) -> bool:
            entry = await namespace.read("mark", _token(name))
            is_unchanged = (entry.body.decode() if entry else None) == old
            return is_unchanged and await namespace.write(new.encode(), entry, "mark", _token(name))

        return self._namespace.call(swap)

    def bind(self, queue: str, positions: Mapping[str, int]) -> dict[str, int]:
        async def bind(namespace: Namespace) -> dict[str, int]:
            keys = {name: namespace.key("bound", queue, _token(name)) for name in positions}
            writes = [Write(key, b"%d" % positions[name], 0) for name, key in keys.items()]
            revisions = await namespace.bucket.write_many(writes)
            taken = [name for name, revision in zip(keys, revisions, strict=True) if not revision]
            entries = await namespace.bucket.read_many([keys[name] for name in taken])
            earlier = {name: int(e.body) for name, e in zip(taken, entries, strict=True) if e}
            return {**positions, **earlier}

        return self._namespace.call(bind)

    def bound(self, queue: str, name: str) -> int | None:
        entry = self._namespace.call(lambda it: it.read("bound", queue, _token(name)))
        return int(entry.body) if entry else None


class Limits:
    def __init__(self, namespace: PerProcess[Namespace]) -> None:
        self._namespace = namespace
        self._slots: dict[tuple[Namespace, str], Leases] = {}

    def take_turn(self, task: str, count: int, period: float) -> float:
        async def take(namespace: Namespace) -> float:
            clock, wait = await namespace.bucket.clock(), 0.0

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

            await namespace.bucket.update(namespace.key("rate", _token(task)), Starts, counted)
            return wait

        return self._namespace.call(take)

    def take_slot(self, task: str, limit: int) -> Callable[[], object] | None:
        namespace, name = self._namespace.get(), token_hex(8)
        fresh = Leases(namespace, namespace.key("slots", _token(task)))
        slots = self._slots.setdefault((namespace, task), fresh)

        def free() -> None:
            with suppress(Error):  # then its lease runs out
                loop.finish(slots.release(name))

        return free if loop.run(slots.acquire(name, limit)) else None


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


async def _prune_results(bucket: Bucket, now: float) -> None:
    floor, live = 0, 0
    async with aclosing(pages(bucket.stream, f"{bucket.prefix}>", bodies=False)) as scan:
        async for page in scan:
            scattered = []
            for entry in page:
                if float(entry.headers[_EXPIRES]) > now:
                    live += 1
                elif live:
                    scattered.append(entry.seq)
                else:
                    floor = entry.seq + 1
            await bucket.stream.delete(scattered)
            if live >= _LOOK_AHEAD:
                break
    await bucket.stream.purge_below(floor)


async def _old_bindings(namespace: Namespace, now: float) -> list[tuple[int, str, int]]:
    bucket, old = namespace.bucket, list[tuple[int, str, int]]()
    async with aclosing(pages(bucket.stream, bucket.prefix + namespace.key("bound", ">"))) as scan:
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
