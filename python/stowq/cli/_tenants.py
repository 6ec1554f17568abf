"""`stowq tenants`."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import click

from stowq._admin import selection
from stowq._admin.store import Group
from stowq._admin.text import counted, duration_text, shortened, visible
from stowq._units import rate as parse_rate
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import looking, print_json, print_rows, say

_LISTED = 50
_NAME_WIDTH = 100


def _rate(text: str) -> list[str | None]:
    # In a list, to tell "none" from an option that was left out.
    if text.lower() == "none":
        return [None]
    parse_rate("it", text)
    return [text]


def _concurrency(text: str) -> list[int | None]:
    if text.lower() == "none":
        return [None]
    if not text.isdecimal() or not int(text):
        raise ValueError(f"{text!r} is not a whole number above 0, or none")
    return [int(text)]


@params.dir_command(
    "stowq tenants data/jobs",
    "stowq tenants data/jobs --rate 5/s --concurrency 2",
    "stowq tenants data/jobs --rate none",
)
@click.option(
    "--rate",
    metavar="RATE",
    callback=params.parsed_by(_rate),
    help="Set the most deliveries to each tenant, such as 5/s.",
)
@click.option(
    "--concurrency",
    metavar="N",
    callback=params.parsed_by(_concurrency),
    help="Set the most messages that each tenant may have held.",
)
@params.count_option(help=f"How many tenants. [default: {_LISTED}, or all with --json]")
@params.json_option
@params.scope_options
def tenants(scope: Scope, count: int | None, as_json: bool, **limits: list[Any] | None) -> None:
    """Show the limits for each tenant, and the tenants with the largest backlogs.

    A limit that is given is stored first, for one group, and "none" lifts it. The other stays.
    """
    changes = {name: given[0] for name, given in limits.items() if given}
    with nullcontext() if changes else looking(), scope as store:
        selection.check_has_tenants(store)
        groups = [scope.one_group()] if changes else scope.groups()
        for group in groups:
            with group.if_available():
                counts = selection.tenants(group)
                if changes:
                    new = asdict(selection.tenant_limits(group)) | changes
                    group.queue.limit_tenants(**new, group=group.name)
                stored = asdict(selection.tenant_limits(group))
                if as_json:
                    print_json(group.fields() | stored | {"tenants": counts[:count]})
                else:
                    if group is not groups[0]:
                        say()
                    _show(group, stored, counts, _LISTED if count is None else count)


def _show(group: Group, limits: dict[str, Any], counts: list[dict[str, Any]], most: int) -> None:
    each = ", ".join(f"{name} {limit}" for name, limit in limits.items() if limit is not None)
    limited = f"each limited to {each}" if each else "no limits"
    say(f"{visible(group.label)}: {counted(len(counts), 'tenant')}, {limited}")
    rows = [
        {
            "tenant": shortened(each["tenant"] or "-", _NAME_WIDTH),
            "ready": each["ready"],
            "delayed": each["delayed"],
            "in flight": each["in_flight"],
            "oldest": duration_text(each["oldest_age"]),
        }
        for each in counts[:most]
    ]
    if rows:
        print_rows(rows)
    if len(counts) > most:
        say(f"and {len(counts) - most:,} more: --count lists them")
