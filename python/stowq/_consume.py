"""The worker loop: ack on a return, and on an exception log, nack and go on.

Each message is handled in its own copy of the caller's context.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

from stowq._contexts import await_in, private_copy
from stowq._errors import Closed, Corrupt, LeaseLost
from stowq._native import Message
from stowq._reports import exc_info

T = TypeVar("T")

_CANNOT_AWAIT = "consume cannot await an `async def` handler: use consume_async"

_log = logging.getLogger("stowq")


class _Handling:
    """Goes around `with message`, so that only a fault of the queue itself gets out."""

    def __init__(self, message: Message[Any]) -> None:
        self._message = message
        self._failure: Exception | None = None

    def failed(self, error: Exception) -> None:
        self._failure, message = error, self._message
        template = "message %d failed at attempt %d"
        _log.error(template, message.position, message.attempt, exc_info=exc_info(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is self._failure:
            return True
        if lost := isinstance(error, LeaseLost | Closed):
            _log.warning("message %d was handled, but not acked: %s", self._message.position, error)
        return lost


def _check(handler: object) -> None:
    if not callable(handler):
        raise TypeError(f"handler must be a function, not {type(handler).__name__}")


def _refuse_unrun(result: object, message: Message[Any]) -> TypeError | None:
    """Gives the message back if the handler's body has yet to run, since an ack would lose it."""
    if inspect.iscoroutine(result):
        result.close()
        advice = _CANNOT_AWAIT
    elif inspect.isgenerator(result) or inspect.isasyncgen(result):
        advice = "the handler is a generator, so calling it runs nothing: remove its `yield`"
    else:
        return None
    message.release()
    return TypeError(advice)


def consume(reader: Iterable[Message[T]], handler: Callable[[Message[T]], object]) -> None:
    _check(handler)
    if inspect.iscoroutinefunction(handler):
        raise TypeError(_CANNOT_AWAIT)
    while True:
        try:
            for message in reader:
                misuse, context = None, private_copy()
                with _Handling(message) as handling, message:
                    try:
                        if (result := context.run(handler, message)) is not None:
                            misuse = _refuse_unrun(result, message)
                    except Exception as error:
                        context.run(handling.failed, error)
                        raise
                if misuse:
                    raise misuse
            return
        except Corrupt as damage:
            _go_past(damage)


async def consume_async(
    reader: AsyncIterable[Message[T]], handler: Callable[[Message[T]], Awaitable[object]]
) -> None:
    _check(handler)
    while True:
        try:
            async for message in reader:
                misuse, context = None, private_copy()
                with _Handling(message) as handling:
                    async with message:
                        try:
                            if inspect.isawaitable(result := context.run(handler, message)):
                                await await_in(context, result)
                            else:
                                misuse = _refuse_unrun(result, message)
                        except Exception as error:
                            context.run(handling.failed, error)
                            raise
                if misuse:
                    raise misuse
            return
        except Corrupt as damage:
            _go_past(damage)


def _go_past(damage: Corrupt) -> None:
    """Damaged messages have become dead letters. Other damage needs a repair."""
    if not damage.positions:
        raise damage
    _log.error("%s", damage)
