"""Keeping each key's order in a topic that has been given more partitions.

A key may then have events in several partitions, and those of an earlier generation come first.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from stowq._admin.directory import Listing
from stowq._admin.store import Group, Store
from stowq._backend.bus import Deleted
from stowq._backend.queue import Reader
from stowq._errors import NotFound, Stalled
from stowq._native import Reader as LocalReader
from stowq._os.waiting import stall_timeout
from stowq._queue.closing import Closing
from stowq.bus import Bus, Topic
from stowq.bus._groups.barrier import Barrier
from stowq.bus._layout import GROWING, GROWTHS, Layout

_Bound: TypeAlias = tuple[Reader[Any], int, int | None]
"""A reader, the count of partitions that it knows, and the position at which it must wait."""


def topic_of(name: str) -> str:
    """The topic of a partition such as "orders/3"."""
    return name.partition("/")[0]


def index_of(name: str) -> int:
    return int(name.partition("/")[2])


def spans_in_order(
    store: Store, names: list[str]
) -> Iterator[tuple[str, int, int | None, int | None]]:
    """The parts of the queues `names`, so that each key's messages come in their order.

    Each is a name, a first position, an end or None, and in a grown topic a generation.
    """
    by_topic: dict[str, list[str]] = {}
    for name in names:
        by_topic.setdefault(topic_of(name), []).append(name)
    for topic, own in by_topic.items():
        if not (settings := store.topics.get(topic, {})).get(GROWTHS):
            yield from ((name, 0, None, None) for name in own)
            continue
        layout = Layout.of(settings)
        for generation in range(len(layout.growths) + 1):
            for name in own:
                index, is_last = index_of(name), generation == len(layout.growths)
                start = layout.fence(generation - 1, index) if generation else 0
                end = None if is_last else layout.fence(generation, index)
                if start != end:
                    yield name, start, end, generation


def end_of_generation(store: Store, name: str) -> int:
    """A queue's end, or its fence if its topic has grown since the store's last look.

    Beyond that, the store does not know all the partitions that hold a key's events.
    """
    inner = store.queue(name)._inner
    end = inner.locate("latest")
    if (known := store.topics.get(topic_of(name))) is None:
        return end
    if (inner.options()["_partitions"] or 0) <= known["partitions"]:
        return end
    now = Listing(Path(store.location), "bus").topics.get(topic_of(name), known)
    layout, growth = Layout.of(now), len(known.get(GROWTHS, ()))
    return layout.fence(growth, index_of(name)) if growth < len(layout.growths) else end


def check_seek(group: Group, target: int) -> None:
    """Refuse to go back past a growth under live members, who take it to be behind them."""
    store, name = group.store, topic_of(group.queue_name)
    if GROWTHS not in (settings := store.topics.get(name, {})):
        return
    layout, index = Layout.of(settings), index_of(group.queue_name)
    committed = group.queue._inner.backlog(group.name)[0]
    if layout.generation(index, target) < layout.generation(index, committed):
        with Bus(store.location, create=False) as bus:
            if bus.topic(name, create=False)._has_members(group.name):
                raise ValueError(
                    f"that is from before {name!r} was given more partitions, so the live members "
                    f"of {group.name!r} would get a key's events out of order: stop them first"
                )


def finish_growths(store: Store, names: Iterable[str], behind: Iterable[str] = ()) -> None:
    """Of the topics of the partitions `names`, since whoever began one may have died.

    The topics of those `behind` may have fences that their settings lack. The store looks again.
    """
    topics = {name for name in map(topic_of, names) if GROWING in store.topics.get(name, {})}
    if topics := topics | set(map(topic_of, behind)):
        for name in topics:
            with Bus(store.location, create=False) as bus:
                try:
                    bus.topic(name, create=False)._adopt_fences()
                except NotFound as error:
                    if not isinstance(error, Deleted) and name in bus.topics:
                        raise
        store.refresh()


class Barriers(Closing):
    """Holds a group's plain readers of partitions to the rule that its members keep."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._bus: Bus | None = None
        self._barriers: dict[str, tuple[Topic[Any], Barrier]] = {}
        self._bounds: dict[str, _Bound] = {}

    @property
    def any_closed(self) -> bool:
        return any(end is not None for _, _, end in self._bounds.values())

    def bound(self, readers: Mapping[str, Reader[Any]]) -> bool:
        """Let each reader go as far as it may, by the store's last look. True if that has changed.

        A reader raises `Repartitioned` once its topic has grown since that look.
        """
        topics = self._store.topics
        bounds: dict[str, _Bound] = {}
        groups = {topic_of(name): reader.group for name, reader in readers.items()}
        self._barriers = {name: it for name, it in self._barriers.items() if name in groups}
        layouts = {name: Layout.of(topics[name]) for name in groups.keys() & topics.keys()}
        for name, layout in layouts.items():
            if layout.growths:
                # If a partition cannot be asked, the barrier stays where it is.
                with (
                    suppress(NotFound, Stalled),
                    stall_timeout(0),
                    self._store.if_available(f"{name}/0"),
                ):
                    self._advance(name, layout, groups[name])
        for name, reader in readers.items():
            if (known := layouts.get(topic_of(name))) and isinstance(reader, LocalReader):
                end = None
                if known.growths:
                    found = self._barriers.get(topic_of(name))
                    is_current = found and found[1].layout == known
                    end = found[1].end(index_of(name)) if found and is_current else 0
                if (bound := (reader, known.partitions, end)) != self._bounds.get(name):
                    with self._store.if_available(name):
                        reader._bound(known.partitions, end)
                bounds[name] = bound
        before, self._bounds = self._bounds, bounds
        return bounds != before

    def _advance(self, name: str, layout: Layout, group: str) -> None:
        self._bus = self._bus or Bus(self._store.location, create=False)
        topic = self._bus.topic(name, create=False)
        topic._current_layout()  # It opens the added partitions.
        if name not in self._barriers or self._barriers[name][0] is not topic:
            self._barriers[name] = topic, Barrier(name, topic._partitions, layout)
        barrier = self._barriers[name][1]
        barrier.layout = layout
        barrier.advance(group, {})

    def close(self) -> None:
        if self._bus:
            self._bus.close()
