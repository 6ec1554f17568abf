"""Lines of input, and messages to JSON Lines and back."""

import codecs
import io
import re
import tempfile
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from heapq import merge
from itertools import groupby
from typing import IO, Any, NamedTuple

import msgspec

from stowq._admin.browse import State, in_states, record_fields, skip_damage, stored
from stowq._admin.growths import end_of_generation, index_of, spans_in_order, topic_of
from stowq._admin.payloads import CODECS, parse_json_line, untagged
from stowq._admin.selection import check_item
from stowq._admin.store import Group, Store
from stowq._backend.bus import Settings
from stowq._backend.location import remote
from stowq._backend.queue import Queue, Record
from stowq._errors import Corrupt, NotFound, Unsupported
from stowq._native import Item
from stowq._os.fork import load
from stowq._os.pipes import read_chunks
from stowq._queue.codec import RAW, TOMBSTONE
from stowq._queue.readers import OnDamage
from stowq.bus import Bus
from stowq.bus._layout import GROWTHS
from stowq.bus._routing import BUILT_IN

# Room for the largest default message in base64, and then some.
MAX_LINE = 256 * 2**20
_GZIP = b"\x1f\x8b\x08"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BODIES = ("value", "text", "base64")
_PART_ITEMS = 1000
_PART_BYTES = 2**20
# An import in parts has about so much of its input in memory. A parsed line takes some room itself.
_BATCH_BYTES, _BYTES_PER_LINE = 8 * 2**20, 500


class Line(NamedTuple):
    number: int
    text: str


class BadLine(ValueError):
    """A line of input that cannot be stored."""

    def __init__(self, number: int, reason: object) -> None:
        super().__init__(f"line {number}: {reason}")
        self.number = number
        self.reason = reason


def read_lines(descriptor: int, encoding: str) -> Iterator[Line | None]:
    """The lines that are not blank, and None each time that the writer pauses."""
    number = 1
    pieces: list[str] = []
    length = 0
    try:
        for chunk in _chunks(descriptor, encoding):
            if chunk is None:
                yield None
                continue
            *ends, rest = chunk.split("\n")
            for end in ends:
                # Files joined with `cat` have byte-order marks in the middle too.
                text = "".join([*pieces, end]).removeprefix("\ufeff")
                if _NOT_TEXT.search(text):
                    raise UnicodeError
                if text.strip():
                    yield Line(number, text)
                number, pieces, length = number + 1, [], 0
            pieces.append(rest)
            length += len(rest)
            if length > MAX_LINE:
                raise BadLine(number, f"longer than the limit of {MAX_LINE // 2**20} MiB")
    except UnicodeError:
        raise BadLine(
            number,
            f"not {encoding} text: name its encoding with --encoding, such as utf-16 or cp1252",
        ) from None


def _chunks(descriptor: int, encoding: str) -> Iterator[str | None]:
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True
    )
    is_first = True
    for data in read_chunks(descriptor):
        if data and is_first and data.startswith(_GZIP):
            raise BadLine(1, "this is gzip, not text: pipe it through zcat")
        is_first = is_first and not data
        yield decoder.decode(data) if data else None
    yield decoder.decode(b"", final=True) + "\n"


def export(
    store: Store,
    names: list[str],
    group_name: str | None,
    states: Sequence[State] | None,
    on_damage: OnDamage,
) -> Iterator[dict[str, Any]]:
    """The lines of the queues `names`, with each key's in their order."""
    for name, start, end, generation in spans_in_order(store, names):
        lines = _export_span(store, name, group_name, states, on_damage, start, end)
        yield from (
            lines if generation is None else (it | {"generation": generation} for it in lines)
        )


def _export_span(
    store: Store,
    name: str,
    group_name: str | None,
    states: Sequence[State] | None,
    on_damage: OnDamage,
    start: int,
    end: int | None,
) -> Iterator[dict[str, Any]]:
    """A line for each message in one of `states` in any group or the one named. None is all stored.

    When a group is deleted meanwhile it goes on without it, and when the queue is, it ends.
    """
    with store.if_available(name):
        queue = store.queue(name)
        end = end_of_generation(store, name) if end is None else end
        while True:
            groups = [
                Group(name, g, store) for g in store.group_names(name) if group_name in (None, g)
            ]
            if groups and states is not None:
                lines = _unsettled(groups, states, start, end, on_damage)
            elif group_name is None and (states is None or "ready" in states):
                lines = (record_fields(name, r) for r in stored(queue, start, end, on_damage))
            else:
                return
            try:
                for fields in lines:
                    yield fields
                    start = fields["position"] + 1
                return
            except NotFound:
                if {group.name for group in groups} <= set(store.group_names(name)):
                    raise


