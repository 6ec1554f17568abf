"""All that ties a durable bus to one machine: its queues, its topics' settings and its groups.

`Bus(url)` calls `remote(url).open_bus(url, durability=..., create=...)` for a `BusStorage`, and
`stowq.bus._storage.directory` is the local one. Every call may come from any thread.

Topic and group names are 1 to 100 of the characters `A-Z a-z 0-9 . _ -`, and start with a letter
or a digit. Names of private groups start with `PRIVATE`.
"""

from collections.abc import Callable, Mapping, Set
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from stowq._backend.queue import Queue, Reader
from stowq._errors import Closed, NotFound
from stowq._native import Retry

T = TypeVar("T")

PRIVATE = "_"
BACKSTOP = 5.0
"""Seconds between a watcher's own looks, for a change whose maker died before it told anyone."""

Settings: TypeAlias = dict[str, Any]
"""What is stored about one topic: plain JSON data, of which a storage needs only the `ID`."""
ID = "id"
"""The setting that tells a topic from any other that had its name. Those of 0.1 have none."""


class Deleted(NotFound, Closed):
    """The handle's topic has been deleted. It is `Closed` too, and so ends iteration."""

    @classmethod
    def topic(cls, name: str) -> Self:
        return cls(
            f"topic {name!r} has been deleted: bus.topic({name!r}) gives a new one of that name"
        )


def unique_name(topic: str, id: str | None) -> str:
    """A name that no later topic will have."""
    return topic if id is None else f"{topic}.{id}"


class Membership(Protocol):
    """One member's place in a group. It lasts while the process lives, however busy that is."""

    def members(self) -> list[str]:
        """The names of the live members, this one included, in any order."""

    def claim(self, partitions: Set[int]) -> Set[int]:
        """Let go of every other partition, and return those of `partitions` that are now ours.

        It does not wait for an owner, and no two members ever own the same partition. One that was
        ours and is missing from the result has been lost, as when a lease ran out.
        """

    def leave(self) -> None:
        """Let go of everything."""


class Catalog(Protocol):
    """The part that a bus in memory needs too."""

    def topics(self) -> dict[str, Settings]:
        """Every topic's settings, by name."""

    def update_topic(self, topic: str, change: Callable[[Settings | None], Settings]) -> Settings:
        """Replace the settings, None for a new topic, by `change` of them: atomic and durable.

        `change` may be called more than once. If it raises, nothing is stored.
        """

    def delete_topic(self, topic: str) -> bool:
        """Take it out of `topics`, atomically and durably. False if there is nothing of it."""

    def sweep(self, *, wait: bool) -> None:
        """Make writes to deleted topics fail in every process, and give their space back.

        Unless it is to `wait`, it may leave what another process is at, or is in the way of.
        """

    def watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        """Call `changed` soon after any process makes, changes or deletes a topic.

        It is called on any thread, returns at once, and extra calls do no harm. Watch first and
        read `topics` second. A forked child hears nothing until it watches by itself.

        Returns:
            The function that ends this. A call that is under way may still follow it.
        """

    def join(self, topic: str, group: str, member: str, changed: Callable[[], None]) -> Membership:
        """Join as `member`, a name of `a-z 0-9 _ -` that is never used again.

        `topic` is its `unique_name`.

        `changed` is called, on any thread, after a member joins, leaves, dies or lets go of a
        partition, and when one of ours is lost. It returns at once, and extra calls do no harm.
        """

    def close(self) -> None:
        """Called last, once every queue is closed and every membership left."""


class BusStorage(Catalog, Protocol):
    @property
    def orders_keys(self) -> bool:
        """Whether a `keyed` reader is offered. Without it the bus keeps order by partition."""

    def open_partition(
        self, topic: str, id: str | None, partition: int, *, type: Any, codec: Any, create: bool
    ) -> Queue[Any]:
        """The partition's queue. A missing one is made with no group, or is `NotFound`.

        Raises `Deleted`, and leaves nothing, unless the topic's settings have `id`. It must not be
        called inside an `update_topic`.
        """

    def check_limits(self, limits: Mapping[str, Any]) -> None:
        """Raise `Unsupported` if `set_limits` would."""

    def set_limits(self, queue: Queue[Any], limits: Mapping[str, Any]) -> None:
        """Make these the queue's stored options.

        They are `max_items`, `max_bytes`, `overflow`, `max_age`, `max_dead`, `keep`, `compression`,
        `_keep_items` and `_retry_room`, with durations in seconds and None for no limit. Settled
        events stay for replay while they are younger than `keep` and among the newest
        `_keep_items`; longer does no harm. Up to `_retry_room` events that wait for a retry do not
        count towards `max_items`.

        With `_floor`, which only rises, `locate` never again gives a position below that.
        """

    def reader(self, queue: Queue[T], group: str, *, retry: Retry | None, keyed: bool) -> Reader[T]:
        """A reader for the partition's owner, which calls `_poll`, `fileno` and the settling calls.

        Unless `keyed` it ignores keys, and delivers the lowest ready position first, what was
        released or is due again included. With `retry=None` nothing is ever dead-lettered. The bus
        does not read until `queue.stats(group).in_flight` is 0, so that what the last owner held
        comes first.
        """
