"""The files and folders beside a queue: whose they are, putting them on disk, and a full disk."""

import errno
import os
import shutil
import signal
import stat
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

from stowq._errors import DiskFull, Error, StorageError, storage_error
from stowq._native import PORTABLE, make_directories, make_shared
from stowq._native import check_file_system as _check_file_system
from stowq._native import share as _share

if sys.platform == "win32":
    from stowq._os.files import windows as _system
else:
    import fcntl

    from stowq._os.files import posix as _system

T = TypeVar("T")
AnyPath: TypeAlias = str | os.PathLike[str]

RESERVE = "reserve"
_BLOCK = 4096
_TRUST = "STOWQ_TRUST_FILESYSTEM"
# FS_IOC_GETFLAGS, FS_IOC_SETFLAGS and FS_NOCOW_FL in linux/fs.h.
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000
# BTRFS_IOC_FS_INFO in linux/btrfs.h, and the size of its answer.
_BTRFS_INFO, _BTRFS_INFO_BYTES = 0x8400941F, 1024
_FLAGS = struct.Struct("i")

CAN_MOVE_OPEN_FOLDERS = _system.CAN_MOVE_OPEN_FOLDERS
NO_FOLLOW = _system.NO_FOLLOW
is_busy, when_free, remove = _system.is_busy, _system.when_free, _system.remove
read_at, write_at, sync_file = _system.read_at, _system.write_at, _system.sync_file
may, owner, user = _system.may, _system.owner, _system.user


@contextmanager
def disk_errors(path: AnyPath) -> Iterator[None]:
    """Raise `DiskFull` or `StorageError` in place of the system's errors."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error) or error.errno is None:
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(
                f"the disk has no room for {os.fspath(path)}: free some space on it"
            ) from error
        raise storage_error(error, os.fspath(path)) from error


def check_file_system(path: AnyPath) -> None:
    """Raise `Unsupported` if the folder `path` is, or would be, where a queue is refused."""
    folder = Path(path).absolute()
    nearest = next(filter(os.path.isdir, (folder, *folder.parents)))
    with suppress(StorageError):  # A folder that cannot be read is reported when it is used.
        _check_file_system(os.fspath(nearest))


@contextmanager
def on_any_file_system() -> Iterator[None]:
    """Lift `check_file_system` for the whole process, to work on a copy that nobody has open."""
    given = os.environ.get(_TRUST)
    os.environ[_TRUST] = "1"
    try:
        yield
    finally:
        if given is None:
            del os.environ[_TRUST]
        else:
            os.environ[_TRUST] = given


def sync_path(path: AnyPath) -> None:
    """Sync a file's contents, or the names in a directory."""
    with disk_errors(path):
        descriptor = _system.open_to_sync(path)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


def flush_drive(folder: Path) -> None:
    """After a sync by SQLite. Apple's build of it leaves the data in the drive's cache."""
    if sys.platform == "darwin":
        sync_path(folder)


def read_bytes(path: Path) -> bytes:
    """For a file that another process may be replacing."""
    with disk_errors(path):
        return when_free(path.read_bytes)


def is_there(path: Path) -> bool:
    """`Path.exists`, which in newer Pythons says no of a path that it may not look at."""
    with suppress(FileNotFoundError, NotADirectoryError), disk_errors(path):
        when_free(path.stat)
        return True
    return False


def names_in(folder: Path) -> list[str]:
    """Empty if the folder is missing. `glob` would say the same of one that it cannot open."""
    with suppress(FileNotFoundError, NotADirectoryError), disk_errors(folder):
        # Only root may enter that one, which is at the top of a disk.
        return [name for name in os.listdir(folder) if name != "lost+found"]
    return []


def paths_under(folder: Path) -> Iterator[Path]:
    """Every file and folder, at any depth. It follows no link."""
    for name in names_in(folder):
        yield (path := folder / name)
        if not path.is_symlink():
            yield from paths_under(path)


def replace(source: AnyPath, destination: AnyPath) -> None:
    with disk_errors(destination):
        _system.check_length(destination)
        when_free(partial(os.replace, source, destination))


