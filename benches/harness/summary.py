"""The tables that set stowq beside one other contender, with no row numbers or targets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benches.harness.tables import Result, number, table

_CELERY = "Celery"


def headline(rows: Iterable[Result]) -> str:
    """stowq beside the best peer that makes the same promises, or beside Celery at its best."""
    lines, header = [], "Best peer that acks"
    for row in rows:
        if peers := [each for each in _others(row, "peer") if each["name"].startswith(_CELERY)]:
            header = f"Best peer that acks, or {_CELERY}"
        else:
            peers = [each for each in _others(row, "peer") if each["acks"]]
        if peers:
            lines.append(_beside(row, _best(row, peers)))
    return table(["Work", "stowq", header, "Times as fast"], lines, right=(1, 2, 3))


def against_peers(rows: Iterable[Result]) -> str:
    """stowq beside the fastest peer, whatever that promises, and as a share of the limit."""
    lines = [
        [*_beside(row, _best(row, peers)), _share_of_limit(row)]
        for row in rows
        if (peers := _others(row, "peer"))
    ]
    header = ["Work", "stowq", "Fastest peer", "Times as fast", "Share of the limit"]
    return table(header, lines, right=(1, 2, 3, 4))


def against_limits(rows: Iterable[Result]) -> str:
    lines = [
        [
            row["title"],
            _figure(row, row["contenders"][0]),
            _figure(row, limit),
            _share_of_limit(row),
        ]
        for row in rows
        for limit in _others(row, "limit")
    ]
    return table(["Work", "stowq", "The library alone", "Share of it"], lines, right=(1, 2, 3))


def against(rows: Iterable[Result], name: str) -> str:
    """stowq beside the baseline `name`, in every row that has both."""
    lines = [
        [
            row["title"],
            _figure(row, row["contenders"][0]),
            _figure(row, other),
            number(_lead(row, other)),
        ]
        for row in rows
        for other in _others(row, "baseline")
        if other["name"] == name
    ]
    return table(["Work", "stowq", name, "Times as fast"], lines, right=(1, 2, 3))


def losses(rows: Iterable[Result]) -> str:
    """Every row in which a peer's median is better than stowq's."""
    lines = []
    for row in rows:
        if winners := [each for each in _others(row, "peer") if _lead(row, each) < 1]:
            winners.sort(key=lambda each: _lead(row, each))
            names = "; ".join(_named_figure(row, each) for each in winners)
            lines.append([row["title"], _figure(row, row["contenders"][0]), names])
    if not lines:
        return "No peer was faster in any row."
    return table(["Work", "stowq", "Faster"], lines, right=(1,))


def growth(rows: Iterable[Result]) -> str:
    """Each row's first step beside its last."""
    lines = []
    for row in rows:
        first, *_, last = row["contenders"]
        if first["median"] and last["median"]:
            ends = [_named_figure(row, first), _named_figure(row, last)]
            lines.append([row["title"], *ends, number(1 / _lead(row, last))])
    return table(["Work", "From", "To", "Times as fast"], lines, right=(1, 2, 3))


def code(run: Result) -> str:
    """Which stowq the figures are of. Rows that were kept from an earlier run may be of another."""
    ids = defaultdict(list)
    for row in run["rows"]:
        ids[row["code"]].append(f"`{row['id']}`")
    most, *others = sorted(ids, key=lambda each: -len(ids[each]))
    exceptions = "".join(f" These rows are of {each}: {', '.join(ids[each])}." for each in others)
    return f"The figures are of {most}.{exceptions}"


def _others(row: Result, role: str) -> list[Result]:
    """Those of `role` that have a figure, if stowq has one."""
    ours, *others = row["contenders"]
    return [each for each in others if each["role"] == role and each["median"] and ours["median"]]


def _best(row: Result, peers: Sequence[Result]) -> Result:
    return min(peers, key=lambda peer: _lead(row, peer))


def _lead(row: Result, other: Result) -> float:
    """How many times as fast as `other` the row's first contender is."""
    ratio: float = row["contenders"][0]["median"] / other["median"]
    return ratio if row["higher_is_better"] else 1 / ratio


def _beside(row: Result, other: Result) -> list[str]:
    ours = _figure(row, row["contenders"][0])
    return [row["title"], ours, _named_figure(row, other), number(_lead(row, other))]


def _share_of_limit(row: Result) -> str:
    return "".join(number(_lead(row, limit)) for limit in _others(row, "limit"))


def _named_figure(row: Result, contender: Result) -> str:
    return f"{contender['name']}, {_figure(row, contender)}"


def _figure(row: Result, contender: Result) -> str:
    counted = row["unit"] in ("messages/s", "jobs/s", "requests/s")
    return number(contender["median"]) + ("/s" if counted else f" {row['unit']}")
