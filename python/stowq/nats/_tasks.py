"""Tasks on JetStream: a queue for each name, with all else in key-value buckets."""

import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from hashlib import sha256
from secrets import token_hex
from typing import Any, TypeVar

import msgspec
from nats.aio.msg import Msg

from stowq._backend.queue import Message, Reader
from stowq._backend.tasks import NOWHERE, Result, Worker
from stowq._errors import DiskFull, Error, NotFound
from stowq._os.loops import on_callers_side
from stowq.nats._client import loop
from stowq.nats._client.address import Address
from stowq.nats._client.bucket import Bucket, Write
from stowq.nats._client.loop import PerProcess
from stowq.nats._client.namespace import (
    STREAM_PREFIX,
    Leases,
    LeaseTable,
    Namespace,
    open_namespace,
)
from stowq.nats._client.pulls import pages
from stowq.nats._client.stream import Stored, Stream
from stowq.nats._gate import Gate
from stowq.nats._queue.queue import Queue
from stowq.nats._records import Records, first_after, token

_EXPIRES = "Stowq-Expires"
# For headers, and for the key of a record that is as large as a result.
_HEADER_ROOM = 1024
_UNLIMITED = -1
# Results expire about in the order of their storing, so a prune passes only this many live ones.
_LOOK_AHEAD = 1000
_BINDING_LIFE = 86_400
# Starts this close together, as a share of the period, are kept as one, at the time of the last.
_RATE_GRAIN = 1 / 64

T = TypeVar("T")
Starts = list[tuple[float, float, int]]
"""The first and the last time in each grain, and how many starts it had."""
Positions = dict[str, int]


class Buckets:
    """The buckets that tasks have beside their name's. Each is made at first use."""

    def __init__(self, namespace: PerProcess[Namespace]) -> None:
        self._namespace = namespace
        self._opened: dict[tuple[Namespace, str], Bucket] = {}

    def get(self, role: str) -> Bucket:
        namespace = self._namespace.get()
        if (namespace, role) not in self._opened:
            name, root = namespace.address.name, namespace.address.root
            # A bucket's name cannot hold a path.
            suffix = "" if name == root else f"_{sha256(name.encode()).hexdigest()[:12]}"
            bucket = Bucket(namespace.connection, f"stowq-{role}_{root}{suffix}")
            loop.run(bucket.open(create=True, replicas=namespace.bucket.replicas))
            self._opened.setdefault((namespace, role), bucket)
        return self._opened[namespace, role]


class Results:
    """They have a bucket of their own, so that its limit on entries drops nothing else."""

    def __init__(self, namespace: PerProcess[Namespace], bucket: Callable[[], Bucket]) -> None:
        self._namespace = namespace
        self._bucket = bucket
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
        bucket = self._bucket()
        if (limit := keep_newest or _UNLIMITED) != self._limit:
            loop.run(_set_limit(self._namespace.get(), bucket, limit))
            self._limit = limit
        if keep_newest != 0:
            loop.run(bucket.write_many(writes))

    def get(self, queue: str, position: int) -> Result | None:
        return self.get_many([(queue, position)])[0]

    def get_many(self, jobs: Sequence[tuple[str, int]]) -> list[Result | None]:
        keys = [f"{queue}.{position}" for queue, position in jobs]
        entries = loop.run(self._bucket().read_many(keys))
        return [_result(entry) if entry else None for entry in entries]

    def since(self, number: int, limit: int) -> list[tuple[int, Result]]:
        entries = loop.run(first_after(self._bucket(), ">", number, limit))
        return [(entry.seq, _result(entry)) for entry in entries]

    def forgotten(self, queue: str) -> int:
        return loop.run(_forgotten(self._namespace.get(), self._bucket())).get(queue, NOWHERE)

    def prune(self, now: float) -> None:
        loop.run(_prune_results(self._namespace.get(), self._bucket(), now))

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


def _result(entry: Stored) -> Result:
    queue, position = entry.subject.split(".")[-2:]
    return Result(queue, int(position), float(entry.headers[_EXPIRES]), entry.body)


def _done_subject(namespace: Namespace, queue: str, position: int) -> str:
    return f"stowq-done.{namespace.address.token}.{queue}.{position}"


class Store:
    descriptors_per_queue = 2
    index_path = None

    def __init__(self, address: Address, create: bool) -> None:
        self._namespace = open_namespace(address, "tasks", create=create)
        self._queues: dict[str, Queue[Any]] = {}
        self.secret = self._namespace.get().marker.secret
        buckets = Buckets(self._namespace)
        self.results = Results(self._namespace, partial(buckets.get, "results"))
        self.records = Records(partial(buckets.get, "jobs"))
        self.presence = Presence(self._namespace)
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

    def gate(self, worker: Worker) -> Gate:
        return Gate(worker, self.limits, self.queue)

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
        self.results.prune(now)
        self.presence.prune()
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


class Presence:
    """Each process has a table of leases to itself, so renewals never contend.

    The name of its one lease is the body.
    """

    def __init__(self, namespace: PerProcess[Namespace]) -> None:
        self._namespace = namespace

    def join(self, body: bytes) -> Callable[[], object]:
        namespace, process, name = (
            self._namespace.get(),
            loop.this_process(),
            b64encode(body).decode(),
        )
        leases = Leases(namespace, namespace.key("workers", token_hex(8)))
        loop.run(leases.acquire(name))

        def leave() -> None:
            if process is loop.this_process():
                with suppress(Error):  # then its lease runs out
                    loop.finish(leases.release(name))

        return leave

    def live(self) -> list[bytes]:
        tables = self._namespace.call(_workers).values()
        return [b64decode(name) for names in tables for name in names]

    def prune(self) -> None:
        ended = [
            revision for revision, names in self._namespace.call(_workers).items() if not names
        ]
        self._namespace.call(lambda it: it.bucket.stream.delete(ended))


