"""The dashboard's routes."""

import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, get_type_hints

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

from stowq._admin.store import Store, skipping_stalled
from stowq._admin.text import json_text
from stowq._errors import Error, NotFound, TooLarge, Unsupported
from stowq._os.locks import run_unlocked
from stowq.metrics import Collector
from stowq.ui import _api, _guard, _jobs
from stowq.ui._history import History
from stowq.ui._text import MOST_EDITED

# JSON spells a character in up to six bytes.
_MOST_BODY = 8 * MOST_EDITED
_MEDIA_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


def create_app(
    path: str | os.PathLike[str],
    *,
    token: str,
    metrics_token: str | None = None,
    read_only: bool = False,
) -> "Dashboard":
    """Make the dashboard of a directory, to run or to mount. Open it as `PREFIX/#token=TOKEN`.

    Args:
        path: A queue, bus, tasks, streams or broker directory, or its URL.
        token: Allows everything. It is 16 to 512 ASCII characters, with no spaces.
        metrics_token: A second token, which allows only `/metrics`.
        read_only: Show everything, and refuse every change.

    Returns:
        An ASGI application.

    Raises:
        NotFound: There is no such directory at `path`.
        ValueError: A token is too short or too long, or has other characters.
    """
    _guard.check_token("token", token)
    if metrics_token is not None:
        _guard.check_token("metrics token", metrics_token)
    return Dashboard(Store(path), token, metrics_token or token, read_only)


class Dashboard:
    """An ASGI application, made by `create_app`. It opens queues at the first request."""

    def __init__(self, store: Store, token: str, metrics_token: str, read_only: bool) -> None:
        self._store = store
        self._token = token
        self._metrics_token = metrics_token
        self._read_only = read_only
        self._history = History(store)
        self._registry = CollectorRegistry()
        self._registry.register(Collector(store.location))
        self._files = dict(_read_all(files("stowq.ui") / "static"))
        failures = (HTTPException, Error, OSError, TypeError, ValueError, msgspec.DecodeError)
        views: list[Callable[[Store, Any], object]] = [*_api.VIEWS]
        actions: list[Callable[[Store, Any], int]] = [*_api.ACTIONS]
        if store.kind == "tasks":
            views += _jobs.VIEWS
            actions += _jobs.ACTIONS
        self._app = Starlette(
            routes=[
                Route("/", self._file),
                Route("/static/{name:path}", self._file),
                Route("/metrics", self._metrics),
                self._view("overview", self._overview),
                *(self._view(view.__name__, view) for view in views),
                *(self._action(act.__name__.replace("_", "-"), act) for act in actions),
            ],
            exception_handlers=dict.fromkeys(failures, _failure),
            lifespan=self._lifespan,
        )

    async def __call__(self, connection: Connection, receive: Receive, send: Send) -> None:
        """Serve one ASGI connection."""

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_guard.HEADERS)
            await send(message)

        await self._app(connection, receive, send_guarded)

    def close(self) -> None:
        """Stop sampling, and close the queues.

        A server's shutdown does this. A mounted application gets no such event, so call it there.
        """
        run_unlocked(self._close)

    def _close(self) -> None:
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

    def _overview(self, store: Store, asked: _api.Since) -> dict[str, Any]:
        self._history.start()
        return _api.overview(store, self._history, asked) | {"read_only": self._read_only}

    def _view(self, name: str, view: Callable[[Store, Any], object]) -> Route:
        kind = get_type_hints(view)["asked"]

        def endpoint(request: Request) -> Response:
            _guard.admit(request, self._token)
            asked = msgspec.convert(dict(request.query_params), kind, strict=False)
            # Every page shows the overview's errors, which name a stalled queue.
            with skipping_stalled(lambda name, stall: None):
                return _json(view(self._store, asked))

        return Route(f"/api/{name}", endpoint)

    def _action(self, name: str, act: Callable[[Store, Any], int]) -> Route:
        kind = get_type_hints(act)["asked"]

        async def endpoint(request: Request) -> Response:
            _guard.admit(request, self._token)
            if self._read_only:
                raise HTTPException(403, "this dashboard is read-only")
            asked = msgspec.json.decode(await _body(request), type=kind)
            count = await run_in_threadpool(skipping_stalled(_refuse)(act), self._store, asked)
            return _json({"count": count})

        return Route(f"/api/{name}", endpoint, methods=["POST"])


def _read_all(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _read_all(each, f"{prefix}{each.name}/")
        else:
            yield prefix + each.name, each.read_bytes()


def _refuse(name: str, stall: Error) -> None:
    """An action fails on a stalled queue, since to skip it would look like success."""
    raise stall


async def _body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_BODY:
            raise HTTPException(413, "that is too large for the dashboard: use `stowq dead edit`")
    return body


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json_text(value), status, headers, media_type="application/json")


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, NotFound):
        return _json({"error": str(error)}, 404)
    askers_fault = (TypeError, ValueError, msgspec.DecodeError, TooLarge, Unsupported)
    return _json({"error": str(error)}, 400 if isinstance(error, askers_fault) else 503)
