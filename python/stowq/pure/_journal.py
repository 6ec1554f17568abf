"""A journal: appending to its newest section, reading any, and recovery."""

import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import zstandard

from stowq._backend.front.arguments import now
from stowq._errors import Corrupt
from stowq._os.files import open_file, read_at, write_at
from stowq.pure import _frames
from stowq.pure._directory import Directory, corrupt
from stowq.pure._frames import LAST, SECTION_HEADER, TAGS
from stowq.pure._manifest import Listing, Manifest, Section

_END = attrgetter("end")
_BLOCK = 4096
_PREPARED_BYTES = 256 << 10
_COPY_BYTES = 1 << 20


@dataclass(slots=True)
class Page:
    """The records of one frame, or else a damaged stretch. Its bytes end at `limit`."""

    first: int
    end: int
    time: int
    records: list[bytes]
    section: Section
    limit: int
    damage: Corrupt | None = None


class Journal:
    """`save` syncs every journal and writes the manifest, in which `listing` is kept current."""

    def __init__(
        self, directory: Directory, manifest: Manifest, listing: Listing, save: Callable[[], None]
    ) -> None:
        self.listing = listing
        self.sections = listing.sections
        self.compressor: zstandard.ZstdCompressor | None = None
        self._directory = directory
        self._manifest = manifest
        self._save = save
        self._longest_body = manifest.largest_item + (1 << 20)
        self._fd = -1
        self._durable = 0
        self._file_size = 0
        self._sealed: tuple[Section, int] | None = None

    @property
    def end(self) -> int:
        return self.sections[-1].end

    def file(self, section: Section) -> Path:
        return self._directory.path / self.listing.file_name(section)

    # Writing

    def append(self, records: list[bytes], sync: bool = False, tagged: bool = False) -> None:
        if self._directory.poisoned:
            raise self._directory.poison()
        section, stored, count = self.sections[-1], time.time_ns() // 1000, len(records)
        data, flags = _frames.pack_batch(
            section, records, self._durable, stored, self.compressor, tagged
        )
        length = section.length + len(data)
        try:
            if sync and length > self._file_size and len(data) < _BLOCK:
                self._prepare_space(section.length)
            if write_at(self._fd, data, section.length) != len(data):
                self._write_all(data, section.length)
        except BaseException as error:
            self._cut(section.length)
            if isinstance(error, OSError):
                raise self._directory.translate(error) from error
            raise
        # No call comes between these lines, so no interrupt does.
        section.length = length
        section.end += count
        section.count += count
        section.tags |= flags & TAGS
        if stored > section.newest:
            section.newest = stored
        if sync:
            self.sync()

    def _write_all(self, data: bytes, offset: int) -> None:
        done = 0
        while done < len(data):
            done += write_at(self._fd, memoryview(data)[done:], offset + done)

    def _prepare_space(self, start: int) -> None:
        """A sync is cheapest in blocks that were written before, one at a time."""
        self._file_size = start + min(max(start, _BLOCK), _PREPARED_BYTES)
        try:
            for offset in range(start, self._file_size, _BLOCK):
                write_at(self._fd, bytes(_BLOCK), offset)
        except OSError:
            self._cut(start)  # The append itself may still fit.

    def _cut(self, length: int) -> None:
        """Synced, so that abandoned bytes cannot come back to life behind a new frame."""
        try:
            os.ftruncate(self._fd, length)
        except OSError as error:
            raise self._directory.poison() from error
        self._file_size = length
        self._directory.sync(self._fd)

    def sync(self) -> None:
        if self._durable != self.end:
            self._directory.sync(self._fd)
            self._durable = self.end

    def trim(self) -> None:
        """Cut off prepared space."""
        if self._file_size > self.sections[-1].length:
            self._cut(self.sections[-1].length)

    def roll(self, first: int, records: list[bytes] | None = None) -> None:
        """Start a new section at `first`, with `records` as its first batch."""
        before = self.sections[:]
        if before:
            self.sync()
            self.trim()
        section = Section(int.from_bytes(os.urandom(8)), first, first, 0, SECTION_HEADER, now())
        data = _frames.section_header(section)
        if records:
            data += _frames.pack_batch(section, records, first, section.created)[0]
            section.end, section.count = first + len(records), len(records)
            section.length, section.newest = len(data), section.created
        self._directory.write_file(self.listing.file_name(section), data)
        self._directory.sync()
        with self._directory.translating():
            fd = open_file(self.file(section), os.O_RDWR)
        state = self._durable, self._file_size
        try:
            self.sections[:] = [*(each for each in before if each.count), section]
            self._durable, self._file_size = section.end, section.length
            self._save()
            self._fd, fd = fd, self._fd
        except BaseException:
            self.sections[:] = before
            self._durable, self._file_size = state
            raise
        finally:
            if fd >= 0:
                os.close(fd)

    def close_sealed(self) -> None:
        if self._sealed:
            fd, self._sealed = self._sealed[1], None
            os.close(fd)

    def close(self) -> None:
        self.close_sealed()
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            os.close(fd)

    # Reading

    def section_from(self, position: int) -> Section | None:
        """The first section that ends after `position`."""
        index = bisect_right(self.sections, position, key=_END)
        return self.sections[index] if index < len(self.sections) else None

    def page(self, position: int, previous: Page | None = None) -> Page | None:
        """The first page that ends after `position`. `previous` may save the search for it."""
        if previous and previous.first <= position < previous.end:
            return previous
        while section := self.section_from(position):
            position = max(position, section.first)
            try:
                if position < section.end and (page := self._read(section, position, previous)):
                    return page
            except FileNotFoundError:
                return self._damage(section, position, section.end, 0, section.length)
            except OSError as error:
                raise self._directory.translate(error) from error
            position = section.end
        return None

    def pages(self, start: int, end: int) -> Iterator[Page]:
        page = None
        while start < end and (page := self.page(start, page)) and page.first < end:
            yield page
            start = page.end

    def _read(self, section: Section, position: int, previous: Page | None) -> Page | None:
        fd = self._open(section)
        if previous and previous.section is section and previous.end == position:
            offset = previous.limit
        else:
            offset = _frames.offset_before(fd, section, position)
        while frame := _frames.next_frame(fd, section.salt, offset, section.length):
            if frame.offset > offset and frame.first > position:
                end = min(frame.first, section.end)
                return self._damage(section, position, end, offset, frame.offset)
            if frame.end > position:
                records = _frames.read_records(fd, frame, self._longest_body)
                if records is None:
                    return self._damage(section, frame.first, frame.end, frame.offset, frame.limit)
                return Page(frame.first, frame.end, frame.time, records, section, frame.limit)
            offset = frame.limit
        if offset < section.length or section.count == section.end - section.first:
            return self._damage(section, position, section.end, offset, section.length)
        return None

    def _open(self, section: Section) -> int:
        if section is self.sections[-1] and self._fd >= 0:
            return self._fd
        if not self._sealed or self._sealed[0] is not section:
            self.close_sealed()
            self._sealed = section, open_file(self.file(section), os.O_RDONLY)
        return self._sealed[1]

    def _damage(self, section: Section, first: int, end: int, offset: int, limit: int) -> Page:
        problem = f"is damaged or missing at byte {offset}, positions {first} to {end - 1}"
        messages = range(first, end) if self.listing.id == 0 else range(0)
        error = corrupt(problem, self.file(section), offset, messages)
        return Page(first, end, section.newest, [], section, limit, error)

    # Recovery

    def recover(self) -> bool:
        """Find the newest section's end. False if damage reaches it, so that it takes no more."""
        section = self.sections[-1]
        mark = max(section.end, self._directory.read_mark(self.listing))
        size = 0
        with suppress(FileNotFoundError):
            self._fd = open_file(self.file(section), os.O_RDWR)
            size = os.fstat(self._fd).st_size
        if size < SECTION_HEADER:
            if self.listing.id == 0 and self._manifest.ceiling > section.end:
                # It was in use. What it held is not known, but its loss must not pass in silence.
                mark = max(mark, section.first + 1)
            return self._end_in_damage(mark, section.length)
        fd = self._fd
        for frame in _frames.frames(fd, section.salt, section.length, size):
            mark = max(mark, frame.durable)

        offset = confirmed = section.length
        newest, tags = section.newest, section.tags
        for frame in _frames.frames(fd, section.salt, offset, size):
            if frame.offset > offset and frame.first > mark:
                break
            if frame.end <= mark:
                confirmed = frame.limit
            elif _frames.read_records(fd, frame, self._longest_body) is None:
                break
            offset, newest, tags = frame.limit, max(newest, frame.time), tags | frame.flags & TAGS
            if frame.flags & LAST:
                section.newest, section.tags = newest, tags
                section.end, section.length = frame.end, frame.limit
        section.count = section.end - section.first
        if section.end < mark or size < section.length:
            return self._end_in_damage(max(mark, section.end), max(size, section.length))

        if any(block.strip(b"\0") for _, block in self._blocks(section.length, size)):
            self._manifest.torn_tails += 1
        for start, block in self._blocks(confirmed, section.length):
            self._write_all(block, start)
        if size > confirmed:
            self._cut(section.length)
        self._durable = section.end
        return True

    def _blocks(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        for offset in range(start, end, _COPY_BYTES):
            yield offset, read_at(self._fd, min(_COPY_BYTES, end - offset), offset)

    def _end_in_damage(self, end: int, length: int) -> bool:
        section = self.sections[-1]
        section.end, section.count, section.length = end, end - section.first, length
        self._durable = end
        return False
