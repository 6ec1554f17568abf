"""The routes that report counts and latencies, as JSON and as Prometheus text."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from stowq._errors import Error
from stowq.streams._admin.answers import Answer
from stowq.streams._admin.context import TheStream, TheView
from stowq.streams._stream import Counts, Stream, read_counts
from stowq.streams._timings import Sums

router = APIRouter(tags=["metrics"])

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_OF_A_STREAM = {
    "received_total": ("received", "Messages stored."),
    "relayed_total": ("relayed", "Deliveries that succeeded."),
    "failed_total": ("failed", "Deliveries that ended as dead letters."),
    "disk_bytes": ("disk_bytes", "The size of the stream's files."),
}
_OF_A_RELAY = {
    "ready_messages": ("ready", "Messages that wait for their turn."),
    "retrying_messages": ("delayed", "Messages that wait for another attempt."),
    "in_flight_messages": ("in_flight", "Deliveries under way."),
    "dead_letters": ("dead", "Messages that the relay has given up on."),
    "oldest_age_seconds": ("oldest_age", "How long the oldest ready message has waited."),
}


class StreamMetrics(Answer):
    stream_id: str
    total_messages_received: int
    total_messages_relayed: int
    total_messages_failed: int
    avg_ingest_latency_ms: float
    avg_relay_latency_ms: float
    channel_utilization: float
    disk_usage_bytes: int


class RelayStats(Answer):
    config_id: int
    ready: int
    delayed: int
    in_flight: int
    dead: int
    relayed: int
    dropped: int
    oldest_age_seconds: float | None
    paused: bool


class StreamStats(Answer):
    stream_id: str
    received: int
    stored: int
    relays: list[RelayStats]


class _Reading(NamedTuple):
    counts: Counts
    timings: Sums
    utilization: float


async def _read(stream: Stream) -> _Reading:
    utilization = min(1, stream.intake.waiting / stream.settings.channel_capacity)
    counts = await asyncio.to_thread(read_counts, stream)
    return _Reading(counts, await stream.share_timings(), utilization)


@router.get("/admin/streams/{streamId}/metrics")
async def show_stream_metrics(stream: TheStream) -> StreamMetrics:
    counts, sums, utilization = await _read(stream)
    return StreamMetrics(
        stream_id=stream.id,
        total_messages_received=counts.received,
        total_messages_relayed=counts.relayed,
        total_messages_failed=counts.failed,
        avg_ingest_latency_ms=round(1000 * sums.ingest_seconds / max(1, sums.requests), 3),
        avg_relay_latency_ms=round(1000 * sums.relay_seconds / max(1, sums.attempts), 3),
        channel_utilization=utilization,
        disk_usage_bytes=counts.disk_bytes,
    )


@router.get("/admin/streams/{streamId}/stats")
async def show_stream_stats(stream: TheStream) -> StreamStats:
    counts = await asyncio.to_thread(read_counts, stream)
    relays = [
        RelayStats(
            config_id=number,
            ready=stats.ready,
            delayed=stats.delayed,
            in_flight=stats.in_flight,
            dead=stats.dead,
            relayed=stats.acked,
            dropped=stats.dropped,
            oldest_age_seconds=stats.oldest_age,
            paused=stats.paused,
        )
        for number, stats in counts.relays.items()
    ]
    return StreamStats(
        stream_id=stream.id, received=counts.received, stored=counts.stored, relays=relays
    )


@router.get("/metrics", response_class=PlainTextResponse)
async def show_prometheus_metrics(view: TheView) -> Response:
    readings: dict[str, _Reading | None] = {}
    for name, stream in list(view.streams.items()):
        try:
            readings[name] = await _read(stream)
        except Error:
            if view.streams.get(name) is stream:  # Otherwise it has just been deleted.
                readings[name] = None
    return Response(generate_latest(_Scrape(readings)), media_type=_PROMETHEUS_TEXT)


class _Scrape(Collector):
    def __init__(self, readings: dict[str, _Reading | None]) -> None:
        self._all = readings
        self._readable = {name: each for name, each in readings.items() if each}

    def collect(self) -> Iterator[Metric]:
        up = {(name,): each is not None for name, each in self._all.items()}
        yield _family("stream_up", "1 if the stream's queue can be read.", up)
        readable = self._readable.items()
        for name, (field, summary) in _OF_A_STREAM.items():
            values = {(stream,): getattr(each.counts, field) for stream, each in readable}
            yield _family(f"stream_{name}", summary, values)
        used = {(stream,): each.utilization for stream, each in readable}
        yield _family("stream_channel_utilization", "This process's share of capacity.", used)
        for name, (field, summary) in _OF_A_RELAY.items():
            by_relay = {
                (stream, str(number)): getattr(stats, field) or 0
                for stream, each in readable
                for number, stats in each.counts.relays.items()
            }
            yield _family(f"relay_{name}", summary, by_relay, ["stream", "relay"])
        yield from self._latencies()

    def _latencies(self) -> Iterator[Metric]:
        ingest = SummaryMetricFamily(
            "stowq_stream_ingest_seconds", "From a whole body to its commit.", labels=["stream"]
        )
        relay = SummaryMetricFamily(
            "stowq_stream_relay_seconds", "The length of delivery attempts.", labels=["stream"]
        )
        for stream, (_, sums, _) in self._readable.items():
            ingest.add_metric([stream], sums.requests, sums.ingest_seconds)
            relay.add_metric([stream], sums.attempts, sums.relay_seconds)
        yield ingest
        yield relay


def _family(
    name: str, summary: str, values: Mapping[Any, float], labels: Sequence[str] = ("stream",)
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"stowq_{name}", summary, labels=labels)
    for own_labels, value in values.items():
        family.add_metric(own_labels, value)
    return family