async def _workers(namespace: Namespace) -> dict[int, list[str]]:
    """By the revision of each process's table, the names of its live leases."""
    bucket, latest = namespace.bucket, dict[str, Stored]()
    async for page in pages(bucket.stream, bucket.prefix + namespace.key("workers", "*")):
        latest |= {entry.subject: entry for entry in page}
    moment = (await bucket.clock())() if latest else 0
    tables = {each.seq: msgspec.json.decode(each.body, type=LeaseTable) for each in latest.values()}
    return {
        at: [name for name, it in table.items() if it.ends > moment] for at, table in tables.items()
    }


class Marks:
    def __init__(self, namespace: PerProcess[Namespace]) -> None:
        self._namespace = namespace

    def read(self, name: str) -> str | None:
        entry = self._namespace.call(lambda it: it.read("mark", token(name)))
        return entry.body.decode() if entry else None

    def swap(self, name: str, old: str | None, new: str) -> bool:
        async def swap(namespace: Namespace) -> bool:
            entry = await namespace.read("mark", token(name))
            is_unchanged = (entry.body.decode() if entry else None) == old
            return is_unchanged and await namespace.write(new.encode(), entry, "mark", token(name))

        return self._namespace.call(swap)

    def bind(self, queue: str, positions: Mapping[str, int]) -> dict[str, int]:
        async def bind(namespace: Namespace) -> dict[str, int]:
            keys = {name: namespace.key("bound", queue, token(name)) for name in positions}
            writes = [Write(key, b"%d" % positions[name], 0) for name, key in keys.items()]
            revisions = await namespace.bucket.write_many(writes)
            taken = [name for name, revision in zip(keys, revisions, strict=True) if not revision]
            entries = await namespace.bucket.read_many([keys[name] for name in taken])
            earlier = {name: int(e.body) for name, e in zip(taken, entries, strict=True) if e}
            return {**positions, **earlier}

        return self._namespace.call(bind)

    def bound(self, queue: str, name: str) -> int | None:
        entry = self._namespace.call(lambda it: it.read("bound", queue, token(name)))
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

            await namespace.bucket.update(namespace.key("rate", token(task)), Starts, counted)
            return wait

        return self._namespace.call(take)

    def take_slot(self, task: str, limit: int) -> Callable[[], object] | None:
        namespace, name = self._namespace.get(), token_hex(8)
        fresh = Leases(namespace, namespace.key("slots", token(task)))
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


async def _forgotten(namespace: Namespace, results: Bucket) -> Positions:
    """By queue, the highest position whose result may have been deleted.

    A prune notes what it deletes. What the server drops for `max_msgs`, and what was deleted before
    the first note, can have been any result.
    """
    noted = await namespace.bucket.load(namespace.key("forgotten"), Positions)
    info = await results.stream.call("STREAM.INFO")
    written = info["state"]["last_seq"]
    if 0 < info["config"]["max_msgs"] < written:
        return await _newest_positions(namespace)
    if noted is None:
        is_whole = info["state"]["messages"] == written
        return await _note_forgotten(
            namespace, {} if is_whole else await _newest_positions(namespace)
        )
    return noted


async def _note_forgotten(namespace: Namespace, positions: Positions) -> Positions:
    def raised(noted: Positions | None) -> Positions:
        noted = noted or {}
        return noted | {queue: max(at, noted.get(queue, at)) for queue, at in positions.items()}

    return await namespace.bucket.update(namespace.key("forgotten"), Positions, raised)


async def _newest_positions(namespace: Namespace) -> Positions:
    newest = {}
    for name in await namespace.inner_queues():
        stream = Stream(namespace.connection, STREAM_PREFIX + namespace.below(name).token)
        newest[name.removeprefix("queues/")] = (await stream.span()).end - 1
    return newest


async def _set_limit(namespace: Namespace, results: Bucket, limit: int) -> None:
    # Once the old limit is gone, nothing shows that it has dropped results.
    await _note_forgotten(namespace, await _forgotten(namespace, results))
    await results.stream.update(max_msgs=limit)


async def _prune_results(namespace: Namespace, bucket: Bucket, now: float) -> None:
    floor, live, scattered, highest = 0, 0, list[int](), Positions()
    async with aclosing(pages(bucket.stream, f"{bucket.prefix}>", bodies=False)) as scan:
        async for page in scan:
            for entry in page:
                queue, position, expires, _ = _result(entry)
                if expires > now:
                    live += 1
                    continue
                highest[queue] = max(position, highest.get(queue, position))
                if live:
                    scattered.append(entry.seq)
                else:
                    floor = entry.seq + 1
            if live >= _LOOK_AHEAD:
                break

    async def note() -> None:
        await _forgotten(namespace, bucket)
        await _note_forgotten(namespace, highest)

    async def delete() -> None:
        await bucket.stream.delete(scattered)
        await bucket.stream.purge_below(floor)

    if highest:
        try:
            await note()
        except DiskFull:  # Only deleting makes room for the note.
            await delete()
            await note()
        else:
            await delete()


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
