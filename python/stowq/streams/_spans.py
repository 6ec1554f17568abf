"""A stream's OpenTelemetry spans. This is imported only for a stream that names a collector."""

import logging
import socket
import time
from collections.abc import Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode
from yarl import URL

from stowq._native import Message, __version__
from stowq.streams._addresses import why_blocked
from stowq.streams._log import ThrottledLog

_EXPORT_TIMEOUT = 2
_EXPORT_EVERY_MS = 1000
_GRPC_PORT = 443


class _GuardedExporter(SpanExporter):
    """Resolves the collector's name itself, and gives gRPC only addresses that it has judged."""

    def __init__(self, stream_id: str, endpoint: str) -> None:
        self._url = URL(endpoint)
        self._log = ThrottledLog(f"stream {stream_id}")
        self._addresses: set[str] = set()
        self._exporter: OTLPSpanExporter | None = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            exporter = self._exporter_for(self._resolved())
        except Exception as error:
            self._log.log(logging.ERROR, f"no spans are sent: {error}")
            return SpanExportResult.FAILURE
        return exporter.export(spans)

    def _resolved(self) -> list[str]:
        found = socket.getaddrinfo(self._url.raw_host, None, type=socket.SOCK_STREAM)
        problems = {str(each[4][0]): why_blocked(str(each[4][0])) for each in found}
        if allowed := [address for address, problem in problems.items() if problem is None]:
            return allowed
        raise OSError(next(iter(problems.values())))

    def _exporter_for(self, addresses: list[str]) -> OTLPSpanExporter:
        if self._exporter is None or self._addresses != set(addresses):
            self.shutdown()
            port = self._url.explicit_port or _GRPC_PORT
            # A list of addresses has one family, so those of IPv4 go in their mapped form.
            places = (f"[{a}]:{port}" if ":" in a else f"[::ffff:{a}]:{port}" for a in addresses)
            options: Any = (
                # The name that the certificate must have.
                ("grpc.default_authority", self._url.raw_authority),
                ("grpc.enable_http_proxy", 0),
            )
            self._exporter = OTLPSpanExporter(
                "ipv6:" + ",".join(places),
                insecure=self._url.scheme == "http",
                timeout=_EXPORT_TIMEOUT,
                channel_options=options,
            )
            self._addresses = set(addresses)
        return self._exporter

    def shutdown(self) -> None:
        exporter, self._exporter = self._exporter, None
        if exporter is not None:
            exporter.shutdown()


class Spans:
    """Sent from a thread through a bounded buffer, so a slow collector delays no message."""

    def __init__(self, stream_id: str, endpoint: str) -> None:
        self.endpoint = endpoint
        self._tags = {"stream.id": stream_id, "messaging.system": "stowq"}
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "stowq"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = _GuardedExporter(stream_id, endpoint)
        processor = BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS)
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("stowq.streams", __version__)

    def commit(self, seconds: float, messages: int, error: str | None) -> None:
        tags = {"messaging.batch.message_count": messages}
        self._record("commit", SpanKind.PRODUCER, seconds, tags, error)

    def relay(self, seconds: float, relay: int, message: Message[Any], error: str | None) -> None:
        tags = {
            "relay.id": relay,
            "relay.attempt": message.attempt,
            "messaging.message.id": str(message.position),
        }
        self._record("relay", SpanKind.CLIENT, seconds, tags, error)

    def _record(
        self, name: str, kind: SpanKind, seconds: float, tags: dict[str, Any], error: str | None
    ) -> None:
        end = time.time_ns()
        span = self._tracer.start_span(
            name, Context(), kind, self._tags | tags, start_time=end - int(seconds * 1e9)
        )
        if error is not None:
            span.set_status(StatusCode.ERROR, error)
        span.end(end)

    def close(self) -> None:
        """Send what is buffered. It blocks."""
        self._provider.shutdown()
