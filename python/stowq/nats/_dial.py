"""Connecting to one of the servers, and saying clearly why that failed."""

from __future__ import annotations

import asyncio
import ipaddress
import random
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from nats import errors
from nats.aio.client import Client

from stowq._errors import missing_extra
from stowq._os.fork import no_fork
from stowq.nats._address import Servers
from stowq.nats._errors import Refused, Unreachable

_CONNECT_TIMEOUT = 3
# With two pings unanswered, a silent server is given up after three of these.
_PING_INTERVAL = 2


async def dial(
    servers: Servers,
    discovered: Sequence[str],
    on_error: Callable[[Exception], None],
    on_close: Callable[[], Awaitable[None]],
) -> Client:
    """A client that never reconnects by itself: that would send stale acks from its buffer."""
    with no_fork():  # A child must inherit neither OpenSSL's locks nor an import half done.
        options = servers.connect_options()
        import_module("encodings.idna")  # The lookup of a host's name would import it late.
        if options.keys() & {"user_credentials", "nkeys_seed"}:
            try:
                import_module("nkeys")  # And so would nats-py.
            except ModuleNotFoundError:
                raise missing_extra("nats", "signing in with a key") from None
    seed = urlsplit(servers.urls[0])
    urls = list({*servers.urls, *(f"{seed.scheme}://{host}" for host in discovered)})
    random.shuffle(urls)
    failures: list[Exception] = []
    for url in urls:
        # A cluster announces addresses, while its certificates bear names.
        named = url in servers.urls or not _is_address(urlsplit(url).hostname or "")
        chosen = options if named else options | {"tls_hostname": seed.hostname}
        try:
            return await _connect(url, chosen, on_error, on_close)
        except (OSError, errors.Error, ValueError) as error:
            failures.append(_explain(servers, error, "tls" in options))
    raise next((error for error in failures if isinstance(error, Refused)), failures[-1])


async def _connect(
    url: str,
    options: dict[str, Any],
    on_error: Callable[[Exception], None],
    on_close: Callable[[], Awaitable[None]],
) -> Client:
    client = Client()
    causes: list[Exception] = []

    async def note(error: Exception) -> None:
        causes[:] = [error]
        on_error(error)

    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            await client.connect(
                url,
                name="stowq",
                error_cb=note,
                closed_cb=on_close,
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
        await hang_up(client)
        if isinstance(error, errors.NoServersError) and causes:
            raise causes[0] from None
        raise
    return client


async def hang_up(client: Client) -> None:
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
