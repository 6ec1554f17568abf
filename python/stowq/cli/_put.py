"""`stowq put`."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

import stowq
from stowq import Error, Item, TooLarge
from stowq._admin.payloads import CODECS, parse_json_line
from stowq._admin.selection import check_item
from stowq._admin.store import Store, kind_at, listed, open_queue
from stowq._admin.text import counted, parse_deadline
from stowq._admin.transfer import MAX_LINE, BadLine, Line, read_lines
from stowq._errors import Unsupported
from stowq._os.pipes import discard_stdout, is_file
from stowq.cli import _parameters as params
from stowq.cli._terminal import note, say
from stowq.streams import _catalog
from stowq.streams._settings import ORDERED_KEY

T = TypeVar("T")

# A pipe that never pauses is stored in parts: bounded memory, and a bounded wait for the disk.
_PART_BYTES = 16 * 2**20
_PART_ITEMS = 100_000
_PART_SECONDS = 5


class _Input(NamedTuple):
    number: int
    item: Item[Any]
    size: int


class _Destination(NamedTuple):
    """`store` takes items and a timeout, and stores all or none where the back end can."""

    store: Callable[[Sequence[Item[Any]], float | None], Sequence[object]]
    max_item_bytes: int | None


def _as_headers(ctx: click.Context, param: click.Parameter, pairs: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair[1:]]:
        raise click.BadParameter(f"{wrong[0]!r} is not NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


@params.dir_command(
    "stowq put data/jobs 17.png 18.png",
    'stowq put data/jobs --json \'{"resize": "17.png"}\' --key user-4 --delay 5m',
    "stowq put data/jobs 17.png --priority 10 --tenant acme --expires 1h",
    "find uploads -type f | stowq put data/jobs",
    "stowq put data/jobs --bytes < photo.jpg",
)
@click.argument("values", nargs=-1, metavar="[VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Parse each value or line as JSON.")
@click.option("--bytes", "as_bytes", is_flag=True, help="Store all of the input as one message.")
@click.option(
    "--strip/--no-strip",
    default=None,
    help="Remove spaces around each line, or keep them. [default: keep, and say so]",
)
@click.option("--key", help="Deliver in order with the other messages of this key.")
@click.option(
    "--header",
    "headers",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_as_headers,
    help="Add one.",
)
@params.duration_option("--delay", help="Deliver after this long.")
@click.option(
    "--priority", type=click.IntRange(-100, 100), default=0, metavar="N", help="Higher goes first."
)
@click.option(
    "--tenant",
    metavar="NAME",
    callback=params.parsed_by(lambda text: Item(None, tenant=text).tenant),
    help="Take turns with other tenants.",
)
@click.option(
    "--expires",
    metavar="WHEN",
    callback=params.parsed_by(parse_deadline),
    help="Never deliver after this long, or after this time.",
)
@click.option("--dedup-id", metavar="ID", help="Store the one VALUE only if this id is new.")
@click.option("--positions", is_flag=True, help="Print each position once it is on disk.")
@params.queue_option
@params.encoding_option
@params.timeout_option
def put(
    location: str,
    values: tuple[str, ...],
    as_json: bool,
    as_bytes: bool,
    strip: bool | None,
    key: str | None,
    headers: dict[str, str],
    delay: float | None,
    priority: int,
    tenant: str | None,
    expires: float | datetime | None,
    dedup_id: str | None,
    positions: bool,
    queue_name: str | None,
    encoding: str,
    timeout: float | None,
) -> None:
    """Store each VALUE, or each line of standard input, making the queue if there is none.

    Blank lines are skipped. A file is checked whole before any of it is stored. A pipe is stored
    whenever its writer pauses, and an error says how far that got.
    """
    if as_bytes and (as_json or values):
        raise click.UsageError("--bytes reads standard input, and takes no VALUE or --json")
    if dedup_id is not None and len(values) != 1 and not as_bytes:
        raise click.UsageError("--dedup-id names one message: give one VALUE, or --bytes")
    # A relay sends the stored bytes as they are.
    verbatim = (kind := kind_at(location)) == "streams"
    if verbatim:
        key = _ordering_key(location, queue_name) or key
    if verbatim and not as_bytes:
        content_type = "application/json" if as_json else "text/plain; charset=utf-8"
        headers = {"content-type": content_type} | {k.lower(): v for k, v in headers.items()}

    item_of = partial(
        Item,
        key=key,
        headers=headers or None,
        delay=delay,
        dedup_id=dedup_id,
        priority=priority,
        tenant=tenant,
        expires=expires,
    )
    if kind and (priority or tenant or expires is not None):
        with Store(location) as store:
            check_item(store, item_of(None))

    def made(number: int, value: Any) -> _Input:
        return _Input(number, item_of(value), len(CODECS["msgpack"].encode(value)[1]))

    tell_of_spaces = strip is None and not as_json and not values

    def parsed(line: Line) -> _Input:
        nonlocal tell_of_spaces
        if strip:
            line = Line(line.number, line.text.strip())
        elif tell_of_spaces and line.text != line.text.strip():
            tell_of_spaces = False
            note(f"Line {line.number} has spaces around it, which are kept: --strip removes them.")
        try:
            value = parse_json_line(line.text) if as_json else line.text
            return made(line.number, line.text.encode() if verbatim else value)
        except ValueError as error:
            raise BadLine(line.number, error) from None

    noun = "value" if values or as_bytes else "line"
    writer = _Writer(timeout, print_positions=positions)
    try:
        largest = None
        parts: Iterator[list[_Input]]
        if as_bytes:
            parts = iter([[made(1, _all_input())]])
        elif values:
            parts = iter([[parsed(Line(*each)) for each in enumerate(values, start=1)]])
        else:
            largest = _check_file(encoding, parsed)
            parts = _parts(read_lines(sys.stdin.fileno(), encoding), parsed)
        # Read before the queue is made, so that bad input leaves no directory behind.
        first = next(parts)
        with _destination(location, queue_name) as target:
            _check_size(target, largest)
            for part in chain([first], parts):
                _check_size(target, max(part, key=lambda each: each.size, default=None))
                writer.store(target, part)
    except BadLine as error:
        reason = f"{noun} {error.number}: {error.reason}"
        raise click.ClickException(f"{reason}. {writer.outcome(noun)}") from None
    except Error as error:
        if not writer.count:
            raise
        raise click.ClickException(f"{error}. {writer.outcome(noun)}") from None
    if sys.stderr.isatty():
        note(f"Stored {counted(writer.count, 'message')}.")


@dataclass
class _Writer:
    """Stores parts, and knows exactly how far it has got."""

    timeout: float | None
    print_positions: bool
    count: int = 0
    last_number: int = 0

    def store(self, target: _Destination, part: list[_Input]) -> None:
        if not part:
            return
        try:
            positions = target.store([each.item for each in part], self.timeout)
        except TooLarge:
            if len(part) == 1:
                raise
            # More than the queue's limits take at once.
            self.store(target, part[: len(part) // 2])
            self.store(target, part[len(part) // 2 :])
            return
        self.count += len(part)
        self.last_number = part[-1].number
        if self.print_positions:
            try:
                say("\n".join(map(str, positions)))
            except BrokenPipeError:
                # Ending quietly here would look as if the rest had been stored.
                discard_stdout()

    def outcome(self, noun: str) -> str:
        if not self.count:
            return "Nothing was stored."
        return f"Stored {counted(self.count, 'message')}, up to {noun} {self.last_number}."


def _all_input() -> bytes:
    body = sys.stdin.buffer.read(MAX_LINE + 1)
    if len(body) > MAX_LINE:
        raise BadLine(1, f"larger than the limit of {MAX_LINE // 2**20} MiB")
    return body


def _check_file(encoding: str, parsed: Callable[[Line], _Input]) -> _Input | None:
    """If the input is a file, read it through and rewind. Returns its largest message."""
    descriptor = sys.stdin.fileno()
    if not is_file(descriptor):
        return None
    start = os.lseek(descriptor, 0, os.SEEK_CUR)
    inputs = (parsed(line) for line in read_lines(descriptor, encoding) if line)
    largest = max(inputs, key=lambda each: each.size, default=None)
    os.lseek(descriptor, start, os.SEEK_SET)
    return largest


def _check_size(target: _Destination, largest: _Input | None) -> None:
    limit = target.max_item_bytes
    if largest and limit is not None and largest.size > limit:
        raise BadLine(largest.number, f"larger than the queue's max_item_bytes of {limit:,}")


def _parts(
    lines: Iterable[Line | None], parsed: Callable[[Line], _Input]
) -> Iterator[list[_Input]]:
    part: list[_Input] = []
    size, deadline = 0, 0.0
    for line in lines:
        if line:
            if not part:
                deadline = time.monotonic() + _PART_SECONDS
            part.append(parsed(line))
            size += part[-1].size
        full = size >= _PART_BYTES or len(part) >= _PART_ITEMS
        if part and (line is None or full or time.monotonic() > deadline):
            yield part
            part, size = [], 0
    yield part


def _ordering_key(location: str, name: str | None) -> str | None:
    """The key that every message of the stream `name` has, if it is an ordered one."""
    with Store(location) as store:
        stream = _catalog.read(Path(store.location)).streams.get(store.one_name(name))
    return ORDERED_KEY if stream and stream.ordering_required else None


@contextmanager
def _destination(location: str, name: str | None) -> Iterator[_Destination]:
    """The place that `location` and the optional queue, topic or stream `name` mean."""
    if not name and kind_at(location) is None:
        opened = open_queue(location)
    else:
        with Store(location) as store:
            if store.kind == "tasks":
                raise Unsupported(
                    f"{store.shown} holds jobs, which only their task's `enqueue` can make"
                )
            if store.kind == "bus" and "/" not in (name or ""):
                with _topic(store, name) as found:
                    yield found
                return
            if store.topics.get((name or "").partition("/")[0], {}).get("compact"):
                raise ValueError(
                    "a compacted topic places each event by its key: name the whole topic"
                )
            opened = store.open(store.one_name(name))
    with opened as queue:
        yield _Destination(partial(_store, queue.enqueue_many), queue.options["max_item_bytes"])


@contextmanager
def _topic(store: Store, name: str | None) -> Iterator[_Destination]:
    partitions = store.names(name)
    topics = {partition.rpartition("/")[0] for partition in partitions}
    if len(topics) != 1:
        raise ValueError(f"choose a topic with --topic; {store.shown} has {listed(sorted(topics))}")
    with stowq.Bus(store.location, create=False) as bus:
        topic = bus.topic(topics.pop(), create=False)

        def publish(items: Sequence[Item[Any]], timeout: float | None) -> list[str]:
            if topic.options.compact and items[0].key is None:
                raise ValueError(f"the topic {topic.name!r} is compacted, so it needs --key")
            receipts = _store(topic.publish_many, items, timeout)
            return [f"{each.partition}:{each.offset}" for each in receipts]

        yield _Destination(publish, store.queue(partitions[0]).options["max_item_bytes"])


def _store(many: Callable[..., T], items: Sequence[Item[Any]], timeout: float | None) -> T:
    try:
        return many(items, timeout=timeout)
    except Unsupported:
        # A server cannot store every batch atomically.
        return many(items, atomic=False, timeout=timeout)
