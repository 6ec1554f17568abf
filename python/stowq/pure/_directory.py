"""The queue's directory: its lock, its manifest file, its marks, and the system's errors."""

import errno
import logging
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stowq._errors import (
    Corrupt,
    DiskFull,
    Error,
    NotFound,
    Poisoned,
    StorageError,
    Unsupported,
    storage_error,
)
from stowq._os.files import (
    check_file_system,
    make_folders,
    open_file,
    read_at,
    replace,
    sync_file,
    sync_path,
)
from stowq._os.fork import after_fork, no_fork
from stowq.pure._frames import SECTION_HEADER, next_frame
from stowq.pure._manifest import (
    VERSION,
    Listing,
    Manifest,
    pack_manifest,
    unpack_manifest,
    version_of,
    with_crc,
)

_SECTION_NAME = re.compile(r"(items|ids|index|causes|ledger\d+)-(\d{20})-([0-9a-f]{16})\.sec")
_LEFT_BY_A_FIRST_OPEN = {"control", "lock", "tmp-manifest", "lost+found"}
_MARK = struct.Struct("<QQ")
_MARK_BYTES = 32

log = logging.getLogger("stowq")

if sys.platform == "win32":
    import msvcrt

    _DIRECTORY_BYTE = 2**40 + 1

    def _open_lock(directory: Path) -> int:
        fd = os.open(directory / "lock", os.O_RDWR | os.O_CREAT)
        os.lseek(fd, _DIRECTORY_BYTE, os.SEEK_SET)
        return fd

    def _set_lock(fd: int, *, taken: bool) -> None:
        msvcrt.locking(fd, msvcrt.LK_NBLCK if taken else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _open_lock(directory: Path) -> int:
        return os.open(directory, os.O_RDONLY | os.O_DIRECTORY)

    def _set_lock(fd: int, *, taken: bool) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB if taken else fcntl.LOCK_UN)


def corrupt(
    problem: str, file: Path, offset: int | None = None, positions: range = range(0)
) -> Corrupt:
    error = Corrupt(f"{file} {problem}" + ("" if positions else ": run `stowq repair`"))
    error.file, error.offset, error.positions = str(file), offset, positions
    return error


