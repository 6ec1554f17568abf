"""`stowq dead list` and `show`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import TYPE_CHECKING

import click

from stowq import Corrupt
from stowq._admin import dead as letters
from stowq._admin.dead import Dead
from stowq._admin.payloads import editable_text, one_line, preview
from stowq._admin.store import Store
from stowq._admin.text import shortened
from stowq.cli._dead.choice import Choice, all_option, choosing
from stowq.cli._terminal import (
    cell,
    counted,
    print_json,
    print_rows,
    safe,
    say,
)

if TYPE_CHECKING:
    from stowq.tasks._store.jobs import JobStore

_LISTED = 20
_PREVIEW = 120


@click.command(
    "list",
    epilog="""\b
Examples:
  stowq dead list data/jobs
  stowq dead list data/tasks --task send_welcome --since 2h --count 100
  stowq dead list data/jobs --json | jq -r .error""",
)
@choosing
@click.option(
    "--count",
    "-n",
    type=click.IntRange(0),
    metavar="N",
    help=f"How many letters. [default: {_LISTED}, or all with --json]",
)
def list_(choice: Choice, as_json: bool, count: int | None) -> None:
    """Count dead letters by cause, and list the first of them."""
    if as_json:
        for each in islice(choice, count):
            print_json(each.fields())
        return
    rest = iter(choice)
    first = list(islice(rest, _LISTED if count is None else count))
    causes = letters.causes(chain(first, rest))
    if not causes:
        choice.note_none()
        return
    total = sum(cause.count for cause in causes)
    say(f"{counted(total, 'dead letter')}, {counted(len(causes), 'cause')}\n")
    print_rows(
        [
            {"cause": c.id, "count": c.count, "last": c.last, "task": c.task, "error": c.error}
            for c in causes
        ]
    )
    if first:
        several = len({lane.group for cause in causes for lane in cause.members}) > 1
        say()
        print_rows([_row(choice.store, each, show_group=several) for each in first])
        if total > len(first):
            say(f"and {total - len(first):,} more: --count lists them")


def _row(store: Store, each: Dead, *, show_group: bool) -> dict[str, object]:
    return {
        store.noun: each.lane.name,
        "group": each.lane.group if show_group else None,
        "position": each.letter.position,
        "cause": each.cause,
        "attempts": each.letter.attempts,
        "died": each.time,
        "key": each.letter.key and shortened(each.letter.key, 30),
        "value": preview(each.letter, _PREVIEW),
    }


@click.command(
    epilog="""\b
Examples:
  stowq dead show data/jobs 17
  stowq dead show data/jobs --cause 3fa9c2d1 --count 1"""
)
@choosing
@all_option
@click.option("--count", "-n", type=click.IntRange(0), metavar="N", help="At most this many.")
def show(choice: Choice, as_json: bool, everything: bool, count: int | None) -> None:
    """Show dead letters whole: the value, and each failure with its traceback."""
    choice.require(everything)
    shown = 0
    with _job_ids(choice.store) as ids:
        for shown, each in enumerate(islice(choice, count), start=1):
            job = ids.id_of(each.lane.name, each.letter) if ids else None
            if as_json:
                print_json(each.fields() | {"job": job})
            else:
                say(("\n" if shown > 1 else "") + "\n".join(_description(each, job)))
    if not shown:
        choice.note_none()


def _job_ids(store: Store) -> AbstractContextManager[JobStore | None]:
    if store.kind != "tasks":
        return nullcontext()
    from stowq.tasks._store.jobs import JobStore

    return JobStore(store.location, create=False)


def _description(each: Dead, job: str | None) -> Iterator[str]:
    letter = each.letter
    yield f"Dead letter {letter.position} of {safe(each.lane.label)}"
    facts = {"task": each.task, "job": job, "key": letter.key, "stored": letter.timestamp}
    for name, fact in (facts | {"attempts": letter.attempts, "codec": letter.codec}).items():
        if fact is not None:
            yield f"  {name:9} {cell(fact)}"
    for name, text in letter.headers.items():
        yield f"  header    {safe(name)}: {safe(text)}"
    try:
        body = editable_text(letter) or one_line(letter)
    except Corrupt as error:
        body = f"(damaged: {error})"
    yield f"\nValue\n{_indented(body)}"
    before = None
    for number, failure in enumerate(letter.failures, start=1):
        yield f"\nFailure {number} at {cell(failure.time)}"
        text = failure.traceback or failure.error
        yield _indented("as before" if text == before else text)
        before = text


def _indented(text: str) -> str:
    # Stored text cannot then pass for one of the headings.
    return "\n".join(f"  {line}" for line in text.rstrip("\n").split("\n"))
