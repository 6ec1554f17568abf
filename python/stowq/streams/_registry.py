"""This process's streams and relays, kept in step with settings that any process may change."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from stowq._errors import Closed, Error, Stalled, Unsupported
from stowq._os import descriptors, loops
from stowq._os.waiting import Flag
from stowq.streams import _changes
from stowq.streams._catalog import Catalog
from stowq.streams._counts import RefusalCounts
from stowq.streams._log import ThrottledLog
from stowq.streams._pull import PullGroup
from stowq.streams._relay import Relay
from stowq.streams._stream import Stream

P = ParamSpec("P")
T = TypeVar("T")

# How long deliveries in flight get to finish, when their relay is changed or the server stops.
_GRACE = 5.0
_CHECK_EVERY = 1.0
_RETENTION_EVERY = 60.0
# Streams are opened in turn, but one that takes longer than this is not waited for.
_OPEN_SECONDS = 0.1
# Descriptors. A stream has its directory, its queue's lock and newest section, and its open lock.
_PER_STREAM = 4
# A relay has its leader's lock, its ledger, the two ends of its reader's pipe, and a connection.
_PER_RELAY = 5
# So many, or a quarter of all, are left to answer requests with.
_LEAST_SPARE = 64


def _readers(stream: Stream) -> int:
    """A pull group takes about as many descriptors as a relay."""
    return len(stream.settings.relays) + len(stream.settings.groups)


class Registry:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.streams: dict[str, Stream] = {}
        self.bulkhead = loops.Bulkhead(1)
        """Runs what needs the catalog's lock."""
        self.refusals = RefusalCounts(str(catalog.root), catalog.run / "refusals")
        """Of the requests that reached no stream."""
        self._relays: dict[tuple[Stream, int], Relay] = {}
        self._groups: dict[tuple[Stream, str], PullGroup] = {}
        self.is_stopping = False
        """From then on, no poll waits."""
        self._given_descriptors: set[Stream] = set()
        self._revision = -1
        self._file_version: tuple[int, int] | None = None
        self._closed = False
        self._loading = asyncio.Lock()
        self._refreshing: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Future[object]] = set()
        self._log = ThrottledLog(str(catalog.root))

    async def change(
        self, change: Callable[Concatenate[Catalog, P], T], /, *args: P.args, **options: P.kwargs
    ) -> T:
        """Make `change` to the catalog, and return once this process acts on it."""
        result = await self.bulkhead.run(partial(change, self.catalog, *args, **options))
        await self.refresh()
        return result

    def is_stale(self) -> bool:
        return self.catalog.revision() != self._revision

    async def refresh(self) -> None:
        """Catch up with every change that was answered before this call."""
        # A reload that is under way may have read the settings too early; the next cannot have.
        for _ in range(2):
            if not self.is_stale():
                return
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._reload())
            # Shielded: a reload stops relays, and the caller may be one of them.
            await asyncio.shield(self._refreshing)

    async def _reload(self) -> None:
        async with self._loading:
            if self._closed:
                raise Closed("the server is stopping")
            # Taken before the settings are read, so that a change in between causes another reload.
            versions = self.catalog.revision(), self.catalog.file_version()
            contents = await loops.run(self.catalog.snapshot)
            for stream in list(self.streams.values()):
                if not contents.has(stream.settings):
                    self._close_later(self._close_stream(self.streams.pop(stream.id)))
            for name, settings in contents.streams.items():
                if name not in self.streams:
                    self.streams[name] = Stream(self.catalog, self.bulkhead, settings)
                    if self._give_descriptors(self.streams[name]):
                        await asyncio.wait([self.streams[name].recover()], timeout=_OPEN_SECONDS)
                elif self.streams[name].settings is settings:
                    continue
                await self.streams[name].update(settings)
            if self._file_version is None:
                await self._refuse_other_releases()
            self._match_relays()
            for stream, name in list(self._groups):
                self._stop_outdated_group(stream, name)
            self._revision, self._file_version = versions

    async def _refuse_other_releases(self) -> None:
        """Before any relay starts, raise if a process of another release has a queue open."""
        for opening in [each.recover() for each in self._given_descriptors if each.problem]:
            error = await asyncio.shield(opening)
            # A queue in a newer format is `Unsupported` too, but harms no other stream.
            if isinstance(error, Unsupported) and "another version of stowq" in str(error):
                raise error

    def _match_relays(self) -> None:
        wanted = {
            (stream, number): settings
            for stream in self.streams.values()
            for number, settings in stream.settings.relays.items()
        }
        for key, relay in list(self._relays.items()):
            if key not in wanted or not wanted[key].runs_like(relay.settings):
                self._close_later(self._relays.pop(key).stop(_GRACE if key in wanted else 0))
        for key, settings in wanted.items():
            if key not in self._relays:
                self._relays[key] = Relay(key[0], settings, self.refresh)
            self._relays[key].recheck_settings()

    def pull_group(self, stream: Stream, name: str) -> PullGroup:
        settings = stream.settings.pull_group(name)
        self._stop_outdated_group(stream, name)
        if (stream, name) not in self._groups:
            self._groups[stream, name] = PullGroup(stream, settings, self.refresh)
        return self._groups[stream, name]

    def _stop_outdated_group(self, stream: Stream, name: str) -> None:
        wanted = stream.settings.groups.get(name) if self.streams.get(stream.id) is stream else None
        if (stream, name) in self._groups and self._groups[stream, name].settings != wanted:
            self._close_later(self._groups.pop((stream, name)).stop())

    def end_waits(self) -> None:
        """Have long polls answered now, since a server that stops waits for its requests."""
        self.is_stopping = True
        for group in self._groups.values():
            group.end_waits()

    def descriptor_shortage(self, *, streams: int = 0, relays: int = 0) -> str | None:
        """Why so many more streams and relays cannot be opened, or None if they can."""
        streams += len(self._given_descriptors)
        relays += sum(_readers(each) for each in self._given_descriptors)
        limit = descriptors.limit()
        if streams * _PER_STREAM + relays * _PER_RELAY <= limit - max(_LEAST_SPARE, limit // 4):
            return None
        return (
            f"the server may open {limit:,} files, which is too few for more streams and relays: "
            f"raise `ulimit -n`, by {2 * _PER_STREAM} for each stream and {2 * _PER_RELAY} for "
            "each relay or group"
        )

    def _give_descriptors(self, stream: Stream) -> bool:
        """Whether `stream` may be opened. If not, that becomes its problem."""
        if stream not in self._given_descriptors:
            if shortage := self.descriptor_shortage(streams=1, relays=_readers(stream)):
                stream.problem = shortage
                self._log.exception(Error(f"the stream {stream.id!r} is unavailable: {shortage}"))
                return False
            self._given_descriptors.add(stream)
        return True

    async def maintain(self) -> None:
        """Do the background work until cancelled."""
        changed = Flag()
        stop_listening = self.catalog.listen(changed.set)
        try:
            await asyncio.gather(
                self._repeat(self._follow_settings, _CHECK_EVERY, changed),
                self._repeat(self._check_streams, _CHECK_EVERY, Flag()),
                self._repeat(self._share_refusals, _CHECK_EVERY, Flag()),
                self._repeat(self._check_catalog, _CHECK_EVERY, Flag()),
                self._repeat(self._collect_garbage, _RETENTION_EVERY, Flag()),
            )
        finally:
            stop_listening()

    async def _repeat(self, work: Callable[[], Awaitable[None]], every: float, due: Flag) -> None:
        while True:
            due.clear()
            try:
                await work()
            except Exception as error:
                self._log.exception(error)
            await due.wait_async(every)

    async def _follow_settings(self) -> None:
        await self.refresh()
        if self.catalog.file_version() != self._file_version:
            await self._reload()

    async def _check_streams(self) -> None:
        for name in list(self.streams):
            if (stream := self.streams.get(name)) is None:
                continue
            if (stream.problem or stream.bulkhead.stall) and self._give_descriptors(stream):
                await asyncio.wait([stream.recover()], timeout=_OPEN_SECONDS)
            elif stream.timings.requests or stream.timings.attempts:
                await stream.share_timings()

    async def _share_refusals(self) -> None:
        for refusals in [self.refusals, *(each.refusals for each in self.streams.values())]:
            if refusals.unshared:
                await refusals.share()

    async def _check_catalog(self) -> None:
        if self.bulkhead.stall:
            with suppress(Stalled):
                await self.bulkhead.probe(partial(_changes.purge, self.catalog))

    async def _collect_garbage(self) -> None:
        await self.refresh()
        for stream in list(self.streams.values()):
            try:
                if not (stream.problem or stream.bulkhead.stall):
                    await stream.reconcile()
                    await stream.call(_changes.apply_retention)
            except Error as error:
                if self.streams.get(stream.id) is stream:
                    stream.note_error(error)
                    self._log.exception(error)
        await self.change(_changes.purge)

    def _close_later(self, closing: Awaitable[object]) -> None:
        task = asyncio.ensure_future(closing)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _close_stream(self, stream: Stream) -> None:
        await stream.close()
        self._given_descriptors.discard(stream)

    async def close(self) -> None:
        async with self._loading:
            self._closed, self._revision = True, -1
            streams, self.streams = self.streams, {}
        relays = [relay.stop(_GRACE) for relay in self._relays.values()]
        groups = [group.stop() for group in self._groups.values()]
        await asyncio.gather(*relays, *groups, *self._closing, return_exceptions=True)
        await asyncio.gather(*(stream.close() for stream in streams.values()))
        await self._share_refusals()
