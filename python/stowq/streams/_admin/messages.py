"""The routes that show stored messages, mend dead letters and replay."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query

from stowq._errors import Corrupt, NotFound
from stowq._native import Record
from stowq._queue.queue import Queue
from stowq.streams._admin.answers import Count, DeadMessage, StoredMessage
from stowq.streams._admin.context import TheRelay, TheStream
from stowq.streams._admin.forms import MAX_POSITION, DeadLetterChoice, ReplayStart
from stowq.streams._changes import Conflict, first_kept

router = APIRouter(prefix="/admin/streams/{streamId}", tags=["messages"])

_From = Annotated[int, Query(alias="from", ge=0, le=MAX_POSITION, description="A position.")]
_Limit = Annotated[int, Query(ge=1, le=1000)]
_Position = Annotated[int, Path(ge=0, le=MAX_POSITION)]
# A page of messages ends early once their bodies add up to this.
_PAGE_BYTES = 2**20
# Dead letters come with their bodies, which may be large, so a list reads few at a time.
_LETTERS_AT_ONCE = 10


@router.get("/messages")
async def list_messages(
    stream: TheStream, start: _From = 0, limit: _Limit = 100
) -> list[StoredMessage]:
    """Stored messages, oldest first. The next page is `from` the last position plus one."""

    def read(queue: Queue[Any]) -> list[StoredMessage]:
        page, size = [], 0
        with queue.replay(max(start, first_kept(queue, stream.settings.retention))) as records:
            for message in _shown(records):
                page.append(message)
                size += message.size or 0
                if len(page) == limit or size >= _PAGE_BYTES:
                    break
        return page

    return await asyncio.to_thread(read, stream.queue)


def _shown(records: Iterator[Record[Any]]) -> Iterator[StoredMessage]:
    """A replay raises once for each damaged stretch, and then goes on behind it."""
    while True:
        try:
            yield from map(StoredMessage.of, records)
            return
        except Corrupt as error:
            if not error.positions:
                raise
            yield from (StoredMessage(position=each) for each in error.positions)


@router.get("/relays/{configId}/dead")
async def list_dead_letters(
    stream: TheStream, relay: TheRelay, start: _From = 0, limit: _Limit = 100
) -> list[DeadMessage]:
    """The relay's dead letters by position, without their bodies."""

    def read(queue: Queue[Any]) -> list[DeadMessage]:
        page: list[DeadMessage] = []
        while letters := queue._inner.dead_letters(
            relay.group, page[-1].position + 1 if page else start, _LETTERS_AT_ONCE
        ):
            page += [DeadMessage.of_letter(letter, with_body=False) for letter in letters]
            if len(page) >= limit:
                break
        return page[:limit]

    return await asyncio.to_thread(read, stream.queue)


@router.post("/relays/{configId}/dead/retry")
async def retry_dead_letters(
    stream: TheStream, relay: TheRelay, choice: DeadLetterChoice | None = None
) -> Count:
    """Deliver dead letters again with fresh attempts, through this relay only."""
    positions = choice.positions if choice else None
    count = await asyncio.to_thread(stream.queue.retry_dead, positions, group=relay.group)
    return Count(count=count)


@router.get("/relays/{configId}/dead/{position}")
async def show_dead_letter(stream: TheStream, relay: TheRelay, position: _Position) -> DeadMessage:
    letters = await asyncio.to_thread(stream.queue._inner.dead_letters, relay.group, position, 1)
    if not letters or letters[0].position != position:
        raise _no_dead_letter(relay.config_id, position)
    return DeadMessage.of_letter(letters[0], with_body=True)


@router.delete("/relays/{configId}/dead/{position}")
async def drop_dead_letter(stream: TheStream, relay: TheRelay, position: _Position) -> Count:
    if not await asyncio.to_thread(stream.queue.drop_dead, [position], group=relay.group):
        raise _no_dead_letter(relay.config_id, position)
    return Count(count=1)


def _no_dead_letter(config_id: int, position: int) -> NotFound:
    return NotFound(f"relay {config_id} has no dead letter at position {position}")


@router.post("/relays/{configId}/replay")
async def replay_messages(stream: TheStream, relay: TheRelay, form: ReplayStart) -> Count:
    """Send again, through this relay, all that is kept from a time on."""

    def seek(queue: Queue[Any]) -> int:
        start = max(queue._inner.locate(form.start), first_kept(queue, stream.settings.retention))
        if not (count := queue._inner.count(start, queue._inner.locate("latest"))):
            return 0
        floor, unsettled = queue._inner.backlog(relay.group)
        if unsettled and queue._inner.count(floor, max(floor, start)):
            raise Conflict(
                f"relay {relay.config_id} has yet to deliver earlier messages, which a replay "
                "would skip; wait for them, or replay from an earlier time"
            )
        queue.seek(start, group=relay.group)
        return count

    return Count(count=await asyncio.to_thread(seek, stream.queue))
