"""What the routes are handed, and how they make a change."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Concatenate, ParamSpec, TypeVar

from fastapi import Depends, Path, Request

from stowq.streams._catalog import Catalog, relay_of
from stowq.streams._registry import View
from stowq.streams._settings import RelaySettings
from stowq.streams._stream import Stream

P = ParamSpec("P")
T = TypeVar("T")


async def _view(request: Request) -> View:
    view: View = request.app.state.view
    return view


TheView = Annotated[View, Depends(_view)]


async def _stream(view: TheView, stream_id: Annotated[str, Path(alias="streamId")]) -> Stream:
    return view.stream(stream_id)


TheStream = Annotated[Stream, Depends(_stream)]


async def _relay(
    stream: TheStream, config_id: Annotated[int, Path(alias="configId")]
) -> RelaySettings:
    return relay_of(stream.settings, config_id)


TheRelay = Annotated[RelaySettings, Depends(_relay)]


async def changed(
    view: View, change: Callable[Concatenate[Catalog, P], T], /, *args: P.args, **options: P.kwargs
) -> T:
    """Make `change`, and return once this process acts on it."""
    view.changes_under_way += 1
    try:
        result = await asyncio.to_thread(change, view.catalog, *args, **options)
    finally:
        view.changes_under_way -= 1
    await view.refresh()
    return result
