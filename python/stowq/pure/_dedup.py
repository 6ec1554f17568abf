"""The dedup ids that still count."""

import logging
from collections.abc import Callable, Iterator

from stowq._backend.front.arguments import now
from stowq.pure import _encoding as e
from stowq.pure._catalog import Catalog
from stowq.pure._frames import HAS_DEDUP_ID
from stowq.pure._items import DEDUP_ID, unpack_item
from stowq.pure._manifest import IDS, Section

_PRUNED_ID = e.row(e.U64, e.TIME, e.TEXT)

_log = logging.getLogger("stowq")


def has_ids_that_count(section: Section, window: int) -> bool:
    return bool(section.tags & HAS_DEDUP_ID) and section.newest + window > now()


class DedupIds:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._window: int = catalog.options["dedup_window"]
        # Each id's position and time, read when first needed.
        self._known: dict[str, tuple[int, int]] | None = None

    def write_once(
        self, records: list[bytes], first: int, write: Callable[[list[bytes]], object]
    ) -> list[int]:
        """`write` the records that are no repeats, from `first` on. Returns every position."""
        known = self._known
        if known is None:
            known = {name: (position, time) for position, time, name in sorted(self._stored())}
        moment, positions, fresh, new_ids = now(), [], list[bytes](), dict[str, tuple[int, int]]()
        for record in records:
            name = unpack_item(record).dedup_id
            earlier = None if name is None else new_ids.get(name) or known.get(name)
            if earlier and earlier[1] + self._window > moment:
                positions.append(earlier[0])
                continue
            positions.append(first + len(fresh))
            fresh.append(record)
            if name is not None:
                new_ids[name] = positions[-1], moment
        self._known = None  # An interrupted write may have happened: then read them again.
        write(fresh)
        known.update(new_ids)
        self._known = known
        return positions

    def forget_expired(self) -> None:
        if self._known:
            oldest = now() - self._window
            self._known = {name: seen for name, seen in self._known.items() if seen[1] > oldest}

    def _stored(self) -> Iterator[tuple[int, int, str]]:
        items = self._catalog.items
        for journal in (items, *self._catalog.with_role(IDS)):
            recent = [each for each in journal.sections if has_ids_that_count(each, self._window)]
            for page in (page for each in recent for page in journal.pages(each.first, each.end)):
                if page.damage:
                    file = page.damage.file
                    _log.warning("%s is damaged, so a repeated dedup_id may be stored again", file)
                for position, record in enumerate(page.records, page.first):
                    if journal is not items:
                        yield _PRUNED_ID.unpack(record)
                    elif record[0] & DEDUP_ID:
                        yield position, page.time, str(unpack_item(record).dedup_id)
