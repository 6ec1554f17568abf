"""The signals that ask a process to stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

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
