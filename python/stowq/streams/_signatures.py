"""HMAC-SHA256 signatures: ours on deliveries, and senders' on what they ingest."""

import hmac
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
_TOLERANCE = 300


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
            parts = [part.strip().partition(b"=")[::2] for part in given.split(b",")]
            time = dict(parts).get(b"t", b"")
            expected = hmac.digest(secret, b"%s.%s" % (time, body), "sha256").hex().encode()
            offered = [value for name, value in parts if name == b"v1" and _is_recent(time, now)]
        case "standard":
            # Some senders put their own name in place of "webhook" in all three headers.
            family = header.removesuffix(b"signature")
            message, time = (headers.get(family + name, b"") for name in (b"id", b"timestamp"))
            expected = Signer(settings.secret).sign(b"%s.%s." % (message, time), body)
            offered = given.split() if _is_recent(time, now) else []
    return any(hmac.compare_digest(expected, each) for each in offered)


def _is_recent(time: bytes, now: float) -> bool:
    return time.isdigit() and len(time) <= 12 and abs(int(time) - now) <= _TOLERANCE
