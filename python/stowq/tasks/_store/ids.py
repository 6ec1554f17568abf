"""Job ids: QUEUE.REF.SIGNATURE, in fewer than 64 characters.

The ref is the job's position and a random nonce, which is also in its headers. A restored
directory gives its positions out again, and the nonce tells those jobs from the lost ones. A job
that is known before it is stored, from an outbox or a cron schedule, has a name there instead,
which is later bound to a position. The signature makes an id unguessable at no cost in writes.

A name's first letter says where its position is kept: in a binding for "o" (from an outbox) and
"x" (a tick), and in a `JobRecord` for "w" (of a workflow) and "v" (the same, from an outbox).
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from hmac import compare_digest
from typing import Any, Final, NamedTuple, TypeAlias

from stowq._backend.queue import Record
from stowq._native import Item

TASK_HEADER: Final = "task"
NAME_HEADER: Final = "job"
"""Only on a job that was named before it was stored."""
NONCE_HEADER: Final = "job-nonce"
POSITIONAL_HEADER: Final = "job-positional"
OPTIONS_HEADER: Final = "job-options"
"""Only on a job that has a timeout or a retry policy of its own."""
AFTER_HEADER: Final = "job-after"
"""How many jobs it waited for, so that the loss of their list is not taken for an empty one."""
OWN_HEADERS: Final = frozenset(
    {TASK_HEADER, NAME_HEADER, NONCE_HEADER, POSITIONAL_HEADER, OPTIONS_HEADER, AFTER_HEADER}
)


class Stamped(NamedTuple):
    position: int
    nonce: str


JobRef: TypeAlias = Stamped | str | int
"""A bare position is that of a job which stowq 0.1, or another program, stored with no nonce."""

QUEUE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
NAME = re.compile(r"[ovwx][0-9a-f]{24}")
_ID = re.compile(
    rf"(?P<queue>{QUEUE_NAME.pattern}|_[0-9a-f]{{8}})\."
    rf"(?:(?P<name>{NAME.pattern})\.|(?P<position>[0-9]{{1,19}})\.(?P<nonce>[0-9a-f]{{12}})?)"
    r"[0-9a-f]{20}"
)
# Django's limit. A queue's name that would pass it gives way to a digest.
_LONGEST = 63
_LONGEST_NAME = 1024
# Not `str.isprintable`, which refuses most kinds of space, and differs between versions of Python.
_NOT_IN_A_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def checked_queue(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a queue's name is text, not {type(name).__name__}")
    if not QUEUE_NAME.fullmatch(name):
        raise ValueError(
            f"a queue's name is 1 to 64 letters, digits, '_' and '-', and starts with a letter or "
            f"a digit, unlike {name!r}"
        )
    return name


def job_id(secret: bytes, queue: str, ref: JobRef) -> str:
    if isinstance(ref, Stamped):
        return _stamped_id(secret, queue, *ref)
    rest = f".{ref}.{_signature(secret, f'{queue}.{ref}')}"
    # Bare positions and names with "x" are in ids that 0.1 gave out, which must not change.
    may_shorten = isinstance(ref, str) and not ref.startswith("x")
    return (_digest(queue) if may_shorten and len(queue + rest) > _LONGEST else queue) + rest


def id_of(secret: bytes, queue: str, position: int, headers: dict[str, str]) -> str:
    """`job_id` of a message's ref, at less cost, since a worker logs it for every job."""
    if NAME_HEADER in headers or NONCE_HEADER not in headers:
        return job_id(secret, queue, headers.get(NAME_HEADER, position))
    return _stamped_id(secret, queue, position, headers[NONCE_HEADER])


def parse(
    secret: bytes, text: str, list_queues: Callable[[], Iterable[str]]
) -> tuple[str, JobRef] | None:
    """The queue and ref in an id, unless it was not signed with `secret`."""
    if not (match := _ID.fullmatch(text)):
        return None
    ref: JobRef = match["name"] or int(match["position"])
    if match["nonce"]:
        ref = Stamped(int(match["position"]), match["nonce"])
    for queue in list_queues() if text.startswith("_") else [match["queue"]]:
        if compare_digest(text, job_id(secret, queue, ref)):
            return queue, ref
    return None


