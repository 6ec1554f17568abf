"""The routes under `/admin/streams` that show and change streams, relays and messages."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from yarl import URL

from stowq._errors import Corrupt
from stowq._native import Record
from stowq._os.waiting import Backoff, Deadline
from stowq._queue.queue import Queue
from stowq.streams import _changes
from stowq.streams._admin import requests, responses
from stowq.streams._admin.requests import HIDDEN, MAX_POSITION
from stowq.streams._admin.responses import (
    RelayDetails,
    RelayId,
    StoredMessage,
    StreamDetails,
)
from stowq.streams._catalog import no_such_stream
from stowq.streams._changes import first_kept
from stowq.streams._refusals import Refusal
from stowq.streams._registry import Registry
from stowq.streams._settings import RelaySettings
from stowq.streams._stream import Stream

streams = APIRouter(prefix="/admin/streams", tags=["streams"])
relays = APIRouter(prefix="/admin/streams/{streamId}/relays", tags=["relays"])
messages = APIRouter(prefix="/admin/streams/{streamId}", tags=["messages"])

# How long a delete waits for every server to close the stream, before leaving the files for later.
_CLOSE_SECONDS = 5
# A page of messages ends early once their bodies add up to this.
_PAGE_BYTES = 2**20


async def _registry(request: Request) -> Registry:
    registry: Registry = request.app.state.registry
    return registry


TheRegistry = Annotated[Registry, Depends(_registry)]


async def _stream(
    registry: TheRegistry, stream_id: Annotated[str, Path(alias="streamId")]
) -> Stream:
    if stream_id not in registry.streams:
        raise no_such_stream(stream_id)
    return registry.streams[stream_id]


TheStream = Annotated[Stream, Depends(_stream)]


async def relay_of(
    stream: TheStream, config_id: Annotated[int, Path(alias="configId")]
) -> RelaySettings:
    return stream.settings.relay(config_id)


TheRelay = Annotated[RelaySettings, Depends(relay_of)]
From = Annotated[int, Query(alias="from", ge=0, le=MAX_POSITION, description="A position.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


@streams.post("", status_code=201)
async def create_stream(registry: TheRegistry, body: requests.NewStream) -> StreamDetails:
    if shortage := registry.descriptor_shortage(streams=1):
        raise Refusal(503, shortage)
    fields, given = body.model_dump(by_alias=True), "retention_hours" in body.model_fields_set
    created = await registry.change(_changes.create_stream, fields, retention_given=given)
    return StreamDetails.of(created)


@streams.get("")
async def list_streams(registry: TheRegistry) -> list[StreamDetails]:
    return [StreamDetails.of(registry.streams[name].settings) for name in sorted(registry.streams)]


@streams.get("/{streamId}")
async def show_stream(stream: TheStream) -> StreamDetails:
    return StreamDetails.of(stream.settings)


@streams.patch("/{streamId}")
async def change_stream(
    registry: TheRegistry, stream: TheStream, body: requests.StreamChange
) -> StreamDetails:
    fields = body.given()
    if body.hmac is not None:
        try:
            fields["hmac"] = body.hmac.applied_to(stream.settings.hmac)
        except ValidationError as error:
            problems = [each | {"loc": ("body", "hmac", *each["loc"])} for each in error.errors()]
            raise RequestValidationError(problems) from None
    return await _change(registry, stream, fields)


@streams.put("/{streamId}/enable")
async def enable_stream(registry: TheRegistry, stream: TheStream) -> StreamDetails:
    return await _change(registry, stream, {"enabled": True})


@streams.put("/{streamId}/disable")
async def disable_stream(registry: TheRegistry, stream: TheStream) -> StreamDetails:
    """Refuse ingest. The relays go on with what is stored."""
    return await _change(registry, stream, {"enabled": False})


async def _change(registry: Registry, stream: Stream, fields: _changes.Fields) -> StreamDetails:
    if _changes.QUEUE_FIELDS & fields.keys():
        await stream.check_lock()
    return StreamDetails.of(await registry.change(_changes.change_stream, stream.id, fields))


@streams.delete("/{streamId}")
async def delete_stream(registry: TheRegistry, stream: TheStream) -> responses.DeletedStream:
    """Delete the stream with its relays and all of its messages, relayed or not."""
    await registry.change(_changes.delete_stream, stream.id)
    deadline, backoff = Deadline(_CLOSE_SECONDS), Backoff(0.005, 0.1)
    while stream.id in await registry.change(_changes.purge) and deadline.left():
        await asyncio.sleep(backoff.next())
    return responses.DeletedStream(stream_id=stream.id)


@streams.post("/{streamId}/cleanup")
async def clean_up_stream(stream: TheStream) -> responses.Cleanup:
    """Apply retention now, instead of within the minute."""
    await stream.reconcile()
    return await stream.call(_clean_up)


def _clean_up(queue: Queue[Any]) -> responses.Cleanup:
    end = queue._inner.locate("latest")
    count, size = queue._inner.count(0, end), queue.stats().disk_bytes
    _changes.apply_retention(queue)
    return responses.Cleanup(
        messages_deleted=count - queue._inner.count(0, end),
        bytes_freed=max(0, size - queue.stats().disk_bytes),
    )


@relays.post("", status_code=201)
async def add_relay(registry: TheRegistry, stream: TheStream, body: requests.NewRelay) -> RelayId:
    if shortage := registry.descriptor_shortage(relays=1):
        raise Refusal(503, shortage)
    fields = body.model_dump(by_alias=True) | {
        "endpointUrl": _unmasked_url(body.endpoint_url, None),
        "headers": _unmasked_headers(body.headers, {}),
    }
    await stream.check_lock()
    relay = await registry.change(_changes.add_relay, stream.id, fields)
    return RelayId(config_id=relay.config_id)


@relays.get("")
async def list_relays(stream: TheStream) -> list[RelayDetails]:
    return [RelayDetails.of(relay) for relay in stream.settings.relays.values()]


@relays.get("/{configId}")
async def show_relay(relay: TheRelay) -> RelayDetails:
    return RelayDetails.of(relay)


@relays.get("/{configId}/secret")
async def show_signing_secret(relay: TheRelay) -> responses.SigningSecret:
    """The secret with which the endpoint verifies deliveries. No other route shows it."""
    return responses.SigningSecret(signing_secret=relay.signing_secret)


@relays.patch("/{configId}")
async def change_relay(
    registry: TheRegistry, stream: TheStream, relay: TheRelay, body: requests.RelayChange
) -> RelayDetails:
    """A value that is sent back hidden, as it was shown, stays as it is."""
    fields = body.given()
    if "headers" in fields:
        fields["headers"] = _unmasked_headers(body.headers, relay.headers)
    if "endpointUrl" in fields:
        fields["endpointUrl"] = _unmasked_url(body.endpoint_url, relay.endpoint_url)
    changed = await registry.change(_changes.change_relay, stream.id, relay.config_id, fields)
    return RelayDetails.of(changed)


@relays.delete("/{configId}")
async def delete_relay(registry: TheRegistry, stream: TheStream, relay: TheRelay) -> RelayId:
    """Delete the relay with its progress and its dead letters."""
    await stream.check_lock()
    await registry.change(_changes.delete_relay, stream.id, relay.config_id)
    return RelayId(config_id=relay.config_id)


def _unmasked_url(given: str, stored: str | None) -> str:
    if stored is not None and given == responses.without_login(stored):
        return stored
    if URL(given).user == HIDDEN:
        raise Refusal(400, f"endpointUrl: {HIDDEN} only stands for a login; send the login")
    return given


def _unmasked_headers(given: dict[str, str], stored: dict[str, str]) -> dict[str, str]:
    known, headers = {name.lower(): value for name, value in stored.items()}, {}
    for name, value in given.items():
        if value == HIDDEN and name.lower() not in known:
            raise Refusal(400, f"headers.{name}: {HIDDEN} only stands for a value; send the value")
        headers[name] = known[name.lower()] if value == HIDDEN else value
    return headers


@messages.get("/messages")
async def list_messages(
    stream: TheStream, start: From = 0, limit: Limit = 100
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

    return await stream.call(read)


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
