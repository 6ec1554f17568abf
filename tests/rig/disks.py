"""Small file systems of a test's own, which can really fill up or lose power."""

import errno
import os
import subprocess
import threading
from contextlib import contextmanager

from rig import needs

_BLOCK = 4096


def _run(program, *args):
    done = subprocess.run([needs.program(program), *args], capture_output=True, text=True)
    assert done.returncode == 0, f"{program}: {done.stderr}"


@contextmanager
def tmpfs(point, size):
    needs.root()
    point.mkdir()
    _run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", point)
    try:
        yield point
    finally:
        _run("umount", "--lazy", point)


def settle(point):
    """Write back and commit all that is pending at `point`, so that its free space is exact."""
    _run("sync", "--file-system", point)


def free_space(point):
    """The bytes that are free at `point`."""
    settle(point)
    usage = os.statvfs(point)
    return usage.f_bavail * usage.f_frsize


def _append_until_full(file, sizes=(256 * _BLOCK, 16 * _BLOCK, _BLOCK)):
    for size in sizes:
        try:
            while True:
                file.write(bytes(size))
        except OSError as error:
            assert error.errno == errno.ENOSPC


def fill_up(point):
    """Give all free space at `point` to one file, and return that file. It may be called again."""
    assert point.is_mount()
    ballast = point / "ballast"
    with open(ballast, "ab", buffering=0) as file:
        # A commit releases what was deleted, and what pending writes had set aside.
        size = None
        while size != file.tell():
            size = file.tell()
            settle(point)
            _append_until_full(file)
    return ballast


@contextmanager
def keeping_full(point):
    """Meanwhile the file of `fill_up` takes whatever comes free, as a busy log would."""
    over = threading.Event()

    def take():
        with open(point / "ballast", "ab", buffering=0) as file:
            while not over.wait(0.005):
                _append_until_full(file, sizes=[_BLOCK])

    thread = threading.Thread(target=take)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


class _Image:
    """A file system on a loop device, mounted at `point` during a `with`."""

    def __init__(self, directory, size, *, make, options):
        needs.root()
        self.point = directory / "disk"
        self._image = directory / "disk.img"
        self._options = options
        self.point.mkdir()
        self._image.touch()
        os.truncate(self._image, size)
        _run(*make, self._image)

    def _mount(self):
        _run("mount", "-o", f"loop,{self._options}", self._image, self.point)

    def __enter__(self):
        self._mount()
        return self

    def __exit__(self, *exc_info):
        if self.point.is_mount():
            _run("umount", "--lazy", self.point)
        self._image.unlink()


class Ext4(_Image):
    """An ext4 image with no blocks reserved for root."""

    def __init__(self, directory, size):
        eager = "lazy_itable_init=0,lazy_journal_init=0"
        make = ("mkfs.ext4", "-q", "-b", str(_BLOCK), "-m", "0", "-E", eager)
        # No timed commits, and no help for programs that rename a file before syncing it.
        super().__init__(directory, size, make=make, options="commit=300,noauto_da_alloc")

    def cut_power(self):
        """Go on with only what has reached the device. No process may have a file open."""
        # The kernel may be writing back; two equal reads are the device at one instant.
        previous, device = None, self._image.read_bytes()
        while device != previous:
            previous, device = device, self._image.read_bytes()
        _run("umount", self.point)
        self._image.unlink()
        self._image.write_bytes(device)
        self._mount()


class Btrfs(_Image):
    """A btrfs image, on which writing over a file needs new space. Metadata takes up to 30 MB."""

    SMALLEST = 48 << 20

    def __init__(self, directory, size=SMALLEST):
        make = ("mkfs.btrfs", "-q", "--data", "single", "--metadata", "single")
        # Otherwise small files go into the metadata, and still fit on a full disk.
        super().__init__(directory, size, make=make, options="max_inline=0")