def remove_tree(path: Path) -> None:
    """A process that has a queue in it open may make or delete a file meanwhile."""
    while os.path.lexists(path):
        try:
            is_folder = path.is_dir() and not path.is_symlink()
            with disk_errors(path):
                when_free(partial(shutil.rmtree, path) if is_folder else path.unlink)
        except OSError as error:
            if is_busy(error) or error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise


def share(path: AnyPath) -> None:
    """Open `path` to exactly those who may write its folder, if it exists and the caller may.

    The file is not opened, so this keeps the process's locks on a database.
    """
    with suppress(FileNotFoundError), disk_errors(path):
        _share(os.fspath(path), os.path.dirname(path) or ".")


def open_file(path: AnyPath, flags: int) -> int:
    """`os.open`, for a file that `O_CREAT` makes open to those who may write its folder."""
    with disk_errors(path):
        if not flags & os.O_CREAT:
            return _system.open_file(path, flags)
        is_new = not os.path.lexists(path) and _make(Path(path), is_folder=False)
        if not is_new:
            share(path)
        return _system.open_file(path, flags & ~os.O_EXCL if is_new else flags)


def _make(path: Path, *, is_folder: bool) -> bool:
    _system.check_length(path)
    return make_shared(os.fspath(path.parent), path.name, is_folder)


def make_folders(path: AnyPath) -> None:
    """Make a store's directory and its parents, closed to outsiders, with their names on disk."""
    folder = Path(path).absolute()
    check_file_system(folder)
    with disk_errors(folder):
        if any(map(os.path.isfile, (folder, *folder.parents))):
            raise OSError(errno.ENOTDIR, "Name a directory, as this is a file or lies under one")
        _system.check_length(folder)
        make_directories(os.fspath(folder))
    # Also those that were there: whoever made them may have died before the sync.
    device = folder.stat().st_dev
    for parent in folder.resolve().parents:
        if parent.stat().st_dev != device or not _system.may_sync(parent):
            break
        sync_path(parent)


def make_subfolder(path: AnyPath, *, durable: bool = True) -> None:
    """Make a folder inside a store, and its parents, for those who may write the store."""
    folder = Path(path).absolute()
    for each in _missing(folder) or [folder]:
        with disk_errors(each):
            if each.is_dir() or not _make(each, is_folder=True):
                share(each)
        if durable:
            sync_path(each.parent)


def make_folder_like(folder: Path, model: Path) -> None:
    """Make `folder`, or take an empty one, open to the same users as the folder `model`."""
    with disk_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32":
            make_directories(os.fspath(folder))
            return
        folder.mkdir(0o700, exist_ok=True)
    wanted = model.stat()
    # Only root can give a folder away, and some file systems have no owners.
    for owner in (wanted.st_uid, -1):
        with suppress(PermissionError):
            os.chown(folder, owner, wanted.st_gid)
            break
    if folder.stat().st_gid == wanted.st_gid:
        shutil.copystat(model, folder)  # With its access control list.
    else:
        folder.chmod(stat.S_IMODE(wanted.st_mode) & ~(stat.S_IRWXG | stat.S_ISGID))


