"""The ingest routes, in bare ASGI: a framework would cost more than the commit does."""

import time
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from stowq.streams._catalog import no_such_stream
from stowq.streams._credentials import has_key
from stowq.streams._ingest.bodies import BodyReader, Headers, split_lines
from stowq.streams._refusals import Refusal, unauthorized
from stowq.streams._registry import Registry
from stowq.streams._settings import ORDERED_KEY, StreamSettings
from stowq.streams._signatures import is_signed

JSON = (b"content-type", b"application/json")
MAX_KEY_BYTES = 256
_MAX_HEADER_BYTES = 1024
# Room for the longest key on each line of the longest batch.
_MAX_REPEATED_BYTES = 32 * 2**20
_BYTES_PER_ITEM = 128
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
        if scope["method"] != "POST":
            raise Refusal(405, "use POST", {"allow": "POST"}) if is_admin else unauthorized()
        if stream_id is None:
            stream_id = _named_stream(scope, headers)
        stream = self._registry.streams.get(stream_id)
        if stream is None:
            if is_admin and not stream_id:
                raise Refusal(400, "name the stream in the X-Stream-Id header or as ?stream=")
            raise no_such_stream(stream_id) if is_admin else unauthorized()
        signature = None
        if not (is_admin or _has_ingest_key(stream.settings, headers)):
            signature = stream.settings.hmac
            if signature is None or signature.header.lower().encode() not in headers:
                raise unauthorized()
        body = await self._bodies.read(headers, receive, self._max_body, stream)
        if signature is not None and not is_signed(signature, headers, body, time.time()):
            raise unauthorized()
        bodies, key, kept, size = _messages(stream.settings, headers, body, is_batch)
        position = await stream.store(bodies, key, kept, size)
        await send({"type": "http.response.start", "status": 202, "headers": [JSON]})
        receipt = b'{"position":%d,"count":%d}\n' % (position, len(bodies))
        await send({"type": "http.response.body", "body": receipt})


def _named_stream(scope: Scope, headers: Headers) -> str:
    query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
    return headers.get(b"x-stream-id", b"").decode("latin-1") or query.get("stream", "")


def _has_ingest_key(settings: StreamSettings, headers: Headers) -> bool:
    key = settings.ingest_key
    return key is not None and has_key(headers, key.encode())


def _messages(
    settings: StreamSettings, headers: Headers, body: bytes, is_batch: bool
) -> tuple[list[bytes], str | None, dict[str, str], int]:
    """The request's bodies, their key and headers, and about how much memory they take."""
    if not settings.enabled:
        raise Refusal(400, f"the stream {settings.stream_id!r} is disabled")
    key = ORDERED_KEY if settings.ordering_required else _asked_order(headers)
    kept = {}
    for name in ("content-type", "content-encoding", *settings.keep_headers):
        if (value := headers.get(name.encode())) is not None:
            kept[name] = _text(name, value, _MAX_HEADER_BYTES)
    if not is_batch:
        return [body], key, kept, len(body)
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
    return lines, key, kept, len(body) + repeated + len(lines) * _BYTES_PER_ITEM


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
