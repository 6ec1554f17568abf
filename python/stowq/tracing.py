"""OpenTelemetry spans for sending and processing, joined by a context in the message's headers.

Names follow OpenTelemetry's semantic conventions for messaging. Without a configured tracer
provider no span is recorded, and a context that is already current still travels.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from stowq._errors import missing_extra
from stowq._native import __version__
from stowq._reports import describe, exc_info

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise missing_extra("otel", "stowq.tracing") from error

__all__ = ["process", "send"]

_tracer = trace.get_tracer("stowq", __version__)


class _Located(Protocol):
    @property
    def path(self) -> str: ...


class _Received(Protocol):
    @property
    def headers(self) -> Mapping[str, str]: ...


@contextmanager
def send(
    destination: str | _Located,
    headers: Mapping[str, str] | None = None,
    *,
    count: int | None = None,
) -> Iterator[dict[str, str]]:
    """Run the block in a producer span, whose context travels in the message's headers.

    An exception that leaves the block is recorded on the span.

    Args:
        destination: The queue, or any name, such as a topic's.
        headers: The message's own headers. They are not changed.
        count: How many messages are sent, if it is a batch.

    Yields:
        The headers to store: `headers`, and the span's context.
    """
    facts = {"messaging.batch.message_count": count}
    with _span("send", trace.SpanKind.PRODUCER, destination, facts, []):
        carrier = dict(headers or {})
        propagate.inject(carrier)
        yield carrier


@contextmanager
def process(
    destination: str | _Located, message: _Received, *, group: str | None = None
) -> Iterator[trace.Span]:
    """Run the block in a consumer span, in the trace of the span that sent `message`.

    An exception that leaves the block is recorded on the span.

    Args:
        destination: The queue, or any name, such as a topic's.
        message: A message or an event. If its headers carry no context, the current span is the
            parent.
        group: The group that received it.

    Yields:
        The span, for attributes of your own.
    """
    ambient = trace.get_current_span().get_span_context()
    # On top of the current context, which stays the parent if the message brings none.
    carried = propagate.extract(message.headers, context.get_current())
    sender = trace.get_current_span(carried).get_span_context()
    links = [trace.Link(each) for each in (sender, ambient) if each.is_valid and sender != ambient]
    identity = {
        "messaging.consumer.group.name": group,
        "messaging.message.id": getattr(message, "position", getattr(message, "offset", None)),
        "messaging.destination.partition.id": getattr(message, "partition", None),
    }
    facts = {name: str(fact) for name, fact in identity.items() if fact is not None}
    token = context.attach(carried)
    try:
        with _span("process", trace.SpanKind.CONSUMER, destination, facts, links) as span:
            yield span
    finally:
        context.detach(token)


@contextmanager
def _span(
    operation: str,
    kind: trace.SpanKind,
    destination: str | _Located,
    facts: Mapping[str, str | int | None],
    links: list[trace.Link],
) -> Iterator[trace.Span]:
    name = destination if isinstance(destination, str) else os.path.basename(destination.path)
    attributes = {
        "messaging.system": "stowq",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": name,
        **{key: fact for key, fact in facts.items() if fact is not None},
    }
    with _tracer.start_as_current_span(
        f"{operation} {name}",
        kind=kind,
        attributes=attributes,
        links=links,
        # OpenTelemetry's own recording raises if describing the exception does.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            if span.is_recording():
                span.set_attribute("error.type", type(error).__qualname__)
                span.record_exception(exc_info(error)[1])
                span.set_status(trace.StatusCode.ERROR, describe(error)[0])
            raise
