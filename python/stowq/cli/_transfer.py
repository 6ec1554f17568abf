"""`stowq export`, `import` and `forward`."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeAlias, get_args

import click

from stowq import Error, TooLarge, Unsupported
from stowq._admin import transfer, workflows
from stowq._admin.browse import State
from stowq._admin.forward import OWN_GROUP, Forwarder, Sink
from stowq._admin.growths import finish_growths, topic_of
from stowq._admin.store import Store, kind_at, listed, open_queue
from stowq._admin.text import counted, json_text
from stowq._admin.transfer import BadLine, ImportLine, read_lines
from stowq._backend.location import remote, shown
from stowq._backend.queue import Queue
from stowq._os.descriptors import raise_limit
from stowq._os.fork import no_fork
from stowq._os.signals import on_stop_signals
from stowq.cli import _parameters as params
from stowq.cli._parameters import Scope
from stowq.cli._terminal import PROBLEM_FOUND, looking, note, progress_bar, report


class _Target(NamedTuple):
    queue: Callable[[], Queue[Any]]
    """Asked for when it is needed, since there may be more than can be open at once."""
    partitions: int | None = None
    """How many its topic had when the lines were placed."""


_Write: TypeAlias = tuple[_Target, Sequence[ImportLine], Any]


@params.dir_command(
    "stowq export data/jobs > jobs.jsonl",
    "stowq export data/jobs --state dead > dead.jsonl",
    "stowq export data/bus --topic orders --all | gzip > orders.jsonl.gz",
)
@params.state_option(help="Only messages in these states.")
@click.option("--all", "everything", is_flag=True, help="Also the settled ones that are kept.")
@click.option("--json", is_flag=True, expose_value=False, help="The output is always JSON Lines.")
@params.scope_options
def export(scope: Scope, states: tuple[State, ...], everything: bool) -> None:
    """Write as JSON Lines each message that some group has yet to settle, dead letters included.

    It takes nothing. Keys, headers, delays, priorities, tenants, expiries and binary values come
    back from `import` intact. Schedules and results do not: `backup` keeps those.
    """
    if everything and (states or scope.group_name):
        raise click.UsageError("--all is every stored message, so it takes no --state or --group")
    wanted = None if everything else states or get_args(State)
    count = total = 0
    with looking() as on_damage, scope as store:
        names = store.names_with_group(scope.queue_name, scope.group_name)
        for name in names:
            with store.if_available(name):
                end = store.queue(name)._inner.locate("latest")
                total += store.queue(name)._inner.count(0, end)
        with progress_bar("Exporting", hidden=sys.stdout.isatty()) as on_progress:
            lines: Iterable[dict[str, Any]]
            lines = transfer.export(store, names, scope.group_name, wanted, on_damage)
            if store.kind == "tasks":
                lines = workflows.exported(store.location, names, lines, with_blocked=not states)
            for count, line in enumerate(lines, start=1):
                sys.stdout.buffer.write(f"{json_text(line)}\n".encode())
                on_progress(count, total)
        sys.stdout.buffer.flush()
    if sys.stderr.isatty():
        note(f"Exported {counted(count, 'message')}.")


@params.dir_command(
    "stowq import data/jobs jobs.jsonl",
    "stowq export data/old | stowq import data/new",
    'echo \'{"value": {"resize": "17.png"}, "key": "user-4"}\' | stowq import data/jobs',
)
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--in-parts", is_flag=True, help="Check every line, then store in several writes.")
@params.json_option
@params.queue_option
@params.encoding_option
@params.timeout_option
def import_(
    location: str,
    file: BinaryIO,
    in_parts: bool,
    as_json: bool,
    queue_name: str | None,
    encoding: str,
    timeout: float | None,
) -> None:
    """Store the messages in FILE or standard input as new ones, making the queue if need be.

    Every line is checked first, and then each queue gets all of its lines in one write.
    """
    stored, flows = _Stored(), list[ImportLine]()
    try:
        with closing(transfer.Input(is_bounded=in_parts)) as lines:
            _read(file, encoding, lines)
            planned = partial(_planned, location, queue_name, lines.sources, in_parts)
            for entries in lines.rest():
                with planned(entries) as (_, own):
                    flows += own
            with planned(lines.first) as (writes, own):
                linked = workflows.checked(own + flows, queue_name)
                stored.add(writes, timeout)
            for entries in lines.rest():
                with planned(entries) as (writes, _):
                    stored.add(writes, timeout)
    except (BadLine, Error, OSError) as error:
        if not (isinstance(error, BadLine) or stored.new):
            raise
        raise click.ClickException(f"{error}. {stored.outcome()}") from None
    new = stored.new + (workflows.load(location, linked) if linked else 0)
    text, repeats = f"Imported {counted(new, 'message')}.", lines.count - new
    if repeats:
        names = ", or whose name a job has" if linked else ""
        text += f" Skipped {counted(repeats, 'line')} whose dedup_id the queue has seen{names}."
    report(as_json, text, imported=new, duplicates=repeats)


def _read(file: BinaryIO, encoding: str, lines: transfer.Input) -> None:
    size, done = os.fstat(file.fileno()).st_size, 0
    with progress_bar("Reading", hidden=not size) as on_progress:
        for line in filter(None, read_lines(file.fileno(), encoding)):
            lines.add(line)
            done += len(line.text)
            on_progress(done, size)


@contextmanager
def _planned(
    location: str,
    queue_name: str | None,
    sources: Set[str],
    in_parts: bool,
    entries: list[ImportLine],
) -> Iterator[tuple[list[_Write], list[ImportLine]]]:
    """Checks `entries`. Gives their writes, and apart from those the jobs that have a workflow."""
    if kind := kind_at(location):
        with Store(location) as store:
            entries = transfer.fitted(store, entries)
    with ExitStack() as stack:
        routes, flows = _routes(stack, location, queue_name, sources, entries), []
        if kind == "tasks":
            for target, own in routes:
                transfer.prepare(target.queue(), [each for each in own if each.workflow])
            flows = [each for each in entries if each.workflow]
            routes = [(to, [each for each in own if not each.workflow]) for to, own in routes]
        else:
            workflows.refuse_blocked(entries)
        writes = [
            (target, part, transfer.prepare(target.queue(), part))
            for target, own in routes
            for part in (transfer.parts(target.queue(), own) if in_parts else [own])
        ]
        yield writes, flows


def _routes(
    stack: ExitStack,
    location: str,
    queue_name: str | None,
    sources: Set[str],
    entries: list[ImportLine],
) -> list[tuple[_Target, list[ImportLine]]]:
    """Each queue that gets lines, with its lines."""
    kind = kind_at(location)
    if kind in (None, "queue") and not queue_name:
        if len(sources) > 1:
            raise ValueError(
                f"these lines come from several queues ({listed(sorted(sources))}): import them "
                "into a bus, tasks or streams directory that has those, or export one with --queue"
            )
        stack.enter_context(queue := open_queue(location))
        return [(_Target(lambda: queue), entries)]
    store = stack.enter_context(Store(location))
    names = store.names(queue_name)
    if kind == "bus":
        finish_growths(store, names)
        names = store.names(queue_name)
        entries = transfer.placed(store, queue_name, entries)

    def target(name: str) -> _Target:
        # A partition that is named takes its lines whatever becomes of its topic.
        settings = {} if "/" in (queue_name or "") else store.topics.get(topic_of(name), {})
        return _Target(partial(store.queue, name), settings.get("partitions"))

    if queue_name and len(names) == 1:
        return [(target(names[0]), entries)]
    by_name, known = defaultdict(list), set(names)
    for entry in entries:
        if entry.queue not in known:
            problem = f"there is no {entry.queue!r} here" if entry.queue else 'it has no "queue"'
            raise BadLine(entry.number, f"{problem}; choose from {listed(names)} with --queue")
        by_name[entry.queue].append(entry)
    return [(target(str(name)), own) for name, own in by_name.items()]


class _Stored:
    def __init__(self) -> None:
        self.new = 0
        self._spans: list[str] = []

    def add(self, writes: Iterable[_Write], timeout: float | None) -> None:
        for target, part, prepared in writes:
            try:
                queue = target.queue()
                if target.partitions is not None:
                    prepared.route(target.partitions)
                end = queue._inner.locate("latest")
                positions = queue._inner.store(prepared, timeout)
            except Error as error:
                advice = " Try --in-parts." if isinstance(error, TooLarge | Unsupported) else ""
                raise click.ClickException(f"{error}. {self.outcome()}{advice}") from None
            if any(entry.item.dedup_id for entry in part):
                self.new += len({position for position in positions if position >= end})
            else:
                self.new += len(part)
            if part:
                self._spans.append(f"{part[0].number} to {part[-1].number}")

    def outcome(self) -> str:
        """For an error's message."""
        if not self._spans:
            return "Nothing was imported."
        went_in = counted(self.new, "message")
        return f"{went_in} went in before that, from lines {listed(self._spans)}."


