"""What a URL says: the servers, how to sign in, and the name of a queue, bus or tasks."""

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import parse_qsl, unquote

from stowq._backend.location import shown
from stowq._native import seconds
from stowq._units import Duration

_EXAMPLE = "nats://host:4222/jobs"
_URL = re.compile(
    r"(?P<scheme>nats|tls)://(?:(?P<user>[^/?]*)@)?(?P<hosts>[^/?@]+)"
    r"(?:/(?P<name>[^?@]*))?(?:\?(?P<query>.*))?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>\d{1,5}))?")
# A stream's name is a directory's on the server. The first part also names a key-value bucket.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*(/[A-Za-z0-9][A-Za-z0-9._-]*)*")
_MAX_NAME = 200
_MAX_REPLICAS = 5
# A shorter hold could end between two renewals of a healthy process.
_MIN_ACK_WAIT = 2

# The options of the `nats` command, and the variables from which it takes them.
_VARIABLES = {
    "user": "NATS_USER",
    "password": "NATS_PASSWORD",
    "token": "NATS_TOKEN",
    "creds": "NATS_CREDS",
    "nkey": "NATS_NKEY",
    "tlsca": "NATS_CA",
    "tlscert": "NATS_CERT",
    "tlskey": "NATS_KEY",
}
_SIGN_IN = ("user", "password", "token", "creds", "nkey")
_FILES = ("creds", "nkey", "tlsca", "tlscert", "tlskey")
_OPTIONS = (*_FILES, "tlsfirst", "inbox_prefix", "replicas", "ack_wait")