def _unsettled(
    groups: Sequence[Group], states: Sequence[State], start: int, end: int, on_damage: OnDamage
) -> Iterator[dict[str, Any]]:
    """A line for each message of one queue that is in one of `states` in any of its `groups`."""
    name, queue = groups[0].queue_name, groups[0].queue
    # A group's own view has the values that were edited. But it is read state by state, and live
    # workers can move a message past that, so the journal is read beside it.
    first = end if set(states) == {"dead"} else min(map(_first_unsettled, groups))
    with queue.replay(max(start, first)) as replay:
        views = [((s.record, s.state) for s in in_states(group, states, start)) for group in groups]
        journal = ((record, None) for record in skip_damage(replay, on_damage))
        found: Iterable[tuple[Record[Any], str | None]]
        found = merge(*views, journal, key=lambda each: each[0].position)
        for position, same in groupby(found, lambda each: each[0].position):
            if position >= end:
                return
            record, viewed = next(same)
            if state := viewed or _state_among(groups, position, states):
                fields = record_fields(name, record)
                if "damaged" in fields:
                    on_damage(Corrupt(fields["damaged"]))
                else:
                    yield fields | {"state": state} | _attempts(groups, record)


def _attempts(groups: Sequence[Group], record: Record[Any]) -> dict[str, int]:
    """For a message with an expiry, which its first attempt lifts."""
    if record.expires is None:
        return {}
    found = (group.queue._inner.progress(record.position, group.name) for group in groups)
    most = max((each.attempts or len(each.failures) for each in found if each), default=0)
    return {"attempts": most} if most else {}


def _first_unsettled(group: Group) -> int:
    # Asked before and after, for a message that dies or is retried meanwhile.
    before = group.queue._inner.backlog(group.name)[0]
    dead = [letter.position for letter in group.queue._inner.dead_letters(group.name, 0, 1)]
    return min(before, *dead, group.queue._inner.backlog(group.name)[0])


def _state_among(groups: Sequence[Group], position: int, states: Sequence[State]) -> str | None:
    found = (group.queue._inner.progress(position, group.name) for group in groups)
    return next((each.state for each in found if each and each.state in states), None)


class _Fields(msgspec.Struct, forbid_unknown_fields=True):
    value: Any = None
    text: str = ""
    base64: str = ""
    deleted: bool = False
    codec: str | None = None
    key: str | None = None
    headers: dict[str, str] | None = None
    due: datetime | None = None
    dedup_id: str | None = None
    priority: int = 0
    tenant: str | None = None
    expires: datetime | None = None
    queue: str | None = None
    generation: int | None = None
    workflow: dict[str, Any] | None = None


# What the commands print beside a message. It describes the original, and is not imported.
_HISTORY = {"position", "timestamp", "group", "state", "attempt", "attempts", "failures"}
_HISTORY |= {"task", "job", "cause", "error", "pid", "held_since"}


class ImportLine(NamedTuple):
    """A line of an export, encoded and ready to store."""

    number: int
    queue: str | None
    codec: str
    item: Item[bytes]
    workflow: dict[str, Any] | None = None
    is_of_grown_topic: bool = False


def parse_import_line(line: Line) -> ImportLine:
    """Raises `BadLine` unless `line` describes one message."""
    try:
        data = parse_json_line(line.text)
        if isinstance(data, dict) and "damaged" in data:
            raise ValueError("this message's body was lost to damage: delete the line")
        bodies = [name for name in _BODIES if name in data] if isinstance(data, dict) else []
        if isinstance(data, dict) and data.get("deleted") is True:
            bodies = bodies or ["value"]
        if len(bodies) != 1:
            raise ValueError(
                'expected an object with one of "value", "text" and "base64"; '
                "to store each line itself as a value, use `stowq put --json`"
            )
        fields = msgspec.convert({k: v for k, v in data.items() if k not in _HISTORY}, _Fields)
        for name, time in {"due": fields.due, "expires": fields.expires}.items():
            if time is not None and time.tzinfo is None:
                raise ValueError(f'"{name}" has no time zone: end it with Z for UTC')
        # The original had started, and so could not expire. Its copy must not be lost on arrival.
        has_started = data.get("attempts") or data.get("attempt")
        if has_started and fields.expires and fields.expires <= datetime.now(UTC):
            fields.expires = None
        codec, body = _body(bodies[0], fields)
        item = Item(
            body,
            key=fields.key,
            headers=fields.headers,
            delay=fields.due,
            dedup_id=fields.dedup_id,
            priority=fields.priority,
            tenant=fields.tenant,
            expires=fields.expires,
        )
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise BadLine(line.number, error) from None
    is_of_grown_topic = fields.generation is not None
    return ImportLine(line.number, fields.queue, codec, item, fields.workflow, is_of_grown_topic)


