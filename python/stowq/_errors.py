"""The errors that stowq raises. A wrong argument is a TypeError or a ValueError instead."""

from collections.abc import Sequence
from functools import cache


class Error(Exception):
    """The base of stowq's own errors."""


class Full(Error):
    """A limit leaves no room. Nothing was stored."""


class DiskFull(Error):
    """The disk has no room. Nothing was stored, and the handle stays usable."""


class TooLarge(Error):
    """The write could never fit. Nothing was stored."""


class Empty(Error):
    """There is nothing to take."""


class Closed(Error):
    """The handle was closed, or the queue is complete."""


class LeaseLost(Error):
    """The caller no longer holds the message. Nothing was changed."""


class Repartitioned(Error):
    """Inside the bus: a topic has more partitions than a writer or a reader knew of."""


class NotFound(Error):
    """There is no such queue, group or message."""


class Corrupt(Error):
    """Stored bytes are damaged or missing."""

    file: str | None = None
    offset: int | None = None
    positions: Sequence[int] = ()


class Poisoned(Error):
    """A sync failed. The write may or may not be delivered; opening the queue again recovers it."""


class DecodeError(Error):
    """A stored value cannot be decoded with this handle's codec and type."""


class Unsupported(Error):
    """This file system, format version or back end cannot keep the promise asked of it."""


class Stalled(Error, TimeoutError):
    """The timeout passed while another process, named in the message, held the queue's lock."""


class StorageError(Error, OSError):
    """The operating system refused a file operation; `errno` says why."""


def storage_error(error: OSError, path: str | None = None) -> StorageError:
    """`error` as stowq's own. It keeps its class too, so `except PermissionError` still works."""
    if isinstance(error, StorageError):
        return error
    names = [error.filename or path]
    if (code := getattr(error, "winerror", None)) or error.filename2:
        names += [code, error.filename2]
    return _storage_error(type(error), error.errno, error.strerror, *names)


def _storage_error(kind: type, *args: object) -> StorageError:
    return _storage_class(kind)(*args)


@cache
def _storage_class(kind: type) -> type[StorageError]:
    def reduce(error: OSError) -> tuple[object, ...]:
        """A process pool passes an error on by its class's name, which finds the base class."""
        return _storage_error, (kind, *OSError.__reduce__(error)[1]), error.__dict__

    members = {"__module__": __name__, "__reduce__": reduce}
    return StorageError if kind is OSError else type("StorageError", (StorageError, kind), members)


def missing_extra(extra: str, feature: str) -> ImportError:
    """The error for a feature whose optional dependencies are not installed.

    It names those, since no index has stowq, and its name could fetch a stranger's package.
    """
    import shlex
    import sys
    from importlib import metadata

    try:
        declared = metadata.requires("stowq") or []
    except metadata.PackageNotFoundError:
        declared = []
    clause = f"extra == '{extra}'"
    wanted = [each.removesuffix(clause) for each in declared if each.endswith(clause)]
    requirements = [each.removesuffix(" and ").removesuffix(" ; ") for each in wanted]
    quote = '"{}"'.format if sys.platform == "win32" else shlex.quote
    arguments = " ".join(map(quote, requirements)) or f"{quote(f'.[{extra}]')} in a clone of stowq"
    return ImportError(f"{feature} needs the '{extra}' extra: pip install {arguments}")
