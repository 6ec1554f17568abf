"""A streams directory: the settings in `streams.json`, the API key, and the locks in `run/`.

Writers of the settings take turns under the catalog's lock. Readers take no lock, since the file
is replaced whole, so a writer that is stopped holds up only other writers.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stowq._backend.marker import FORMAT, Marker
from stowq._errors import Corrupt, DiskFull, NotFound, Unsupported
from stowq._os import files, names
from stowq._os.events import SharedEvent
from stowq._os.locks import NamedLock
from stowq.streams._settings import KEY, STREAM_ID, StreamSettings

T = TypeVar("T")

KEY_VARIABLE = "STOWQ_API_KEY"
KEY_FILE = "api-key"
_SETTINGS_CHANGED = 0  # The shared event's only key.
_SPARE_BYTES = 4096
_STREAM_ID = re.compile(STREAM_ID)
# The reserve has this much, and room for the settings several times over.
_RESERVE_BYTES = 256 * 1024


class Contents(msgspec.Struct):
    format: int
    streams: dict[str, StreamSettings] = {}
    deleted: dict[str, str] = {}
    """The uids, by id, of deleted streams whose files are still there."""

    def stream(self, stream_id: str) -> StreamSettings:
        if stream_id not in self.streams:
            raise no_such_stream(stream_id)
        return self.streams[stream_id]

    def has(self, stream: StreamSettings) -> bool:
        """False once `stream` is deleted, even if a new one has its id."""
        return stream.stream_id in self.streams and self.streams[stream.stream_id].uid == stream.uid


def no_such_stream(stream_id: str) -> NotFound:
    return NotFound(f"there is no stream {stream_id!r}; POST /admin/streams creates one")


def encoded(contents: Contents) -> bytes:
    current = msgspec.structs.replace(contents, format=FORMAT)
    return msgspec.json.format(msgspec.json.encode(current)) + b"\n"


def read(root: Path) -> Contents:
    """The settings in the streams directory `root`."""
    return _marker(root).read(partial(_parse, root))


def _marker(root: Path) -> Marker:
    return Marker(root, "streams", "mend it, or run `stowq repair`")


def _parse(root: Path, stored: dict[str, Any]) -> Contents:
    try:
        contents = msgspec.convert(stored, Contents, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None
    for name in (*contents.streams, *contents.deleted):
        if not _STREAM_ID.fullmatch(name):
            raise ValueError(f"{name!r} is no stream id")
    names.check_stored("stream", root / "streams", {*contents.streams, *contents.deleted})
    return contents


class Catalog:
    """Makes the directory if it is missing. It holds no lock between calls."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError("streams are kept in a local directory: give its path")
        self.root = Path(path).absolute()
        self.run = self.root / "run"
        self._marker = _marker(self.root)
        self._marker.refuse_other_kinds()
        self._reserve = files.Reserve(self.run)
        files.check_file_system(self.root)
        if not self._marker.path.exists():
            files.make_folders(self.root)
        files.make_subfolder(self.run, durable=False)
        files.share(self.run / "lock")
        with self.lock():
            # Every server of release 0.1 keeps this file open, even before it has a stream.
            if files.is_open_for_writing(self.run / "revision"):
                raise Unsupported(
                    f"another version of stowq has {self.root} open, and the two cannot share it: "
                    "stop all its processes, and start them on one version"
                )
            if not self._marker.path.exists():
                self._create()
            event = self._with_room(partial(SharedEvent, self.run / "changes"))
            self.read()
            self._marker.write_copy(draft=self.run / "copy-draft")
            for each in (self._marker.path, self._marker.copy, self.root / "streams"):
                files.share(each)
        self.revision = partial(event.count, _SETTINGS_CHANGED)
        """Returns a number that each change of the settings raises before it is answered."""
        self.listen = partial(event.listen, _SETTINGS_CHANGED)
        self._notify = partial(event.notify, [_SETTINGS_CHANGED])

    def _create(self) -> None:
        files.make_subfolder(self.root / "streams")
        if any((self.root / "streams").iterdir()):
            raise Corrupt(
                f"{self.root} has streams but no streams.json: run `stowq repair`, restore it from "
                f'a backup, or write {{"format": {FORMAT}}} to it and create the streams again to '
                "keep their messages"
            )
        self._marker.replace(encoded(Contents(FORMAT)), draft=self.run / "draft")

    def _with_room(self, step: Callable[[], T]) -> T:
        size = _RESERVE_BYTES + 4 * self._marker.path.stat().st_size
        return self._reserve.run(step, size)

    def refill_reserve(self) -> None:
        """Only under the lock."""
        self._with_room(lambda: None)

    def queue_path(self, stream_id: str) -> Path:
        return self.root / "streams" / stream_id

    def run_path(self, uid: str, name: str) -> Path:
        """A transient file that belongs to one stream."""
        return self.run / f"{uid}.{name}"

    def try_lock(self, uid: str, name: str, *, shared: bool = False) -> NamedLock | None:
        """One stream's lock, which the caller releases, or None if that would mean waiting."""
        files.share(path := self.run_path(uid, name))
        lock = NamedLock(path)
        try:
            is_held = lock.try_acquire(shared=shared)
        except DiskFull:
            is_held = self._with_room(partial(lock.try_acquire, shared=shared))
        return lock if is_held else None

    def lock(self) -> NamedLock:
        return NamedLock(self.run / "lock")

    def read(self) -> Contents:
        """The present settings, which may not be on disk yet. The caller may change its copy."""
        shared = self._marker.read(partial(_parse, self.root), reuse=True)
        return Contents(shared.format, shared.streams.copy(), shared.deleted.copy())

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """The present settings, which nobody else can change meanwhile."""
        with self.lock():
            yield self.read()

    def file_version(self) -> tuple[int, int]:
        """Differs once the file is replaced, even if its writer died before raising `revision`."""
        status = self._marker.path.stat()
        return status.st_ino, status.st_mtime_ns

    def snapshot(self) -> Contents:
        """The present settings, without the lock."""
        contents = self.read()
        # Their writer may not have synced its rename yet, and a power cut must not undo them.
        with suppress(DiskFull):
            files.sync_path(self.root)
        return contents

    def save(self, contents: Contents) -> None:
        """Store the settings, and wake every server. Only under the lock."""
        text, draft = encoded(contents), self.run / "draft"
        self._marker.remember(text, Contents(FORMAT, {**contents.streams}, {**contents.deleted}))
        self._with_room(partial(self._marker.replace, text, draft=draft))
        # After the reserve is refilled, since on a full btrfs this takes space from it.
        self._notify()
        # Room for the next change. Where a file is written over in place, it is safe from other
        # programs, which can take the reserve's space as soon as that is spent.
        flags = os.O_WRONLY | os.O_CREAT
        with suppress(DiskFull, OSError), open(files.open_file(draft, flags), "wb", 0) as spare:
            spare.write(bytes(len(text) + _SPARE_BYTES))
        self._marker.write_copy(draft=self.run / "copy-draft")

    def api_key(self, given: str | None) -> bytes:
        """`given`, else the environment's, else the directory's, which is made if it is missing."""
        files.share(path := self.root / KEY_FILE)
        if given is not None:
            return _checked_key(given, "api_key")
        if os.environ.get(KEY_VARIABLE):
            return _checked_key(os.environ[KEY_VARIABLE], KEY_VARIABLE)
        with self.lock():
            if not path.exists():
                key = f"stowq_{secrets.token_urlsafe(32)}\n"
                files.replace_durably(path, key.encode(), draft=self.run / "key-draft")
            return _checked_key(path.read_text("utf-8-sig", errors="replace"), str(path))


def _checked_key(key: object, source: str) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"{source} must be text, not {type(key).__name__}")
    if not re.fullmatch(KEY, key.strip()):
        raise ValueError(f"{source} must hold a key: one line of printable ASCII, not empty")
    return key.strip().encode()
