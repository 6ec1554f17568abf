"""The queue, the bus and the tasks on NATS JetStream, for when one machine is not enough."""

from importlib.util import find_spec

from stowq._errors import missing_extra

if find_spec("nats") is None:
    raise missing_extra("nats", "a nats:// URL")

from stowq._backend.front.handles import Reader, Replay
from stowq._backend.front.messages import Batch, DeadLetter, Message, Record
from stowq.nats._client.connection import Refused, ServerError, Unreachable
from stowq.nats._queue.queue import Queue

__all__ = [
    "Batch",
    "DeadLetter",
    "Message",
    "Queue",
    "Reader",
    "Record",
    "Refused",
    "Replay",
    "ServerError",
    "Unreachable",
]
