"""Where one queue lives: its stream of messages, and its manifest of options and groups."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from datetime import datetime
from secrets import token_hex
from time import monotonic
from typing import Any, Self

import msgspec
from nats.aio.msg import Msg

from stowq._backend.front.arguments import STORED_OPTIONS, microseconds
from stowq._errors import Closed, NotFound, Unsupported
from stowq._queue.options import from_stored, to_stored
from stowq._units import Place
from stowq.nats._client.address import Address
from stowq.nats._client.connection import ServerError
from stowq.nats._client.loop import Notifier, log
from stowq.nats._client.namespace import STREAM_PREFIX, Kind, Namespace
from stowq.nats._client.pulls import pages
from stowq.nats._client.stream import NO_STREAM, Span, Stream, code
from stowq.nats._queue import wire

Options = Mapping[str, int | None]

DEFAULT_GROUP = "default"

_DEFAULTS: dict[str, Any] = dict.fromkeys(STORED_OPTIONS) | {
    "overflow": "block",
    "max_item_bytes": "64MiB",
    "keep": 0,
    "dedup_window": 300,
    "section_bytes": "64MiB",
}
_AT_LEAST_ONE = ("max_items", "max_bytes", "max_age", "max_item_bytes")
_GROUP_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_MAX_CANCELLED = 256
# The shortest and the longest duplicate window that a server takes, in microseconds.
_WINDOW_RANGE = (100_000, 2**63 // 1000 // 2)
_RESEND_WINDOW = 120_000_000

DESCRIPTION = "stowq queue "
# Changes are announced. This bounds how long a lost announcement matters.
_MANIFEST_LIFE = 1
_BRIEF_WAIT = 0.5
_FIRST_WITH_BATCHES = (2, 12)
# As a stream's `max_msg_size`, it makes the server refuse every write.
_NOTHING_FITS = 1


class Group(msgspec.Struct):
    id: str
    start: int
    generation: int = 0
    """Counts seeks. A consumer's start is fixed, so each of them makes a new one."""
    passed: int = 0
    """Messages that the consumers of earlier generations had finished with."""
    paused: bool = False
    private: bool = False
    cancelled: list[int] = []
    cancelled_below: int = 0
    """A first delivery has metadata only if it is in `cancelled`, or below this."""

    def mark_cancelled(self, position: int) -> None:
        self.cancelled = sorted({*self.cancelled, position})
        if len(self.cancelled) > _MAX_CANCELLED:
            self.cancelled_below = max(self.cancelled_below, self.cancelled.pop(0) + 1)


class Manifest(msgspec.Struct):
    options: dict[str, int | None] = {}
    """Those that were given, in the units of `to_stored`."""
    groups: dict[str, Group] = {}
    floor: int = 1
    """What is below is gone, or may be purged at any moment: no group or replay starts there."""
    settled: int = 1
    """Where a topic's last group had got when it was removed. It counts while there is no group."""
    pruned: bool = False
    dropped: int = 0
    """By a limit, while there was no group."""
    retried: int = 0
    """Messages in the stream that only stand for retried dead letters."""
    priorities: list[int] = []
    """All but 0 that were ever used. Each is listed before its first message is stored."""
    completed: bool = False
    """Tells readers to look. The stream's configuration says whether it is so."""
    max_msg_size: int = -1
    """The stream's own, to put back when it is reopened."""

    @property
    def unclaimed(self) -> int:
        """The first position that waits for a group, while there is none."""
        return max(self.floor, self.settled)

    def stored_options(self) -> dict[str, int | None]:
        return to_stored(_DEFAULTS) | self.options

    def set_options(self, options: Options) -> None:
        for name, value in options.items():
            if value is None and _DEFAULTS.get(name) is not None:
                self.options.pop(name, None)
            else:
                self.options[name] = value


