"""`Slots`: what limits running jobs, and word to other processes when one has ended."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from time import monotonic
from typing import NamedTuple

from stowq._errors import Error
from stowq._os.events import SharedEvent
from stowq._os.files import make_subfolder, write_at
from stowq._os.locks import NamedLock
from stowq._os.threads import Scheduler
from stowq.tasks._store.limits.files import DIGEST_BYTES, opened, read_all
from stowq.tasks._store.reserves import Reserves

# A process mostly takes a slot again right after it has freed it. If each short job woke every
# other process, they would spend more time than the jobs. So after one, word waits a moment.
_SHORT_JOB_SECONDS, _MOMENT = 0.02, 0.005
# With no room, rights, descriptor or thread for wake-ups, waiters find out at their backstop.
_NO_WAKE_UPS = (Error, OSError, RuntimeError)


class Slot(NamedTuple):
    owner: bytes
    """The digest of its task, or of its tenant."""
    pool: str
    number: int
    lock: NamedLock


class Slots:
    """A slot is a named lock, so its holder's death frees it, and a forked child has none."""

    def __init__(self, reserves: Reserves) -> None:
        self._reserves = reserves
        # Beside the last reserve, from which a write to its mapping takes space on a full btrfs.
        self._event_path = reserves.folder / "slot-freed"
        self._event: SharedEvent | None = None
        self._scheduler = Scheduler("stowq-slots")
        self._unannounced: list[bytes] = []
        self._is_planned = False
        self._last_freed: dict[str, int] = {}
        """For each pool, the slot that is most likely to be free."""

    def take(self, stem: str, task: bytes, limit: int) -> Slot | None:
        pool = f"{stem}.slot"
        return _first_free(task, pool, self._search_order(pool, limit))

    def take_for_tenant(self, stem: str, tenant: bytes, limit: int) -> Slot | None:
        """The caller holds the task's lock.

        All tenants share one pool, which grows only to the most jobs that have run at once. A table
        says who had each slot last, and it names no tenant more than `limit` times.
        """
        pool = f"{stem}.tenant-slot"
        with opened(f"{stem}.tenants") as file:
            table = read_all(file)
            size = len(table) // DIGEST_BYTES
            own = [n for n in range(size) if table.startswith(tenant, n * DIGEST_BYTES)]
            if (slot := _first_free(tenant, pool, own[:limit])) or len(own) >= limit:
                return slot
            # A kill, or a lost table, may have left locked slots past its end.
            numbers = chain(self._search_order(pool, size), range(size, 2**63))
            if slot := _first_free(tenant, pool, numbers):
                write_at(file, tenant, slot.number * DIGEST_BYTES)
            return slot

    def hand_out(self, slots: list[Slot]) -> Callable[[], None]:
        """A job has these slots from now on. Returns the function that frees them."""
        taken = monotonic()
        for slot in slots:
            with suppress(ValueError):
                self._unannounced.remove(slot.owner)

        def free() -> None:
            for slot in slots:
                slot.lock.release()
                self._last_freed[slot.pool] = slot.number
                self._unannounced.append(slot.owner)
            if monotonic() > taken + _SHORT_JOB_SECONDS:
                self.announce()
            elif slots and not self._is_planned:
                self._is_planned = True
                with suppress(*_NO_WAKE_UPS):
                    self._scheduler.later(_MOMENT, self.announce)

        return free

    def announce(self) -> None:
        """Wake those who watch the slots that this process has freed and not taken again."""
        self._is_planned = False
        if keys := [_key(owner) for owner in _drained(self._unannounced)]:
            with suppress(*_NO_WAKE_UPS):
                # The first waiter makes the file, so until then there is nobody to wake.
                if (self._event or self._event_path.exists()) and self._reserves.may_map():
                    self._open_event().notify(keys)

    def watch(self, owner: bytes, wake: Callable[[], object]) -> Callable[[], object]:
        """Call `wake` when a slot of `owner` may be free. Returns the function that ends this."""
        with suppress(*_NO_WAKE_UPS):
            if self._reserves.may_map():
                return self._open_event().listen(_key(owner), wake)
        return lambda: None

    def close(self) -> None:
        self._scheduler.close()
        self.announce()
        if event := self._event:
            self._event = None
            with suppress(*_NO_WAKE_UPS):
                event.retire()

    def _search_order(self, pool: str, size: int) -> Iterator[int]:
        first = self._last_freed.pop(pool, None)
        first = random.randrange(size or 1) if first is None else first
        return (number % size for number in range(first, first + size))

    def _open_event(self) -> SharedEvent:
        if (event := self._event) is None:
            make_subfolder(self._event_path.parent, durable=False)
            event = self._event = SharedEvent(self._event_path)
        return event


def _first_free(owner: bytes, pool: str, numbers: Iterable[int]) -> Slot | None:
    for number in numbers:
        if (lock := NamedLock(f"{pool}-{number}")).try_acquire():
            return Slot(owner, pool, number, lock)
    return None


def _drained(items: list[bytes]) -> Iterator[bytes]:
    """Other threads may add and take items meanwhile."""
    with suppress(IndexError):
        while True:
            yield items.pop()


def _key(owner: bytes) -> int:
    return int.from_bytes(owner[:4])
