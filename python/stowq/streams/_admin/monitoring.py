"""The routes that report health, counts and latencies, as JSON and as Prometheus text."""

import asyncio
import math
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from pydantic import Field
from pydantic.alias_generators import to_camel

from stowq._backend.bus import PRIVATE
from stowq._errors import DiskFull, Error, NotFound
from stowq._native import __version__
from stowq._os import loops
from stowq._os.files import open_file, sync_path
from stowq._prometheus import Readings, families
from stowq._queue.queue import Queue
from stowq.streams._admin import relay_stats
from stowq.streams._admin.relay_stats import RelayStats
from stowq.streams._admin.responses import ResponseBody
from stowq.streams._admin.routes import TheRegistry, TheStream
from stowq.streams._refusals import Refusal
from stowq.streams._registry import Registry
from stowq.streams._settings import is_replay_group
from stowq.streams._stream import Stream

router = APIRouter()

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
# Anybody may ask for readiness, so the disk is tried no more often than this.
_PROBE_EVERY = 0.25
# With less than this free, a small file can still be written but a queue cannot grow.
_LEAST_FREE_BYTES = 2**20
_FULL = "the disk is full"


class Health(ResponseBody):
    status: str
    timestamp: datetime
    version: str
    problems: list[str]


class StreamMetrics(ResponseBody):
    stream_id: str
    total_messages_received: int
    total_messages_relayed: int
    total_messages_failed: int
    total_requests_refused: int
    avg_ingest_latency_ms: float
    avg_relay_latency_ms: float
    channel_utilization: float
    disk_usage_bytes: int


class GroupCounts(ResponseBody):
    name: str
    ready: int
    delayed: int
    in_flight: int
    dead: int
    acked: int
    dropped: int
    oldest_age_seconds: float | None
    paused: bool


class GroupStats(GroupCounts):
    waiting_polls: int = Field(description="In the process that answers.")


class StreamStats(ResponseBody):
    stream_id: str
    received: int
    stored: int
    repeats: int = Field(description="Ingest requests that were repeats, and stored nothing.")
    refused: dict[str, int] = Field(description="Refused ingest requests, by reason.")
    relays: list[RelayStats]
    groups: list[GroupStats]
    other_groups: list[GroupCounts] = Field(description="Those of programs and commands.")


