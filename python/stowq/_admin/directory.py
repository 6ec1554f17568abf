"""What a directory holds, told from its files alone. Nothing here opens a queue."""

import fnmatch
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

from stowq._backend.bus import ID, Settings
from stowq._backend.location import remote, shown
from stowq._backend.marker import MARKERS, Kind, Marked, Marker
from stowq._errors import NotFound, Unsupported
from stowq._os.files import RESERVE, names_in, paths_under
from stowq._os.fork import no_fork
from stowq._os.names import check_folders

ASIDE = "damaged"
"""The folder in which `repair` keeps the originals."""

# The folder that holds a kind's queues, and how far below it they are.
_HOMES: dict[Kind, tuple[str, int]] = {
    "bus": ("topics", 2),
    "tasks": ("queues", 1),
    "streams": ("streams", 1),
    "broker": ("queues", 1),
}
_TRANSIENT = "run"
_SECTIONS = "items-*.sec"

OnProgress: TypeAlias = Callable[[int, int], None]
"""Called with how much is done, and how much there is in all."""


def kind_of(path: str | os.PathLike[str]) -> Kind:
    """The kind of stowq directory at `path`. Raises `NotFound` if there is none."""
    name = os.fspath(path)
    try:
        entries = os.listdir(name)
    except FileNotFoundError:
        raise NotFound(f"there is no directory {name!r}") from None
    except NotADirectoryError:
        raise NotFound(f"{name!r} is a file, not a stowq directory") from None
    for kind, marker in MARKERS.items():
        if marker in entries:
            return kind
    # A directory that has lost its marker is told by its queues, so that it can be repaired.
    if marker_of(Path(name), "broker").copy.name in entries:
        return "broker"
    for kind in MARKERS:
        if any(map(_is_queue, queue_directories(name, kind))):
            return kind
    raise NotFound(f"{name!r} is not a queue, bus, tasks, streams or broker directory")


def enclosing(location: str) -> tuple[Path, Kind] | None:
    """The directory of another kind of which the queue at `location` is a part."""
    parents = () if remote(location) else Path(location).resolve().parents
    for kind, (home, depth) in _HOMES.items():
        root = parents[depth] if len(parents) > depth else None
        if root and parents[depth - 1].name == home and (root / MARKERS[kind]).exists():
            return root, kind
    return None


def local_root(location: str, command: str) -> tuple[Path, Kind]:
    """The directory and its kind, for a `command` that works on files."""
    if remote(location):
        raise Unsupported(f"{command} works on a directory; {shown(location)} is a server's")
    kind = kind_of(location)
    return Path(location).resolve(), kind


def queue_directories(path: str | os.PathLike[str], kind: Kind) -> list[Path]:
    """Every queue in the stowq directory `path`, sorted. For a queue, that is itself."""
    if kind == "queue":
        return [Path(path)]
    home, depth = _HOMES[kind]
    found = [Path(path, home)]
    for _ in range(depth):
        found = [folder for parent in found for folder in _folders(parent)]
    return sorted(filter(_is_queue, found))


def _folders(parent: Path) -> list[Path]:
    shown = [parent / name for name in names_in(parent) if not name.startswith(".")]
    return [path for path in shown if path.is_dir()]


def _is_queue(folder: Path) -> bool:
    return (folder / MARKERS["queue"]).exists() or bool(fnmatch.filter(names_in(folder), _SECTIONS))


def loose_files(root: Path, kind: Kind) -> Iterator[Path]:
    """The lasting files that belong to no queue: settings, keys and databases."""
    if kind == "queue":
        return
    folders = [root]
    while folders:
        try:
            entries = sorted((folder := folders.pop()).iterdir())
        except FileNotFoundError:
            if folder == root:
                raise
            continue  # It was deleted meanwhile.
        for path in entries:
            if path.is_file():
                if path.name != RESERVE:
                    yield path
            elif path.is_dir() and path not in (root / _TRANSIENT, root / ASIDE):
                # A folder at the depth of the queues is one, even if it has lost its files.
                is_deep = len(path.relative_to(root).parts) > _HOMES[kind][1]
                is_trash = kind == "bus" and path.name.startswith(".delet")
                if not (is_deep or is_trash or _is_queue(path)):
                    folders.append(path)


