"""The ingest routes, in bare ASGI: a framework would cost more than the commit does."""

from base64 import b64encode
from collections.abc import Callable
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from stowq._errors import Error
from stowq._native import Item, Prepared
from stowq._queue.queue import Internals
from stowq.streams._catalog import no_such_stream
from stowq.streams._ingest import senders
from stowq.streams._ingest.bodies import BodyReader, Headers, split_lines
from stowq.streams._refusals import Refusal, refusal_for, unauthorized
from stowq.streams._registry import Registry
from stowq.streams._settings import BODY_HEADERS, ORDERED_KEY, StreamSettings
from stowq.streams._stream import Stream

JSON = (b"content-type", b"application/json")
MAX_KEY_BYTES = 256
_MAX_HEADER_BYTES = 1024
# Room for the longest key on each line of the longest batch.
_MAX_REPEATED_BYTES = 32 * 2**20
_BYTES_PER_ITEM = 128
# 120 bits, which base64 writes with no padding.
_DEDUP_ID_BYTES = 15
_YES_OR_NO = {b"true": True, b"1": True, b"false": False, b"0": False, b"": False}


def ingest_route(path: str) -> tuple[str | None, bool] | None:
    """For an ingest route, the stream that it names and whether it is the batch route."""
    match path.removesuffix("/").split("/"):
        case ["", "streams", stream_id, "ingest"]:
            return stream_id, False
        case ["", "streams", stream_id, "ingest", "batch"]:
            return stream_id, True
        case ["", "ingest"]:
            return None, False
    return None


class Ingest:
    def __init__(self, registry: Registry, bodies: BodyReader, max_body: int) -> None:
        self._registry = registry
        self._bodies = bodies
        self._max_body = max_body

    async def handle(
        self,
        route: tuple[str | None, bool],
        scope: Scope,
        headers: Headers,
        is_admin: bool,
        receive: Receive,
        send: Send,
    ) -> None:
        stream_id, is_batch = route
        if stream_id is None:
            stream_id = _named_stream(scope, headers)
        stream = self._registry.streams.get(stream_id)
        try:
            if scope["method"] != "POST":
                raise _wrong_method(is_admin)
            if stream is None:
                if is_admin:
                    raise _no_stream(stream_id)
                await self._read_as_if_to_check(headers, receive)
                raise senders.turned_away(None, headers)
            if is_admin or senders.has_ingest_key(stream.settings, headers):
                body = await self._bodies.read(headers, receive, self._max_body, stream)
            else:
                body = await self._signed_body(stream, headers, receive)
            prepare, count, size = _messages(stream.settings, headers, body, is_batch)
            may_repeat = stream.settings.dedup_header.lower().encode() in headers
            position = await stream.store(prepare, size, may_repeat=may_repeat)
        except (Refusal, Error, OSError) as error:
            refusal = refusal_for(error, to_admin=True)
            counts = self._registry.refusals if stream is None else stream.refusals
            named = f" (it named {stream_id!a:.110})" if stream is None else ""
            counts.add(refusal.reason, scope.get("client"), refusal.detail + named)
            raise
        await send({"type": "http.response.start", "status": 202, "headers": [JSON]})
        receipt = b'{"position":%d,"count":%d}\n' % (position, count)
        await send({"type": "http.response.body", "body": receipt})

    async def _signed_body(self, stream: Stream, headers: Headers, receive: Receive) -> bytes:
        if (accepted := senders.signers(stream.settings)) and senders.bears_signature(headers):
            body = await self._bodies.read(headers, receive, self._max_body, stream)
            if senders.is_signed_by(accepted, headers, body):
                return body
        else:
            await self._read_as_if_to_check(headers, receive)
        raise senders.turned_away(stream.settings, headers)

    async def _read_as_if_to_check(self, headers: Headers, receive: Receive) -> None:
        """Otherwise a 408 or a 413 would come only from streams that exist."""
        if senders.bears_signature(headers):
            await self._bodies.read(headers, receive, self._max_body, keep=False)


