"""Lines of input as people save or pipe them: any line ending, a byte-order mark, blank lines."""

from __future__ import annotations

import codecs
import io
import os
import re
import select
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from stowq._os.waiting import LONGEST_SLEEP

# Room for the largest default message in base64, and then some.
MAX_LINE = 256 * 2**20
_CHUNK = 2**16
# A writer that has been silent for this many seconds is taken to have paused.
_PAUSE = 0.25
_GZIP = b"\x1f\x8b\x08"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    text: str


class BadLine(ValueError):
    """A line of input that cannot be stored."""

    def __init__(self, number: int, reason: object) -> None:
        super().__init__(f"line {number}: {reason}")
        self.number = number
        self.reason = reason


def read_lines(descriptor: int, encoding: str) -> Iterator[Line | None]:
    """The lines that are not blank, and None each time that the writer pauses."""
    number = 1
    pieces: list[str] = []
    length = 0
    try:
        for chunk in _chunks(descriptor, encoding):
            if chunk is None:
                yield None
                continue
            *ends, rest = chunk.split("\n")
            for end in ends:
                # Files joined with `cat` have byte-order marks in the middle too.
                text = "".join([*pieces, end]).removeprefix("\ufeff")
                if _NOT_TEXT.search(text):
                    raise UnicodeError
                if text.strip():
                    yield Line(number, text)
                number, pieces, length = number + 1, [], 0
            pieces.append(rest)
            length += len(rest)
            if length > MAX_LINE:
                raise BadLine(number, f"longer than the limit of {MAX_LINE // 2**20} MiB")
    except UnicodeError:
        raise BadLine(
            number,
            f"not {encoding} text: name its encoding with --encoding, such as utf-16 or cp1252",
        ) from None


def _chunks(descriptor: int, encoding: str) -> Iterator[str | None]:
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True
    )
    for turn in count():
        if not select.select([descriptor], [], [], _PAUSE)[0]:
            yield None
            while not select.select([descriptor], [], [], LONGEST_SLEEP)[0]:
                pass
        if not (data := os.read(descriptor, _CHUNK)):
            yield decoder.decode(b"", final=True) + "\n"
            return
        if turn == 0 and data.startswith(_GZIP):
            raise BadLine(1, "this is gzip, not text: pipe it through zcat")
        yield decoder.decode(data)