def disposable_databases(root: Path, kind: Kind) -> list[Path]:
    """The index of jobs and the counts of limits, which their users make anew if they are gone."""
    paths = paths_under(root / _TRANSIENT) if kind == "tasks" else ()
    return sorted(path for path in paths if path.suffix == ".sqlite3")


def marker_of(root: Path, kind: Marked) -> Marker:
    return Marker(root, kind, "run `stowq repair`, or restore it from a backup")


class Listing:
    """The queues of a directory at one moment, which can tell later which have been deleted.

    Raises `Corrupt` for damaged settings, or `Unsupported` for a newer format.
    """

    def __init__(self, root: Path, kind: Kind) -> None:
        self._root, self._kind = root, kind
        self.topics: dict[str, Settings] = {}
        """The settings of a bus's topics."""
        if kind == "bus":
            self.topics, self._uids, deleted = _read_bus(root)
        else:
            self._uids, deleted = _read(root, kind)
        self.expected = list(self._uids)
        """Those that the settings name, whether they are there or not."""
        self.present = [each for each in queue_directories(root, kind) if each not in deleted]

    @property
    def spares(self) -> set[Path]:
        """Partitions that were made for a growth which the settings do not have yet."""
        made = {each.parent for each in self._uids} if self._kind == "bus" else set()
        return {each for each in self.present if each.parent in made and each not in self._uids}

    def deleted_since(self, later: Self | None = None) -> set[Path]:
        """Those that are gone on purpose, though another may have been made in the same place."""
        later = later or type(self)(self._root, self._kind)
        unlisted = set(self.present) - self._uids.keys()
        return (unlisted - set(later.present)) | {
            queue for queue, uid in self._uids.items() if later._uids.get(queue) != uid
        }


def _read_bus(root: Path) -> tuple[dict[str, Settings], dict[Path, str], set[Path]]:
    """The topics' settings, and then what `_read` gives."""
    if not (marker := marker_of(root, "bus")).path.exists():
        raise marker.damage("is missing")
    with no_fork():
        from stowq.bus._options import MADE
        from stowq.bus._storage.directory import Directory

    with closing(Directory(root, "disk", create=False)) as bus:
        topics, deleted = bus.read()
    partitions = {
        root / "topics" / name / str(index): settings.get(ID, "")
        for name, settings in topics.items()
        if MADE in settings
        for index in range(settings["partitions"])
    }
    gone = {each for name in deleted for each in _folders(root / "topics" / name)}
    return topics, partitions, gone


def _read(root: Path, kind: Kind) -> tuple[dict[Path, str], set[Path]]:
    """The queues that the settings name, each with its uid if it has one, and deleted ones."""
    if kind == "queue":
        return {root: ""}, set()
    if not (marker := marker_of(root, kind)).path.exists():
        raise marker.damage("is missing")
    if kind == "broker" or kind == "tasks":
        check_folders("queue", root / "queues")
    if kind == "broker":
        marker.read(lambda stored: stored["framework"])
        return {}, set()
    if kind == "streams":
        with no_fork():
            from stowq.streams import _catalog

        contents, home = _catalog.read(root), root / "streams"
        uids = {home / name: stream.uid for name, stream in contents.streams.items()}
        return uids, {home / name for name in contents.deleted}
    with no_fork():
        from stowq.tasks._store.directory import read_secret

    read_secret(root)
    return {}, set()


def with_progress(
    queues: Sequence[Path], on_progress: OnProgress
) -> Iterator[tuple[Path, OnProgress]]:
    """Each queue, with a function for its own progress that moves `on_progress` by its share."""
    sizes = [_size(queue) for queue in queues]
    before, whole = 0, sum(sizes)

    def within(start: int, size: int, done: int, total: int) -> None:
        on_progress(start + size * done // max(total, 1), whole)

    for queue, size in zip(queues, sizes, strict=True):
        yield queue, partial(within, before, size)
        before += size


def _size(queue: Path) -> int:
    size = 0
    for folder, _, names in os.walk(queue):
        for name in names:
            with suppress(FileNotFoundError):  # It was garbage collected meanwhile.
                size += os.path.getsize(os.path.join(folder, name))
    return size
