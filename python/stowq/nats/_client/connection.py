"""A process's connection to a cluster: requests sent in bulk, and sent again until answered."""

from __future__ import annotations

import asyncio
import ipaddress
import itertools
import json
import random
import ssl
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib import import_module
from time import monotonic
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from stowq._errors import Closed, Error, LeaseLost, TooLarge, missing_extra
from stowq._os.fork import after_fork, no_fork
from stowq._os.waiting import Backoff, Gate
from stowq.nats._client.address import Servers
from stowq.nats._client.loop import Notifier, call_soon, caller_may_wait, log, spawn, wake

Headers: TypeAlias = dict[str, str]
Request: TypeAlias = tuple[str, bytes, Headers | None]
Replies: TypeAlias = list[Msg | None]
Check: TypeAlias = Callable[[], Awaitable[object]]
Listener: TypeAlias = Callable[[Msg], Awaitable[None]]

RETRY_SECONDS = 20.0
"""How long a call goes on trying."""
# An election takes up to 9 s, and two servers left of three may need several.
_ELECTIONS = 60.0

_TICK = 0.25
# Silence is counted in ticks, so that a pause of this process is not blamed on the server.
_SILENT_TICKS = 6
_FIRST_RESENDS = 16
_FRAMING = len("NATS/1.0\r\n\r\n")
# The most requests, and bytes of them, that await their replies at once.
_WINDOW = 2048
_WINDOW_BYTES = 8 << 20
# JetStream's codes for: no leader, a change of leader, offline, that another write with this id or
# to this key is on its way, and too many requests.
_TRANSIENT_CODES = {10008, 10009, 10063, 10118, 10119, 10158, 10164, 10167}
# All that arrives was asked for, and nats-py would drop what is past its limits.
_UNLIMITED: dict[str, Any] = {"pending_msgs_limit": 0, "pending_bytes_limit": 0}

_connections: dict[Servers, Connection] = {}
after_fork(_connections.clear)

_CONNECT_TIMEOUT = 3
# With two pings unanswered, a silent server is given up after three of these.
_PING_INTERVAL = 2


class Unreachable(Error, ConnectionError):
    """No answer came in time. A write may or may not be stored: retry it with a `dedup_id`."""


class Unconfirmed(Unreachable, LeaseLost):
    """Settling got no answer, and the hold is over. The message may be delivered again."""


class Refused(Error, PermissionError):
    """The server refused the credentials or the operation, or TLS could not be agreed."""


class ServerError(Error):
    """JetStream answered with an error that stowq has no better name for. `code` is its own."""

    code: int = 0


class _Pipeline:
    """Requests that are on their way together. `on_end` is called when no more replies count."""

    __slots__ = (
        "counts",
        "echo",
        "missing",
        "number",
        "on_end",
        "refusal",
        "replies",
        "requests",
        "silence",
    )
    _numbers = itertools.count()

    def __init__(self, requests: Sequence[Request], on_end: Callable[[_Pipeline], None]) -> None:
        self.number = str(next(self._numbers))
        self.requests = requests
        self.on_end = on_end
        self.replies: Replies = [None] * len(requests)
        self.missing = len(requests)
        self.silence = 0
        self.refusal: Error | None = None
        self.counts: Callable[[Msg], bool] | None = None
        """Which replies count, if not all."""
        self.echo = -1
        """The index of a last request to ourselves, after which no reply is waited for."""


