"""The life of a handle on a queue: opened in each process, and closed or left behind."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

from stowq._errors import Closed, Error
from stowq._os.fork import at_exit
from stowq._queue.closing import Closing
from stowq._queue.codec import Values
from stowq.nats import _loop
from stowq.nats._address import Address
from stowq.nats._link import PATIENCE, log
from stowq.nats._session import Session

R = TypeVar("R")

_handles: weakref.WeakSet[Handle] = weakref.WeakSet()


class Handle(Closing):
    @classmethod
    def _at(
        cls,
        address: Address,
        type: Any = Any,
        codec: Any = "msgpack",
        write_buffer: int = 0,
        *,
        create: bool = False,
        groups: Sequence[str] = (),
    ) -> Self:
        self = cls.__new__(cls)
        self._prepare_handle(address, type, codec, write_buffer)
        self._session.get(partial(self._open, create=create, groups=groups))
        return self

    def close(self) -> None:
        """Commit, and close this handle and its readers."""
        self._closed = True
        if opened := self._session.peek():
            opened[0].finish(opened[1].close())

    @property
    def path(self) -> str:
        """The URL, without its credentials and options."""
        return str(self._address)

    @property
    def closed(self) -> bool:
        return self._closed

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        if opened := self._session.peek():
            await opened[0].run_async(opened[1].close(), shielded=True)

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        """A child process that is handed a queue connects again, with the same credentials."""
        return self._at, (self._address, *self._arguments, self._write_buffer)

    def __repr__(self) -> str:
        return f"<stowq.nats.Queue {self.path!r}{' closed' if self.closed else ''}>"

    def _call(self, work: Callable[[Session], Coroutine[Any, Any, R]]) -> R:
        loop, session = self._live()
        return loop.run(work(session))

    def _live(self) -> tuple[_loop.Loop, Session]:
        if self._closed:
            raise Closed(f"the queue {self.path} is closed")
        return self._session.get(self._open)

    def _prepare_handle(self, address: Address, type: Any, codec: Any, write_buffer: int) -> None:
        self._address = address
        self._values = Values(codec, type)
        self._arguments = (type, codec)
        self._write_buffer = write_buffer
        self._closed = False
        self._session = _loop.PerProcess[tuple[_loop.Loop, Session]]()

    def _open(
        self,
        loop: _loop.Loop,
        options: Mapping[str, int | None] | None = None,
        create: bool = False,
        groups: Sequence[str] = (),
    ) -> tuple[_loop.Loop, Session]:
        session = loop.run(Session.open(self._address, options or {}, create, groups))
        weakref.finalize(self, loop.start, partial(_close_abandoned, session)).atexit = False
        _handles.add(self)
        return loop, session


async def _close_abandoned(session: Session) -> None:
    if session.closed:
        return
    try:
        await session.close()
    except Error as error:
        log.warning("%s was never closed, and closing it failed: %s", session.site.address, error)


@at_exit
def _commit_at_exit() -> None:
    with ExitStack() as commits:  # One that fails does not keep the others from theirs.
        for queue in list(_handles):
            if (opened := queue._session.peek()) and opened[1].appended and not queue.closed:
                commits.callback(queue._call, lambda session: session.store((), PATIENCE))
