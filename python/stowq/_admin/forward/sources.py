"""The queues of a directory that are to be forwarded, as they come and go."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic
from typing import Any

from stowq._admin.store import DEFAULT_GROUP, Store
from stowq._backend.queue import Reader
from stowq._errors import NotFound, Unsupported
from stowq._native import Retry

OWN_GROUP = "forward"
_LOOK_EVERY = 1
# Neither an outage nor any number of kills may make a dead letter.
_FOR_EVER = Retry(attempts=None)


class Sources:
    """A reader on each queue of `store`, or on those of the topic or stream `wanted`."""

    def __init__(self, store: Store, wanted: str | None, group: str | None) -> None:
        if store.kind == "tasks":
            raise Unsupported(
                "jobs cannot be forwarded, since their ids and results belong to the directory: "
                "finish them with `stowq worker --burst`"
            )
        store.names(wanted)  # a mistyped name is an error at the start
        self._readers: dict[str, Reader[Any]] = {}
        self._look_at = 0.0
        self._store = store
        self._wanted = wanted
        self._group = group

    def open_readers(self) -> list[tuple[str, Reader[Any]]]:
        """The store closes the reader of a queue that it finds deleted."""
        return [(name, reader) for name, reader in self._readers.items() if not reader.closed]

    def follow(self) -> None:
        """Read the queues that are there now, if it is time to look."""
        if monotonic() < self._look_at:
            return
        self._store.refresh()
        self._readers, names = dict(self.open_readers()), []
        with suppress(NotFound):  # the stream has been deleted, and may be made again
            names = self._store.names(self._wanted)
        for name in names:
            if name not in self._readers:
                try:
                    with self._store.unless_deleted(name):
                        self._readers[name] = self._open(name)
                except NotFound:
                    # A topic names its partitions before it has made them, or its groups.
                    if not self._look_at or self._store.kind == "queue":
                        raise
        self._look_at = monotonic() + _LOOK_EVERY

    def are_busy(self) -> bool:
        """A killed forwarder's messages take a moment to come back."""
        return any(
            self._store.queue(name).stats(reader.group).in_flight
            for name, reader in self.open_readers()
        )

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _open(self, name: str) -> Reader[Any]:
        queue, group = self._store.queue(name), self._group
        if group is None and self._store.kind != "queue":
            queue.add_group(group := OWN_GROUP)
        return queue.reader(group or DEFAULT_GROUP, retry=_FOR_EVER)
