"""Waiting for results. Whoever stores one wakes those who wait for it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from celery import states
from celery.backends.asynchronous import BaseResultConsumer
from celery.result import ResultSet

from stowq._os.locks import run_unlocked
from stowq._os.waiting import EVERYONE, Deadline, WaitList

# A writer can die between its commit and its notice.
_BACKSTOP_SECONDS = 1


class ResultConsumer(BaseResultConsumer):
    """Finalizers call `cancel_for`, at any moment, so each use of the state is one atomic call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._last_seen: dict[Any, bytes | None] = {}
        self._unread: dict[Any, None] = {}
        self._watches: dict[Any, ExitStack] = {}
        self._waiters = WaitList()

    def consume_from(self, task_id: Any) -> None:
        self._last_seen[task_id] = None
        _note_change(self._unread, self._waiters, task_id)

    def cancel_for(self, task_id: Any) -> None:
        self._last_seen.pop(task_id, None)
        self._unread.pop(task_id, None)
        if (watch := self._watches.pop(task_id, None)) is not None:
            run_unlocked(watch.close)

    def on_wait_for_pending(self, result: Any, **kwargs: Any) -> None:
        # Each thread has its own back end, and a group may have been made in another.
        if isinstance(result, ResultSet):
            for each in result.results:
                self.on_wait_for_pending(each)
        elif not result.on_ready.ready:
            self.backend.add_pending_result(result, weak=True)
            self.consume_from(result.id)  # An earlier wait's watch may not have told of it yet.

    def drain_events(self, timeout: float | None = None) -> None:
        self._sleep(Deadline(timeout), lambda: False)
        self._read()

    def drain_events_until(
        self, p: Any, timeout: float | None = None, on_interval: Callable[[], object] | None = None
    ) -> Iterator[None]:
        """Yield after each look, until the promise `p` is ready."""
        deadline = Deadline(None if timeout is None else max(timeout, 0))
        while True:
            self._read()
            yield
            if p.ready:
                return
            if on_interval:
                on_interval()
            if deadline.left() == 0:
                raise TimeoutError
            self._sleep(deadline, lambda: p.ready)

    def _sleep(self, deadline: Deadline, is_over: Callable[[], bool]) -> None:
        seconds = deadline.at_most(_BACKSTOP_SECONDS)
        if not self._waiters.wait(lambda: bool(self._unread) or is_over() or None, seconds):
            self._unread.update(dict.fromkeys(self._last_seen.copy()))

    def _read(self) -> None:
        task_ids = list(self._unread)
        for task_id in task_ids:
            self._unread.pop(task_id, None)
        keys = [self.backend.get_key_for_task(task_id) for task_id in task_ids]
        for task_id, key, value in zip(task_ids, keys, self.backend.mget(keys), strict=True):
            if value is not None and value != self._last_seen.get(task_id, value):
                meta = self.backend.decode_result(value)
                if meta["status"] in states.READY_STATES:
                    self.cancel_for(task_id)
                else:
                    self._last_seen[task_id] = value
                self.on_state_change(meta | {"task_id": task_id}, None)
                self._waiters.wake(EVERYONE)  # It may be another thread's.
            if task_id in self._last_seen and task_id not in self._watches:
                watch = self._watches[task_id] = ExitStack()
                changed = partial(_note_change, self._unread, self._waiters, task_id)
                watch.enter_context(self.backend.broker.values.watch([key], changed))
                changed()  # It may have been stored since the read.


def _note_change(unread: dict[Any, None], waiters: WaitList, task_id: Any) -> None:
    # Not a method, which would keep alive the back end of a thread that has ended.
    unread[task_id] = None
    waiters.wake(EVERYONE)
