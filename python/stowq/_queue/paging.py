"""Reading more records than should be in memory at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar


class _Positioned(Protocol):
    @property
    def position(self) -> int: ...


R = TypeVar("R", bound=_Positioned)

# Small, because a page's bodies are all in memory at once.
_PAGE = 100


def paged(
    read: Callable[[int, int], Sequence[R]], start: int = 0, size: int = _PAGE
) -> Iterator[R]:
    """Every record of `read(start, limit)`. The first page is read now, so errors come at once."""

    def records(page: Sequence[R]) -> Iterator[R]:
        while page:
            yield from page
            page = read(page[-1].position + 1, size)

    return records(read(start, size))
