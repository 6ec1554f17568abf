"""Dead letters for tasks that fail after their ack, as all do without `acks_late`.

Only a message that is held can be rejected. So a copy is sent, with a mark that names its error,
and whoever receives it rejects it. The error is then forgotten, so that a retry of it runs.
"""

import json
import os
from collections.abc import Callable
from typing import Any

from stowq import DiskFull, Full, Item, Message, Record, TooLarge
from stowq._reports import describe
from stowq.contrib._broker.values import Values

_MARK = "failure"
# The copy should not wait behind a backlog.
_PRIORITY = 100


class Traceback(Exception):
    """Stands for frames in another process."""


class Failures:
    def __init__(self, values: Values) -> None:
        self._values = values

    def send_copy(
        self, record: Record[Any], error: BaseException, send: Callable[[Item[bytes]], None]
    ) -> None:
        mark = os.urandom(16).hex()
        self._values.set(_key(mark), json.dumps(describe(error)).encode())
        try:
            send(Item(record.raw, headers=record.headers | {_MARK: mark}, priority=_PRIORITY))
        except (Full, DiskFull, TooLarge):  # After any other error the copy may be stored.
            self._values.delete(_key(mark))
            raise

    def reject_if_marked(self, held: Message[Any]) -> bool:
        if not (mark := held.headers.get(_MARK)) or not (stored := self._values.get(_key(mark))):
            return False
        headline, traceback = json.loads(stored)
        name, _, text = headline.partition(": ")
        error = type(name, (Exception,), {"__module__": "builtins"})(text)
        error.__cause__ = Traceback(traceback)
        held.reject(error)
        self._values.delete(_key(mark))  # Not before: a crash in between would run the task again.
        return True


def _key(mark: str) -> str:
    return f"failure:{mark}"
