from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from os import PathLike
from types import GenericAlias
from typing import Any, ClassVar, Generic, Literal, Self, SupportsIndex, TypeAlias, final, overload

from typing_extensions import TypeVar, disjoint_base

from stowq._queue.codec import Values
from stowq._reports import Failure, Holding, Progress, Stats, TenantStats
from stowq._units import Delay, Duration, Place, Size

__all__ = [
    "DEBUG_BUILD",
    "PORTABLE",
    "Batch",
    "DeadLetter",
    "Internals",
    "Item",
    "Message",
    "Mutex",
    "NamedLock",
    "Offer",
    "Prepared",
    "Queue",
    "Reader",
    "Record",
    "Replay",
    "Retry",
    "SharedEvent",
    "__version__",
    "ack_together",
    "backup",
    "check_file_system",
    "holds_a_lock",
    "is_under_gevent",
    "make_directories",
    "make_shared",
    "repair",
    "seconds",
    "share",
    "timeout_seconds",
    "verify",
]

_T = TypeVar("_T", default=Any)

# A kind, which is "" for a message that has none, and perhaps one tenant of it.
_Kinds: TypeAlias = tuple[str] | tuple[str, str | None]

__version__: str
DEBUG_BUILD: bool
PORTABLE: bool
"""Whether this build does without what only Linux has, to test the paths that macOS takes."""

def seconds(name: str, value: Duration) -> float:
    """A duration in seconds. A wrong one raises an error that names `name`."""

def timeout_seconds(value: Duration | None) -> float | None:
    """A timeout in seconds, or None if it is as good as for ever."""

def check_file_system(path: str) -> None:
    """Raise `Unsupported` if a queue in the existing directory `path` would be refused."""

def make_directories(path: str) -> None:
    """Make a folder and its missing parents, closed to outsiders."""

def make_shared(directory: str, name: str, is_folder: bool) -> bool:
    """Make an empty file or folder that has `share`'s rights from the start. False if it exists."""

def share(path: str, directory: str) -> None:
    """Open a file or folder to exactly those who may write `directory`, if the caller may."""

def verify(path: str, progress: Callable[[int, int], object] | None = None) -> dict[str, Any]:
    """Read a whole queue, changing nothing. Gives `files`, `bytes`, `messages` and `damage`."""

def repair(
    path: str, aside: str, progress: Callable[[int, int], object] | None = None
) -> dict[str, Any]:
    """Repair a closed queue. Gives `damage`, `lost`, `kept_aside`, `notes` and `messages`."""

def backup(
    path: str, destination: str, progress: Callable[[int, int], object] | None = None
) -> dict[str, Any]:
    """Copy a live queue as it stands at one moment. Gives `files` and `bytes`."""

def ack_together(messages: list[Any]) -> list[int]:
    """Ack a directory's messages with a write for each reader. Gives the indexes of the unsettled.

    Those are of another back end, or their own `ack` says what is wrong.
    """

def is_under_gevent() -> bool:
    """Whether gevent has patched this process, so that a real sleep stops every greenlet."""

def holds_a_lock() -> bool:
    """Whether the calling thread or greenlet holds a `Mutex`, or is inside `with` a `NamedLock`."""

@final
class Mutex:
    """A lock between threads and greenlets, which its holder releases. It is free after a fork.

    A holder that asks for it again, as its signal handler may, gets `RuntimeError`.
    """

    def __new__(cls) -> Self: ...
    def acquire(self, timeout: Duration | None = None) -> bool: ...
    def release(self) -> None: ...
    @property
    def is_mine(self) -> bool: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, tb: object, /) -> None: ...

@final
class NamedLock:
    """One would-be holder of the lock on a file or directory, among all threads and processes.

    The holder's death frees the lock, and a forked child does not have it. A missing file is made,
    but not its folder, and a link is not followed. `with` waits for the lock as `stall_timeout`
    says, and raises `RuntimeError` if the caller is already inside `with` the same file.
    """

    def __new__(cls, path: str | PathLike[str]) -> Self: ...
    def try_acquire(self, *, shared: bool = False) -> bool:
        """Take the lock if that needs no wait. It is held until `release`, or this is dropped."""
    def release(self) -> None:
        """Let go, from any thread. It does nothing if the lock is not held."""
    def holder(self) -> int | None:
        """The PID of a live holder, as that sees itself. It takes no lock and makes no file."""
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, tb: object, /) -> None: ...

