"""The worker loop: ack on a return, and on an exception log, nack and go on.

Each message is handled in its own copy of the caller's context. A lack of disk space or descriptors
is waited out, since the caller could not settle the message that was in hand.
"""

import errno
import inspect
import logging
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from stowq._errors import Closed, Corrupt, DiskFull, Error, LeaseLost, StorageError
from stowq._native import Message
from stowq._os.fork import load
from stowq._queue.contexts import await_in, private_copy
from stowq._queue.readers import report_or_raise
from stowq._reports import exc_info

T = TypeVar("T")

_CANNOT_AWAIT = "consume cannot await an `async def` handler: use consume_async"
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_PAUSE = 0.1
_SECONDS_BETWEEN_WARNINGS = 60

_log = logging.getLogger("stowq")


def consume(reader: Iterable[Message[T]], handler: Callable[[Message[T]], object]) -> None:
    handling = _Handling(handler)
    if inspect.iscoroutinefunction(handler):
        raise TypeError(_CANNOT_AWAIT)
    while True:
        try:
            for message in reader:
                with handling, message:
                    handling.call(message)
                while handling.is_unsettled:
                    time.sleep(_PAUSE)
                    with handling:
                        message.__exit__(*handling.outcome())
            return
        except Error as error:
            time.sleep(handling.pause_after(error))


async def consume_async(
    reader: AsyncIterable[Message[T]], handler: Callable[[Message[T]], Awaitable[object]]
) -> None:
    handling, sleep = _Handling(handler), load("asyncio").sleep
    while True:
        try:
            async for message in reader:
                with handling:
                    async with message:
                        await handling.call_async(message)
                while handling.is_unsettled:
                    await sleep(_PAUSE)
                    with handling:
                        await message.__aexit__(*handling.outcome())
            return
        except Error as error:
            await sleep(handling.pause_after(error))


class _Handling:
    """Every decision of the two loops. It goes around `with message`, which does the settling, so
    that only a fault of the queue itself gets out."""

    _message: Message[Any]

    def __init__(self, handler: Callable[[Message[Any]], object]) -> None:
        if not callable(handler):
            raise TypeError(f"handler must be a function, not {type(handler).__name__}")
        self._handler = handler
        self._failure: Exception | None = None
        self._escaped: BaseException | None = None
        self._next_warning = time.monotonic()
        self.is_unsettled = False
        """The handler has returned or failed, and the message has yet to be acked or nacked."""

    def call(self, message: Message[Any]) -> None:
        self._message, context = message, private_copy()
        try:
            result = context.run(self._handler, message)
        except Exception as error:
            context.run(self._fail, error)
            raise
        if result is not None:
            self._refuse_unrun(result)
        self.is_unsettled = True

    async def call_async(self, message: Message[Any]) -> None:
        self._message, context = message, private_copy()
        try:
            result = context.run(self._handler, message)
            if is_awaitable := inspect.isawaitable(result):
                await await_in(context, result)
        except Exception as error:
            context.run(self._fail, error)
            raise
        if not is_awaitable:
            self._refuse_unrun(result)
        self.is_unsettled = True

    def outcome(self) -> tuple[Any, Exception | None, Any]:
        """The arguments with which to leave `with message` once more."""
        failure = self._failure
        return (None, None, None) if failure is None else (type(failure), failure, None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # A handler that was interrupted has no outcome to settle later, so the loop must end.
        if error is not self._failure and self.is_unsettled and self._waits_out(error):
            return True
        failure, self._failure, self.is_unsettled = self._failure, None, False
        if error is failure:
            return True
        if isinstance(error, LeaseLost | Closed):
            _log.warning("message %d was handled, but not acked: %s", self._message.position, error)
            return True
        self._escaped = error
        return False

    def pause_after(self, error: Error) -> float:
        """The seconds until the next receive. Raises `error` if the loop must end."""
        if isinstance(error, Corrupt):
            report_or_raise(error, partial(_log.error, "%s"))
            return 0
        if error is self._escaped or not self._waits_out(error):
            raise error
        return _PAUSE

    def _fail(self, error: Exception) -> None:
        self._failure, self.is_unsettled, message = error, True, self._message
        template = "message %d failed at attempt %d"
        _log.error(template, message.position, message.attempt, exc_info=exc_info(error))

    def _refuse_unrun(self, result: object) -> None:
        """Give the message back if the handler's body has yet to run: an ack would lose it."""
        if inspect.iscoroutine(result):
            result.close()
            advice = _CANNOT_AWAIT
        elif inspect.isgenerator(result) or inspect.isasyncgen(result):
            advice = "the handler is a generator, so calling it runs nothing: remove its `yield`"
        else:
            return
        self._message.release()
        raise TypeError(advice)

    def _waits_out(self, error: BaseException | None) -> bool:
        """Whether `error` is a lack of space or descriptors. If so, it is logged now and then."""
        lacks_files = isinstance(error, StorageError) and error.errno in _OUT_OF_DESCRIPTORS
        if not (lacks_files or isinstance(error, DiskFull)):
            return False
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            _log.warning("the reader waits, and will try again: %s", error)
        return True
