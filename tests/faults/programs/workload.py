"""What every layer's application sends, and how it handles that. It uses no part of stowq.

A message is a number. Some have a key, and each is of one of these kinds:

plain    succeeds
flaky    fails once, so that it has an attempt left after a kill too
delayed  is sent with a delay, in the layers that have delays
doomed   fails until the file `mended` is in the folder of notes, so it becomes a dead letter

All of them fail while the file `outage` is there. The handler appends each outcome to `log`.
"""

import json
import os
import sys
from pathlib import Path

ATTEMPTS = 3
RETRY_DELAY = 0.01
DELAY = 0.5
_PERIOD = 50
_KINDS = {7: "flaky", 17: "flaky", 23: "delayed", 41: "doomed"}


def kind(number):
    return _KINDS.get(number % _PERIOD, "plain")


def delay(number):
    return DELAY if kind(number) == "delayed" else 0


def key(number):
    return f"key-{number % 3}" if number % 10 in (3, 7) else None


def body(number, size):
    return json.dumps([number, f"{number:08}" * (size // 8)]).encode()


class Handler:
    def __init__(self, notes):
        self._notes = Path(notes)
        # Opened now, so that handling needs no descriptor.
        self._log = os.open(self._notes / "log", os.O_WRONLY | os.O_APPEND)
        self._stumbled = os.open(self._notes / "stumbled", os.O_RDWR)  # A byte for each number.

    def __call__(self, received):
        """Return the message's number, or raise `ConnectionError`."""
        number, padding = json.loads(received)
        if received != body(number, len(padding)):
            outcome = "wrong"
        else:
            outcome = "failed" if self._fails(number) else "done"
        os.write(self._log, f"{outcome} {number}".ljust(31).encode() + b"\n")
        if outcome == "failed":
            raise ConnectionError(f"the database is down, so message {number} was not handled")
        return number

    def _fails(self, number):
        return (
            (self._notes / "outage").exists()
            or (kind(number) == "flaky" and self._stumbles(number))
            or (kind(number) == "doomed" and not (self._notes / "mended").exists())
        )

    def _stumbles(self, number):
        is_first = os.pread(self._stumbled, 1, number) != b"x"
        os.pwrite(self._stumbled, b"x", number)
        return is_first

    def close(self):
        os.close(self._log)
        os.close(self._stumbled)


def serve_requests(send):
    """Answer each line `FIRST COUNT SIZE` with what `send({number: body})` returns, as JSON.

    That is a receipt for each number, or None for one that was not stored, and the error if any.
    """
    print("ready")
    for line in sys.stdin:
        first, count, size = map(int, line.split())
        receipts, error = send({n: body(n, size) for n in range(first, first + count)})
        print(json.dumps([receipts, error and f"{type(error).__name__}: {error}"]))
