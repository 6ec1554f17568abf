"""`Line`: the queues in which jobs of one task wait for its limit, the most urgent first.

Within a queue the core picks the job, and among its own queues a worker does. The line is for
workers that serve different queues, and cannot see each other's jobs.
"""

from collections.abc import Container

import msgspec

from stowq._os.files import write_at
from stowq.tasks._store.limits.files import opened, read_all

# How long a start is kept for a queue that is ahead. Its workers may be busy, stopped or gone.
GRACE_SECONDS = 0.05


class _Place(msgspec.Struct, array_like=True):
    queue: str
    priority: int
    kept_until: float = 0
    """The Unix time until which a start is kept for it, if one is."""


_decode = msgspec.json.Decoder(list[_Place]).decode


class Line:
    """The caller holds the task's lock. Nothing is written unless the line changes."""

    def __init__(self, path: str) -> None:
        self._path = path
        with opened(path) as file:
            self._stored = read_all(file)
        try:
            self._places = _decode(self._stored or b"[]")
        except msgspec.DecodeError:  # It is never synced.
            self._places = []

    @property
    def is_empty(self) -> bool:
        return not self._places

    def join(self, queue: str, priority: int) -> None:
        """Wait behind those of the same priority, or keep the place that the queue has."""
        self._place_of(queue, priority).kept_until = 0
        self._store()

    def give_way(self, queue: str, priority: int, own: Container[str], now: float) -> float:
        """A start is free: the time until which it is kept for a queue that is ahead, or 0.

        The caller has already chosen among its `own` queues.
        """
        if all(place.queue in own for place in self._places):
            return 0
        until, mine = 0.0, self._place_of(queue, priority)
        for place in self._places[: self._places.index(mine)]:
            if place.queue not in own:
                place.kept_until = place.kept_until or now + GRACE_SECONDS
                if now < place.kept_until <= now + GRACE_SECONDS:
                    until = max(until, place.kept_until)
                else:
                    self._places.remove(place)
        self._store()
        return until

    def leave(self, queue: str) -> None:
        """The queue has had its start."""
        self._places = [_Place(it.queue, it.priority) for it in self._places if it.queue != queue]
        self._store()

    def _place_of(self, queue: str, priority: int) -> _Place:
        for place in self._places:
            if place.queue == queue and place.priority == priority:
                return place
        others = [place for place in self._places if place.queue != queue]
        place = _Place(queue, priority)
        self._places = sorted([*others, place], key=lambda it: -it.priority)
        return place

    def _store(self) -> None:
        # Padded, so that one write replaces it all.
        if (content := msgspec.json.encode(self._places).ljust(len(self._stored))) != self._stored:
            with opened(self._path) as file:
                write_at(file, content, 0)
            self._stored = content
