"""Which back end a location names: a path is local, and a URL's scheme picks a module."""

import os
from typing import Any, Literal, Protocol, cast

from stowq._backend.queue import Queue
from stowq._os.fork import load

_BACK_ENDS = dict.fromkeys(("nats", "tls"), "stowq.nats._remote")


class Remote(Protocol):
    """What the module of a remote back end offers."""

    def open_queue(self, url: str, /, **options: Any) -> Queue[Any]:
        """The queue at `url`. It takes the options of `stowq.Queue`."""

    def open_bus(self, url: str, /, **options: Any) -> Any:
        """The storage of the bus at `url`."""

    def open_tasks(self, url: str, /, **options: Any) -> Any:
        """The storage of the tasks at `url`."""

    def kind(self, url: str, /) -> Literal["queue", "bus", "tasks"] | None:
        """What is stored at `url`, or None if nothing is."""

    def queues(self, url: str, /) -> dict[str, str]:
        """The URLs of the queues inside the bus or tasks at `url`, by their relative names."""


def remote(location: str | os.PathLike[str]) -> Remote | None:
    """The back end for a URL, imported now, or None for a path."""
    if not isinstance(location, str) or "://" not in location:
        return None
    scheme = location.partition("://")[0].strip().lower()
    if scheme not in _BACK_ENDS:
        raise ValueError(f"{shown(location)!r} is neither a directory nor a nats:// or tls:// URL")
    return cast(Remote, load(_BACK_ENDS[scheme]))


def shown(location: str | os.PathLike[str]) -> str:
    """`location` with no credentials in it, for a log, an error or a repr."""
    if not isinstance(location, str) or "://" not in location:
        return str(location)
    scheme, _, rest = location.partition("://")
    # Any "@" may end a password, and so may any option's value.
    head, _, tail = rest.rpartition("@")
    if "?" in head and "=" in head.partition("?")[2]:
        return f"{scheme}://..."
    return f"{scheme}://{tail.partition('?')[0]}"