class Directory:
    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
        self.poisoned = False
        with self.translating():
            check_file_system(path)
            if create and not (path / "manifest").exists():
                make_folders(path)
            elif not path.is_dir():
                raise NotFound(f"there is no queue at {path}")
            with no_fork():  # A child with a copy of this descriptor would keep the lock alive.
                self._fd = _open_lock(path)
                after_fork(self._close_descriptor)
        try:
            _set_lock(self._fd, taken=True)
        except OSError as error:
            self._close_descriptor()
            raise Unsupported(
                f"the queue {path} is open elsewhere, and stowq.pure needs the sole use of it: "
                "close the other handles, or use stowq.Queue"
            ) from error

    def close(self) -> None:
        if self._fd >= 0:
            # Closing would not free the lock while a child that was just forked has its copy.
            _set_lock(self._fd, taken=False)
            self._close_descriptor()

    def _close_descriptor(self) -> None:
        with no_fork():
            fd, self._fd = self._fd, -1
            if fd >= 0:
                os.close(fd)

    def translate(self, error: OSError) -> Error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return DiskFull(f"the disk of the queue {self.path} is full; nothing was stored")
        return storage_error(error, str(self.path))

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise self.translate(error) from error

    def poison(self) -> Poisoned:
        """Refuse every later write: after a failed sync nobody knows what the disk holds."""
        self.poisoned = True
        return Poisoned(f"a sync of the queue {self.path} failed: close it and open it again")

    def sync(self, fd: int | None = None) -> None:
        """Sync one file, or else the directory."""
        if self.poisoned:
            raise self.poison()
        try:
            if sys.platform == "linux":
                os.fsync(self._fd) if fd is None else os.fdatasync(fd)
            else:
                sync_path(self.path) if fd is None else sync_file(fd)
        except OSError as error:
            raise self.poison() from error

    def write_file(self, name: str, data: bytes) -> None:
        with self.translating():
            try:
                with open(self.path / name, "wb", opener=open_file) as file:
                    file.write(data)
                    file.flush()
                    self.sync(file.fileno())
            except OSError:
                (self.path / name).unlink(missing_ok=True)
                raise

    def read_manifest(self, create: bool) -> Manifest | None:
        """None if no queue was ever made here, and one may be."""
        file = self.path / "manifest"
        try:
            return unpack_manifest(file.read_bytes(), str(self.path))
        except ValueError as error:
            raise corrupt(f"is damaged ({error})", file) from None
        except FileNotFoundError:
            if any((self.path / name).stat().st_size > SECTION_HEADER for name in self._sections()):
                raise corrupt("is missing", file) from None
        if not create:
            raise NotFound(f"there is no queue at {self.path}")
        # No queue is made among somebody's files.
        shown = {name for name in os.listdir(self.path) if not name.startswith(".")}
        for name in shown - self._sections() - _LEFT_BY_A_FIRST_OPEN:
            raise ValueError(
                f"{self.path} is no queue, and holds other files, such as {name!r}: give the "
                "queue a new or an empty directory"
            )
        return None

    def is_outdated(self) -> bool:
        """Whether the stored manifest is of an earlier version of the format."""
        return version_of((self.path / "manifest").read_bytes()) < VERSION

    def check_current(self, manifest: Manifest) -> None:
        """Refuse a manifest that was put back from an older copy, which hides later messages."""
        newest = manifest.journals[0].sections[-1]
        for match in filter(None, map(_SECTION_NAME.fullmatch, os.listdir(self.path))):
            if match[1] != "items" or int(match[2]) <= newest.first:
                continue
            with open(self.path / match[0], "rb") as file:
                if next_frame(file.fileno(), int(match[3], 16), SECTION_HEADER, SECTION_HEADER + 1):
                    raise corrupt("is older than the sections beside it", self.path / "manifest")

    def write_manifest(self, manifest: Manifest) -> None:
        """If this fails, either the old manifest stands or the directory is poisoned."""
        self.write_file("tmp-manifest", pack_manifest(manifest))
        try:
            with self.translating():
                replace(self.path / "tmp-manifest", self.path / "manifest")
            self.sync()
        except BaseException:
            self.poison()
            raise

    def delete_options_copy(self) -> None:
        """Before the options change, since the copy must never be out of date."""
        with self.translating():
            (self.path / "options").unlink(missing_ok=True)
        self.sync()

    def delete_unlisted(self, manifest: Manifest) -> None:
        """`manifest` must be the one on disk."""
        listed = {each.file_name(s) for each in manifest.journals for s in each.sections}
        if listed <= (found := self._sections()):
            self.discard(self.path / name for name in found - listed)

    def discard(self, files: Iterable[Path]) -> None:
        """Delete files that are not listed. One that resists goes at the next opening."""
        for file in files:
            with suppress(OSError):
                file.unlink()

    def _sections(self) -> set[str]:
        return set(filter(_SECTION_NAME.fullmatch, os.listdir(self.path)))

    def read_mark(self, listing: Listing) -> int:
        with suppress(FileNotFoundError), open(self.path / "marks", "rb") as file:
            mark = read_at(file.fileno(), _MARK.size + 4, listing.slot * _MARK_BYTES)
            if with_crc(mark[: _MARK.size]) == mark:
                salt, position = _MARK.unpack_from(mark)
                return position if salt == listing.sections[-1].salt else 0
        return 0

    def write_marks(self, listings: list[Listing]) -> None:
        """Every journal must be synced. Marks are optional, and so is success."""
        marks = bytearray(_MARK_BYTES * (max(each.slot for each in listings) + 1))
        for listing in listings:
            mark = with_crc(_MARK.pack(listing.sections[-1].salt, listing.sections[-1].end))
            marks[listing.slot * _MARK_BYTES : listing.slot * _MARK_BYTES + len(mark)] = mark
        path, flags = self.path / "marks", os.O_RDWR | os.O_CREAT
        with suppress(OSError, DiskFull), open(open_file(path, flags), "r+b") as file:
            file.write(marks)
