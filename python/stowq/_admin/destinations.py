"""Where `put` stores: a queue, made if need be, a topic or a stream."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from stowq._admin.kinds import MARKERS, Kind
from stowq._admin.store import Store, listed, open_queue
from stowq._backend.location import remote
from stowq._errors import NotFound, Unsupported
from stowq._native import Item
from stowq.streams import _catalog
from stowq.streams._settings import ORDERED_KEY

T = TypeVar("T")


class Destination(NamedTuple):
    """`store` takes items and a timeout, and stores all or none where the back end can."""

    store: Callable[[Sequence[Item[Any]], float | None], Sequence[object]]
    max_item_bytes: int | None


def kind_at(location: str) -> Kind | None:
    """What is at `location`, or None if a queue would have to be made there."""
    try:
        with Store(location) as store:
            return store.kind
    except NotFound:
        return None


def holds_jobs(location: str) -> bool:
    """Whether `location` is a tasks store, or a queue inside a tasks directory."""
    kind = kind_at(location)
    if kind != "queue" or remote(location):
        return kind == "tasks"
    return (Path(location).resolve().parent.parent / MARKERS["tasks"]).exists()


def ordering_key(location: str, name: str | None) -> str | None:
    """The key that every message of the stream `name` has, if it is an ordered one."""
    with Store(location) as store:
        stream = _catalog.read(Path(store.location)).streams.get(store.one_name(name))
    return ORDERED_KEY if stream and stream.ordering_required else None


@contextmanager
def destination(location: str, name: str | None) -> Iterator[Destination]:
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
            opened = store.open(store.one_name(name))
    with opened as queue:
        yield Destination(partial(_store, queue.enqueue_many), queue.options["max_item_bytes"])


@contextmanager
def _topic(store: Store, name: str | None) -> Iterator[Destination]:
    from stowq.bus import Bus

    partitions = store.names(name)
    topics = {partition.rpartition("/")[0] for partition in partitions}
    if len(topics) != 1:
        raise ValueError(f"choose a topic with --topic; {store.shown} has {listed(sorted(topics))}")
    with Bus(store.location, create=False) as bus:
        topic = bus.topic(topics.pop())
        yield Destination(
            lambda items, timeout: [
                f"{receipt.partition}:{receipt.offset}"
                for receipt in _store(topic.publish_many, items, timeout)
            ],
            store.queue(partitions[0]).options["max_item_bytes"],
        )


def _store(many: Callable[..., T], items: Sequence[Item[Any]], timeout: float | None) -> T:
    try:
        return many(items, timeout=timeout)
    except Unsupported:
        return many(items, atomic=False, timeout=timeout)
