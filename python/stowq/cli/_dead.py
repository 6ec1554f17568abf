"""`stowq dead`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, wraps
from itertools import chain, islice
from typing import Any, BinaryIO

import click

from stowq import Corrupt
from stowq._admin import dead as letters
from stowq._admin.dead import Filter, Letter
from stowq._admin.payloads import editable_text, for_people, preview
from stowq._admin.text import cell, counted, parse_moment, shortened, visible
from stowq._queue.codec import RAW
from stowq.cli import _parameters as params
from stowq.cli._parameters import Handler, Scope
from stowq.cli._terminal import (
    confirm,
    looking,
    note,
    print_json,
    print_rows,
    report,
    say,
    selection_cells,
)

_LISTED = 20
_PREVIEW = 120

all_option = click.option("--all", "everything", is_flag=True, help="Every dead letter.")


@dataclass(frozen=True)
class Choice:
    """The dead letters that the arguments describe."""

    scope: Scope
    positions: tuple[int, ...]
    filter: Filter

    def __iter__(self) -> Iterator[Letter]:
        groups = self.scope.groups()
        if self.positions:
            found = (letters.find(groups, each) for each in sorted(set(self.positions)))
            return filter(self.filter.admits, found)
        return filter(self.filter.admits, letters.scan(groups))

    @property
    def narrowed(self) -> bool:
        return bool(self.positions) or self.filter != Filter()

    def require(self, everything: bool) -> None:
        if everything and self.positions:
            raise click.UsageError("give either positions or --all")
        if not everything and not self.narrowed:
            raise click.UsageError("say which: positions, a filter such as --error, or --all")

    def note_none(self) -> None:
        note("No dead letter matches." if self.narrowed else "There are no dead letters.")


def choosing(handler: Handler) -> Handler:
    """Give `handler` the arguments that choose dead letters, as one `Choice`."""
    text_option = partial(click.option, callback=params.parsed_by(params.not_blank))
    time_option = partial(click.option, metavar="TIME", callback=params.parsed_by(parse_moment))

    @params.positions_argument
    @text_option("--error", metavar="TEXT", help="Only if the last error has this text.")
    @text_option("--task", metavar="NAME", help="Only this task's jobs.")
    @text_option("--cause", metavar="ID", help="Only this cause of the list.")
    @time_option("--since", help="Only if dead since, such as 2h.")
    @time_option("--until", help="Only if dead by then.")
    @params.scope_options
    @params.json_option
    @params.gathered("wanted", Filter)
    @wraps(handler)
    def wrapper(scope: Scope, positions: tuple[int, ...], wanted: Filter, **others: Any) -> None:
        with scope:
            handler(Choice(scope, positions, wanted), **others)

    return wrapper


@params.dir_command(
    "stowq dead list data/jobs",
    "stowq dead list data/tasks --task send_welcome --since 2h --count 100",
    "stowq dead list data/jobs --json | jq -r .error",
)
@choosing
@params.count_option(help=f"How many letters. [default: {_LISTED}, or all with --json]")
@looking()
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
        several = len({group.name for cause in causes for group in cause.members}) > 1
        say()
        print_rows([_row(each, show_group=several) for each in first])
        if total > len(first):
            say(f"and {total - len(first):,} more: --count lists them")


def _row(each: Letter, *, show_group: bool) -> dict[str, object]:
    return {
        each.group.store.noun: each.group.queue_name,
        "group": each.group.name if show_group else None,
        "position": each.letter.position,
        "id": each.group.store.task_id(each.letter),
        "cause": each.cause,
        "attempts": each.letter.attempts,
        "died": each.time,
        "key": each.letter.key and shortened(each.letter.key, 30),
        **selection_cells(each.letter),
        "value": preview(each.letter, _PREVIEW),
    }


@params.dir_command(
    "stowq dead show data/jobs 17", "stowq dead show data/jobs --cause 3fa9c2d1 --count 1"
)
@choosing
@all_option
@params.count_option(help="At most this many.")
@looking()
def show(choice: Choice, as_json: bool, everything: bool, count: int | None) -> None:
    """Show dead letters whole: the value, and each failure with its traceback."""
    choice.require(everything)
    shown, store = 0, choice.scope.store
    for shown, each in enumerate(islice(choice, count), start=1):
        job = store.job_id(each.group.queue_name, each.letter)
        if as_json:
            print_json(each.fields() | {"job": job})
        else:
            say(("\n" if shown > 1 else "") + "\n".join(_description(each, job)))
    if not shown:
        choice.note_none()


def _description(each: Letter, job: str | None) -> Iterator[str]:
    letter = each.letter
    yield f"Dead letter {letter.position} of {visible(each.group.label)}"
    facts = {
        "task": each.task,
        "job": job,
        "key": letter.key,
        **selection_cells(letter),
        "tenant": letter.tenant,
        "stored": letter.timestamp,
        "attempts": letter.attempts,
        "codec": letter.codec,
    }
    for name, fact in facts.items():
        if fact is not None:
            yield f"  {name:9} {cell(fact)}"
    for name, text in letter.headers.items():
        yield f"  header    {visible(name)}: {visible(text)}"
    try:
        body = editable_text(letter) or for_people(letter)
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


@params.dir_command(
    "stowq dead retry data/jobs 17 18",
    "stowq dead retry data/jobs --all",
    "stowq dead retry data/tasks --task send_welcome --error TimeoutError",
)
@choosing
@all_option
def retry(choice: Choice, as_json: bool, everything: bool) -> None:
    """Deliver dead letters again with fresh attempts, each to its own group only."""
    choice.require(everything)
    count = letters.retry(letters.select(choice))
    report(as_json, f"Retried {counted(count, 'dead letter')}.", retried=count)


@params.dir_command("stowq dead drop data/jobs 17", "stowq dead drop data/jobs --until 30d --yes")
@choosing
@all_option
@params.yes_option
def drop(choice: Choice, as_json: bool, everything: bool, yes: bool) -> None:
    """Delete dead letters for good."""
    choice.require(everything)
    selection = letters.select(choice)
    if total := sum(map(len, selection.values())):
        confirm(f"This deletes {counted(total, 'dead letter')} for good.", yes=yes)
    count = letters.drop(selection)
    report(as_json, f"Dropped {counted(count, 'dead letter')}.", dropped=count)


@params.dir_command(
    "stowq dead edit data/jobs 17",
    'stowq dead edit data/jobs 17 --value \'{"resize": "17.png"}\'',
    "stowq dead edit data/streams 4 --stream github --file fixed.json",
)
@click.argument("position", type=params.POSITION)
@click.option("--value", metavar="TEXT", help="The new value, in place of an editor.")
@click.option("--file", type=click.File("rb"), help="Read the new value from here; - is the input.")
@params.scope_options
@params.json_option
def edit(
    scope: Scope, position: int, value: str | None, file: BinaryIO | None, as_json: bool
) -> None:
    """Change a dead letter's value in $EDITOR, and deliver it again.

    The value is written as JSON, unless the message is bytes: those are taken as they are.
    """
    if value is not None and file is not None:
        raise click.UsageError("choose one of --value and --file")
    with scope:
        found = letters.find(scope.groups(), position)
        letters.check_editable(found)
        if file is not None:
            letters.replace(found, file.read())
        elif value is not None:
            letters.replace(found, value.encode(errors="surrogateescape"))
        else:
            _edit_in_editor(found)
    report(as_json, f"Changed dead letter {position}, and retried it.", edited=position)


def _edit_in_editor(found: Letter) -> None:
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
            return letters.replace(found, body)
        except ValueError as error:
            question = f"{visible(str(error))}. Edit it again?"
            if not sys.stdin.isatty() or not click.confirm(question, default=True, err=True):
                raise


@click.group(
    commands=[list_, show, retry, edit, drop],
    epilog="""\b
Examples:
  stowq dead list data/jobs
  stowq dead show data/jobs 17
  stowq dead retry data/jobs --error TimeoutError --since 2h""",
)
def dead() -> None:
    """List, show, retry, edit and drop dead letters."""