class Input:
    """The lines of an import. If it `is_bounded`, all but the first batch wait in a temporary file.

    That is a copy, since a pipe cannot be read again, and a file may change once it is checked.
    """

    def __init__(self, *, is_bounded: bool) -> None:
        self.first: list[ImportLine] = []
        self.count = 0
        self.sources: set[str] = set()
        """The queues that the lines name."""
        self._is_bounded = is_bounded
        self._first_size = 0
        self._file: IO[bytes] | None = None

    def add(self, line: Line) -> None:
        entry = parse_import_line(line)
        self.count += 1
        if entry.queue:
            self.sources.add(entry.queue)
        if self._is_bounded and self._first_size >= _BATCH_BYTES:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(f"{line.number} {line.text}\n".encode())
        else:
            self.first.append(entry)
            self._first_size += len(line.text) + _BYTES_PER_LINE

    def rest(self) -> Iterator[list[ImportLine]]:
        """The batches after `first`."""
        if self._file is None:
            return
        self._file.seek(0)
        batch, size = [], 0
        for kept in self._file:
            number, _, text = kept[:-1].decode().partition(" ")
            batch.append(parse_import_line(Line(int(number), text)))
            if (size := size + len(text) + _BYTES_PER_LINE) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _body(form: str, fields: _Fields) -> tuple[str, bytes]:
    if fields.deleted:
        if fields.key is None or form != "value" or fields.value is not None:
            raise ValueError('a line with "deleted" is a tombstone: it has a "key" and no value')
        return TOMBSTONE, b""
    if form == "value":
        values = CODECS.get(fields.codec or "msgpack")
        if values is None:
            raise ValueError(f'a "value" needs the codec msgpack or json, not {fields.codec!r}')
        return values.encode(untagged(fields.value))
    if form == "text":
        if fields.codec == "msgpack":
            raise ValueError('"text" is for bytes; write a msgpack string as "value"')
        return fields.codec or RAW, fields.text.encode()
    try:
        return fields.codec or RAW, b64decode(fields.base64, validate=True)
    except ValueError as error:
        raise ValueError(f'"base64" is not base64: {error}') from None


def fitted(store: Store, entries: list[ImportLine]) -> list[ImportLine]:
    """`entries` as `store` may take them. Raises `BadLine` for one that it cannot honour."""
    for entry in entries:
        try:
            check_item(store, entry.item)
        except ValueError as error:
            raise BadLine(entry.number, error) from None
    if not store.has_jobs:
        return entries
    # Each gets an id of its own, or a worker would take it for a repeat of the original.
    as_new_job = load("stowq.tasks._store.ids").as_new_job
    return [entry._replace(item=as_new_job(entry.item)) for entry in entries]


def placed(store: Store, wanted: str | None, entries: list[ImportLine]) -> list[ImportLine]:
    """`entries` for a bus, each naming its partition if the topic `wanted`, or its own, is there.

    A line stays in the partition that it names, unless either topic has grown, which moves keys.
    """
    topics = store.topics
    if remote(store.location):
        with Bus(store.location, create=False) as bus:
            topics = bus._catalog.topics()
    found = []
    for entry in entries:
        source = entry.queue or ""
        queue = entry.queue
        if (settings := topics.get(topic := topic_of(wanted or source))) is not None:
            if entry.item.key is None and settings.get("compact"):
                raise BadLine(
                    entry.number, f'the topic {topic!r} is compacted, so it needs a "key"'
                )
            has_moved = entry.is_of_grown_topic or GROWTHS in settings
            if has_moved and "/" not in (wanted or "") and topic_of(source) in ("", topic):
                queue = f"{topic}/{_partition(entry, settings)}"
        found.append(entry._replace(queue=queue))
    return found


def _partition(entry: ImportLine, settings: Settings) -> int:
    count: int = settings["partitions"]
    if (key := entry.item.key) is None or count == 1:
        is_named = (entry.queue or "").partition("/")[2].isdecimal()
        return (index_of(entry.queue or "") if is_named else entry.number) % count
    if (partitioner := BUILT_IN.get(settings["partitioner"])) is None:
        raise BadLine(
            entry.number,
            "adding partitions has moved keys, and the topic has a partitioner of your own: "
            "publish these from Python, or name one partition with --topic",
        )
    return partitioner(key, count)


def prepare(queue: Queue[Any], entries: Sequence[ImportLine]) -> Any:
    """`entries` as one write to `queue`. Raises `BadLine` for one that the queue would refuse."""
    limit = queue.options["max_item_bytes"]
    current = 0

    def items() -> Iterator[tuple[str, Item[bytes]]]:
        nonlocal current
        for entry in entries:
            current = entry.number
            if limit is not None and len(entry.item.value) > limit:
                raise ValueError(f"larger than the queue's max_item_bytes of {limit:,}")
            yield entry.codec, entry.item

    try:
        return queue._inner.prepare_raw(items())
    except (ValueError, TypeError) as error:
        raise BadLine(current, error) from None
    except Unsupported as error:
        if entry := next((each for each in entries if each.item.tenant is not None), None):
            raise BadLine(entry.number, error) from None
        raise


def parts(queue: Queue[Any], entries: Sequence[ImportLine]) -> Iterator[Sequence[ImportLine]]:
    """`entries` in runs that are well within the queue's limits."""
    options = queue.options
    most_items = min(_PART_ITEMS, options["max_items"] or _PART_ITEMS)
    most_bytes = min(_PART_BYTES, (options["max_bytes"] or 8 * _PART_BYTES) // 8)
    start = size = 0
    for index, entry in enumerate(entries):
        size += len(entry.item.value)
        if index > start and (index - start == most_items or size > most_bytes):
            yield entries[start:index]
            start, size = index, len(entry.item.value)
    yield entries[start:]
