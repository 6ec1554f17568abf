"""Makes a Python under Wine as strict as Windows, which moves no folder that has an open file."""

import _winapi
import os

_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32


def _is_open(path):
    try:
        handle = _winapi.CreateFile(path, _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    except OSError as error:
        return error.winerror == _SHARING_VIOLATION
    _winapi.CloseHandle(handle)
    return False


def _strictly(rename):
    def strict(source, destination):
        for folder, _, names in os.walk(source):
            if any(_is_open(os.path.join(folder, name)) for name in names):
                raise OSError(0, "Access is denied", os.fspath(source), _ACCESS_DENIED)
        rename(source, destination)

    return strict


os.rename, os.replace = _strictly(os.rename), _strictly(os.replace)