@final
class SharedEvent:
    """Counters in a mapped file, for `stowq._os.events`."""

    KEYS: ClassVar[int]
    BYTES: ClassVar[int]

    def __new__(cls, path: str) -> Self: ...
    def notify(self, keys: Sequence[int]) -> None: ...
    def count(self, key: int) -> int: ...
    def wait(self, timeout: float) -> list[int]:
        """The keys, modulo `KEYS`, that were notified since the last call. Empty at the timeout."""

@final
class Retry:
    """When a failed message comes back, and when it becomes a dead letter.

    Args:
        attempts: How many deliveries a message gets. None retries for ever.
        delay: The wait after the first attempt.
        factor: By how much each wait is longer than the last.
        max_delay: The longest wait.
        jitter: The fraction by which each wait varies at random, either way.
        delays: The exact waits, in place of the above. It allows one attempt more than it has.
    """

    def __new__(
        cls,
        *,
        attempts: int | None = 12,
        delay: Duration = 1,
        factor: float = 2,
        max_delay: Duration = 3600,
        jitter: float = 0.1,
        delays: Iterable[Duration] | None = None,
    ) -> Self: ...
    @property
    def attempts(self) -> int | None:
        """How many deliveries a message gets, or None for no limit."""
    @property
    def delay(self) -> float:
        """Seconds to wait after the first attempt."""
    @property
    def factor(self) -> float:
        """By how much each wait is longer than the last."""
    @property
    def max_delay(self) -> float:
        """The longest wait, in seconds."""
    @property
    def jitter(self) -> float:
        """The fraction by which each wait varies."""
    @property
    def delays(self) -> list[float] | None:
        """The exact waits in seconds, if they were given."""
    def wait_after(self, attempt: int) -> float | None:
        """Seconds to wait after `attempt` has failed, or None if it was the last."""
    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]: ...

@final
class Item(Generic[_T]):
    """A value with options of its own, for `enqueue_many`. They are those of `Queue.enqueue`."""

    def __new__(
        cls,
        value: _T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
    ) -> Self: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def value(self) -> _T:
        """The value to store."""
    @property
    def key(self) -> str | None:
        """The key that it keeps its order within."""
    @property
    def headers(self) -> Mapping[str, str] | None:
        """The text to store beside it."""
    @property
    def delay(self) -> Delay:
        """How long it waits before delivery, or until when."""
    @property
    def dedup_id(self) -> str | None:
        """The id by which a repeat of it is known."""
    @property
    def priority(self) -> int:
        """From -100 to 100. Higher goes first."""
    @property
    def tenant(self) -> str | None:
        """The tenant whose turn it waits for."""
    @property
    def expires(self) -> Delay:
        """How long it may wait for its first delivery, or until when."""

@disjoint_base
class Record(Generic[_T]):
    """A stored message."""

    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def position(self) -> int:
        """Its place in the queue. Positions only grow, and may have gaps."""
    @property
    def value(self) -> _T:
        """The decoded value. Raises `DecodeError` if it cannot be decoded."""
    @property
    def raw(self) -> bytes:
        """The stored body."""
    @property
    def codec(self) -> str:
        """The name of the codec that made the body, or "bytes"."""
    @property
    def key(self) -> str | None:
        """The key that it was enqueued with."""
    @property
    def headers(self) -> dict[str, str]:
        """The headers that it was enqueued with, or an empty dict."""
    @property
    def timestamp(self) -> datetime:
        """When it was stored, in UTC."""
    @property
    def due(self) -> datetime | None:
        """When its delay ends, if it was given one."""
    @property
    def dedup_id(self) -> str | None:
        """The `dedup_id` that it was enqueued with."""
    @property
    def priority(self) -> int:
        """The priority that it was enqueued with."""
    @property
    def tenant(self) -> str | None:
        """The tenant that it was enqueued with."""
    @property
    def expires(self) -> datetime | None:
        """When it expires if it has not been delivered, in UTC."""

