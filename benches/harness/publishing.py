"""Keeps the published run, and writes its figures into the pages that show them.

A page has `<!-- figures: NAME -->` and `<!-- end of figures -->` around each generated part.
"""

import json
import re
from collections.abc import Container
from pathlib import Path

from benches.harness import summary, tables
from benches.harness.row import ROWS, row_order
from benches.harness.tables import Result

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benches" / "results.json"
CHART = ROOT / "docs" / "images" / "benchmark.svg"
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "benches" / "RESULTS.md")

_HEADLINE_ROWS = ("1", "2", "3", "5", "6", "7", "17")
_CHART_ROWS = (*_HEADLINE_ROWS, "18")
_QUEUE_ROWS = ("1", "2", "3", "4", "5", "6", "7", "8", "9-loop", "10-memory")
_TASK_ROW_NUMBERS = (11, 17, 18, 23, 24, 25)
_NETWORK_ROWS = ("12", "13", "14a", "14b", "14c")
_GROWTH_ROWS = ("growth-backlog", "growth-partitions-keyed", "growth-producers", "growth-workers")
_PART = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)


def merged(published: Result | None, run: Result) -> Result:
    """`run`, with the published rows that it did not repeat, if they are of the same machine."""
    same_machine = published and _hardware(published) == _hardware(run)
    kept = published["rows"] if published and same_machine else []
    rows = {row["id"]: row for row in [*kept, *run["rows"]]}
    return run | {"rows": [rows[row_id] for row_id in sorted(rows, key=row_order)]}


def publish(run: Result) -> None:
    """A row in which someone failed is left out, and so is an earlier one that no longer exists."""
    from benches.harness import charts  # Late, or every trial would be forked with it.

    published = json.loads(RESULTS.read_text())
    run = merged(
        published | {"rows": _among(published, ROWS)},
        run | {"rows": list(filter(_is_whole, run["rows"]))},
    )
    RESULTS.write_text(json.dumps(run, indent=1) + "\n")
    for page in PAGES:
        text = page.read_text()
        if (written := with_figures(text, run)) != text:
            page.write_text(written)
    charts.draw(_among(run, _CHART_ROWS), CHART)


def with_figures(page: str, run: Result) -> str:
    """`page` with its generated parts written again."""
    main = [row for row in run["rows"] if row["suite"] == "main"]
    races = [row for row in main if row["id"][0].isdigit()]
    tasks = [row for row in races if row_order(row["id"])[0] in _TASK_ROW_NUMBERS]
    growth = [row for row in run["rows"] if row["suite"] != "main"]
    parts = {
        "code": summary.code(run),
        "machine": tables.machine(run),
        "headline": summary.headline(_among(run, _HEADLINE_ROWS)),
        "queues": summary.against_peers(_among(run, _QUEUE_ROWS)),
        "tasks": summary.against_peers(tasks),
        "network": summary.against_limits(_among(run, _NETWORK_ROWS)),
        "ranges": summary.growth(_among(run, _GROWTH_ROWS)),
        "losses": summary.losses(races),
        "targets": tables.targets(races),
        "rows": tables.row_sections(races),
        "pure": summary.against(races, "stowq.pure"),
        "syncs": tables.row_sections(row for row in main if row not in races),
        "growth": "\n\n".join([tables.targets(growth), tables.row_sections(growth)]),
    }
    return _PART.sub(lambda part: f"{part[1]}\n{parts[part[2]].strip()}\n\n{part[3]}", page)


def _among(run: Result, ids: Container[str]) -> list[Result]:
    return [row for row in run["rows"] if row["id"] in ids]


def _is_whole(row: Result) -> bool:
    return not any(contender["error"] for contender in row["contenders"])


def _hardware(run: Result) -> Result:
    return {name: value for name, value in run["machine"].items() if name != "versions"}
