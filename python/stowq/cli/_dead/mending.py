"""`stowq dead retry`, `drop` and `edit`."""

from __future__ import annotations

import sys
from typing import BinaryIO

import click

from stowq._admin import dead as letters
from stowq._admin.dead import Dead
from stowq._admin.payloads import editable_text
from stowq._admin.store import Store
from stowq._admin.text import visible
from stowq._queue.codec import RAW
from stowq.cli._dead.choice import Choice, all_option, choosing
from stowq.cli._parameters import (
    POSITION,
    group_option,
    json_option,
    location_argument,
    queue_option,
    yes_option,
)
from stowq.cli._terminal import (
    confirm,
    counted,
    report,
    safe,
)


@click.command(
    epilog="""\b
Examples:
  stowq dead retry data/jobs 17 18
  stowq dead retry data/jobs --all
  stowq dead retry data/tasks --task send_welcome --error TimeoutError"""
)
@choosing
@all_option
def retry(choice: Choice, as_json: bool, everything: bool) -> None:
    """Deliver dead letters again with fresh attempts, each to its own group only."""
    choice.require(everything)
    count = letters.retry(letters.select(choice))
    report(as_json, f"Retried {counted(count, 'dead letter')}.", retried=count)


@click.command(
    epilog="""\b
Examples:
  stowq dead drop data/jobs 17
  stowq dead drop data/jobs --until 30d --yes"""
)
@choosing
@all_option
@yes_option
def drop(choice: Choice, as_json: bool, everything: bool, yes: bool) -> None:
    """Delete dead letters for good."""
    choice.require(everything)
    selection = letters.select(choice)
    if total := sum(map(len, selection.values())):
        confirm(f"This deletes {counted(total, 'dead letter')} for good.", yes=yes)
    count = letters.drop(selection)
    report(as_json, f"Dropped {counted(count, 'dead letter')}.", dropped=count)


@click.command(
    epilog="""\b
Examples:
  stowq dead edit data/jobs 17
  stowq dead edit data/jobs 17 --value '{"resize": "17.png"}'
  stowq dead edit data/streams 4 --stream github --file mended.json"""
)
@location_argument
@click.argument("position", type=POSITION)
@click.option("--value", metavar="TEXT", help="The new value, in place of an editor.")
@click.option("--file", type=click.File("rb"), help="Read the new value from here; - is the input.")
@queue_option
@group_option
@json_option
def edit(
    location: str,
    position: int,
    value: str | None,
    file: BinaryIO | None,
    queue_name: str | None,
    group: str | None,
    as_json: bool,
) -> None:
    """Change a dead letter's value in $EDITOR, and deliver it again.

    The value is written as JSON, unless the message is bytes: those are taken as they are.
    """
    if value is not None and file is not None:
        raise click.UsageError("choose one of --value and --file")
    with Store(location) as store:
        found = letters.find(store, store.lanes(queue_name, group), position)
        letters.check_editable(found)
        if file is not None:
            letters.replace(store, found, file.read())
        elif value is not None:
            letters.replace(store, found, value.encode(errors="surrogateescape"))
        else:
            _edit_in_editor(store, found)
    report(as_json, f"Changed dead letter {position}, and retried it.", edited=position)


def _edit_in_editor(store: Store, found: Dead) -> None:
    before = editable_text(found.letter)
    if before is None or visible(before, keep="\r\n\t") != before:
        raise ValueError("this value is not text that an editor can show: give --file or --value")
    is_bytes = found.letter.codec == RAW
    body = before.encode()
    while True:
        edited = click.edit(body, extension=".txt" if is_bytes else ".json", require_save=False)
        body = edited or b""
        if not before.endswith("\n"):
            # Editors end the last line by themselves.
            body = body.removesuffix(b"\n")
        if body == before.encode() or not body.strip():
            raise click.ClickException(
                "the value was left as it was or emptied; nothing was changed"
            )
        try:
            return letters.replace(store, found, body)
        except ValueError as error:
            question = f"{safe(str(error))}. Edit it again?"
            if not sys.stdin.isatty() or not click.confirm(question, default=True, err=True):
                raise
