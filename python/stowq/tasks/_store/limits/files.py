"""Names for what is counted, and access to the small files that hold the counts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

from stowq._os.files import NO_FOLLOW, open_file, read_at

DIGEST_BYTES = 12
_FLAGS = os.O_RDWR | NO_FOLLOW


def digest(task: str, *tenant: str | None) -> bytes:
    """Stands for a task, or for one of its tenants. No tenant is empty, so None can be."""
    text = "\0".join([task, *(each or "" for each in tenant)])
    return blake2b(text.encode(), digest_size=DIGEST_BYTES).digest()


@contextmanager
def opened(path: str) -> Iterator[int]:
    """A descriptor of the file, which is made if it is missing."""
    try:
        file = open_file(path, _FLAGS)
    except FileNotFoundError:
        file = open_file(path, _FLAGS | os.O_CREAT)
    try:
        yield file
    finally:
        os.close(file)


def read_all(file: int) -> bytes:
    return read_at(file, os.fstat(file).st_size, 0)
