"""Streams: take any bytes over HTTP, store them, and relay them to HTTP endpoints."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from stowq._errors import missing_extra
from stowq._os.fork import no_fork
from stowq._units import Duration, Size

if TYPE_CHECKING:
    from stowq.streams._app import App

__all__ = ["create_app"]


def create_app(
    path: str | os.PathLike[str],
    *,
    api_key: str | None = None,
    max_body: Size = "10MiB",
    read_timeout: Duration = 30,
) -> App:
    """Make the ASGI application that `stowq serve` runs, relays included.

    Args:
        path: The streams directory, which is made if it is missing.
        api_key: The key that opens every route. By default it is `STOWQ_API_KEY`, or else the one
            in the directory's file `api-key`, which is made if need be.
        max_body: The largest body that ingest takes, up to 63MiB.
        read_timeout: How long a client may send nothing of its body before it gets 408.

    Returns:
        An application for any ASGI server. To mount it in another, enter its `running()` in that
        one's lifespan.

    Raises:
        ValueError: An option is out of range, or the directory holds something other than streams.
        Corrupt: The directory's settings are damaged or missing.
        Unsupported: The directory has a newer format, or a server of release 0.1 has it open.
        ImportError: The `server` extra is not installed.
    """
    try:
        with no_fork():
            from stowq.streams._app import App
    except ModuleNotFoundError as error:
        raise missing_extra("server", "Serving streams") from error
    return App(path, api_key, max_body, read_timeout)
