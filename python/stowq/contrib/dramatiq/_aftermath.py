"""The writes that follow a run: its result, its retry, its callbacks and a pipeline's next step.

Dramatiq only logs an error in the middleware that makes them, and then acks the message. On a full
disk that would lose work, so a write that fails is noted, and the message is then nacked instead.
"""

from contextvars import ContextVar

from stowq import Error

failed_writes: ContextVar[list[Exception] | None] = ContextVar("stowq_failed_writes", default=None)
"""Those of the message that has just run, while the middleware is told of that."""


class noting_failure:
    """Goes around each write."""

    __slots__ = ()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception) or (noted := failed_writes.get()) is None:
            return
        # A new error, since this one's traceback would keep the message alive.
        if isinstance(error, Error):
            noted.append(type(error)(*error.args))
        else:
            noted.append(ValueError(f"its result, or what it sends, cannot be stored: {error!r}"))
