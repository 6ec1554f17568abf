"""A streams directory, and `streams.json`, which marks it and holds every setting.

A writer takes the lock and raises the revision before it changes anything, and a reader that sees
a new revision takes the lock too. So no process misses a change, wherever its writer dies.
"""

from __future__ import annotations

import mmap
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import msgspec

from stowq._errors import Corrupt, DiskFull, NotFound, Unsupported
from stowq._os.files import (
    Reserve,
    check_file_system,
    make_folders,
    make_subfolder,
    other_kind,
    replace_durably,
    share,
)
from stowq.streams._files import locked, open_for_update, try_lock
from stowq.streams._settings import STREAM_ID, RelaySettings, StreamSettings

T = TypeVar("T")

FORMAT = 1
_MARKER = "streams.json"
# For `stowq repair`. It may be missing, but is never out of date.
_COPY = f"{_MARKER}.copy"
_REVISION_BYTES = 8
_SPARE_BYTES = 4096
# The reserve has this much, and room for the settings several times over.
_RESERVE_BYTES = 256 * 1024


class _Version(msgspec.Struct):
    format: int


class Contents(_Version):
    streams: dict[str, StreamSettings] = {}
    deleted: dict[str, str] = {}
    """The uids, by id, of deleted streams whose files are still there."""

    def stream(self, stream_id: str) -> StreamSettings:
        if stream_id not in self.streams:
            raise no_such_stream(stream_id)
        return self.streams[stream_id]


def no_such_stream(stream_id: str) -> NotFound:
    return NotFound(f"there is no stream {stream_id!r}; POST /admin/streams creates one")


def relay_of(stream: StreamSettings, config_id: int) -> RelaySettings:
    if config_id not in stream.relays:
        raise NotFound(f"the stream {stream.stream_id!r} has no relay {config_id}")
    return stream.relays[config_id]


def encoded(contents: Contents) -> bytes:
    return msgspec.json.format(msgspec.json.encode(contents)) + b"\n"


def read(root: Path) -> Contents:
    """The settings in the streams directory `root`."""
    path = root / _MARKER
    try:
        text = path.read_text("utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise Unsupported(
                f"{path} has format version {found}, and this stowq reads up to {FORMAT}: "
                "upgrade stowq"
            )
        contents = msgspec.json.decode(text, type=Contents)
        for name in (*contents.streams, *contents.deleted):
            if not re.fullmatch(STREAM_ID, name):
                raise ValueError(f"{name!r} is no stream id")
    except (msgspec.MsgspecError, ValueError) as error:
        raise Corrupt(f"{path} is damaged ({error}): mend it, or run `stowq repair`") from None
    return contents


