"""`stowq verify`, `repair` and `backup`."""

from collections.abc import Sequence
from pathlib import Path

import click

from stowq import DiskFull
from stowq._admin import backups, integrity
from stowq._admin.integrity import Damage, RepairReport
from stowq._admin.text import counted, size_text, visible
from stowq._os.commands import quote
from stowq.cli import _parameters as params
from stowq.cli._terminal import PROBLEM_FOUND, print_json, print_rows, progress_bar, report, say


@params.dir_command("stowq verify data/jobs", "stowq verify /backups/jobs --json | jq .damage")
@params.json_option
def verify(location: str, as_json: bool) -> None:
    """Read every file, and name each damaged one with its offset and positions.

    It changes nothing, and is safe beside live workers. It exits with 3 if it finds damage.
    """
    with progress_bar("Verifying") as on_progress:
        found = integrity.verify(location, on_progress)
    read = (
        f"{counted(found.messages, 'message')} in {counted(found.files, 'file')}, "
        f"{size_text(found.bytes)}"
    )
    if as_json:
        print_json({"ok": not found.damage, **vars(found)})
    elif found.damage:
        _print_damage(found.damage)
        say(f"\nDamaged in {counted(len(found.damage), 'place')}. Read {read}.")
        say(f"Stop all that uses it, then run: {_command('repair', location)}")
    else:
        say(f"No damage in {read}.")
    if found.damage:
        raise click.exceptions.Exit(PROBLEM_FOUND)


def _command(name: str, location: str) -> str:
    return f"stowq {name} {visible(quote(location))}"


def _print_damage(damage: Sequence[Damage]) -> None:
    print_rows(
        [
            {
                "file": each.file,
                "offset": each.offset,
                "positions": _span(each.first, each.end),
                "reason": each.reason,
            }
            for each in damage
        ]
    )


def _span(first: int | None, end: int | None) -> str | None:
    if first is None or end is None:
        return None if first is None else f"from {first}"
    return str(first) if end <= first + 1 else f"{first} to {end - 1}"


@params.dir_command(
    "stowq repair data/jobs", "stowq repair data/tasks --aside /mnt/spare/damaged --json"
)
@click.option(
    "--aside",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the damaged originals go. [default: DIR/damaged/TIME]",
)
@click.option("--yes", "-y", is_flag=True, expose_value=False, help="Allowed; repair never asks.")
@params.json_option
def repair(location: str, aside: Path | None, as_json: bool) -> None:
    """Keep the damaged files aside, save all that can be saved, and say what is gone.

    Stop everything that uses the directory first. It exits with 3 if damage remains.
    """
    done = RepairReport()
    try:
        with progress_bar("Repairing") as on_progress:
            integrity.repair(location, aside, done, on_progress)
    except BaseException as error:
        # What earlier queues have lost would be told by no second run.
        if done.damage:
            _tell(done, as_json, finished=False)
        if isinstance(error, DiskFull):
            raise DiskFull(f"{error}. Make room, or name a new --aside on another disk") from error
        raise
    _tell(done, as_json, finished=True)
    if done.remaining:
        raise click.exceptions.Exit(PROBLEM_FOUND)


def _tell(done: RepairReport, as_json: bool, *, finished: bool) -> None:
    if as_json:
        print_json({"ok": finished and not done.remaining, **vars(done)})
        return
    if not done.damage:
        say("No damage, so nothing was changed.")
        return
    _print_damage(done.damage)
    say()
    for loss in done.lost:
        place = f" of {visible(loss.queue)}" if loss.queue else ""
        noun = "position" if loss.end == loss.first + 1 else "positions"
        say(f"Gone: {noun} {_span(loss.first, loss.end)}{place}.")
    for text in done.notes:
        say(visible(text))
    if finished:
        say(f"Kept {counted(done.messages, 'message')}.")
    if done.kept_aside:
        say(f"The damaged originals are in {visible(str(done.aside))}.")
    for each in done.remaining:
        say(f"Not repaired: {visible(each.reason)}.")


@params.dir_command(
    "stowq backup data/jobs /backups/jobs-$(date +%F)",
    "stowq backup data/tasks /backups/tasks --json",
)
@click.argument("destination", metavar="DEST", type=click.Path(path_type=Path))
@params.json_option
def backup(location: str, destination: Path, as_json: bool) -> None:
    """Copy the directory to DEST, which is new or empty, while its writers go on.

    The copy has all that was confirmed before the command began, and is used as it is.
    It is then verified. If it has damage it is kept, and the command exits with 3.
    """
    with progress_bar("Copying") as on_progress:
        files, size = backups.backup(location, destination, on_progress)
    with progress_bar("Verifying") as on_progress:
        damage = integrity.verify(str(destination), on_progress).damage
    text = f"Copied {counted(files, 'file')}, {size_text(size)}, to {visible(str(destination))}."
    report(as_json, text, destination=destination, files=files, bytes=size, damage=damage)
    if damage:
        if not as_json:
            _print_damage(damage)
            say("\nThe copy is damaged: keep the older ones.")
            say(f"To check the original, run: {_command('verify', location)}")
        raise click.exceptions.Exit(PROBLEM_FOUND)
