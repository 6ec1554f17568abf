"""A file system that ignores case and keeps it, as those of macOS and Windows do.

Few Linux kernels have one, so there this file serves one through FUSE, on top of a plain folder.

An open that races a rename must find the old file or the new one. libfuse opens by path, so three
things see to that: one thread, hidden files that stay, and libfuse 3, which has the kernel look the
name up again. The kernel does so once, so one open outlasts one rename.
"""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from rig import needs
from rig.waiting import eventually

_STATUS = ("mode", "nlink", "uid", "gid", "size")
_USAGE = ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "namemax")


@contextmanager
def folder(directory, children):
    """An empty folder in `directory` that ignores case. On Linux stowq must be told to trust it."""
    (point := directory / "caseless").mkdir()
    if (directory / "CASELESS").exists():
        yield point
        return
    needs.root()
    needs.module("mfusepy")
    (behind := directory / "behind").mkdir()
    (hidden := directory / "hidden").mkdir()
    server = children.python(_serve, behind, hidden, point)
    eventually(lambda: point.is_mount() or not server.alive)
    assert point.is_mount(), server.stderr
    try:
        yield point
    finally:
        subprocess.run([needs.program("umount"), "--lazy", point], check=True)


def _serve(behind, hidden, point):
    os.environ["FUSE_LIBRARY_NAME"] = "fuse3"
    import mfusepy

    def is_hidden(path):
        """libfuse gives such a name to a file that is replaced or deleted while it is open."""
        return Path(path).name.startswith(".fuse_hidden")

    def real(path):
        if is_hidden(path):
            return Path(hidden, Path(path).name)
        found = Path(behind)
        for part in Path(path).parts[1:]:
            found /= next((it for it in os.listdir(found) if it.lower() == part.lower()), part)
        return found

    def by_path(call):
        return lambda _, path, *args: call(real(path), *args)

    def by_paths(call):
        return lambda _, *paths: call(*map(real, paths))

    class Caseless(mfusepy.Operations):
        use_ns = True
        chmod, chown, mkdir, open = map(by_path, (os.chmod, os.chown, os.mkdir, os.open))
        rmdir = by_path(os.rmdir)
        rename = by_paths(os.rename)
        link = by_paths(lambda new, old: os.link(old, new))

        def unlink(self, path):
            if not is_hidden(path):
                os.unlink(real(path))

        def getattr(self, path, fh=None):
            status = os.lstat(real(path)) if fh is None else os.fstat(fh)
            fields = {f"st_{name}": getattr(status, f"st_{name}") for name in _STATUS}
            return fields | {"st_mtime": status.st_mtime_ns}

        def statfs(self, path):
            return {f"f_{name}": getattr(os.statvfs(behind), f"f_{name}") for name in _USAGE}

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(real(path))]

        def create(self, path, mode, flags):
            return os.open(real(path), flags, mode)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            return os.pwrite(fh, data, offset)

        def truncate(self, path, length, fh=None):
            os.truncate(real(path) if fh is None else fh, length)

        def utimens(self, path, times=None):
            os.utime(real(path), ns=times)

        def release(self, path, fh):
            os.close(fh)

    uncached = {"entry_timeout": 0, "attr_timeout": 0, "negative_timeout": 0}
    mfusepy.FUSE(Caseless(), point, foreground=True, nothreads=True, **uncached)
