"""The keys that a request bears: in X-API-Key, or in Authorization as Bearer or Basic."""

from base64 import b64decode
from collections.abc import Mapping
from hmac import compare_digest
from typing import Literal

_Headers = Mapping[bytes, bytes]


def has_key(headers: _Headers, key: bytes) -> bool:
    """Whether the request bears `key`, which is not empty. Header names are in lower case."""
    if compare_digest(headers.get(b"x-api-key", b""), key):
        return True
    return b"authorization" in headers and any(
        compare_digest(each, key) for each in _authorization(headers)
    )


def missing_or_wrong(headers: _Headers) -> tuple[Literal["no_credential", "wrong_key"], str]:
    """Why a request that had no good key is refused, for the counts and for the log."""
    if b"x-api-key" in headers or b"authorization" in headers:
        return "wrong_key", "it has a key that is not good here"
    return "no_credential", "it has no key"


def _authorization(headers: _Headers) -> tuple[bytes, ...]:
    scheme, _, value = headers[b"authorization"].partition(b" ")
    if scheme.lower() == b"bearer":
        return (value.strip(),)
    # A browser adds a login that it remembers to any page's request. It never adds the other two.
    if scheme.lower() != b"basic" or _is_from_another_site(headers):
        return ()
    try:
        login = b64decode(value)
    except ValueError:
        return ()
    # Senders put a key in either place, and a key may itself be "user:password".
    user, _, password = login.partition(b":")
    return password, user, login


def _is_from_another_site(headers: _Headers) -> bool:
    """Whether a browser sent the request for a page that is not this server's."""
    # The browser's own verdict comes first, since a proxy may have rewritten Host.
    if site := headers.get(b"sec-fetch-site"):
        return site not in (b"same-origin", b"none")
    # Over plain HTTP it gives none, but names the page's origin on all but GET and HEAD.
    page = headers.get(b"origin", headers.get(b"referer"))
    if page is None:
        return False
    return page.partition(b"://")[2].partition(b"/")[0] != headers.get(b"host")
