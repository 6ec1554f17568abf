"""The variables with which libfaketime moves a child's wall clock, and no other clock."""

import glob

from rig import needs


def shifted_by(seconds):
    return _preloaded() | {"FAKETIME": f"{seconds:+.0f}"}


def set_through(file):
    """The clock starts out right, and follows the offset that is written to `file`."""
    variables = _preloaded()
    file.write_text("+0")
    return variables | {"FAKETIME_TIMESTAMP_FILE": str(file), "FAKETIME_NO_CACHE": "1"}


def _preloaded():
    libraries = glob.glob("/usr/lib*/*/faketime/libfaketimeMT.so.1")
    libraries += glob.glob("/usr/lib*/faketime/libfaketimeMT.so.1")
    if not libraries:
        needs.lacking("needs libfaketime")
    return {"LD_PRELOAD": libraries[0], "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
