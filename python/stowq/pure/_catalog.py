"""The manifest and the journals that it lists, kept in step from opening to closing."""

from collections.abc import Callable, Mapping
from itertools import count

import zstandard

from stowq.pure._directory import Directory, log
from stowq.pure._events import Choice
from stowq.pure._journal import Journal
from stowq.pure._manifest import GROUP, ITEMS, Listing, Manifest, Section

_CEILING_STEP = 1 << 20
_MOST_GROUPS = 4092  # The items, the ids, the causes and the index have the other slots.
_SECTION_ADVICE = 256 << 10


class Catalog:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.journals: list[Journal] = []

    def open(self, create: bool, options: Mapping[str, int | None]) -> None:
        """Make or recover the queue. `close` must follow, even if this fails."""
        found = self.directory.read_manifest(create)
        first = Listing(0, 0, (ITEMS,), _SECTION_ADVICE, [])
        self.manifest = found or Manifest([], 0, 0, 0, 0, False, 1, [first])
        if has_new_options := self._adopt(options):
            self.directory.delete_options_copy()
        self.journals = list(map(self._journal, self.manifest.journals))
        self.items = self.journals[0]
        if level := self.options["compression"]:
            self.items.compressor = zstandard.ZstdCompressor(level)
        if found is None:
            self.items.roll(0)
        else:
            self._recover(must_save=has_new_options or self.directory.is_outdated())

    def _journal(self, listing: Listing) -> Journal:
        return Journal(self.directory, self.manifest, listing, self.save)

    def _adopt(self, given: Mapping[str, int | None]) -> bool:
        """Take on the options that are given for the first time. Returns whether there were any."""
        stored = dict(self.manifest.options)
        for name, value in given.items():
            if stored.get(name, value) != value:
                raise ValueError(
                    f"the queue {self.directory.path} has another {name}: leave it out, or change "
                    "it with stowq.Queue's configure"
                )
        self.manifest.options = sorted({**stored, **given}.items())
        self.options = self.manifest.options_in_force()
        self.manifest.largest_item = max(self.manifest.largest_item, self.options["max_item_bytes"])
        return not given.keys() <= stored.keys()

    def _recover(self, must_save: bool) -> None:
        manifest, torn_tails = self.manifest, self.manifest.torn_tails
        self.directory.check_current(manifest)
        self.directory.sync()
        sound = [journal.recover() for journal in self.journals]
        if manifest.torn_tails > torn_tails:
            log.warning("an unconfirmed write was cut from the queue %s", self.directory.path)
        if not sound[0] or manifest.ceiling > self.items.end:
            self.items.roll(manifest.ceiling)
        elif must_save or manifest.torn_tails > torn_tails:
            self.save()
        self.directory.delete_unlisted(manifest)

    def sync(self) -> None:
        for journal in self.journals:
            journal.sync()

    def save(self) -> None:
        """The manifest lists each newest section whole, so they are all synced first."""
        self.sync()
        self.manifest.journals = [journal.listing for journal in self.journals]
        self.directory.write_manifest(self.manifest)

    def raise_ceiling(self, needed: int) -> None:
        before, self.manifest.ceiling = self.manifest.ceiling, needed + _CEILING_STEP
        try:
            self.save()
        except BaseException:
            self.manifest.ceiling = before
            raise

    def set_option(self, name: str, value: int | None) -> None:
        self.directory.delete_options_copy()
        before = self.manifest.options
        self.manifest.options = sorted({**dict(before), name: value}.items())
        try:
            self.save()
        except BaseException:
            self.manifest.options = before
            raise
        self.options[name] = value

    def head(self) -> int:
        """The items below this position are gone, though their files may have yet to follow."""
        floor: int | None = self.options["_floor"]
        if floor is None:
            return 0
        left = 0 if self.options["_compact"] else self.options["_keep_items"] or 0
        for section in reversed(self.items.sections if left else []):
            if left > section.count:
                left -= section.count
                continue
            skipped = section.count - left
            for page in self.items.pages(section.first, section.end):
                if skipped < page.end - page.first:
                    return max(floor, page.first + skipped)
                skipped -= page.end - page.first
        return floor

    def with_role(self, role: int) -> list[Journal]:
        return [journal for journal in self.journals if journal.listing.role[0] == role]

    def add(self, role: Choice, opening: list[bytes], in_place_of: list[Journal]) -> None:
        taken = {journal.listing.slot for journal in self.journals}
        slot = next(slot for slot in count() if slot not in taken)
        if len(self.with_role(GROUP)) >= _MOST_GROUPS:
            raise ValueError(f"the queue {self.directory.path} has no room for another group")
        new = self._journal(Listing(self.manifest.next_journal, slot, role, _SECTION_ADVICE, []))
        self.manifest.next_journal += 1
        self._replace(in_place_of, [new], save=lambda: new.roll(0, opening))

    def remove(self, journal: Journal) -> None:
        self._replace([journal], [], save=self.save)

    def _replace(self, old: list[Journal], new: list[Journal], save: Callable[[], None]) -> None:
        """If `save` fails to write the manifest, the list of journals stays as it was."""
        before = self.journals
        try:
            self.journals = [each for each in before if each not in old] + new
            save()
        except BaseException:
            self.journals = before
            raise
        for journal in old:
            journal.close()
            self.directory.discard(map(journal.file, journal.sections))

    def delete(self, garbage: Mapping[Journal, set[Section]]) -> None:
        """Save the manifest without these sections, and only then unlink them."""
        self.manifest.pruned += sum(section.count for section in garbage.get(self.items, ()))
        for journal, sections in garbage.items():
            journal.sections[:] = [each for each in journal.sections if each not in sections]
        self.save()
        for journal, sections in garbage.items():
            journal.close_sealed()
            self.directory.discard(map(journal.file, sections))

    def record_a_clean_close(self) -> None:
        for journal in self.journals:
            journal.trim()
        self.manifest.ceiling = self.items.end
        self.save()

    def close(self) -> None:
        for journal in self.journals:
            journal.close()
        self.directory.close()
