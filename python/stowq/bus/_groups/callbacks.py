"""A consumer's `on_assign` and `on_revoke`: which is due, and calling it.

They run inside a call that receives or closes, so they need no lock against the program's own loop.
A partition that `on_revoke` has yet to hear about counts as in hand, which keeps it from moving.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple, TypeAlias

from stowq._os.fork import load
from stowq._os.waiting import EVERYONE
from stowq.bus._arguments import check_handler
from stowq.bus._groups.callers import Caller, current_caller
from stowq.bus._groups.in_hand import InHand
from stowq.bus._groups.members import Members, Owned

Callback: TypeAlias = Callable[[list[Any]], object] | Callable[[Any, list[Any]], object]
"""It takes the partitions, or the consumer and the partitions."""
Bound: TypeAlias = Callable[[object, list[Any]], object]


class CallbackDue(Exception):
    """Ends a wait for events, so that the call can run a callback outside every lock."""


class _Call(NamedTuple):
    is_revoke: bool
    partitions: list[Owned]


def checked_callback(name: str, callback: Any) -> Bound | None:
    """`callback`, as a function of the consumer and the partitions."""
    if callback is None:
        return None
    check_handler(callback)
    try:
        signature = inspect.signature(callback)
    except ValueError:  # Some built-in functions have none.
        signature = inspect.signature(lambda partitions: None)
    with suppress(TypeError):
        signature.bind([])
        return lambda _, partitions: callback(partitions)
    with suppress(TypeError):
        signature.bind(None, [])
        return lambda consumer, partitions: callback(consumer, partitions)
    raise TypeError(f"{name} must take (partitions) or (consumer, partitions), not {signature}")


class Callbacks:
    """The members' lock guards its state."""

    def __init__(
        self,
        members: Members,
        in_hand: InHand[Any],
        on_assign: Bound | None,
        on_revoke: Bound | None,
    ) -> None:
        self._members = members
        self._in_hand = in_hand
        self._on_assign, self._on_revoke = on_assign, on_revoke
        self._told: set[Owned] = set()
        self._running_in: Caller = None

    def holds_up(self, caller: Caller) -> bool:
        """Under the lock: whether a callback is running. Raises `CallbackDue` if one should be."""
        if self._running_in is caller:
            raise RuntimeError("on_assign and on_revoke cannot receive from their own consumer")
        if self._running_in is not None:
            return True
        if self._due():
            raise CallbackDue
        self._members.has_news = False
        return False

    def run(self, consumer: object) -> None:
        """Make the calls that are due. If the consumer is closing, it then leaves."""
        while isinstance(call := self._begin(), _Call):
            with self._calling(consumer, call) as result:
                if inspect.isawaitable(result):
                    _run_to_end(result)
        if call == "leave":
            self._members.close()

    async def run_async(self, consumer: object) -> None:
        while isinstance(call := self._begin(), _Call):
            with self._calling(consumer, call) as result:
                if inspect.isawaitable(result):
                    await result
        if call == "leave":
            await load("stowq._os.loops").run(self._members.close)

    def _due(self) -> _Call | None:
        members = self._members
        if members.has_left:
            return None
        present = set(members.owned())
        if self._on_revoke is None:
            self._told &= present
        elif going := [each for each in self._told if self._is_going(each, present)]:
            return _Call(True, going)
        coming = [each for each in present - self._told if each.open and not members.closed]
        return _Call(False, coming) if coming else None

    def _is_going(self, owned: Owned, present: set[Owned]) -> bool:
        is_free = not owned.open and owned.in_hand == 1
        return is_free or owned not in present or self._members.closed

    def _begin(self) -> _Call | Literal["leave"] | None:
        members = self._members
        with members.lock:
            if self._running_in is not None:
                return None  # That call goes on to whatever is due after it.
            is_closing = members.closed
            if call := self._due():
                self._running_in, members.has_news = current_caller(), True
                for owned in call.partitions:
                    if call.is_revoke:
                        owned.is_revoked = True
                    else:
                        owned.in_hand += 1
                return call
        return "leave" if is_closing else None

    @contextmanager
    def _calling(self, consumer: object, call: _Call) -> Iterator[object]:
        """A failed `on_assign` is due again, as it may have had to seek. So is a cancelled call."""
        callback = self._on_revoke if call.is_revoke else self._on_assign
        try:
            partitions = sorted(map(self._members.label, call.partitions))
            yield None if callback is None else callback(consumer, partitions)
        except BaseException as error:
            self._end(call, is_done=call.is_revoke and isinstance(error, Exception))
            if self._members.closed:
                self._members.close()
            raise
        self._end(call, is_done=True)

    def _end(self, call: _Call, *, is_done: bool) -> None:
        with self._members.lock:
            self._running_in = None
            for owned in call.partitions:
                if call.is_revoke and is_done:
                    self._told.discard(owned)
                    self._in_hand.forget_uncommitted(owned.member, owned.index)
                    self._in_hand.unpin(owned)
                elif not call.is_revoke:
                    if is_done:
                        self._told.add(owned)
                    if not is_done or self._on_revoke is None:
                        self._in_hand.unpin(owned)
        self._members.waiters.wake(EVERYONE)


def _run_to_end(awaitable: Awaitable[object]) -> None:
    asyncio = load("asyncio")
    if asyncio._get_running_loop() is not None:
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        raise TypeError(
            "a plain call cannot wait for an `async def` on_assign or on_revoke on the running "
            "loop: receive with recv_async or `async for`, and close with `async with`"
        )

    async def awaiting() -> None:
        await awaitable

    asyncio.run(awaiting())
