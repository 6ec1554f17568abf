"""A ledger's events: their numbers, their fields and their encoding."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from stowq.pure import _encoding as e

# A choice is a tuple of its variant's number and its fields.
Choice: TypeAlias = tuple[Any, ...]

QUEUED, HELD, RETRYING, DELAYED, DEAD = range(5)
FATE_RETRY, FATE_ORPHANED, FATE_DEAD = range(3)
(
    START, OPEN, TAKE, ADMIT, CLAIM, ACK, CANCEL, DROP, SKIP, RELEASE, NOTE, FAIL,
    WAKE, EXTEND, PAUSE, SEEK, REVIVE, REPLACE, FORGIVE, DAMAGED, RUN, RESTORE, NOTED, REPLACED,
    PICK, ENTER, PASS, EXPIRE, LIMIT, COUNT, BEGIN, TURN, AHEAD, EXPIRED, EPOCH,
) = range(35)  # fmt: skip

POISON_DEATHS = 2
EXTRA_ATTEMPTS = 3
# The low bits of a seat, which are its process's id.
PID_BITS = 22
# The seat of a loan, which no process holds.
NOBODY = 0


@dataclass(slots=True)
class Totals:
    cursor: int = 0
    next_token: int = 1
    paused: bool = False
    has_settled: bool = False
    acked: int = 0
    dropped: int = 0
    dead_lettered: int = 0


@dataclass(slots=True)
class Hold:
    seat: int
    reader: int
    since: int
    max_attempts: int | None
    holds_key: bool
    counts_deaths: bool
    alone: bool


@dataclass(slots=True)
class Entry:
    """Replaced and never changed, since the messages of a `Take` share one."""

    key: int | None
    since: int
    attempts: int
    deaths: int
    standing: Choice

    @property
    def in_line(self) -> bool:
        kind = self.standing[0]
        return self.key is not None and kind != DELAYED and (kind != DEAD or self.standing[2])

    @property
    def ready_at(self) -> int:
        return int(self.standing[1]) if self.standing[0] == RETRYING else self.since


_N, _MAYBE_N, _MAYBE_TIME = e.U64, e.optional(e.U64), e.optional(e.TIME)
_TOTALS = e.structure(Totals, _N, _N, e.BOOL, e.BOOL, _N, _N, _N)
_HOLD = e.structure(Hold, _N, _N, e.TIME, _MAYBE_N, e.BOOL, e.BOOL, e.BOOL)
_STANDING = e.choice((), (_N, _MAYBE_TIME), (e.TIME,), (), (_N, e.BOOL))
_ENTRY = e.structure(Entry, _MAYBE_N, e.TIME, _N, e.U8, _STANDING)
_FATE = e.choice((e.TIME,), (e.U8,), (e.BOOL,))
# Each event, in the order of their numbers, under the name of the `State` method that applies it.
FIELDS: dict[str, tuple[e.Type, ...]] = {
    "start": (e.TEXT, _TOTALS),
    "open": (_N, _HOLD),
    "take": (_N, _N, _N, e.TIME),
    "admit": (_N, _MAYBE_N, e.TIME, e.BOOL),
    "claim": (_N, _N, _MAYBE_TIME),
    "ack": (_N, _N),
    "cancel": (_N,),
    "drop": (_N,),
    "skip": (_N, _N),
    "release": (_N, _MAYBE_TIME),
    "note": (e.TIME, e.TEXT, e.optional(e.TEXT)),
    "fail": (_N, _N, _FATE),
    "wake": (_N,),
    "extend": (_N, _N, _MAYBE_TIME),
    "pause": (e.BOOL,),
    "seek": (_N,),
    "revive": (_N, e.TIME),
    "replace": (_N, e.BYTES),
    "forgive": (_N,),
    "damaged": (_N, _N, e.TIME),
    "run": (_N, _N, _N, e.TIME),
    "restore": (_N, _ENTRY),
    "noted": (_N, _N),
    "replaced": (_N, _N),
    "pick": (_N, _N, e.TIME),
    "enter": (_N, _MAYBE_N, e.TIME, e.BOOL),
    "pass_over": (_N, _N),
    "expire": (_N,),
    "limit": (e.optional(e.row(_N, e.I64)), _MAYBE_N),
    "count": (_N, _N),
    "begin": (_N, e.TIME),
    "turn": (e.I8, _N, e.optional(e.row(_N, _N))),
    "add_ahead": (_N, e.BYTES),
    "set_expired": (_N,),
    "set_epoch": (_N,),
}
EVENT = e.choice(*FIELDS.values())