class Limits:
    """A manifest's options, ready for use. Durations are in microseconds."""

    def __init__(self, manifest: Manifest) -> None:
        stored: dict[str, Any] = manifest.stored_options()
        self.max_items: int | None = stored["max_items"]
        self.max_bytes: int | None = stored["max_bytes"]
        self.max_age: int | None = stored["max_age"]
        self.max_item_bytes: int = stored["max_item_bytes"]
        self.max_dead: int | None = stored["max_dead"]
        self.keep: int = stored["keep"]
        self.keep_items: int | None = stored.get("_keep_items")
        self.retry_room: int = stored.get("_retry_room") or 0
        self.dedup_window: int = stored["dedup_window"]
        self.overflow: str = from_stored(stored)["overflow"]
        self.bounded = self.max_items is not None or self.max_bytes is not None
        self.drops_oldest = self.bounded and self.overflow == "drop_oldest"

    @property
    def server_window(self) -> int:
        """In nanoseconds. With no dedup of users' ids, ours still make a resend safe."""
        low, high = _WINDOW_RANGE
        return min(max(self.dedup_window or _RESEND_WINDOW, low), high) * 1000


def check_options(options: Options) -> None:
    if options.get("compression") is not None:
        raise Unsupported(
            "compression is the server's to do on NATS: leave it out, and on NATS 2.10 or later "
            "set compression on the stream"
        )
    for name in _AT_LEAST_ONE:
        if options.get(name) == 0:
            raise ValueError(f"{name} must be more than 0, or None for no limit")


def in_lane(subject: str, priority: int) -> str:
    """The twin, for `priority`, of a subject of priority 0."""
    return f"{subject}.{priority}" if priority else subject


def check_group_name(name: str) -> None:
    if not _GROUP_NAME.fullmatch(name):
        raise ValueError(
            f"a group's name is 1 to 128 of the characters A-Z a-z 0-9 . _ -, not {name[:140]!r}"
        )


def adopt(manifest: Manifest, given: Options, holds_messages: bool) -> None:
    """Take on the options that a handle is opened with, unless that changes a live queue."""
    for name, value in given.items():
        if manifest.options.get(name, value) != value:
            stored, wanted = (
                from_stored({name: v}).get(name) for v in (manifest.options[name], value)
            )
            raise ValueError(
                f"the queue has {name}={stored!r}, not {wanted!r}: leave it out, or change it "
                "with configure"
            )
    new = given.keys() - manifest.options.keys()
    manifest.set_options(given)
    limits = Limits(manifest)
    dropping = {"max_age", "max_dead"}
    if limits.drops_oldest:
        dropping |= {"overflow", "max_items", "max_bytes"}
    if holds_messages and new & dropping:
        raise ValueError(
            f"{min(new & dropping)} could drop messages that the queue holds: set it with configure"
        )


