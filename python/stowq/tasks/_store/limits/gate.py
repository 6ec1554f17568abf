"""`Gate`: claims a job only once it may start, and has the queue pass over the others."""

import heapq
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from math import inf
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from stowq._backend import queue as seam
from stowq._backend.tasks import Claim, Permit, TaskLimits, Worker
from stowq._errors import Closed, DiskFull, Error, Stalled
from stowq._native import Message, Offer, Record, Retry
from stowq._queue.paging import paged
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader
from stowq.tasks._store.ids import TASK_HEADER
from stowq.tasks._store.limits.limits import ROUNDING, Limits, Refusal, Request, Start
from stowq.tasks._store.limits.round import MOST_TENANTS, Round

T = TypeVar("T")
_Scope: TypeAlias = tuple[str] | tuple[str, str | None]
"""The jobs that have a task's name, or those of one tenant among them."""

_log = logging.getLogger("stowq.tasks")
_AFTER_AN_ERROR = 1
# A queue keeps time in microseconds, and must neither round a turn up nor a wait down to nothing.
_EARLY, _SHORTEST_WAIT = 2e-6, 1e-5
_LONGEST_WAIT = 365 * 86_400


class _WithRoom(Protocol):
    def __call__(self, step: Callable[[], T]) -> T: ...


@dataclass
class _Skipped:
    """The tenants that have no turn in one round of a task, as far as a search has met them."""

    round: tuple[str, int]
    tenants: set[str | None] = field(default_factory=set)


@dataclass
class _Served:
    name: str
    queue: Queue[Any]
    rank: int
    reader: Reader[Any]
    searcher: Reader[Any] | None = None
    """Finds one task's first job, wherever that is in the queue."""
    prober: Reader[Any] | None = None
    """Finds any job of a known task, whatever its limits."""
    rotator: Reader[Any] | None = None
    """Finds a task's first job among the tenants that still have a turn in its round."""
    skipped: dict[str, _Skipped] = field(default_factory=dict)
    """For each task, what the rotator passes over."""
    last_starts: dict[str, int] = field(default_factory=dict)
    """For each limited task, the number of the last start that this queue had."""