class Catalog:
    """Makes the directory if it is missing. It keeps no lock open, so it may cross a fork."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ValueError("streams are kept in a local directory: give its path")
        self.root = Path(path).absolute()
        self.run = self.root / "run"
        if kind := other_kind(self.root, _MARKER):
            raise ValueError(f"{path} holds {kind}; give streams a directory of their own")
        self._marker = self.root / _MARKER
        self._reserve = Reserve(self.run)
        check_file_system(self.root)
        if not self._marker.exists():
            make_folders(self.root)
        make_subfolder(self.run, durable=False)
        with self.lock():
            if not self._marker.exists():
                self._begin()
            self.revision = self._with_room(self._map_revision)
            """One word that all processes share. It differs once the settings may have changed."""
            read(self.root)
            self._keep_copy(self._marker.read_bytes())
            share(self._marker)
            share(self.root / _COPY)
            share(self.root / "streams")

    def _map_revision(self) -> memoryview:
        with open_for_update(self.run / "revision") as file:
            # Written, not truncated to size: on a full tmpfs, even reading a hole is SIGBUS.
            if len(file.read(_REVISION_BYTES)) < _REVISION_BYTES:
                file.write(bytes(_REVISION_BYTES))
            mapped = mmap.mmap(file.fileno(), _REVISION_BYTES, access=mmap.ACCESS_READ)
            return memoryview(mapped).cast("Q")

    def _raise_revision(self) -> None:
        # Not through the mapping: a store to it is SIGBUS on a full copy-on-write file system.
        with open_for_update(self.run / "revision") as file:
            file.write(((self.revision[0] + 1) % 2**64).to_bytes(_REVISION_BYTES, sys.byteorder))

    def _keep_copy(self, text: bytes) -> None:
        copy = self.root / _COPY
        with suppress(FileNotFoundError):
            if copy.read_bytes() == text:
                return
            copy.unlink()
        with suppress(DiskFull):
            replace_durably(copy, text, draft=self.run / "copy-draft")

    def _with_room(self, step: Callable[[], T]) -> T:
        return self._reserve.run(step, self._reserve_bytes())

    def _reserve_bytes(self) -> int:
        return _RESERVE_BYTES + 4 * self._marker.stat().st_size

    def refill_reserve(self) -> None:
        """Only under the lock."""
        self._reserve.fill(self._reserve_bytes())

    def _begin(self) -> None:
        make_subfolder(self.root / "streams")
        if any((self.root / "streams").iterdir()):
            raise Corrupt(
                f"{self.root} has streams but no {_MARKER}: run `stowq repair`, restore it from a "
                f'backup, or write {{"format": {FORMAT}}} to it and create the streams again to '
                "keep their messages"
            )
        replace_durably(self._marker, encoded(Contents(FORMAT)), draft=self.run / "draft")

    def queue_path(self, stream_id: str) -> Path:
        return self.root / "streams" / stream_id

    def run_path(self, uid: str, name: str) -> Path:
        """A transient file that belongs to one stream."""
        return self.run / f"{uid}.{name}"

    def try_lock(self, uid: str, name: str, *, shared: bool = False) -> BinaryIO | None:
        """One stream's lock file, held until it is closed, or None if that would mean waiting."""
        path = self.run_path(uid, name)
        try:
            return try_lock(path, shared=shared)
        except DiskFull:
            return self._with_room(lambda: try_lock(path, shared=shared))

    @contextmanager
    def lock(self) -> Iterator[None]:
        with locked(self.run / "lock"):
            yield

    @contextmanager
    def editing(self) -> Iterator[Contents]:
        """The present settings, which nobody else can change meanwhile."""
        with self.lock():
            yield read(self.root)

    def snapshot(self) -> tuple[int, Contents]:
        with self.editing() as contents:
            return self.revision[0], contents

    def save(self, contents: Contents) -> None:
        """Only under the lock."""
        text, draft = encoded(contents), self.run / "draft"

        def write() -> None:
            self._raise_revision()
            (self.root / _COPY).unlink(missing_ok=True)
            replace_durably(self._marker, text, draft=draft)

        self._with_room(write)
        # Where a file is written over in place, this room is safe from other programs, which
        # can take the reserve's as soon as that is spent.
        with suppress(DiskFull, OSError), open_for_update(draft) as spare:
            spare.write(bytes(len(text) + _SPARE_BYTES))
        self._keep_copy(text)


KEY_VARIABLE = "STOWQ_API_KEY"
KEY_FILE = "api-key"
# What survives the journey in a header unchanged.
KEY = r"^[!-~]([ -~]*[!-~])?$"


class ApiKey(NamedTuple):
    secret: bytes
    source: str

    def __repr__(self) -> str:
        return f"<the API key from {self.source}>"


def find_api_key(catalog: Catalog, given: str | None) -> ApiKey:
    """`given`, else the environment's, else the directory's, which is made if it is missing."""
    path = catalog.root / KEY_FILE
    share(path)
    if given is not None:
        return _checked(given, "api_key")
    if os.environ.get(KEY_VARIABLE):
        return _checked(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    with catalog.lock():
        if not path.exists():
            key = f"stowq_{secrets.token_urlsafe(32)}\n"
            replace_durably(path, key.encode(), draft=catalog.run / "key-draft")
        return _checked(path.read_text("utf-8-sig", errors="replace"), str(path))


def _checked(key: object, source: str) -> ApiKey:
    if not isinstance(key, str):
        raise TypeError(f"{source} must be text, not {type(key).__name__}")
    if not re.fullmatch(KEY, key.strip()):
        raise ValueError(f"{source} must hold a key: one line of printable ASCII, not empty")
    return ApiKey(key.strip().encode(), source)