class Readiness:
    """Finds out whether the disk takes writes."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._probing = asyncio.Lock()
        self._probed = -math.inf
        self._problem: str | None = None

    async def problem(self) -> str | None:
        if any(stream.lately_found_full for stream in self._registry.streams.values()):
            return _FULL
        async with self._probing:
            if time.monotonic() - self._probed > _PROBE_EVERY:
                self._problem = await loops.run(partial(_probe, self._registry.catalog.run))
                self._probed = time.monotonic()
        return self._problem


def _probe(directory: Path) -> str | None:
    try:
        if shutil.disk_usage(directory).free < _LEAST_FREE_BYTES:
            return _FULL
        with open(open_file(directory / "probe", os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"ready\n")
        sync_path(directory / "probe")
    except DiskFull:
        return _FULL
    except OSError as error:
        return f"the disk takes no writes: {error.strerror}"
    return None


@router.get("/health", tags=["health"])
async def show_health(registry: TheRegistry, request: Request) -> Health:
    """The status is "degraded" while a lock is stalled. With the API key, its holder is named."""
    stalls = [("the settings", registry.bulkhead.stall)]
    stalls += [("a stream", each.bulkhead.stall) for each in registry.streams.values()]
    problems = [
        str(stall) if request.auth else f"a process holds the lock of {what} and is not letting go"
        for what, stall in stalls
        if stall
    ]
    return _health("degraded" if problems else "healthy", problems)


@router.get("/health/ready", tags=["health"])
async def show_readiness(request: Request) -> Health:
    """Whether the store takes writes."""
    if problem := await request.app.state.readiness.problem():
        raise Refusal(503, problem)
    return _health("ready", [])


def _health(status: str, problems: list[str]) -> Health:
    now = datetime.now(UTC)
    return Health(status=status, timestamp=now, version=__version__, problems=problems)


def _counts(stream: Stream, queue: Queue[Any]) -> dict[str, Any]:
    """They come from the queue, so they are the same in every process."""
    settings, relays = stream.settings, {}
    for number, relay in settings.relays.items():
        with suppress(NotFound):  # Deleted just now.
            relays[number] = relay_stats.figures(stream, relay, queue)
    known = {*settings.groups, *(relay.group for relay in settings.relays.values())}
    others = [
        name
        for name in queue.groups
        if not (name in known or name.startswith(PRIVATE) or is_replay_group(name))
    ]
    whole = next(iter(relays.values()), None) or asdict(queue.stats())
    return {
        "received": whole["enqueued"],
        "relayed": settings.past_relayed + sum(each["acked"] for each in relays.values()),
        "failed": settings.past_failed + sum(each["dead_lettered"] for each in relays.values()),
        "stored": queue._inner.count(0, queue._inner.locate("latest")),
        "disk_bytes": whole["disk_bytes"],
        "relays": relays,
        "groups": _group_counts(settings.groups, queue),
        "other_groups": _group_counts(others, queue),
    }


def _group_counts(names: Iterable[str], queue: Queue[Any]) -> dict[str, dict[str, Any]]:
    groups = {}
    for name in names:
        with suppress(NotFound):
            stats = queue.stats(name)
            groups[name] = asdict(stats) | {"lag": stats.ready + stats.delayed + stats.in_flight}
    return groups


async def _figures(stream: Stream) -> dict[str, Any]:
    """Under the names that the table in `stowq._prometheus` has for them."""
    utilization = min(1, stream.waiting / stream.settings.channel_capacity)
    counts = await stream.call(partial(_counts, stream))
    timings = asdict(await stream.share_timings())
    return {"up": True, "utilization": utilization, **counts, **timings}


@router.get("/admin/streams/{streamId}/metrics", tags=["metrics"])
async def show_stream_metrics(stream: TheStream) -> StreamMetrics:
    figures = await _figures(stream)

    def average_ms(seconds: str, count: str) -> float:
        return float(round(1000 * figures[seconds] / max(1, figures[count]), 3))

    return StreamMetrics(
        stream_id=stream.id,
        total_messages_received=figures["received"],
        total_messages_relayed=figures["relayed"],
        total_messages_failed=figures["failed"],
        total_requests_refused=sum((await stream.refusals.share()).values()),
        avg_ingest_latency_ms=average_ms("ingest_seconds", "requests"),
        avg_relay_latency_ms=average_ms("relay_seconds", "attempts"),
        channel_utilization=figures["utilization"],
        disk_usage_bytes=figures["disk_bytes"],
    )


@router.get("/admin/streams/{streamId}/stats", tags=["metrics"])
async def show_stream_stats(stream: TheStream) -> StreamStats:
    counts = await stream.call(partial(_counts, stream))
    relays = [RelayStats(**each) for each in counts.pop("relays").values()]
    refused = {to_camel(reason): n for reason, n in (await stream.refusals.share()).items()}
    counts["groups"] = [
        GroupStats(
            name=name,
            oldest_age_seconds=it["oldest_age"],
            waiting_polls=stream.waiting_polls[name],
            **it,
        )
        for name, it in counts["groups"].items()
    ]
    counts["other_groups"] = [
        GroupCounts(name=name, oldest_age_seconds=it["oldest_age"], **it)
        for name, it in counts["other_groups"].items()
    ]
    counts["repeats"] = (await stream.share_timings()).repeats
    return StreamStats(stream_id=stream.id, refused=refused, relays=relays, **counts)


@router.get("/metrics", response_class=PlainTextResponse, tags=["metrics"])
async def show_prometheus_metrics(registry: TheRegistry) -> Response:
    streams: dict[tuple[str, ...], dict[str, Any]] = {}
    relays: dict[tuple[str, ...], dict[str, Any]] = {}
    refusals: dict[tuple[str, ...], dict[str, Any]] = {}
    for name, stream in list(registry.streams.items()):
        refused = await stream.refusals.share()
        figures: dict[str, Any] = {"up": False, "relays": {}}
        if not stream.bulkhead.stall:  # A scrape must not wait for a stall that is known.
            with suppress(Error):
                figures = await _figures(stream)
        if registry.streams.get(name) is stream:  # Otherwise it has just been deleted.
            streams[(name,)] = figures
            refusals |= {(name, reason): {"count": n} for reason, n in refused.items()}
            relays |= {(name, str(n)): each for n, each in figures["relays"].items()}
    metrics = [*families("stream", streams), *families("relay", relays)]
    counted = await registry.refusals.share()
    others: Readings = {(reason,): {"count": n} for reason, n in counted.items()}
    metrics += [*families("stream refusals", refusals), *families("server refusals", others)]

    def groups(kind: str) -> Readings:
        return {
            (*stream_id, name): stats
            for stream_id, figures in streams.items()
            for name, stats in figures.get(kind, {}).items()
        }

    metrics += families("pull", groups("groups"))
    metrics += families("stream group", groups("other_groups"))
    collector: Any = SimpleNamespace(collect=lambda: metrics)
    return Response(generate_latest(collector), media_type=_PROMETHEUS_TEXT)
