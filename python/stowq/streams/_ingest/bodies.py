"""Request bodies: reading one within limits of size and time, and splitting a batch into lines."""

import asyncio
import time
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.types import Receive

from stowq.streams._refusals import Refusal
from stowq.streams._stream import MAX_HELD_BYTES, Stream

Headers = Mapping[bytes, bytes]

# A body may take this many read timeouts in all, so that a trickle cannot go on for ever.
_TIMEOUTS_PER_BODY = 10
_CHECKS_PER_TIMEOUT = 4
# Each line costs far more memory as a message than it does in the body.
MAX_LINES = 100_000

_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class BodyReader:
    """One sweep watches all readers, since a timer for each request would slow ingest down."""

    def __init__(self, read_timeout: float) -> None:
        self._timeout = read_timeout
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[asyncio.Task[Any] | None, float] = {}

    async def read(
        self,
        headers: Headers,
        receive: Receive,
        limit: int,
        stream: Stream | None = None,
        *,
        keep: bool = True,
    ) -> bytes:
        """The whole body. While it is incomplete it counts towards what `stream` holds.

        Without `keep` it is read within the same limits, and thrown away as it comes.
        """
        length = _declared_length(headers)
        if length > limit:
            raise _too_large(limit)
        task, deadlines = asyncio.current_task(self._loop), self._deadlines
        started = time.monotonic()
        deadlines[task] = started + self._timeout
        held = 0
        try:
            event = await receive()
            part: bytes = event.get("body", b"")
            # The usual case. Waiting for the server to say that it was all costs another trip.
            if part and len(part) == length:
                return part
            body, size = bytearray(), 0
            while event["type"] == "http.request":
                part = event.get("body", b"")
                if (size := size + len(part)) > limit:
                    raise _too_large(limit)
                if keep:
                    body += part
                if not event.get("more_body"):
                    if size < length:
                        break
                    return bytes(body)
                if stream is not None:
                    stream.held_bytes += len(body) - held
                    held = len(body)
                    if stream.held_bytes > MAX_HELD_BYTES:
                        raise Refusal(503, "too many large bodies are arriving at once; try again")
                deadlines[task] = min(
                    time.monotonic() + self._timeout, started + self._timeout * _TIMEOUTS_PER_BODY
                )
                event = await receive()
            raise Refusal(400, "the body is incomplete, and nothing was stored")
        except asyncio.CancelledError:
            # The sweep takes the deadline out before it cancels. Any other cancellation goes on.
            if task in deadlines or task is None or task.uncancel():
                raise
            reason = "the body came too slowly, and nothing was stored"
            raise Refusal(408, reason, {"connection": "close"}) from None
        finally:
            deadlines.pop(task, None)
            if held and stream is not None:
                stream.held_bytes -= held

    async def enforce_deadlines(self) -> None:
        """Until cancelled, interrupt the readers whose time is up."""
        while True:
            await asyncio.sleep(self._timeout / _CHECKS_PER_TIMEOUT)
            now = time.monotonic()
            for task, deadline in list(self._deadlines.items()):
                if deadline <= now and task is not None:
                    del self._deadlines[task]
                    task.cancel()


def _declared_length(headers: Headers) -> int:
    if b"transfer-encoding" in headers:
        return -1
    try:
        return int(headers.get(b"content-length", -1))
    except ValueError:
        raise Refusal(400, "Content-Length must be a number") from None


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"the body is over the limit of {limit:,} bytes")


def split_lines(body: bytes) -> list[bytes]:
    """Each line as it was sent, without its ending. Blank lines are no messages."""
    if body.count(b"\n", 0, -1) >= MAX_LINES:
        raise Refusal(413, f"a batch has at most {MAX_LINES:,} lines; nothing was stored")
    try:
        body.decode()
    except UnicodeDecodeError as error:
        number = body.count(b"\n", 0, error.start) + 1
        raise Refusal(400, f"line {number} is not UTF-8; nothing was stored") from None
    lines = []
    for number, line in enumerate(body.removeprefix(BOM_UTF8).split(b"\n"), start=1):
        try:
            _check_json(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if line.strip():
                reason = f"line {number} is not one JSON value ({error}); nothing was stored"
                raise Refusal(400, reason) from None
        else:
            lines.append(line.removesuffix(b"\r"))
    if not lines:
        raise Refusal(400, "the batch is empty; send one JSON value per line")
    return lines
