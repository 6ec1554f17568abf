"""Row 12: HTTP ingest, against a handler that does nothing on the same server."""

import os
import statistics
import time
from itertools import islice
from typing import Any

import stowq
from benches.harness import AtMost, Ratio, Row, Trial
from benches.http_servers import MODULES, Load, follow_lifespan, serve, serve_stream, wrk

_CONNECTIONS = 128
_LINES = 100
_SYNCS = 1000
# Syncs back to back are quicker than any request can get. This is less than the time between the
# syncs of two requests in a row, even if the handler did nothing else.
_PAUSE = 0.0002
_NEEDS: dict[str, Any] = {"modules": MODULES, "programs": ("wrk",)}
_READING = "a handler that only reads the body"


def _json_line(trial: Trial) -> bytes:
    return b'"%s"' % trial.messages(1)[0][2:]


def load_stowq(trial: Trial, connections: int, seconds: int, lines: int | None = None) -> Load:
    line = _json_line(trial)
    route, body = ("/batch", b"\n".join([line] * lines)) if lines else ("", line)
    port = serve_stream(trial)
    load = wrk(trial, port, f"/streams/s/ingest{route}", body, connections, seconds)
    confirmed = load.answered * (lines or 1)
    with stowq.Queue(trial.path / "streams" / "s", create=False) as queue:
        # Those after them are requests that wrk left unanswered when its time was up.
        stored = [record.raw for record in islice(queue.replay(), confirmed)]
    trial.check([line] * confirmed, stored)
    return load


def load_empty_handler(trial: Trial, connections: int, seconds: int, reads: bool = False) -> Load:
    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await follow_lifespan(receive, send)
            return
        if reads:
            await receive()
        await send({"type": "http.response.start", "status": 202, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    load = wrk(trial, serve(trial, lambda: app), "/", _json_line(trial), connections, seconds)
    trial.check([load.answered], [load.answered - load.failed])
    return load


def _rate(load: Load) -> float:
    return load.answered / load.seconds


ingest = Row(
    "12",
    "HTTP ingest, 128 connections, 202 after the sync",
    unit="requests/s",
    targets=[Ratio(0.85, _READING), Ratio(None, "limit")],
    method="wrk shares the cores with one server process. The limit is an ASGI handler on the "
    "same server that answers 202 without reading the body.",
)
ingest.contender("stowq", **_NEEDS)(lambda trial: _rate(load_stowq(trial, _CONNECTIONS, 2)))
ingest.contender("limit", **_NEEDS)(lambda trial: _rate(load_empty_handler(trial, _CONNECTIONS, 1)))
ingest.contender(_READING, role="baseline", **_NEEDS)(
    lambda trial: _rate(load_empty_handler(trial, _CONNECTIONS, 1, reads=True))
)

batches = Row(
    "12-batch",
    f"HTTP ingest by the batch route, {_LINES} lines a request",
    targets=[Ratio(7, "limit")],
    method="The limit is the empty handler, counted at one message a request.",
)
batches.contender("stowq", **_NEEDS)(
    lambda trial: _LINES * _rate(load_stowq(trial, _CONNECTIONS, 1, _LINES))
)
batches.contender("limit", **_NEEDS)(
    lambda trial: _rate(load_empty_handler(trial, _CONNECTIONS, 1))
)

lone = Row(
    "12-lone",
    "HTTP ingest, one request at a time",
    unit="ms",
    targets=[
        AtMost(
            2,
            "syncs more than the empty handler's time",
            lambda medians: (medians["stowq"] - medians["limit"]) / medians["one sync"],
        )
    ],
    method="Medians. The sync is a `pwrite` and an `fdatasync` in space that was written before, "
    f"after a pause of {1000 * _PAUSE} ms, as between two requests.",
)
lone.contender("stowq", **_NEEDS)(lambda trial: load_stowq(trial, 1, 1).median_ms)
lone.contender("limit", **_NEEDS)(lambda trial: load_empty_handler(trial, 1, 1).median_ms)


@lone.contender("one sync", role="baseline")
def one_sync(trial: Trial) -> float:
    messages, times = trial.messages(_SYNCS), []
    sync = getattr(os, "fdatasync", os.fsync)
    with open(trial.path / "file", "w+b", buffering=0) as file:
        for message in messages:
            file.write(bytes(len(message)))
        sync(file)
        for index, message in enumerate(messages):
            time.sleep(_PAUSE)
            started = time.perf_counter()
            os.pwrite(file.fileno(), message, index * len(message))
            sync(file)
            times.append(time.perf_counter() - started)
    trial.check([b"".join(messages)], [(trial.path / "file").read_bytes()])
    return 1000 * statistics.median(times)
