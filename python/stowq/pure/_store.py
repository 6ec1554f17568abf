"""What the threads of an open queue share: the lock, the write buffer and the periodic sync.

Callers hold `lock`, except for `using` and `close`.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from stowq._errors import Closed, Corrupt, Error, Unsupported
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex, run_unlocked
from stowq._os.threads import Scheduler
from stowq._os.waiting import Flag
from stowq.pure._catalog import Catalog
from stowq.pure._dedup import DedupIds
from stowq.pure._directory import Directory
from stowq.pure._events import PID_BITS
from stowq.pure._groups import Groups
from stowq.pure._isolation import Isolation
from stowq.pure._pruning import prune

_SYNC_SECONDS = 1
_MOST_RECORDS = 1 << 31

_log = logging.getLogger("stowq")


class Store:
    def __init__(
        self, path: Path, create: bool, options: Mapping[str, int | None], is_durable: bool
    ) -> None:
        self.path = path
        self.lock = Mutex()
        self.changed: Flag | None = None
        """What readers wait for. It is None while none does, which spares writers a call."""
        self.isolation = Isolation(path)
        self.closed = False
        self.seat = int.from_bytes(os.urandom(5)) << PID_BITS | os.getpid() % (1 << PID_BITS)
        self.buffer: list[bytes] = []
        self.is_sync_planned = False
        self._scheduler = Scheduler("stowq-pure")
        self._is_durable = is_durable
        self._forked = False
        self.catalog = catalog = Catalog(Directory(path, create))
        try:
            with catalog.directory.translating():
                catalog.open(create, options)
                self.groups = Groups(catalog)
        except BaseException:
            catalog.close()
            raise
        self.items, self.options = catalog.items, catalog.options
        most = self.options["items_per_section"]
        self._most_per_section = min(most or _MOST_RECORDS, _MOST_RECORDS)
        self._ids = DedupIds(catalog)
        after_fork(self._disown)

    def check_open(self) -> None:
        if self._forked:
            raise Unsupported("a queue of stowq.pure cannot be used after fork: use stowq.Queue")
        if self.closed:
            raise Closed(f"the queue {self.path} is closed")

    @contextmanager
    def using(self) -> Iterator[None]:
        """The lock of an open queue, for the calls that need not be the quickest."""
        with self.lock:
            self.check_open()
            yield

    def next_change(self) -> Flag:
        """A flag to wait for, once the lock is released."""
        self.changed = self.changed or Flag()
        return self.changed

    def wake_readers(self) -> None:
        if self.changed:
            self.changed.set()
            self.changed = None

    def plan_sync(self) -> None:
        """Writers call this unless `is_sync_planned`. A closed store never is, so it checks too."""
        self.check_open()
        self._scheduler.later(_SYNC_SECONDS, self._sync_as_planned)
        self.is_sync_planned = True

    def _sync_as_planned(self) -> None:
        with self.lock:
            self.is_sync_planned = False
            try:
                if not self.closed:
                    self.sync()
            except Error as error:
                _log.warning("%s", error)

    def write(self, records: list[bytes], tagged: bool = True, confirm: bool = True) -> int:
        """Store `records` as one batch after what is buffered. Returns the first's position."""
        if not self.is_sync_planned:
            self.plan_sync()
        buffered = len(self.buffer)
        if buffered:
            records, tagged = self.buffer + records, True
        section = self.items.sections[-1]
        first, sync = section.end, confirm and self._is_durable
        if not records:
            if sync:
                self.items.sync()
            return first
        if first + len(records) > self.catalog.manifest.ceiling:
            self.catalog.raise_ceiling(first + len(records))
        most = self._most_per_section
        if section.count and (
            section.length >= self.options["section_bytes"] or section.count + len(records) > most
        ):
            self.items.roll(first)
        try:
            self.items.append(records, sync, tagged)
        finally:
            if buffered and self.items.end > first:
                self.buffer.clear()
        if self.changed:
            self.wake_readers()
        return first + buffered

    def write_once(self, records: list[bytes]) -> list[int]:
        """`write`, leaving out the records whose dedup ids count. Returns every position."""
        self.check_open()
        return self._ids.write_once(records, self.items.end + len(self.buffer), self.write)

    def sync(self, always_prune: bool = False) -> None:
        """A handle that only writes has no need to fold the ledgers, so it prunes when told to."""
        self.catalog.sync()
        self.catalog.directory.write_marks(self.catalog.manifest)
        self._ids.forget_expired()
        if self.groups.loaded or (always_prune and self.groups.journals()):
            # Nobody can say what a group with a damaged ledger still needs.
            with suppress(Corrupt):
                prune(self.catalog, self.groups.ledgers())

    def close(self) -> None:
        run_unlocked(self._close)

    def _close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self.is_sync_planned = True  # The last write must start no thread: that fails at exit.
            try:
                if self.buffer:
                    self.write([])
                if not self.catalog.directory.poisoned:
                    for group in self.groups.loaded.values():
                        group.ledger.release_claims(group.ledger.state.claims)
                    self.sync()
                    self.catalog.record_a_clean_close()
            finally:
                self._release()
                self.wake_readers()

    def _release(self) -> None:
        self.closed, self.is_sync_planned = True, False
        self._scheduler.close()
        self.catalog.close()

    def _disown(self) -> None:
        """A forked child must not write. `Directory` has closed its copy of the lock by now."""
        if not self.closed:
            self._forked = True
            self._release()
