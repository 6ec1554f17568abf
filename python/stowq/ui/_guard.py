"""Who may ask what. The token travels in a header, not a cookie, so no page can borrow it."""

import hmac
import re
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

_TOKEN = re.compile(r"[!-~]{16,512}")

# Trusted Types make the browser itself refuse any attempt to turn text into markup.
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def check_token(name: str, token: object) -> None:
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        raise ValueError(
            f"the {name} must be 16 to 512 ASCII characters with no spaces: "
            "secrets.token_urlsafe() makes a good one"
        )


def admit(request: Request, *tokens: str) -> None:
    """Refuse a request that another origin's page made, or that bears none of `tokens`."""
    if _from_another_origin(request):
        raise HTTPException(403, "requests from other origins are refused")
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    known = any(hmac.compare_digest(given.encode(), token.encode()) for token in tokens)
    if scheme.lower() != "bearer" or not known:
        raise HTTPException(401, "the token is missing or wrong", {"www-authenticate": "Bearer"})


def _from_another_origin(request: Request) -> bool:
    # The browser's own verdict comes first, since a proxy may have rewritten Host.
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and urlsplit(origin).netloc != request.headers.get("host")
