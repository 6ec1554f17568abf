"""Calls of listeners, `def` or `async def`. One that fails is logged, and harms no other."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from typing import Any

from stowq._queue.contexts import await_in
from stowq._reports import exc_info

log = logging.getLogger("stowq.bus")

Listener = Callable[[Any], object]

# A loop keeps only weak references to its tasks.
_unfinished: set[object] = set()


def tell(listeners: Iterable[Listener], news: object, new_context: Callable[[], Context]) -> None:
    """An `async def` listener becomes a task of the running loop, or else runs to its end."""
    for listener in listeners:
        new_context().run(_tell_one, listener, news)


async def tell_async(
    listeners: Iterable[Listener], news: object, new_context: Callable[[], Context]
) -> None:
    for listener in listeners:
        context = new_context()
        if (rest := context.run(_begin, listener, news)) is not None:
            await await_in(context, _finish(listener, rest))


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", function))


def _log_failure(listener: Listener, error: Exception) -> None:
    log.error("the listener %s failed", name_of(listener), exc_info=exc_info(error))


def _tell_one(listener: Listener, news: object) -> None:
    if (rest := _begin(listener, news)) is not None:
        import asyncio

        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            loop = None
        if loop is None:
            asyncio.run(_finish(listener, rest))
        else:
            task = loop.create_task(_finish(listener, rest))
            _unfinished.add(task)
            task.add_done_callback(_unfinished.discard)


def _begin(listener: Listener, news: object) -> Awaitable[object] | None:
    try:
        result = listener(news)
    except Exception as error:
        _log_failure(listener, error)
        return None
    return result if inspect.isawaitable(result) else None


async def _finish(listener: Listener, rest: Awaitable[object]) -> None:
    try:
        await rest
    except Exception as error:
        _log_failure(listener, error)
