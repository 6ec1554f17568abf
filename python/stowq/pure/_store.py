"""What the threads of an open queue share: the lock, the write buffer and the timer.

Callers hold `lock`, except for `using` and `close`.
"""

import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from stowq._errors import Closed, Corrupt, Error, Unsupported
from stowq.pure._catalog import Catalog
from stowq.pure._dedup import DedupIds
from stowq.pure._directory import Directory
from stowq.pure._events import PID_BITS
from stowq.pure._groups import Groups
from stowq.pure._isolation import Isolation
from stowq.pure._pruning import prune

_TEND_SECONDS = 1
_MOST_RECORDS = 1 << 31

_log = logging.getLogger("stowq")
_open_stores: weakref.WeakSet["Store"] = weakref.WeakSet()


class Store:
    """It closes when nothing refers to `handle` any more."""

    def __init__(
        self,
        handle: object,
        path: Path,
        create: bool,
        options: Mapping[str, int | None],
        sync: bool,
    ) -> None:
        self.path = path
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.sleepers = 0
        self.isolation = Isolation(path)
        self.closed = False
        self.seat = int.from_bytes(os.urandom(5)) << PID_BITS | os.getpid() % (1 << PID_BITS)
        self.buffer: list[bytes] = []
        self.timer: threading.Timer | None = None
        self._sync_writes = sync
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
        self._handle = weakref.ref(handle)
        weakref.finalize(handle, self.close)
        _open_stores.add(self)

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

    def start_timer(self) -> None:
        """Called before a write while `timer` is None, as it always is once closed."""
        self.check_open()
        timer = threading.Timer(_TEND_SECONDS, self._tend)
        timer.daemon = True
        timer.start()
        self.timer = timer

    def _tend(self) -> None:
        # Or the garbage collector could run `close` on this thread, while it has the lock.
        _kept_alive = self._handle()
        with self.lock:
            self.timer = None
            try:
                if not self.closed:
                    self.sync()
            except Error as error:
                _log.warning("%s", error)

    def write(self, records: list[bytes], tagged: bool = True, confirm: bool = True) -> int:
        """Store `records` as one batch after what is buffered. Returns the first's position."""
        if self.timer is None:
            self.start_timer()
        buffered = len(self.buffer)
        if buffered:
            records, tagged = self.buffer + records, True
        section = self.items.sections[-1]
        first, sync = section.end, confirm and self._sync_writes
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
        if self.sleepers:
            self.changed.notify_all()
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
        with self.lock:
            if self.closed:
                return
            # One that never starts keeps the last write from starting one, which fails at exit.
            timer = self.timer = self.timer or threading.Timer(_TEND_SECONDS, self._tend)
            try:
                if self.buffer:
                    self.write([])
                if not self.catalog.directory.poisoned:
                    for group in self.groups.loaded.values():
                        group.ledger.release_claims(group.ledger.state.claims)
                    self.sync()
                    self.catalog.record_a_clean_close()
            finally:
                timer.cancel()
                self._let_go()
                self.changed.notify_all()

    def _let_go(self) -> None:
        self.closed, self.timer = True, None
        self.catalog.close()

    def disown(self) -> None:
        """In a forked child, which must neither write nor keep the parent's lock alive."""
        self.lock = threading.Lock()
        if not self.closed:
            self._forked = True
            self._let_go()


def _disown_all() -> None:
    for store in _open_stores:
        store.disown()


os.register_at_fork(after_in_child=_disown_all)
