"""Copying any kind of directory while it is in use.

The copy is not of one moment, so the order keeps it whole. Settings and cron marks go before the
queues: whatever they speak of was stored earlier. Results go after: a job's result is stored
before its ack. So in the copy a job may run again, but none is lost and none lacks its result.
The records of workflows go after the queues too, and are then taken back to the queues' moment.

Streams, relays and topics can be deleted, so their settings are read before and after, and the copy
has those that were there throughout. A topic that got more partitions meanwhile is copied again,
and so is one in which a group got past a growth: its progress in the partitions would not fit.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stowq import _native
from stowq._admin import databases, directory
from stowq._admin.directory import Listing, OnProgress
from stowq._backend.bus import ID, PRIVATE, Settings, unique_name
from stowq._backend.marker import MARKERS, Kind
from stowq._errors import Error, StorageError
from stowq._os import files
from stowq._queue.queue import Queue
from stowq.bus._groups.member import member_name
from stowq.bus._latest import COPYING
from stowq.bus._layout import GROWTHS, Layout
from stowq.bus._options import TopicOptions
from stowq.bus._storage.directory import Directory, encoded
from stowq.streams import _catalog
from stowq.tasks._store.jobs import JobStore

_RESULTS, _RECORDS, _VALUES = "results.sqlite3", "jobs.sqlite3", "values.sqlite3"
_UNFINISHED = "unfinished-backup"


def backup(location: str, destination: Path, on_progress: OnProgress) -> tuple[int, int]:
    """Returns how many files and bytes the copy has. A failure leaves none of it behind."""
    root, kind = directory.local_root(location, "backup")
    files.check_file_system(root)
    Listing(root, kind)  # It refuses settings that are damaged, or of a newer format.
    if not files.may(root, os.W_OK):
        raise StorageError(
            f"user {files.user()} may not write {root}, which a backup has to lock: run it as a "
            "user who may, or copy a directory that nothing uses with `cp -a`"
        )
    destination = destination.resolve()
    if destination.is_relative_to(root):
        raise ValueError(f"{destination} is inside the directory that is to be copied")
    existed = destination.exists()
    # The root of an empty file system has `lost+found`.
    if existed and set(os.listdir(destination)) - {"lost+found"}:
        raise ValueError(f"{destination} is not empty: name a new directory for the copy")
    # Staged one level down, so that a copy that was cut short cannot be taken for a whole one.
    stage = destination / _UNFINISHED
    try:
        with files.disk_errors(destination), files.on_any_file_system():
            files.make_folder_like(destination, root)
            files.make_subfolder(stage, durable=False)
            with _keeping_calls(root, kind):
                _copy(root, kind, stage, on_progress)
        for path in (paths := list(files.paths_under(stage))):
            files.sync_path(path)
        sizes = [path.stat().st_size for path in paths if path.is_file()]
    except BaseException:
        shutil.rmtree(stage, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                destination.rmdir()
        raise
    # The marker is moved last, since it is what makes the destination a stowq directory.
    for entry in sorted(stage.iterdir(), key=lambda each: each.name == MARKERS[kind]):
        files.replace(entry, destination / entry.name)
    stage.rmdir()
    files.sync_path(destination)
    files.sync_path(destination.parent)
    return len(sizes), sum(sizes)


def _copy(root: Path, kind: Kind, stage: Path, on_progress: OnProgress) -> None:
    def place(path: Path) -> Path:
        target = stage / path.relative_to(root)
        files.make_subfolder(target.parent, durable=False)
        return target

    # The marker's second copy is made last, from the marker as the backup has it.
    second_copy = None if kind == "queue" else directory.marker_of(root, kind).copy
    streams = _catalog.read(root) if kind == "streams" else None
    for path in directory.loose_files(root, kind):
        if path.suffix == databases.SUFFIX:
            if path not in (root / _RESULTS, root / _RECORDS, root / _VALUES):
                databases.copy(path, place(path))
        elif not path.name.endswith(databases.SIDE_FILES) and path != second_copy:
            with suppress(FileNotFoundError):  # the draft of a file that has since been replaced
                files.copy_file(path, place(path))
    if kind == "bus":
        _copy_topics(root, stage, on_progress)
    else:
        listing = Listing(root, kind)
        _copy_queues(root, listing, listing.present, stage, on_progress)
    if streams is not None:
        _keep_lasting_streams(stage, streams, _catalog.read(root))
    if kind == "bus" or kind == "streams" or kind == "broker":
        marker = directory.marker_of(stage, kind)
        files.copy_file(marker.path, marker.copy)
    unfinished: list[tuple[str, int]] = []
    if kind == "tasks" and (root / _RECORDS).exists():
        databases.copy(root / _RECORDS, place(root / _RECORDS))
        with JobStore(stage, create=False) as jobs:
            unfinished = jobs.mend_copy()
        shutil.rmtree(stage / "run")
        for path in directory.queue_directories(stage, "tasks"):
            (path / files.RESERVE).unlink(missing_ok=True)
    if kind == "tasks" and (root / _RESULTS).exists():
        databases.copy(root / _RESULTS, place(root / _RESULTS))
        _drop_later_results(stage, unfinished)
    if (root / _VALUES).exists():
        databases.copy(root / _VALUES, place(root / _VALUES))


def _copy_queues(
    root: Path, listing: Listing, queues: list[Path], stage: Path, on_progress: OnProgress
) -> None:
    for queue, within in directory.with_progress(queues, on_progress):
        files.make_subfolder(copy := stage / queue.relative_to(root), durable=False)
        try:
            _native.backup(str(queue), str(copy), within)
        except (Error, OSError):
            if queue not in listing.deleted_since():
                raise
            shutil.rmtree(copy)


def _copy_topics(root: Path, stage: Path, on_progress: OnProgress) -> None:
    """Each topic's settings in the copy are those that it had all the while it was copied."""
    copied: dict[str, Settings] = {}
    changed: set[str] | None = None
    with closing(Directory(root, "disk", create=False)) as bus:
        while changed is None or changed:
            before, listing = bus.topics(), Listing(root, "bus")
            names = changed or {*before, *(each.parent.name for each in listing.present)}
            queues = [each for each in listing.present if each.parent.name in names]
            grown = {name: each for name in names if GROWTHS in (each := before.get(name, {}))}
            with _keeping_moved_keys(bus, grown):
                passed = _growths_passed(root, grown)
                _copy_queues(root, listing, queues, stage, on_progress)
                passed_after = _growths_passed(root, grown)
            after, gone = bus.topics(), {each.parent.name for each in listing.deleted_since()}
            changed = set()
            for name in names:
                old, new = before.get(name), after.get(name)
                has_moved = passed.get(name) != passed_after.get(name)
                if name in gone or has_moved or _layout(old) != _layout(new):
                    files.remove_tree(stage / "topics" / name)
                    if old and new and old.get(ID) == new.get(ID):
                        changed.add(name)
                elif old is not None:
                    copied[name] = old
    files.replace_durably(stage / MARKERS["bus"], encoded(copied), draft=stage / "draft")


