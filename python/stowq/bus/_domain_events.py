"""`bus.events`: announcements inside one process, routed by their class."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

from stowq._queue.contexts import private_copy
from stowq.bus._arguments import check_handler
from stowq.bus._listeners import Listener, tell, tell_async

E = TypeVar("E")
H = TypeVar("H", bound=Callable[..., object])


class DomainEvents:
    """Nothing is stored or retried: a handler gets each event at most once.

    Each handler runs in a copy of the emitter's context.
    """

    def __init__(self) -> None:
        self._handlers: list[tuple[type[Any], Listener]] = []

    @overload
    def on(self, kind: type[E]) -> Callable[[H], H]: ...
    @overload
    def on(self, kind: type[E], handler: Callable[[E], object]) -> Callable[[E], object]: ...
    def on(self, kind: type[Any], handler: Listener | None = None) -> Any:
        """Call `handler` with each event of class `kind` or a subclass. Also a decorator."""
        if not isinstance(kind, type):
            raise TypeError(f"on takes the events' class, not {kind!r}")
        if handler is None:
            return partial(self.on, kind)
        check_handler(handler)
        self._handlers.append((kind, handler))
        return handler

    def off(self, kind: type[E], handler: Callable[[E], object]) -> None:
        """Undo `on`."""
        try:
            self._handlers.remove((kind, handler))
        except ValueError:
            raise ValueError(f"{handler!r} is not a handler of {kind!r}") from None

    def emit(self, event: object) -> None:
        """Call the handlers in the order of `on`. One that fails is logged.

        An `async def` handler becomes a task of the running loop, or else runs to its end.
        """
        tell(self._handlers_of(event), event, private_copy)

    async def emit_async(self, event: object) -> None:
        """`emit`, awaiting each `async def` handler in its turn."""
        await tell_async(self._handlers_of(event), event, private_copy)

    def _handlers_of(self, event: object) -> list[Listener]:
        if isinstance(event, type):
            raise TypeError(f"emit takes an event, not its class: try {event.__name__}(...)")
        return [handler for kind, handler in self._handlers.copy() if isinstance(event, kind)]
