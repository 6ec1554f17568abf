"""Dead letters: finding them, grouping them by cause, and retrying, dropping or editing them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeAlias

from stowq._admin import removal
from stowq._admin.browse import record_fields
from stowq._admin.payloads import CODECS, parse_json, untagged
from stowq._admin.store import Group, listed
from stowq._admin.text import shortened
from stowq._backend.queue import DeadLetter
from stowq._errors import Corrupt, NotFound, Unsupported
from stowq._queue.codec import RAW

Selection: TypeAlias = dict[Group, list[int]]

_HEADLINE = 300
# What differs from one failure to the next though the cause is the same. A `KeyError` quotes its
# whole message, and the quote that opens such a sentence is kept so that the sentence is too.
_PARTICULARS = re.compile(
    r"""(?P<kept>\b(?:http|status|errno|code|signal)\W{0,3}\d+ | ^[\w.]+:\ ['"](?=[^'"]*\ ))
      | (?<!\w)'[^']*[\d/@.][^']*'(?!\w) | (?<!\w)"[^"]*[\d/@.][^"]*"(?!\w)
      | \b(?:0x)?(?=[a-f-]*\d)[\da-f][\da-f-]{7,}\b
      | (?<![a-z\d])\d+(?:\.\d+)*""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Letter:
    """A dead letter, with what its last failure says."""

    group: Group
    letter: DeadLetter[Any]
    task: str | None
    error: str
    time: datetime

    @property
    def headline(self) -> str:
        return shortened(self.error.strip().partition("\n")[0], _HEADLINE)

    @property
    def cause(self) -> str:
        """A short id, shared by the letters of one task whose errors differ only in particulars."""
        text = f"{self.task}\n{_pattern(self.headline)}"
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]

    def fields(self) -> dict[str, Any]:
        """As a line of an export, with its failures."""
        return record_fields(self.group.queue_name, self.letter) | {
            "group": self.group.name,
            "state": "dead",
            "task": self.task,
            "cause": self.cause,
            "error": self.error,
            "attempts": self.letter.attempts,
            "failures": self.letter.failures,
        }


@lru_cache(maxsize=1024)
def _pattern(headline: str) -> str:
    return _PARTICULARS.sub(lambda match: match["kept"] or "…", headline)


@dataclass(frozen=True)
class Filter:
    """Which dead letters are meant. Times are those of the last failure."""

    error: str | None = None
    task: str | None = None
    cause: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    def admits(self, dead: Letter) -> bool:
        return (
            (self.error is None or self.error.casefold() in dead.error.casefold())
            and (self.task is None or f".{dead.task}".endswith(f".{self.task}"))
            and (self.cause is None or self.cause == dead.cause)
            and (self.since is None or dead.time >= self.since)
            and (self.until is None or dead.time <= self.until)
        )


@dataclass
class Cause:
    """The dead letters of one cause. `error` has an ellipsis wherever theirs differ."""

    id: str
    task: str | None
    error: str
    first: datetime
    last: datetime
    count: int = 0
    members: Selection = field(default_factory=lambda: defaultdict(list))


def causes(letters: Iterable[Letter]) -> list[Cause]:
    """`letters` by cause, the commonest first."""
    found: dict[str, Cause] = {}
    for dead in letters:
        if (key := dead.cause) not in found:
            found[key] = Cause(key, dead.task, dead.headline, dead.time, dead.time)
        cause = found[key]
        if cause.error != dead.headline:
            cause.error = _pattern(dead.headline)
        cause.first, cause.last = min(cause.first, dead.time), max(cause.last, dead.time)
        cause.count += 1
        cause.members[dead.group].append(dead.letter.position)
    return sorted(found.values(), key=lambda cause: -cause.count)


def scan(groups: Sequence[Group]) -> Iterator[Letter]:
    """Every dead letter of `groups`."""
    for group in groups:
        with group.if_available():
            for letter in group.queue.dead_letters(group.name):
                yield _described(group, letter)


def at(group: Group, position: int) -> Letter | None:
    """The dead letter at `position`, if there is one."""
    with group.if_available():
        for letter in group.queue._inner.dead_letters(group.name, position, 1):
            if letter.position == position:
                return _described(group, letter)
    return None


def find(groups: Sequence[Group], position: int) -> Letter:
    """The one dead letter that `position` means among `groups`."""
    found = [dead for group in groups if (dead := at(group, position))]
    if not found:
        raise NotFound(f"there is no dead letter at position {position}")
    if len(found) > 1:
        places = listed(f"({dead.group.label})" for dead in found)
        raise ValueError(
            f"position {position} is dead in {places}: choose with --queue and --group"
        )
    return found[0]


def _described(group: Group, letter: DeadLetter[Any]) -> Letter:
    task = group.store.task_name(letter)
    if failures := letter.failures:
        return Letter(group, letter, task, failures[-1].error, failures[-1].time)
    return Letter(group, letter, task, "no reason was recorded", letter.timestamp)


def select(letters: Iterable[Letter]) -> Selection:
    """The positions of `letters`, so that what is counted is what is later changed."""
    selection: Selection = defaultdict(list)
    for dead in letters:
        selection[dead.group].append(dead.letter.position)
    return selection


def retry(selection: Selection) -> int:
    """Deliver them again, each to its own group. Returns how many were still dead."""
    return sum(group.queue.retry_dead(each, group=group.name) for group, each in selection.items())


def drop(selection: Selection) -> int:
    """Delete them. Returns how many were still dead."""
    return sum(removal.drop_dead(group, each) for group, each in selection.items())


def check_editable(dead: Letter) -> None:
    """Refuse a body that only the application knows how to encode."""
    try:
        _ = dead.letter.raw
    except Corrupt:
        raise Unsupported(
            "this message is damaged, so its codec, key and headers are unknown: "
            "enqueue it anew, and drop the dead letter"
        ) from None
    if dead.letter.codec not in (RAW, *CODECS):
        raise Unsupported(
            f"this message is in the application's own codec, {dead.letter.codec!r}: "
            "edit it with Queue.replace_dead on a handle that has that codec"
        )


def replace(dead: Letter, body: bytes) -> None:
    """Give the letter a new body in the codec that it had, and deliver it again.

    For a message of bytes, `body` is stored as it is. For any other it is JSON.
    """
    check_editable(dead)
    group, codec = dead.group, dead.letter.codec
    value = body if codec == RAW else untagged(parse_json(body.decode("utf-8-sig")))
    with group.store.open(group.queue_name, "json" if codec == "json" else "msgpack") as queue:
        queue.replace_dead(dead.letter.position, value, group=group.name)
