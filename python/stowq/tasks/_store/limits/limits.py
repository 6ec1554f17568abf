"""`Limits`: whether a job may start now, by the counts that all of a directory's workers share."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stowq._backend.tasks import TaskLimits
from stowq._errors import Error, Stalled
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
# A claim that takes longer has waited for something, and its start is counted from its end.
_SLOW_CLAIM_SECONDS = 0.01
# A sum of Unix times can be off by this much, which must not cost a tick of the test clock.
ROUNDING = 5e-7


class Request(NamedTuple):
    """A job that would start."""

    task: TaskLimits
    queue: str
    priority: int
    tenant: str | None


@dataclass(slots=True)
class Start:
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
        """By the path of a lock whose holder was found stopped, what was said of that."""
        self._claiming: dict[str, tuple[Request, Start]] = {}
        """By task, the start that was taken under the present hold of its lock."""

    @contextmanager
    def lock(self, task: TaskLimits) -> Iterator[None]:
        """Raises `Stalled` if its holder is stopped.

        The job is claimed under it, so a start that was taken meanwhile counts from its end.
        """
        path = f"{self._stem(digest(task.name))}.line"
        lock = NamedLock(path)
        with ExitStack() as held:
            if self._with_room(lock.try_acquire):
                held.callback(lock.release)
                self._stalls.pop(path, None)
            else:
                # Not within `_with_room`, since the reserves' lock comes after this one.
                with self._unless_stalled(path):
                    held.enter_context(lock)
            self._claiming.pop(task.name, None)
            yield
            if claimed := self._claiming.pop(task.name, None):
                with suppress(Error, OSError):  # The job is held by now, and must not be lost.
                    self._postpone_if_late(*claimed)

    def take(self, request: Request, own_queues: Container[str]) -> Start | Refusal:
        """Take all that the job needs, or nothing. It never waits for a limit."""
        task, now = request.task, self.clock()
        tenant, tenants_turn = digest(task.name, request.tenant), 0.0
        if task.tenant_rate:
            with self._unless_stalled(self.tenant_rates.lock_path):
                tenants_turn = self.tenant_rates.next_turn(tenant, *task.tenant_rate, now)
        answer = self._with_room(partial(self._take, request, tenants_turn, own_queues, now))
        if isinstance(answer, Refusal):
            return answer
        if task.tenant_rate:
            try:
                with self._unless_stalled(self.tenant_rates.lock_path):
                    self.tenant_rates.add(tenant, task.tenant_rate[1], now)
            except BaseException:
                self._give_back_all_but_tenants_turn(task, answer)
                raise
        self._claiming[task.name] = request, answer
        return answer

    def give_back(self, request: Request, start: Start) -> None:
        """The job has not started after all."""
        self._claiming.pop(request.task.name, None)
        self._give_back_all_but_tenants_turn(request.task, start)
        if request.task.tenant_rate:
            # After a stall only a turn is lost.
            with suppress(Stalled), self._unless_stalled(self.tenant_rates.lock_path):
                self.tenant_rates.remove(digest(request.task.name, request.tenant), start.time)

    def join_line(self, request: Request) -> None:
        path = f"{self._stem(digest(request.task.name))}.line"
        self._with_room(lambda: Line(path).join(request.queue, request.priority))

    def round(self, task: TaskLimits, queue: str, priority: int) -> Round:
        return Round(f"{self._stem(digest(task.name))}.round-{digest(queue).hex()}-{priority}")

    def close(self) -> None:
        self.slots.close()
        self.tenant_rates.close()

    @contextmanager
    def _unless_stalled(self, path: str) -> Iterator[None]:
        """A wait for the lock at `path` raises `Stalled` after three seconds, and later at once."""
        if stall := self._stalls.get(path):
            if not (probe := NamedLock(path)).try_acquire():
                raise Stalled(stall)
            probe.release()
            self._stalls.pop(path, None)
        try:
            with stall_timeout(0):
                yield
        except Stalled as error:
            self._stalls[path] = str(error)
            raise

    def _postpone_if_late(self, request: Request, start: Start) -> None:
        """Or the next job could start less than a period after this one."""
        task, now = request.task, self.clock()
        if now < start.time + _SLOW_CLAIM_SECONDS:
            return
        start.time = now
        if task.rate:
            rate = Rate(self._stem(digest(task.name)), *task.rate)
            self._with_room(partial(rate.postpone_last, now))
        if task.tenant_rate:
            tenant = digest(task.name, request.tenant)
            with self._unless_stalled(self.tenant_rates.lock_path):
                self.tenant_rates.postpone_last(tenant, task.tenant_rate[1], now)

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
