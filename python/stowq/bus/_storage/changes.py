"""One watch of the catalog for a whole bus, which tells only those whose own topic has changed.

With a watch for each member, making one topic would cost each of them a thread and a reading of
all the settings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stowq._backend.bus import Catalog
from stowq._errors import Error
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex
from stowq._os.threads import Scheduler

_UNKNOWN = object()


@dataclass(eq=False)
class _Listener:
    topic: str
    changed: Callable[[], None]
    seen: object = _UNKNOWN


class TopicChanges:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lock = Mutex()
        self._scheduler = Scheduler("stowq-settings")
        self._forget_listeners()
        after_fork(self._forget_listeners)

    def _forget_listeners(self) -> None:
        self._listeners: set[_Listener] = set()
        self._stop_watching: Callable[[], None] | None = None
        self._is_planned = False

    def watch(self, topic: str, changed: Callable[[], None]) -> Callable[[], None]:
        """As `Catalog.watch`, for the settings of one topic."""
        listener = _Listener(topic, changed)
        with self._lock:
            self._stop_watching = self._stop_watching or self._catalog.watch(self._plan)
            self._listeners.add(listener)
        return partial(self._stop, listener)

    def _stop(self, listener: _Listener) -> None:
        with self._lock:
            self._listeners.discard(listener)
            if not self._listeners and (stop := self._stop_watching):
                self._stop_watching = None
                stop()

    def _plan(self) -> None:
        if not self._is_planned:
            self._is_planned = True
            self._scheduler.later(0, self._compare)

    def _compare(self) -> None:
        self._is_planned = False
        if not (listeners := self._listeners.copy()):
            return
        try:
            stored = self._catalog.topics()
        except (Error, OSError):
            stored = None  # Each then looks for itself, and tries again.
        for listener in listeners:
            settings = _UNKNOWN if stored is None else stored.get(listener.topic)
            if settings is _UNKNOWN or settings != listener.seen:
                listener.seen = settings
                listener.changed()
