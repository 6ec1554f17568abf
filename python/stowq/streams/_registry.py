"""This process's streams, kept in step with the settings that any process may change."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from stowq._errors import Closed, Error
from stowq._os import descriptors
from stowq.streams import _changes
from stowq.streams._catalog import Catalog, no_such_stream
from stowq.streams._log import Complaints
from stowq.streams._relay import GRACE
from stowq.streams._settings import StreamSettings
from stowq.streams._stream import Stream

# Requests and deliveries look for changes themselves; this is for a process that has neither.
_WATCH_EVERY = 0.1
_MEND_EVERY = 1.0
_RETENTION_EVERY = 60.0


class View:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.streams: dict[str, Stream] = {}
        self.allowance = Allowance(str(catalog.root))
        self.changes_under_way = 0
        self._revision = catalog.revision
        self._seen = -1
        self._closed = False
        self._changing = asyncio.Lock()
        self._refreshing: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._complaints = Complaints(str(catalog.root))

    def stream(self, stream_id: str) -> Stream:
        if stream_id not in self.streams:
            raise no_such_stream(stream_id)
        return self.streams[stream_id]

    def is_stale(self) -> bool:
        return self._revision[0] != self._seen

    async def refresh(self) -> None:
        """Catch up with every change that was made before this call."""
        # A reload that is under way may have read the settings too early; the next cannot have.
        for _ in range(2):
            if not self.is_stale():
                return
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._reload())
            # Shielded: a reload stops relays, and the caller may be one of them.
            await asyncio.shield(self._refreshing)

    async def _reload(self) -> None:
        async with self._changing:
            if self._closed:
                raise Closed("the server is stopping")
            revision, contents = await asyncio.to_thread(self.catalog.snapshot)
            for name, stream in list(self.streams.items()):
                if (
                    name not in contents.streams
                    or contents.streams[name].uid != stream.settings.uid
                ):
                    self._close_later(self.streams.pop(name), grace=0)
            for name, settings in contents.streams.items():
                if name not in self.streams:
                    self.streams[name] = Stream(self, settings)
                    await self.streams[name].mend()
                await self.streams[name].follow(settings)
            self._seen = revision

    def _close_later(self, stream: Stream, grace: float) -> None:
        task = asyncio.create_task(stream.close(grace))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def keep_up(self) -> None:
        """Do the chores until cancelled."""
        await asyncio.gather(
            self._repeat(self.refresh, _WATCH_EVERY),
            self._repeat(self._look_after_streams, _MEND_EVERY),
            self._repeat(self._clean_up, _RETENTION_EVERY),
        )

    async def _repeat(self, chore: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            try:
                await chore()
            except Exception as error:
                self._complaints.about(error)
            await asyncio.sleep(seconds)

    async def _look_after_streams(self) -> None:
        for stream in list(self.streams.values()):
            if stream.problem is not None:
                async with self._changing:
                    if self.streams.get(stream.id) is stream:
                        await stream.mend()
            if stream.timings.has_news:
                await stream.share_timings()

    async def _clean_up(self) -> None:
        await self.refresh()
        for stream in list(self.streams.values()):
            try:
                if stream.problem is None:
                    await asyncio.to_thread(stream.apply_retention)
            except Error as error:
                if self.streams.get(stream.id) is stream:
                    stream.notice(error)
                    self._complaints.about(error)
        await asyncio.to_thread(_changes.purge, self.catalog)

    async def close(self) -> None:
        async with self._changing:
            self._closed, self._seen = True, -1
            while self.streams:
                self._close_later(self.streams.popitem()[1], GRACE)
        await asyncio.gather(*self._closing)


# Its directory, its queue's lock and newest section, and the lock that says that it is open.
_PER_STREAM = 4
# Its turn, its ledger, the two ends of its reader's pipe, and a connection.
_PER_RELAY = 5
_LEAST_SPARE = 64


class Allowance:
    def __init__(self, subject: str) -> None:
        self._granted: dict[str, int] = {}
        self._complaints = Complaints(subject)

    def shortage(self, *, streams: int = 0, relays: int = 0) -> str | None:
        """Why so many more cannot be opened, or None if they can."""
        limit = descriptors.limit()
        wanted = sum(self._granted.values()) + streams * _PER_STREAM + relays * _PER_RELAY
        if wanted <= limit - max(_LEAST_SPARE, limit // 4):
            return None
        return (
            f"the server may open {limit:,} files, which is too few for more streams and relays: "
            f"raise `ulimit -n`, by {2 * _PER_STREAM} for each stream and {2 * _PER_RELAY} for "
            "each relay"
        )

    def grant(self, stream: StreamSettings) -> str | None:
        """Set aside what `stream` needs. Returns the shortage, which is logged, if there is one."""
        self.give_back(stream)
        if shortage := self.shortage(streams=1, relays=len(stream.relays)):
            text = f"the stream {stream.stream_id!r} is unavailable: {shortage}"
            self._complaints.log(logging.ERROR, text)
        else:
            self._granted[stream.uid] = _needs(stream)
        return shortage

    def update(self, stream: StreamSettings) -> None:
        if stream.uid in self._granted:
            self._granted[stream.uid] = _needs(stream)

    def give_back(self, stream: StreamSettings) -> None:
        self._granted.pop(stream.uid, None)


def _needs(stream: StreamSettings) -> int:
    return _PER_STREAM + _PER_RELAY * len(stream.relays)
