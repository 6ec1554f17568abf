"""`Limits`: whether a job may start now, by the counts that all of a directory's workers share."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stowq._backend.tasks import TaskLimits
from stowq._errors import Stalled
from stowq._os.locks import NamedLock
from stowq._os.waiting import stall_timeout
from stowq.tasks._store.limits.files import digest
from stowq.tasks._store.limits.line import Line
from stowq.tasks._store.limits.rate import Rate
from stowq.tasks._store.limits.round import Round
from stowq.tasks._store.limits.slots import Slot, Slots
from stowq.tasks._store.limits.tenant_rates import TenantRates
from stowq.tasks._store.reserves import Reserves

# A death frees a slot, but wakes nobody.
_BACKSTOP_SECONDS = 1
# A sum of Unix times can be off by this much, which must not cost a tick of the test clock.
ROUNDING = 5e-7


class Request(NamedTuple):
    """A job that would start."""

    task: TaskLimits
    queue: str
    priority: int
    tenant: str | None


class Start(NamedTuple):
    """A job's turns and slots."""

    time: float
    free_slots: Callable[[], None]
    has_rivals: bool
    """Whether jobs of the task have been waiting in other queues."""


class Refusal(NamedTuple):
    until: float
    """The Unix time at which it is worth asking again."""
    of_tenant: bool = False
    """Whether the task's other tenants may still start."""
    slot_owner: bytes | None = None
    """What to give `Slots.watch`, to hear of an earlier chance."""


class Limits:
    """The calls that take a `Request` need the `lock` of its task."""

    def __init__(
        self, folder: Path, reserves: Reserves, clock: Callable[[], float], *, synced: bool
    ) -> None:
        self.slots = Slots(reserves)
        self.tenant_rates = TenantRates(folder, reserves, synced=synced)
        self.clock = clock
        self._folder, self._with_room = folder, reserves.run
        self._stalls: dict[str, str] = {}

    @contextmanager
    def lock(self, task: TaskLimits) -> Iterator[None]:
        """Raises `Stalled` if its holder is stopped: after three seconds, and later at once."""
        path = f"{self._stem(digest(task.name))}.line"
        lock = NamedLock(path)
        with ExitStack() as held:
            if self._with_room(lock.try_acquire):
                held.callback(lock.release)
            elif path in self._stalls:
                raise Stalled(self._stalls[path])
            else:
                try:
                    # Not within `_with_room`, since the reserves' lock comes after this one.
                    with stall_timeout(0):
                        held.enter_context(lock)
                except Stalled as stall:
                    self._stalls[path] = str(stall)
                    raise
            self._stalls.pop(path, None)
            yield

    def take(self, request: Request, own_queues: Container[str]) -> Start | Refusal:
        """Take all that the job needs, or nothing. It never waits for a limit."""
        task, now = request.task, self.clock()
        tenant, tenants_turn = digest(task.name, request.tenant), 0.0
        if task.tenant_rate:
            tenants_turn = self.tenant_rates.next_turn(tenant, *task.tenant_rate, now)
        answer = self._with_room(partial(self._take, request, tenants_turn, own_queues, now))
        if task.tenant_rate and isinstance(answer, Start):
            try:
                self.tenant_rates.add(tenant, task.tenant_rate[1], now)
            except BaseException:
                self._give_back_all_but_tenants_turn(task, answer)
                raise
        return answer

    def give_back(self, request: Request, start: Start) -> None:
        """The job has not started after all."""
        self._give_back_all_but_tenants_turn(request.task, start)
        if request.task.tenant_rate:
            self.tenant_rates.remove(digest(request.task.name, request.tenant), start.time)

    def join_line(self, request: Request) -> None:
        path = f"{self._stem(digest(request.task.name))}.line"
        self._with_room(lambda: Line(path).join(request.queue, request.priority))

    def round(self, task: TaskLimits, queue: str, priority: int) -> Round:
        return Round(f"{self._stem(digest(task.name))}.round-{digest(queue).hex()}-{priority}")

    def close(self) -> None:
        self.slots.close()
        self.tenant_rates.close()

    def _take(
        self, request: Request, tenants_turn: float, own_queues: Container[str], now: float
    ) -> Start | Refusal:
        task, queue, priority, _ = request
        stem = self._stem(owner := digest(task.name))
        line, rate = Line(f"{stem}.line"), task.rate and Rate(stem, *task.rate)
        slots: list[Slot] = []
        try:
            # The task's own limits first, since one refusal then stands for all of its tenants.
            if rate and (turn := rate.next_turn(now)) > now + ROUNDING:
                line.join(queue, priority)
                return Refusal(turn)
            if task.concurrency:
                if not (slot := self.slots.take(stem, owner, task.concurrency)):
                    line.join(queue, priority)
                    return Refusal(now + _BACKSTOP_SECONDS, False, owner)
                slots.append(slot)
            if tenants_turn > now + ROUNDING:
                return Refusal(tenants_turn, True)
            if task.tenant_concurrency:
                tenant = digest(task.name, request.tenant)
                if not (slot := self.slots.take_for_tenant(stem, tenant, task.tenant_concurrency)):
                    return Refusal(now + _BACKSTOP_SECONDS, True, tenant)
                slots.append(slot)
            if until := line.give_way(queue, priority, own_queues, now):
                return Refusal(until, False, owner if task.concurrency else None)
            line.leave(queue)
            if rate:
                rate.add(now)
            taken, slots = slots, []
            return Start(now, self.slots.hand_out(taken), not line.is_empty)
        finally:
            for slot in slots:
                slot.lock.release()  # Nobody has seen it taken, so nobody needs waking.

    def _give_back_all_but_tenants_turn(self, task: TaskLimits, start: Start) -> None:
        start.free_slots()
        if task.rate:
            rate = Rate(self._stem(digest(task.name)), *task.rate)
            self._with_room(partial(rate.remove, start.time))

    def _stem(self, task: bytes) -> str:
        return f"{self._folder}/{task.hex()}"