def ref_of(record: Record[Any]) -> JobRef:
    headers = record.headers
    if NAME_HEADER in headers:
        return headers[NAME_HEADER]
    if NONCE_HEADER in headers:
        return Stamped(record.position, headers[NONCE_HEADER])
    return record.position


def identity_of(headers: dict[str, str]) -> str:
    """`identity` of a message's ref, at less cost, since a worker needs it for every result."""
    return headers[NAME_HEADER] if NAME_HEADER in headers else headers.get(NONCE_HEADER, "")


def identity(ref: JobRef) -> str:
    """What tells a job from any other at its position: its nonce, its name, or else nothing."""
    return ref.nonce if isinstance(ref, Stamped) else ref if isinstance(ref, str) else ""


def ref_from(position: int, identity: str | None) -> JobRef:
    """The inverse of `identity`."""
    if not identity:
        return position
    return identity if NAME.fullmatch(identity) else Stamped(position, identity)


def has_record(ref: object) -> bool:
    """Whether a `JobRecord` says where the job is."""
    return isinstance(ref, str) and ref.startswith(("v", "w"))


def key_of(queue: str, ref: JobRef) -> str:
    """What records call a job: its id without the signature."""
    return f"{queue}.{ref[0]}.{ref[1]}" if isinstance(ref, Stamped) else f"{queue}.{ref}"


def key_in(queue: str, position: int, headers: Mapping[str, str]) -> str:
    """`key_of` a message's ref."""
    if NAME_HEADER in headers or NONCE_HEADER not in headers:
        return f"{queue}.{headers.get(NAME_HEADER, position)}"
    return f"{queue}.{position}.{headers[NONCE_HEADER]}"


def from_key(key: str) -> tuple[str, JobRef]:
    queue, first, *nonce = key.split(".", 2)
    if nonce:
        return queue, Stamped(int(first), nonce[0])
    return queue, int(first) if first.isdecimal() else first


def checked_name(option: str, name: object) -> str:
    """A name that a user gives to a job, a step or a schedule."""
    if not isinstance(name, str):
        raise TypeError(f"{option} must be text, not {type(name).__name__}")
    if not 0 < len(name) <= _LONGEST_NAME or _NOT_IN_A_NAME.search(name):
        raise ValueError(
            f"{option} must be 1 to {_LONGEST_NAME:,} characters, with no control character or "
            f"surrogate, unlike {name[:60]!r}"
        )
    return str.__str__(name)


def new_nonce() -> str:
    return os.urandom(6).hex()


def as_new_job(item: Item[bytes]) -> Item[bytes]:
    """An exported job with an id of its own, so that no worker takes it for the original's twin.

    A message that is no job comes back as it is.
    """
    headers = dict(item.headers or {})
    name = headers.pop(NAME_HEADER, "")
    if TASK_HEADER not in headers:
        return item
    headers[NONCE_HEADER] = new_nonce()
    is_ours = name and (item.dedup_id or "").startswith(name)
    return Item(
        item.value,
        key=item.key,
        headers=headers,
        delay=item.delay,
        dedup_id=None if is_ours else item.dedup_id,
        priority=item.priority,
        tenant=item.tenant,
        expires=item.expires,
    )


def new_name(moment: float, letter: str = "o") -> str:
    """A name that no other job has."""
    return f"{letter}{int(moment):08x}{os.urandom(8).hex()}"


def name_for(moment: float, source: bytes) -> str:
    """A job's name: the same for the same arguments, and otherwise unique."""
    return f"x{int(moment):08x}{blake2b(source, digest_size=8).hexdigest()}"


def moment_of(name: str) -> int:
    return int(name[1:9], 16)


def fingerprint(secret: bytes) -> str:
    """Tells one store from another, without giving its secret away."""
    return blake2b(b"store", key=secret, digest_size=8).hexdigest()


def _stamped_id(secret: bytes, queue: str, position: int, nonce: str) -> str:
    signed = f"{queue}.{position}.{nonce}"
    text = signed + _signature(secret, signed)
    return text if len(text) <= _LONGEST else _digest(queue) + text[len(queue) :]


def _signature(secret: bytes, text: str) -> str:
    return blake2b(text.encode(), key=secret, digest_size=10).hexdigest()


def _digest(queue: str) -> str:
    return f"_{blake2b(queue.encode(), digest_size=4).hexdigest()}"
