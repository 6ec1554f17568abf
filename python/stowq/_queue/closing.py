"""`with` and `async with` for a handle that has `close`."""

from typing import TYPE_CHECKING, Self

from stowq._os.fork import load


class Closing:
    __slots__ = ()

    if TYPE_CHECKING:

        def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await load("stowq._os.loops").run(self.close)
