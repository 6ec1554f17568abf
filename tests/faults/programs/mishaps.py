"""What an application may do to its own process, again and again, while stowq works in it.

The variable MISHAP chooses one. Each use of the store that it makes is noted in the file `uses`,
once when it begins and once when it has ended.
"""

import atexit
import os
import random
import signal
import threading
import time
import warnings
from pathlib import Path

import workload

import stowq

# So many children outlive their parent, with whatever they have inherited.
LINGERING = 3


def start(send):
    """A use calls `send` with a message of no account. Without `send` it only notes itself,
    as a greenlet does, since its message would end the wait that it must run beside.
    """
    if name := os.environ.get("MISHAP"):
        notes = os.open(Path(os.environ["NOTES"], "uses"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

        def use():
            os.write(notes, b"(")
            try:
                if send and name != "greenlets" and (error := send({-1: workload.body(-1, 8)})[1]):
                    raise error
            except (RuntimeError, stowq.Closed):  # A call in a signal handler may be refused.
                if name != "signals":
                    raise
            os.write(notes, b")")

        _MISHAPS[name](use)


def _forks(use):
    def fork_for_ever():
        for count in range(1_000_000):
            if Path(os.environ["NOTES"], "calm").exists():
                return
            time.sleep(random.uniform(0, 0.05))
            if (child := os.fork()) == 0:
                try:
                    os.nice(1)  # The test knows the children by this.
                    use()
                    if count < LINGERING:
                        time.sleep(600)
                finally:
                    os._exit(0)
            if count >= LINGERING:
                os.waitpid(child, 0)

    warnings.simplefilter("ignore", DeprecationWarning)
    threading.Thread(target=fork_for_ever, daemon=True).start()


def _signals(use):
    def handle(*_):
        use()
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01))

    signal.signal(signal.SIGALRM, handle)
    atexit.register(signal.signal, signal.SIGALRM, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_REAL, 0.001)


def _greenlets(use):
    import gevent

    def tick():
        while True:
            gevent.sleep(0.02)
            use()

    gevent.spawn(tick)


_MISHAPS = {"forks": _forks, "signals": _signals, "greenlets": _greenlets}
