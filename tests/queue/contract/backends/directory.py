"""The queue in a directory, which keeps the whole contract."""

from contextlib import contextmanager
from functools import partial

import stowq

CALLS = ("sync", "asyncio", "uvloop")
UNSUPPORTED = {}
EXEMPT = {}


@contextmanager
def fresh(request):
    yield partial(stowq.Queue, request.getfixturevalue("tmp_path") / "queue")
