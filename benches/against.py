"""The command that races the installed stowq against the wheel of another commit."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import click

from benches import rows
from benches.harness import tables
from benches.harness.row import ROWS, Row
from benches.harness.runner import Settings, run_row

FLOOR = 0.95
# These need only meet their targets: the promised time for a rebalance, and a share of nats-py's.
EXEMPT = ("10-rebalance", "14a")
_TURN = "import sys, benches.against; benches.against.print_turn(*sys.argv[1:])"


class _FailedOnWheel(click.ClickException):
    pass


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("wheel", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--rounds", type=click.IntRange(1), default=9, show_default=True)
@click.option(
    "--directory",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    default="/var/tmp",
    show_default=True,
    help="A directory on the disk to measure.",
)
def main(wheel: Path, names: tuple[str, ...], rounds: int, directory: Path) -> None:
    """Run stowq's part of the rows NAMES, or of every numbered row, here and on WHEEL in turn.

    The exit status is 1 if a row fails here, or one of NAMES fails on WHEEL, which may be too old
    for the others. A row that has become slower is only reported.
    """
    loaded = rows.load()
    chosen = rows.select(names or ("main",))
    lines = []
    with tempfile.TemporaryDirectory() as unpacked:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(unpacked)
        compileall.compile_dir(unpacked, quiet=1)  # As an installer does.
        for row in (each for each in chosen if names or each.id[0].isdigit()):
            ours: list[float] = []
            theirs: list[float] = []
            sides = [(ours, ""), (theirs, unpacked)]
            try:
                for _ in range(rounds):
                    sides.reverse()  # Neither always runs first.
                    for figures, packages in sides:
                        figures.append(_turn(row, directory, packages))
                lines.append(summary(row, ours, theirs))
            except _FailedOnWheel:
                if names:
                    raise
                lines.append([row.id, row.unit, *[""] * 4, "fails on the wheel"])
            click.echo("  ".join(lines[-1]), err=True)
    header = ["Row", "Unit", "Here", "The wheel", "Times as fast", "Lowest to highest", "Verdict"]
    click.echo(tables.table(header, lines, right=(2, 3, 4, 5)))
    sys.exit(not loaded)


def summary(row: Row, ours: Sequence[float], theirs: Sequence[float]) -> list[str]:
    """A line of the table. Ratios are taken within a round, which cancels the machine's drift."""
    ratios = [a / b if row.higher_is_better else b / a for a, b in zip(ours, theirs, strict=True)]
    shortfall = "slower, but exempt" if row.id in EXEMPT else "**slower**"
    return [
        row.id,
        row.unit,
        *(tables.number(statistics.median(each)) for each in (ours, theirs, ratios)),
        f"{tables.number(min(ratios))} to {tables.number(max(ratios))}",
        "kept" if statistics.median(ratios) >= FLOOR else shortfall,
    ]


def _turn(row: Row, directory: Path, packages: str) -> float:
    """One figure, from a new interpreter that prefers `packages`, as its children do."""
    command = [sys.executable, "-c", _TURN, row.id, str(directory)]
    environment = os.environ | {"PYTHONPATH": packages}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        if packages:
            raise _FailedOnWheel(f"row {row.id} failed on the wheel:\n{done.stderr}")
        raise click.ClickException(f"row {row.id} failed here:\n{done.stderr}")
    return float(done.stdout.splitlines()[-1])


def print_turn(row_id: str, directory: str) -> None:
    rows.load()
    row = ROWS[row_id]
    settings = Settings(1, 1, Path(directory), only=[row.contenders[0].name])
    [result] = run_row(row, settings)["contenders"]
    if result["median"] is None:
        sys.exit(result["error"] or f"not installed: {', '.join(result['missing'])}")
    print(result["median"])


if __name__ == "__main__":
    main()
