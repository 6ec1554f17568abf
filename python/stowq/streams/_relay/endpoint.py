"""One HTTP exchange with a relay's endpoint."""

import errno
import math
import os
import socket
import ssl
import time
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from http.client import responses
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import aiohttp
from multidict import CIMultiDict

from stowq._native import __version__
from stowq.streams._addresses import login_of, request_url, why_blocked
from stowq.streams._settings import RelaySettings
from stowq.streams._signatures import Signer

# A reply is read only to keep its connection for the next delivery; past this, that is closed.
_MAX_REPLY_BYTES = 64 * 1024
_MAX_RETRY_AFTER = 3600
# Below the five seconds after which many servers close an idle connection under a request.
_KEEP_ALIVE = 4


class Cause(Enum):
    """What a failure says about whose fault it is."""

    UNSENDABLE = auto()
    """The message never left."""
    REFUSED = auto()
    """The endpoint works, and does not take this message."""
    UNCLEAR = auto()
    UNAVAILABLE = auto()
    """The endpoint, or a proxy in front of it, says that it cannot serve."""
    UNREACHABLE = auto()
    GONE = auto()
    """The endpoint wants no more."""


_CAUSES = {
    **dict.fromkeys((400, 409, 413, 415, 422), Cause.REFUSED),
    **dict.fromkeys((429, 502, 503, 504), Cause.UNAVAILABLE),
    410: Cause.GONE,
}


class DeliveryFailure(NamedTuple):
    """Why a delivery failed. `reason` quotes neither URL nor reply: both can hold secrets."""

    reason: str
    cause: Cause = Cause.UNCLEAR
    retry_after: float = 0
    slows_relay: bool = False
    """Whether `retry_after` is meant for every message."""


class Endpoint:
    """Has its own connections, so that no other endpoint can use them up."""

    def __init__(self, settings: RelaySettings) -> None:
        self._url = request_url(settings.endpoint_url)
        self._method = settings.http_method
        self._timeout_ms = settings.timeout_ms
        self._signers = [
            (Signer(settings.signing_secret), math.inf),
            *((Signer(old.value), old.until.timestamp()) for old in settings.old_signing_secrets),
        ]
        self._headers = CIMultiDict({"User-Agent": f"stowq/{__version__}"})
        user, _, password = (login_of(settings.endpoint_url) or "").partition(":")
        if user or password:
            login = unquote_to_bytes(f"{user}:{password}")
            self._headers["Authorization"] = f"Basic {b64encode(login).decode()}"
        self._headers.update(settings.headers)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=guarded_socket
            ),
            timeout=aiohttp.ClientTimeout(settings.timeout_ms / 1000, ceil_threshold=math.inf),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Content-Type", "Accept", "Accept-Encoding"),
            auto_decompress=False,
        )

    async def send(
        self, delivery_id: str, body: bytes, own: Mapping[str, str]
    ) -> DeliveryFailure | None:
        """None means success. The relay's configured headers win over the message's `own`.

        Raises `OSError` if this process has no descriptor to spare, which is no failed attempt.
        """
        now = time.time()
        headers = CIMultiDict(own)
        headers.update(self._headers)
        headers["webhook-id"] = delivery_id
        headers["webhook-timestamp"] = str(int(now))
        signed = f"{delivery_id}.{int(now)}.".encode()
        signatures = [signer.sign(signed, body) for signer, until in self._signers if now < until]
        headers["webhook-signature"] = b" ".join(signatures).decode()
        try:
            reply = await self._session.request(
                self._method, self._url, data=body, headers=headers, allow_redirects=False
            )
        except TimeoutError:
            return DeliveryFailure(f"no answer in {self._timeout_ms} ms")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                advice = "no descriptor is left for a connection: raise `ulimit -n`"
                raise OSError(error.errno, advice) from None
            return DeliveryFailure(_described(error), _cause_of(error))
        try:
            if not reply.content.is_eof():
                await _skip(reply.content)
        finally:
            reply.release()
        if 200 <= reply.status < 300:
            return None
        reason = f"HTTP {reply.status} {responses.get(reply.status, '')}".rstrip()
        if 300 <= reply.status < 400:
            reason += " (redirects are not followed)"
        wait = retry_after(reply.headers.get("Retry-After", ""), time.time())
        slows_relay = wait > 0 and reply.status in (429, 503)
        return DeliveryFailure(reason, _CAUSES.get(reply.status, Cause.UNCLEAR), wait, slows_relay)

    async def close(self) -> None:
        await self._session.close()


def guarded_socket(resolved: tuple[Any, ...]) -> socket.socket:
    """Judges the very address that is then connected to, so no second look-up can differ."""
    family, kind, protocol, _, address = resolved
    if problem := why_blocked(address[0]):
        raise OSError(problem)
    return socket.socket(family, kind, protocol)


async def _skip(content: aiohttp.StreamReader) -> None:
    # The status has decided the outcome; trouble from here on costs only the connection.
    with suppress(TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        left = _MAX_REPLY_BYTES
        while left > 0 and (chunk := await content.readany()):
            left -= len(chunk)


def _cause_of(error: Exception) -> Cause:
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL):
        return Cause.UNREACHABLE
    return Cause.UNSENDABLE if isinstance(error, ValueError) else Cause.UNCLEAR


def _described(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        problem = getattr(error.certificate_error, "verify_message", "it does not match")
        return f"the endpoint's TLS certificate was refused: {problem}"
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        if isinstance(cause, socket.gaierror | ssl.SSLError) or not cause.errno:
            return f"cannot connect to {error.host}:{error.port}: {cause}"
        return f"cannot connect to {error.host}:{error.port}: {os.strerror(cause.errno)}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "the endpoint's answer is not valid HTTP"
    if isinstance(error, aiohttp.InvalidURL):
        return "the endpoint's host is neither a name nor an address in its usual form"
    if isinstance(error, ValueError):
        return "a header of the message cannot be sent over HTTP"
    return "the endpoint closed the connection without an answer"


def retry_after(header: str, now: float) -> float:
    """The seconds that a Retry-After header asks for, within bounds. 0 if it makes no sense."""
    try:
        if header.strip().replace(".", "", 1).isdigit():
            wait = float(header)
        else:
            date = parsedate_to_datetime(header)
            wait = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    except (ValueError, OverflowError):
        return 0
    return min(max(wait, 0), _MAX_RETRY_AFTER)
