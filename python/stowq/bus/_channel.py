"""`Channel`: a queue of objects between the threads and event loops of one process."""

import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Generic, Literal, Self, TypeAlias, TypeVar, get_args

from stowq._errors import Closed, Empty, Full, TooLarge
from stowq._native import timeout_seconds
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex, run_unlocked
from stowq._os.waiting import EVERYONE, WaitList
from stowq._units import Duration
from stowq.bus._arguments import one_of, positive

T = TypeVar("T")
Overflow: TypeAlias = Literal["block", "drop_oldest", "drop_newest"]


class Channel(Generic[T]):
    """First in, first out, with room for `capacity` objects, or with None for any number.

    Threads and asyncio tasks may be on either end. A cancelled call has done nothing.

    Args:
        capacity: The most objects that it holds.
        overflow: Whether a send to a full channel waits, drops the oldest object that it holds, or
            drops the one that is being sent. Where it drops, no send waits or raises `Full`.
    """

    def __init__(self, capacity: int | None = None, *, overflow: Overflow = "block") -> None:
        self._overflow = one_of("overflow", overflow, get_args(Overflow))
        self._dropped = 0
        self._capacity = sys.maxsize if capacity is None else positive("capacity", capacity)
        self._items: deque[T] = deque()
        # Senders lock, to check and add in one step. For receivers `popleft` is that step.
        self._sending = Mutex()
        self._completed = False
        # Completed, and no send is still under way.
        self._sealed = False
        self._forget_waiters()
        after_fork(self._forget_waiters)

    def _forget_waiters(self) -> None:
        self._sealed = self._completed
        self._receivers = WaitList()
        self._senders = WaitList()
        self._batch_senders = WaitList()

    @property
    def capacity(self) -> int | None:
        """The most objects that it holds, or None if there is no limit."""
        return None if self._capacity == sys.maxsize else self._capacity

    @property
    def dropped(self) -> int:
        """How many objects `overflow` has dropped."""
        return self._dropped

    @property
    def completed(self) -> bool:
        """Whether `complete` was called. Objects may still wait to be received."""
        return self._completed

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return True

    def try_send(self, item: T) -> None:
        """Add `item`, or raise `Full`, or `Closed` once the channel is completed."""
        if not self._offer(item):
            raise self._full()

    def send(self, item: T, *, timeout: Duration | None = None) -> None:
        """Wait for room and add `item`. Raises `Full` at the timeout, or `Closed` if completed."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        if not (self._offer(item) or self._senders.wait(partial(self._offer, item), timeout)):
            raise self._full()

    async def send_async(self, item: T, *, timeout: Duration | None = None) -> None:
        """`send` without blocking the loop."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        if not (
            self._offer(item) or await self._senders.wait_async(partial(self._offer, item), timeout)
        ):
            raise self._full()

    def send_many(self, items: Iterable[T], *, timeout: Duration | None = None) -> None:
        """Wait for room and add all of `items` together, or none.

        Raises:
            Full: `timeout` passed.
            TooLarge: There are more items than the capacity, and it does not drop.
            Closed: The channel is completed.
        """
        if not self._batch_senders.wait(partial(self._offer_many, list(items)), timeout):
            raise self._full()

    async def send_many_async(self, items: Iterable[T], *, timeout: Duration | None = None) -> None:
        """`send_many` without blocking the loop."""
        offer = partial(self._offer_many, list(items))
        if not await self._batch_senders.wait_async(offer, timeout):
            raise self._full()

    def try_recv(self) -> T:
        """The oldest object. Raises `Empty`, or `Closed` once completed and drained."""
        return _only(self._take())

    def recv(self, timeout: Duration | None = None) -> T:
        """Wait for an object, and return the oldest.

        Raises:
            Empty: `timeout` passed. It is not told by None, since that may be an object.
            Closed: The channel is completed and drained.
        """
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        return _only(self._take() or self._receivers.wait(self._take, timeout))

    async def recv_async(self, timeout: Duration | None = None) -> T:
        """`recv` without blocking the loop."""
        if timeout is not None:
            timeout = timeout_seconds(timeout)
        return _only(self._take() or await self._receivers.wait_async(self._take, timeout))

    def recv_many(self, max_items: int, *, timeout: Duration | None = None) -> list[T]:
        """Wait for an object, and take up to `max_items`. Empty if `timeout` passed."""
        take = partial(self._take_many, positive("max_items", max_items))
        return self._receivers.wait(take, timeout) or []

    async def recv_many_async(self, max_items: int, *, timeout: Duration | None = None) -> list[T]:
        """`recv_many` without blocking the loop."""
        take = partial(self._take_many, positive("max_items", max_items))
        return await self._receivers.wait_async(take, timeout) or []

    def wait_to_read(self, *, timeout: Duration | None = None) -> bool:
        """Wait for an object, taking nothing. False at the timeout, or if none will ever come."""
        return bool(self._receivers.wait(self._peek, timeout))

    async def wait_to_read_async(self, *, timeout: Duration | None = None) -> bool:
        """`wait_to_read` without blocking the loop."""
        return bool(await self._receivers.wait_async(self._peek, timeout))

    def complete(self) -> None:
        """Refuse all further sends with `Closed`. What was sent can still be received.

        A signal handler may call it.
        """
        self._completed = True
        run_unlocked(self._seal)

    def _seal(self) -> None:
        with self._sending:
            self._sealed = True
        for waiters in (self._receivers, self._senders, self._batch_senders):
            waiters.wake(EVERYONE)

    def _offer(self, item: T) -> bool | None:
        with self._sending:
            if self._completed:
                raise _refused()
            if len(self._items) < self._capacity:
                self._items.append(item)
            elif self._overflow == "block":
                return None
            else:
                _dropped = self._add_dropping([item])
        if self._receivers.sleepers:
            self._receivers.wake()
        return True

    def _offer_many(self, items: list[T]) -> bool | None:
        if len(items) > self._capacity and self._overflow == "block":
            raise TooLarge(f"{len(items)} objects can never fit in a channel of {self._capacity}")
        with self._sending:
            if self._completed:
                raise _refused()
            if len(self._items) + len(items) <= self._capacity:
                self._items.extend(items)
            elif self._overflow == "block":
                return None
            else:
                _dropped = self._add_dropping(items)
        self._receivers.wake(len(items))
        return True

    def _add_dropping(self, items: list[T]) -> list[T]:
        """Returns the old objects that it drops, so that their finalizers run after the lock."""
        held, old = self._items, []
        if self._overflow == "drop_newest":
            kept = items[: self._capacity - len(held)]
        else:
            kept = items[-self._capacity :]
            with suppress(IndexError):  # A receiver has made the room.
                while len(held) + len(kept) > self._capacity:
                    old.append(held.popleft())
        held.extend(kept)
        self._dropped += len(old) + len(items) - len(kept)
        return old

    def _take(self) -> tuple[T] | None:
        # Read first: whatever was sent before the completion is then in the deque.
        sealed = self._sealed
        try:
            item = self._items.popleft()
        except IndexError:
            if sealed:
                raise Closed("the channel is completed, and all of it was received") from None
            return None
        if self._senders.sleepers:
            self._senders.wake()
        if self._batch_senders.sleepers:
            self._batch_senders.wake(EVERYONE)
        return (item,)

    def _take_many(self, max_items: int) -> list[T] | None:
        first = self._take()
        if first is None:
            return None
        taken = list(first)
        try:
            while len(taken) < max_items:
                taken.append(self._items.popleft())
        except IndexError:
            pass
        self._senders.wake(len(taken) - 1)
        self._batch_senders.wake(EVERYONE)
        return taken

    def _peek(self) -> bool | None:
        sealed = self._sealed
        if self._items:
            self._receivers.wake()  # The object is still there for the next in line.
            return True
        return False if sealed else None

    def _full(self) -> Full:
        return Full(f"the channel has no room: its capacity is {self._capacity}")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.recv()
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return _only(self._take() or await self._receivers.wait_async(self._take, None))
        except Closed:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.complete()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.complete()

    def __repr__(self) -> str:
        state = ", completed" if self._completed else ""
        return f"<stowq.Channel of {len(self)}, capacity {self.capacity}{state}>"


def _only(taken: tuple[T] | None) -> T:
    if taken is None:
        raise Empty("the channel is empty")
    return taken[0]


def _refused() -> Closed:
    return Closed("the channel is completed, and takes nothing more")
