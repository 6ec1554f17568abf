"""The bodies that the admin routes take, with their ranges."""

import json
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from yarl import URL

from stowq.streams._addresses import checked_url
from stowq.streams._filters import Filter
from stowq.streams._settings import (
    DEDUP_HEADER,
    DEDUP_WINDOW_SECONDS,
    KEY,
    MAX_DEDUP_WINDOW_SECONDS,
    MAX_RETENTION_HOURS,
    STREAM_ID,
    Backoff,
    Hmac,
    OnDead,
    Scheme,
    Start,
)
from stowq.streams._signatures import USUAL_HEADERS, standard_key

HIDDEN = "***"
"""Stands for a secret in an answer."""
MAX_POSITION = 2**63 - 1
# All the receipts of one answer fit in one request.
_MAX_RECEIPTS = 1000
# Seconds. A poll whose client has vanished without a word ends no sooner than its wait.
_MAX_WAIT = 300
_LEASE = 30
_DAY = 24 * 3600

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,100}")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_OF_THE_CONNECTION = {"connection", "content-length", "te", "transfer-encoding", "upgrade"}
_OF_THE_RELAY = {"expect", "webhook-id", "webhook-signature", "webhook-timestamp"}
_SHARED_BY_REQUESTS = re.compile(
    r"accept.*|authorization|content-(encoding|type)|cookie|date|host|user-agent"
    r"|x-(api-key|forwarded-.*|ordering-.*|stream-id)"
)
_MAX_OVERLAP_SECONDS = 365 * 24 * 3600
_CREDENTIAL = re.compile("auth|cookie|credential|hmac|jwt|key|password|secret|session|sig|token")


def _header_name(name: str) -> str:
    if not _TOKEN.fullmatch(name):
        raise ValueError("a header's name is up to 100 letters, digits and hyphens")
    return name


def _sendable(name: str) -> str:
    if _header_name(name).lower() in _OF_THE_CONNECTION | _OF_THE_RELAY:
        raise ValueError(f"the header {name} is set by the relay itself")
    return name


def _keepable(name: str) -> str:
    name = _sendable(name).lower()
    if name == "host" or (_CREDENTIAL.search(name) and name != "idempotency-key"):
        raise ValueError(f"the header {name} may be a credential or an address, and is never kept")
    return name


def _dedup_header(name: str) -> str:
    if _header_name(name).lower() in _OF_THE_CONNECTION or _SHARED_BY_REQUESTS.fullmatch(
        name.lower()
    ):
        raise ValueError(
            f"different requests have the same {name}, so all but the first would be dropped; "
            "name a header that identifies a delivery"
        )
    return name


def _header_value(value: str) -> str:
    if _CONTROL.search(value):
        raise ValueError("a header's value must hold no line break or other control character")
    return value


def _object_or_its_text(value: object) -> object:
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("must be an object, or a string that holds one as JSON") from None
    return {} if value is None or value == "" else value


def _not_hidden(value: str) -> str:
    if value == HIDDEN:
        raise ValueError(
            f"{HIDDEN} only stands for a secret: send the secret or, to keep one, omit the field"
        )
    return value


def _whole_characters(value: object) -> object:
    """JavaScript cuts text by UTF-16 units, which can leave half a character."""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else value


def _no_login(url: str) -> str:
    if "@" in URL(url).raw_authority:
        raise ValueError("gRPC takes no login in a URL; set OTEL_EXPORTER_OTLP_HEADERS instead")
    return url


def _signing_secret(secret: str) -> str:
    standard_key(secret)
    return secret


def _not_a_relays(name: str) -> str:
    if re.match(r"relay-[0-9]", name):
        raise ValueError("names that start like relay-1 are reserved for relays")
    return name


def _time_text(value: object) -> object:
    if not isinstance(value, str) or not re.match(r"\d{4}-", value):
        raise ValueError("must be a time such as 2030-01-31T09:00:00Z")
    return value


def _in_calendar(time: datetime) -> datetime:
    """Well inside the years that Python has, so that neither a zone nor a step can overflow."""
    return min(max(time, datetime(1970, 1, 1, tzinfo=UTC)), datetime(9000, 1, 1, tzinfo=UTC))


