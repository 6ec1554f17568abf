"""Jobs' results, in a bucket of their own so that its size limit drops nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from hashlib import sha256

from nats.aio.msg import Msg

from stowq._backend.tasks import Result
from stowq.nats._bucket import Bucket, Write
from stowq.nats._loop import Loop, PerProcess
from stowq.nats._places import Home, Place
from stowq.nats._scan import pages

_EXPIRES = "Stowq-Expires"
_HEADER_ROOM = 256
_UNLIMITED = -1
# Results expire about in the order of their storing, so a prune passes only this many live ones.
_LOOK_AHEAD = 1000


class Results:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._bucket = PerProcess[Bucket]()
        self._limit: int | None = None

    @property
    def max_bytes(self) -> int:
        return self._home.live()[1].link.max_payload - _HEADER_ROOM

    def put(self, results: Sequence[Result], *, replace: bool, keep_newest: int | None) -> None:
        over = None if replace else 0
        writes = [
            Write(f"{each.queue}.{each.position}", each.body, over, {_EXPIRES: repr(each.expires)})
            for each in results
        ]
        bucket = self._bucket.get(self._open)
        self._home.call(lambda _: self._put(bucket, writes, keep_newest))

    def get(self, queue: str, position: int) -> Result | None:
        bucket = self._bucket.get(self._open)
        entry = self._home.call(lambda _: bucket.read(f"{queue}.{position}"))
        return entry and Result(queue, position, float(entry.headers[_EXPIRES]), entry.body)

    def announce(self, queue: str, positions: Iterable[int]) -> None:
        (loop, place), subjects = self._home.live(), [self._news(queue, at) for at in positions]

        async def send() -> None:
            for subject in subjects:
                await place.link.send(subject)

        loop.start(send)

    @contextmanager
    def watch(self, queue: str, position: int, wake: Callable[[], object]) -> Iterator[None]:
        (loop, place), subject = self._home.live(), self._news(queue, position)

        async def on_news(_: Msg) -> None:
            wake()

        async def listen() -> None:
            await place.link.listen(subject, on_news)
            await place.link.flush()

        try:
            loop.run(listen(), shielded=True)
            yield
        finally:
            loop.start(lambda: place.link.unlisten(subject, on_news))

    def prune(self, now: float) -> None:
        bucket = self._bucket.get(self._open)
        self._home.call(lambda _: _prune(bucket, now))

    def _news(self, queue: str, position: int) -> str:
        return f"stowq-done.{self._home.address.token}.{queue}.{position}"

    def _open(self, loop: Loop) -> Bucket:
        return self._home.call(_open_bucket)

    async def _put(self, bucket: Bucket, writes: Sequence[Write], keep_newest: int | None) -> None:
        if (limit := keep_newest or _UNLIMITED) != self._limit:
            await bucket.stream.update(max_msgs=limit)
            self._limit = limit
        if keep_newest != 0:
            await bucket.write_many(writes)


async def _open_bucket(place: Place) -> Bucket:
    address = place.address
    # A bucket's name cannot hold a path.
    suffix = (
        "" if address.name == address.root else f"_{sha256(address.name.encode()).hexdigest()[:12]}"
    )
    bucket = Bucket(place.link, f"stowq-results_{address.root}{suffix}")
    await bucket.open(create=True, replicas=place.bucket.replicas)
    return bucket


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
