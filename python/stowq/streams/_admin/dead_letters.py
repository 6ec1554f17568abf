"""The routes for dead letters, which are the same for a relay and for a pull group."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path

from stowq._errors import NotFound
from stowq._queue.paging import paged
from stowq._queue.queue import Queue
from stowq.streams._admin.requests import MAX_POSITION, DeadLetterChoice
from stowq.streams._admin.responses import Count, DeadMessage
from stowq.streams._admin.routes import From, Limit, TheStream
from stowq.streams._settings import GroupSettings, RelaySettings

# Dead letters come with their bodies, which may be large, so a list reads few at a time.
_LETTERS_AT_ONCE = 10

_Owner = RelaySettings | GroupSettings
_Position = Annotated[int, Path(ge=0, le=MAX_POSITION)]


def router(place: str, find: Callable[..., Awaitable[_Owner]], suffix: str = "") -> APIRouter:
    """The routes below a stream's `place`, whose owner `find` gives. Their ids end in `suffix`."""
    routes = APIRouter(
        prefix=f"/admin/streams/{{streamId}}{place}/dead",
        tags=["messages"],
        generate_unique_id_function=lambda route: route.name + suffix,
    )
    found = Depends(find)

    @routes.get("")
    async def list_dead_letters(
        stream: TheStream, start: From = 0, limit: Limit = 100, owner: _Owner = found
    ) -> list[DeadMessage]:
        """Dead letters by position, without their bodies."""

        def read(queue: Queue[Any]) -> list[DeadMessage]:
            page = partial(queue._inner.dead_letters, owner.group)
            letters = islice(paged(page, start, _LETTERS_AT_ONCE), limit)
            return [DeadMessage.of_letter(each, with_body=False) for each in letters]

        return await stream.call(read)

    @routes.post("/retry")
    async def retry_dead_letters(
        stream: TheStream, choice: DeadLetterChoice | None = None, owner: _Owner = found
    ) -> Count:
        """Deliver dead letters again with fresh attempts, to this relay or group only."""
        positions = choice.positions if choice else None
        count = await stream.call(lambda queue: queue.retry_dead(positions, group=owner.group))
        return Count(count=count)

    @routes.get("/{position}")
    async def show_dead_letter(
        stream: TheStream, position: _Position, owner: _Owner = found
    ) -> DeadMessage:
        page = await stream.call(lambda queue: queue._inner.dead_letters(owner.group, position, 1))
        if not page or page[0].position != position:
            raise _no_dead_letter(owner, position)
        return DeadMessage.of_letter(page[0], with_body=True)

    @routes.delete("/{position}")
    async def drop_dead_letter(
        stream: TheStream, position: _Position, owner: _Owner = found
    ) -> Count:
        if not await stream.call(lambda queue: queue.drop_dead([position], group=owner.group)):
            raise _no_dead_letter(owner, position)
        return Count(count=1)

    return routes


def _no_dead_letter(owner: _Owner, position: int) -> NotFound:
    return NotFound(f"{owner.label} has no dead letter at position {position}")
