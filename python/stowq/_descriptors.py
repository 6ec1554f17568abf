"""How many files this process may have open."""

from __future__ import annotations

import resource
from contextlib import suppress

# Enough for any directory, and a number that every system can give.
_MOST = 65_536


def limit() -> int:
    """What `ulimit -n` says."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if soft == resource.RLIM_INFINITY else soft


def raise_limit() -> None:
    """Take as many as the system allows. Only for a process that is stowq's own."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = _MOST if hard == resource.RLIM_INFINITY else min(hard, _MOST)
    if limit() < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
