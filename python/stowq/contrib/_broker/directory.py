"""A broker's directory.

broker.json       the format, and the framework whose messages these are, with a second copy
queues/NAME       a queue, read by the group "default". The header "task" names a message's task
values.sqlite3    results, counters and whatever else the framework keeps by key
run/              what matters only to live processes, and is in no backup
"""

import errno
import json
import logging
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

from stowq import DiskFull, Durability, Queue, StorageError
from stowq._backend.marker import FORMAT, Marker
from stowq._errors import storage_error
from stowq._os import names
from stowq._os.files import (
    check_file_system,
    make_folders,
    make_if_missing,
    make_subfolder,
    may,
    owner,
    read_bytes,
    share,
    user,
)
from stowq._os.fork import cached_property, load

if TYPE_CHECKING:
    from stowq.contrib._broker.values import Values

# Each takes four descriptors, and a process often may have only 1,024.
_MOST_IDLE_QUEUES = 100
_WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EEXIST)


class BrokerDirectory:
    """Makes the directory if it is missing. It holds nothing open until it is used."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        framework: Literal["celery", "dramatiq"],
        *,
        durability: Durability = "disk",
    ) -> None:
        if not isinstance(text := os.fspath(path), str):
            raise TypeError("path must be text or a Path, not bytes")
        if not text or "\0" in text or "://" in text:
            hint = ", and is not a URL: leave out the scheme" if "://" in text else ""
            raise ValueError(f"path must name a directory, such as 'data/{framework}'{hint}")
        if durability not in ("disk", "process"):
            raise ValueError(f"durability must be 'disk' or 'process', not {durability!r}")
        self.root = Path(text).absolute()
        self._durability = durability
        self._queues: WeakValueDictionary[str, Queue[Any]] = WeakValueDictionary()
        # A queue that is not among these closes once nobody uses it.
        self._latest: deque[Queue[Any]] = deque(maxlen=_MOST_IDLE_QUEUES)
        try:
            self._prepare(framework)
        except OSError as error:
            if error.errno not in _WRONG_PLACE:
                raise storage_error(error) from error
            raise self._unusable(error) from error

    def folder(self, name: str) -> Path:
        """Where the queue `name` is, or would be. Any text is a name."""
        if not name:
            raise ValueError("a queue's name must not be empty")
        return self.root / "queues" / names.escaped(name)

    def queue(self, name: str) -> Queue[Any]:
        """The shared handle on a queue. A missing one is made."""
        queue = self._queues.get(name)
        if queue is None or queue.closed:
            self._queues.pop(name, None)
            names.make_folder("queue", folder := self.folder(name))
            opened: Queue[Any] = Queue(folder, durability=self._durability, groups=["default"])
            if (queue := self._queues.setdefault(name, opened)) is opened:
                self._latest.append(opened)
        return queue

    def forget(self, name: str) -> None:
        """Have the next `queue` open it again, which recovers it after `Poisoned`.

        The old handle stays open for those who still use it.
        """
        self._queues.pop(name, None)

    @cached_property
    def values(self) -> "Values":
        """Loaded at first use, so that a process that only sends needs no SQLite."""
        module = load("stowq.contrib._broker.values")
        values: Values = module.Values(self.root, lazy=self._durability == "process")
        return values

    def close(self) -> None:
        """Close what is open. A later call opens it again."""
        queues, self._queues = list(self._queues.values()), WeakValueDictionary()
        self._latest.clear()
        for queue in queues:
            queue.close()
        if "values" in vars(self):
            self.values.close()

    def _prepare(self, framework: str) -> None:
        marker = Marker(self.root, "broker", "run `stowq repair`, or restore it from a backup")
        check_file_system(self.root)
        if not marker.path.exists():
            marker.refuse_other_kinds()
            make_folders(self.root)
            content = json.dumps({"format": FORMAT, "framework": framework})
            make_if_missing(marker.path, f"{content}\n".encode())
            # A relative path that is run from elsewhere makes a second broker.
            logging.getLogger("stowq").info("made a new directory for a broker at %s", self.root)
        if not may(self.root, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if (found := marker.read(lambda stored: stored["framework"])) != framework:
            raise ValueError(f"{self.root} is {found}'s: give {framework} a directory of its own")
        names.check_folders("queue", self.root / "queues")
        share(marker.path)
        with suppress(DiskFull):
            make_if_missing(marker.copy, read_bytes(marker.path))
        make_subfolder(self.root / "queues")  # It also syncs the marker's name.
        make_subfolder(self.root / "run", durable=False)

    def _unusable(self, error: OSError) -> StorageError:
        cure = "name a directory that this user may write"
        if isinstance(error, PermissionError):
            nearest = next(filter(os.path.exists, [self.root, *self.root.parents]))
            if (its_owner := owner(nearest)) != user():
                cure = (
                    f"{nearest} belongs to user {its_owner}, so {cure}, or share one through a "
                    "group of both users, as with `install -d -m 770 -g GROUP DIRECTORY`"
                )
        unusable = StorageError(
            f"user {user()} cannot keep a broker in {self.root} ({error.strerror}): {cure}"
        )
        unusable.errno = error.errno
        return unusable
