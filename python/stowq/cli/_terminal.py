"""What commands print and ask. Stored text is never allowed to act on the terminal."""

import logging
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from stowq._admin.store import skipping_stalled
from stowq._admin.text import LAYOUT, Figure, cell, json_text, shortened, visible
from stowq._backend.queue import Record
from stowq._errors import Stalled

PROBLEM_FOUND = 3
INTERRUPTED = 130
_STEPS = 1000
TENANT_WIDTH = 40


def say(text: str = "") -> None:
    """Print a result, made safe, on standard output."""
    click.echo(visible(text, keep=LAYOUT))


def note(text: str) -> None:
    """Print a remark, made safe, on standard error."""
    click.echo(visible(text, keep=LAYOUT), err=True)


@contextmanager
def passing_damage() -> Iterator[Callable[[object], None]]:
    """Gives a function that names damage, once. The command goes on, and then exits with 3."""
    named: set[str] = set()

    def name(damage: object) -> None:
        if (text := str(damage)) not in named:
            named.add(text)
            note(f"Error: {visible(text)}")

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


def selection_cells(record: Record[Any]) -> dict[str, object]:
    """A message's priority, tenant and expiry, for a row. What it lacks is None."""
    tenant = record.tenant and shortened(record.tenant, TENANT_WIDTH)
    return {"priority": record.priority or None, "tenant": tenant, "expires": record.expires}


def print_rows(rows: Sequence[dict[str, object]]) -> None:
    """Print `rows_table`."""
    click.echo(rows_table(rows))


def rows_table(rows: Sequence[dict[str, object]]) -> str:
    """A table of `rows` without the columns that are empty, its last one cut to fit a terminal."""
    titles = [title for title in rows[0] if any(row[title] not in (None, "") for row in rows)]
    text = table(titles, [[row[title] for title in titles] for row in rows])
    if not sys.stdout.isatty() or titles[-1] not in ("value", "error", "arguments"):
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


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    letters = (letter for letter in text if not unicodedata.combining(letter))
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)


def confirm(consequence: str, *, yes: bool) -> None:
    """Go on only with consent. `consequence` is a sentence that says how much will be lost."""
    if yes:
        return
    try:
        agreed = click.confirm(f"{visible(consequence, keep=LAYOUT)} Go on?", err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        note("")
        raise click.ClickException("nothing was changed: pass --yes to go on unasked") from None
    if not agreed:
        raise click.ClickException("nothing was changed")


@contextmanager
def progress_bar(label: str, *, hidden: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and how much there is in all."""
    hidden = hidden or not sys.stderr.isatty()
    with click.progressbar(length=_STEPS, label=label, file=sys.stderr, hidden=hidden) as bar:

        def on_progress(done: int, total: int) -> None:
            steps = min(_STEPS * done // max(total, 1), _STEPS)
            if steps > bar.pos:
                bar.update(steps - bar.pos)

        yield on_progress
        on_progress(1, 1)