class Storage:
    """The stream never has gaps: it is only appended to, and purged from its start."""

    def __init__(
        self, namespace: Namespace, stream: Stream, subjects: str, id: str, owner: Kind | None
    ) -> None:
        self.namespace = namespace
        self.address = namespace.address
        self.connection = namespace.connection
        self.bucket = namespace.bucket
        self.ack_wait = namespace.marker.ack_wait
        self.stream = stream
        self.id = id
        """In every key, so that a stream which is deleted and made again starts afresh."""
        self.subjects = subjects
        """Those of priority 0. Any other priority is one more token."""
        self.now_subject = self.subjects.replace("*", "now")
        self.later_subject = self.subjects.replace("*", "later")
        """For what is delayed, expires or is a placeholder, so that counts need read no others."""
        self.all_subjects = self.subjects.replace("*", ">")
        self.is_partition = owner == "bus"
        self.holds_jobs = owner == "tasks"
        """Expired jobs are delivered, since their outcomes are stored before they are settled."""
        self.lanes = [0]
        """The manifest's priorities and 0, highest first."""
        self.manifest = Manifest()
        self.limits = Limits(self.manifest)
        self.changed = Notifier()
        self._key = f"queue.{id}"
        self._changed_subject = f"stowq-changed.{id}"
        self._revision = 0
        self._fresh_until = 0.0
        self._announcements = self._announcements_read = 0
        self._placeholders: set[int] = set()
        self._placeholders_end = 1
        self._takes_batches: bool | None = None

    @classmethod
    async def open(cls, address: Address, options: Options, create: bool) -> Self:
        namespace = await Namespace.open(address, "queue", create=create)
        try:
            stream = Stream(namespace.connection, f"{STREAM_PREFIX}{address.token}")
            subjects = f"stowq.{address.token}.*"
            new = {
                "description": f"{DESCRIPTION}{token_hex(8)}",
                "subjects": [subjects],
                # Under any other retention an ack deletes the message, and a restart loses its id.
                "retention": "limits",
                # If an operator sets a limit, it must not delete what a reader holds.
                "discard": "new",
                "duplicate_window": Limits(Manifest(options=dict(options))).server_window,
            }
            config = await stream.open(new if create else None, namespace.bucket.replicas)
            if config is None:
                raise NotFound(f"there is no queue at {address}")
            if not (description := config.get("description", "")).startswith(DESCRIPTION):
                raise ValueError(f"the stream {stream.name} at {address.servers} is not stowq's")
            id, owner = description.removeprefix(DESCRIPTION), await namespace.kind_of_owner()
            storage = cls(namespace, stream, subjects, id, owner)
            await storage._adopt(options, config["duplicate_window"])
            await storage.connection.subscribe(storage._changed_subject, storage._on_changed)
            return storage
        except BaseException:
            await namespace.close()
            raise

    async def close(self) -> None:
        await self.connection.unsubscribe(self._changed_subject, self._on_changed)
        await self.namespace.close()

    async def refresh(self) -> Manifest:
        """The manifest as it is now."""
        asked, announcements = monotonic(), self._announcements
        entry = await self.bucket.read(self._key)
        self._announcements_read = max(self._announcements_read, announcements)
        if announcements == self._announcements:
            self._fresh_until = asked + _MANIFEST_LIFE
        if entry and entry.seq > self._revision:
            self._revision = entry.seq
            self.manifest = msgspec.json.decode(entry.body, type=Manifest)
            self.limits = Limits(self.manifest)
            self.lanes = sorted([0, *self.manifest.priorities], reverse=True)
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
            await self.connection.send(self._changed_subject)
            await self.connection.flush()
        return self.manifest

    async def configure(self, options: Options) -> None:
        fitted = await self._fit_window(options, (await self.refresh()).options)
        await self.change(lambda manifest: manifest.set_options(fitted))

    async def allow_batches(self) -> bool:
        """Whether the stream takes atomic batches. It is told to, if the server has them."""
        if self.connection.version < _FIRST_WITH_BATCHES:
            return False
        if self._takes_batches is None:
            try:
                self._takes_batches = "allow_atomic" in await self.stream.update(allow_atomic=True)
            except ServerError as error:
                log.warning("%s gets one message per round trip: %s", self.address, error)
                self._takes_batches = False
        return self._takes_batches

    async def check_exists(self) -> None:
        """For a write that nothing has answered."""
        if code(answer := await self.stream.try_call("STREAM.INFO")) == NO_STREAM:
            raise NotFound(f"the queue at {self.address} has been deleted")
        # Updates of a stream are not conditional, so another process's can undo `add_lanes`.
        if self.manifest.priorities and answer.get("config", {}).get("subjects") == [self.subjects]:
            await self.add_lanes(set())

    async def add_lanes(self, priorities: Set[int]) -> None:
        def add(manifest: Manifest) -> None:
            manifest.priorities = sorted({*manifest.priorities, *priorities})

        await self.stream.update(subjects=[self.subjects, f"{self.subjects}.*"])
        await self.change(add)

    async def count_by_lane(self) -> tuple[int, dict[int, int]]:
        """The stream's first sequence, and how many messages of each priority it stores."""
        request = self.stream.api_request("STREAM.INFO", {"subjects_filter": self.all_subjects})
        [answer] = await self.stream.calls([request])
        counts = Counter[int]()
        for subject, count in answer["state"].get("subjects", {}).items():
            counts[wire.lane(subject)] += count
        return answer["state"]["first_seq"], counts

    async def lane_of(self, seq: int) -> int:
        stored = await self.stream.get(seq) if self.manifest.priorities else None
        return wire.lane(stored.subject) if stored else 0

    def later_subjects(self) -> list[str]:
        with_priority = [f"{self.later_subject}.*"] if self.manifest.priorities else []
        return [self.later_subject, *with_priority]

    async def is_completed(self) -> bool:
        return await self._max_msg_size() == _NOTHING_FITS

    async def set_completed(self, completed: bool) -> None:
        """The server does the refusing, so no write can land after a reader has seen the end."""
        size = await self._max_msg_size()

        def prepare(manifest: Manifest) -> None:
            manifest.completed, manifest.max_msg_size = True, size

        if completed and size != _NOTHING_FITS:
            await self.change(prepare)
            await self.stream.update(max_msg_size=_NOTHING_FITS)
        elif not completed and size == _NOTHING_FITS:
            await self.stream.update(max_msg_size=(await self.refresh()).max_msg_size)
        # The opposite call may be under way elsewhere. Whichever ends last leaves the two agreeing.
        while (await self.refresh()).completed != (actual := await self.is_completed()):
            await self.change(lambda manifest: setattr(manifest, "completed", actual))

    @property
    def may_be_completed(self) -> bool:
        """False only if the manifest says so, and no change of it has been announced since."""
        return self.manifest.completed or self._announcements != self._announcements_read

    async def has_ended(self) -> bool:
        """`is_completed` as far as this process has heard, at no cost if it has heard nothing."""
        if self._announcements != self._announcements_read:
            await self.refresh()
        return self.manifest.completed and await self.is_completed()

    async def check_takes_writes(self) -> None:
        if await self.has_ended():
            await self.refuse_if_completed()

    async def refuse_if_completed(self) -> None:
        if await self.is_completed():
            raise Closed(f"the queue {self.address} is complete: call reopen() to write to it")

    async def _max_msg_size(self) -> int:
        return int((await self.stream.call("STREAM.INFO"))["config"].get("max_msg_size", -1))

    async def visible_span(self) -> Span:
        """Without what is gone for readers, and stored only so that its ids are remembered."""
        floor, span = (await self.refresh()).floor, await self.stream.span()
        return span._replace(first=min(max(span.first, floor), span.end))

    async def locate(self, start: Place) -> int:
        """The first stored position from `start` on, or the next one to be issued."""
        if isinstance(start, datetime):
            return await self.first_since(microseconds(start))
        span = await self.visible_span()
        if isinstance(start, int):
            return min(max(start, span.first), span.end)
        return span.first if start == "earliest" else span.end

    async def locate_last(self, count: int) -> int:
        span = await self.visible_span()
        start = span.end - count
        for seq in sorted(await self._placeholders_in(span), reverse=True):
            start -= seq >= start
        return max(start, span.first)

    async def count(self, start: int, end: int) -> int:
        span = await self.visible_span()
        stored = range(max(start, span.first), min(end, span.end))
        return len(stored) - sum(seq in stored for seq in await self._placeholders_in(span))

    async def first_since(self, time: int) -> int:
        return await self.stream.first_since(time, await self.visible_span())

    async def _placeholders_in(self, span: Span) -> set[int]:
        """The sequences in `span` that are no messages, but stand for retried dead letters."""
        if (await self.refresh()).retried:
            start = max(span.first, self._placeholders_end)
            for subject in self.later_subjects():
                async for page in pages(self.stream, subject, start, bodies=False):
                    self._placeholders.update(it.seq for it in page if wire.redrive(it.headers))
            self._placeholders_end = span.end
        self._placeholders = {seq for seq in self._placeholders if seq >= span.first}
        return self._placeholders

    async def _adopt(self, options: Options, window: int) -> None:
        known = (await self.refresh()).options
        # A window that differs from the stored one is refused below, and must change nothing.
        if window != Limits(Manifest(options={**options, **known})).server_window:
            new = {name: value for name, value in options.items() if name not in known}
            options = {**options, **await self._fit_window(new, known)}
        if any(known.get(name) != value for name, value in options.items()):
            span = await self.stream.span()
            await self.change(lambda manifest: adopt(manifest, options, span.first < span.end))

    async def _fit_window(self, options: Options, known: Options) -> Options:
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

    async def _on_changed(self, _: Msg) -> None:
        self._announcements += 1
        self._fresh_until = 0
        self.changed.notify()
