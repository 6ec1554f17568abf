"""The routes with which a pull group's workers receive and settle. A consume key opens them."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import TypeAdapter

from stowq._native import Message
from stowq.streams._admin import requests
from stowq.streams._admin.responses import ReceivedMessage
from stowq.streams._admin.routes import TheRegistry, TheStream
from stowq.streams._credentials import has_key
from stowq.streams._pull import PullGroup
from stowq.streams._pull.polls import Poll
from stowq.streams._registry import Registry
from stowq.streams._settings import good_credentials

router = APIRouter(prefix="/streams/{streamId}/groups/{name}", tags=["workers"])

_MESSAGES = TypeAdapter(list[ReceivedMessage])
_NO_LONGER_GOOD = "The receipts that were no longer good, which changed nothing."


def has_consume_key(registry: Registry, path: str, headers: Mapping[bytes, bytes]) -> bool:
    """Whether `path` is one of these routes, and the request bears the key of its group."""
    match path.split("/"):
        case ["", "streams", stream_id, "groups", name, _]:
            stream = registry.streams.get(stream_id)
            group = stream.settings.groups.get(name) if stream else None
            keys = good_credentials(group.consume_key, group.old_consume_key) if group else []
            return any(has_key(headers, key.encode()) for key in keys)
    return False


async def _group(registry: TheRegistry, stream: TheStream, name: str) -> PullGroup:
    return registry.pull_group(stream, name)


_TheGroup = Annotated[PullGroup, Depends(_group)]


@router.post("/receive", response_model=list[ReceivedMessage])
async def receive_messages(
    registry: TheRegistry, group: _TheGroup, request: Request, body: requests.Receive | None = None
) -> Response:
    """Take what is ready, or wait for it. Each message comes again unless it is settled in time."""
    body = body or requests.Receive.model_validate({})
    wait = 0 if registry.is_stopping else body.wait_seconds
    if (old := group.settings.old_consume_key) and old.is_good:  # The request may bear that key.
        wait = min(wait, old.until.timestamp() - time.time())
    poll = Poll(body.max, wait, body.lease_seconds)
    watching = asyncio.create_task(_abandon_at_hang_up(request, poll))
    try:
        answer = await group.receive(poll, _encoded)
    finally:
        watching.cancel()
    return Response(answer or b"[]", media_type="application/json")


async def _abandon_at_hang_up(request: Request, poll: Poll) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    poll.abandon()


def _encoded(lent: Iterable[tuple[Message[Any], str]]) -> bytes:
    shown = [ReceivedMessage.of(it, attempt=it.attempt, receipt=receipt) for it, receipt in lent]
    return _MESSAGES.dump_json(shown, by_alias=True)


@router.post("/ack", response_description=_NO_LONGER_GOOD)
async def ack_messages(group: _TheGroup, body: requests.Receipts) -> list[str]:
    """Settle them for good."""
    return await group.settle(body.receipts, "ack")


@router.post("/nack", response_description=_NO_LONGER_GOOD)
async def nack_messages(group: _TheGroup, body: requests.Nack) -> list[str]:
    """Spend an attempt: each comes again later or, after its last attempt, is a dead letter."""
    return await group.settle(body.receipts, "nack", error=body.error, seconds=body.delay_seconds)


@router.post("/release", response_description=_NO_LONGER_GOOD)
async def release_messages(group: _TheGroup, body: requests.Release) -> list[str]:
    """Give them back without spending an attempt."""
    return await group.settle(body.receipts, "release", seconds=body.delay_seconds)


@router.post("/extend", response_description=_NO_LONGER_GOOD)
async def extend_leases(group: _TheGroup, body: requests.Extend) -> list[str]:
    """Hold them for `leaseSeconds` from now. Their receipts stay the same."""
    return await group.settle(body.receipts, "extend", seconds=body.lease_seconds)
