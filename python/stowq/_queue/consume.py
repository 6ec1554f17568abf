"""The worker loop: ack on a return, and on an exception log, nack and go on.

Each message is handled in its own copy of the caller's context. A lack of disk space or descriptors
is waited out, since the caller could not settle the message that was in hand.
"""

from __future__ import annotations

import errno
import inspect
import logging
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

from stowq._errors import Closed, Corrupt, DiskFull, LeaseLost, StorageError
from stowq._native import Message
from stowq._os.fork import no_fork
from stowq._queue.contexts import await_in, private_copy
from stowq._reports import exc_info

T = TypeVar("T")

_CANNOT_AWAIT = "consume cannot await an `async def` handler: use consume_async"
_PAUSE = 0.1
_SECONDS_BETWEEN_WARNINGS = 60

_log = logging.getLogger("stowq")


class _Shortages:
    def __init__(self) -> None:
        self._next_warning = time.monotonic()

    def may_pass(self, error: BaseException | None) -> bool:
        """Whether `error` is one to wait out. If so, it is logged now and then."""
        lacks_files = isinstance(error, StorageError) and error.errno in (
            errno.EMFILE,
            errno.ENFILE,
        )
        if not (lacks_files or isinstance(error, DiskFull)):
            return False
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            _log.warning("the reader waits, and will try again: %s", error)
        return True


class _Handling:
    """Goes around `with message`, so that only a fault of the queue itself gets out."""

    def __init__(self, message: Message[Any], shortages: _Shortages) -> None:
        self._message = message
        self._shortages = shortages
        self._failure: Exception | None = None
        self.has_returned = self.is_unsettled = False

    def outcome(self) -> tuple[Any, Exception | None, Any]:
        """The arguments with which to leave `with message` once more."""
        failure = self._failure
        return (None, None, None) if failure is None else (type(failure), failure, None)

    def failed(self, error: Exception) -> None:
        self._failure, message = error, self._message
        template = "message %d failed at attempt %d"
        _log.error(template, message.position, message.attempt, exc_info=exc_info(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.is_unsettled = False
        if error is self._failure:
            return True
        # A handler that was interrupted has no outcome, and the loop must end.
        if (self.has_returned or self._failure is not None) and self._shortages.may_pass(error):
            self.is_unsettled = True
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
    shortages = _Shortages()
    while True:
        handling = None
        try:
            for message in reader:
                misuse, context = None, private_copy()
                with _Handling(message, shortages) as handling, message:
                    try:
                        if (result := context.run(handler, message)) is not None:
                            misuse = _refuse_unrun(result, message)
                    except Exception as error:
                        context.run(handling.failed, error)
                        raise
                    handling.has_returned = True
                while handling.is_unsettled:
                    time.sleep(_PAUSE)
                    with handling:
                        message.__exit__(*handling.outcome())
                handling = None
                if misuse:
                    raise misuse
            return
        except Corrupt as damage:
            _go_past(damage)
        except (DiskFull, StorageError) as error:
            if handling or not shortages.may_pass(error):
                raise
            time.sleep(_PAUSE)


async def consume_async(
    reader: AsyncIterable[Message[T]], handler: Callable[[Message[T]], Awaitable[object]]
) -> None:
    with no_fork():
        from asyncio import sleep

    _check(handler)
    shortages = _Shortages()
    while True:
        handling = None
        try:
            async for message in reader:
                misuse, context = None, private_copy()
                with _Handling(message, shortages) as handling:
                    async with message:
                        try:
                            if inspect.isawaitable(result := context.run(handler, message)):
                                await await_in(context, result)
                            else:
                                misuse = _refuse_unrun(result, message)
                        except Exception as error:
                            context.run(handling.failed, error)
                            raise
                        handling.has_returned = True
                while handling.is_unsettled:
                    await sleep(_PAUSE)
                    with handling:
                        await message.__aexit__(*handling.outcome())
                handling = None
                if misuse:
                    raise misuse
            return
        except Corrupt as damage:
            _go_past(damage)
        except (DiskFull, StorageError) as error:
            if handling or not shortages.may_pass(error):
                raise
            await sleep(_PAUSE)


def _go_past(damage: Corrupt) -> None:
    """Damaged messages have become dead letters. Other damage needs a repair."""
    if not damage.positions:
        raise damage
    _log.error("%s", damage)
