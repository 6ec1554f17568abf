"""A job's status at one moment, and what is kept of a job that ends."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final, Self

import msgspec
from msgspec import Raw

from stowq._backend.queue import Queue, Record
from stowq._errors import Corrupt
from stowq._reports import Failure, Progress
from stowq.tasks._store import ids
from stowq.tasks._store.ids import OWN_HEADERS, TASK_HEADER, JobRef
from stowq.tasks._store.layout import Call, JobRecord, Labels, Outcome, encode
from stowq.tasks._store.reports import State

ENDED: Final = ("succeeded", "dead", "cancelled")
WAITING: Final = ("blocked", "queued", "scheduled")
NO_ATTEMPTS_LEFT: Final = "no attempts are left: "
"""Starts the failure of a claim that only found the job's last attempt to have died."""

# Why a job was cancelled.
ASKED: Final = "a cancel was asked for"
EXPIRED: Final = "it expired before it started"
DROPPED: Final = "a limit or a command dropped it from its queue"

SHORT_BYTES: Final = 100
"""Arguments up to this size are kept with a result as they are, which is quicker than a text."""
_SHORT_TEXT = 160
_LARGE_VALUE = 4096
_STATES: dict[str, State] = {
    "ready": "queued",
    "delayed": "scheduled",
    "held": "running",
    "dead": "dead",
}
_UNREADABLE = (msgspec.DecodeError, RecursionError, TypeError, ValueError)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = SHORT_BYTES
_brief.maxlevel = 3
_decode_text: Callable[[Raw], str | None] = msgspec.msgpack.Decoder(str | None).decode
_decode_fields = msgspec.msgpack.Decoder(dict[str, Raw]).decode


@dataclass(slots=True)
class Status:
    """All that the store knows of a job. `JobInfo` is the part of it that users see."""

    state: State
    queue_name: str
    ref: JobRef
    """With `queue_name`, the job's own. A row of the outbox can turn out to be an earlier job."""
    position: int
    attempts: int = 0
    failures: list[Failure] = field(default_factory=list)
    due: datetime | None = None
    outcome: Outcome | None = None
    until: float = 0
    """When `outcome` expires."""
    queue: Queue[Any] | None = None
    message: Record[Any] | None = None
    """Of a job that is not settled, unless it is damaged."""
    job: JobRecord | None = None

    @property
    def key(self) -> str:
        return ids.key_of(self.queue_name, self.ref)

    def is_still(self, earlier: Self) -> bool:
        """Whether a watch that was set for the `earlier` status has anything left to wait for."""
        return self.state not in ENDED and self.position == earlier.position

    def record(self) -> Record[Any] | None:
        """The job's message, while its queue still has it."""
        if self.message is not None or self.queue is None:
            return self.message
        record = self.queue._inner.record(self.position, "default")
        return None if record and self.outcome and not self.outcome.is_of(record) else record


def real_failures(progress: Progress | None) -> list[Failure]:
    failures = progress.failures if progress else []
    return [each for each in failures if not each.error.startswith(NO_ATTEMPTS_LEFT)]


def ended(
    name: str,
    ref: JobRef,
    position: int,
    outcome: Outcome,
    until: float,
    queue: Queue[Any] | None = None,
) -> Status:
    failures = [Failure(*each) for each in outcome.failures]
    attempts = outcome.attempts
    return Status(
        outcome.state, name, ref, position, attempts, failures, None, outcome, until, queue
    )


def unsettled(
    name: str,
    ref: JobRef,
    position: int,
    progress: Progress,
    message: Record[Any] | None,
    queue: Queue[Any],
) -> Status:
    state, attempts, failures = _STATES[progress.state], progress.attempts, real_failures(progress)
    if state == "dead" and progress.failures[-1:] != failures[-1:]:
        attempts -= 1  # The last claim only found the attempt before it to have died.
    due = progress.due if state == "scheduled" else None
    return Status(state, name, ref, position, attempts, failures, due, None, 0, queue, message)


def history(failures: Sequence[Failure], max_bytes: int) -> list[tuple[datetime, str, str | None]]:
    """The newest failures. With endless retries, all could outgrow any limit on a result."""
    room, kept = max_bytes // 4, []
    for each in reversed(failures):
        if (room := room - len(each.error) - len(each.traceback or "")) > 0:
            kept.append((each.time, each.error, each.traceback))
    return kept[::-1]


def cancellation(source: Record[Any] | Call | None, reason: str, now: float) -> Outcome:
    """The outcome of a job that is cancelled, given its message or its call."""
    outcome = Outcome("cancelled", None, 0, [], None, None, now, reason=reason)
    if source is None:
        return outcome
    outcome.task, outcome.labels = source.headers.get(TASK_HEADER), labels_of(source)
    outcome.arguments = Raw(encode(arguments_text(raw_of(source))))
    if not isinstance(source, Call):
        outcome.enqueued, outcome.identity = source.timestamp, ids.identity_of(source.headers)
    return outcome


def labels_of(source: Record[Any] | Call) -> Labels:
    headers = {name: value for name, value in source.headers.items() if name not in OWN_HEADERS}
    return Labels(headers, source.key, source.tenant, source.priority)


def raw_of(source: Record[Any] | Call) -> bytes | Raw:
    try:
        return source.arguments if isinstance(source, Call) else source.raw
    except Corrupt:
        return b""


def arguments_of(raw: bytes | Raw) -> Mapping[str, Any] | str:
    """A job's arguments as plain data, or as a text if they are no such thing."""
    try:
        return msgspec.msgpack.decode(raw, type=dict[str, Any])
    except _UNREADABLE:
        return arguments_text(raw)


def arguments_text(raw: bytes | Raw) -> str:
    """Such as "order=17, note='...'". It decodes little, however large the arguments."""
    try:
        fields = _decode_fields(raw)
    except _UNREADABLE:
        return f"<{len(raw):,} bytes>"
    text = ", ".join(f"{name}={value_text(value)}" for name, value in fields.items())
    return text if len(text) <= _SHORT_TEXT else text[: _SHORT_TEXT - 3] + "..."


def value_text(raw: bytes | Raw) -> str:
    if len(raw) <= _LARGE_VALUE:
        try:
            return _brief.repr(msgspec.msgpack.decode(raw))[:_SHORT_TEXT]
        except _UNREADABLE:
            pass
    return f"<{len(raw):,} bytes>"


def kept_arguments(outcome: Outcome) -> str | None:
    try:
        return _decode_text(outcome.arguments)
    except _UNREADABLE:
        return arguments_text(outcome.arguments)
