"""The records that workflows, names, steps and schedules keep. JOB stands for `ids.key_of`.

kind      owner   item       body
job       JOB                `JobRecord`: where a job of a workflow is
call      JOB     VERSION    `Call`: what to enqueue, until it is in its queue
after     JOB     VERSION.N  the Nth page of the jobs that it waits for
edge      JOB     WAITER     `Edge`: the waiter needs this job's end, until it has ended itself
kept      JOB                a mark and an `Outcome`: a copy that lasts while the job has an edge
name      CLAIM              the job that has a `job_name`, `unique` or `debounce`
step      JOB     NAME       when a step succeeded, and its result
progress  JOB                what it last reported
stop      JOB                why it should stop running
schedule  NAME               a schedule that was made at run time, and its marks
backup            TOKEN      nothing: a backup is under way, and needs calls and edges to stay

A WAITER is a job, a space, and then its VERSION. With none it is a parent, which only keeps the
job's result. With "=" it is a row of the outbox that turned out to be the job, and so ends with it.

A record that is about a job lasts as long as the job can be looked up.
"""

from datetime import UTC, datetime
from typing import Any, Final, Literal, Self, overload

import msgspec
from msgspec import Raw, Struct

from stowq._backend.queue import Record
from stowq._native import Item, seconds
from stowq._units import Delay
from stowq.tasks._store.ids import AFTER_HEADER, NAME_HEADER, NONCE_HEADER, TASK_HEADER, identity_of
from stowq.tasks._store.reports import When

JOB: Final = "job"
CALL: Final = "call"
AFTER: Final = "after"
EDGE: Final = "edge"
KEPT: Final = "kept"
NAME: Final = "name"
STEP: Final = "step"
PROGRESS: Final = "progress"
STOP: Final = "stop"
SCHEDULE: Final = "schedule"
BACKUP: Final = "backup"

AFTER_PAGE: Final = 500
MAKING_SECONDS: Final = 3600
"""Records that belong to no job are left for so long, since it may be one that is being made."""
ALIAS: Final = " ="
JOB_NAME: Final = "job_name "
"""Starts the claim of a `job_name`. Any other claim ends when its job starts."""
NONE: Final = Raw(msgspec.msgpack.encode(None))

_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Labels(Struct, array_like=True, gc=False):
    """What `using` gave a job."""

    headers: dict[str, str] = {}
    key: str | None = None
    tenant: str | None = None
    priority: int = 0


class Outcome(Struct, array_like=True, gc=False):
    """What is stored about a job that has succeeded or was cancelled. A dead job has none."""

    state: Literal["succeeded", "cancelled"]
    task: str | None
    attempts: int
    failures: list[tuple[datetime, str, str | None]]
    enqueued: datetime | None
    started: float | None
    finished: float
    value: Raw = NONE
    identity: str | None = None
    """See `ids.identity`. None in a result that stowq 0.1 stored."""
    arguments: Raw = NONE
    """As the job had them if they are short, or else a text of them."""
    worker: int | None = None
    labels: Labels | None = None
    reason: str | None = None
    is_skipped: bool = False
    """It was cancelled because its condition could not hold, which is no failure."""

    def is_of(self, record: Record[Any]) -> bool:
        """Results that were restored apart from their queue can be of jobs that it never had."""
        if self.identity is None:
            return self.enqueued in (None, record.timestamp)
        return self.identity == identity_of(record.headers)


class Flow(Struct, array_like=True):
    """The options that make a job part of a workflow."""

    claim: str | None = None
    replaces: bool = False
    when: When | None = None
    after: list[str] = []
    parent: str | None = None
    """The job inside which a `job_name` was given."""


