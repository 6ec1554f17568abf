"""An event between processes: one notifies a key, and those who listen for it are called back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

from stowq._native import SharedEvent as Counters
from stowq._native import is_under_gevent
from stowq._os.files import make_if_missing, share
from stowq._os.fork import after_fork, load
from stowq._os.locks import Mutex
from stowq._os.threads import attempt, start_thread

# The thread outlasts its last listener by this long, since another often follows at once.
_LINGER = 1


@dataclass(slots=True)
class _Backstop:
    key: int
    every: float
    due: float


class SharedEvent:
    """Keys are numbers from zero up. Two may share a counter, so a call back can be needless.

    The file `path` is made if it is missing, which may raise `DiskFull`. It is mapped: on a full
    btrfs a notifier takes space from a file `reserve` beside it, or else waits for some.
    """

    def __init__(self, path: Path) -> None:
        make_if_missing(path, bytes(Counters.BYTES), in_place=True)
        share(path)
        self._event = Counters(str(path))
        self._mutex = Mutex()
        self._forget_listeners()
        after_fork(self._forget_listeners)

    def _forget_listeners(self) -> None:
        self._listeners: dict[int, dict[object, Callable[[], object]]] = {}
        self._backstops: dict[object, _Backstop] = {}
        self._has_thread = False
        self._needed_until = 0.0

    def notify(self, keys: Iterable[int]) -> None:
        """It never waits, and makes a system call only if some process is listening."""
        self._event.notify(list(keys))

    def count(self, key: int) -> int:
        """A number that changes whenever `key` is notified. Reading it is one load."""
        return self._event.count(key)

    def listen(
        self, key: int, callback: Callable[[], object], *, backstop: float | None = None
    ) -> Callable[[], None]:
        """From now on call `callback`, which must not block, on a thread at each notification.

        It is also called about every `backstop` seconds, since a notifier may die too soon.
        Returns the function that ends this. A forked child hears nothing until it listens itself.
        """
        key, token = key % Counters.KEYS, object()
        self._event.count(key)  # In a forked child this maps the file, before word can be missed.
        with self._mutex:
            if not self._has_thread:
                start_thread("stowq-events", self._run)
                self._has_thread = True
            self._listeners.setdefault(key, {})[token] = callback
            if backstop is not None:
                self._backstops[token] = _Backstop(key, backstop, monotonic() + backstop)
        return partial(self._stop_listening, key, token)

    def retire(self) -> None:
        """End the thread now if nobody listens. While it lingers, it keeps a descriptor open."""
        self._needed_until = 0
        if self._has_thread and not self._listeners:
            self.notify([0])

    def _stop_listening(self, key: int, token: object) -> None:
        with self._mutex:
            self._needed_until = monotonic() + _LINGER
            self._backstops.pop(token, None)
            listeners = self._listeners.get(key, {})
            if listeners.pop(token, None) and not listeners:
                del self._listeners[key]

    def _run(self) -> None:
        wait = partial(self._event.wait, _LINGER)
        if not is_under_gevent():
            return self._call_listeners(wait)
        # This thread is a greenlet, so a real one sleeps for it.
        pool = load("gevent.threadpool").ThreadPool(1, idle_task_timeout=_LINGER)
        self._call_listeners(partial(pool.apply, wait))
        pool.kill()

    def _call_listeners(self, wait: Callable[[], list[int]]) -> None:
        while True:
            keys = wait()
            with self._mutex:
                if not self._listeners and monotonic() > self._needed_until:
                    self._has_thread = False
                    return
                for backstop in self._backstops.values():
                    if monotonic() >= backstop.due:
                        backstop.due = monotonic() + backstop.every
                        keys.append(backstop.key)
                due = [self._listeners[key].copy() for key in self._listeners.keys() & keys]
            for listeners in due:
                for callback in listeners.values():
                    attempt(callback)
