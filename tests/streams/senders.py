"""Senders that sign in each scheme. Each takes a body and the age of its timestamp."""

import hmac
import time
from base64 import b64encode
from datetime import UTC, datetime

from standardwebhooks import Webhook

SECRET = "whsec_" + b64encode(b"twenty-four bytes of key").decode()
BODY = b'{ "odd" :  "spacing" }\xff'


def digest(body):
    return hmac.digest(SECRET.encode(), body, "sha256")


def stripe(body, age):
    now = int(time.time()) - age
    return {"Stripe-Signature": f"t={now},v1=00,v1={digest(b'%d.%s' % (now, body)).hex()}"}


def standard(body, age):
    now = int(time.time()) - age
    signature = Webhook(SECRET).sign("msg_1", datetime.fromtimestamp(now, UTC), body)
    return {
        "webhook-id": "msg_1",
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,b2xk {signature}",
    }


SENDERS = {
    "hex": lambda body, age: {"X-Hub-Signature-256": f"sha256={digest(body).hex()}"},
    "base64": lambda body, age: {"X-Shopify-Hmac-Sha256": b64encode(digest(body)).decode()},
    "stripe": stripe,
    "standard": standard,
}