def copy_file(path: Path, destination: Path) -> None:
    """The copy is open to those who may write its folder, whoever could read the original."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        disk_errors(destination),
        path.open("rb") as source,
        open(open_file(destination, flags), "wb") as target,
    ):
        shutil.copyfileobj(source, target)


def _missing(folder: Path) -> list[Path]:
    """`folder` and its parents, as far as they are not there, from the top down."""
    return [] if os.path.isdir(folder) else [*_missing(folder.parent), folder]


def replace_durably(path: Path, content: bytes, *, draft: Path) -> None:
    """Write `draft`, and rename it. The caller holds a lock that keeps other writers out."""
    with disk_errors(path):
        with open(open_file(draft, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(content)
            file.truncate()
            sync_file(file.fileno())
        replace(draft, path)
    sync_path(path.parent)


def make_if_missing(path: Path, content: bytes = b"", *, in_place: bool = False) -> None:
    """The first of racing processes wins. With `in_place`, btrfs writes over the file's blocks.

    The file is closed before it gets its name, since a close drops the process's locks on it.
    """
    if is_there(path):
        return
    draft = path.with_name(f".{os.urandom(8).hex()}")
    try:
        with disk_errors(path):
            with open(open_file(draft, os.O_WRONLY | os.O_CREAT), "wb") as file:
                if in_place:
                    _write_in_place(file.fileno())
                if content:
                    file.write(content)
                    file.flush()
                    sync_file(file.fileno())
            with suppress(FileExistsError):
                _system.name_if_free(draft, path)
    finally:
        with disk_errors(draft):
            remove(draft)


def is_open_for_writing(path: Path) -> bool:
    """Whether some process has the file open for writing. False where that cannot be known.

    Linux refuses a read lease on such a file, but tells only the file's owner and root.
    """
    if sys.platform == "linux" and not PORTABLE:
        with suppress(OSError), open(path, "rb") as file:
            # A writer that came during the lease would send SIGIO, which ends a process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def record_lock_holder(paths: Iterable[Path]) -> int | None:
    """Another process that holds a POSIX write lock on one of `paths`, if the system tells.

    No file is opened, since closing it would drop this process's own locks on it.
    """
    if sys.platform != "linux" or PORTABLE:
        return None
    files = set()
    for path in paths:
        with suppress(OSError):
            found = path.stat()
            files.add(f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}")
    with suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            _, kind, _, access, pid, file, *_ = line.split()
            if (kind, access) == ("POSIX", "WRITE") and file in files and int(pid) != os.getpid():
                return int(pid)
    return None


def is_on_btrfs(folder: Path) -> bool:
    if sys.platform == "linux" and not PORTABLE:
        descriptor = open_file(folder, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.ioctl(descriptor, _BTRFS_INFO, bytes(_BTRFS_INFO_BYTES))
                return True
        finally:
            os.close(descriptor)
    return False


def _write_in_place(file: int) -> None:
    if sys.platform == "linux" and not PORTABLE:
        with suppress(OSError):  # only btrfs has the flag
            [flags] = _FLAGS.unpack(fcntl.ioctl(file, _GET_FLAGS, bytes(_FLAGS.size)))
            fcntl.ioctl(file, _SET_FLAGS, _FLAGS.pack(flags | _NO_COPY_ON_WRITE))


class Reserve:
    """Space that is set aside in a folder, and given up when the disk is full.

    It is given up by deleting it. Writing over it would not do: on a copy-on-write file system
    that takes new space.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._path = Path(folder, RESERVE)

    def fill(self, size: int) -> bool:
        """Set aside `size` bytes, or as many as fit. Returns whether it has them all."""
        with suppress(FileNotFoundError), disk_errors(self._path):
            if self._path.stat().st_size == size:
                return True
        try:
            descriptor = open_file(self._path, os.O_WRONLY | os.O_CREAT)
        except DiskFull:
            return False
        try:
            held = os.fstat(descriptor).st_size
            step = size - held
            while step > 0:
                try:
                    with disk_errors(self._path):
                        _allocate(descriptor, held, step)
                    held += step
                    step = min(step, size - held)
                except DiskFull:
                    step = step // 2 // _BLOCK * _BLOCK
            with suppress(DiskFull), disk_errors(self._path):
                os.ftruncate(descriptor, min(held, size))
            return held >= size
        finally:
            os.close(descriptor)

    def spend(self) -> bool:
        """Give the space back to the disk. Returns whether there was any."""
        try:
            held = self._path.stat().st_size
            when_free(self._path.unlink)
        except FileNotFoundError:
            return False
        with suppress(DiskFull):
            sync_path(self._path.parent)  # A file system may not reuse the blocks before this.
        return held > 0

    def run(self, step: Callable[[], T], size: int) -> T:
        """Run `step`, on a full disk once more with the reserve's space, and refill it."""
        try:
            try:
                with disk_errors(self._path.parent):
                    return step()
            except DiskFull:
                if not self.spend():
                    raise
            with disk_errors(self._path.parent):
                return step()
        finally:
            self.fill(size)


def _allocate(descriptor: int, offset: int, length: int) -> None:
    if sys.platform == "linux" and not PORTABLE:
        os.posix_fallocate(descriptor, offset, length)
    else:
        with open(descriptor, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(bytes(length))