@final
class Offer(Record[_T]):
    """The message that is next for a reader which asks. It is not claimed."""

    @property
    def is_expired(self) -> bool:
        """Whether it can never be claimed, and waits for `Internals.expire`."""

@final
class DeadLetter(Record[_T]):
    """A message that a group has given up on. If its bytes were damaged, `raw` raises `Corrupt`."""

    @property
    def queue(self) -> str:
        """The queue's path."""
    @property
    def group(self) -> str:
        """The group that gave up on it."""
    @property
    def attempts(self) -> int:
        """How many attempts it had."""
    @property
    def failures(self) -> list[Failure]:
        """Each failure, oldest first."""

@final
class Message(Record[_T]):
    """A record that a reader holds until it is settled.

    As a context manager it acks, or nacks on an exception, unless it was settled inside.
    `KeyboardInterrupt`, `SystemExit` and `CancelledError` release it instead. Each call raises
    `LeaseLost`, and changes nothing, if the reader no longer holds the message.
    """

    @property
    def attempt(self) -> int:
        """1 at the first delivery."""
    @property
    def _settled(self) -> bool: ...
    @property
    def _loan(self) -> tuple[int, int, int]:
        """For a reader that lends: what `Internals.settle_loans` takes, the position first."""
    def _try_ack(self) -> bool:
        """`ack` for an event loop. False, with nothing changed, if the lock is not free at once."""
    def ack(self) -> None:
        """Settle it for good. The ack outlives a process crash. A second ack does nothing."""
    def nack(self, error: BaseException | str | None = None, *, delay: Delay = None) -> None:
        """Spend an attempt: it comes back later or, after its last attempt, is a dead letter.

        Args:
            error: What went wrong. It is kept, with its traceback, among the failures.
            delay: How long until it comes back, or when. By default the retry policy says.
        """
    def release(self, *, delay: Delay = 0) -> None:
        """Give it back without spending an attempt. It is ready again after `delay`."""
    def reject(self, error: BaseException | str | None = None) -> None:
        """Make it a dead letter at once, with `error` as its last failure."""
    def extend(self, lease: Duration) -> None:
        """Hold it for `lease` from now, after which it goes to another reader."""
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: BaseException | None, tb: object, /) -> None: ...
    def __aenter__(self) -> Awaitable[Self]: ...
    def __aexit__(
        self, kind: object, error: BaseException | None, tb: object, /
    ) -> Awaitable[None]: ...

@final
class Batch(Sequence[Message[_T]]):
    """Messages received together. Its calls, and `with`, settle whatever is not yet settled."""

    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def __len__(self) -> int: ...
    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Message[_T]: ...
    @overload
    def __getitem__(self, index: slice, /) -> list[Message[_T]]: ...
    def __iter__(self) -> Iterator[Message[_T]]: ...
    @property
    def values(self) -> list[_T]:
        """Every decoded value, without making the messages."""
    @property
    def positions(self) -> Sequence[int]:
        """Every position, without making the messages."""
    def ack(self) -> None:
        """`Message.ack` for each, in one write."""
    def nack(self, error: BaseException | str | None = None, *, delay: Delay = None) -> None:
        """`Message.nack` for each, in one write."""
    def release(self, *, delay: Delay = 0) -> None:
        """`Message.release` for each, in one write."""
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: BaseException | None, tb: object, /) -> None: ...
    def __aenter__(self) -> Awaitable[Self]: ...
    def __aexit__(
        self, kind: object, error: BaseException | None, tb: object, /
    ) -> Awaitable[None]: ...

@final
class Prepared:
    """Encoded items, ready for another thread to store."""

    def route(self, partitions: int) -> None:
        """Have it refused, with `Repartitioned`, if the queue's topic has more than these."""
    def once(self) -> None:
        """If the first item's dedup id is known, store none of it, and give only that position."""
    def set_causes(self, source: int, name: str, offset: int, numbers: Sequence[int]) -> None:
        """Make each item an effect of the event at `offset`, stored once for its number."""
    @property
    def stored(self) -> list[int]:
        """The positions of the first items, if a write in parts has ended early."""

