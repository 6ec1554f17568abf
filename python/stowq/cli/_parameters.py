"""Arguments and options that several commands take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from stowq._admin.text import parse_duration, parse_moment


def parsed_by(
    parse: Callable[[str], object],
) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A parameter's callback that turns a `ValueError` of `parse` into a usage error."""

    def callback(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return name


as_duration = parsed_by(parse_duration)
as_moment = parsed_by(parse_moment)

# Not checked by click, since it may be a URL. The type gives it a directory's completion.
location_argument = click.argument("location", metavar="DIR", type=click.Path(readable=False))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
queue_option = click.option(
    "--queue",
    "--topic",
    "--stream",
    "-q",
    "queue_name",
    metavar="NAME",
    help="Only this task queue, topic, TOPIC/PARTITION or stream.",
)
group_option = click.option("--group", "-g", "group_name", metavar="NAME", help="Only this group.")
encoding_option = click.option(
    "--encoding",
    default="utf-8",
    show_default=True,
    metavar="NAME",
    callback=parsed_by(_text_encoding),
    help="The input's text encoding.",
)
timeout_option = click.option(
    "--timeout",
    metavar="DURATION",
    callback=as_duration,
    help="Give up if a full queue has no room after this long.",
)
POSITION = click.IntRange(0, 2**63 - 1)
positions_argument = click.argument("positions", nargs=-1, type=POSITION, metavar="[POSITION]...")
