"""Work that must be done when the process ends normally."""

import atexit
import os
import sys
from collections.abc import Callable


def at_exit(hook: Callable[[], None]) -> Callable[[], None]:
    """`atexit.register`, also for a child that `multiprocessing` forks. `hook` may run twice."""
    atexit.register(hook)
    _add_finalizer(hook)
    _add_after_fork(hook)  # A fork server's child imports the program before it starts.
    os.register_at_fork(after_in_child=lambda: _add_after_fork(hook))
    return hook


def _add_finalizer(hook: Callable[[], None]) -> None:
    """Such a child skips `atexit`, but runs these. The module is slow to import, and it has it."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, hook, exitpriority=-1)


def _add_after_fork(hook: Callable[[], None]) -> None:
    """The child is about to clear its finalizers, and then runs what is registered here."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(hook, _add_finalizer)
