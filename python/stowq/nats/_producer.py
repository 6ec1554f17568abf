"""The calls of a queue that store messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from stowq._backend.queue import Delay
from stowq._errors import Unsupported
from stowq._native import Item, timeout_seconds
from stowq._units import Duration
from stowq.nats._handle import Handle
from stowq.nats._outgoing import (
    Outgoing,
    checked_text,
    outgoing,
)

T = TypeVar("T")

# About what Python needs to buffer a message, beside its body.
_BYTES_PER_MESSAGE = 128


class Producer(Handle, Generic[T]):
    _stores_keys = False
    _appended_bytes = 0

    def enqueue(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> int:
        """Store one value, and return its position once the cluster has confirmed it."""
        return self._store([self._prepare(value, key, headers, delay, dedup_id)], timeout)[0]

    async def enqueue_async(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> int:
        """`enqueue` without blocking the loop."""
        prepared = self._prepare(value, key, headers, delay, dedup_id)
        return (await self._store_async([prepared], timeout))[0]

    def enqueue_many(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]:
        """Store `values` and return their positions. More than one needs `atomic=False`."""
        return self._store(self._prepare_many(values, atomic), timeout)

    async def enqueue_many_async(
        self, values: Iterable[T | Item[T]], *, atomic: bool = True, timeout: Duration | None = None
    ) -> Sequence[int]:
        """`enqueue_many` without blocking the loop."""
        return await self._store_async(self._prepare_many(values, atomic), timeout)

    def append(
        self,
        value: T,
        *,
        key: str | None = None,
        headers: Mapping[str, str] | None = None,
        delay: Delay = None,
        dedup_id: str | None = None,
        timeout: Duration | None = None,
    ) -> None:
        """Buffer one value. The next `commit`, `enqueue` or `close` has it confirmed."""
        message = self._prepare(value, key, headers, delay, dedup_id)
        timeout_seconds(timeout)
        session = self._live()[1]
        session.writer.check_size(message)
        if not session.appended:
            self._appended_bytes = 0
        elif self._appended_bytes >= self._write_buffer:
            self.commit(timeout=timeout)
            self._appended_bytes = 0
        self._appended_bytes += len(message.body) + _BYTES_PER_MESSAGE
        session.appended.append(message)
        self._live()  # another thread's `close` may have committed just before

    def commit(self, *, timeout: Duration | None = None) -> None:
        """Have all that was appended confirmed."""
        self._store((), timeout)

    async def commit_async(self, *, timeout: Duration | None = None) -> None:
        await self._store_async((), timeout)

    def sync(self, *, timeout: Duration | None = None) -> None:
        """Commit, and prune now. When the server syncs its disks is up to the server."""
        wait = timeout_seconds(timeout)
        self._call(lambda session: session.sync(wait))

    async def sync_async(self, *, timeout: Duration | None = None) -> None:
        wait, (loop, session) = timeout_seconds(timeout), self._live()
        await loop.run_async(session.sync(wait))

    # For stowq's own upper layers, as in `_seam.queue`.

    def _prepare(
        self,
        value: T,
        key: str | None,
        headers: Mapping[str, str] | None,
        delay: Delay,
        dedup_id: str | None,
    ) -> Outgoing:
        if key is not None and not self._stores_keys:
            checked_text("key", key)
            raise no_keys("key=")
        return outgoing(*self._values.encode(value), key, headers, delay, dedup_id)

    def _prepare_many(self, values: Iterable[T | Item[T]], atomic: bool) -> list[Outgoing]:
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"values must be a list of values, not {type(values).__name__}")
        prepared = [
            self._prepare(each.value, each.key, each.headers, each.delay, each.dedup_id)
            if isinstance(each, Item)
            else outgoing(*self._values.encode(each))
            for each in values
        ]
        if atomic and len(prepared) > 1:
            raise Unsupported(
                "JetStream cannot store a batch all or nothing: pass atomic=False, and give each "
                "value a dedup_id if you will repeat a call that failed"
            )
        return prepared

    def _prepare_raw(self, items: Iterable[tuple[str, Item[bytes]]]) -> list[Outgoing]:
        prepared = [
            outgoing(codec, i.value, i.key, i.headers, i.delay, i.dedup_id) for codec, i in items
        ]
        for message in prepared:
            self._live()[1].writer.check_size(message)
        return prepared

    def _store(self, prepared: Sequence[Outgoing], timeout: Duration | None) -> Sequence[int]:
        wait, (loop, session) = timeout_seconds(timeout), self._live()
        alone = len(prepared) == 1 and not session.appended
        if alone and session.writer.store_directly(prepared[0]):
            return [prepared[0].position]
        return loop.run(session.store(prepared, wait))

    async def _store_async(
        self, prepared: Sequence[Outgoing], timeout: Duration | None
    ) -> Sequence[int]:
        wait, (loop, session) = timeout_seconds(timeout), self._live()
        return await loop.run_async(session.store(prepared, wait))


def no_keys(what: str) -> Unsupported:
    return Unsupported(
        f"{what} needs an order by key, and on NATS later messages overtake one that waits for a "
        "retry: use a topic of a Bus, which keeps order by partition"
    )
