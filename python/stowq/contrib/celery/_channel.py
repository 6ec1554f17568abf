"""kombu's channel: declaring, publishing, consuming and settling."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from amqp.protocol import queue_declare_ok_t
from kombu.exceptions import ChannelError
from kombu.transport import virtual
from kombu.transport.base import to_rabbitmq_queue_arguments
from kombu.utils.uuid import uuid

import stowq
from stowq import Closed, Corrupt, DeadLetter, LeaseLost, Reader, Stalled
from stowq._os.fork import load
from stowq.contrib._broker.last_attempts import LastAttempts, cause_of
from stowq.contrib.celery._bindings import Address, Binding
from stowq.contrib.celery._broker import REVOKED, Broker
from stowq.contrib.celery._envelope import Payload, eta_beyond, pack, unpack

_log = logging.getLogger("stowq")
_TRANSIENT = 1  # AMQP's delivery mode
_MAILBOX = ".pidbox"  # how the name of a worker's queue for commands ends


class Message(virtual.Message):
    held: stowq.Message[Any]
    source: tuple[Broker, Address]
    last_attempts: LastAttempts | None = None
    failure: BaseException | None = None
    """Why its task has failed. With one, an ack makes a dead letter of it."""
    crash: Exception | None = None
    """What its consumer raised when it was delivered."""

    def _decode(self) -> Any:
        try:
            return super()._decode()
        except Exception as error:
            self.failure = error  # Celery acks what it cannot decode.
            raise

    def fail_after_ack(self, error: BaseException) -> None:
        broker, queue = self.source
        # It must not wait for room, which only this worker may be able to make.
        broker.failures.send_copy(self.held, error, partial(broker.send, queue, timeout=0))


class _Consumer(NamedTuple):
    tag: str
    queue: str
    reader: Reader[Any]
    no_ack: bool
    callback: Callable[[Message], object]


class Channel(virtual.Channel):
    """It holds what it has delivered until that is settled, or it closes, or its process dies."""

    supports_fanout = True

    def __init__(self, connection: Any, **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)
        self._broker: Broker = connection.broker
        self.takes_commands = False
        self._prefetch_count = 0
        self._tags = count(1)
        self._unsettled: dict[int, Message] = {}
        self._turns: deque[_Consumer] = deque()
        # A reader outlasts its consumer, since a worker that is stopping still runs what it holds.
        self._readers: dict[str, Reader[Any]] = {}
        self._last_attempts: dict[str, LastAttempts] = {}

    # Declaring

    def prepare_queue_arguments(self, arguments: Any, **options: Any) -> Any:
        return to_rabbitmq_queue_arguments(arguments, **options)

    def queue_declare(
        self,
        queue: str | None = None,
        passive: bool = False,
        exclusive: bool = False,
        auto_delete: bool = False,
        arguments: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        name = queue or f"amq.gen-{uuid()}"
        if passive:
            if not self._broker.named(name):
                text = f"NOT_FOUND - no queue {name!r} in {self._broker.directory.root}"
                raise ChannelError(text, (50, 10), "Channel.queue_declare", "404")
        elif exclusive or auto_delete:
            max_age = (arguments or {}).get("x-message-ttl", 0) / 1000
            # Two workers with one name must each get every command.
            self.connection.own(name, alone=exclusive or name.endswith(_MAILBOX), max_age=max_age)
        return queue_declare_ok_t(name, self._size(name), 0)

    def queue_delete(
        self, queue: str, if_unused: bool = False, if_empty: bool = False, **kwargs: Any
    ) -> None:
        if (if_empty and self._size(queue)) or self.connection.disown(queue):
            return
        if (address := Address(queue)) in self._broker.named(queue):
            bindings = self._broker.bindings
            bindings.remove(each for each in bindings.all() if each.queue == address)
            self._purge(queue)  # The folder stays, with its dead letters.

    def queue_bind(
        self, queue: str, exchange: str | None = None, routing_key: str = "", **kwargs: Any
    ) -> None:
        if exchange:
            kind = self.typeof(exchange).type
            binding = Binding(exchange, routing_key or "", self._address(queue), kind)
            self._broker.bindings.add(binding)

    def queue_unbind(
        self, queue: str, exchange: str | None = None, routing_key: str = "", **kwargs: Any
    ) -> None:
        if exchange:
            binding = Binding(exchange, routing_key or "", self._address(queue))
            self._broker.bindings.remove([binding])

    def exchange_delete(self, exchange: str, **kwargs: Any) -> None:
        if exchange:
            self._broker.bindings.remove(self._broker.bindings.of(exchange))
            self.state.exchanges.pop(exchange, None)

    def list_bindings(self) -> list[tuple[str, str, str]]:
        bindings = [each for each in self._broker.bindings.all() if each.exchange]
        return [(each.queue.name, each.exchange, each.routing_key) for each in bindings]

    def _address(self, name: str) -> Address:
        owned: Address | None = self.connection.owned(name)
        return owned or next(iter(self._broker.named(name)), Address(name))

    def _size(self, queue: str) -> int:
        handle = self._broker.queue(self._address(queue))
        return 0 if handle is None else handle.stats().ready

    def _purge(self, queue: str) -> int:
        if (handle := self._broker.queue(self._address(queue))) is None:
            return 0
        stats = handle.stats()
        handle.seek("latest")
        return stats.ready + stats.delayed

    # Publishing

    def basic_publish(
        self, message: Payload, exchange: str | None, routing_key: str, **kwargs: Any
    ) -> None:
        properties = message["properties"]
        if exchange:
            queues = self._route(exchange, routing_key or "")
        else:
            queues = self._broker.named(routing_key)
            # A reply to a client that has gone must not make a queue that nobody will read.
            if not queues and not _may_be_reply(message):
                queues = [Address(routing_key)]
        if queues:
            properties["delivery_info"].update(exchange=exchange, routing_key=routing_key)
            item = pack(message, self.connection.priority_direction)
            for queue in queues:
                self._broker.send(queue, item)

    def _route(self, exchange: str, routing_key: str) -> list[Address]:
        queues: set[Address] = set()
        for binding in self._broker.bindings.of(exchange):
            kind = self.exchange_types[binding.exchange_type]
            row = kind.prepare_bind(binding.queue, exchange, binding.routing_key, None)
            queues |= kind.lookup([row], exchange, routing_key, None)
        return list(queues)

    # Consuming

    def basic_qos(
        self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False
    ) -> None:
        self._prefetch_count = prefetch_count
        self.connection.wake()

    def basic_consume(
        self,
        queue: str,
        no_ack: bool,
        callback: Callable[[Message], object],
        consumer_tag: str,
        **kwargs: Any,
    ) -> None:
        self._turns.append(_Consumer(consumer_tag, queue, self._reader(queue), no_ack, callback))
        self.takes_commands |= queue.endswith(_MAILBOX)
        self.connection.wake()

    def basic_cancel(self, consumer_tag: str) -> None:
        self._turns = deque(each for each in self._turns if each.tag != consumer_tag)

    def basic_get(self, queue: str, no_ack: bool = False, **kwargs: Any) -> Message | None:
        return self._receive(queue, self._reader(queue), no_ack)

    def message_to_python(self, raw_message: Message) -> Message:
        return raw_message

    def wanted(self) -> list[_Consumer]:
        """The consumers that may be given a message now."""
        if 0 < self._prefetch_count <= len(self._unsettled):
            return [each for each in self._turns if each.no_ack]
        return list(self._turns)

    def deliver(self) -> bool:
        """Give one message to its consumer, if one is ready."""
        for consumer in self.wanted():
            message = self._receive(consumer.queue, consumer.reader, consumer.no_ack)
            if message is not None:
                if self.connection.queues_take_turns and consumer in self._turns:
                    self._turns.rotate(-1 - self._turns.index(consumer))
                try:
                    consumer.callback(message)
                except Exception as error:
                    message.crash = error
                    raise
                return True
        return False

    def report_spent(self, tell: Callable[[Message, str], object]) -> None:
        """Call `tell` with each message of its queues that has run out of attempts, and why."""

        def tell_of(letter: DeadLetter[Any]) -> None:
            tell(Message(self._payload(letter), channel=self), cause_of(letter))

        for each in list(self._last_attempts.values()):
            each.report(tell_of)

    def stop_reading(self, queue: str) -> None:
        """Cancel the queue's consumers, and give back what they hold."""
        self._turns = deque(each for each in self._turns if each.queue != queue)
        if (reader := self._readers.pop(queue, None)) is not None:
            self.connection.update_event_loop()  # It must not watch a closed descriptor.
            reader.close()

    def _reader(self, name: str) -> Reader[Any]:
        if name not in self._readers:
            if self._address(name).temporary_id:
                self.connection.own(name, alone=False, max_age=None)
            else:
                directory, retry = self._broker.directory, self.connection.retry
                self._last_attempts[name] = LastAttempts(directory, name, retry)
            queue = self._broker.queue(self._address(name))
            assert queue is not None  # This connection keeps it alive.
            self._readers[name] = queue.reader(retry=self.connection.retry)
        return self._readers[name]

    def _receive(self, queue: str, reader: Reader[Any], no_ack: bool) -> Message | None:
        while True:
            try:
                held = reader.try_recv()
            except Stalled:  # The queue has logged who holds it up.
                return None
            except Corrupt as damage:
                if not damage.positions:
                    raise
                _log.error("damaged messages have become dead letters: %s", damage)
                continue
            if held is None:
                return None
            if self._broker.failures.reject_if_marked(held):
                continue
            try:
                message = self._to_message(held)
            except Exception as error:
                _log.error("message %d is not kombu's, and is now a dead letter", held.position)
                held.reject(f"it is not a message of kombu's: {error!r}")
                continue
            # Each further death would spend an attempt of a task that has not even begun.
            may_wait = held.attempt > 1 and REVOKED not in held.headers
            if may_wait and (eta := eta_beyond(message.headers, timedelta(0))):
                held.release(delay=eta)
                continue
            message.source = self._broker, self.connection.owned(queue) or Address(queue)
            if no_ack:
                held.ack()
            else:
                self._unsettled[message.delivery_tag] = message
                if last_attempts := self._last_attempts.get(queue):
                    message.last_attempts = last_attempts
                    last_attempts.note(held)
            return message

    def _payload(self, record: stowq.Record[Any]) -> Payload:
        payload = unpack(record)
        payload["properties"]["delivery_tag"] = next(self._tags)
        return payload

    def _to_message(self, held: stowq.Message[Any]) -> Message:
        payload = self._payload(held)
        if held.attempt > 1:
            payload["properties"]["delivery_info"]["redelivered"] = True
        message = Message(payload, channel=self)
        message.held = held
        if message.errors:
            message.failure = message.errors[0][1]
        if REVOKED in held.headers:
            load("celery.worker.state").revoked.add(message.headers["id"])
        return message

    # Settling

    def basic_ack(self, delivery_tag: int, multiple: bool = False) -> None:
        earlier = [tag for tag in list(self._unsettled) if tag < delivery_tag] if multiple else []
        for tag in (*earlier, delivery_tag):
            self._settle(tag, _ack)

    def basic_reject(self, delivery_tag: int, requeue: bool = False) -> None:
        self._settle(delivery_tag, _requeue if requeue else _reject)

    def basic_recover(self, requeue: bool = False) -> None:
        for tag in list(self._unsettled):
            self._settle(tag, _requeue)

    def _settle(self, tag: int, step: Callable[[Message], None]) -> None:
        if (message := self._unsettled.pop(tag, None)) is not None:
            if message.last_attempts and step is not _requeue:
                message.last_attempts.forget(message.held)
            with suppress(Closed, LeaseLost):  # Its reader has closed, and given it back.
                step(message)
            if connection := self.connection:
                connection.wake()

    def close(self) -> None:
        self.basic_recover()
        for queue in list(self._readers):
            self.stop_reading(queue)
        super().close()


def _may_be_reply(message: Payload) -> bool:
    properties = message["properties"]
    if properties.get("delivery_mode") == _TRANSIENT:
        return True
    is_request = "task" in message["headers"] or "reply_to" in properties
    return "correlation_id" in properties and not is_request


def _ack(message: Message) -> None:
    if message.failure is None:
        message.held.ack()
    else:
        message.held.reject(message.failure)


def _reject(message: Message) -> None:
    message.held.reject(message.failure or "its consumer rejected it: see the worker's log")


def _requeue(message: Message) -> None:
    # The first time spends an attempt, by which the next consumer knows it as redelivered. So does
    # each failure, or a task that kills its process would do so for ever.
    error = message.failure or message.crash
    if error is None and message.held.attempt > 1:
        message.held.release()
    else:
        message.held.nack(error or "its consumer gave it back", delay=0)
