"""Job ids: QUEUE.PLACE.SIGNATURE, in fewer than 64 characters.

The place is the job's position and a random nonce, which is also in its headers. A restored
directory gives its positions out again, and the nonce tells those jobs from the lost ones. A job
that is known before it is stored, from an outbox or a cron schedule, has a name there instead,
which is later bound to a position. The signature makes an id unguessable at no cost in writes.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from hashlib import blake2b
from hmac import compare_digest
from typing import NamedTuple, TypeAlias


class Stamped(NamedTuple):
    position: int
    nonce: str


Place: TypeAlias = Stamped | str | int
"""A bare position is that of a job which stowq 0.1, or another program, stored with no nonce."""

QUEUE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
NAME = re.compile(r"[ox][0-9a-f]{24}")
_ID = re.compile(
    rf"(?P<queue>{QUEUE_NAME.pattern}|_[0-9a-f]{{8}})\."
    rf"(?:(?P<name>{NAME.pattern})\.|(?P<position>[0-9]{{1,19}})\.(?P<nonce>[0-9a-f]{{12}})?)"
    r"[0-9a-f]{20}"
)
# Django's limit. A queue's name that would pass it gives way to a digest.
_LONGEST = 63


def job_id(secret: bytes, queue: str, place: Place) -> str:
    if isinstance(place, Stamped):
        rest, may_shorten = f".{place.position}.{place.nonce}", True
        signed = f"{queue}{rest}"
    else:
        # Bare positions and names with "x" are in ids that 0.1 gave out, which must not change.
        rest, may_shorten = f".{place}.", isinstance(place, str) and not place.startswith("x")
        signed = f"{queue}.{place}"
    rest += blake2b(signed.encode(), key=secret, digest_size=10).hexdigest()
    return (_digest(queue) if may_shorten and len(queue) + len(rest) > _LONGEST else queue) + rest


def parse(
    secret: bytes, text: str, list_queues: Callable[[], Iterable[str]]
) -> tuple[str, Place] | None:
    """The queue and place in an id, unless it was not signed with `secret`."""
    if not (match := _ID.fullmatch(text)):
        return None
    place: Place = match["name"] or int(match["position"])
    if match["nonce"]:
        place = Stamped(int(match["position"]), match["nonce"])
    for queue in list_queues() if text.startswith("_") else [match["queue"]]:
        if compare_digest(text, job_id(secret, queue, place)):
            return queue, place
    return None


def identity(place: Place) -> str:
    """What tells a job from any other at its position: its nonce, its name, or else nothing."""
    return place.nonce if isinstance(place, Stamped) else place if isinstance(place, str) else ""


def new_nonce() -> str:
    return os.urandom(6).hex()


def new_name(moment: float) -> str:
    """A name that no other job has."""
    return f"o{int(moment):08x}{os.urandom(8).hex()}"


def name_for(moment: float, source: bytes) -> str:
    """A job's name: the same for the same arguments, and otherwise unique."""
    return f"x{int(moment):08x}{blake2b(source, digest_size=8).hexdigest()}"


def moment_of(name: str) -> int:
    return int(name[1:9], 16)


def fingerprint(secret: bytes) -> str:
    """Tells one store from another, without giving its secret away."""
    return blake2b(b"store", key=secret, digest_size=8).hexdigest()


def _digest(queue: str) -> str:
    return f"_{blake2b(queue.encode(), digest_size=4).hexdigest()}"
