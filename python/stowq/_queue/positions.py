"""What `commit` returns."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from operator import eq
from typing import overload


class Positions(Sequence[int]):
    """Positions kept as runs, so that a bulk load pays nothing for each. It equals their list."""

    def __init__(self, runs: Iterable[tuple[int, int]]) -> None:
        self._runs = [range(start, end) for start, end in runs]
        self._starts = list(accumulate(map(len, self._runs), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        run = bisect_right(self._starts, chosen) - 1
        return self._runs[run][chosen - self._starts[run]]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._runs)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(eq, self, other))

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 100 else f"<{len(self):,} positions from {self[0]}>"
