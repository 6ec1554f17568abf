"""The ASGI application: its lifespan, the check of the key, and the choice of ingest or admin."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from contextvars import Context

from starlette.types import Message, Receive, Scope, Send

from stowq._errors import Error
from stowq._native import seconds
from stowq._units import Duration, Size, size_in_bytes
from stowq.streams._admin import admin_api
from stowq.streams._admin.workers import has_consume_key
from stowq.streams._catalog import Catalog
from stowq.streams._credentials import has_key, missing_or_wrong
from stowq.streams._ingest import JSON, Ingest, ingest_route
from stowq.streams._ingest.bodies import BodyReader, Headers
from stowq.streams._refusals import Refusal, refusal_for, unauthorized
from stowq.streams._registry import Registry

_OPEN_PATHS = ("/health", "/health/ready")
_MAX_ADMIN_BODY = 256 * 1024
# What a queue takes by default, less room for a key and headers.
_LARGEST_MAX_BODY = 63 * 2**20


class _Running:
    """All that belongs to one event loop."""

    def __init__(self, catalog: Catalog, max_body: int, read_timeout: float) -> None:
        self.registry = Registry(catalog)
        self._bodies = BodyReader(read_timeout)
        self.ingest = Ingest(self.registry, self._bodies, max_body)
        self._admin = admin_api(self.registry)
        self.task = asyncio.create_task(self._run(), name="stowq streams", context=Context())

    async def _run(self) -> None:
        try:
            await asyncio.gather(self.registry.maintain(), self._bodies.enforce_deadlines())
        finally:
            await self.registry.close()

    async def call_admin(
        self,
        path: str,
        scope: Scope,
        headers: Headers,
        is_admin: bool,
        receive: Receive,
        send: Send,
    ) -> None:
        needs_consume_key = not (is_admin or path in _OPEN_PATHS)
        if needs_consume_key and not has_consume_key(self.registry, path, headers):
            raise unauthorized()
        body = await self._bodies.read(headers, receive, _MAX_ADMIN_BODY)
        if needs_consume_key:
            # The key may have been changed while the body was on its way.
            await self.registry.refresh()
            if not has_consume_key(self.registry, path, headers):
                raise unauthorized()
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        # The body is JSON whatever it is called: `curl -d` calls it a form.
        await self._admin({**scope, "headers": [JSON], "auth": is_admin}, receive_again, send)


class App:
    """The ASGI application that `create_app` returns.

    Its relays start with the server's lifespan, in `running()`, or at the first request.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        api_key: str | None,
        max_body: Size,
        read_timeout: Duration,
    ) -> None:
        self._max_body = size_in_bytes("max_body", max_body)
        if not 0 < self._max_body <= _LARGEST_MAX_BODY:
            raise ValueError(f"max_body must be from 1 byte to 63MiB, not {max_body!r}")
        self._read_timeout = seconds("read_timeout", read_timeout)
        if not self._read_timeout:
            raise ValueError("read_timeout must be more than 0")
        self._catalog = Catalog(path)
        self._key = self._catalog.api_key(api_key)
        self._running: _Running | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the streams and run their relays for the length of an `async with` block.

        An application that mounts this one enters it in its own lifespan. At the end, deliveries
        in flight get five seconds to finish.

        Raises:
            Unsupported: A process of another release has one of the streams open.
            Corrupt: The settings are damaged.
        """
        running = self._start()
        try:
            await running.registry.refresh()
            yield
        finally:
            running.task.cancel()
            await asyncio.wait([running.task])
            self._running = None

    def end_waits(self) -> None:
        """Answer the workers' long polls now, and let no more wait. Call it on the server's loop.

        Most ASGI servers wait for their requests before they end the lifespan, so call this when
        the server is told to stop.
        """
        if self._running is not None:
            self._running.registry.end_waits()

    def _start(self) -> _Running:
        if self._running is None or self._running.task.done():
            self._running = _Running(self._catalog, self._max_body, self._read_timeout)
        return self._running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one HTTP request or follow the lifespan, as ASGI 3 says. It closes a WebSocket."""
        if scope["type"] != "http":
            await self._other_protocol(scope, receive, send)
            return
        running = self._start()
        path: str = scope["path"]
        if (root := scope.get("root_path")) and path.startswith(f"{root}/"):
            path = path[len(root) :]
        headers = dict(scope["headers"])
        if len(headers) < len(scope["headers"]):
            headers = _joined(scope["headers"])
        is_admin = has_key(headers, self._key)
        try:
            if running.registry.is_stale() and path != "/health":
                await running.registry.refresh()
            if route := ingest_route(path):
                await running.ingest.handle(route, scope, headers, is_admin, receive, send)
            else:
                await running.call_admin(path, scope, headers, is_admin, receive, send)
        except (Refusal, Error, OSError) as error:
            # Its frames refer back to it. That cycle would keep the body in memory, and a slow
            # client's connection open, until the garbage collector's next run.
            error.__traceback__ = error.__context__ = error.__cause__ = None
            refusal = refusal_for(error, to_admin=is_admin)
            if refusal.status == 401 and not ingest_route(path):  # Ingest counts its own.
                reason, detail = missing_or_wrong(headers)
                running.registry.refusals.add(
                    reason, scope.get("client"), f"{detail}: {path!a:.200}"
                )
            await refusal.response()(scope, receive, send)

    async def _other_protocol(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        if scope["type"] != "lifespan":
            await send({"type": "websocket.close"})
            return
        try:
            async with self.running():
                await send({"type": "lifespan.startup.complete"})
                await receive()
        except (Error, OSError) as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
        else:
            await send({"type": "lifespan.shutdown.complete"})


def _joined(lines: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """In HTTP, a header on several lines means its values in one list."""
    values = defaultdict(list)
    for name, value in lines:
        values[name].append(value)
    return {name: b", ".join(each) for name, each in values.items()}
