"""The queue's format in plain Python, for one process that has the directory to itself.

docs/format.md describes the format, and ends with what this implementation leaves out.
"""

from stowq._errors import missing_extra

try:
    import crc32c  # noqa: F401
    import pyroaring  # noqa: F401
    import zstandard  # noqa: F401
except ImportError as error:
    raise missing_extra("pure", "stowq.pure") from error

from stowq._backend.front.handles import Reader, Replay
from stowq._backend.front.messages import Batch, DeadLetter, Message, Record
from stowq.pure._queue import Queue

__all__ = ["Batch", "DeadLetter", "Message", "Queue", "Reader", "Record", "Replay"]