class Connection:
    """One nats-py client, which all handles on the same servers share, and which is replaced when
    it breaks. Replies are matched to requests by their subjects: `INBOX.PIPELINE.INDEX`."""

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.newest: dict[str, int] = {}
        """By a queue's id, the last sequence that this process stored."""
        self.awake_at = monotonic()
        """Whatever is read from the socket now was sent after about this time."""
        self._users = 0
        self._client = Client()
        self._changed = Notifier()
        self._failure: Exception | None = None
        self._pipelines: dict[str, _Pipeline] = {}
        self._listeners: dict[str, list[Listener]] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._opening = spawn(self._open())
        self._background = [self._opening]

    @classmethod
    async def acquire(cls, servers: Servers) -> Connection:
        """The shared connection to `servers`, to be given up with `release`."""
        connection = _connections[servers] = _connections.get(servers) or cls(servers)
        connection._users += 1
        try:
            await asyncio.shield(connection._opening)
        except BaseException:
            await connection.release()
            raise
        return connection

    async def release(self) -> None:
        self._users -= 1
        if not self._users:
            del _connections[self.servers]
            for task in self._background:
                task.cancel()
            await _disconnect(self._client)
            await self._on_close()

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    def note_stored(self, queue_id: str, seq: int) -> None:
        self.newest[queue_id] = max(self.newest.get(queue_id, 0), seq)

    def new_inbox(self) -> str:
        return self._client.new_inbox()

    async def request_once(self, requests: Sequence[Request]) -> Replies:
        """Send once. A reply is None if it did not come."""
        replies: Replies = []
        while len(replies) < len(requests):
            part = await self._run_pipeline(_window(requests, len(replies)))
            replies += part
            if not all(part):
                break
        return replies + [None] * (len(requests) - len(replies))

    def request_from_thread(self, request: Request, then: Callable[[Replies], None]) -> None:
        """`request_once` for a caller's thread, which waits until the loop has called `then`.

        It needs no task, which saves three turns of the loop for each single write.
        """

        def on_end(sent: _Pipeline) -> None:
            try:
                then(sent.replies)
            finally:
                ended.open()

        if caller_may_wait():
            ended = Gate()
            call_soon(self._publish_now, _Pipeline([request], on_end))
            ended.wait()

    async def request(
        self, requests: Sequence[Request], retry_for: float | None, check: Check | None = None
    ) -> list[Msg]:
        """Every reply. A request must be safe to repeat. `check` may raise before a repeat.

        With a `retry_for` of None, it waits longer for a leader than for a connection.
        """
        replies = await self.request_once(requests)
        since, backoff, most = None, Backoff(0.002, 0.1), _FIRST_RESENDS
        waiting = [index for index, reply in enumerate(replies) if not _is_final(reply)]
        while waiting:
            since = since or monotonic()
            usual = _ELECTIONS if self.connected else RETRY_SECONDS
            if not self._users:
                raise Closed(f"the connection to {self.servers} is closed")
            if monotonic() - since >= (usual if retry_for is None else retry_for):
                raise self._given_up(replies[waiting[0]])
            await self._changed.wait(backoff.next())
            if check and self.connected:
                await check()
            again = await self.request_once([requests[index] for index in waiting[:most]])
            for index, reply in zip(waiting, again, strict=False):
                replies[index] = reply
            # A server that has too much to do gets little more than it has just taken.
            refused = [index for index in waiting[:most] if not _is_final(replies[index])]
            answered, waiting[:most] = len(again) - len(refused), refused
            most = max(2 * answered, _FIRST_RESENDS)
            if answered:
                since = None
                backoff.reset()
        return replies  # type: ignore[return-value]

    async def send(self, subject: str, body: bytes = b"", reply: str = "") -> bool:
        """Send with no confirmation. False if there is no connection."""
        if not self.connected:
            return False
        await self._client.publish(subject, body, reply)
        return True

    async def publish(self, requests: Sequence[Request], counts: Callable[[Msg], bool]) -> Replies:
        """`request_once` for one window of requests that others may answer too."""
        if not self.connected:
            raise self._given_up(None)
        return await self._run_pipeline(requests, counts)

    async def broadcast(self, requests: Sequence[Request]) -> list[bool]:
        """Send once, and return for each whether the server knew of a subscriber."""
        # The server says at once that it knows of none, and so before the echo.
        *replies, echo = await self._run_pipeline(requests, echo=True)
        if echo is None:
            raise (
                Unreachable(f"{self.servers} is silent") if self.connected else self._given_up(None)
            )
        return [reply is None or status(reply) != "503" for reply in replies]

    async def flush(self) -> None:
        """Wait until the server has seen all that was sent, if it answers."""
        # nats-py's own flush overtakes what it has buffered. A request to nobody does not.
        await self.request_once([(self._nobody, b"", None)])

    async def subscribe(self, subject: str, listener: Listener) -> None:
        """Subscribe, on this connection and on every later one."""
        listeners = self._listeners.setdefault(subject, [])
        listeners.append(listener)
        if self.connected and len(listeners) == 1:
            await self._open_subscription(self._client, subject)

    async def unsubscribe(self, subject: str, listener: Listener, *, drain: bool = False) -> None:
        """With `drain`, what the server has already sent still reaches the listener."""
        if self._listeners[subject] != [listener]:
            self._listeners[subject].remove(listener)
            return
        del self._listeners[subject]
        if subscription := self._subscriptions.pop(subject, None):
            with suppress(errors.Error, OSError):
                if drain and self.connected:
                    async with asyncio.timeout(_TICK * _SILENT_TICKS):
                        await subscription.drain()  # type: ignore[no-untyped-call]
                else:
                    await subscription.unsubscribe()

    async def _run_pipeline(
        self,
        requests: Sequence[Request],
        counts: Callable[[Msg], bool] | None = None,
        *,
        echo: bool = False,
    ) -> Replies:
        ended = asyncio.get_running_loop().create_future()
        sent = _Pipeline(requests, lambda _: wake(ended))
        sent.counts = counts
        if echo:
            sent.echo = len(requests)
            sent.requests = [*requests, (f"{self._inbox}.{sent.number}.{sent.echo}", b"", None)]
            sent.replies.append(None)
            sent.missing += 1
        try:
            await self._publish(sent)
            await ended
        finally:
            self._end(sent)
        if sent.refusal:
            raise sent.refusal
        return sent.replies

    def _publish_now(self, sent: _Pipeline) -> None:
        """nats-py's `publish` only adds to a buffer, so it can run to its end with no task."""
        try:
            self._publish(sent).send(None)
        except StopIteration:
            return
        except Exception:
            log.debug("a request to %s goes the usual way", self.servers, exc_info=True)
        self._end(sent)

    async def _publish(self, sent: _Pipeline) -> None:
        self._pipelines[sent.number] = sent
        client, inbox = self._client, f"{self._inbox}.{sent.number}."
        if not client.is_connected:
            return self._end(sent)
        try:
            for index, (subject, body, headers) in enumerate(sent.requests):
                await client.publish(subject, body, f"{inbox}{index}", headers)
        except errors.MaxPayloadError:
            self._end(sent, TooLarge(f"{self.servers} takes at most {self.max_payload:,} bytes"))
        except (errors.ConnectionClosedError, errors.OutboundBufferLimitError):
            self._end(sent)

    def _end(self, sent: _Pipeline, refusal: Error | None = None) -> None:
        if self._pipelines.pop(sent.number, None):
            sent.refusal = refusal
            sent.on_end(sent)

    async def _on_reply(self, reply: Msg) -> None:
        _, number, token = reply.subject.rsplit(".", 2)
        if (sent := self._pipelines.get(number)) and sent.replies[index := int(token)] is None:
            if sent.counts and not sent.counts(reply):
                return
            sent.replies[index] = reply
            sent.silence = 0
            sent.missing -= 1
            if not sent.missing or index == sent.echo:
                self._end(sent)

    def _on_error(self, error: Exception) -> None:
        text = str(error).lower()
        if "permissions violation" not in text:
            log.debug("%s: %r", self.servers, error)
            return
        log.warning("%s: %s", self.servers, error)
        for sent in list(self._pipelines.values()):
            for subject in {self._inbox + ".>", *(subject for subject, _, _ in sent.requests)}:
                if f'"{subject.lower()}"' in text:
                    self._end(sent, Refused(f"{self.servers} does not let this user use {subject}"))

    async def _on_close(self) -> None:
        if not self.connected:
            for sent in list(self._pipelines.values()):
                self._end(sent)
            self._changed.notify()

    async def _open(self) -> None:
        await self._connect()
        self._background += [spawn(self._tick()), spawn(self._stay_connected())]

    async def _connect(self) -> None:
        client = await self._connect_to_any()
        self._inbox, self._nobody = client.new_inbox(), client.new_inbox()
        await client.subscribe(f"{self._inbox}.>", cb=self._on_reply, **_UNLIMITED)
        self._client = client
        self.max_payload = client.max_payload
        self.has_jetstream = bool(client._server_info.get("jetstream"))
        version = client.connected_server_version
        self.version = (version.major, version.minor)
        self._subscriptions.clear()
        for subject in list(self._listeners):
            await self._open_subscription(client, subject)

    async def _connect_to_any(self) -> Client:
        """A client that never reconnects by itself: that would send stale acks from its buffer."""
        servers = self.servers
        with no_fork():  # A child must inherit neither OpenSSL's locks nor an import half done.
            options = servers.connect_options()
            import_module("encodings.idna")  # The lookup of a host's name would import it late.
            if options.keys() & {"user_credentials", "nkeys_seed"}:
                try:
                    import_module("nkeys")  # And so would nats-py.
                except ModuleNotFoundError:
                    raise missing_extra("nats", "signing in with a key") from None
        seed = urlsplit(servers.urls[0])
        discovered = [url.netloc for url in self._client.servers if "@" not in url.netloc]
        urls = list({*servers.urls, *(f"{seed.scheme}://{host}" for host in discovered)})
        random.shuffle(urls)
        failures: list[Exception] = []
        for url in urls:
            # A cluster announces addresses, while its certificates bear names.
            named = url in servers.urls or not _is_address(urlsplit(url).hostname or "")
            chosen = options if named else options | {"tls_hostname": seed.hostname}
            try:
                return await self._connect_to(url, chosen)
            except (OSError, errors.Error, ValueError) as error:
                failures.append(_explain(servers, error, "tls" in options))
        raise next((error for error in failures if isinstance(error, Refused)), failures[-1])

    async def _connect_to(self, url: str, options: dict[str, Any]) -> Client:
        client = Client()
        causes: list[Exception] = []

        async def remember(error: Exception) -> None:
            causes[:] = [error]
            self._on_error(error)

        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                await client.connect(
                    url,
                    name="stowq",
                    error_cb=remember,
                    closed_cb=self._on_close,
                    connect_timeout=_CONNECT_TIMEOUT,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    ping_interval=_PING_INTERVAL,
                    pending_size=0,
                    skip_subject_validation=True,  # Names were checked when they were given.
                    **options,
                )
        except BaseException as error:
            await _disconnect(client)
            if isinstance(error, errors.NoServersError) and causes:
                raise causes[0] from None
            raise
        return client

    async def _open_subscription(self, client: Client, subject: str) -> None:
        listeners = self._listeners[subject]

        async def deliver(message: Msg) -> None:
            for listener in listeners:
                await listener(message)

        self._subscriptions[subject] = await client.subscribe(subject, cb=deliver, **_UNLIMITED)

    async def _stay_connected(self) -> None:
        while True:
            while self.connected:
                await self._changed.wait(1)
            await self._on_close()
            log.warning("lost the connection to %s; trying again", self.servers)
            backoff = Backoff(0.1, 1)
            while not self.connected:
                try:
                    await self._connect()
                except (Error, OSError, errors.Error) as error:
                    self._failure = error
                    await asyncio.sleep(backoff.next())
            self._failure = None
            log.warning("connected to %s again", self.servers)
            self._changed.notify()

    async def _tick(self) -> None:
        """Give up on pipelines that get no replies. One timer serves them all."""
        while True:
            before = monotonic()
            await asyncio.sleep(_TICK)
            self.awake_at = before
            for sent in list(self._pipelines.values()):
                sent.silence += 1
                if sent.silence > _SILENT_TICKS:
                    self._end(sent)

    def _given_up(self, reply: Msg | None) -> Error:
        if isinstance(self._failure, Refused):
            return Refused(str(self._failure))
        if not self.connected:
            return Unreachable(str(self._failure or f"lost the connection to {self.servers}"))
        text = reply.data[:200].decode(errors="replace") if reply else ""
        said = text and f" (it said {text})"
        return Unreachable(
            f"JetStream at {self.servers} does not answer{said}; are most of its servers up?"
        )


