"""Files to which several processes append."""

import os
import sys
import tempfile

_APPEND_DATA, _SYNCHRONIZE, _READ_ATTRIBUTES = 0x4, 0x100000, 0x80
_SHARE_ALL, _OPEN_ALWAYS = 7, 4


def open_to_append(path):
    """A descriptor whose writes each go to the end in one step. `O_APPEND` on Windows takes two."""
    if sys.platform != "win32":
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    import _winapi
    import msvcrt

    rights = _APPEND_DATA | _SYNCHRONIZE | _READ_ATTRIBUTES
    handle = _winapi.CreateFile(os.fspath(path), rights, _SHARE_ALL, 0, _OPEN_ALWAYS, 0, 0)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def append(path, line):
    with open(open_to_append(path), "wb") as file:
        file.write(f"{line}\n".encode())


class SharedLog:
    """A temporary file that children write through `descriptor`."""

    def __init__(self):
        made, self._path = tempfile.mkstemp()
        os.close(made)
        self.descriptor = open_to_append(self._path)

    def read(self):
        with open(self._path, "rb") as file:
            return file.read()

    def close(self):
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)
            os.unlink(self._path)
