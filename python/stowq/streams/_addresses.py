"""Which addresses the server may connect to. Nothing here touches the network."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import quote

from yarl import URL

_LINK_LOCAL = "a link-local address"
_METADATA = "a cloud's metadata service"
_REFUSED = {
    ip_network("169.254.0.0/16"): _LINK_LOCAL,
    ip_network("fe80::/10"): _LINK_LOCAL,
    ip_network("100.100.100.200/32"): _METADATA,  # Alibaba
    ip_network("168.63.129.16/32"): _METADATA,  # Azure
    ip_network("192.0.0.192/32"): _METADATA,  # Oracle
    ip_network("fd00:ec2::/32"): _METADATA,  # AWS
    ip_network("fd20:ce::254/128"): _METADATA,  # Google
}
# IPv6 addresses whose last 32 bits are an IPv4 address: mapped, compatible, and NAT64's two.
_CARRIERS = [ip_network(n) for n in ("::ffff:0:0/96", "::/96", "64:ff9b::/96", "64:ff9b:1::/48")]
_PARTS = re.compile(r"[^/]*//(?:(?P<login>[^/?#]*)@)?[^/?#]*(?P<target>[^#]*)")
# What RFC 3986 allows in no path or query, and a percent sign that starts no escape.
_NEEDS_ESCAPE = re.compile(r"[^A-Za-z0-9._~!$&'()*+,;=:@/?\[\]%-]|%(?![0-9A-Fa-f]{2})")


def why_blocked(address: str) -> str | None:
    """Why the IP address `address` must not be connected to, or None if it may."""
    parsed = ip_address(address)
    for meant in (parsed, *_carried(parsed)):
        for network, what in _REFUSED.items():
            if meant in network:
                return f"{address} is {what}, which is never connected to"
    return None


def _carried(address: IPv4Address | IPv6Address) -> list[IPv4Address]:
    if isinstance(address, IPv4Address):
        return []
    if any(address in network for network in _CARRIERS):
        return [IPv4Address(address.packed[-4:])]
    return [address.sixtofour] if address.sixtofour else []


def checked_url(text: str) -> str:
    """`text` trimmed, if it is a usable http or https URL. An error never repeats its secrets."""
    text = text.strip()
    if not text.isprintable() or " " in text:
        raise ValueError("must hold no space or control character; write a space as %20")
    try:
        url = URL(text)
        host, port = url.host, url.port
    except (ValueError, IndexError):
        raise ValueError("has a malformed host or port") from None
    if url.scheme not in ("http", "https") or not host or not port:
        raise ValueError("must start with http:// or https://, and then name a host")
    problem = None
    with suppress(ValueError):  # A name is judged when it has been resolved.
        problem = why_blocked(host)
    if problem:
        raise ValueError(problem)
    return text


def request_url(text: str) -> URL:
    """The checked URL `text` without its login, and with its path and query as they are written.

    A signature covers those exact characters, and `URL(text)` would tidy them.
    """
    target = _NEEDS_ESCAPE.sub(lambda found: quote(found[0]), _parts(text)["target"])
    origin = URL(text).origin()
    # All of it goes as the path, since an empty query would lose its question mark.
    path = target if target.startswith("/") else f"/{target}"
    return URL.build(scheme=origin.scheme, authority=origin.raw_authority, path=path, encoded=True)


def login_of(text: str) -> str | None:
    """The login in the checked URL `text`, as it is written."""
    return _parts(text)["login"]


def _parts(text: str) -> re.Match[str]:
    parts = _PARTS.match(text)
    assert parts, "a URL with a host has two slashes"
    return parts
