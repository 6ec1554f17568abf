"""The arguments and options that several commands take, and the examples in their help."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from inspect import signature
from typing import Any, TypeAlias, get_args

import click

from stowq._admin.browse import State
from stowq._admin.store import Group, Store
from stowq._admin.text import parse_duration

Handler: TypeAlias = Callable[..., None]


def examples(*lines: str) -> str:
    """The end of a command's help."""
    return "\n  ".join(["\b\nExamples:", *lines])


def dir_command(*example_lines: str) -> Callable[[Handler], click.Command]:
    """`click.command` whose first argument is DIR. Add "_" to a name that Python has taken."""

    def decorate(handler: Handler) -> click.Command:
        name = handler.__name__.removesuffix("_").replace("_", "-")
        return click.command(name, epilog=examples(*example_lines))(location_argument(handler))

    return decorate


def gathered(name: str, kind: type) -> Callable[[Handler], Handler]:
    """Give a handler one `kind`, as `name`, in place of the parameters that are its fields."""

    def decorate(handler: Handler) -> Handler:
        @wraps(handler)
        def gathering(**given: Any) -> None:
            fields = {field: given.pop(field) for field in signature(kind).parameters}
            handler(**given, **{name: kind(**fields)})

        return gathering

    return decorate


@dataclass
class Scope:
    """What DIR, --queue and --group name. Its `store` is open inside a `with` block."""

    location: str
    queue_name: str | None
    group_name: str | None

    def __enter__(self) -> Store:
        self.store = Store(self.location)
        return self.store

    def __exit__(self, *exc_info: object) -> None:
        self.store.close()

    def groups(self) -> list[Group]:
        return self.store.groups(self.queue_name, self.group_name)

    def groups_of_one_name(self) -> list[Group]:
        return self.store.groups_of_one_name(self.queue_name, self.group_name)

    def one_group(self) -> Group:
        return self.store.one_group(self.queue_name, self.group_name)


def scope_options(handler: Handler) -> Handler:
    """Add --queue and --group, which `handler` gets with DIR as its `scope`."""
    return queue_option(group_option(help="Only this group.")(gathered("scope", Scope)(handler)))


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


def not_blank(text: str) -> str:
    """For a filter, since an unset shell variable must not come to mean everything."""
    if not text.strip():
        raise ValueError("it is empty")
    return text


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding") from None
    return name


# These leave the help, and more, to the command.
number_option = partial(click.option, type=click.IntRange(0), metavar="N")
duration_option = partial(click.option, metavar="DURATION", callback=parsed_by(parse_duration))
count_option = partial(number_option, "--count", "-n")
group_option = partial(click.option, "--group", "-g", "group_name", metavar="NAME")
state_option = partial(
    click.option, "--state", "states", type=click.Choice(get_args(State)), multiple=True
)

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
host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
)
encoding_option = click.option(
    "--encoding",
    default="utf-8",
    show_default=True,
    metavar="NAME",
    callback=parsed_by(_text_encoding),
    help="The input's text encoding.",
)
timeout_option = duration_option(
    "--timeout", help="Give up if a full queue has no room after this long."
)
POSITION = click.IntRange(0, 2**63 - 1)
positions_argument = click.argument("positions", nargs=-1, type=POSITION, metavar="[POSITION]...")
