"""What the threads of an open queue share: the lock, the write buffer, dedup ids and pruning."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from stowq._backend.front.arguments import Settings, now
from stowq._errors import Closed, Corrupt, Error, Unsupported
from stowq._os.fork import after_fork
from stowq._os.locks import Mutex, run_unlocked
from stowq._os.threads import Scheduler
from stowq._os.waiting import Flag
from stowq.pure import _encoding as e
from stowq.pure._catalog import Catalog
from stowq.pure._directory import Directory, log
from stowq.pure._events import PID_BITS
from stowq.pure._frames import HAS_DEDUP_ID
from stowq.pure._groups import Groups
from stowq.pure._items import DEDUP_ID, unpack_item
from stowq.pure._ledger import Ledger, State
from stowq.pure._manifest import CAUSES, IDS, Section

_SYNC_SECONDS = 1
_MOST_RECORDS = 1 << 31

_PRUNED_ID = e.row(e.U64, e.TIME, e.TEXT)
# A settled newest section of this size is sealed, so that it can be deleted.
_WORTH_A_ROLL = 64 << 10


class Store:
    """Callers hold `lock`, except for `using` and `close`."""

    def __init__(self, path: Path, settings: Settings, is_durable: bool) -> None:
        self.path = path
        self.lock = Mutex()
        self.changed: Flag | None = None
        """What readers wait for. It is None while none does, which spares writers a call."""
        self.closed = False
        self.seat = int.from_bytes(os.urandom(5)) << PID_BITS | os.getpid() % (1 << PID_BITS)
        self.buffer: list[bytes] = []
        self.is_sync_planned = False
        self._scheduler = Scheduler("stowq-pure")
        self._is_durable = is_durable
        self._forked = False
        self.catalog = catalog = Catalog(Directory(path, settings.create))
        try:
            with catalog.directory.translating():
                catalog.open(settings.create, settings.options)
                self.groups = Groups(catalog)
                for name in settings.groups:
                    self.groups.add(name, None)
        except BaseException:
            catalog.close()
            raise
        self.items, self.options = catalog.items, catalog.options
        most = self.options["items_per_section"]
        self._most_per_section = min(most or _MOST_RECORDS, _MOST_RECORDS)
        # The position and time of each dedup id that is within the window, read when first needed.
        self._ids: dict[str, tuple[int, int]] | None = None
        after_fork(self._disown)

    def check_open(self) -> None:
        if self._forked:
            raise Unsupported("a queue of stowq.pure cannot be used after fork: use stowq.Queue")
        if self.closed:
            raise Closed(f"the queue {self.path} is closed")

    def check_writable(self) -> None:
        self.check_open()
        if self.options["_complete"]:
            raise Closed(
                f"the queue {self.path} is complete, so nothing was stored. Call reopen to write "
                "to it again"
            )

    @contextmanager
    def using(self) -> Iterator[None]:
        """The lock of an open queue, for the calls that need not be the quickest."""
        with self.lock:
            self.check_open()
            yield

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
                log.warning("%s", error)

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
        if self.options["_complete"]:
            self.check_writable()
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
        self.check_writable()
        known, first = self._ids, self.items.end + len(self.buffer)
        if known is None:
            known = {name: (at, time) for at, time, name in sorted(_stored_ids(self.catalog))}
        moment, positions, fresh, new_ids = now(), [], list[bytes](), dict[str, tuple[int, int]]()
        for record in records:
            name = unpack_item(record).dedup_id
            earlier = None if name is None else new_ids.get(name) or known.get(name)
            if earlier and earlier[1] + self.options["dedup_window"] > moment:
                positions.append(earlier[0])
                continue
            positions.append(first + len(fresh))
            fresh.append(record)
            if name is not None:
                new_ids[name] = positions[-1], moment
        self._ids = None  # An interrupted write may have happened: then read them again.
        self.write(fresh)
        known.update(new_ids)
        self._ids = known
        return positions

    def sync(self, always_prune: bool = False) -> None:
        """A handle that only writes has no need to fold the ledgers, so it prunes when told to."""
        self.catalog.sync()
        self.catalog.directory.write_marks([each.listing for each in self.catalog.journals])
        if self._ids:
            oldest = now() - self.options["dedup_window"]
            self._ids = {name: seen for name, seen in self._ids.items() if seen[1] > oldest}
        if self.groups.loaded or (always_prune and self.groups.journals()):
            # Nobody can say what a group with a damaged ledger still needs.
            with suppress(Corrupt):
                _prune(self.catalog, [self.groups[name].ledger for name in self.groups.journals()])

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
                        state = group.ledger.state
                        group.ledger.release_claims(state.claims.keys() - state.loans())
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


def _has_ids_that_count(section: Section, window: int) -> bool:
    return bool(section.tags & HAS_DEDUP_ID) and section.newest + window > now()


def _stored_ids(catalog: Catalog) -> Iterator[tuple[int, int, str]]:
    """Each dedup id that may still count, after its position and time."""
    window = catalog.options["dedup_window"]
    for journal in (catalog.items, *catalog.with_role(IDS)):
        recent = [each for each in journal.sections if _has_ids_that_count(each, window)]
        for page in (page for each in recent for page in journal.pages(each.first, each.end)):
            if page.damage:
                file = page.damage.file
                log.warning("%s is damaged, so a repeated dedup_id may be stored again", file)
            for position, record in enumerate(page.records, page.first):
                if journal is not catalog.items:
                    yield _PRUNED_ID.unpack(record)
                elif record[0] & DEDUP_ID and (name := unpack_item(record).dedup_id):
                    yield position, page.time, name


def _prune(catalog: Catalog, ledgers: list[Ledger]) -> None:
    """Delete the whole sections that nothing needs. `ledgers` are all of them, and not none."""
    items, keep = catalog.items, catalog.options["keep"]
    spent, has_stamped = set(), False
    for section in _settled(catalog, ledgers):
        if section is items.sections[-1]:
            if keep or section.length < _WORTH_A_ROLL:
                continue
            items.roll(section.end)
        live, since = section.unsettled_since or (None, 0)
        if keep and live != 0:
            section.unsettled_since, has_stamped = (0, now()), True
        elif not keep or since + keep <= now():
            spent.add(section)
    garbage = {items: spent}
    for ledger in ledgers:
        in_use = chain(ledger.state.replacements.values(), *ledger.state.notes.values())
        garbage[ledger.journal] = set(_without(in_use, ledger.journal.sections[:-1]))
    if has_stamped or any(garbage.values()):
        catalog.delete(garbage)


def _settled(catalog: Catalog, ledgers: list[Ledger]) -> list[Section]:
    """The sections of items that have nothing live, and nothing that an option keeps."""
    if catalog.options["_compact"]:
        return []  # Any of them may have a key's newest message.
    older, kept = catalog.items.sections[:], 0
    while older and kept < (catalog.options["_keep_items"] or 0):
        kept += older.pop().count
    live = (position for ledger in ledgers for position in ledger.state.entries)
    # A section stays while its ids count, which spares copying them to the ids journal.
    window = catalog.options["dedup_window"]
    # So does one that may have causes, which count until the core has copied or forgotten them.
    has_causes = bool(catalog.with_role(CAUSES))
    return [
        section
        for section in _without(live, older)
        if all(_has_touched(ledger.state, section) for ledger in ledgers)
        and not _has_ids_that_count(section, window)
        and not (has_causes and section.tags & HAS_DEDUP_ID)
    ]


def _has_touched(state: State, section: Section) -> bool:
    start = max(state.totals.cursor, section.first)
    return start >= section.end or state.ahead.contains_range(start, section.end)


def _without(positions: Iterable[int], sections: list[Section]) -> list[Section]:
    """The sections that have none of `positions`."""
    ordered = sorted(positions)
    return [s for s in sections if bisect_left(ordered, s.first) == bisect_left(ordered, s.end)]
