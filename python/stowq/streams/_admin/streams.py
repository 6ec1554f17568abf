"""The routes that create, show, change and delete streams."""

import asyncio
import time

from fastapi import APIRouter

from stowq.streams import _changes
from stowq.streams._admin.answers import Answer, StreamDetails
from stowq.streams._admin.context import TheStream, TheView, changed
from stowq.streams._admin.forms import NewStream, StreamChange
from stowq.streams._replies import Refusal
from stowq.streams._stream import Stream, read_counts

router = APIRouter(prefix="/admin/streams", tags=["streams"])

# How long a delete waits for every server to close the stream, before leaving the files for later.
_CLOSE_SECONDS = 5
_CLOSE_POLL = 0.02


class Cleanup(Answer):
    messages_deleted: int
    bytes_freed: int


class DeletedStream(Answer):
    stream_id: str


@router.post("", status_code=201)
async def create_stream(view: TheView, form: NewStream) -> StreamDetails:
    if shortage := view.allowance.shortage(streams=1):
        raise Refusal(503, shortage)
    given = "retention_hours" in form.model_fields_set
    return StreamDetails.of(
        await changed(view, _changes.create_stream, form.everything(), retention_given=given)
    )


@router.get("")
async def list_streams(view: TheView) -> list[StreamDetails]:
    return [StreamDetails.of(view.streams[name].settings) for name in sorted(view.streams)]


@router.get("/{streamId}")
async def show_stream(stream: TheStream) -> StreamDetails:
    return StreamDetails.of(stream.settings)


@router.patch("/{streamId}")
async def change_stream(stream: TheStream, form: StreamChange) -> StreamDetails:
    return await _change(stream, form.given())


@router.put("/{streamId}/enable")
async def enable_stream(stream: TheStream) -> StreamDetails:
    return await _change(stream, {"enabled": True})


@router.put("/{streamId}/disable")
async def disable_stream(stream: TheStream) -> StreamDetails:
    """Refuse ingest. The relays go on with what is stored."""
    return await _change(stream, {"enabled": False})


async def _change(stream: Stream, fields: _changes.Fields) -> StreamDetails:
    return StreamDetails.of(await changed(stream.view, _changes.change_stream, stream.id, fields))


@router.delete("/{streamId}")
async def delete_stream(view: TheView, stream: TheStream) -> DeletedStream:
    """Delete the stream with its relays and all of its messages, relayed or not."""
    await changed(view, _changes.delete_stream, stream.id)
    deadline = time.monotonic() + _CLOSE_SECONDS
    while stream.id in await changed(view, _changes.purge) and time.monotonic() < deadline:
        await asyncio.sleep(_CLOSE_POLL)
    return DeletedStream(stream_id=stream.id)


@router.post("/{streamId}/cleanup")
async def clean_up_stream(stream: TheStream) -> Cleanup:
    """Apply retention now, instead of within the minute."""
    return await asyncio.to_thread(_clean_up, stream)


def _clean_up(stream: Stream) -> Cleanup:
    queue, end = stream.queue, stream.queue._inner.locate("latest")
    messages, size = queue._inner.count(0, end), read_counts(stream).disk_bytes
    stream.apply_retention()
    return Cleanup(
        messages_deleted=messages - queue._inner.count(0, end),
        bytes_freed=max(0, size - read_counts(stream).disk_bytes),
    )
