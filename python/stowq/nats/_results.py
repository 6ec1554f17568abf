"""Jobs' results, in a bucket of their own so that its size limit drops nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from hashlib import sha256

from nats.aio.msg import Msg

from stowq._backend.tasks import Result
from stowq._os.loops import on_callers_side
from stowq.nats import _loop
from stowq.nats._bucket import Bucket, Write
from stowq.nats._loop import PerProcess
from stowq.nats._places import Place
from stowq.nats._scan import pages

_EXPIRES = "Stowq-Expires"
_HEADER_ROOM = 256
_UNLIMITED = -1
# Results expire about in the order of their storing, so a prune passes only this many live ones.
_LOOK_AHEAD = 1000


class Results:
    def __init__(self, home: PerProcess[Place]) -> None:
        self._home = home
        self._buckets: dict[Place, Bucket] = {}
        self._limit: int | None = None

    @property
    def max_bytes(self) -> int:
        return self._home.get().link.max_payload - _HEADER_ROOM

    def put(self, results: Sequence[Result], *, replace: bool, keep_newest: int | None) -> None:
        over = None if replace else 0
        writes = [
            Write(f"{each.queue}.{each.position}", each.body, over, {_EXPIRES: repr(each.expires)})
            for each in results
        ]

        async def put(at: Place) -> None:
            bucket = await self._bucket(at)
            if (limit := keep_newest or _UNLIMITED) != self._limit:
                await bucket.stream.update(max_msgs=limit)
                self._limit = limit
            if keep_newest != 0:
                await bucket.write_many(writes)

        self._home.call(put)

    def get(self, queue: str, position: int) -> Result | None:
        async def get(at: Place) -> Result | None:
            entry = await (await self._bucket(at)).read(f"{queue}.{position}")
            return entry and Result(queue, position, float(entry.headers[_EXPIRES]), entry.body)

        return self._home.call(get)

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        async def send(at: Place, positions: list[int]) -> None:
            for position in positions:
                await at.link.send(_done_subject(at, queue, position))

        _loop.start(send, self._home.get(), list(positions))

    @contextmanager
    def watch(self, queue: str, position: int, wake: Callable[[], object]) -> Iterator[None]:
        at, process = self._home.get(), _loop.this_process()
        subject, notify = _done_subject(at, queue, position), on_callers_side(wake)

        async def on_done(_: Msg) -> None:
            notify()

        async def listen() -> None:
            await at.link.listen(subject, on_done)
            await at.link.flush()

        try:
            _loop.run(listen(), shielded=True)
            yield
        finally:
            if process is _loop.this_process():
                _loop.start(at.link.unlisten, subject, on_done)

    def prune(self, now: float) -> None:
        async def prune(at: Place) -> None:
            await _prune(await self._bucket(at), now)

        self._home.call(prune)

    async def _bucket(self, at: Place) -> Bucket:
        """Made at first use, once in each process."""
        if at not in self._buckets:
            name, root = at.address.name, at.address.root
            # A bucket's name cannot hold a path.
            suffix = "" if name == root else f"_{sha256(name.encode()).hexdigest()[:12]}"
            bucket = Bucket(at.link, f"stowq-results_{root}{suffix}")
            await bucket.open(create=True, replicas=at.bucket.replicas)
            self._buckets[at] = bucket
        return self._buckets[at]


def _done_subject(at: Place, queue: str, position: int) -> str:
    return f"stowq-done.{at.address.token}.{queue}.{position}"


async def _prune(bucket: Bucket, now: float) -> None:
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
