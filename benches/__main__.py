"""The benchmark's command."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

import click

from benches import rows
from benches.harness import machine, publishing, tables
from benches.harness.row import Suite
from benches.harness.runner import Settings, run_row

QUICK_SCALE = 0.1
ROUNDS = 5


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1)
@click.option("--list", "list_rows", is_flag=True, help="List the rows, and run none.")
@click.option("--quick", is_flag=True, help="One round of a tenth of the work.")
@click.option("--rounds", type=click.IntRange(1), help=f"[default: {ROUNDS}]")
@click.option("--only", multiple=True, metavar="CONTENDER", help="Run only these contenders.")
@click.option(
    "--directory",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    default="/var/tmp",  # Unlike /tmp, it is on a disk.
    show_default=True,
    help="A directory on the disk to measure.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write results.json, results.md and results.svg here.",
)
@click.option("--publish", is_flag=True, help="Put the figures into the docs and the README.")
@click.option(
    "--publish-from",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run nothing, and publish this results.json.",
)
def main(
    names: tuple[str, ...],
    list_rows: bool,
    quick: bool,
    rounds: int | None,
    only: tuple[str, ...],
    directory: Path,
    out: Path | None,
    publish: bool,
    publish_from: Path | None,
) -> None:
    """Run the rows NAMES, or the suites "main" (the default), "growth" or "endurance".

    `3` is row 3 with its variants, and `3.` is row 3 alone. The exit status is 1 if a contender
    fails or loses a message. A missed target is only reported.
    """
    failed = not rows.load()
    if failed and (publish or publish_from):
        raise click.ClickException("a module of rows is broken, so its figures would be dropped")
    if publish_from:
        saved = json.loads(publish_from.read_text())
        _require_full(saved)
        publishing.publish(saved)
        return
    if list_rows:
        lines = [[row.id, row.suite, row.title] for row in rows.select(names or get_args(Suite))]
        click.echo(tables.table(["Row", "Suite", "Work"], lines))
        return
    settings = Settings(
        rounds or (1 if quick else ROUNDS), QUICK_SCALE if quick else 1, directory, only
    )
    results: list[tables.Result] = []
    run = {
        "date": datetime.now(UTC).date().isoformat(),
        "rounds": settings.rounds,
        "quick": quick,
        "only": only,
        "machine": machine.describe(directory),
        "rows": results,
    }
    if publish:
        _require_full(run)
    code = machine.describe_code()
    for row in rows.select(names or ("main",)):
        result = run_row(row, settings) | {"code": code}
        if not result["contenders"]:
            continue
        results.append(result)
        click.echo(f"{tables.row_section(result)}\n\n({result['seconds']} s)\n")
        for contender in result["contenders"]:
            if contender["error"]:
                failed = True
                click.echo(f"{contender['name']} failed:\n{contender['error']}", err=True)
        if out:  # After every row, so that an interrupted run keeps what it has.
            out.mkdir(parents=True, exist_ok=True)
            (out / "results.json").write_text(json.dumps(run, indent=1) + "\n")
    click.echo(tables.targets(results))
    if out and results:
        from benches.harness import charts  # Late, or every trial would be forked with it.

        sections = [tables.machine(run), tables.targets(results), tables.row_sections(results)]
        (out / "results.md").write_text("\n\n".join(sections) + "\n")
        charts.draw(results, out / "results.svg")
    if publish:
        publishing.publish(run)
    sys.exit(failed)


def _require_full(run: tables.Result) -> None:
    if run["quick"] or run.get("only") or run["rounds"] < ROUNDS:
        raise click.UsageError(f"publishing needs every contender and {ROUNDS} full rounds or more")


if __name__ == "__main__":
    main()
