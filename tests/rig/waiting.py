"""Waiting for a condition with a deadline, never for a fixed time."""

import asyncio
import sys
import time

# Generous, because it is only ever spent by a failing test and the machine may be busy.
DEADLINE = 60 if sys.platform == "win32" else 30
_POLL = 0.005


def eventually(condition, *, timeout=DEADLINE, what=None):
    """Call `condition` until it returns something true, and return that."""
    end = time.monotonic() + timeout
    while not (result := condition()):
        _fail_after(end, condition, timeout, what)
        time.sleep(_POLL)
    return result


async def eventually_async(condition, *, timeout=DEADLINE, what=None):
    """`eventually` that lets the event loop run. `condition` is a plain function."""
    end = time.monotonic() + timeout
    while not (result := condition()):
        _fail_after(end, condition, timeout, what)
        await asyncio.sleep(_POLL)
    return result


def _fail_after(end, condition, timeout, what):
    __tracebackhide__ = True
    if time.monotonic() > end:
        raise AssertionError(f"still waiting after {timeout} s for {what or condition}")
