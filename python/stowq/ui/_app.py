"""The dashboard's routes."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Send
from starlette.types import Scope as Connection

from stowq._admin.store import Store
from stowq._admin.text import json_text
from stowq._errors import Error, NotFound, TooLarge, Unsupported
from stowq.metrics import Collector
from stowq.ui import _api, _guard
from stowq.ui._api import Edit, Members, OfCause, One, Page, Scope, Search, Since
from stowq.ui._history import History

Asked = TypeVar("Asked", bound=Scope)

# JSON spells a character in up to six bytes.
_MOST_BODY = 8 * _api.MOST_EDITED
_MEDIA_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


def create_app(
    path: str | os.PathLike[str], *, token: str, metrics_token: str | None = None
) -> Dashboard:
    """The dashboard of the queue, bus, tasks or streams directory `path`, which must exist.

    Open it as `PREFIX/#token=TOKEN`. `token` allows everything, `metrics_token` only `/metrics`.
    """
    _guard.checked_token("token", token)
    if metrics_token is not None:
        _guard.checked_token("metrics token", metrics_token)
    return Dashboard(Store(path), token, metrics_token or token)


class Dashboard:
    """An ASGI application, made by `create_app`. It opens queues at the first request."""

    def __init__(self, store: Store, token: str, metrics_token: str) -> None:
        self._store = store
        self._token = token
        self._metrics_token = metrics_token
        self._history = History(store)
        self._registry = CollectorRegistry()
        self._registry.register(Collector(store.location))
        self._files = {
            file.name: file.read_bytes() for file in files("stowq.ui").joinpath("static").iterdir()
        }
        failures = (HTTPException, Error, OSError, TypeError, ValueError, msgspec.DecodeError)
        self._app = Starlette(
            routes=[
                Route("/", self._file),
                Route("/static/{name}", self._file),
                Route("/metrics", self._metrics),
                self._view("overview", Since, self._overview),
                self._view("holdings", Scope, _api.holdings),
                self._view("messages", Page, _api.messages),
                self._view("message", One, _api.message),
                self._view("causes", Search, _api.causes),
                self._view("letters", Members, _api.letters),
                self._action("pause", Scope, _api.pause),
                self._action("resume", Scope, _api.resume),
                self._action("retry-all", Scope, _api.retry_all),
                self._action("retry-cause", OfCause, _api.retry_cause),
                self._action("drop-cause", OfCause, _api.drop_cause),
                self._action("retry-letter", One, _api.retry_letter),
                self._action("drop-letter", One, _api.drop_letter),
                self._action("edit-letter", Edit, _api.edit_letter),
            ],
            exception_handlers=dict.fromkeys(failures, _failure),
            lifespan=self._lifespan,
        )

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_guard.HEADERS)
            await send(message)

        await self._app(connection, receive, send_guarded)

    def close(self) -> None:
        """Stop sampling, and close the queues. A mounted application gets no shutdown event."""
        self._history.stop()
        self._store.close()

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._history.start()
        try:
            yield
        finally:
            await run_in_threadpool(self.close)

    async def _file(self, request: Request) -> Response:
        # These hold nothing of any queue, so they need no token.
        name = request.path_params.get("name", "index.html")
        if name not in self._files:
            raise HTTPException(404)
        return Response(self._files[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    def _metrics(self, request: Request) -> Response:
        _guard.admit(request, self._token, self._metrics_token)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), media_type=media_type)

    def _overview(self, store: Store, asked: Since) -> dict[str, Any]:
        self._history.start()
        return _api.overview(store, self._history, asked)

    def _view(self, name: str, kind: type[Asked], view: Callable[[Store, Asked], object]) -> Route:
        def endpoint(request: Request) -> Response:
            _guard.admit(request, self._token)
            asked = msgspec.convert(dict(request.query_params), kind, strict=False)
            return _json(view(self._store, asked))

        return Route(f"/api/{name}", endpoint)

    def _action(self, name: str, kind: type[Asked], act: Callable[[Store, Asked], int]) -> Route:
        async def endpoint(request: Request) -> Response:
            _guard.admit(request, self._token)
            asked = msgspec.json.decode(await _body(request), type=kind)
            return _json({"count": await run_in_threadpool(act, self._store, asked)})

        return Route(f"/api/{name}", endpoint, methods=["POST"])


async def _body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BODY:
            raise HTTPException(413, "that is too large for the dashboard: use `stowq dead edit`")
    return body


def _json(value: object, status: int = 200) -> Response:
    return Response(json_text(value), status, media_type="application/json")


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = _json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, NotFound):
        return _json({"error": str(error)}, 404)
    askers_fault = (TypeError, ValueError, msgspec.DecodeError, TooLarge, Unsupported)
    return _json({"error": str(error)}, 400 if isinstance(error, askers_fault) else 503)
