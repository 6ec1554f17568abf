"""Disk space that is set aside, so that a backlog of jobs drains on a full disk.

A job's result is stored before its message can be deleted, so draining needs room first. Producers
set that room aside, and are refused when they cannot.

run/reserves/reserve               for opening, locks, marks and deleting: results never get it
run/reserves/.results/reserve      for SQLite's log, and the results of a short backlog
run/reserves/QUEUE/reserve         for the results of a long backlog
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from stowq._disk import RESERVE, Reserve, disk_errors, make_subfolder, sync_path
from stowq._errors import DiskFull

T = TypeVar("T")

# Each is enough to copy the whole of SQLite's log to its database.
_LAST_BYTES = 2 * 1024 * 1024
_RESULTS_BYTES = 2 * 1024 * 1024
# A small result, with its two index entries and the slack in their pages.
_BYTES_PER_JOB = 200
# Enough for the jobs in one section of a queue, whose space then comes back.
_MOST_FOR_A_QUEUE = 128 * 1024 * 1024
# Space is taken and given up in pieces: other programs can take only what is given up, and btrfs
# frees what one call has allocated only as a whole.
_PIECE = 256 * 1024
_MOST_PIECES = 32


class Reserves:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._basic = {folder: _LAST_BYTES, folder / ".results": _RESULTS_BYTES}
        self._has_spent = False

    def require(self, queue: str, jobs: int) -> None:
        """Set aside room for the results of a queue's `jobs`, or raise `DiskFull`."""
        wanted = self._basic | {self._folder / queue: _bytes_for(jobs)}
        missing = sum(max(size - _held(folder), 0) for folder, size in wanted.items())
        # The last piece is left alone: a worker may just have given it up for its own use.
        if missing and not (
            missing + _PIECE <= self._free() and all(map(_grow, wanted, wanted.values()))
        ):
            raise DiskFull(
                f"the disk has no room for the results of more jobs in {self._folder.parents[1]}: "
                "free some space on it, or let the workers catch up"
            )

    def fit(self, backlogs: Mapping[str, int]) -> None:
        """Make the reserves as large as these queues' jobs need, as far as the disk allows."""
        wanted = self._basic | {self._folder / q: _bytes_for(jobs) for q, jobs in backlogs.items()}
        for folder, size in wanted.items():
            if (held := _held(folder)) > size:
                _shrink(folder, size)
            elif held < size:
                _grow(folder, min(size, held + self._free() - _PIECE))

    def run(self, step: Callable[[], T], *, stores_results: bool = False) -> T:
        """Run `step`, and on a full disk again with ever more of the reserves."""
        with suppress(DiskFull), disk_errors(self._folder):
            return step()
        folders = [path.parent for path in sorted(self._folder.glob(f"*/{RESERVE}"), reverse=True)]
        held = {each: _held(each) for each in folders + ([] if stores_results else [self._folder])}
        self._has_spent = True
        try:
            for _ in _give_up(held):
                with suppress(DiskFull), disk_errors(self._folder):
                    return step()
            with disk_errors(self._folder):
                return step()
        finally:
            for folder, size in reversed(held.items()):
                _grow(folder, size)

    def close(self) -> None:
        """Take back what the files of the open databases took."""
        if self._has_spent:
            for folder, size in self._basic.items():
                _grow(folder, size)

    def _free(self) -> int:
        return shutil.disk_usage(self._folder.parents[1]).free


def _bytes_for(jobs: int) -> int:
    # Rounded down, since the reserve for a short backlog covers the rest.
    return min(jobs * _BYTES_PER_JOB, _MOST_FOR_A_QUEUE) // _PIECE * _PIECE


def _held(folder: Path) -> int:
    try:
        return (folder / RESERVE).stat().st_size
    except FileNotFoundError:
        return 0


def _grow(folder: Path, size: int) -> bool:
    piece = max(size // _MOST_PIECES // _PIECE, 1) * _PIECE
    while (held := _held(folder)) < size:
        try:
            make_subfolder(folder, durable=False)
        except DiskFull:
            return False
        if not Reserve(folder).fill(min(held + piece, size)):
            return False
    return True


def _shrink(folder: Path, size: int) -> None:
    if size <= 0:
        Reserve(folder).spend()
    elif size < _held(folder):
        Reserve(folder).fill(size)
        with suppress(DiskFull, FileNotFoundError):
            sync_path(folder / RESERVE)  # A file system may not reuse the blocks before this.


def _give_up(held: dict[Path, int]) -> Iterator[None]:
    """Free twice as much at each step, from each reserve in turn."""
    amount = _PIECE
    for folder, size in held.items():
        while size > 0:
            size = (size - amount + _PIECE - 1) // _PIECE * _PIECE
            _shrink(folder, size)
            amount *= 2
            yield
        amount = _PIECE
