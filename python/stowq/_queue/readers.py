"""Several readers as one: take from whichever has something, and sleep until one may.

    while not readers.stopped:
        if found := readers.take(lambda name, reader: reader.try_recv()):
            handle(*found)
        else:
            readers.wait()

A reader is anything with `closed` and `fileno`, from any back end.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeAlias, TypeVar

from stowq._errors import Closed, Corrupt, Stalled
from stowq._os.descriptors import Waker
from stowq._os.waiting import Deadline
from stowq._queue.closing import Closing

# How often `wait` returns while some reader has no descriptor to end it.
_POLL_SECONDS = 0.05
# Finding that a queue is stalled takes three seconds, so the other readers then get as long.
_SKIP_STALLED_SECONDS = 3
# How often `wait` returns while some queue is complete, since it may be reopened.
_REOPEN_SECONDS = 1
# Up to this many readers of one rank are all asked at every turn.
_MANY = 64
# About ten times what it costs to ask a reader that has nothing.
_REST_PER_READER = 5e-5


class Source(Protocol):
    @property
    def closed(self) -> bool: ...
    def fileno(self) -> int | None:
        """A descriptor that turns readable when there may be something to take, if it has one."""


S = TypeVar("S", bound=Source)
R = TypeVar("R")
OnDamage: TypeAlias = Callable[[Corrupt], object]


def report_or_raise(damage: Corrupt, on_damage: OnDamage) -> None:
    """A reader goes on after damaged messages. A damaged ledger or manifest needs a repair."""
    if not damage.positions:
        raise damage
    on_damage(damage)


class _Rank(Generic[S]):
    """Among many readers, those that had nothing rest for a moment while the others have something.

    Otherwise each message of one busy queue would cost a look at all the idle ones.
    """

    def __init__(self) -> None:
        self.turns: deque[tuple[str, S]] = deque()
        self.resting: list[tuple[str, S]] = []
        self.rest_ends = 0.0

    def end_rest(self) -> None:
        self.rest_ends = time.monotonic() + len(self.resting) * _REST_PER_READER
        self.turns.extendleft(reversed(self.resting))
        self.resting.clear()


class Readers(Closing, Generic[S]):
    """One thread calls `take` and `wait`, and any one thread `add`.

    `wake` and `stop` are safe in any thread and in a signal handler. The readers stay their
    owner's to close, and one that has been closed is forgotten.
    """

    def __init__(self, on_damage: OnDamage) -> None:
        self.stopped = False
        self.stalled: dict[str, Deadline] = {}
        """The readers that may have messages behind a stalled lock, each until its next try."""
        self._ended: set[str] = set()
        self._on_damage = on_damage
        self._by_rank: dict[int, _Rank[S]] = {}
        # For other threads, which could miss a reader that `take` is moving.
        self._added: dict[tuple[str, int], S] = {}
        self._waker = Waker()

    def add(self, name: str, reader: S, *, rank: int = 0) -> None:
        """The lowest `rank` is served first, and the readers of one rank take turns."""
        if rank not in self._by_rank:
            # Replaced, not changed, since `take` may be iterating over it.
            self._by_rank = dict(sorted({**self._by_rank, rank: _Rank()}.items()))
        self._added[name, id(reader)] = reader
        self._by_rank[rank].turns.append((name, reader))
        self.wake()

    def by_name(self) -> dict[str, S]:
        """The readers that are open."""
        return {name: each for (name, _), each in self._added.copy().items() if not each.closed}

    @property
    def have_ended(self) -> bool:
        """Whether the last `take` found every reader's queue complete, with nothing left."""
        return bool(self._ended) and self.by_name().keys() <= self._ended

    def take(self, receive: Callable[[str, S], R | None]) -> tuple[str, R] | None:
        """The first true result of `receive(name, reader)`, which must not wait, with that name.

        None if no reader has one. Damage goes to `on_damage`. A reader that raises `Stalled` is
        passed over for a while, so that the others go on; its queue has logged the stall. One whose
        complete queue has nothing left only has no result: see `have_ended`.
        """
        for rank in self._by_rank.values():
            turns, resting = rank.turns, rank.resting
            if resting and time.monotonic() >= rank.rest_ends:
                rank.end_rest()
            count = len(turns) + len(resting)
            asked = resting if resting or count > _MANY else turns
            for _ in range(count):
                if not turns:
                    rank.end_rest()
                name, reader = turn = turns.popleft()
                if reader.closed:
                    self._added.pop((name, id(reader)), None)
                    self.stalled.pop(name, None)
                    self._ended.discard(name)
                    continue
                asked.append(turn)
                if name in self.stalled:
                    if self.stalled[name].left():
                        continue
                    del self.stalled[name]
                if self._ended:
                    self._ended.discard(name)
                while True:
                    try:
                        if found := receive(name, reader):
                            if asked is resting:
                                turns.append(resting.pop())
                            return name, found
                    except Corrupt as damage:
                        report_or_raise(damage, self._on_damage)
                        continue
                    except Stalled:
                        self.skip_stalled(name)
                    except Closed:
                        if reader.closed:
                            raise
                        self._ended.add(name)
                    break
        return None

    def skip_stalled(self, name: str) -> None:
        """Leave a reader alone for a while, since its queue has raised `Stalled`."""
        self.stalled[name] = Deadline(_SKIP_STALLED_SECONDS)

    def wait(self, timeout: float | None = None) -> None:
        """Sleep until `take` is worth calling, or a `wake`. It may return early, so loop."""
        idle = self.stalled.keys() | self._ended
        own = [each.fileno() for name, each in self.by_name().items() if name not in idle]
        if self._ended:
            timeout = Deadline(timeout).at_most(_REOPEN_SECONDS)
        if None in own:
            timeout = Deadline(timeout).at_most(_POLL_SECONDS)
        self._waker.wait([each for each in own if each is not None], timeout)

    def wait_for_wake(self, timeout: float | None = None) -> None:
        """`wait` for a caller that could take nothing now, however many readers are ready."""
        self._waker.wait((), timeout)

    def wake(self) -> None:
        """End the current wait, or the next one."""
        self._waker.wake()

    def stop(self) -> None:
        """Set `stopped`, for the caller's loop to see, and `wake` it."""
        self.stopped = True
        self.wake()

    def close(self) -> None:
        self._waker.close()
