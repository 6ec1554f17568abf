"""`stowq ui`."""

from __future__ import annotations

import errno
import ipaddress
import os
import secrets
import socket
from urllib.parse import quote

import click

from stowq._errors import missing_extra
from stowq._os.descriptors import raise_limit
from stowq.cli._parameters import location_argument
from stowq.cli._terminal import note, say

_DEFAULT_PORT = 8765
_SHUTDOWN_SECONDS = 3


@click.command(
    epilog="""\b
Examples:
  stowq ui data/jobs
  STOWQ_METRICS_TOKEN=$(cat scrape-token) stowq ui data/tasks --port 9400"""
)
@location_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help=f"[default: {_DEFAULT_PORT}, or a free one if that is taken]",
)
def ui(location: str, host: str, port: int | None) -> None:
    """Serve the dashboard and /metrics, and print a link that carries the token.

    The token is STOWQ_UI_TOKEN, or a new one at each start. STOWQ_METRICS_TOKEN, if set, is good
    for /metrics alone.
    """
    from stowq.ui import create_app

    try:
        import uvicorn
    except ModuleNotFoundError as error:
        raise missing_extra("ui", "the dashboard") from error

    # An unset shell variable must not come to mean every address.
    if not host.strip():
        raise click.BadParameter("it is empty", param_hint="--host")
    token = os.environ.get("STOWQ_UI_TOKEN") or secrets.token_urlsafe(24)
    metrics_token = os.environ.get("STOWQ_METRICS_TOKEN") or None
    raise_limit()
    app = create_app(location, token=token, metrics_token=metrics_token)
    with _listener(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("Warning: other machines can reach this, and the token travels unencrypted.")
        name = f"[{host}]" if ":" in host else host
        say(f"http://{name}:{port}/#token={quote(token, safe='')}")
        note("Open this link. Ctrl-C stops the dashboard.")
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        uvicorn.Server(config).run([listener])


def _listener(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, _DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listener(host, 0)
        raise