class Call(Struct, array_like=True):
    """A job that is not in its queue yet. It is also the column `job` of the outbox."""

    headers: dict[str, str]
    key: str | None
    due: float | None
    dedup_id: str | None
    arguments: Raw
    priority: int = 0
    tenant: str | None = None
    expires: float | None = None
    flow: Flow | None = None
    made: float = 0.0

    @classmethod
    def of(cls, item: Item[Raw], now: float, flow: Flow | None = None) -> Self:
        """Durations count from `now`."""
        due, expires = _time("delay", item.delay, now), _time("expires", item.expires, now)
        headers = dict(item.headers or {})
        if flow and flow.after:
            headers[AFTER_HEADER] = str(len(flow.after))
        options = item.priority, item.tenant, expires, flow, now
        return cls(headers, item.key, due, item.dedup_id, item.value, *options)

    @property
    def task(self) -> str:
        return self.headers[TASK_HEADER]

    def item(self, name: str, version: str | None = None, *, raw: bool = False) -> Item[Any]:
        """What to enqueue. With `raw` its value is bytes."""
        own = {NAME_HEADER: name} if version is None else {NAME_HEADER: name, NONCE_HEADER: version}
        return Item(
            bytes(self.arguments) if raw else self.arguments,
            key=self.key,
            headers=self.headers | own,
            delay=moment(self.due),
            dedup_id=self.dedup_id or (name if version is None else f"{name}.{version}"),
            priority=self.priority,
            tenant=self.tenant,
            expires=moment(self.expires),
        )


class JobRecord(Struct, array_like=True):
    """Every decision about a workflow's job is one compare-and-swap on this."""

    task: str | None = None
    version: str = ""
    """Names its call, and is its message's nonce. A debounce changes it."""
    made: float = 0
    tip: int = 0
    """Where its queue ended when it was made, which orders it among jobs of the same moment."""
    tenant: str | None = None
    due: float | None = None
    expires: float | None = None
    claim: str | None = None
    is_tentative: bool = False
    """It is no job unless the record of its claim names it."""
    when: When | None = None
    needs: int = 0
    """How many jobs it waits for."""
    position: int | None = None
    """Only the message there runs."""
    is_sealed: bool = False
    """It has started or is being removed, so `unique` and `debounce` pass it by."""
    outcome: Outcome | None = None
    """If it was cancelled before it had a position."""
    until: float = 0
    """When `outcome` expires."""
    alias: str | None = None
    """The job that a row of the outbox turned out to be."""
    replaced: int | None = None
    """The position of the message that a debounce has replaced. A crash can leave it waiting."""

    @property
    def is_pending(self) -> bool:
        """Whether it has yet to reach its queue."""
        return self.position is None and self.outcome is None and self.alias is None

    @property
    def is_replaceable(self) -> bool:
        is_unique = self.claim is not None and not self.claim.startswith(JOB_NAME)
        return is_unique and not self.is_sealed and self.outcome is None


class Edge(Struct, array_like=True, frozen=True):
    version: str
    """The waiter's, if it is a blocked job."""
    made: float


class Declared(Struct, array_like=True):
    """A schedule from `Tasks.cron`."""

    name: str
    task: str
    queue: str
    cron: str
    tz: str


class Member(Struct, array_like=True):
    """What a worker process says of itself to `Presence`."""

    pid: int
    host: str
    holders: dict[str, int]
    """For each queue that it serves, the number by which that knows it."""
    concurrency: int
    started: float
    schedules: list[Declared]


encode = msgspec.msgpack.Encoder().encode
decode_call = msgspec.msgpack.Decoder(Call).decode
decode_job = msgspec.msgpack.Decoder(JobRecord).decode
decode_edge = msgspec.msgpack.Decoder(Edge).decode
decode_member = msgspec.msgpack.Decoder(Member).decode
decode_step = msgspec.msgpack.Decoder(tuple[float, Raw]).decode
decode_after = msgspec.msgpack.Decoder(list[str]).decode
decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


@overload
def moment(unix_time: float) -> datetime: ...
@overload
def moment(unix_time: None) -> None: ...
def moment(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)


def _time(option: str, value: Delay, now: float) -> float | None:
    if not isinstance(value, datetime):
        return None if value is None else min(now + seconds(option, value), _LAST_MOMENT)
    if value.utcoffset() is None:
        raise ValueError(f"{option} must be an aware datetime: give it a tzinfo")
    return min(value.timestamp(), _LAST_MOMENT)