@params.dir_command(
    "stowq forward data/jobs nats://host:4222/jobs --burst",
    "stowq forward data/bus nats://host:4222/bus --topic orders",
    "stowq forward data/orders nats://host:4222 --subject orders.new",
    "stowq forward data/readings kafka://host:9092/readings",
)
@click.argument("url")
@click.option(
    "--subject", help="Publish plain messages to this NATS subject, not to a stowq queue."
)
@params.queue_option
@params.group_option(
    help=f'The group to drain: by default a queue\'s "default", or a topic\'s "{OWN_GROUP}".'
)
@click.option("--burst", is_flag=True, help="End when nothing is ready, instead of waiting.")
@params.json_option
@params.gathered("scope", Scope)
def forward(scope: Scope, url: str, subject: str | None, burst: bool, as_json: bool) -> None:
    """Drain a queue, topics or a stream to NATS or Kafka, with keys, headers, times and key order.

    A message is acked here once the broker has confirmed it. An outage is waited out, however
    long. Only what the broker can never take, such as a message too large, becomes a dead letter.
    It ends when a complete queue has nothing left.
    """
    if remote(scope.location):
        raise ValueError(f"forward reads a directory, and {shown(scope.location)} is a URL")
    raise_limit()
    with ExitStack() as signals:
        with scope as store:
            forwarder = Forwarder(store, scope.queue_name, scope.group_name, note)
            signals.enter_context(on_stop_signals(lambda _: forwarder.stop()))
            with closing(_sink(url, subject, store, burst=burst)) as sink:
                forwarder.run(sink, burst=burst)
        done, dead = forwarder.forwarded, forwarder.dead
        text = f"Forwarded {done:,}." + (f" {dead:,} became dead letters." if dead else "")
        report(as_json, text, forwarded=done, dead=dead)
    if dead:
        raise click.exceptions.Exit(PROBLEM_FOUND)


def _sink(url: str, subject: str | None, store: Store, *, burst: bool) -> Sink:
    scheme = url.strip().partition("://")[0].lower()
    if subject is not None:
        if scheme not in ("nats", "tls"):
            raise ValueError("--subject needs a URL that starts with nats:// or tls://")
        with no_fork():
            from stowq._admin.subject_sink import SubjectSink
        return SubjectSink(url, subject, note, needs_listener=burst)
    if scheme == "kafka":
        with no_fork():
            from stowq._admin.kafka_sink import KafkaSink
        return KafkaSink(url, needs_topic=store.kind == "queue")
    if scheme in ("nats", "tls"):
        with no_fork():
            from stowq._admin.nats_sink import NatsSink
        return NatsSink(url, store)
    raise ValueError("the URL must start with nats://, tls:// or kafka://")