def _wrong_method(is_admin: bool) -> Refusal:
    if is_admin:
        return Refusal(405, "use POST", {"allow": "POST"})
    refusal = unauthorized()
    refusal.detail = "its method is not POST"
    return refusal


def _no_stream(stream_id: str) -> Refusal:
    if not stream_id:
        return Refusal(400, "name the stream in the X-Stream-Id header or as ?stream=")
    refusal = Refusal(404, str(no_such_stream(stream_id)))
    refusal.detail = "there is no such stream"
    return refusal


def _named_stream(scope: Scope, headers: Headers) -> str:
    query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
    return headers.get(b"x-stream-id", b"").decode("latin-1") or query.get("stream", "")


def _messages(
    settings: StreamSettings, headers: Headers, body: bytes, is_batch: bool
) -> tuple[Callable[[Internals[Any]], Prepared], int, int]:
    """What prepares the request's messages, their number, and about how much memory they take."""
    if not settings.enabled:
        refusal = Refusal(400, f"the stream {settings.stream_id!r} is disabled")
        refusal.reason = "disabled"
        raise refusal
    key = ORDERED_KEY if settings.ordering_required else _asked_order(headers)
    kept = {}
    for name in (*BODY_HEADERS, *settings.keep_headers):
        if (value := headers.get(name.encode())) is not None:
            kept[name] = _text(name, value, _MAX_HEADER_BYTES)
    dedup_id = None
    if given := headers.get(dedup_header := settings.dedup_header.lower().encode()):
        dedup_id = _dedup_id(b"%s:%s" % (dedup_header, given))
    if not is_batch:
        return lambda inner: inner.prepare(body, key, kept, None, dedup_id), 1, len(body)
    if kept.pop("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "a batch is split into lines, so send it without Content-Encoding")
    kept["content-type"] = "application/json"
    lines = split_lines(body)
    repeated = len(lines) * len("".join([key or "", *kept, *kept.values()]).encode())
    if repeated > _MAX_REPEATED_BYTES:
        raise Refusal(
            413,
            "every line is stored with the key and the kept headers, which together are over the "
            f"limit of {_MAX_REPEATED_BYTES:,} bytes; send fewer lines",
        )
    size = len(body) + repeated + len(lines) * _BYTES_PER_ITEM
    return (
        lambda inner: inner.prepare_many(_items(lines, key, kept, dedup_id), True),
        len(lines),
        size,
    )


def _dedup_id(key: bytes) -> str:
    """Of one size, so that a long key costs no more memory."""
    return b64encode(sha256(key).digest()[:_DEDUP_ID_BYTES]).decode()


def _items(
    lines: list[bytes], key: str | None, kept: dict[str, str], dedup_id: str | None
) -> list[Item[bytes]]:
    relayed_key = kept.get("idempotency-key")
    if not (dedup_id or relayed_key):
        return [Item(line, key=key, headers=kept) for line in lines]
    # With the count in each id, a batch is a repeat as a whole or not at all.
    batch = dedup_id and _dedup_id(f"{dedup_id} {len(lines)}".encode())
    return [
        Item(
            line,
            key=key,
            # An endpoint would take the lines for repeats of the first if they all had one key.
            headers=kept | {"idempotency-key": f"{relayed_key}-{number}"} if relayed_key else kept,
            dedup_id=batch and f"{batch}{number}",
        )
        for number, line in enumerate(lines, start=1)
    ]


def _asked_order(headers: Headers) -> str | None:
    if key := headers.get(b"x-ordering-key"):
        return _text("X-Ordering-Key", key, MAX_KEY_BYTES)
    required = _YES_OR_NO.get(headers.get(b"x-ordering-required", b"").lower())
    if required is None:
        raise Refusal(400, "X-Ordering-Required must be true or false")
    return ORDERED_KEY if required else None


def _text(name: str, value: bytes, limit: int) -> str:
    if len(value) > limit:
        raise Refusal(400, f"the header {name} is over its limit of {limit} bytes")
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise Refusal(400, f"the header {name} must be UTF-8") from None
