"""The signals that ask a process to stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

if sys.platform == "win32":
    # Ctrl-Break is the only one that a program can send to just one other.
    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK)
else:
    STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def on_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` with the number of each SIGTERM or Ctrl-C during the block.

    Python runs handlers only on the main thread, so on another this does nothing.
    """
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                earlier = signal.signal(number, lambda number, _: handler(number))
                restore.callback(signal.signal, number, earlier or signal.SIG_DFL)
        yield


def keep_stop_signals(handler: Callable[[], object]) -> None:
    """Call `handler` at each stop signal for the life of this process, but not in its forks."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: handler())
    if sys.platform == "win32":
        return
    owner, forking = os.getpid(), threading.local()

    # Blocked across the fork, or one that came before the child had its handlers would be lost.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        if os.getppid() == owner:  # Further down, the handlers are the fork's own.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