@contextmanager
def _keeping_moved_keys(bus: Directory, grown: dict[str, Settings]) -> Iterator[None]:
    """Or a key could leave a partition that is yet to be copied, for one that has been."""
    with ExitStack() as visits:
        for name, settings in grown.items():
            if settings.get("compact"):
                topic = unique_name(name, settings.get(ID))
                visits.callback(bus.join(topic, COPYING, member_name("range"), lambda: None).leave)
        yield


def _growths_passed(root: Path, grown: dict[str, Settings]) -> dict[str, dict[str, int]]:
    """For each topic and group: the generation of its oldest uncommitted event, or the last."""
    passed: dict[str, dict[str, int]] = {name: {} for name in grown}
    for name, settings in grown.items():
        layout, own = Layout.of(settings), passed[name]
        for index in range(layout.partitions):
            path = root / "topics" / name / str(index)
            # What is deleted or damaged is found by the copy.
            with suppress(Error, OSError), Queue[Any](path, create=False) as queue:
                for group in queue.groups:
                    if not group.startswith(PRIVATE):
                        generation = layout.generation(index, queue._inner.backlog(group)[0])
                        own[group] = min(generation, own.get(group, generation))
    return passed


def _layout(settings: Settings | None) -> Settings | None:
    """Without the limits, which a topic gives its partitions anew whenever it is opened."""
    limits = {field.name for field in fields(TopicOptions)} - {"partitions"}
    return settings and {name: value for name, value in settings.items() if name not in limits}


@contextmanager
def _keeping_calls(root: Path, kind: Kind) -> Iterator[None]:
    with ExitStack() as held:
        if kind == "tasks" and (root / _RECORDS).exists():
            # A directory that cannot be written has no workers, so nothing in it moves.
            with suppress(StorageError, OSError):
                jobs = held.enter_context(JobStore(root, create=False))
                held.enter_context(jobs.backing_up())
        yield


def _keep_lasting_streams(stage: Path, before: _catalog.Contents, after: _catalog.Contents) -> None:
    """Leave in the copy only the streams and relays that existed throughout."""
    lasting = {}
    for name, stream in after.streams.items():
        if name in before.streams and before.streams[name].uid == stream.uid:
            relays = {n: r for n, r in stream.relays.items() if n in before.streams[name].relays}
            # The queue's copy may still have a pull group that was deleted meanwhile.
            earlier = before.streams[name]
            unwanted = {*earlier.groups, *earlier.unwanted_groups, *stream.unwanted_groups}
            unwanted -= stream.groups.keys()
            lasting[name] = replace(stream, relays=relays, unwanted_groups=tuple(sorted(unwanted)))
    for name in {*before.streams, *after.streams, *after.deleted} - lasting.keys():
        with suppress(FileNotFoundError):
            shutil.rmtree(stage / "streams" / name)
    settings = _catalog.encoded(replace(after, streams=lasting, deleted={}))
    files.replace_durably(stage / MARKERS["streams"], settings, draft=stage / "draft")


def _drop_later_results(stage: Path, unfinished: list[tuple[str, int]]) -> None:
    """The copy will give later positions to jobs of its own, which must not find these results.

    Those of the `unfinished` jobs go too, so that they run again.
    """
    with closing(sqlite3.connect(stage / _RESULTS)) as results, results:
        if not results.execute("SELECT 1 FROM sqlite_schema WHERE name = 'results'").fetchone():
            return
        results.executemany("DELETE FROM results WHERE queue = ? AND position = ?", unfinished)
        ends = {}
        for path in directory.queue_directories(stage, "tasks"):
            with Queue(path, create=False) as queue:
                ends[path.name] = queue._inner.locate("latest")
            (path / files.RESERVE).unlink(missing_ok=True)
        for (name,) in results.execute("SELECT DISTINCT queue FROM results").fetchall():
            results.execute(
                "DELETE FROM results WHERE queue = ? AND position >= ?", (name, ends.get(name, 0))
            )
