"""Who is calling a consumer: a task, a job of a thread pool, or a thread or greenlet.

`asyncio.wait_for` and `asyncio.to_thread` make a call in a task or job that ends with it, and pass
its result on. So a call also has a `Request`: the task in which `consumer.recv` was written.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from itertools import count
from types import FrameType, MethodType
from typing import Any, Literal, TypeAlias, TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

Caller: TypeAlias = Any
"""An `asyncio.Task`, a pool's `Future`, or a weak reference that ends with its thread."""

Request: TypeAlias = tuple[Caller, int] | None
"""A task and the `tick` at which it asked, or None outside a task."""

tick = count().__next__


class _Lifetime:
    """Only a thread's own storage holds it, so it goes when the thread does."""

    def __init__(self) -> None:
        self.is_main = threading.current_thread() is threading.main_thread()


def _new_thread_state() -> Any:
    return type("ThreadState", (threading.local,), {"caller": None, "life": None})()


_this_thread = _new_thread_state()
_modules = sys.modules
_has_asyncio = partial(_modules.get, "asyncio")
# For each job that a task awaits, whether its result came too late for that task.
_is_missed: weakref.WeakKeyDictionary[Caller, bool] = weakref.WeakKeyDictionary()


def thread_state() -> Any:
    """The object whose `caller` is the calling thread or job, or None if that is not yet known."""
    global _this_thread
    if not isinstance(_this_thread, threading.local):  # gevent has since made it per greenlet.
        _this_thread = _new_thread_state()
    return _this_thread


def loop_probe() -> Callable[[], object]:
    """A call that runs no Python code, and gives something false only if no loop is running."""
    return getattr(_modules.get("asyncio"), "_get_running_loop", _has_asyncio)


def current_task() -> Caller:
    # Importing asyncio is slow, and whoever has a task has done so.
    if (asyncio := _modules.get("asyncio")) is None:
        return None
    try:
        loop = asyncio._get_running_loop()
    except AttributeError:  # Another thread is importing it.
        return None
    return loop and asyncio.current_task(loop)


def current_caller() -> Caller:
    # `current_task` written out, since every event that is received comes here.
    try:
        asyncio: Any = _modules.get("asyncio")
        loop = asyncio and asyncio._get_running_loop()
        if loop and (task := asyncio.current_task(loop)):
            return task
    except AttributeError:
        pass
    return _this_thread.caller or _identify_thread()


def _identify_thread() -> Caller:
    """Only the stack tells whether this thread runs a pool's job."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "concurrent.futures.thread":
            job = getattr(frame.f_locals.get("self"), "future", None)
            if job is not None and not job.done():
                _this_thread.caller = job
                # The job's own thread calls it, and before asyncio hears of the end.
                job._done_callbacks.insert(0, _end_job)
                return job
        elif module == "anyio._backends._asyncio" and (job := frame.f_locals.get("future")):
            if job not in _is_missed:
                _watch_soon(job, job)
            return job  # It ends on the loop's thread, so this one could not be told to forget it.
        frame = frame.f_back
    _this_thread.life = life = _Lifetime()
    _this_thread.caller = weakref.ref(life)
    return _this_thread.caller


def _end_job(job: Caller) -> None:
    _this_thread.caller = None
    for future in _awaited_as(job):
        _watch_soon(job, future)


def _watch_soon(job: Caller, future: Any) -> None:
    """A task that is cancelled between its future's result and its own next step never sees it.

    Nothing shows that afterwards, so this looks just before the step.
    """

    def watch() -> None:
        callbacks = list(future._callbacks or ())

        def look(_: object) -> None:
            tasks = (getattr(callback, "__self__", None) for callback, _ in callbacks)
            _is_missed[job] = any(getattr(task, "_must_cancel", False) for task in tasks)

        future.add_done_callback(look)
        for callback, context in callbacks:
            future.remove_done_callback(callback)
            future.add_done_callback(callback, context=context)

    _is_missed[job] = False
    with suppress(RuntimeError):  # The loop is closed.
        future.get_loop().call_soon_threadsafe(watch)


def is_main_thread(caller: Caller) -> bool:
    return type(caller) is weakref.ref and (life := caller()) is not None and life.is_main


def state_of(caller: Caller) -> Literal["running", "returned", "failed"]:
    """A thread does not say how it ended, so it is taken to have failed."""
    if isinstance(caller, weakref.ref):
        return "failed" if caller() is None else "running"
    if not caller.done():
        return "running"
    if caller.cancelled() or _was_abandoned(caller):
        return "failed"
    # Asking a task for its exception would keep asyncio from reporting it.
    failed = caller.get_stack() if hasattr(caller, "get_stack") else caller.exception() is not None
    return "failed" if failed else "returned"


def _was_abandoned(job: Caller) -> bool:
    """Whether a task gave up waiting for it."""
    return _is_missed.get(job) or any(future.cancelled() for future in _awaited_as(job))


def _awaited_as(job: Caller) -> Iterator[Any]:
    """The futures through which tasks wait for a pool's job. Only asyncio's callbacks know them."""
    for callback in getattr(job, "_done_callbacks", ()):
        if getattr(callback, "__module__", None) == "asyncio.futures":
            for cell in getattr(callback, "__closure__", None) or ():
                if _modules["asyncio"].isfuture(cell.cell_contents):
                    yield cell.cell_contents


class _Requested:
    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method
        update_wrapper(cast(Any, self), method)

    def __get__(self, instance: object, owner: object = None) -> Callable[..., object]:
        if instance is None:
            return self._method
        if (task := current_task()) is None:
            return MethodType(self._method, instance)
        return partial(self._method, instance, _request=(task, tick()))


def requested(method: F) -> F:
    """Give a method that is looked up in a task its `_request`, wherever it is then called."""
    return cast(F, _Requested(method))