def header_bytes(headers: Headers) -> int:
    """What ASCII headers take on the wire."""
    size = _FRAMING
    for name in headers:  # Faster than `sum`, and this runs for every message.
        size += len(name) + len(headers[name]) + 4
    return size


def status(reply: Msg) -> str | None:
    """The code in a reply that the server made itself, such as "503" for nobody listening."""
    return reply.headers.get("Status") if reply.headers and not reply.reply else None


def _is_final(reply: Msg | None) -> bool:
    if reply is None or (reply.headers and status(reply) in ("429", "503")):
        return False
    if not reply.data or b'"error":{' not in reply.data:
        return True
    error = json.loads(reply.data).get("error", {})
    # An error with no code of its own comes from a leader that has just lost its place.
    return error.get("err_code") not in _TRANSIENT_CODES and bool(
        error.get("err_code") or error.get("code") != 503
    )


def _window(requests: Sequence[Request], start: int) -> Sequence[Request]:
    if len(requests) == 1:
        return requests
    window = requests[start : start + _WINDOW]
    sizes = list(itertools.accumulate([len(body) for _, body, _ in window]))
    return window[: 1 + bisect_right(sizes, _WINDOW_BYTES)]


async def _disconnect(client: Client) -> None:
    with suppress(Exception):
        async with asyncio.timeout(1):
            await client.close()


def _explain(servers: Servers, error: Exception, encrypted: bool) -> Exception:
    text = str(error).removeprefix("nats: ")
    if "authoriz" in text.lower() or "authentic" in text.lower():
        return Refused(
            f"{servers} refused the credentials, or needs some: give user:password@ or token@ "
            "in the URL, or ?creds=FILE"
        )
    if isinstance(error, ssl.SSLError) or "secure connection" in text or "tls" in text.lower():
        return Refused(
            f"TLS with {servers} failed ({text}); ?tlsca=FILE names the authority to trust, "
            "and tlscert and tlskey the client's certificate"
        )
    if isinstance(error, TimeoutError):
        text = f"no NATS greeting came in {_CONNECT_TIMEOUT} s"
    elif encrypted and isinstance(error, ConnectionResetError | BrokenPipeError | errors.Error):
        # In TLS 1.3 the client's certificate is judged last, and the verdict may never be read.
        text = "it hung up, as it does when it stops or wants another tlscert and tlskey"
    return Unreachable(f"no NATS server answers at {servers}: {text or type(error).__name__}")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
