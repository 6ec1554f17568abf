"""The arguments that say which dead letters are meant."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import click

from stowq._admin import dead as letters
from stowq._admin.dead import Dead, Filter
from stowq._admin.store import Store
from stowq.cli._parameters import (
    as_moment,
    group_option,
    json_option,
    location_argument,
    positions_argument,
    queue_option,
)
from stowq.cli._terminal import (
    note,
)

all_option = click.option("--all", "everything", is_flag=True, help="Every dead letter.")


@dataclass(frozen=True)
class Choice:
    """The dead letters that the arguments describe."""

    store: Store
    queue_name: str | None
    group: str | None
    positions: tuple[int, ...]
    filter: Filter

    def __iter__(self) -> Iterator[Dead]:
        lanes = self.store.lanes(self.queue_name, self.group)
        if self.positions:
            found = (letters.find(self.store, lanes, each) for each in sorted(set(self.positions)))
            return filter(self.filter.admits, found)
        return filter(self.filter.admits, letters.scan(self.store, lanes))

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


def _not_blank(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    # An unset shell variable must not come to mean every dead letter.
    if text is not None and not text.strip():
        raise click.BadParameter("it is empty")
    return text


def choosing(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the arguments that choose dead letters, as one `Choice`."""

    @location_argument
    @positions_argument
    @click.option(
        "--error", metavar="TEXT", callback=_not_blank, help="Only if the last error has this text."
    )
    @click.option("--task", metavar="NAME", callback=_not_blank, help="Only this task's jobs.")
    @click.option("--cause", metavar="ID", callback=_not_blank, help="Only this cause of the list.")
    @click.option(
        "--since", metavar="TIME", callback=as_moment, help="Only if dead since, such as 2h."
    )
    @click.option("--until", metavar="TIME", callback=as_moment, help="Only if dead by then.")
    @queue_option
    @group_option
    @json_option
    @functools.wraps(command)
    def wrapper(
        location: str,
        positions: tuple[int, ...],
        error: str | None,
        task: str | None,
        cause: str | None,
        since: datetime | None,
        until: datetime | None,
        queue_name: str | None,
        group: str | None,
        **others: Any,
    ) -> None:
        with Store(location) as store:
            wanted = Filter(error, task, cause, since, until)
            command(Choice(store, queue_name, group, positions, wanted), **others)

    return wrapper
