"""Where one queue lives: its stream of messages, and its manifest in the bucket."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from secrets import token_hex
from time import monotonic

import msgspec
from nats.aio.msg import Msg

from stowq._backend.front.arguments import microseconds
from stowq._backend.queue import Place as Start
from stowq._errors import NotFound, Unsupported
from stowq.nats import _batches, _wire
from stowq.nats._address import Address
from stowq.nats._errors import ServerError
from stowq.nats._loop import Notifier, log
from stowq.nats._manifest import Limits, Manifest, adopt
from stowq.nats._places import STREAM_PREFIX, Place
from stowq.nats._scan import pages
from stowq.nats._stream import Span, Stream

_DESCRIPTION = "stowq queue "
# Changes are announced. This bounds how long a lost announcement matters.
_MANIFEST_LIFE = 1
_BRIEF_WAIT = 0.5


class Site:
    """The stream never has gaps: it is only appended to, and purged from its start."""

    def __init__(self, place: Place, stream: Stream, id: str) -> None:
        self.place = place
        self.address = place.address
        self.link = place.link
        self.bucket = place.bucket
        self.ack_wait = place.marker.ack_wait
        self.stream = stream
        self.id = id
        """In every key, so that a stream which is deleted and made again starts afresh."""
        self.subjects = _subjects(self.address)
        self.now_subject = self.subjects.replace("*", "now")
        self.later_subject = self.subjects.replace("*", "later")
        """For delayed messages and retried dead letters, so that counts need read no others."""
        self.manifest = Manifest()
        self.limits = Limits(self.manifest)
        self.changed = Notifier()
        self._key = f"queue.{id}"
        self._news = f"stowq-changed.{id}"
        self._revision = 0
        self._fresh_until = 0.0
        self._announcements = 0
        self._stand_ins: set[int] = set()
        self._stand_ins_end = 1
        self._takes_batches: bool | None = None

    @classmethod
    async def open(cls, address: Address, options: Mapping[str, int | None], create: bool) -> Site:
        place = await Place.open(address, "queue", create=create)
        try:
            stream = Stream(place.link, f"{STREAM_PREFIX}{address.token}")
            config = await stream.config()
            if config is None and create:
                config = await stream.create(_config(address, options), place.bucket.replicas)
            if config is None:
                raise NotFound(f"there is no queue at {address}")
            if not config.get("description", "").startswith(_DESCRIPTION):
                raise ValueError(f"the stream {stream.name} at {address.servers} is not stowq's")
            site = cls(place, stream, config["description"].removeprefix(_DESCRIPTION))
            await site._adopt(options, config["duplicate_window"])
            await site.link.listen(site._news, site._on_news)
            return site
        except BaseException:
            await place.close()
            raise

    async def close(self) -> None:
        await self.link.unlisten(self._news, self._on_news)
        await self.place.close()

    async def refresh(self) -> Manifest:
        """The manifest as it is now."""
        asked, announcements = monotonic(), self._announcements
        entry = await self.bucket.read(self._key)
        if announcements == self._announcements:
            self._fresh_until = asked + _MANIFEST_LIFE
        if entry and entry.seq > self._revision:
            self._revision = entry.seq
            self.manifest = msgspec.json.decode(entry.body, type=Manifest)
            self.limits = Limits(self.manifest)
        return self.manifest

    @property
    def is_fresh(self) -> bool:
        return monotonic() <= self._fresh_until

    async def refresh_if_stale(self) -> None:
        """A writer goes on with the limits that it knows while the bucket has no leader."""
        if not self.is_fresh:
            self._fresh_until = monotonic() + _MANIFEST_LIFE + _BRIEF_WAIT
            with suppress(TimeoutError):
                async with asyncio.timeout(_BRIEF_WAIT):
                    await self.refresh()

    async def change(self, mutate: Callable[[Manifest], object]) -> Manifest:
        """`mutate` may be called more than once. If it raises, nothing is changed."""

        def changed(manifest: Manifest | None) -> Manifest:
            mutate(manifest := manifest or Manifest())
            return manifest

        before = self._revision
        await self.bucket.update(self._key, Manifest, changed)
        await self.refresh()
        if self._revision != before:
            await self.link.send(self._news)
            await self.link.flush()
        return self.manifest

    async def configure(self, options: Mapping[str, int | None]) -> None:
        fitted = await self._fit_window(options, (await self.refresh()).options)
        await self.change(lambda manifest: manifest.set_options(fitted))

    async def allow_batches(self) -> bool:
        """Whether the stream takes atomic batches. It is told to, if the server has them."""
        if self.link.version < _batches.FIRST_WITH_BATCHES:
            return False
        if self._takes_batches is None:
            try:
                self._takes_batches = "allow_atomic" in await self.stream.update(allow_atomic=True)
            except ServerError as error:
                log.warning("%s gets one message per round trip: %s", self.address, error)
                self._takes_batches = False
        return self._takes_batches

    async def check_exists(self) -> None:
        [reply] = await self.link.ask([self.stream.request("STREAM.INFO")])
        if reply and b'"err_code":10059' in reply.data:
            raise NotFound(f"the queue at {self.address} has been deleted")

    async def visible_span(self) -> Span:
        """Without what is gone for readers, and stored only so that its ids are remembered."""
        floor, span = (await self.refresh()).floor, await self.stream.span()
        return span._replace(first=min(max(span.first, floor), span.end))

    async def locate(self, start: Start) -> int:
        """The first stored position from `start` on, or the next one to be issued."""
        if isinstance(start, datetime):
            return await self.first_since(microseconds(start))
        span = await self.visible_span()
        if isinstance(start, int):
            return min(max(start, span.first), span.end)
        return span.first if start == "earliest" else span.end

    async def first_since(self, time: int) -> int:
        return await self.stream.first_since(time, await self.visible_span())

    async def stand_ins(self, span: Span) -> set[int]:
        """The sequences in `span` that are no messages, but stand for retried dead letters."""
        if (await self.refresh()).retried:
            start = max(span.first, self._stand_ins_end)
            async for page in pages(self.stream, self.later_subject, start, bodies=False):
                self._stand_ins.update(each.seq for each in page if _wire.again(each.headers))
            self._stand_ins_end = span.end
        self._stand_ins = {seq for seq in self._stand_ins if seq >= span.first}
        return self._stand_ins

    async def _adopt(self, options: Mapping[str, int | None], window: int) -> None:
        known = (await self.refresh()).options
        # A window that differs from the stored one is refused below, and must change nothing.
        if window != Limits(Manifest(options={**options, **known})).server_window:
            new = {name: value for name, value in options.items() if name not in known}
            options = {**options, **await self._fit_window(new, known)}
        if any(known.get(name) != value for name, value in options.items()):
            span = await self.stream.span()
            await self.change(lambda manifest: adopt(manifest, options, span.first < span.end))

    async def _fit_window(
        self, options: Mapping[str, int | None], known: Mapping[str, int | None]
    ) -> Mapping[str, int | None]:
        """Set the stream's duplicate window. Only the default gives way to the server's limit."""
        (manifest := Manifest(options=dict(known))).set_options(options)
        wanted = Limits(manifest)
        config = await self.stream.update(duplicate_window=wanted.server_window)
        if config["duplicate_window"] == wanted.server_window or not wanted.dedup_window:
            return options
        longest = config["duplicate_window"] // 1000
        limit = f"{self.address.servers} remembers ids for at most {longest / 1e6:g} s"
        if "dedup_window" in manifest.options:
            await self.stream.update(duplicate_window=self.limits.server_window)
            raise Unsupported(
                f"{limit}, not for dedup_window={wanted.dedup_window / 1e6:g}: ask for less, or "
                "raise duplicate_window in the server's JetStream limits"
            )
        log.warning("%s, so that is the dedup_window of %s", limit, self.address)
        return {**options, "dedup_window": longest}

    async def _on_news(self, _: Msg) -> None:
        self._announcements += 1
        self._fresh_until = 0
        self.changed.notify()


def _subjects(address: Address) -> str:
    return f"stowq.{address.token}.*"


def _config(address: Address, options: Mapping[str, int | None]) -> dict[str, object]:
    return {
        "description": f"{_DESCRIPTION}{token_hex(8)}",
        "subjects": [_subjects(address)],
        # Under any other retention an ack deletes the message, and a restart then forgets its id.
        "retention": "limits",
        # If an operator sets a limit, it must not delete what a reader holds.
        "discard": "new",
        "duplicate_window": Limits(Manifest(options=dict(options))).server_window,
    }
