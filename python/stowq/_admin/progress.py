"""One measure of progress over work that is done queue by queue."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeAlias

Advance: TypeAlias = Callable[[int, int], None]


def in_turn(queues: Sequence[Path], advance: Advance) -> Iterator[tuple[Path, Advance]]:
    """Each queue, with a function for its own progress that moves `advance` by its share."""
    sizes = [_size(queue) for queue in queues]
    before, whole = 0, sum(sizes)

    def within(start: int, size: int, done: int, total: int) -> None:
        advance(start + size * done // max(total, 1), whole)

    for queue, size in zip(queues, sizes, strict=True):
        yield queue, partial(within, before, size)
        before += size


def _size(queue: Path) -> int:
    size = 0
    for folder, _, names in os.walk(queue):
        for name in names:
            with suppress(FileNotFoundError):  # pruned meanwhile
                size += os.path.getsize(os.path.join(folder, name))
    return size
