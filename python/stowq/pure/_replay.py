"""Finding a place among the stored messages, and reading on from there."""

from datetime import datetime
from typing import Generic, Literal, Self, TypeAlias, TypeVar

from stowq._queue.codec import Values
from stowq._units import whole_number
from stowq.pure._items import Record, to_time
from stowq.pure._journal import Journal, Page
from stowq.pure._left_out import BlockingHandle, left_out
from stowq.pure._store import Store

T = TypeVar("T")
Place: TypeAlias = int | datetime | Literal["earliest", "latest"]


def locate(items: Journal, place: Place) -> int | None:
    """None for the earliest."""
    if isinstance(place, datetime):
        time = to_time("start", place)
        recent = (section for section in items.sections if section.newest >= time)
        pages = (page for each in recent for page in items.pages(each.first, each.end))
        return next((page.first for page in pages if page.time >= time), items.end)
    if not isinstance(place, str):
        return min(whole_number("start", place), items.end)
    if place not in ("earliest", "latest"):
        raise ValueError("start must be a position, a datetime, 'earliest' or 'latest'")
    return items.end if place == "latest" else None


class Replay(BlockingHandle, Generic[T]):
    """An iterator of stored records. After `Corrupt` it goes on past the damage."""

    def __init__(self, queue: object, store: Store, values: Values, position: int) -> None:
        self._queue = queue  # A queue that nothing refers to closes.
        self._store = store
        self._values = values
        self._position = position
        self._page: Page | None = None
        self._closed = False

    @property
    def closed(self) -> bool:
        return self._closed or self._store.closed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record[T]:
        store = self._store
        with store.lock:
            if self._closed:
                raise StopIteration
            store.check_open()
            page = self._page = store.items.page(self._position, self._page)
            if page is None:
                raise StopIteration
            position = max(self._position, page.first)
            self._position = page.end if page.damage else position + 1
        if page.damage:
            raise page.damage
        return Record(position, page.time, page.records[position - page.first], self._values)

    def close(self) -> None:
        self._closed = True

    fileno = left_out("fileno")
    __aiter__ = left_out("asyncio")
