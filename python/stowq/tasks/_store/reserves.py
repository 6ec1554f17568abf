"""Disk space that is set aside, so that a backlog of jobs drains on a full disk.

A job's result is stored before its message can be deleted, so draining needs room first. Producers
set that room aside, and are refused when they cannot.

run/reserves/reserve               for opening, locks, marks, acks and deleting, never for results
run/reserves/.results/reserve      for SQLite's log, and the results of a short backlog
run/reserves/queue-NAME/reserve    for the results of a long backlog
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import TypeVar

from stowq._errors import DiskFull
from stowq._os.files import RESERVE, Reserve, disk_errors, is_on_btrfs, make_subfolder, sync_path
from stowq._os.fork import cached_property
from stowq._os.locks import Mutex, NamedLock

T = TypeVar("T")

# Each is enough to copy the whole of SQLite's log to its database.
_LAST_BYTES = 2 * 1024 * 1024
_RESULTS_BYTES = 2 * 1024 * 1024
# A small result and the text of its arguments, with two index entries and the slack in their pages.
_BYTES_PER_JOB = 320
# Enough for the jobs in one section of a queue, whose space then comes back.
_MOST_FOR_A_QUEUE = 128 * 1024 * 1024
# Space is taken and given up in pieces: other programs can take only what is given up, and btrfs
# frees what one call has allocated only as a whole.
_PIECE = 256 * 1024
_MOST_PIECES = 32
NEARLY_FULL = 8 * 1024 * 1024
"""With less than this free, the disk may only look roomy because a reserve is given up."""
_step: ContextVar[Mutex | None] = ContextVar("stowq_tasks_step", default=None)
"""Held while the caller is in `Reserves.run`. Unlike a flag, no interrupt can leave it set."""


class Reserves:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._root = folder.parents[1]
        self._basic = {folder: _LAST_BYTES, folder / ".results": _RESULTS_BYTES}
        self._basic_files = [(f"{each}/{RESERVE}", size) for each, size in self._basic.items()]
        self._has_spent = False

    def require(self, queue: str, jobs: int) -> None:
        """Set aside room for the results of a queue's `jobs`, or raise `DiskFull`."""
        size = _bytes_for(jobs)
        if self._are_whole(queue, size):
            return
        wanted = self._basic | {self._folder_of(queue): size}
        missing = sum(max(size - _held(folder), 0) for folder, size in wanted.items())
        # The last piece is left alone: a worker may just have given it up for its own use.
        if missing and not (
            missing + _PIECE <= self._free() and all(map(_grow, wanted, wanted.values()))
        ):
            raise DiskFull(
                f"the disk has no room for the results of more jobs in {self._root}: "
                "free some space on it, or let the workers catch up"
            )

    def fit(self, backlogs: Mapping[str, int]) -> None:
        """Make the reserves as large as these queues' jobs need, as far as the disk allows."""
        wanted = self._basic | {self._folder_of(q): _bytes_for(n) for q, n in backlogs.items()}
        for folder, size in wanted.items():
            if (held := _held(folder)) > size:
                _shrink(folder, size)
            elif held < size:
                _grow(folder, min(size, held + self._free() - _PIECE))

    def run(self, step: Callable[[], T], *, stores_results: bool = False, needs: int = 0) -> T:
        """Run `step`, and on a full disk again with ever more of the reserves.

        With `needs` the disk counts as full, and `step` waits until so many bytes are freed.
        """
        # Steps take several locks. One in a signal handler would take them out of order, and might
        # wait for a process that waits for the step which it has interrupted.
        if (outer := _step.get()) is not None and outer.is_mine:
            raise RuntimeError(
                "this call has interrupted another one on stowq's jobs, as one in a signal handler "
                "can. Set a flag there, and make the call after the handler"
            )
        with (own := Mutex()):
            _step.set(own)
            if not needs:
                with suppress(DiskFull), disk_errors(self.folder):
                    return step()
            return self._run_when_full(step, stores_results, needs)

    def open(self, step: Callable[[], T]) -> T:
        """`run` for a step that maps a new file: btrfs answers a lack of room with SIGBUS."""
        return self.run(step, needs=0 if self.may_map() else self._slack // 2)

    def may_map(self) -> bool:
        """Whether a write to a mapped file is sure to find room, or to need none."""
        return not self._slack or self._free() >= NEARLY_FULL

    def close(self) -> None:
        """Take back what the files of the open databases took."""
        if self._has_spent:
            for folder, size in self._basic.items():
                _grow(folder, size)

    def _run_when_full(self, step: Callable[[], T], stores_results: bool, needs: int) -> T:
        # One at a time, or each would take back what another has just given up. The lock is the
        # folder's own, which takes no space on the disk.
        with NamedLock(self._root.resolve()):
            files = sorted(self.folder.glob(f"*/{RESERVE}"), reverse=True)
            folders = [file.parent for file in files] + ([] if stores_results else [self.folder])
            held = {folder: _held(folder) for folder in folders}
            self._has_spent = True
            try:
                # While it waited for the lock, another process may have made room.
                for _ in chain([None], _give_up(held)):
                    if not needs or self._free() >= needs:
                        with suppress(DiskFull), disk_errors(self.folder):
                            return step()
                with disk_errors(self.folder):
                    return step()
            finally:
                for folder, size in reversed(held.items()):
                    # Slack at the last reserve's cost would let results use that up.
                    leaves_slack = self._slack and folder != self.folder
                    room = self._free() - self._slack if leaves_slack else size
                    _grow(folder, min(size, _held(folder) + room))

    def _are_whole(self, queue: str, size: int) -> bool:
        """The usual case. It comes before a job that follows a pause, so it avoids pathlib."""
        try:
            for file, wanted in self._basic_files:
                if os.stat(file).st_size < wanted:
                    return False
            return not size or os.stat(f"{self.folder}/queue-{queue}/{RESERVE}").st_size >= size
        except OSError:
            return False

    def _folder_of(self, queue: str) -> Path:
        return self.folder / f"queue-{queue}"  # A queue may be called "reserve".

    @cached_property
    def _slack(self) -> int:
        """What to leave free. On btrfs every write needs new space, and a refusal is slow."""
        return _PIECE if is_on_btrfs(self._root) else 0

    def _free(self) -> int:
        return shutil.disk_usage(self._root).free


def _bytes_for(jobs: int) -> int:
    # Rounded down, since the reserve for a short backlog covers the rest.
    return min(jobs * _BYTES_PER_JOB, _MOST_FOR_A_QUEUE) // _PIECE * _PIECE


def _held(folder: Path) -> int:
    with suppress(FileNotFoundError), disk_errors(folder):
        return (folder / RESERVE).stat().st_size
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
