"""A user's name as a folder's: which ones this system can hold, and can tell apart.

What lasts is stored under its own name, and is refused where that cannot be. Every such name is
ASCII, so no file system's normalisation of Unicode can make two of them one.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from stowq._errors import DiskFull, Unsupported
from stowq._os.files import make_if_missing, make_subfolder, names_in, read_bytes

_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9])(\.|$)", re.IGNORECASE)
_PLAIN = re.compile(r"[a-z0-9._-]+")
# Lists a folder's names that differ only in case, since a copy that merges them leaves no trace.
_TWINS = ".twins"
# File systems take 255 bytes.
_LONGEST = 200


def escaped(text: str) -> str:
    """Any text as a name that every system can hold. It keeps its case."""
    name = quote(text, safe="@+=,", errors="surrogatepass")
    if name.startswith(".") or _DEVICE.match(name):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if name.endswith("."):
        name = f"{name[:-1]}%2E"
    return name if len(name) <= _LONGEST else f"{name[:_LONGEST]}~{_digest(name)}"


def distinct(name: str) -> str:
    """For a transient folder: a name that every system can hold, and can tell from all others."""
    if _PLAIN.fullmatch(name) and not _fault_on_windows(name):
        return name
    return f"{re.sub('[^A-Za-z0-9-]', '_', name)[:32]}~{_digest(name)[:16]}"


def check(kind: str, folder: Path, beside: Collection[str] = ()) -> None:
    """Raise `ValueError` unless `folder` is, or could be, that of its own name alone.

    `beside` has the names that are taken, whether their folders are made yet or not.
    """
    name, home = folder.name, folder.parent
    if sys.platform == "win32" and (fault := _fault_on_windows(name)):
        raise ValueError(f"{name!r} cannot name a {kind} on Windows, {fault}: choose another name")
    twins = [each for each in beside if each != name and each.lower() == name.lower()]
    if not (twins and _ignores_case(home)):
        # On most systems the first look settles it, and spares the listing.
        if not os.path.lexists(home / name.swapcase()) or name in (present := _listed(home)):
            return
        twins = [each for each in present if each.lower() == name.lower()]
        if not (twins and os.path.lexists(folder)):
            return
    raise ValueError(
        f"{name!r} cannot name a {kind} in {home}, whose file system takes it for {twins[0]!r}: "
        "use that spelling, or a name that differs in more than case"
    )


def make_folder(kind: str, folder: Path, *, durable: bool = True) -> None:
    """Make or find the folder of a name, in a store that has no other list of its names."""
    check(kind, folder)
    is_new = not folder.is_dir()
    make_subfolder(folder, durable=durable)
    check(kind, folder)  # Another process may just have made it, in its own spelling.
    if is_new:
        check_folders(kind, folder.parent)


def check_stored(kind: str, home: Path, names: Collection[str]) -> None:
    """Raise `Unsupported` if a store from another system has `names` that `home` cannot hold."""
    for name in names if sys.platform == "win32" else ():
        if fault := _fault_on_windows(name):
            raise Unsupported(
                f"{home.parent} has the {kind} {name!r}, which cannot be opened on Windows, "
                f"{fault}. On the system that made it, move its messages to another name and "
                "delete it, and then copy the directory again"
            )
    if (twins := _twins(names)) and _ignores_case(home):
        raise Unsupported(
            f"{home.parent} has the {kind}s {', '.join(map(repr, twins))}, whose files are mixed, "
            "as this file system ignores case. Copy the original to one that does not, or first "
            "move their messages to names that differ in more than case and delete the others"
        )


def check_folders(kind: str, home: Path) -> None:
    """`check_stored` for a store that has no list of its names but the folders in `home`."""
    present, note, noted = _listed(home), home / _TWINS, []
    if _TWINS in present:
        with suppress(FileNotFoundError):
            noted = read_bytes(note).decode("ascii", errors="replace").split()
    check_stored(kind, home, {*present, *noted})
    if (twins := _twins(present)) != noted:
        with suppress(OSError, DiskFull):  # The next open tries again.
            note.unlink(missing_ok=True)
            if twins:
                make_if_missing(note, os.fsencode("\n".join(twins)))


def _fault_on_windows(name: str) -> str | None:
    if device := _DEVICE.match(name):
        return f"where {device[1].upper()} is a device"
    return "which drops a dot at the end" if name.endswith(".") else None


def _twins(names: Collection[str]) -> list[str]:
    counts = Counter(map(str.lower, names))
    if len(counts) == len(names):
        return []
    return sorted(name for name in names if counts[name.lower()] > 1)


def _ignores_case(folder: Path) -> bool:
    """It is told by any name in the folder, or else by one above it."""
    for each in (folder, *folder.parents):
        present = _listed(each)
        for other in map(str.swapcase, filter(str.isascii, present)):
            if other not in present:
                return os.path.lexists(each / other)
    return False


def _listed(folder: Path) -> set[str]:
    try:
        return set(names_in(folder))
    except PermissionError:
        return set()


def _digest(name: str) -> str:
    return sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
