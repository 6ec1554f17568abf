"""What `stowq.Queue` has and this implementation does not."""

from collections.abc import Callable
from typing import NoReturn

from stowq._errors import Unsupported
from stowq._queue.closing import Closing


def refuse(feature: str) -> NoReturn:
    raise Unsupported(f"stowq.pure leaves out {feature}: use stowq.Queue")


def left_out(feature: str) -> Callable[..., NoReturn]:
    """A method that refuses."""
    return lambda *args, **options: refuse(feature)


class BlockingHandle(Closing):
    """It closes at the end of a `with`, and refuses an `async with`."""

    __aenter__ = __aexit__ = left_out("asyncio")
