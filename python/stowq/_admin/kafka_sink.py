"""Forwarding to Kafka, through an idempotent producer that waits for all replicas."""

import logging
import os
import re
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import parse_qsl, unquote

from stowq._admin.forward import BrokerUnavailable, Copy, Finish
from stowq._backend.location import shown
from stowq._errors import Error, missing_extra
from stowq._queue.codec import TOMBSTONE

try:
    from confluent_kafka import KafkaError, KafkaException, Producer
except ModuleNotFoundError:
    raise missing_extra("kafka", "a kafka:// URL") from None

_EXAMPLE = "kafka://host:9092/orders"
_URL = re.compile(
    r"kafka://(?:(?P<user>[^/?:]*):(?P<password>[^/?]*)@)?(?P<hosts>[\w.:,\[\]-]+)"
    r"(?:/(?P<topic>[\w.-]{0,249}))?(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.ASCII,
)
_REQUIRED = {
    "enable.idempotence": "true",
    "acks": "all",
    # For ever, so that an outage fails nothing and no later message overtakes.
    "message.timeout.ms": "0",
}
_ALIASES = ("request.required.acks", "delivery.timeout.ms", "retries", "message.send.max.retries")
_DEFAULTS = {
    "client.id": "stowq",
    # Where Kafka's Java client would put each key.
    "partitioner": "murmur2_random",
    "reconnect.backoff.max.ms": "2000",
    "batch.size": "1000000",
    "batch.num.messages": "10000",
    # The broker judges a message's size. It hangs up on a request of more than 100 MiB.
    "message.max.bytes": "100000000",
}
# A chunk leaves whole at its flush, and no sooner, whatever the URL says.
_LINGER = {"linger.ms": "60000", "queue.buffering.max.ms": "60000"}
# No less than Kafka's framing and our headers add to a message, and its framing to a batch.
_RECORD_BYTES, _BATCH_BYTES = 100, 512
# librdkafka reports a connection that ends during a handshake as a failure of that handshake.
_HUNG_UP = re.compile(
    r"transport failure|timed out|disconnected|connection (reset|closed)|broken pipe|\beof\b",
    re.IGNORECASE,
)
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_TRY_SECONDS = 2
# A broker that is only slow gets longer than one that is known to be away.
_SILENT_TRIES = 5
_SILENCE = "no answer"

log = logging.getLogger("stowq.kafka")
log.addHandler(logging.NullHandler())


class KafkaSink:
    def __init__(self, url: str, *, needs_topic: bool) -> None:
        if not (parts := _URL.fullmatch(url.strip())):
            raise ValueError(
                f"the URL must look like {_EXAMPLE}, with any of / ? in a password percent-encoded"
            )
        self._shown = shown(url.strip())
        self._topic: str | None = parts["topic"]
        if needs_topic and not self._topic:
            raise ValueError(f"{self._shown} names no topic: add one, as in {_EXAMPLE}")
        self._last_error = _SILENCE
        self._refusal: str | None = None
        self._known: set[str | None] = set()
        settings = _settings(parts)
        try:
            self.producer = Producer(settings | {"error_cb": self._on_error, "logger": log})
        except KafkaException as error:
            raise ValueError(f"{self._shown}: {error.args[0].str()}") from None
        self.batch_messages = int(settings["batch.num.messages"])
        largest = min(int(settings["batch.size"]), int(settings["message.max.bytes"]))
        self.chunk_bytes = self.batch_bytes = largest - _BATCH_BYTES

    def connect(self, sources: Sequence[str]) -> None:
        self.look_up(self._topic_of(sources[0]) if sources else self._topic or None, _SILENT_TRIES)

    def look_up(self, topic: str | None, tries: int = 1) -> None:
        """Learn a topic's partitions first, or a chunk would reach them in pieces."""
        if topic in self._known:
            return
        for _ in range(tries):
            try:
                self.producer.list_topics(topic, _TRY_SECONDS)
                self._known.add(topic)
                return
            except KafkaException:
                self.producer.poll(0)
            if self._refusal or self._last_error != _SILENCE:
                break
        raise self.outage()

    def send(self, source: str, copies: Sequence[Copy]) -> Finish:
        return _Sending(self, self._topic_of(source), copies).finish

    def close(self) -> None:
        self.producer.purge()

    def outage(self) -> Exception:
        if self._refusal:
            return Error(f"{self._shown} refused the connection: {self._refusal}")
        return BrokerUnavailable(f"Kafka at {self._shown} does not confirm: {self._last_error}")

    def failure(self, why: str) -> Error:
        return Error(f"{self._shown}: {why}")

    def _topic_of(self, source: str) -> str:
        return self._topic or source.partition("/")[0]

    def _on_error(self, error: KafkaError) -> None:
        in_handshake = error.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL)
        if in_handshake and not _HUNG_UP.search(error.str()):
            self._refusal = error.str()
        elif error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()