_BLANK_AS_NONE = BeforeValidator(lambda value: None if value == "" else value)
_UPPER = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
_Url = Annotated[str, Field(max_length=4096), AfterValidator(checked_url)]
_Collector = Annotated[_Url, AfterValidator(_no_login)]
_Secret = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_not_hidden)]
_Key = Annotated[str, Field(pattern=KEY, max_length=1024), AfterValidator(_not_hidden)]
_DedupHeader = Annotated[
    str,
    AfterValidator(_dedup_header),
    BeforeValidator(
        lambda name: DEDUP_HEADER if name is None else name, json_schema_input_type=str | None
    ),
]
_SigningSecret = Annotated[str, Field(max_length=256), AfterValidator(_signing_secret)]
_Overlap = Annotated[int, Field(ge=0, le=_MAX_OVERLAP_SECONDS)]
_Position = Annotated[int, Field(ge=0, le=MAX_POSITION)]
_Time = Annotated[
    AwareDatetime, Field(strict=False), BeforeValidator(_time_text), AfterValidator(_in_calendar)
]
_Method = Annotated[Literal["POST", "PUT", "PATCH", "DELETE", "GET"], _UPPER]
_Lease = Annotated[float, Field(ge=0.001, le=_DAY)]
_Delay = Annotated[float, Field(ge=0, le=30 * _DAY)]
_HeaderValue = Annotated[str, Field(max_length=8192), AfterValidator(_header_value)]
_Headers = Annotated[
    dict[Annotated[str, AfterValidator(_sendable)], _HeaderValue],
    Field(max_length=50),
    BeforeValidator(_object_or_its_text, json_schema_input_type=dict[str, str] | str | None),
]


class _RequestBody(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", strict=True, allow_inf_nan=False
    )

    def given(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, include=self.model_fields_set)


class SenderSignature(_RequestBody):
    """An HMAC-SHA256 of the raw body. `header` defaults to the scheme's usual one."""

    secret: _Secret
    scheme: Scheme = "hex"
    header: Annotated[str, AfterValidator(_header_name)] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.header = self.header or USUAL_HEADERS[self.scheme]
        if self.scheme == "standard":
            standard_key(self.secret)
        return self


class SignatureChange(_RequestBody):
    """A field that is left out stays as it is, but a new `scheme` brings its usual `header`."""

    secret: _Secret = Field(default_factory=str)
    scheme: Scheme = "hex"
    header: Annotated[str, AfterValidator(_header_name)] | None = None

    def applied_to(self, before: Hmac | None) -> dict[str, Any]:
        """Raises `ValidationError` if the result is not a whole signature."""
        fields = self.given()
        if before is not None:
            fields = {"secret": before.secret, "scheme": before.scheme} | fields
            if fields["scheme"] == before.scheme:
                fields.setdefault("header", before.header)
        return SenderSignature.model_validate(fields).model_dump()


class _StreamOptions(_RequestBody):
    display_name: Annotated[str, Field(max_length=200)] | None = None
    ordering_required: bool = False
    retention_hours: float = Field(168, ge=0, le=MAX_RETENTION_HOURS)
    channel_capacity: int = Field(10_000, ge=1, le=1_000_000)
    batch_max_size: int = Field(500, ge=1, le=100_000)
    batch_interval_ms: int = Field(50, ge=0, le=60_000)
    relay_worker_count: int = Field(4, ge=1, le=1024)
    otel_endpoint: Annotated[_Collector | None, _BLANK_AS_NONE] = None
    enabled: bool = True
    ingest_key: _Key | None = None
    keep_headers: list[Annotated[str, AfterValidator(_keepable)]] = Field([], max_length=20)
    dedup_header: _DedupHeader = DEDUP_HEADER
    dedup_window_seconds: int = Field(DEDUP_WINDOW_SECONDS, ge=0, le=MAX_DEDUP_WINDOW_SECONDS)


class StreamChange(_StreamOptions):
    """A field that is left out stays as it is, and null clears an optional one."""

    hmac: SignatureChange | None = None
    overlap_seconds: _Overlap = Field(
        0,
        description="How long the `ingestKey` or `hmac` that this request replaces stays good. "
        "With neither, it moves the end of the overlaps that are under way.",
    )


class NewStream(_StreamOptions):
    """A stream to create."""

    stream_id: str = Field(pattern=STREAM_ID)
    hmac: SenderSignature | None = None


class _RetryOptions(_RequestBody):
    retry_attempts: Annotated[int, Field(ge=1, le=10_000)] | None = None
    retry_backoff_ms: Annotated[int, Field(ge=0, le=3_600_000)] | None = None
    backoff: Backoff = "linear"
    on_dead: OnDead = "continue"


