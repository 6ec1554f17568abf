"""The queue in a directory, which keeps the whole contract."""

from contextlib import contextmanager
from functools import partial

import stowq
from rig.systems import LOOPS

CALLS = ("sync", *LOOPS)
UNSUPPORTED = {}
EXEMPT = {}


@contextmanager
def fresh(request):
    yield partial(stowq.Queue, request.getfixturevalue("tmp_path") / "queue")
