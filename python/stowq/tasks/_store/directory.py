"""The back end for a directory: its files and queues, and custody of held jobs."""

import glob
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from stowq._backend import queue as seam
from stowq._backend.marker import FORMAT, Marker
from stowq._backend.tasks import NOWHERE, Worker
from stowq._errors import DiskFull, NotFound, StorageError
from stowq._os import names
from stowq._os.files import (
    check_file_system,
    is_there,
    make_folders,
    make_if_missing,
    make_subfolder,
    may,
    names_in,
    share,
    user,
)
from stowq._queue.options import Durability
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq.tasks._store.database import files_of
from stowq.tasks._store.limits.gate import Gate, tell_tasks_apart
from stowq.tasks._store.limits.limits import Limits
from stowq.tasks._store.presence import Presence
from stowq.tasks._store.records import Records
from stowq.tasks._store.reserves import Reserves
from stowq.tasks._store.tables import Marks, Results

T = TypeVar("T")

_REMEDY = (
    "restore it from a backup, or delete it, which keeps every job but voids the job ids that were "
    "handed out"
)
_SECRET_BYTES = 32


class DirectoryStore:
    """`stowq._backend.tasks.Store` describes its methods."""

    descriptors_per_queue = 10

    def __init__(
        self,
        path: str,
        *,
        create: bool,
        durability: Durability = "disk",
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._root = Path(path)
        self._marker = Marker(self._root, "tasks", _REMEDY)
        self._durability = durability
        self._queues: dict[str, Queue[Any]] = {}
        # A store that need not outlive a power cut is a test's, which needs no reserve either.
        self._is_durable = durability == "disk"
        self._reserves = Reserves(self._root / "run" / "reserves")
        check_file_system(self._root)
        if not is_there(self._marker.path):
            self._make(create)
        names.check_folders("queue", self._root / "queues")
        self.secret = read_secret(self._root)
        self._reserves.run(partial(self._prepare, durable=create and self._is_durable))
        self.results = Results(self._root, self._reserves, synced=self._is_durable)
        self.marks = Marks(self._root, self._reserves, clock, synced=self._is_durable)
        self._limits = Limits(
            self._root / "run/limits", self._reserves, clock, synced=self._is_durable
        )
        self.records = Records(self._root, self._reserves, synced=self._is_durable)
        self.presence = Presence(self._root / "run" / "workers")
        self.index_path = self._root / "run" / "index.sqlite3" if self._is_durable else None
        self.custody = _Custody(self.queue)

    def queue(self, name: str, *, create: bool = True) -> Queue[Any]:
        if (queue := self._queues.get(name)) is None:
            folder = self._root / "queues" / name
            if create:
                names.make_folder("queue", folder, durable=self._is_durable)
            else:
                try:
                    names.check("queue", folder)
                except ValueError as error:
                    raise NotFound(str(error)) from None
            groups, durability = ["default"] if create else [], self._durability
            opened: Queue[Any] = Queue(folder, create=create, durability=durability, groups=groups)
            if create:
                with suppress(DiskFull):  # A worker tries again, with the reserve.
                    tell_tasks_apart(opened)
            if (queue := self._queues.setdefault(name, opened)) is not opened:
                opened.close()
        return queue

    def gate(self, worker: Worker) -> Gate:
        return Gate(worker, self._limits, self.queue, self.with_room)

    def queue_names(self) -> list[str]:
        home = self._root / "queues"
        shown = (name for name in names_in(home) if not name.startswith("."))
        return sorted(name for name in shown if is_there(home / name / "manifest"))

    def make_room(self, queue: str, jobs: int, *, most: int | None) -> None:
        if self._is_durable:
            jobs += self.queue(queue)._inner.count(0, sys.maxsize)
            self._reserves.require(queue, jobs if most is None else min(jobs, most))

    def fit_room(self, jobs: Mapping[str, int]) -> None:
        if self._is_durable:
            self._reserves.fit(jobs)

    def with_room(self, step: Callable[[], T]) -> T:
        return self._reserves.run(step)

    def check_writable(self) -> None:
        folders = [self._root, self._root / "run", self._root / "run/limits"]
        for path in folders + self._written_files():
            # A lock needs only to be read.
            rights = os.R_OK if path.suffix == ".lock" else os.R_OK | os.W_OK
            # A missing file is refused too, and another process may make it right after that.
            if not may(path, rights) and path.exists() and not may(path, rights):
                raise StorageError(
                    f"user {user()} may not write {path}: run the worker as a user who may "
                    f"write {self._root}, and give the files in it that directory's owner and "
                    "rights, as `sudo stowq job show` does"
                )
        self.results.get("default", NOWHERE)

    def prune(self, now: float) -> None:
        self.results.prune(now)
        self._limits.tenant_rates.prune(now)
        self.marks.prune(now, self._is_gone)
        self.presence.prune()

    def close(self) -> None:
        queues, self._queues = self._queues, {}
        for queue in list(queues.values()):
            queue.close()
        self.results.close()
        self.marks.close()
        self.records.close()
        self._limits.close()
        self._reserves.close()

    def _is_gone(self, queue: str, position: int) -> bool:
        with suppress(NotFound):
            progress = self.queue(queue, create=False)._inner.progress(position)
            if progress is not None and progress.state != "settled":
                return False
        return self.results.get(queue, position) is None

    def _make(self, create: bool) -> None:
        self._marker.refuse_other_kinds()
        if not create:
            raise NotFound(f"{self._root} is not a tasks directory")
        make_folders(self._root)
        content = {"format": FORMAT, "secret": os.urandom(_SECRET_BYTES).hex()}
        make_if_missing(self._marker.path, f"{json.dumps(content)}\n".encode())
        if self._is_durable:  # A relative path that is run from elsewhere makes a second store.
            logging.getLogger("stowq").info("made a new directory for tasks at %s", self._root)

    def _prepare(self, *, durable: bool) -> None:
        """At every open: a process may have died before its sync, or have been of stowq 0.1."""
        if durable:
            make_folders(self._root)
        make_subfolder(self._root / "queues", durable=durable)  # it also syncs the marker's name
        for folder in ("run", "run/limits"):
            make_subfolder(self._root / folder, durable=False)
        reserves = self._matching("run/reserves", "run/reserves/*", "run/reserves/*/*")
        for path in (self._marker.path, *self._written_files(), *reserves):
            share(path)

    def _written_files(self) -> list[Path]:
        databases = [self._root / f"{name}.sqlite3" for name in ("results", "marks", "jobs")]
        files = [file for each in databases for file in files_of(each)]
        return [*files, *self._matching("run/*.lock", "run/limits/[!.]*")]

    def _matching(self, *patterns: str) -> Iterator[Path]:
        """Nothing behind a link, which may be planted to make root give its files away."""
        root = self._root.resolve()
        for pattern in patterns:
            for name in glob.iglob(pattern, root_dir=root, include_hidden=True):
                if os.path.realpath(root / name) == str(root / name):
                    yield self._root / name


def read_secret(root: Path) -> bytes:
    """Raises `Corrupt` or `Unsupported` if the directory's marker cannot be used."""

    def parse(stored: dict[str, Any]) -> bytes:
        if len(secret := bytes.fromhex(stored["secret"])) != _SECRET_BYTES:
            raise ValueError("the secret has the wrong length")
        return secret

    return Marker(root, "tasks", _REMEDY).read(parse)


class _Custody:
    """A holder is a seat, and the supervisor does all the work, so a stuck process need do none."""

    def __init__(self, queue: Callable[[str], Queue[Any]]) -> None:
        self._queue = queue

    def holder(self, queue: str) -> int:
        return self._queue(queue)._inner.seat

    def take_over(
        self, reader: seam.Reader[Any], holder: int, position: int
    ) -> seam.Message[Any] | None:
        return cast("Reader[Any]", reader)._adopt(holder, position)

    def forgive(self, queue: str, holder: int) -> None:
        self._queue(queue)._inner.forgive(holder)

    def leave(
        self, readers: Sequence[seam.Reader[Any]], fail_overdue: Callable[[], object]
    ) -> None:
        """Its jobs stay held until it is dead, so that none runs in two places at once."""