class Gate:
    """`stowq._backend.tasks.Gate` describes its methods.

    A queue's reader offers a job before it claims it, unless its task is known to have no limit.
    """

    def __init__(
        self,
        worker: Worker,
        limits: Limits,
        queue: Callable[[str], Queue[Any]],
        with_room: _WithRoom,
    ) -> None:
        self._worker, self._readers = worker, worker.readers
        self._limits, self._queue, self._with_room = limits, queue, with_room
        self._served: dict[str, _Served] = {}
        self._tasks: dict[str, TaskLimits | None] = {}
        """What each name meant when a job last had to be asked about."""
        self._watches: dict[_Scope, tuple[Callable[[], object], float]] = {}
        """For jobs that wait for a slot: the end of the watch, and when they are next offered."""
        self._lifted: deque[_Scope] = deque()
        """Any thread may add to it."""
        self._turns: list[float] = []
        """A heap of the times at which jobs that are passed over are offered again."""
        self._start_numbers = count(1)
        self._errors: dict[str, str] = {}

    def open(self, queue: str, rank: int) -> Reader[Any]:
        self._with_room(partial(tell_tasks_apart, opened := self._queue(queue)))
        reader = _asking_reader(opened)
        self._served = self._served | {queue: _Served(queue, opened, rank, reader)}
        return reader

    def receive(self, queue: str, reader: seam.Reader[Any]) -> Message[Any] | Claim | None:
        found: Message[Any] | Offer[Any] | Claim | None
        take = self._served[queue].reader._take
        while not self._readers.stopped:
            while self._lifted:
                self._lift(self._lifted.popleft())
            try:
                found = take()  # Directly, since every job comes here.
            except DiskFull:
                found = self._with_room(take)
            if not isinstance(found, Offer):
                return found
            if found := self._answer(self._served[queue], found):
                return found
        return None

    def admit(
        self, queue: str, message: seam.Message[Any], task: TaskLimits | None
    ) -> Permit | None:
        """The task had no limit when the reader was allowed it, and has changed since."""
        name, reader = message.headers[TASK_HEADER], self._served[queue].reader
        self._tasks[name] = task
        if task is None:
            reader._pass_over((name,), None)
        else:
            request = Request(task, queue, message.priority, message.tenant)
            with ExitStack() as locked:
                answer = self._ask(request, locked)
            if isinstance(answer, Start):
                return self._permit(name, request, answer)
            self._pass_over(reader, name, request, answer)
        self._with_room(message.release)
        return None

    def expired(self, queue: str, limit: int) -> Sequence[Record[Any]]:
        return self._with_room(partial(self._queue(queue)._inner.expired, limit))

    def review(self) -> None:
        now = self._limits.clock()
        for name, task in list(self._tasks.items()):
            if self._worker.find(name) is not task:
                del self._tasks[name]
                self._lifted.append((name,))
                self._readers.wake()
        for scope, (stop, until) in list(self._watches.items()):
            if until + 1 < now:
                del self._watches[scope]
                stop()
        self.next_turn()

    def next_turn(self) -> float:
        now = self._limits.clock()
        while self._turns and self._turns[0] <= now + ROUNDING:
            heapq.heappop(self._turns)
        return self._turns[0] if self._turns else inf

    def is_waiting(self) -> bool:
        """It looks, since the jobs that were passed over may have been cancelled or taken."""
        if any(map(self._is_held_by_queue, self._open_queues())):
            return True
        if not any(self._tasks.values()):
            return False
        for served in self._open_queues():
            reader = served.prober = served.prober or _asking_reader(served.queue)
            while offer := self._next_offer(reader):
                if (name := _name_of(offer)) and self._worker.find(name):
                    return True
                if name:
                    self._tasks[name] = None
                reader._pass_over((name,), None)
        return False

    def close(self) -> None:
        for stop, _ in self._watches.values():
            stop()
        for served in self._served.values():
            for reader in filter(None, (served.searcher, served.prober, served.rotator)):
                reader.close()

    def _is_held_by_queue(self, served: _Served) -> bool:
        """Whether a job may wait for the queue's own limits on tenants, which no reader sees."""
        inner = served.queue._inner
        if not any(inner.tenant_limits()) or served.queue.stats().paused:
            return False
        keys_of_unknown = set()
        for job in paged(partial(inner.pending, "ready")):
            if (name := _name_of(job)) and self._worker.find(name):
                if job.key not in keys_of_unknown:
                    return True
            elif job.key is not None:
                keys_of_unknown.add(job.key)
        return False

    def _answer(self, served: _Served, offer: Offer[Any]) -> Message[Any] | Claim | None:
        """None means that the reader should be asked again."""
        name = _name_of(offer)
        task = self._worker.find(name) if name else None
        if offer.is_expired:
            self._worker.expire(served.name, offer)
        elif task and task.is_limited:
            self._tasks[name] = task
            return self._claim(task, name, *self._most_urgent(served, offer))
        elif task or not name:  # A message that is no job is claimed, to be made a dead one.
            self._tasks.pop(name, None)
            served.reader._allow(name)
        else:
            self._tasks[name] = None
            served.reader._pass_over((name,), None)
        return None

    def _most_urgent(
        self, served: _Served, offer: Offer[Any]
    ) -> tuple[_Served, Reader[Any], Offer[Any]]:
        """Among the task's jobs in all of this worker's queues. Equal queues take turns."""
        name, choices = _name_of(offer), [(served, served.reader, offer)]
        for other in self._open_queues():
            if other is not served and (first := self._first_job(other, name)):
                choices.append((other, cast("Reader[Any]", other.searcher), first))
        return min(
            choices, key=lambda it: (-it[2].priority, it[0].rank, it[0].last_starts.get(name, 0))
        )

    def _first_job(self, served: _Served, name: str) -> Offer[Any] | None:
        try:
            reader = served.searcher = served.searcher or _asking_reader(served.queue)
            return next(self._offers_of(served, reader, name), None)
        except Stalled:
            self._readers.skip_stalled(served.name)
        return None

    def _offers_of(self, served: _Served, reader: Reader[Any], name: str) -> Iterator[Offer[Any]]:
        """The same one comes again until the caller passes over it."""
        reader._pass_over((name,), 0)
        while offer := self._next_offer(reader):
            if offer.is_expired:
                self._worker.expire(served.name, offer)
            elif (other := _name_of(offer)) == name:
                yield offer
            else:
                reader._pass_over((other,), None)

    def _is_alone(self, served: _Served, name: str, tenant: str | None) -> bool:
        """Whether no other tenant waits for the task, so that no round need be kept."""
        skipped, reader = served.skipped.get(name), served.rotator
        if not (skipped and reader and skipped.tenants == {tenant}):
            return False
        return next(self._offers_of(served, reader, name), None) is None

    def _in_turn(
        self, round_: Round, served: _Served, reader: Reader[Any], offer: Offer[Any]
    ) -> tuple[Reader[Any], Offer[Any], Callable[[str | None], None]]:
        """The job whose turn it is, among those as urgent as `offer`, and what counts its start."""
        if round_.is_open:
            if round_.has_turn(offer.tenant, offer.position):
                return reader, offer, round_.add
            if other := self._left_out(round_, served, offer):
                return cast("Reader[Any]", served.rotator), other, round_.add
        return reader, offer, partial(round_.begin_next, served.queue.stats().tip)

    def _left_out(self, round_: Round, served: _Served, offer: Offer[Any]) -> Offer[Any] | None:
        """A job like `offer`, of a tenant that still has a turn."""
        name, this_round = _name_of(offer), (round_.path, round_.number)
        reader = served.rotator = served.rotator or _asking_reader(served.queue)
        skipped = served.skipped.setdefault(name, _Skipped(this_round))
        if skipped.round != this_round:
            for tenant in skipped.tenants:
                reader._pass_over((name, tenant), 0)
            skipped = served.skipped[name] = _Skipped(this_round)
        for other in islice(self._offers_of(served, reader, name), 2 * MOST_TENANTS):
            if other.priority < offer.priority:
                break
            if other.priority == offer.priority and round_.has_turn(other.tenant, other.position):
                return other
            skipped.tenants.add(other.tenant)
            reader._pass_over((name, other.tenant), None)
        return None

    def _next_offer(self, reader: Reader[Any]) -> Offer[Any] | None:
        """For a reader that is allowed no task, and so claims nothing."""
        with suppress(Closed):  # Its queue is complete, and has nothing left.
            return cast("Offer[Any] | None", self._with_room(reader._take))
        return None

    def _claim(
        self, task: TaskLimits, name: str, served: _Served, reader: Reader[Any], offer: Offer[Any]
    ) -> Message[Any] | Claim | None:
        count_turn = None
        if (task.rate or task.concurrency) and not self._is_alone(served, name, offer.tenant):
            round_ = self._limits.round(task, served.name, offer.priority)
            reader, offer, count_turn = self._in_turn(round_, served, reader, offer)
        request = Request(task, served.name, offer.priority, offer.tenant)
        scope = (name, offer.tenant) if task.limits_tenants else (name,)
        # The claim is made under the lock, so that no other worker is refused for a start that
        # is then given back.
        with ExitStack() as locked:
            if isinstance(start := self._ask(request, locked), Refusal):
                self._pass_over(reader, name, request, start)
                return None
            found = None
            try:
                found = self._with_room(partial(reader._take, permit=scope))
            finally:
                is_used = isinstance(found, Message) and _is_in(scope, found)
                if not is_used:
                    self._limits.give_back(request, start)
            if not is_used:
                return found if isinstance(found, Message) else None
            served.last_starts[name] = next(self._start_numbers)
            if count_turn:
                count_turn(cast("Message[Any]", found).tenant)
        if start.has_rivals:
            self._keep_place(request, served, name)
        return Claim(served.name, cast("Message[Any]", found), self._permit(name, request, start))

    def _ask(self, request: Request, locked: ExitStack) -> Start | Refusal:
        """A fault in one task's counts must not hold up the other tasks."""
        name = request.task.name
        try:
            locked.enter_context(self._limits.lock(request.task))
            answer = self._limits.take(request, self._served)
        except (Error, OSError) as error:
            if self._errors.get(name) != str(error):
                _log.error("jobs of %s wait, since their limits cannot be kept: %s", name, error)
            self._errors[name] = str(error)
            return Refusal(self._limits.clock() + _AFTER_AN_ERROR)
        self._errors.pop(name, None)
        return answer

    def _keep_place(self, request: Request, served: _Served, name: str) -> None:
        """For the queue's next job, since this worker may be too busy to ask in time."""
        with suppress(Error, OSError):
            if following := self._first_job(served, name):
                with self._limits.lock(request.task):
                    self._limits.join_line(request._replace(priority=following.priority))

    def _permit(self, name: str, request: Request, start: Start) -> Permit:
        scopes: list[_Scope] = [(name,), (name, request.tenant)]

        def free() -> None:
            start.free_slots()
            self._lifted.extend([scope for scope in scopes if scope in self._watches])

        def give_back() -> None:
            try:
                with self._limits.lock(request.task):
                    self._limits.give_back(request, start)
            finally:
                start.free_slots()
                self._lifted.extend(scopes)

        return Permit(free, give_back)

    def _pass_over(
        self, reader: Reader[Any], name: str, request: Request, refusal: Refusal
    ) -> None:
        scope = (name, request.tenant) if refusal.of_tenant else (name,)
        now = self._limits.clock()
        until = min(max(refusal.until, now + _SHORTEST_WAIT), now + _LONGEST_WAIT)
        if refusal.of_tenant:
            reader._pass_over(scope, until - _EARLY)
        else:
            # In every queue, so that they all ask again together, and the most urgent one wins.
            for served in self._open_queues():
                served.reader._pass_over(scope, until - _EARLY)
        if refusal.slot_owner is None:
            heapq.heappush(self._turns, until)
        elif watch := self._watches.get(scope):
            self._watches[scope] = watch[0], until
        else:
            stop = self._limits.slots.watch(refusal.slot_owner, partial(self._wake, scope))
            self._watches[scope] = stop, until
            self._lifted.append(scope)  # A slot may have been freed before the watch began.

    def _wake(self, scope: _Scope) -> None:
        if scope not in self._lifted:  # A busy worker does not empty it.
            self._lifted.append(scope)
            self._readers.wake()

    def _lift(self, scope: _Scope) -> None:
        for served in self._served.values():
            for reader in (served.reader, served.searcher, served.prober, served.rotator):
                if reader and not reader.closed:
                    reader._pass_over(scope, 0)

    def _open_queues(self) -> Iterator[_Served]:
        for name, served in self._served.items():
            if not served.reader.closed and name not in self._readers.stalled:
                yield served


def tell_tasks_apart(queue: Queue[Any]) -> None:
    """Make a job's task its kind, so that readers can ask, and nothing expires unseen."""
    if not queue._inner.options().get("_kinds"):
        queue.configure(_kinds=1)


def _asking_reader(queue: Queue[Any]) -> Reader[Any]:
    """Tasks share a queue but not a retry policy, so the queue itself gives up on none."""
    return queue._inner.reader("default", retry=Retry(attempts=None), asks=True)


def _name_of(job: Record[Any] | Message[Any]) -> str:
    return job.headers.get(TASK_HEADER, "")


def _is_in(scope: _Scope, message: Message[Any]) -> bool:
    return (_name_of(message), message.tenant)[: len(scope)] == scope
