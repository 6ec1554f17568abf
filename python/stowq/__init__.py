"""A durable queue in a directory: no broker, many processes, nothing confirmed is lost."""

from typing import TYPE_CHECKING

from stowq import _native
from stowq._errors import (
    Closed,
    Corrupt,
    DecodeError,
    DiskFull,
    Empty,
    Error,
    Full,
    LeaseLost,
    NotFound,
    Poisoned,
    Stalled,
    StorageError,
    TooLarge,
    Unsupported,
)
from stowq._native import Batch, DeadLetter, Item, Message, Record, Retry
from stowq._native import __version__ as __version__
from stowq._os.fork import load as _load
from stowq._queue.codec import Codec
from stowq._queue.options import Durability
from stowq._queue.queue import Queue
from stowq._queue.reader import Reader, Replay

if TYPE_CHECKING:
    from stowq._reports import Failure, Stats, TenantStats
    from stowq.bus import Backpressure, Bus, Channel, Event, Receipt, Retention
    from stowq.tasks import Job, Tasks

__all__ = [
    "Backpressure",
    "Batch",
    "Bus",
    "Channel",
    "Closed",
    "Codec",
    "Corrupt",
    "DeadLetter",
    "DecodeError",
    "DiskFull",
    "Durability",
    "Empty",
    "Error",
    "Event",
    "Failure",
    "Full",
    "Item",
    "Job",
    "LeaseLost",
    "Message",
    "NotFound",
    "Poisoned",
    "Queue",
    "Reader",
    "Receipt",
    "Record",
    "Replay",
    "Retention",
    "Retry",
    "Stalled",
    "Stats",
    "StorageError",
    "Tasks",
    "TenantStats",
    "TooLarge",
    "Unsupported",
]

# Loaded at first use, so that a script that only enqueues starts quickly.
_LAZY_NAMES = {
    "_reports": ("Failure", "Stats", "TenantStats"),
    "bus": ("Backpressure", "Bus", "Channel", "Event", "Receipt", "Retention"),
    "tasks": ("Job", "Tasks"),
}
_LAZY_MODULES = ("bus", "nats", "pure", "streams", "tasks", "ui")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _load(f"stowq.{name}")
        for module, names in _LAZY_NAMES.items():
            if name in names:
                value = globals()[name] = getattr(_load(f"stowq.{module}"), name)
                return value
        raise AttributeError(f"module 'stowq' has no attribute {name!r}")


if _native.DEBUG_BUILD:
    import warnings

    warnings.warn("this is a debug build of stowq, and is slow", RuntimeWarning, stacklevel=2)
