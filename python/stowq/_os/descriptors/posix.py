"""Descriptors that can be waited on: here, any."""

import os
import resource
import select
import selectors
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

assert sys.platform != "win32"

HEEDS_CHANGES = True
"""Whether a selector that is asleep notices a new descriptor."""
MOST = 65_536
"""Enough for any directory, and a number that every system can give."""

close, duplicate = os.close, os.dup


def limit() -> int:
    """What `ulimit -n` says."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST if soft == resource.RLIM_INFINITY else soft


def allow(needed: int) -> None:
    """Raise the limit if it is below `needed`, but not far: `select` fails above 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        # macOS refuses a limit that its hard limit seems to allow, so there is a second try.
        for wanted in (max(2 * needed, 1024), needed):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
                return


def count_open() -> int:
    with suppress(OSError):
        return len(os.listdir("/dev/fd"))
    return 0


def read(descriptor: int, most: int) -> bytes:
    return os.read(descriptor, most)


def write(descriptor: int, data: bytes) -> int:
    return os.write(descriptor, data)


def pipe() -> tuple[int, int]:
    """The end to read and the end to write. Neither blocks."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def pollable(file: int) -> AbstractContextManager[int]:
    """A descriptor that gives what the file, pipe or terminal `file` gives."""
    return nullcontext(file)


def poll(descriptors: Iterable[int], seconds: float) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(seconds * 1000)]


def new_selector() -> selectors.BaseSelector:
    return selectors.DefaultSelector()
