"""What the settings file of a bus, tasks or streams says must be there."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from stowq._admin.kinds import MARKERS, Kind, queue_directories
from stowq._errors import Corrupt


class Listing:
    """The queues of a directory at one moment, which can tell later which have been deleted.

    Raises `Corrupt` for damaged settings, or `Unsupported` for a newer format.
    """

    def __init__(self, root: Path, kind: Kind) -> None:
        self._root, self._kind = root, kind
        self._uids, deleted = _read(root, kind)
        self.promised = list(self._uids)
        """Those that the settings name, whether they are there or not."""
        self.present = [each for each in queue_directories(root, kind) if each not in deleted]

    def deleted_since(self, later: Listing | None = None) -> set[Path]:
        """Those that are gone on purpose, though another may have been made in the same place."""
        later = later or Listing(self._root, self._kind)
        unpromised = set(self.present) - self._uids.keys()
        return (unpromised - set(later.present)) | {
            queue for queue, uid in self._uids.items() if later._uids.get(queue) != uid
        }


def _read(root: Path, kind: Kind) -> tuple[dict[Path, str], set[Path]]:
    """The queues that the settings name, each with its uid if it has one, and deleted ones."""
    if kind == "queue":
        return {root: ""}, set()
    if not (marker := root / MARKERS[kind]).exists():
        raise Corrupt(f"{marker} is missing: run `stowq repair`, or restore it from a backup")
    if kind == "bus":
        from stowq.bus._options import MADE
        from stowq.bus._storage.directory import Directory

        with closing(Directory(root, "disk", create=False)) as bus:
            made = {name: each["partitions"] for name, each in bus.topics().items() if MADE in each}
        partitions = [root / "topics" / name / str(n) for name in made for n in range(made[name])]
        return dict.fromkeys(partitions, ""), set()
    if kind == "streams":
        from stowq.streams import _catalog

        contents, home = _catalog.read(root), root / "streams"
        uids = {home / name: stream.uid for name, stream in contents.streams.items()}
        return uids, {home / name for name in contents.deleted}
    from stowq.tasks._store.directory import read_secret

    read_secret(root)
    return {}, set()
