"""What every part of a topic shares: its partitions and its settings, from opening to closing."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stowq._errors import Closed
from stowq.bus._forks import renew_after_fork
from stowq.bus._options import (
    MADE,
    TopicOptions,
    check_fixed,
    from_stored,
    made,
    merged,
    to_stored,
)
from stowq.bus._pressure import Pressure
from stowq.bus._routing import Partitioner, router
from stowq.bus._typing import Typing, checker

if TYPE_CHECKING:
    from stowq._backend.bus import Settings
    from stowq.bus._bus import Bus
    from stowq.bus._groups.member import Member
    from stowq.bus._partitions import Partition

T = TypeVar("T")


class TopicState(Generic[T]):
    def __init__(self, bus: Bus, name: str, settings: Settings, typing: Typing) -> None:
        self.name = name
        self._bus = bus
        self._catalog = bus._catalog
        self._chores = bus._chores
        self._typing = typing
        self._check = checker(name, typing.type, encoded=bus.durable)
        self._options = from_stored(settings)
        self._settings: Settings | None = None
        self._members: set[Member[Any]] = set()
        self._closed = False
        self._pressure = Pressure(self)
        self._after_fork()
        renew_after_fork(self)
        self._use_partitioner(None)
        self._partitions: list[Partition[T]] = []
        with ExitStack() as undo:
            undo.callback(self._close)
            for index in range(self.partitions):
                self._partitions.append(
                    bus._partitions.open(name, index, self._options, typing, MADE not in settings)
                )
            if MADE not in settings:
                self._catalog.update_topic(name, partial(made, name, settings))
            # Programs that each publish once must not all begin with the same partition.
            turn = sum(each.span()[1] for each in self._partitions) % self.partitions
            self._turns = cycle(range(self.partitions))
            list(islice(self._turns, turn))
            undo.pop_all()

    def _after_fork(self) -> None:
        self._configuring = threading.RLock()

    @property
    def partitions(self) -> int:
        return self._options.partitions

    @property
    def options(self) -> TopicOptions:
        """The stored options."""
        self._refresh()
        return self._options

    def configure(self, **options: object) -> None:
        """Change stored options for every process. None goes back to the default."""
        changes = to_stored(options)

        def change(stored: Settings | None) -> Settings:
            check_fixed(self.name, stored or {}, changes)
            return {k: v for k, v in {**(stored or {}), **changes}.items() if v is not None}

        self._check_open()
        self._catalog.update_topic(self.name, change)
        self._refresh()

    def _checked_partition(self, index: object) -> int:
        if isinstance(index, bool) or not isinstance(index, int):
            raise TypeError(f"partition must be an integer, not {type(index).__name__}")
        if not 0 <= index < self.partitions:
            raise ValueError(
                f"topic {self.name!r} has no partition {index}: they go from 0 to "
                f"{self.partitions - 1}"
            )
        return index

    def _chosen(self, index: int | None) -> list[Partition[T]]:
        if index is None:
            return self._partitions
        return [self._partitions[self._checked_partition(index)]]

    def _use_partitioner(self, custom: Partitioner | None) -> None:
        self._route = router(self._options.partitioner, custom, self.partitions)

    def _adopt(self, given: Settings) -> None:
        """Store what `given` is the first to set, and refuse what differs from the stored."""
        self._refresh()
        if not given.items() <= (self._settings or {}).items():
            holds_events = any(partition.span()[2] for partition in self._partitions)
            self._catalog.update_topic(
                self.name, lambda stored: merged(self.name, stored or {}, given, holds_events)
            )
            self._refresh()

    def _refresh(self) -> None:
        """Apply the stored settings, until they hold still: another process may change them."""
        self._check_open()
        with self._configuring:
            while (settings := self._catalog.topics()[self.name]) != self._settings:
                options = from_stored(settings)
                for partition in self._partitions:
                    partition.configure(options)
                self._settings, self._options = settings, options
                self._pressure.review()

    def _enrol(self, member: Member[Any]) -> None:
        self._members.add(member)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the bus is closed")

    def _close(self) -> None:
        self._closed = True
        with ExitStack() as closing:
            for partition in self._partitions:
                closing.callback(partition.close)
            for member in self._members.copy():
                closing.callback(member.close)
