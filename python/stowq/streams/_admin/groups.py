"""The routes that add, show, change and delete a stream's pull groups."""

from typing import Annotated

from fastapi import APIRouter, Depends

from stowq.streams import _changes
from stowq.streams._admin import requests
from stowq.streams._admin.responses import GroupDetails, GroupName
from stowq.streams._admin.routes import TheRegistry, TheStream
from stowq.streams._refusals import Refusal
from stowq.streams._settings import GroupSettings

router = APIRouter(prefix="/admin/streams/{streamId}/groups", tags=["groups"])


async def group_of(stream: TheStream, name: str) -> GroupSettings:
    return stream.settings.pull_group(name)


_TheGroup = Annotated[GroupSettings, Depends(group_of)]


@router.post("", status_code=201)
async def add_group(
    registry: TheRegistry, stream: TheStream, body: requests.NewGroup
) -> GroupDetails:
    """A group of this name that a program has made keeps its progress, whatever `start` is."""
    if shortage := registry.descriptor_shortage(relays=1):
        raise Refusal(503, shortage)
    await stream.check_lock()
    fields = body.model_dump(by_alias=True)
    return GroupDetails.of(await registry.change(_changes.add_group, stream.id, fields))


@router.get("")
async def list_groups(stream: TheStream) -> list[GroupDetails]:
    return [GroupDetails.of(group) for group in stream.settings.groups.values()]


@router.get("/{name}")
async def show_group(group: _TheGroup) -> GroupDetails:
    return GroupDetails.of(group)


@router.patch("/{name}")
async def change_group(
    registry: TheRegistry, stream: TheStream, group: _TheGroup, body: requests.GroupChange
) -> GroupDetails:
    """The group keeps its progress, and its receipts stay good."""
    changed = await registry.change(_changes.change_group, stream.id, group.group, body.given())
    return GroupDetails.of(changed)


@router.delete("/{name}")
async def delete_group(registry: TheRegistry, stream: TheStream, group: _TheGroup) -> GroupName:
    """Delete the group with its progress and its dead letters."""
    await stream.check_lock()
    await registry.change(_changes.delete_group, stream.id, group.group)
    return GroupName(name=group.group)
