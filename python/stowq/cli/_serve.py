"""`stowq serve`."""

import logging
import os
import ssl
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import click

from stowq._errors import missing_extra
from stowq._os.commands import IS_POSIX_SHELL, quote
from stowq._os.fork import no_fork
from stowq.cli import _parameters as params
from stowq.cli._terminal import note, say
from stowq.streams import _catalog, create_app

_PEM_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@params.dir_command(
    "stowq serve data/streams",
    "stowq serve data/streams --host 0.0.0.0 --port 8443 --tls-cert cert.pem --tls-key key.pem",
)
@params.host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=5000,
    show_default=True,
    metavar="PORT",
    help="0 picks a free one.",
)
@click.option(
    "--max-body", default="10MiB", show_default=True, metavar="SIZE", help="The largest body."
)
@params.duration_option(
    "--read-timeout", default="30s", show_default=True, help="How long a client may stay silent."
)
@click.option("--tls-cert", type=_PEM_FILE, help="Serve HTTPS with this certificate chain.")
@click.option("--tls-key", type=_PEM_FILE, help="The certificate's private key.")
def serve(
    location: str,
    host: str,
    port: int,
    max_body: str,
    read_timeout: float,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    """Take messages over HTTP, store them in DIR, and relay them to HTTP endpoints.

    The API key is STOWQ_API_KEY, or else the one in DIR/api-key, which the first start makes.
    """
    try:
        with no_fork():
            from stowq.streams import _server
    except ModuleNotFoundError as error:
        raise missing_extra("server", "stowq serve") from error
    tls = _tls_files(tls_cert, tls_key)
    address = _server.claim(host, port)
    app = create_app(location, max_body=max_body, read_timeout=read_timeout)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    greet = partial(_greet, location, address, secure=tls is not None)
    _server.run(
        app, address, read_timeout=read_timeout, tls=tls, on_listening=greet, on_stop=app.end_waits
    )


def _tls_files(cert: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise click.UsageError("give both --tls-cert and --tls-key, or neither")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(f"{cert} and {key} must be a certificate and its key, in PEM") from None
    return cert, key


def _greet(location: str, address: tuple[str, int], *, secure: bool) -> None:
    ip, port = ip_address(address[0]), address[1]
    host = f"[{ip}]" if ip.version == 6 else str(ip)
    url = f"{'https' if secure else 'http'}://{host}:{port}"
    key_file = os.path.abspath(Path(location, _catalog.KEY_FILE))
    variable = _catalog.KEY_VARIABLE if os.environ.get(_catalog.KEY_VARIABLE) else None
    body = '{"streamId": "events"}'
    if IS_POSIX_SHELL:
        key = f"${variable}" if variable else f"$(cat {quote(key_file)})"
        request = f"""curl {url}/admin/streams -H "X-API-Key: {key}" -d '{body}'"""
    else:
        key = f"the key in {variable or key_file}"
        request = f"a POST of {body} to {url}/admin/streams, whose header X-API-Key is {key}"
    say(f"Serving {location} at {url}\nCreate a stream with:\n  {request}")
    if not (secure or ip.is_loopback):
        note("Keys cross the network in the clear: use --tls-cert, or a proxy that does TLS.")
