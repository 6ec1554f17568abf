"""Calling listeners, `def` or `async def`: `bus.events`, and the monitor's."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, TypeVar, overload

from stowq._os.fork import load
from stowq._queue.contexts import await_in, clean_context, private_copy
from stowq._reports import exc_info
from stowq.bus._arguments import check_handler

E = TypeVar("E")
H = TypeVar("H", bound=Callable[..., object])
Listener = Callable[[Any], object]

log = logging.getLogger("stowq.bus")

in_handler: ContextVar[bool] = ContextVar("in_handler", default=False)
"""True in a subscriber's handler, which a stopping bus waits for."""
# A loop keeps only weak references to its tasks.
_unfinished: set[object] = set()


class DomainEvents:
    """`bus.events`: passes objects to handlers inside one process, by their class.

    Nothing is stored or retried. Each handler runs in a copy of the emitter's context.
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
        """Undo `on`. Raises `ValueError` if `handler` is not one of `kind`."""
        try:
            self._handlers.remove((kind, handler))
        except ValueError:
            raise ValueError(f"{handler!r} is not a handler of {kind!r}") from None

    def emit(self, event: object) -> None:
        """Call the handlers in the order of `on`. One that fails is logged.

        An `async def` handler becomes a task of the running loop, or else runs to its end.
        """
        call_listeners(self._handlers_of(event), event, private_copy)

    async def emit_async(self, event: object) -> None:
        """`emit`, awaiting each `async def` handler in its turn."""
        for handler in self._handlers_of(event):
            context = private_copy()
            if (rest := context.run(_begin, handler, event)) is not None:
                await await_in(context, _finish(handler, rest))

    def _handlers_of(self, event: object) -> list[Listener]:
        if isinstance(event, type):
            raise TypeError(f"emit takes an event, not its class: try {event.__name__}(...)")
        return [handler for kind, handler in self._handlers.copy() if isinstance(event, kind)]


def handler_context() -> Context:
    """A context with none of the program's variables, which still knows if it is a handler's."""
    context = clean_context()
    context.run(in_handler.set, in_handler.get())
    return context


def call_listeners(
    listeners: Iterable[Listener], argument: object, new_context: Callable[[], Context]
) -> None:
    """An `async def` listener becomes a task of the running loop, or else runs to its end."""
    for listener in listeners:
        new_context().run(_call, listener, argument)


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", function))


def _log_failure(listener: Listener, error: Exception) -> None:
    log.error("the listener %s failed", name_of(listener), exc_info=exc_info(error))


def _call(listener: Listener, argument: object) -> None:
    if (rest := _begin(listener, argument)) is not None:
        asyncio = load("asyncio")
        if (loop := asyncio._get_running_loop()) is None:
            asyncio.run(_finish(listener, rest))
        else:
            task = loop.create_task(_finish(listener, rest))
            _unfinished.add(task)
            task.add_done_callback(_unfinished.discard)


def _begin(listener: Listener, argument: object) -> Awaitable[object] | None:
    try:
        result = listener(argument)
    except Exception as error:
        _log_failure(listener, error)
        return None
    return result if inspect.isawaitable(result) else None


async def _finish(listener: Listener, rest: Awaitable[object]) -> None:
    try:
        await rest
    except Exception as error:
        _log_failure(listener, error)
