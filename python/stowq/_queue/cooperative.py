"""The waiting calls under gevent, where a sleep in the extension would stop every greenlet.

The extension sends its callers here. Each call is the form that does not wait, tried again after
a sleep that gevent has patched.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from stowq._errors import Closed, Full, Stalled
from stowq._native import Batch, Internals, Message, Prepared, Queue, Reader, Record, Replay
from stowq._os import descriptors
from stowq._os.waiting import Deadline
from stowq._queue.options import blocks_when_full
from stowq._queue.polling import LINGER_STEP, room_backoff
from stowq._units import Duration, Size

T = TypeVar("T")


def _wait_for(source: Reader[Any] | Replay[Any], timeout: float | None) -> None:
    # A duplicate, because another greenlet may close the source's own.
    descriptor = descriptors.duplicate(source.fileno())
    try:
        descriptors.wait_readable([descriptor], timeout)
    finally:
        descriptors.close(descriptor)


def receive(
    reader: Reader[T],
    max_items: int,
    max_bytes: Size | None,
    linger: float,
    timeout: Duration | None,
) -> Batch[T]:
    deadline = Deadline(timeout)
    while deadline.left() != 0:
        if not linger or reader._peek(max_items, max_bytes) is not None:
            lingering = Deadline(deadline.at_most(linger))
            while lingering.left() and not reader._peek(max_items, max_bytes):
                time.sleep(lingering.at_most(LINGER_STEP))
            if batch := reader._poll(max_items, max_bytes):
                return batch
        _wait_for(reader, deadline.left())
    return reader.recv_many(max_items, max_bytes=max_bytes, timeout=0)


def receive_one(reader: Reader[T], timeout: Duration | None) -> Message[T] | None:
    batch = receive(reader, 1, None, 0, timeout)
    return batch[0] if batch else None


def next_message(reader: Reader[T]) -> Message[T] | None:
    with suppress(Closed):
        return receive_one(reader, None)
    return None


def next_record(replay: Replay[T]) -> Record[T] | None:
    with suppress(Closed, StopAsyncIteration):
        while (record := replay._poll()) is None:
            _wait_for(replay, None)
        return record
    return None


def store(queue: Queue[Any], prepared: Prepared, timeout: float | None) -> Sequence[int]:
    inner, deadline, backoff = Internals(queue), Deadline(timeout), room_backoff()
    while True:
        [outcome] = inner.store_each([prepared])
        if not isinstance(outcome, Exception):
            return outcome
        is_blocked = isinstance(outcome, Full) and blocks_when_full(inner)
        if not (is_blocked or isinstance(outcome, Stalled)) or deadline.left() == 0:
            raise outcome
        time.sleep(deadline.at_most(backoff.next()))
