"""Who may send to a stream, and what the others are told.

A stranger must not learn which streams exist. So the answer to one, and whether its body is read
first, follow from the request alone. Only the counts and the log have the true reason.
"""

import time

from stowq.streams._counts import Reason
from stowq.streams._credentials import has_key, missing_or_wrong
from stowq.streams._ingest.bodies import Headers
from stowq.streams._refusals import Refusal, unauthorized
from stowq.streams._settings import Hmac, StreamSettings, good_credentials
from stowq.streams._signatures import TOLERANCE, is_signed, is_stale, looks_like_signature

_NO_CREDENTIAL = (
    "the stream's key or signature is missing or wrong: a key goes in the X-API-Key header, or in "
    "Authorization as Bearer or Basic"
)
_STALE = (
    f"the signature's timestamp is stale: it must be Unix time in seconds, within {TOLERANCE} s "
    "of this answer's Date. Check the sender's clock, and sign each attempt anew"
)
_WRONG = (
    "the signature is wrong: check the secret, the scheme, the header and the URL, and that "
    "exactly the bytes of the body are signed"
)


def has_ingest_key(settings: StreamSettings, headers: Headers) -> bool:
    keys = good_credentials(settings.ingest_key, settings.old_ingest_key)
    return any(has_key(headers, key.encode()) for key in keys)


def bears_signature(headers: Headers) -> bool:
    """True of every request that some stream could admit by its signature."""
    return any(map(looks_like_signature, headers.values()))


def signers(settings: StreamSettings) -> list[Hmac]:
    return good_credentials(settings.hmac, settings.old_hmac)


def is_signed_by(accepted: list[Hmac], headers: Headers, body: bytes) -> bool:
    now = time.time()
    return any(is_signed(each, headers, body, now) for each in accepted)


def turned_away(settings: StreamSettings | None, headers: Headers) -> Refusal:
    """The 401 for a request to the stream with these `settings`, or to one that does not exist."""
    now = time.time()
    signatures = [
        name
        for name, value in headers.items()
        if b"signature" in name
        or b"hmac" in name
        or (name != b"x-api-key" and looks_like_signature(value))
    ]
    text = _NO_CREDENTIAL
    if signatures:
        text = _STALE if any(is_stale(headers, name, now) for name in signatures) else _WRONG
        if missing_or_wrong(headers)[0] == "wrong_key":
            text += "; nor is the request's key good here"
    refusal = Refusal(401, text, unauthorized().headers)
    if not {b"origin", b"sec-fetch-site"} & headers.keys():
        # Some senders keep their login until they are asked for it. A browser is never asked.
        refusal.headers["www-authenticate"] = 'Basic realm="stowq ingest"'
    refusal.reason, refusal.detail = _cause(settings, headers, now)
    return refusal


def _cause(settings: StreamSettings | None, headers: Headers, now: float) -> tuple[Reason, str]:
    if settings is None:
        return "unknown_stream", "there is no such stream"
    accepted = signers(settings)
    for each in accepted:
        if (name := each.header.lower().encode()) in headers:
            if is_stale(headers, name, now):
                return "stale_timestamp", f"its signed time is not within {TOLERANCE} s of ours"
            return "wrong_signature", f"{each.header} is not the body's {each.scheme} signature"
    reason, detail = missing_or_wrong(headers)
    return reason, f"{detail}, and no header {accepted[0].header}" if accepted else detail
