"""kombu's transport: one connection's options, its temporary queues, and its waits."""

from operator import attrgetter
from typing import Any

from kombu.transport import virtual

from stowq import Closed, DiskFull, Poisoned, Retry, __version__
from stowq._os.descriptors import Waker
from stowq._os.fork import cached_property
from stowq._os.locks import NamedLock
from stowq._os.threads import attempt
from stowq._os.waiting import Deadline
from stowq.contrib.celery._bindings import Address
from stowq.contrib.celery._broker import Broker, open_broker
from stowq.contrib.celery._channel import Channel

_DIRECTIONS = {"redis": -1, "rabbitmq": 1}
# How often a worker deletes the temporary queues of dead processes.
_SWEEP_SECONDS = 5


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "stowq"
    can_parse_url = True
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )
    # kombu connects again after these. Any other error, such as a bad URL, stops a worker.
    connection_errors = (*virtual.Transport.connection_errors, Closed, Poisoned)

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        options = client.transport_options
        if (order := options.get("priority_order", "redis")) not in _DIRECTIONS:
            raise ValueError(f"priority_order must be 'redis' or 'rabbitmq', not {order!r}")
        self.priority_direction = _DIRECTIONS[order]
        self.queues_take_turns = options.get("queue_order_strategy") != "priority"
        self.retry = Retry(attempts=options.get("attempts", Retry().attempts))
        if self.retry.attempts == 1:
            raise ValueError("attempts must be 2 or more, since giving a message back spends one")
        self._owned: dict[str, tuple[Address, NamedLock]] = {}
        self._waker: Waker | None = None
        self._is_waiting = False
        self._loop: Any = None
        self._sweeps: Any = None
        self._watched: set[int] = set()

    @cached_property
    def broker(self) -> Broker:
        return open_broker(self.client.hostname, self.client.transport_options)

    def driver_version(self) -> str:
        return __version__

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        if "@" in uri.partition("://")[2].partition("/")[0]:
            raise NotImplementedError  # kombu then hides the password.
        return uri

    def establish_connection(self) -> Any:
        _ = self.broker  # A bad URL or directory is an error now, and not at the first message.
        return super().establish_connection()

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        self.unregister_from_event_loop(connection, self._loop)
        for name in list(self._owned):
            self.disown(name)
        if waker := self._waker:
            self._waker = None
            waker.close()

    # Temporary queues

    def owned(self, name: str) -> Address | None:
        return self._owned[name][0] if name in self._owned else None

    def own(self, name: str, *, alone: bool, max_age: float | None) -> None:
        if name in self._owned:
            return
        try:
            self._owned[name] = self.broker.temporary.own(name, alone=alone, max_age=max_age)
        except DiskFull as error:
            error.add_note(
                "A worker needs no new queue, and so can drain a full disk, with --without-gossip, "
                "--without-mingle and the setting worker_enable_remote_control = False."
            )
            raise

    def disown(self, name: str) -> bool:
        """Let go of a temporary queue. False if this connection has none of that name."""
        if (owned := self._owned.pop(name, None)) is None:
            return False
        for channel in self.channels:
            channel.stop_reading(name)
        owned[1].release()
        attempt(self.broker.temporary.sweep)
        return True

    # Waiting

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """Deliver one message, or raise `TimeoutError`, which is `socket.timeout`."""
        deadline = Deadline(None if timeout is None else max(timeout, 0))
        while not self._deliver_one():
            if deadline.left() == 0:
                raise TimeoutError
            waker = self._waker = self._waker or Waker()
            self._is_waiting = True  # Before the channels are asked, so that no `wake` is missed.
            try:
                waker.wait(self._descriptors(), deadline.left())
            finally:
                self._is_waiting = False
            if self._waker is not waker:
                raise Closed("the connection was closed")

    def wake(self) -> None:
        """Tell `drain_events`, in another thread or greenlet, that there is more to wait for."""
        if self._is_waiting and (waker := self._waker):
            waker.wake()

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self.unregister_from_event_loop(connection, self._loop)
        self._loop = loop
        loop.on_tick.add(self.update_event_loop)
        self._sweeps = loop.call_repeatedly(_SWEEP_SECONDS, self.broker.temporary.sweep)

    def unregister_from_event_loop(self, connection: Any, loop: Any) -> None:
        if self._loop is not None:
            self._watch(set())
            self._sweeps.cancel()
            self._loop.on_tick.discard(self.update_event_loop)
            self._loop = None

    def update_event_loop(self) -> None:
        """Have the loop watch the queues that a message may be taken from, and no others."""
        if self._loop is not None and (wanted := self._descriptors()) != self._watched:
            self._watch(wanted)

    def _watch(self, wanted: set[int]) -> None:
        for descriptor in self._watched - wanted:
            if descriptor in self._loop.readers:  # A loop that was reset has none.
                self._loop.remove(descriptor)
        for descriptor in wanted - self._watched:
            self._loop.add_reader(descriptor, self._deliver_one)
        self._watched = wanted

    def _descriptors(self) -> set[int]:
        return {each.reader.fileno() for channel in self.channels for each in channel.wanted()}

    def _deliver_one(self) -> bool:
        # Commands go first, so that no task overtakes a revocation that was sent before it.
        for channel in sorted(self.channels, key=attrgetter("takes_commands"), reverse=True):
            if channel.deliver():
                if channel in self.channels:  # To the back, so that channels take turns.
                    self.channels.remove(channel)
                    self.channels.append(channel)
                return True
        return False
