"""Finding and repairing damage in any kind of directory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stowq import _native
from stowq._admin import databases, directory
from stowq._admin.directory import Listing, OnProgress
from stowq._admin.growths import finish_growths, index_of, topic_of
from stowq._admin.store import Store, short_name
from stowq._backend.bus import Settings
from stowq._backend.marker import MARKERS, Kind, Marker
from stowq._errors import Corrupt, DiskFull, Error, NotFound
from stowq._os import files
from stowq._queue.queue import Queue
from stowq.bus._layout import GROWTHS
from stowq.bus._storage.directory import Directory
from stowq.tasks._store.jobs import JobStore

_MISSING = "the whole queue is missing"


@dataclass(frozen=True)
class Damage:
    """`file` is relative to the directory. The positions run from `first` to just before `end`."""

    file: str
    reason: str
    queue: str | None = None
    offset: int | None = None
    first: int | None = None
    end: int | None = None


@dataclass(frozen=True)
class Loss:
    """Positions whose messages are gone, from `first` to just before `end`."""

    queue: str
    first: int
    end: int


@dataclass
class VerifyReport:
    kind: Kind
    files: int = 0
    bytes: int = 0
    messages: int = 0
    damage: list[Damage] = field(default_factory=list)


@dataclass
class RepairReport:
    """`kept_aside` names files in `aside`. `remaining` is the damage that only a backup undoes."""

    damage: list[Damage] = field(default_factory=list)
    lost: list[Loss] = field(default_factory=list)
    remaining: list[Damage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    messages: int = 0
    aside: Path | None = None
    kept_aside: list[str] = field(default_factory=list)


@files.on_any_file_system()
def verify(location: str, on_progress: OnProgress) -> VerifyReport:
    """Read everything, and change nothing. It takes no lock, so a backup is read where it is."""
    root, kind = directory.local_root(location, "verify")
    inventory = _Inventory(root, kind)
    report, findings = VerifyReport(kind), {}
    for queue, within in directory.with_progress(inventory.queues, on_progress):
        try:
            findings[queue] = _native.verify(str(queue), within)
        except (Error, OSError):
            if queue not in inventory.deleted_since():
                raise
    deleted = inventory.deleted_since()
    report.damage = [each for each in inventory.mismatches if root / each.file not in deleted]
    for queue, found in findings.items():
        if queue not in deleted:
            report.files += found["files"]
            report.bytes += found["bytes"]
            report.messages += found["messages"]
            report.damage += _located(root, queue, found)
    for path in directory.loose_files(root, kind):
        if path.suffix in (databases.SUFFIX, ".json"):
            report.files += 1
            report.bytes += path.stat().st_size
    report.damage += _damaged_databases(root, directory.loose_files(root, kind))
    report.damage += _damaged_databases(root, directory.disposable_databases(root, kind))
    return report


def repair(location: str, aside: Path | None, done: RepairReport, on_progress: OnProgress) -> None:
    """Repair what can be. `done` is filled on the way, so it is true even if this raises."""
    root, kind = directory.local_root(location, "repair")
    aside = (aside or root / directory.ASIDE / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}").resolve()
    if aside.exists() and any(aside.iterdir()):
        raise ValueError(f"{aside} is not empty: name a new directory for the damaged originals")
    files.check_file_system(root)
    if kind == "bus":
        _finish_deletions(root)
    inventory = _Inventory(root, kind)
    with files.on_any_file_system(), _aside_folders(aside, root, inventory.queues):
        marker = None if kind == "queue" or inventory.listing else directory.marker_of(root, kind)
        if marker and _restore_marker(marker, aside, done):
            done.damage += inventory.mismatches
            inventory = _Inventory(root, kind)
        for queue, within in directory.with_progress(inventory.queues, on_progress):
            relative = queue.relative_to(root)
            outcome = _native.repair(str(queue), str(aside / relative), within)
            name = _name(root, queue)
            done.damage += _located(root, queue, outcome)
            done.lost += [Loss(name, first, end) for first, end in outcome["lost"]]
            done.notes += [f"{name}: {text}" if name else text for text in outcome["notes"]]
            done.messages += outcome["messages"]
            for file in outcome["kept_aside"]:
                done.aside = aside
                done.kept_aside.append((relative / file).as_posix())
        for damage in _damaged_databases(root, directory.loose_files(root, kind)):
            saved = databases.salvage(root / damage.file, (aside / damage.file).parent)
            rows = ", ".join(f"{count:,} rows of {table}" for table, count in saved.items())
            done.damage.append(damage)
            done.notes.append(f"{damage.file}: saved {rows or 'nothing'}; any other rows are gone.")
            done.aside = aside
            done.kept_aside.append(damage.file)
        for damage in inventory.mismatches:
            done.damage.append(damage)
            if damage.queue is None:
                done.remaining.append(damage)
            elif root / damage.file in inventory.deleted_since():
                done.damage.pop()
            else:
                if kind == "bus":
                    _clear_fences(root, damage.queue)
                files.make_subfolder(root / damage.file)
                Queue(root / damage.file).close()
                done.notes.append(
                    f"{damage.queue}: made anew; all its messages and groups are gone."
                )
        if kind == "tasks":
            _delete_disposable(root, done)
    if kind == "bus" and not done.remaining:
        _finish_growths(root, done)
    if kind == "tasks" and done.damage and not done.remaining:
        with JobStore(root, create=False) as jobs:
            jobs.mend_losses()


def _clear_fences(root: Path, partition: str) -> None:
    """Its offsets start again from 0, and its events must not seem to be from before a growth."""

    def change(settings: Settings | None) -> Settings:
        assert settings is not None
        growths = [
            [0 if index == index_of(partition) else fence for index, fence in enumerate(fences)]
            for fences in settings.get(GROWTHS, ())
        ]
        return settings | {GROWTHS: growths} if growths else settings

    with closing(Directory(root, "disk", create=False)) as bus:
        bus.update_topic(topic_of(partition), change)


def _finish_growths(root: Path, done: RepairReport) -> None:
    """Those that a kill cut short, and those that an older `bus.json` does not know of."""
    listing = Listing(root, "bus")
    with Store(root) as store:
        finish_growths(store, store.names(), (_name(root, each) for each in listing.spares))
        for name, settings in store.topics.items():
            if (count := settings["partitions"]) != listing.topics.get(name, settings)[
                "partitions"
            ]:
                done.damage.append(Damage(MARKERS["bus"], f"it lacks partitions of {name}"))
                done.notes.append(f"{name}: finished its growth to {count} partitions.")


def _finish_deletions(root: Path) -> None:
    with suppress(Corrupt, NotFound), closing(Directory(root, "disk", create=False)) as bus:
        bus.sweep(wait=False)


def _delete_disposable(root: Path, done: RepairReport) -> None:
    for damage in _damaged_databases(root, directory.disposable_databases(root, "tasks")):
        databases.delete(root / damage.file)
        done.damage.append(damage)
        done.notes.append(f"{damage.file}: deleted; it is made anew, and no job is lost with it.")


def _restore_marker(marker: Marker, aside: Path, done: RepairReport) -> bool:
    """Put the marker's second copy in its place. False if that is no better."""
    path = marker.path
    try:
        json.loads(text := marker.copy.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    if path.exists():
        if path.read_bytes() == text:
            return False
        if not aside.exists():
            files.make_subfolder(aside)
        files.copy_file(path, aside / path.name)
        done.aside = aside
        done.kept_aside.append(path.name)
    files.replace_durably(path, text, draft=path.with_name(f"{path.name}.new"))
    done.notes.append(f"{path.name}: restored from its second copy.")
    return True


@contextmanager
def _aside_folders(aside: Path, root: Path, queues: Sequence[Path]) -> Iterator[None]:
    """Make `aside` and a folder for each queue, for `root`'s users. Remove those left empty."""
    missing = [folder for folder in (aside, *aside.parents) if not folder.exists()]
    places = [queue.relative_to(root) for queue in queues]
    within = {aside / each for place in places for each in (place, *place.parents)} - {aside}
    try:
        # A full disk must not keep a repair from finding that there is nothing to do.
        with suppress(DiskFull):
            if aside.is_relative_to(root):
                files.make_subfolder(aside)
            else:
                files.make_folder_like(aside, root)
            for folder in sorted(within):
                files.make_subfolder(folder, durable=False)
        yield
    finally:
        for folder in (*sorted(within, reverse=True), *missing):
            with suppress(OSError):
                folder.rmdir()


def _name(root: Path, queue: Path) -> str:
    return "" if queue == root else short_name(queue.relative_to(root).as_posix())


def _located(root: Path, queue: Path, found: Mapping[str, Any]) -> Iterator[Damage]:
    for each in found["damage"]:
        file = (queue / each["file"]).relative_to(root).as_posix()
        yield Damage(**{**each, "file": file, "queue": _name(root, queue)})


class _Inventory:
    """A directory's queues, compared with its settings, even if those cannot be read."""

    def __init__(self, root: Path, kind: Kind) -> None:
        self.listing: Listing | None = None
        try:
            self.listing = listing = Listing(root, kind)
        except Corrupt as error:
            self.queues = directory.queue_directories(root, kind)
            self.mismatches = [Damage(MARKERS[kind], str(error))]
            return
        self.queues, present = listing.present, set(listing.present)
        self.mismatches = [
            Damage(each.relative_to(root).as_posix(), _MISSING, _name(root, each))
            for each in listing.expected
            if each not in present
        ]

    def deleted_since(self) -> set[Path]:
        return self.listing.deleted_since() if self.listing else set()


def _damaged_databases(root: Path, paths: Iterable[Path]) -> list[Damage]:
    return [
        Damage(path.relative_to(root).as_posix(), reason)
        for path in paths
        if path.suffix == databases.SUFFIX and (reason := databases.damage(path))
    ]
