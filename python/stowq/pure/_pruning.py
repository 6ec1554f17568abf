"""Choosing the whole sections that nothing needs any more, and deleting them."""

from bisect import bisect_left
from collections.abc import Iterable

from stowq._backend.front.arguments import now
from stowq.pure._catalog import Catalog
from stowq.pure._dedup import has_ids_that_count
from stowq.pure._ledger import Ledger
from stowq.pure._manifest import Section

_WORTH_A_ROLL = 64 << 10


def prune(catalog: Catalog, ledgers: list[Ledger]) -> None:
    """`ledgers` are those of all the groups, of which there must be one."""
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
    doomed = {items: spent}
    for ledger in ledgers:
        doomed[ledger.journal] = set(_without(ledger.events_in_use(), ledger.journal.sections[:-1]))
    if has_stamped or any(doomed.values()):
        catalog.delete(doomed)


def _settled(catalog: Catalog, ledgers: list[Ledger]) -> list[Section]:
    """The sections of items that have nothing live, and nothing that an option keeps."""
    cursor = min(ledger.state.totals.cursor for ledger in ledgers)
    older, kept = catalog.items.sections[:], 0
    while older and kept < (catalog.options["_keep_items"] or 0):
        kept += older.pop().count
    live = (position for ledger in ledgers for position in ledger.state.entries)
    # A section stays while its ids count, which spares copying them to the ids journal.
    window = catalog.options["dedup_window"]
    return [
        section
        for section in _without(live, older)
        if section.end <= cursor and not has_ids_that_count(section, window)
    ]


def _without(positions: Iterable[int], sections: list[Section]) -> list[Section]:
    """The sections that have none of `positions`."""
    ordered = sorted(positions)
    return [s for s in sections if bisect_left(ordered, s.first) == bisect_left(ordered, s.end)]
