"""What is stored about streams and relays. The admin API checks values before they get here."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stowq._errors import NotFound
from stowq._native import Retry

T = TypeVar("T")

Scheme: TypeAlias = Literal["hex", "base64", "stripe", "standard"]
Backoff: TypeAlias = Literal["linear", "exponential"]
OnDead: TypeAlias = Literal["continue", "hold"]
Start: TypeAlias = Literal["earliest", "latest"]
Span: TypeAlias = tuple[int, int]
"""From one position to just before another."""

# Safe as a file name, in a URL and in a shell, and never taken for an option.
STREAM_ID = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
# An API key or an ingest key: what survives the journey in a header unchanged.
KEY = r"^[!-~]([ -~]*[!-~])?$"
ORDERED_KEY = "ordered"
"""The queue key of the messages that are in order with one another and name no key."""
MAX_RETENTION_HOURS = 24 * 365 * 50
DEDUP_HEADER = "Idempotency-Key"
DEDUP_WINDOW_SECONDS = 24 * 3600
MAX_DEDUP_WINDOW_SECONDS = 365 * 24 * 3600
_RELAY_GROUP = re.compile(r"relay-([0-9]+)")
_REPLAY_GROUP = re.compile(r"relay-[0-9]+-replay-[0-9]+")
BODY_HEADERS = ("content-type", "content-encoding")
"""Stored and relayed whatever `keep_headers` says."""
_ATTEMPTS = 3
_BACKOFF_MS = 1000


class Hmac(Struct, frozen=True, rename="camel"):
    """How a stream's sender signs."""

    header: str
    secret: str
    scheme: Scheme


class Replaced(Struct, Generic[T], frozen=True):
    """A credential that has been replaced, and is still good for a while."""

    value: T
    until: datetime

    @property
    def is_good(self) -> bool:
        return datetime.now(UTC) < self.until


def good_credentials(current: T | None, old: Replaced[T] | None) -> list[T]:
    """The current one first."""
    good = [] if current is None else [current]
    return [*good, old.value] if old is not None and old.is_good else good


class DeliverySettings(Struct, frozen=True, rename="camel"):
    """What a relay and a pull group have in common."""

    retry_attempts: int | None
    retry_backoff_ms: int | None
    backoff: Backoff
    start: Start
    on_dead: OnDead

    @property
    def reader_on_dead(self) -> Literal["continue", "hold_key"]:
        return "hold_key" if self.on_dead == "hold" else "continue"

    @property
    def own_schedule(self) -> tuple[int, int] | None:
        """Attempts and the first wait in milliseconds, or None where the queue's policy applies."""
        attempts, wait = self.retry_attempts, self.retry_backoff_ms
        if attempts is None and wait is None:
            return None
        return attempts or _ATTEMPTS, _BACKOFF_MS if wait is None else wait

    @property
    def retry(self) -> Retry:
        if self.own_schedule is None:
            return Retry()
        attempts, wait = self.own_schedule[0], self.own_schedule[1] / 1000
        if self.backoff == "exponential" or attempts == 1:
            return Retry(attempts=attempts, delay=wait, jitter=0)
        return Retry(delays=[wait * attempt for attempt in range(1, attempts)])


class FilterSettings(Struct, frozen=True):
    headers: dict[str, Any] = {}
    body: dict[str, Any] = {}


class ReplaySettings(Struct, frozen=True):
    """Messages to send again. They have a group of their own, so the relay's loses nothing."""

    group: str
    spans: tuple[Span, ...]
    """In order."""
    count: int


class Replays(Struct, frozen=True):
    waiting: tuple[ReplaySettings, ...] = ()
    """The first is under way."""
    added: int = 0
    # What those that have ended had counted.
    relayed: int = 0
    failed: int = 0


class RelaySettings(DeliverySettings, frozen=True, rename="camel"):
    config_id: int
    endpoint_url: str
    http_method: str
    headers: dict[str, str]
    timeout_ms: int
    signing_secret: str
    old_signing_secrets: tuple[Replaced[str], ...] = ()
    filter: FilterSettings | None = None
    circuit_breaker: bool = True
    revision: int = 0
    """Rises with each change but those of `replays`, and the relay then starts afresh."""
    replays: Replays = Replays()

    @property
    def group(self) -> str:
        return f"relay-{self.config_id}"

    @property
    def label(self) -> str:
        return f"relay {self.config_id}"

    def runs_like(self, other: "RelaySettings") -> bool:
        """A relay follows its replays as it runs, and is restarted for any other difference."""
        return replace(self, replays=other.replays) == other


class GroupSettings(DeliverySettings, frozen=True, rename="camel"):
    """A pull group: one that workers receive from over HTTP."""

    group: str
    consume_key: str | None
    receipt_secret: str
    """Signs its receipts, and tells it from an earlier group of the same name."""
    old_consume_key: Replaced[str] | None = None

    @property
    def label(self) -> str:
        return f"the group {self.group!r}"


class StreamSettings(Struct, frozen=True, rename="camel"):
    stream_id: str
    uid: str
    """Tells this stream from an earlier one with the same id."""
    created_at: datetime
    display_name: str | None
    ordering_required: bool
    retention_hours: float
    channel_capacity: int
    batch_max_size: int
    batch_interval_ms: int
    relay_worker_count: int
    otel_endpoint: str | None
    enabled: bool
    ingest_key: str | None
    hmac: Hmac | None
    keep_headers: tuple[str, ...]
    dedup_header: str = DEDUP_HEADER
    dedup_window_seconds: int = DEDUP_WINDOW_SECONDS
    old_ingest_key: Replaced[str] | None = None
    old_hmac: Replaced[Hmac] | None = None
    relays: dict[int, RelaySettings] = {}
    relays_added: int = 0
    # What deleted relays had counted, since their groups' counts go with them.
    past_relayed: int = 0
    past_failed: int = 0
    groups: dict[str, GroupSettings] = {}
    unwanted_groups: tuple[str, ...] = ()
    """Pull groups that are half made or half deleted. Nothing else tells them from a program's."""

    @property
    def retention(self) -> timedelta:
        return timedelta(hours=self.retention_hours)

    def relay(self, config_id: int) -> RelaySettings:
        if config_id not in self.relays:
            raise NotFound(f"the stream {self.stream_id!r} has no relay {config_id}")
        return self.relays[config_id]

    def pull_group(self, name: str) -> GroupSettings:
        if name not in self.groups:
            raise NotFound(f"the stream {self.stream_id!r} has no pull group {name!r}")
        return self.groups[name]


def is_replay_group(group: str) -> bool:
    return _REPLAY_GROUP.fullmatch(group) is not None


def relay_number(group: str) -> int | None:
    """The relay whose group is named `group`, or None if that is not a relay's name."""
    found = _RELAY_GROUP.fullmatch(group)
    return int(found[1]) if found else None
