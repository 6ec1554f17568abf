"""A receipt is a loan and its signature, so any server can check one, and none has to remember."""

import hmac
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import TypeAlias

Loan: TypeAlias = tuple[int, int, int]
"""What the queue needs to settle one delivery of a message."""

_LOAN = struct.Struct(">QQQ")
# With the loan, a length that base64 does not pad.
_SIGNATURE_BYTES = 18


def receipt_for(loan: Loan, secret: str) -> str:
    packed = _LOAN.pack(*loan)
    signature = hmac.digest(secret.encode(), packed, "sha256")[:_SIGNATURE_BYTES]
    return urlsafe_b64encode(packed + signature).decode()


def loan_in(receipt: str, secret: str) -> Loan | None:
    """None unless `receipt_for` made `receipt` with this secret."""
    try:
        loan: Loan = _LOAN.unpack_from(urlsafe_b64decode(receipt))
    except (ValueError, struct.error):
        return None
    return loan if hmac.compare_digest(receipt, receipt_for(loan, secret)) else None