class _Sending:
    """Messages go in chunks that are each at most one batch to a partition.

    Kafka calls a whole batch too large. With no later batch on its way to overtake it, a refused
    one is sent again in smaller chunks, down to the message that is refused alone.
    """

    def __init__(self, sink: KafkaSink, topic: str, copies: Sequence[Copy]) -> None:
        self._sink = sink
        self._topic = topic
        self._copies = copies
        self._unsent = deque(range(len(copies)))
        self._chunk: list[int] = []
        self._errors: dict[int, KafkaError] = {}
        self._refused: dict[int, str] = {}

    def finish(self) -> dict[int, str]:
        sink = self._sink
        sink.look_up(self._topic)
        while self._unsent or self._chunk:
            try:
                if not self._chunk:
                    self._produce()
                if sink.producer.flush(_TRY_SECONDS):
                    raise sink.outage()
            except KafkaException as error:
                raise sink.failure(error.args[0].str()) from None
            self._handle_errors()
        return self._refused

    def _produce(self) -> None:
        sink, room = self._sink, self._sink.chunk_bytes
        while self._unsent and len(self._chunk) < sink.batch_messages:
            copy = self._copies[index := self._unsent[0]]
            room -= _size(copy)
            if self._chunk and room < 0:
                return
            ours = {"stowq-codec": copy.codec, "stowq-id": copy.id, **_selection(copy)}
            try:
                sink.producer.produce(
                    self._topic,
                    None if copy.codec == TOMBSTONE else copy.body,
                    copy.key,
                    timestamp=int(copy.time.timestamp() * 1000),
                    headers=[*(copy.headers | ours).items()],
                    on_delivery=partial(self._on_delivery, index),
                )
                self._chunk.append(index)
            except BufferError:
                if self._chunk:
                    return
                raise sink.failure(
                    f"a message of {len(copy.body):,} bytes does not fit in the producer's buffer: "
                    "raise queue.buffering.max.kbytes in the URL"
                ) from None
            except KafkaException as error:
                if error.args[0].code() not in _TOO_LARGE:
                    raise
                self._refuse(index, error.args[0])
            self._unsent.popleft()

    def _handle_errors(self) -> None:
        sink, chunk, errors = self._sink, self._chunk, self._errors
        self._chunk, self._errors = [], {}
        for error in errors.values():
            if error.code() not in _TOO_LARGE:
                raise sink.failure(error.str())
        if not errors:
            sink.chunk_bytes = min(sink.chunk_bytes * 5 // 4, sink.batch_bytes)
        elif len(chunk) == 1:
            self._refuse(chunk[0], errors[chunk[0]])
        else:
            sink.chunk_bytes = sum(_size(self._copies[index]) for index in errors) // 2
            self._unsent.extendleft(sorted(errors, reverse=True))

    def _on_delivery(self, index: int, error: KafkaError | None, _: object) -> None:
        if error is not None:
            self._errors[index] = error

    def _refuse(self, index: int, error: KafkaError) -> None:
        self._refused[index] = f"Kafka refused it: {error.str()}"


def _selection(copy: Copy) -> dict[str, str]:
    """Kafka acts on none of these, so they go along as headers."""
    headers = {
        "stowq-priority": str(copy.priority) if copy.priority else None,
        "stowq-tenant": copy.tenant,
        "stowq-expires": copy.expires and copy.expires.isoformat(),
    }
    return {name: text for name, text in headers.items() if text}


def _size(copy: Copy) -> int:
    """No less than its bytes in a batch."""
    texts = [copy.key or "", copy.codec, *copy.headers, *copy.headers.values()]
    texts += chain.from_iterable(_selection(copy).items())
    return len(copy.body) + sum(len(text.encode()) + 5 for text in texts) + _RECORD_BYTES


def _settings(parts: re.Match[str]) -> dict[str, Any]:
    given = dict(parse_qsl(parts["query"] or "", keep_blank_values=True))
    for name in given.keys() & {*_REQUIRED, *_ALIASES}:
        raise ValueError(f"{name} cannot be set: forward's promises rest on it")
    settings = _DEFAULTS | {"bootstrap.servers": parts["hosts"]}
    if parts["user"]:
        given = {
            "sasl.username": unquote(parts["user"]),
            "sasl.password": unquote(parts["password"]),
        } | given
    if "sasl.username" in given:
        # A password goes over TLS unless the URL says otherwise.
        settings |= {"security.protocol": "SASL_SSL", "sasl.mechanism": "PLAIN"}
        settings["sasl.password"] = os.environ.get("KAFKA_PASSWORD", "")
    return settings | given | _REQUIRED | _LINGER
