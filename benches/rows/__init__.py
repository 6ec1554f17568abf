"""Every module here is imported by the harness, and each `Row` in it registers itself."""

import pkgutil
import traceback
from importlib import import_module

import click

from benches.harness.row import ROWS, Row, row_order


def load() -> bool:
    """Register every row. False if a module is broken; the rows of the others still run."""
    loaded = True
    for module in pkgutil.iter_modules(__path__):
        try:
            import_module(f"{__name__}.{module.name}")
        except Exception:
            traceback.print_exc()
            loaded = False
    return loaded


def select(names: tuple[str, ...]) -> list[Row]:
    chosen = set()
    for name in names:
        matches = {row.id for row in ROWS.values() if row.is_named(name)}
        if not matches:
            raise click.UsageError(f"no row or suite is named {name!r}; see --list")
        chosen |= matches
    return [ROWS[row_id] for row_id in sorted(chosen, key=row_order)]
