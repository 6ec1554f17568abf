"""Running the application on granian, in this one process."""

import asyncio
import errno
import gc
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from granian.constants import HTTPModes, Interfaces, SSLProtocols
from granian.errors import FatalError
from granian.http import HTTP1Settings
from granian.log import LogLevels
from granian.server.embed import Server
from starlette.types import ASGIApp

from stowq._errors import Error
from stowq._os import descriptors, loops

_run = loops.fastest_run()  # At import, where a missing extra is reported.

_BACKLOG = 4096
_MAX_CONNECTIONS = 16_384
_LISTEN_POLL = 0.005
# Requests that wait for the disk are alive, and no garbage. At Python's own threshold the collector
# walks them again and again, which takes a fifth of the loop's time.
_NEW_OBJECTS_PER_COLLECTION = 50_000
# granian's own lines go where the application's go, not to standard output.
_LOGGING = {"handlers": {}, "loggers": {"_granian": {"propagate": True}}}


def claim(host: str, port: int) -> tuple[str, int]:
    """The address to listen on. granian would share a port that is taken, and say nothing."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server((str(address[0]), port), family=family) as probe:
            return probe.getsockname()[0], probe.getsockname()[1]
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OSError(f"port {port} on {host} is in use; choose another with --port") from None
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def run(
    app: ASGIApp,
    address: tuple[str, int],
    *,
    read_timeout: float,
    tls: tuple[Path, Path] | None = None,
    on_listening: Callable[[], None] = lambda: None,
    on_stop: Callable[[], None] = lambda: None,
) -> None:
    """Serve until SIGINT or SIGTERM."""
    descriptors.raise_limit()
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)

    async def serve() -> None:
        server = Server(
            app,
            *address,
            interface=Interfaces.ASGI,
            # Only HTTP/1 has a limit on the time that a client may take over its headers.
            http=HTTPModes.http1,
            http1_settings=HTTP1Settings(header_read_timeout=max(1, round(read_timeout * 1000))),
            websockets=False,
            backlog=_BACKLOG,
            # Half of the descriptors are left for the queues and the relays.
            backpressure=min(_MAX_CONNECTIONS, descriptors.limit() // 2),
            log_level=LogLevels.error,
            log_dictconfig=_LOGGING,
            ssl_cert=tls[0] if tls else None,
            ssl_key=tls[1] if tls else None,
            ssl_protocol_min=SSLProtocols.tls12,
        )

        def stop() -> None:
            on_stop()
            server.stop()  # type: ignore[no-untyped-call]

        announcing = asyncio.create_task(_announce(address, on_listening))
        try:
            # After `FatalError` the start has failed, and granian has logged why.
            with loops.stopped_by_signals(stop), suppress(FatalError):
                await server.serve()
        finally:
            announcing.cancel()
        if server.interrupt_children:
            raise Error("the server could not go on; the lines above say why")

    _run(serve())


async def _announce(address: tuple[str, int], on_listening: Callable[[], None]) -> None:
    host, port = address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # Windows connects to neither.
    while True:
        await asyncio.sleep(_LISTEN_POLL)
        with suppress(OSError):
            _, connection = await asyncio.open_connection(host, port)
            connection.close()
            break
    on_listening()
