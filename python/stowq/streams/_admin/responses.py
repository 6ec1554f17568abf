"""The bodies that the admin routes answer with. Secrets are taken out here."""

from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

from msgspec.structs import asdict
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from stowq._errors import Corrupt
from stowq._native import DeadLetter, Record
from stowq.streams._addresses import login_of
from stowq.streams._admin.requests import HIDDEN
from stowq.streams._settings import (
    Backoff,
    GroupSettings,
    OnDead,
    RelaySettings,
    Replaced,
    Scheme,
    Start,
    StreamSettings,
)


class ResponseBody(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


def without_login(url: str) -> str:
    login = login_of(url)
    return url if login is None else url.replace(f"//{login}@", f"//{HIDDEN}@", 1)


class RelayDetails(ResponseBody):
    config_id: int
    endpoint_url: str
    http_method: str
    headers: dict[str, str] = Field(description="The names, with every value hidden.")
    timeout_ms: int
    retry_attempts: int | None = Field(description="Null where the default schedule applies.")
    retry_backoff_ms: int | None
    backoff: Backoff
    start: Start
    on_dead: OnDead
    filter: dict[str, dict[str, Any]] | None
    circuit_breaker: bool

    @classmethod
    def of(cls, relay: RelaySettings) -> Self:
        attempts, wait = relay.own_schedule or (None, None)
        shown = {
            "endpoint_url": without_login(relay.endpoint_url),
            "headers": dict.fromkeys(relay.headers, HIDDEN),
            "filter": relay.filter and {k: v for k, v in asdict(relay.filter).items() if v},
            "retry_attempts": attempts,
            "retry_backoff_ms": wait,
        }
        return cls.model_validate(asdict(relay) | shown)


class GroupName(ResponseBody):
    name: str


class GroupDetails(GroupName):
    has_consume_key: bool
    old_consume_key_until: datetime | None = Field(description="The end of a rotation's overlap.")
    retry_attempts: int | None = Field(description="Null where the default schedule applies.")
    retry_backoff_ms: int | None
    backoff: Backoff
    start: Start
    on_dead: OnDead

    @classmethod
    def of(cls, group: GroupSettings) -> Self:
        attempts, wait = group.own_schedule or (None, None)
        shown = {
            "name": group.group,
            "has_consume_key": group.consume_key is not None,
            "old_consume_key_until": _end_of_overlap(group.old_consume_key),
            "retry_attempts": attempts,
            "retry_backoff_ms": wait,
        }
        return cls.model_validate(asdict(group) | shown)


class SignatureDetails(ResponseBody):
    header: str
    scheme: Scheme


class StreamDetails(ResponseBody):
    stream_id: str
    display_name: str | None
    enabled: bool
    ordering_required: bool
    retention_hours: int | float
    channel_capacity: int
    batch_max_size: int
    batch_interval_ms: int
    relay_worker_count: int
    otel_endpoint: str | None
    has_ingest_key: bool
    hmac: SignatureDetails | None
    old_ingest_key_until: datetime | None = Field(description="The end of a rotation's overlap.")
    old_hmac_until: datetime | None
    keep_headers: list[str]
    dedup_header: str
    dedup_window_seconds: int
    created_at: datetime
    relays: list[RelayDetails]
    groups: list[GroupDetails]

    @classmethod
    def of(cls, stream: StreamSettings) -> Self:
        hours = float(stream.retention_hours)
        shown = {
            "retention_hours": int(hours) if hours.is_integer() else hours,
            "has_ingest_key": stream.ingest_key is not None,
            "hmac": stream.hmac and asdict(stream.hmac),
            "old_ingest_key_until": _end_of_overlap(stream.old_ingest_key),
            "old_hmac_until": _end_of_overlap(stream.old_hmac),
            "relays": [RelayDetails.of(relay) for relay in stream.relays.values()],
            "groups": [GroupDetails.of(group) for group in stream.groups.values()],
        }
        return cls.model_validate(asdict(stream) | shown)


def _end_of_overlap(old: Replaced[Any] | None) -> datetime | None:
    return old.until if old and old.is_good else None


class StoredMessage(ResponseBody):
    position: int
    timestamp: datetime | None = None
    ordering_key: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    size: int | None = Field(default=None, description="Null if the stored bytes are damaged.")
    body: str | None = Field(default=None, description="The body, if it is UTF-8.")
    body_base64: str | None = Field(default=None, description="The body, if it is not.")

    @classmethod
    def of(cls, record: Record[Any], *, with_body: bool = True, **more: object) -> Self:
        fields = {"position": record.position, **more}
        with suppress(Corrupt):
            raw = record.raw
            fields |= {
                "timestamp": record.timestamp,
                "ordering_key": record.key,
                "headers": record.headers,
                "size": len(raw),
            }
            if with_body:
                try:
                    fields["body"] = raw.decode()
                except UnicodeDecodeError:
                    fields["body_base64"] = b64encode(raw).decode()
        return cls.model_validate(fields)


class ReceivedMessage(StoredMessage):
    attempt: int = Field(description="1 at the first delivery.")
    receipt: str = Field(description="Settles this delivery, until its lease ends.")


class FailedAttempt(ResponseBody):
    time: datetime
    error: str


class DeadMessage(StoredMessage):
    attempts: int
    failures: list[FailedAttempt]

    @classmethod
    def of_letter(cls, letter: DeadLetter[Any], *, with_body: bool) -> Self:
        failures = [FailedAttempt(time=each.time, error=each.error) for each in letter.failures]
        return cls.of(letter, with_body=with_body, attempts=letter.attempts, failures=failures)


class Cleanup(ResponseBody):
    messages_deleted: int
    bytes_freed: int


class DeletedStream(ResponseBody):
    stream_id: str


class RelayId(ResponseBody):
    config_id: int


class SigningSecret(ResponseBody):
    signing_secret: str


class Count(ResponseBody):
    count: int
