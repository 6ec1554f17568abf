"""HMAC-SHA256 signatures: ours on deliveries, and senders' on what they ingest."""

import hmac
import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping

from stowq.streams._settings import Hmac, Scheme

USUAL_HEADERS: dict[Scheme, str] = {
    "hex": "X-Hub-Signature-256",
    "base64": "X-Shopify-Hmac-Sha256",
    "stripe": "Stripe-Signature",
    "standard": "webhook-signature",
}
_PREFIX = "whsec_"
# How far a signed time may be from ours, which bounds the replay of a captured request.
TOLERANCE = 300
# An HMAC-SHA256 as each scheme writes it.
_SIGNATURE = re.compile(
    rb"(?i:sha256=)?[0-9a-fA-F]{64}\Z|[A-Za-z0-9+/]{43}=\Z"
    rb"|.*v1(=[0-9a-f]{64}|,[A-Za-z0-9+/]{43}=)"
)


def new_secret() -> str:
    return _PREFIX + b64encode(secrets.token_bytes(32)).decode()


def standard_key(secret: str) -> bytes:
    """The key in a Standard Webhooks secret. Many senders leave out the padding."""
    text = secret.removeprefix(_PREFIX).rstrip("=")
    try:
        key = b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < 16:
        raise ValueError(f"the secret must be {_PREFIX} and then at least 16 bytes in base64")
    return key


class Signer:
    """Signs to the Standard Webhooks specification."""

    def __init__(self, secret: str) -> None:
        self._keyed = hmac.new(standard_key(secret), digestmod="sha256")

    def sign(self, id_and_time: bytes, body: bytes) -> bytes:
        """`id_and_time` is the message's id and the Unix time, each followed by a dot."""
        mac = self._keyed.copy()
        mac.update(id_and_time)
        mac.update(body)
        return b"v1," + b64encode(mac.digest())


def is_signed(settings: Hmac, headers: Mapping[bytes, bytes], body: bytes, now: float) -> bool:
    """Whether the request bears the sender's signature of exactly `body`."""
    header = settings.header.lower().encode()
    given, secret = headers.get(header, b""), settings.secret.encode()
    match settings.scheme:
        case "hex":
            expected = hmac.digest(secret, body, "sha256").hex().encode()
            offered = [given.lower().removeprefix(b"sha256=")]
        case "base64":
            expected, offered = b64encode(hmac.digest(secret, body, "sha256")), [given]
        case "stripe":
            time, offered = _stripe_parts(given)
            expected = hmac.digest(secret, b"%s.%s" % (time, body), "sha256").hex().encode()
            offered = offered if _is_recent(time, now) else []
        case "standard":
            message, time = _id_and_time(headers, header)
            expected = Signer(settings.secret).sign(b"%s.%s." % (message, time), body)
            offered = given.split() if _is_recent(time, now) else []
    return any(hmac.compare_digest(expected, each) for each in offered)


def looks_like_signature(value: bytes) -> bool:
    """True of every header's value that `is_signed` could accept, whatever the secret."""
    return len(value) > 43 and _SIGNATURE.match(value) is not None


def is_stale(headers: Mapping[bytes, bytes], header: bytes, now: float) -> bool:
    """Whether `header` has the form of a scheme that signs a time, and that time is not recent."""
    time, offered = _stripe_parts(given := headers[header])
    if not (time and offered):
        time = _id_and_time(headers, header)[1] if b"v1," in given else b""
    return bool(time) and not _is_recent(time, now)


def _stripe_parts(given: bytes) -> tuple[bytes, list[bytes]]:
    parts = [part.strip().partition(b"=")[::2] for part in given.split(b",")]
    return dict(parts).get(b"t", b""), [value for name, value in parts if name == b"v1"]


def _id_and_time(headers: Mapping[bytes, bytes], header: bytes) -> tuple[bytes, bytes]:
    # Some senders put their own name in place of "webhook" in all three headers.
    family = header.removesuffix(b"signature")
    return headers.get(family + b"id", b""), headers.get(family + b"timestamp", b"")


def _is_recent(time: bytes, now: float) -> bool:
    return time.isdigit() and len(time) <= 12 and abs(int(time) - now) <= TOLERANCE
