"""Targets. Each is judged on the medians of one row in one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from benches.harness.row import Row

BEST_PEER = "the best peer"
BEST_ACKING_PEER = "the best peer that acks"

# By contender, and by "contender: name" for what `trial.note` recorded.
Medians = Mapping[str, float]


class Verdict(NamedTuple):
    label: str
    goal: str = ""
    value: float | None = None
    met: bool | None = None


@dataclass(frozen=True)
class Ratio:
    """stowq is at least `goal` times as fast as the contender `of`. None only reports the ratio."""

    goal: float | None
    of: str
    ours: str | None = None
    """The contender to judge, if it is not the row's first."""

    def judge(self, row: Row, medians: Medians) -> Verdict:
        ours, other = self.ours or row.contenders[0].name, self._opponent(row, medians)
        named = self.of if other in (self.of, None) else f"{self.of} ({other})"
        label = f"speed against {'the limit' if named == 'limit' else named}"
        if self.ours:
            label = f"{self.ours}: {label}"
        goal = "" if self.goal is None else f"at least {self.goal:g}"
        if ours not in medians or other is None or other not in medians:
            return Verdict(label, goal)
        ratio = medians[ours] / medians[other]
        ratio = ratio if row.higher_is_better else 1 / ratio
        return Verdict(label, goal, ratio, None if self.goal is None else ratio >= self.goal)

    def _opponent(self, row: Row, medians: Medians) -> str | None:
        if self.of not in (BEST_PEER, BEST_ACKING_PEER):
            return self.of
        peers = [
            each.name
            for each in row.contenders
            if each.role == "peer" and each.name in medians and (each.acks or self.of == BEST_PEER)
        ]
        best = max if row.higher_is_better else min
        return best(peers, key=medians.__getitem__, default=None)


@dataclass(frozen=True)
class AtMost:
    """Any figure computed from the medians is at most `goal`."""

    goal: float
    label: str
    figure: Callable[[Medians], float]

    def judge(self, row: Row, medians: Medians) -> Verdict:
        value = _computed(self.figure, medians)
        met = None if value is None else value <= self.goal
        return Verdict(self.label, f"at most {self.goal:g}", value, met)


@dataclass(frozen=True)
class AtLeast:
    """Any figure computed from the medians is at least `goal`."""

    goal: float
    label: str
    figure: Callable[[Medians], float]

    def judge(self, row: Row, medians: Medians) -> Verdict:
        value = _computed(self.figure, medians)
        met = None if value is None else value >= self.goal
        return Verdict(self.label, f"at least {self.goal:g}", value, met)


Target = Ratio | AtMost | AtLeast


def _computed(figure: Callable[[Medians], float], medians: Medians) -> float | None:
    try:
        return figure(medians)
    except KeyError:  # A contender that it needs has not run.
        return None
