"""The table of every Prometheus metric, for `stowq.metrics` and the stream server.

A caller reads the figures of each subject into a mapping, and `families` picks out those that the
table names. The caller reports a missing `prometheus_client`, since it knows which extra is meant.
"""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any, Literal, NamedTuple, TypeAlias

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)

Subject: TypeAlias = Literal[
    "directory",
    "group",
    "queue",
    "application",
    "task",
    "jobs",
    "stream",
    "relay",
    "stream refusals",
    "server refusals",
    "pull",
    "stream group",
]
Readings: TypeAlias = Mapping[tuple[str, ...], Mapping[str, Any]]
"""The figures of each subject, by the values of its labels."""


class _Row(NamedTuple):
    """A counter if its name ends in "_total", and else a gauge, but for the two cases below."""

    name: str
    figure: str
    help: str
    samples: str | None = None
    """Makes it a summary: the figure that counts what has been added up."""
    buckets: str | None = None
    """Makes it a histogram: the figure that has the cumulative count for each upper bound."""


_LABELS: dict[Subject, list[str]] = {
    "directory": ["directory"],
    "group": ["directory", "queue", "partition", "group"],
    "queue": ["directory", "queue", "partition"],
    "application": ["directory"],
    "task": ["directory", "task"],
    "jobs": ["directory", "task", "state"],
    "stream": ["stream"],
    "relay": ["stream", "relay"],
    "stream refusals": ["stream", "reason"],
    "server refusals": ["reason"],
    "pull": ["stream", "group"],
    "stream group": ["stream", "group"],
}
_TABLE: dict[Subject, list[_Row]] = {
    "directory": [_Row("up", "up", "1 if every queue could be read.")],
    "group": [
        _Row("ready_messages", "ready", "Messages that wait for a reader."),
        _Row("delayed_messages", "delayed", "Messages that are not yet due."),
        _Row("in_flight_messages", "in_flight", "Messages that readers hold."),
        _Row("dead_letters", "dead", "Messages that the group has given up on."),
        _Row("lag_messages", "lag", "Messages that the group has yet to settle."),
        _Row(
            "oldest_age_seconds",
            "oldest_age",
            "How long the oldest ready message has waited; 0 if none is ready.",
        ),
        _Row("paused", "paused", "1 while delivery is paused."),
        _Row("acked_total", "acked", "Messages acked."),
        _Row("dead_lettered_total", "dead_lettered", "Dead letters made."),
        _Row("dropped_total", "dropped", "Messages that a limit has dropped."),
        _Row("expired_total", "expired", "Messages that expired before they were delivered."),
    ],
    "queue": [
        _Row("enqueued_total", "enqueued", "Messages stored."),
        _Row("disk_bytes", "disk_bytes", "The size of the queue's files."),
        _Row("torn_tails_total", "torn_tails", "Unconfirmed writes cut by recovery."),
        _Row("stalled", "stalled", "1 while a process keeps the queue's lock; otherwise absent."),
        _Row("queue_workers", "workers", "Live worker processes that serve the queue."),
    ],
    "application": [_Row("workers", "workers", "Live worker processes.")],
    "task": [
        _Row("job_successes_total", "successes", "Jobs that succeeded."),
        _Row("job_failures_total", "failures", "Attempts that failed."),
        _Row(
            "job_duration_seconds",
            "seconds",
            "How long successful attempts ran.",
            buckets="durations",
        ),
    ],
    "jobs": [
        _Row("jobs", "count", "Jobs in each state. One that has ended counts while it is kept."),
        _Row("task_messages", "messages", "Celery's or Dramatiq's messages in each state."),
    ],
    "stream": [
        _Row("stream_up", "up", "1 if the stream's queue can be read."),
        _Row("stream_received_total", "received", "Messages stored."),
        _Row("stream_repeats_total", "repeats", "Ingest requests that were repeats."),
        _Row("stream_relayed_total", "relayed", "Deliveries that succeeded."),
        _Row("stream_failed_total", "failed", "Deliveries that ended as dead letters."),
        _Row("stream_disk_bytes", "disk_bytes", "The size of the stream's files."),
        _Row("stream_channel_utilization", "utilization", "This process's share of capacity."),
        _Row(
            "stream_ingest_seconds",
            "ingest_seconds",
            "From a whole body to its commit.",
            "requests",
        ),
        _Row(
            "stream_relay_seconds", "relay_seconds", "The length of delivery attempts.", "attempts"
        ),
    ],
    "stream refusals": [_Row("stream_refused_total", "count", "Ingest requests refused.")],
    "server refusals": [
        _Row("server_refused_total", "count", "Requests refused before they reached a stream.")
    ],
    "pull": [
        _Row("pull_ready_messages", "ready", "Messages that wait for a worker."),
        _Row("pull_retrying_messages", "delayed", "Messages that wait for another attempt."),
        _Row("pull_in_flight_messages", "in_flight", "Messages that workers hold."),
        _Row("pull_dead_letters", "dead", "Messages that the group has given up on."),
        _Row("pull_paused", "paused", "1 while the group is paused."),
        _Row("pull_acked_total", "acked", "Messages that workers have acked."),
        _Row("pull_oldest_age_seconds", "oldest_age", "How long the oldest ready one has waited."),
    ],
    "stream group": [
        _Row("stream_group_lag_messages", "lag", "What a program's group has yet to settle."),
        _Row("stream_group_dead_letters", "dead", "Messages that the group has given up on."),
        _Row("stream_group_oldest_age_seconds", "oldest_age", "The oldest ready one's wait."),
    ],
    "relay": [
        _Row("relay_ready_messages", "ready", "Messages that wait for their turn."),
        _Row("relay_retrying_messages", "delayed", "Messages that wait for another attempt."),
        _Row("relay_in_flight_messages", "in_flight", "Deliveries under way."),
        _Row("relay_dead_letters", "dead", "Messages that the relay has given up on."),
        _Row("relay_paused", "paused", "1 while the relay is paused."),
        _Row("relay_backing_off", "backing_off", "1 while the relay waits for its endpoint."),
        _Row("relay_consecutive_failures", "consecutive_failures", "Since the endpoint worked."),
        _Row("relay_filtered_total", "filtered", "Messages that the filter did not pick."),
        _Row(
            "relay_oldest_age_seconds",
            "oldest_age",
            "How long the oldest ready message has waited.",
        ),
    ],
}


def families(subject: Subject, readings: Readings) -> Iterator[Metric]:
    """Every metric of `subject`. A figure of None counts as 0, and a missing one is left out."""
    for row in _TABLE[subject]:
        kind: Any = CounterMetricFamily if row.name.endswith("_total") else GaugeMetricFamily
        if row.samples:
            kind = SummaryMetricFamily
        elif row.buckets:
            kind = HistogramMetricFamily
        family = kind(f"stowq_{row.name}", row.help, labels=_LABELS[subject])
        for labels, figures in readings.items():
            if row.figure in figures:
                count = [figures[row.samples]] if row.samples else []
                if row.buckets:
                    count = [[(_bound(le), n) for le, n in figures[row.buckets].items()]]
                family.add_metric(labels, *count, figures[row.figure] or 0)
        yield family


def _bound(seconds: float) -> str:
    return "+Inf" if seconds == inf else str(float(seconds))