@disjoint_base
class Queue(Generic[_T]):
    def __new__(
        cls,
        path: str,
        values: Values,
        durability: str,
        create: bool,
        page_cache: int,
        write_buffer: int,
        replay_buffer: int,
        groups: Sequence[str],
        options: Mapping[str, int | None],
    ) -> Self: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def enqueue(
        self,
        value: _T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
        timeout: Duration | None = None,
    ) -> int:
        """Store one value, and whatever was appended before it. It is durable when this returns.

        Args:
            value: `bytes`, which come back untouched, or anything that the codec encodes.
            key: Messages with the same key are delivered one at a time, in order.
            headers: Text to store beside the value.
            delay: How long it waits before delivery, or an aware `datetime` to wait for.
            dedup_id: A repeat within `dedup_window` stores nothing, and gets the first's position.
            priority: From -100 to 100. Higher goes first, but never before its key's earlier ones.
            tenant: Any text of up to 1,024 bytes. The tenants of one priority take turns.
            expires: How long it may wait for its first delivery, or an aware `datetime`.
            timeout: How long to wait for room, or for a stopped process. None is for ever.

        Returns:
            The message's position.

        Raises:
            Full: A limit leaves no room, now or at the timeout. Nothing was stored.
            DiskFull: The disk has no room. Nothing was stored.
            TooLarge: The value could never fit. Nothing was stored.
            Closed: The handle is closed, or the queue is complete. Nothing was stored.
            Stalled: A stopped process held the lock past the timeout. It may still be delivered.
            Poisoned: A sync failed. It may still be delivered.
        """
    def enqueue_many(
        self,
        values: Iterable[_T | Item[_T]],
        *,
        atomic: bool = True,
        timeout: Duration | None = None,
    ) -> Sequence[int]:
        """Store all of `values` or none, with one sync. It raises what `enqueue` does.

        Args:
            values: Plain values, or `Item`s to give them the options of `enqueue`.
            atomic: With False, a batch too large for the queue's limits goes in parts.
            timeout: How long to wait for room, or for a stopped process. None is for ever.

        Returns:
            Their positions, in order.
        """
    def append(
        self,
        value: _T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
        timeout: Duration | None = None,
    ) -> None:
        """Buffer one value. The next `commit`, `enqueue` or `close` makes it durable.

        It takes `enqueue`'s arguments, and when the buffer is full may wait and raise as that does.
        """
    def commit(self, *, timeout: Duration | None = None) -> Sequence[int]:
        """Make all that was appended durable. It waits and raises as `enqueue` does.

        Returns:
            The positions of what was appended since this handle's last `commit`, `enqueue` or
            `sync`, in order.
        """
    def complete(self) -> None:
        """Commit, and end the stream for every process, until `reopen`.

        Writes then raise `Closed`. So does a receive once its group has nothing ready, held or
        delayed, which ends iteration.
        """
    def reopen(self) -> None:
        """Undo `complete`, so that writes and receives go on."""
    @property
    def completed(self) -> bool:
        """Whether the queue is complete."""
    def limit_tenants(
        self, rate: str | None = None, concurrency: int | None = None, group: str = "default"
    ) -> None:
        """Store the limits that apply to each tenant of `group`, over all its readers.

        A tenant at its limit is passed over, and its messages stay ready. Each call sets both.

        Args:
            rate: The most deliveries in any period, such as "5/s" or "100/10m". None is no limit.
            concurrency: The most messages that are held at once. None is no limit.
            group: The group to which they apply.
        """
    def tenants(self, group: str = "default") -> Mapping[str | None, TenantStats]:
        """The counts of each tenant that has an unsettled message in `group`, by name.

        The messages with no tenant are under None. It reads the group's backlog.
        """
    def sync(self, *, timeout: Duration | None = None) -> None:
        """Commit, put messages and acks on disk whatever the durability, and prune now.

        It waits and raises as `enqueue` does.
        """
    def close(self) -> None:
        """Commit, and close this handle and its readers. A signal handler may call it.

        Waits on the handle end with `Closed`. It raises what `commit` does.
        """
    def stats(self, group: str = "default") -> Stats:
        """Counts by state for `group`, and the queue's size. An unknown group is `NotFound`."""
    def retry_dead(self, positions: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Deliver dead letters again with fresh attempts, to `group` only. Returns how many.

        `positions` picks them, and by default all are taken.
        """
    def drop_dead(self, positions: Iterable[int] | None = None, *, group: str = "default") -> int:
        """Delete the dead letters of `group` at `positions`, or all of them. Returns how many."""
    def replace_dead(self, position: int, value: _T, *, group: str = "default") -> None:
        """Give the dead letter at `position` a new value, and deliver it again to `group` only.

        Raises:
            NotFound: The group has no dead letter there.
        """
    def cancel(self, position: int, *, group: str = "default") -> bool:
        """Settle the waiting message at `position` for `group`, undelivered.

        Returns:
            False if it is held, dead, settled or unknown.
        """
    def pause(self, group: str = "default") -> None:
        """Stop deliveries to `group` in every process. Held messages can still be settled."""
    def resume(self, group: str = "default") -> None:
        """Let deliveries to `group` go on after a `pause`."""
    def seek(self, to: Place, *, group: str = "default") -> None:
        """Make `group` go on from `to`: a position, a time, "earliest" or "latest".

        Stored messages from there on come again, with fresh attempts. Held messages stay with their
        holders, and dead letters before `to` stay too.
        """
    def add_group(self, name: str, *, start: Place = "earliest") -> None:
        """Make the group `name` unless it exists. It gets every stored message from `start` on.

        `start` is a position, a time, "earliest" or "latest".
        """
    def remove_group(self, name: str) -> None:
        """Delete a group with its progress and dead letters."""
    @property
    def groups(self) -> list[str]:
        """The groups' names, sorted."""
    @property
    def path(self) -> str:
        """The queue's directory, as an absolute path."""
    @property
    def closed(self) -> bool:
        """Whether this handle was closed."""

@disjoint_base
class Internals(Generic[_T]):
    """What stowq's upper layers need of a queue, beyond its public calls."""

    def __new__(cls, queue: Queue[_T]) -> Self: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def handle(self) -> Queue[_T]: ...
    def add_private_group(self, name: str, start: Place) -> None:
        """`add_group` for a group that is removed when this process dies."""
    def flush_at_exit(self) -> None: ...
    def configure(self, options: Mapping[str, int | None]) -> None: ...
    def options(self) -> dict[str, int | None]: ...
    def prepare(
        self,
        value: _T,
        key: str | None,
        headers: Mapping[str, str] | None,
        delay: Delay,
        dedup_id: str | None,
        priority: int = 0,
        tenant: str | None = None,
        expires: Delay = None,
    ) -> Prepared: ...
    def publish(
        self,
        value: _T,
        key: str | None,
        headers: Mapping[str, str] | None,
        timeout: Duration | None,
        partitions: int,
    ) -> int:
        """`enqueue` for a topic's partition. It is refused as `Prepared.route` says."""
    def prepare_commit(self) -> Prepared:
        """A write whose positions are those that `commit` returns."""
    def prepare_many(self, values: Iterable[_T | Item[_T]], atomic: bool) -> Prepared:
        """Check and encode a batch for `store`, storing nothing."""
    def prepare_raw(self, items: Iterable[tuple[str, Item[bytes]]]) -> Prepared:
        """Items that are already encoded, each with its codec's name."""
    def store(self, prepared: Prepared, timeout: Duration | None) -> Sequence[int]: ...
    def store_each(self, writes: Sequence[Prepared]) -> list[Sequence[int] | Exception]:
        """Store each write by itself but with one sync, waiting neither for room nor for long."""
    def dead_letters(self, group: str, start: int, limit: int) -> list[DeadLetter[_T]]:
        """Up to `limit` dead letters, from position `start` on."""
    def record(self, position: int, group: str | None = None) -> Record[_T] | None:
        """As it was enqueued, or with a `group` as that gets it after `replace_dead`."""
    def progress(self, position: int, group: str = "default") -> Progress | None:
        """None for a position that was never issued."""
    def pending(
        self, state: Literal["ready", "delayed"], start: int, limit: int, group: str = "default"
    ) -> list[Record[_T]]:
        """Up to `limit` of the group's messages in `state`, from position `start` on."""
    def holdings(self, limit: int, group: str = "default") -> list[Holding]: ...
    def backlog(self, group: str = "default") -> tuple[int, int]:
        """The group's lowest unsettled position, or the end, and how many are unsettled."""
    def expired(self, limit: int, group: str = "default") -> list[Record[_T]]:
        """Up to `limit` waiting messages past their expiry, which a queue with kinds keeps."""
    def expire(self, positions: Iterable[int], group: str = "default") -> int:
        """Settle those of `positions` that wait, and count them as expired. Returns how many."""
    def tenant_limits(self, group: str = "default") -> tuple[tuple[int, float] | None, int | None]:
        """What `limit_tenants` has set: so many in so many seconds, and the concurrency."""
    def locate(self, to: Place) -> int:
        """The first stored position from `to` on, or the next one to be issued."""
    def locate_last(self, count: int) -> int:
        """Where the newest `count` stored messages start."""
    def count(self, start: int, end: int) -> int:
        """How many messages are stored from `start` to just before `end`."""
    def drop_before(self, position: int, group: str = "default") -> int:
        """Drop, and count as dropped, the waiting messages below `position`. Returns how many."""
    def settle_loans(
        self,
        group: str,
        loans: Sequence[tuple[int, int, int]],
        verdict: Literal["ack", "nack", "reject", "release", "extend"],
        retry: Retry,
        on_dead: Literal["continue", "hold_key"],
        error: str = "",
        seconds: float | None = None,
    ) -> list[int]:
        """Settle each `Message._loan` that is still good. Returns the indexes of the others.

        `seconds` is the delay of a nack or a release, or the new lease.
        """
    def epoch(self, group: str, known: int) -> int:
        """A random number that names the group's pass over the queue, until its next seek.

        It is on disk, which costs a sync unless it is the one that is `known`.
        """
    def settled(self, group: str, epoch: int, positions: Sequence[int]) -> list[int]:
        """Those that the group can never get again in `epoch`, even after a power cut."""
    def effects(self, source: int, offset: int) -> tuple[list[tuple[int, int]], int | None]:
        """The number and position of each effect, and the source's highest offset that has one."""
    def sources(self) -> list[tuple[int, str | None, list[int]]]:
        """Each source whose causes are remembered, with its name and their offsets."""
    def forget_causes(self, causes: Sequence[tuple[int, int]]) -> None:
        """Forget these sources and offsets, but for effects that are not yet on disk."""
    def original(self, dedup_id: str) -> int | None:
        """The position of the message that was stored with this id, within the window."""
    def sync_group(self, group: str) -> None:
        """Put the group's acks on disk, whichever process made them."""
    def fence(self, partitions: int) -> int | None:
        """Refuse the writers and readers that know of fewer than `partitions`.

        Returns the position from which that holds, or None if the topic has grown again since.
        """
    def discard(self, positions: Sequence[int]) -> None:
        """In a compacted queue, delete these messages as if later ones had replaced them."""
    def set_clock(self, now: float) -> None:
        """Stop the wall clock at this Unix time, for this process's handles on the queue."""
    @property
    def seat(self) -> int:
        """This process's seat in this queue. A private group ends with it."""
    def await_sync(self) -> None:
        """Wait for the sync that is under way, if any, so that a stall in it shows."""
    def is_locked(self) -> bool:
        """Whether the queue's lock cannot be had in the 2 ms that an event loop may wait."""
    def forgive(self, seat: int, group: str = "default") -> None:
        """What `seat` holds when it dies comes back at no cost in attempts."""

@disjoint_base
class Reader(Generic[_T]):
    def __new__(
        cls,
        queue: Queue[_T],
        group: str,
        lease: Duration | None,
        retry: Retry,
        on_dead: str,
        by_key: bool,
        quarantines: bool = True,
        asks: bool = False,
        lends: bool = False,
    ) -> Self: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def recv(self, timeout: Duration | None = None) -> Message[_T] | None:
        """Wait for a message, which this reader then holds until it is settled.

        Args:
            timeout: How long to wait. None is for ever, and 0 not at all.

        Returns:
            The message, or None if the timeout passed.

        Raises:
            Closed: The reader or its queue was closed, or a complete queue has nothing left.
            Corrupt: Damaged messages have become dead letters. The next call goes on past them.
            Stalled: A stopped process held the lock past the timeout.
        """
    def try_recv(self) -> Message[_T] | None:
        """`recv(timeout=0)`: a message if one is ready, or None."""
    def recv_many(
        self,
        max_items: int,
        *,
        max_bytes: Size | None = None,
        linger: Duration | None = 0,
        timeout: Duration | None = None,
    ) -> Batch[_T]:
        """Wait for a message, and take it with the others that are ready. It raises as `recv` does.

        Args:
            max_items: The most messages to take.
            max_bytes: The most bytes to take. The first message comes even if it is larger.
            linger: How long to wait for a full batch, once there is a message.
            timeout: How long to wait in all. None is for ever.

        Returns:
            The batch, which is empty if the timeout passed.
        """
    def ack(self, position: int) -> None:
        """Ack the message at `position`. Raises `LeaseLost` if this reader does not hold it."""
    def ack_up_to(self, position: int) -> None:
        """Ack all that this reader holds below `position`."""
    def fileno(self) -> int:
        """A descriptor that turns readable when `try_recv` is worth calling. Never read it."""
    def close(self) -> None:
        """Release what it holds, and end its waits and iteration. A signal handler may call it."""
    @property
    def group(self) -> str:
        """The name of the group that it reads."""
    @property
    def closed(self) -> bool:
        """Whether it, or its queue, was closed."""
    def __iter__(self) -> Self: ...
    def __next__(self) -> Message[_T]: ...

    # For stowq's own upper layers.

    def _poll(
        self, max_items: int, max_bytes: Size | None = None, decisive: bool = False
    ) -> Batch[_T]:
        """What is ready, for an event loop: never waits for the disk or for long on the lock.

        If there was no time to find out it is empty, or with `decisive` raises `Stalled`.
        """
    def _peek(self, max_items: int, max_bytes: Size | None = None) -> bool | None:
        """Like `_poll`, but claims nothing. None: nothing is ready. True: a full batch is."""
    def _bound(self, partitions: int, end: int | None) -> None:
        """Claim nothing from `end` on, and raise `Repartitioned` once the topic has grown."""
    def _take(self, permit: _Kinds | None = None) -> Message[_T] | Offer[_T] | None:
        """For a reader that asks: the next message, with no wait.

        It is claimed if its kind is allowed or it is among `permit`, and otherwise only offered.
        """
    def _allow(self, kind: str) -> None:
        """Let `_take` claim this kind with no permit. The reader may forget that, and offer it."""
    def _pass_over(self, kinds: _Kinds, until: float | None) -> None:
        """Have `_take` skip these until a Unix time, or for good. It may forget that too."""
    def _adopt(self, seat: int, position: int) -> Message[_T] | None:
        """Take over, at the same attempt, a message held by a seat that is about to be killed."""

@disjoint_base
class Replay(Generic[_T]):
    def __new__(cls, queue: Queue[_T], start: Place | None, follow: bool) -> Self: ...
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Record[_T]: ...
    def fileno(self) -> int:
        """A descriptor that turns readable when there is more to read. Never read it."""
    def close(self) -> None:
        """End the iteration, also for a thread that waits in it."""
    @property
    def closed(self) -> bool:
        """Whether it, or its queue, was closed."""
    def _poll(self) -> Record[_T] | None:
        """The next record, or None if there is none yet. At the end, `StopAsyncIteration`."""
