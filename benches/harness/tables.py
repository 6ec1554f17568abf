"""A run's JSON as Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable, Sequence
from math import floor, log10
from typing import Any

Result = dict[str, Any]
_VERDICTS = {True: "met", False: "**short**", None: ""}


def number(value: float) -> str:
    """Three significant digits: more would be noise."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - floor(log10(abs(rounded))))}f}" if rounded else "0"


def table(header: Sequence[str], lines: Iterable[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Columns that are empty in every line are left out."""
    lines = list(lines)
    widths = {
        column: max(3, *(len(line[column]) for line in [header, *lines]))
        for column in range(len(header))
        if any(line[column] for line in lines)
    }
    rule = ["-" * (widths.get(c, 1) - 1) + (":" if c in right else "-") for c in range(len(header))]
    return "\n".join(
        "| "
        + " | ".join(
            line[c].rjust(w) if c in right else line[c].ljust(w) for c, w in widths.items()
        )
        + " |"
        for line in [header, rule, *lines]
    )


def row_section(row: Result) -> str:
    figures = table(
        ["Contender", f"Median, {row['unit']}", "Lowest to highest", "Notes"],
        map(_contender_line, row["contenders"]),
        right=(1, 2),
    )
    parts = [f"### {_name(row)}", row["method"], figures]
    return "\n\n".join(filter(None, parts))


def row_sections(rows: Iterable[Result]) -> str:
    return "\n\n".join(map(row_section, rows))


def targets(rows: Iterable[Result]) -> str:
    lines = [
        [
            "" if index else _name(row),
            target["label"],
            "not measured" if target["value"] is None else number(target["value"]),
            target["goal"],
            _VERDICTS[target["met"]],
        ]
        for row in rows
        for index, target in enumerate(row["targets"])
    ]
    header = ["Row", "Measure", "Result", "Target", "Verdict"]
    return table(header, lines, right=(2,)) if lines else ""


def machine(run: Result) -> str:
    facts = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return (
        f"Measured on {run['date']}: {facts['processor']}, {facts['cores']} cores, "
        f"{facts['memory_gib']} GiB, {facts['system']}, {facts['file_system']} on "
        f"{facts['disk']}.\n\nVersions: {versions}."
    )


def _name(row: Result) -> str:
    return (
        f"{row['id']}. {row['title']}"
        if row["id"][0].isdigit()
        else f"{row['title']} (`{row['id']}`)"
    )


def _contender_line(contender: Result) -> list[str]:
    name, samples = contender["name"], contender["samples"]
    if contender["missing"]:
        return [name, "", "", f"not installed: {', '.join(contender['missing'])}"]
    if contender["error"]:
        return [name, "", "", "**failed**"]
    notes = [f"{note}: {number(value)}" for note, value in contender["notes"].items()]
    return [
        name,
        number(contender["median"]),
        f"{number(min(samples))} to {number(max(samples))}" if len(samples) > 1 else "",
        "; ".join(filter(None, [contender["remark"], *notes])),
    ]
