"""`Broker`: each of Dramatiq's queues is one of stowq's, with its delayed and dead messages."""

import os
import time
from typing import Any

import dramatiq
from dramatiq.common import current_millis, q_name

from stowq import Durability, Error, Poisoned, TooLarge
from stowq._os.waiting import Backoff, Deadline
from stowq.contrib._broker.directory import BrokerDirectory
from stowq.contrib.dramatiq._aftermath import failed_writes, noting_failure
from stowq.contrib.dramatiq._consumer import Consumer, HeldMessage

_AFTER_A_RUN = ("process_message", "skip_message")
_MOST_PRIORITY = 100


class Broker(dramatiq.Broker):
    """A Dramatiq broker in the directory `path`, shared by any number of processes.

    Args:
        path: A directory on a local disk. It is made if it is missing.
        middleware: All of the middleware, in place of Dramatiq's default.
        durability: What a sent message outlives: "disk" a power cut, "process" a crash.

    Raises:
        StorageError: The directory cannot be made or written.
        ValueError: The directory holds something else.
        Unsupported: The file system may not be local.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        middleware: list[dramatiq.Middleware] | None = None,
        durability: Durability = "disk",
    ) -> None:
        self._directory = BrokerDirectory(path, "dramatiq", durability=durability)
        super().__init__(middleware=middleware)

    @property
    def path(self) -> str:
        """The directory, as an absolute path."""
        return str(self._directory.root)

    def declare_queue(self, queue_name: str) -> None:
        """Have this process's worker read the queue. Its files are made at first use."""
        queue_name = q_name(queue_name)
        if queue_name not in self.queues:
            self.emit_before("declare_queue", queue_name)
            self.queues[queue_name] = None
            self.emit_after("declare_queue", queue_name)

    def enqueue(
        self, message: dramatiq.Message[Any], *, delay: int | None = None
    ) -> dramatiq.Message[Any]:
        """Store a message, which is durable when this returns. It raises what `Queue.enqueue` does.

        Args:
            message: Its option `broker_priority` is from -100 to 100, and higher goes first.
            delay: Milliseconds for which it waits, on disk and in no worker.

        Returns:
            The message. With a delay it is a copy, whose option "eta" says when it is due.
        """
        options = message.options
        if isinstance(message, dramatiq.MessageProxy) or "eta" in options:
            message = message.copy()
            if isinstance(eta := message.options.pop("eta", None), int | float) and delay is None:
                delay = int(eta) - current_millis()
        eta = None if delay is None else current_millis() + delay
        # What follows a run must not wait for room, which only the workers can make.
        timeout = None if failed_writes.get() is None else 0
        self.emit_before("enqueue", message, delay)
        with noting_failure():
            try:
                self._directory.queue(name := q_name(message.queue_name)).enqueue(
                    message.encode(),
                    headers={"task": message.actor_name},
                    delay=delay / 1000 if delay is not None and delay > 0 else None,
                    priority=_priority(options),
                    timeout=timeout,
                )
            except Poisoned:
                self._directory.forget(name)
                raise
        if eta is not None:
            message = message.copy(options={"eta": eta})
        self.emit_after("enqueue", message, delay)
        return message

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 5000) -> dramatiq.Consumer:
        """A consumer that holds up to `prefetch` messages, and waits `timeout` ms for each."""
        return Consumer(self, self._directory, queue_name, prefetch, timeout / 1000)

    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        """Tell the middleware of an event."""
        if signal not in _AFTER_A_RUN or not isinstance(args[0], HeldMessage):
            return super().emit_after(signal, *args, **kwargs)
        message = args[0]
        errors: list[Exception] = []
        token = failed_writes.set(errors)
        try:
            super().emit_after(signal, *args, **kwargs)
        finally:
            failed_writes.reset(token)
        for error in errors:
            message.failed_write = error
            if isinstance(error, TooLarge) or not isinstance(error, Error):
                # Another run would do no better.
                message.stuff_exception(error)
                message.fail()

    def flush(self, queue_name: str) -> None:
        """Drop a queue's waiting, delayed and dead messages. Those that workers hold still run."""
        queue = self._directory.queue(q_name(queue_name))
        queue.seek("latest")
        queue.drop_dead()

    def flush_all(self) -> None:
        """`flush` each declared queue."""
        for queue_name in self.get_declared_queues():
            self.flush(queue_name)

    def join(self, queue_name: str, *, timeout: int | None = None) -> None:
        """Wait until no message of the queue is waiting, delayed or running, in any process.

        Raises:
            QueueJoinTimeout: `timeout` milliseconds have passed.
            QueueNotFound: This process has not declared the queue, and none has used it.
        """
        name = q_name(queue_name)
        if name not in self.queues and not self._directory.folder(name).is_dir():
            raise dramatiq.QueueNotFound(queue_name)  # type: ignore[no-untyped-call]
        queue = self._directory.queue(name)
        deadline = Deadline(None if timeout is None else max(timeout, 0) / 1000)
        backoff = Backoff(0.001, 0.05)
        while (stats := queue.stats()).ready or stats.delayed or stats.in_flight:
            if deadline.left() == 0:
                raise dramatiq.QueueJoinTimeout(queue_name)  # type: ignore[no-untyped-call]
            time.sleep(deadline.at_most(backoff.next()))

    def close(self) -> None:
        """Close the queues, and give back what this process holds. A later call opens them."""
        self._directory.close()


def _priority(options: dict[str, Any]) -> int:
    if not isinstance(priority := options.get("broker_priority") or 0, int):
        raise TypeError(f"broker_priority must be an integer, not {priority!r}")
    return max(-_MOST_PRIORITY, min(priority, _MOST_PRIORITY))
