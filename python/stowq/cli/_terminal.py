"""What commands print and ask. Stored text is never allowed to act on the terminal."""

from __future__ import annotations

import logging
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import click

from stowq._admin.store import skipping_stalled
from stowq._admin.text import json_text, shortened, visible
from stowq._errors import Stalled

PROBLEM_FOUND = 3
INTERRUPTED = 130


def safe(text: str, *, multiline: bool = False) -> str:
    """`text` with control characters spelled out. `multiline` keeps line feeds and tabs."""
    return visible(text, keep="\n\t" if multiline else "")


def say(text: str = "") -> None:
    """Print a result, made safe, on standard output."""
    click.echo(safe(text, multiline=True))


def note(text: str) -> None:
    """Print a remark, made safe, on standard error."""
    click.echo(safe(text, multiline=True), err=True)


@contextmanager
def passing_damage() -> Iterator[Callable[[object], None]]:
    """Gives a function that names damage, once. The command goes on, and then exits with 3."""
    named: set[str] = set()

    def name(damage: object) -> None:
        if (text := str(damage)) not in named:
            named.add(text)
            note(f"Error: {safe(text)}")

    def divert(record: logging.LogRecord) -> bool:
        # A listing of a group's messages leaves a damaged one out, and only logs that.
        if is_damage := " is damaged at offset " in (text := record.getMessage()):
            name(text)
        return not is_damage

    log = logging.getLogger("stowq")
    log.addFilter(divert)
    try:
        yield name
    finally:
        log.removeFilter(divert)
    if named:
        raise click.exceptions.Exit(PROBLEM_FOUND)


@contextmanager
def looking() -> Iterator[Callable[[object], None]]:
    """`passing_damage` for a command that changes nothing, which names a stalled queue too."""
    with passing_damage() as name, skipping_stalled(lambda _, stall: name(stall)):
        try:
            yield name
        except Stalled as stall:
            name(stall)


def print_json(value: object) -> None:
    """Print one line of JSON. Dataclasses, datetimes and paths are converted."""
    click.echo(json_text(value))


def report(as_json: bool, text: str, /, **fields: object) -> None:
    """Say what was done: `fields` to a program, or `text` to a person."""
    if as_json:
        print_json(fields)
    else:
        say(text)


def print_rows(rows: Sequence[dict[str, object]]) -> None:
    """Print `rows_table`."""
    click.echo(rows_table(rows))


def rows_table(rows: Sequence[dict[str, object]]) -> str:
    """A table of `rows` without the columns that are empty, its last one cut to fit a terminal."""
    titles = [title for title in rows[0] if any(row[title] not in (None, "") for row in rows)]
    text = table(titles, [[row[title] for title in titles] for row in rows])
    if not sys.stdout.isatty() or titles[-1] not in ("value", "error"):
        return text
    head, *lines = text.split("\n")
    width = max(shutil.get_terminal_size().columns, len(click.unstyle(head)) + 20)
    return "\n".join([head, *(shortened(line, width) for line in lines)])


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: numbers to the right, None as a dash, times in UTC."""
    listed = list(rows)
    numeric = [any(isinstance(row[i], int | Figure) for row in listed) for i in range(len(titles))]
    cells = [[title.upper() for title in titles], *([cell(v) for v in row] for row in listed)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def line(texts: list[str]) -> str:
        padded = []
        for text, width, right in zip(texts, widths, numeric, strict=True):
            gap = " " * (width - _width(text))
            padded.append(gap + text if right else text + gap)
        return "  ".join(padded).rstrip()

    return "\n".join([click.style(line(cells[0]), bold=True), *map(line, cells[1:])])


class Figure(str):
    """Text that a table aligns as it does numbers."""

    __slots__ = ()


def cell(value: object) -> str:
    """One safe line for `value`."""
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return safe(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    letters = (letter for letter in text if not unicodedata.combining(letter))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


def size_text(size: float) -> Figure:
    """Bytes as people read them, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return Figure(f"{size:.{0 if unit == 'B' else 1}f} {unit}")
        size /= 1024
    return Figure(f"{size:.1f} TiB")


def duration_text(seconds: float | None) -> Figure:
    """A duration in its two largest units, such as "3m05s"."""
    if seconds is None:
        return Figure("-")
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return Figure(f"{days}d{hour:02}h")
    if hours:
        return Figure(f"{hour}h{minute:02}m")
    return Figure(f"{minute}m{second:02}s" if minutes else f"{second}s")


def counted(count: int, noun: str) -> str:
    """Such as "1 message" or "2,000 messages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def confirm(consequence: str, *, yes: bool) -> None:
    """Go on only with consent. `consequence` is a sentence that says how much will be lost."""
    if yes:
        return
    try:
        agreed = click.confirm(f"{safe(consequence, multiline=True)} Go on?", err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        note("")
        raise click.ClickException("nothing was changed: pass --yes to go on unasked") from None
    if not agreed:
        raise click.ClickException("nothing was changed")


_STEPS = 1000


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and how much there is in all."""
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=_STEPS, label=label, file=sys.stderr, hidden=hidden) as bar:

        def on_progress(done: int, total: int) -> None:
            steps = min(_STEPS * done // max(total, 1), _STEPS)
            if steps > bar.pos:
                bar.update(steps - bar.pos)

        yield on_progress
        on_progress(1, 1)