@dataclass(frozen=True)
class Servers:
    """Where to connect, and as whom. Handles with equal ones share a connection."""

    urls: tuple[str, ...]
    settings: tuple[tuple[str, str], ...] = field(repr=False)
    tls: ssl.SSLContext | None = None

    def __str__(self) -> str:
        first, *others = self.urls
        return ",".join([first, *(url.partition("://")[2] for url in others)])

    def connect_options(self) -> dict[str, Any]:
        """The options for nats-py's `connect`. It reads files."""
        settings = dict(self.settings)
        for name in _FILES:
            if name in settings and not os.path.isfile(settings[name]):
                raise FileNotFoundError(f"the {name} file {settings[name]!r} does not exist")
        options: dict[str, Any] = {
            "user": settings.get("user"),
            "password": settings.get("password"),
            "token": settings.get("token"),
            "user_credentials": settings.get("creds"),
            "nkeys_seed": settings.get("nkey"),
            "inbox_prefix": settings.get("inbox_prefix"),
            "tls": self.tls or self._context(settings),
            "tls_handshake_first": settings.get("tlsfirst") == "true" or None,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _context(self, settings: Mapping[str, str]) -> ssl.SSLContext | None:
        if not self.urls[0].startswith("tls:") and not {"tlsca", "tlscert"} & settings.keys():
            return None
        context = ssl.create_default_context(cafile=settings.get("tlsca"))
        if "tlscert" in settings:
            context.load_cert_chain(settings["tlscert"], settings.get("tlskey"))
        return context


@dataclass(frozen=True)
class Address:
    servers: Servers
    name: str
    replicas: int | None = None
    ack_wait: float | None = None

    def __str__(self) -> str:
        return f"{self.servers}/{self.name}"

    @property
    def root(self) -> str:
        """Names the bucket, which all that lies below one root shares."""
        return self.name.partition("/")[0]

    @property
    def token(self) -> str:
        """The name as one token of a subject, a key or a stream's name."""
        return self.name.replace(".", "=").replace("/", "~")

    def below(self, relative: str) -> Self:
        return replace(self, name=_checked_name(f"{self.name}/{relative}"))


def parse(
    url: str,
    *,
    replicas: int | None = None,
    ack_wait: Duration | None = None,
    tls: ssl.SSLContext | None = None,
    **sign_in: str | os.PathLike[str] | None,
) -> Address:
    """An argument goes before the URL, and the URL before the environment."""
    if not isinstance(url, str):
        raise TypeError(f"url must be text such as {_EXAMPLE!r}, not {type(url).__name__}")
    # No part of a URL that fails to parse is repeated: it may be a piece of a password.
    if not (parts := _URL.fullmatch(url.strip())):
        raise ValueError(
            f"the URL must look like {_EXAMPLE}, with any of / ? @ in a password percent-encoded"
        )
    options = dict(parse_qsl(parts["query"] or "", keep_blank_values=True))
    if options.keys() - set(_OPTIONS):
        raise ValueError(f"the URL has an unknown option; it may have {', '.join(_OPTIONS)}")
    if options.get("tlsfirst", "true") not in ("true", "false"):
        raise ValueError("tlsfirst must be true or false")
    if parts["user"]:
        user, colon, password = map(unquote, parts["user"].partition(":"))
        options |= {"user": user, "password": password} if colon else {"token": user}
    options |= {name: os.fspath(value) for name, value in sign_in.items() if value is not None}
    urls = tuple(_server(parts["scheme"].lower(), host) for host in parts["hosts"].split(","))
    if not (name := (parts["name"] or "").rstrip("/")):
        raise ValueError(f"{shown(url)} names no queue: add a name, as in {_EXAMPLE}")
    return Address(
        Servers(urls, _settings(options), tls),
        _checked_name(name),
        _replicas(_number(options, "replicas", int) if replicas is None else replicas),
        _ack_wait(_number(options, "ack_wait", float) if ack_wait is None else ack_wait),
    )


def url_below(url: str, relative: str) -> str:
    """The URL of what lies at `relative` inside `url`, with the same credentials and options."""
    place, mark, query = url.strip().partition("?")
    return f"{place.rstrip('/')}/{relative}{mark}{query}"


def _server(scheme: str, host: str) -> str:
    parts = _HOST.fullmatch(host)
    if not parts or not 0 < int(parts["port"] or 1) < 2**16:
        raise ValueError("the URL's servers must be HOST or HOST:PORT, with commas between them")
    return f"{scheme}://{host}"


def _checked_name(name: str) -> str:
    if not _NAME.fullmatch(name) or len(name) > _MAX_NAME:
        raise ValueError(
            f"a name on NATS is up to {_MAX_NAME} of the characters A-Z a-z 0-9 _ -, in parts "
            f"joined by '/' that each start with a letter or a digit, not {name[:_MAX_NAME]!r}"
        )
    return name


def _settings(options: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    settings = {name: os.environ.get(variable, "") for name, variable in _VARIABLES.items()}
    if options.keys() & {"password", "token", "creds", "nkey"}:
        settings = {name: value for name, value in settings.items() if name not in _SIGN_IN}
    settings = {name: value for name, value in (settings | dict(options)).items() if value}
    if "user" in settings and "password" not in settings:
        settings.setdefault("token", settings.pop("user"))
    return tuple(
        (name, os.path.abspath(os.path.expanduser(value)) if name in _FILES else value)
        for name, value in sorted(settings.items())
        if name not in ("replicas", "ack_wait")
    )


def _number(options: Mapping[str, str], name: str, kind: type[float]) -> Any:
    try:
        return kind(options[name]) if name in options else None
    except ValueError:
        raise ValueError(f"the URL's {name} must be a number") from None


def _replicas(count: object) -> int | None:
    if count is None or (type(count) is int and 1 <= count <= _MAX_REPLICAS):
        return count
    raise ValueError(f"replicas must be from 1 to {_MAX_REPLICAS}, not {count!r}")


def _ack_wait(duration: Duration | None) -> float | None:
    if duration is None:
        return None
    if (wait := seconds("ack_wait", duration)) < _MIN_ACK_WAIT or wait == float("inf"):
        raise ValueError(f"ack_wait must be {_MIN_ACK_WAIT} seconds or more, not {duration!r}")
    return wait
