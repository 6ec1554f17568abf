"""Takes one queue's messages for a worker, and settles them."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, cast

import dramatiq

from stowq import (
    Closed,
    Corrupt,
    DeadLetter,
    DiskFull,
    Error,
    LeaseLost,
    Message,
    Retry,
    StorageError,
)
from stowq._os.waiting import Deadline, WaitList
from stowq.contrib._broker.directory import BrokerDirectory
from stowq.contrib._broker.last_attempts import LastAttempts, cause_of

_log = logging.getLogger("stowq.dramatiq")
# How often a consumer looks for messages that have run out of attempts.
_REPORT_SECONDS = 1
# With another type, Dramatiq's worker would never settle the message, or ack it when it fails.
_FIELDS = {"actor_name": str, "kwargs": dict, "options": dict}
_OPTIONS: dict[str, Any] = {
    "retries": int | float,
    "max_retries": int | float | None,
    "min_backoff": int | float | None,
    "max_backoff": int | float | None,
    "throws": type | tuple | None,
}


class HeldMessage(dramatiq.MessageProxy):
    """Dramatiq's message, with the claim by which a consumer holds it."""

    def __init__(
        self, message: dramatiq.Message[Any], claim: Message[bytes], consumer: "Consumer"
    ) -> None:
        super().__init__(message)
        self._claim, self._consumer = claim, consumer
        self.failed_write: Exception | None = None


class Consumer(dramatiq.Consumer):
    """One thread iterates, and any may settle.

    A worker that is paused closes its consumer, and settles what that took through the next one.
    """

    def __init__(
        self,
        broker: dramatiq.Broker,
        directory: BrokerDirectory,
        name: str,
        prefetch: int,
        timeout: float,
    ) -> None:
        self._broker = broker
        # Kept so that the broker still knows it, and closes it with the rest.
        self._queue = directory.queue(name)
        self._reader = self._queue.reader()
        self._last_attempts = LastAttempts(directory, name, Retry())
        self._next_report = 0.0
        self._name, self._prefetch, self._timeout = name, prefetch, timeout
        self._fetched: deque[Message[bytes]] = deque()
        self._held: set[Message[bytes]] = set()
        self._settled = WaitList()
        self._is_closing = False

    def __next__(self) -> HeldMessage | None:
        if not self._fetched:
            self._fetch()
            if time.monotonic() >= self._next_report:
                self._next_report = time.monotonic() + _REPORT_SECONDS
                self._last_attempts.report(self._store_failure)
        while self._fetched:
            claim = self._fetched.popleft()
            try:
                message = self._decode(claim.raw)
            except ValueError as error:
                reason = f"Dramatiq cannot decode it: {error}"
                _log.error("message %d of %s is dead: %s", claim.position, self._name, reason)
                self._settle(claim, claim.reject, reason)
                continue
            self._last_attempts.note(claim)
            return HeldMessage(message, claim, self)
        return None

    def ack(self, message: dramatiq.MessageProxy) -> None:
        held = cast(HeldMessage, message)
        claim, settle = held._claim, held._consumer._settle
        if held.failed_write is None:
            self._last_attempts.forget(claim)
            settle(claim, claim.ack)
        else:
            settle(claim, claim.nack, held.failed_write)

    def nack(self, message: dramatiq.MessageProxy) -> None:
        held = cast(HeldMessage, message)
        error = held._exception or "a middleware failed the message"
        self._last_attempts.forget(held._claim)
        held._consumer._settle(held._claim, held._claim.reject, error)

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for held in cast(Iterable[HeldMessage], messages):
            held._consumer._settle(held._claim, held._claim.release)

    def close(self) -> None:
        """What has been handed out may still be running, so it stays held until it is settled."""
        self._is_closing = True
        while self._fetched:
            claim = self._fetched.popleft()
            self._settle(claim, claim.release)
        if not self._held:
            self._reader.close()

    def _decode(self, raw: bytes) -> dramatiq.Message[Any]:
        try:
            message = dramatiq.Message.decode(raw)
        except dramatiq.DecodeError as error:
            raise ValueError(f"{error.error!r:.200}") from None
        _check_types(vars(message), _FIELDS)
        _check_types(message.options, _OPTIONS)
        # The worker finds the consumer by this name, and an import may have moved the message.
        return message if message.queue_name == self._name else message.copy(queue_name=self._name)

    def _store_failure(self, letter: DeadLetter[Any]) -> None:
        message = dramatiq.MessageProxy(self._decode(letter.raw))
        message.stuff_exception(RuntimeError(cause_of(letter)))
        message.fail()
        self._broker.emit_after("nack", message)

    def _fetch(self) -> None:
        deadline = Deadline(self._timeout)
        room = self._room() or self._settled.wait(self._room, self._timeout)
        if not room:
            return
        try:
            batch = self._reader.recv_many(room, timeout=deadline.left())
        except Closed:
            raise
        except Error as error:
            # The worker would start another consumer, whose prefetch comes on top of this one's.
            _log.error("cannot receive from %s: %s", self._name, error)
            if not (isinstance(error, Corrupt) and error.positions):
                time.sleep(deadline.at_most(self._timeout))
            return
        self._fetched.extend(batch)
        self._held.update(self._fetched)

    def _room(self) -> int | None:
        return max(self._prefetch - len(self._held), 0) or None

    def _settle(self, claim: Message[bytes], how: Callable[..., None], *reason: object) -> None:
        try:
            how(*reason)
        except (DiskFull, StorageError) as error:
            # The worker tries again after this error. After any other, the message would stay held.
            raise dramatiq.ConnectionFailed(str(error)) from error  # type: ignore[no-untyped-call]
        except LeaseLost as error:
            _log.warning("a message of %s is no longer this worker's: %s", self._name, error)
        self._held.discard(claim)
        if self._settled.sleepers:
            self._settled.wake()
        if self._is_closing and not self._held:
            self._reader.close()


def _check_types(fields: dict[str, Any], types: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name in types and not isinstance(value, types[name]):
            raise ValueError(f"its {name!r} has the wrong type, {type(value).__name__}")
