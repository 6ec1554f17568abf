"""The JSON file that says what a directory holds, in which format version, with what settings."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, cast

from stowq._errors import Corrupt, DiskFull, Unsupported
from stowq._os.files import is_there, read_bytes, remove, replace_durably, sync_path, when_free

T = TypeVar("T")

Marked: TypeAlias = Literal["bus", "tasks", "streams", "broker"]
Kind: TypeAlias = Literal["queue", Marked]

FORMAT = 2
"""It only adds fields to version 1, so both are read alike. Every write is in this one."""
MARKERS: dict[Kind, str] = {
    "bus": "bus.json",
    "tasks": "tasks.json",
    "streams": "streams.json",
    "broker": "broker.json",
    "queue": "manifest",
}
"""The file by which each kind of directory is told."""
_NOUNS = {"queue": "a queue", "bus": "a bus", "broker": "a broker"}


class Marker:
    """`remedy` tells the user what to do about a damaged one."""

    def __init__(self, root: Path, kind: Marked, remedy: str) -> None:
        self.path = root / MARKERS[kind]
        self.copy = root / f"{MARKERS[kind]}.copy"
        """For `stowq repair`. It may be missing, but is never out of date."""
        self._remedy = remedy
        self._last: tuple[bytes, Any] | None = None

    def refuse_other_kinds(self) -> None:
        """Raise `ValueError` if the directory is marked as something else."""
        root = self.path.parent
        for kind, name in MARKERS.items():
            if name != self.path.name and is_there(root / name):
                found, wanted = _NOUNS.get(kind, kind), self.path.stem
                raise ValueError(f"{root} holds {found}: give the {wanted} a directory of its own")

    def read(self, parse: Callable[[dict[str, Any]], T], *, reuse: bool = False) -> T:
        """`parse` of the contents. Whatever it finds wrong with them is raised as `Corrupt`.

        With `reuse`, the same bytes give the last result again, so nobody may change that.
        """
        try:
            content = read_bytes(self.path)
            if reuse and (last := self._last) and last[0] == content:
                return cast("T", last[1])
            stored = json.loads(content)
            if stored["format"] > FORMAT:
                raise Unsupported(
                    f"{self.path} has format version {stored['format']}, and this stowq reads up "
                    f"to {FORMAT}: upgrade stowq"
                )
            parsed = parse(stored)
            if reuse:
                self._last = content, parsed
            return parsed
        except FileNotFoundError:
            raise self.damage("is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.damage(f"is damaged ({error})") from None

    def remember(self, content: bytes, parsed: object) -> None:
        """Spare `read` with `reuse` the parsing of what the caller has just encoded."""
        self._last = content, parsed

    def damage(self, fault: str) -> Corrupt:
        error = Corrupt(f"{self.path} {fault}: {self._remedy}")
        error.file = str(self.path)
        return error

    def replace(self, content: bytes, *, draft: Path) -> None:
        """Store `content` durably, and leave no copy. The caller's lock keeps other writers out."""
        with suppress(FileNotFoundError):
            when_free(self.copy.unlink)
            sync_path(self.path.parent)
        replace_durably(self.path, content, draft=draft)

    def has_copy(self) -> bool:
        return is_there(self.copy) and read_bytes(self.copy) == read_bytes(self.path)

    def write_copy(self, *, draft: Path) -> None:
        """Bring the copy up to date, if there is room. The caller holds the writers' lock."""
        if not self.has_copy():
            remove(self.copy)
            with suppress(DiskFull):
                replace_durably(self.copy, read_bytes(self.path), draft=draft)
