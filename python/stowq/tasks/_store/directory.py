"""The store itself: its marker file, its queues, and custody of their jobs."""

from __future__ import annotations

import glob
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from stowq._backend.tasks import NOWHERE
from stowq._errors import Corrupt, NotFound, StorageError, Unsupported
from stowq._os.files import (
    check_file_system,
    make_folders,
    make_if_missing,
    make_subfolder,
    other_kind,
    share,
)
from stowq._queue.options import Durability
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq.tasks._store.database import files_of
from stowq.tasks._store.limits import Limits
from stowq.tasks._store.marks import Marks
from stowq.tasks._store.reserves import Reserves
from stowq.tasks._store.results import Results

if TYPE_CHECKING:
    from stowq._backend import queue as seam

T = TypeVar("T")

_FORMAT = 1
_MARKER = "tasks.json"
_SECRET_BYTES = 32


class DirectoryStore:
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
        self._durability = durability
        self._queues: dict[str, Queue[Any]] = {}
        # A store that need not outlive a power cut is a test's, which needs no reserve either.
        self._lasts = durability == "disk"
        self._reserves = Reserves(self._root / "run" / "reserves")
        check_file_system(self._root)
        if not (self._root / _MARKER).exists():
            self._make(create)
        self.secret = read_secret(self._root)
        self._reserves.run(partial(self._prepare, durable=create and self._lasts))
        self.results = Results(self._root, self._reserves, synced=self._lasts)
        self.marks = Marks(self._root, self._reserves, clock, synced=self._lasts)
        self.limits = Limits(self._root / "run" / "limits", self._reserves, clock)
        self.custody = _Custody(self)

    def queue(self, name: str, *, create: bool = True) -> Queue[Any]:
        if name not in self._queues:
            folder = self._root / "queues" / name
            if create:
                make_subfolder(folder, durable=self._lasts)
            opened: Queue[Any] = Queue(
                folder,
                create=create,
                durability=self._durability,
                groups=["default"] if create else [],
            )
            if self._queues.setdefault(name, opened) is not opened:
                opened.close()
        return self._queues[name]

    def queue_names(self) -> list[str]:
        return sorted(file.parent.name for file in self._root.glob("queues/[!.]*/manifest"))

    def make_room(self, queue: str, jobs: int, *, most: int | None) -> None:
        if self._lasts:
            stored = self.queue(queue)
            jobs += stored._inner.count(0, stored._inner.locate("latest"))
            self._reserves.require(queue, jobs if most is None else min(jobs, most))

    def fit_room(self, jobs: Mapping[str, int]) -> None:
        if self._lasts:
            self._reserves.fit(jobs)

    def with_room(self, step: Callable[[], T]) -> T:
        return self._reserves.run(step)

    def check_writable(self) -> None:
        for path in (
            self._root,
            self._root / "run",
            self._root / "run/limits",
            *self._written_files(),
        ):
            # A lock needs only to be read.
            rights = os.R_OK if path.suffix == ".lock" else os.R_OK | os.W_OK
            if not os.access(path, rights, effective_ids=True) and path.exists():
                raise StorageError(
                    f"user {os.geteuid()} may not write {path}: run the worker as a user who may "
                    f"write {self._root}, and give the files in it that directory's owner and "
                    "rights, as `sudo stowq job show` does"
                )
        self.results.get("default", NOWHERE)

    def prune(self, now: float) -> None:
        self.results.prune(now)
        self.marks.prune(now, self._is_gone)

    def close(self) -> None:
        while self._queues:
            self._queues.popitem()[1].close()
        self.results.close()
        self.marks.close()
        self._reserves.close()

    def _is_gone(self, queue: str, position: int) -> bool:
        with suppress(NotFound):
            progress = self.queue(queue, create=False)._inner.progress(position)
            if progress is not None and progress.state != "settled":
                return False
        return self.results.get(queue, position) is None

    def _make(self, create: bool) -> None:
        if kind := other_kind(self._root, _MARKER):
            raise ValueError(f"{self._root} holds {kind}: tasks need a directory of their own")
        if not create:
            raise NotFound(f"{self._root} is not a tasks directory")
        make_folders(self._root)
        content = {"format": _FORMAT, "secret": secrets.token_hex(_SECRET_BYTES)}
        make_if_missing(self._root / _MARKER, f"{json.dumps(content)}\n".encode())

    def _prepare(self, *, durable: bool) -> None:
        """At every open: a process may have died before its sync, or have been of stowq 0.1."""
        if durable:
            make_folders(self._root)
        make_subfolder(self._root / "queues", durable=durable)  # it also syncs the marker's name
        for folder in ("run", "run/limits", "run/watchers"):
            make_subfolder(self._root / folder, durable=False)
        reserves = self._matching("run/reserves", "run/reserves/*", "run/reserves/*/*")
        for path in (self._root / _MARKER, *self._written_files(), *reserves):
            share(path)

    def _written_files(self) -> list[Path]:
        databases = [self._root / "results.sqlite3", self._root / "marks.sqlite3"]
        return [
            *chain.from_iterable(map(files_of, databases)),
            *self._matching("run/*.lock", "run/limits/[!.]*"),
        ]

    def _matching(self, *patterns: str) -> Iterator[Path]:
        """Nothing behind a link, which may be planted to make root give its files away."""
        root = self._root.resolve()
        for pattern in patterns:
            for name in glob.iglob(pattern, root_dir=root, include_hidden=True):
                if os.path.realpath(root / name) == str(root / name):
                    yield self._root / name


def read_secret(root: Path) -> bytes:
    path = root / _MARKER
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > _FORMAT:
            raise Unsupported(
                f"{path} has format version {content['format']}, and this stowq reads "
                f"version {_FORMAT}: upgrade stowq"
            )
        secret = bytes.fromhex(content["secret"])
        if len(secret) != _SECRET_BYTES:
            raise ValueError("the secret has the wrong length")
    except (KeyError, TypeError, ValueError) as error:
        damage = Corrupt(
            f"{path} is damaged: restore it from a backup, or delete it, which keeps every "
            "job but voids the job ids that were handed out"
        )
        damage.file = str(path)
        raise damage from error
    return secret


class _Custody:
    """A holder is a seat, and the supervisor does all the work, so a stuck process need do none."""

    def __init__(self, store: DirectoryStore) -> None:
        self._store = store

    def holder(self, queue: str) -> int:
        return self._store.queue(queue)._inner.seat

    def take_over(
        self, reader: seam.Reader[Any], holder: int, position: int
    ) -> seam.Message[Any] | None:
        return cast("Reader[Any]", reader)._adopt(holder, position)

    def forgive(self, queue: str, holder: int) -> None:
        self._store.queue(queue)._inner.forgive(holder)

    def leave(
        self, readers: Sequence[seam.Reader[Any]], fail_overdue: Callable[[], object]
    ) -> None:
        """Its jobs stay held until it is dead, so that none runs in two places at once."""