class RelayFilter(_RequestBody):
    """All that it names must match. A list gives alternatives, and `*` stands for any text."""

    headers: dict[Annotated[str, AfterValidator(_header_name)], str | list[str]] = {}
    body: dict[str, Any] = Field({}, description="Fields, nested or as dotted paths.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        Filter(self.headers, self.body)
        return self


class _RelayOptions(_RetryOptions):
    http_method: _Method = "POST"
    headers: _Headers = Field(default_factory=dict)
    timeout_ms: int = Field(15_000, ge=1, le=3_600_000)
    filter: RelayFilter | None = None
    circuit_breaker: bool = True


class NewRelay(_RelayOptions):
    """A relay to add."""

    endpoint_url: _Url
    start: Start | None = None
    signing_secret: _SigningSecret | None = None


class RelayChange(_RelayOptions):
    """A field that is left out stays as it is. `headers` replaces all of the headers."""

    endpoint_url: _Url = Field(default_factory=str)
    signing_secret: _SigningSecret = Field(default_factory=str)
    overlap_seconds: _Overlap = Field(0, description="How long the old secret signs as well.")


class SecretRotation(_RequestBody):
    """Without `signingSecret`, the new secret is random."""

    signing_secret: _SigningSecret | None = None
    overlap_seconds: _Overlap = 86_400


class GroupChange(_RetryOptions):
    """A field that is left out stays as it is. With no `consumeKey`, only the API key will do."""

    consume_key: _Key | None = None
    overlap_seconds: _Overlap = Field(0, description="How long the old `consumeKey` stays good.")


class NewGroup(_RetryOptions):
    """A pull group to add."""

    consume_key: _Key | None = None
    name: Annotated[str, Field(pattern=STREAM_ID), AfterValidator(_not_a_relays)]
    start: Start = "earliest"


class Receive(_RequestBody):
    """At most `max` messages. Fewer come if fewer are ready, or if they are large."""

    max: int = Field(1, ge=1, le=_MAX_RECEIPTS)
    wait_seconds: float = Field(0, ge=0, le=_MAX_WAIT)
    lease_seconds: _Lease = _LEASE


class Receipts(_RequestBody):
    """Receipts from this group, which any server on the directory may have given."""

    receipts: list[Annotated[str, Field(max_length=200)]] = Field(max_length=_MAX_RECEIPTS)


class Release(Receipts):
    """They are ready again after `delaySeconds`."""

    delay_seconds: _Delay = 0


class Nack(Receipts):
    """Without `delaySeconds`, the group's retry fields say how long they wait."""

    error: Annotated[str, Field(max_length=65_536), BeforeValidator(_whole_characters)] | None = (
        None
    )
    delay_seconds: _Delay | None = None


class Extend(Receipts):
    """The new lease counts from now, and may be shorter than the old one."""

    lease_seconds: _Lease = _LEASE


class DeadLetterChoice(_RequestBody):
    """Without `positions`, all of the dead letters."""

    positions: list[_Position] | None = None


_TIME, _POSITION = TypeAdapter(_Time), TypeAdapter(_Position)


def _time_or_position(value: object, _: object) -> object:
    """Checked as the one or the other, where a union would report the errors of both."""
    return (
        value
        if value is None
        else (_POSITION if type(value) is int else _TIME).validate_python(value)
    )


_Bound = Annotated[_Time | _Position | None, WrapValidator(_time_or_position)]


class ReplayChoice(_RequestBody):
    """A time to go on `from`, a range that includes both its ends, or `positions`."""

    end: _Bound = Field(None, alias="to")
    start: _Bound = Field(None, alias="from")
    positions: Annotated[list[_Position], Field(max_length=1000)] | None = None

    @field_validator("start")
    @classmethod
    def _fits_end(cls, start: Any, fields: ValidationInfo) -> Any:
        end = fields.data.get("end")
        # Alone, a number is as likely to be meant as a Unix time.
        if isinstance(start, int) and end is None and "end" in fields.data:
            raise ValueError("must be a time such as 2030-01-31T09:00:00Z, or come with `to`")
        if end is not None and type(start) is type(end) and start > end:
            raise ValueError("must not be after `to`")
        return start

    @model_validator(mode="after")
    def _is_one_choice(self) -> Self:
        if (self.positions is None) == (self.start is None and self.end is None):
            raise ValueError("give `from`, `to` or both, or else `positions`")
        return self
