"""What a fork and a normal exit need. The extension closes its own descriptors in a child."""

from __future__ import annotations

import _thread  # `threading` is slow to import, and gevent replaces its locks.
import atexit
import functools
import os
import sys
import time
from _weakref import ref  # `weakref` too is slow to import.
from _weakrefset import WeakSet
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from importlib import import_module
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from stowq._errors import storage_error

Hook: TypeAlias = Callable[[], object]
H = TypeVar("H", bound=Hook)

# A thread in `no_fork` may be waiting for one that the fork has shut out, so the fork gives way.
_GIVE_WAY_AFTER = 0.01
_GIVE_WAY_FOR = 0.02
# It may also need a lock that the forking thread holds, and the fork must not hang for that.
_LONGEST_WAIT = 30


class _Hooks:
    """In the order of registration, so that an object may use those that it was built on."""

    def __init__(self) -> None:
        self._hooks: dict[object, Callable[[], Hook | None]] = {}

    def add(self, hook: Hook) -> None:
        key = object()
        hooks = self._hooks
        if isinstance(hook, MethodType):
            # Not a `WeakMethod`, whose own callback can fail while the interpreter shuts down.
            function, owner = hook.__func__, ref(hook.__self__, lambda _: hooks.pop(key))
            hooks[key] = lambda: None if (it := owner()) is None else MethodType(function, it)
        else:
            hooks[key] = lambda: hook

    def run(self) -> None:
        with ExitStack() as calls:  # One that fails does not keep the others from running.
            for reference in reversed(self._hooks.copy().values()):
                if (hook := reference()) is not None:
                    calls.callback(hook)


_before, _in_child = _Hooks(), _Hooks()
_this_thread = _thread._local()
# Each thread has a lock that it holds inside `no_fork`. A fork takes them all, and the list's own.
_list_lock = _thread.RLock()
_thread_locks: WeakSet[Any] = WeakSet()


def before_fork(hook: H) -> H:
    """Call `hook` before each fork, once no other thread is in `no_fork`. Methods are weak."""
    _before.add(hook)
    return hook


def after_fork(hook: H) -> H:
    """Call `hook` in each forked child, which has no other thread. Methods are weak."""
    _in_child.add(hook)
    return hook


def no_fork() -> AbstractContextManager[object]:
    """Makes other threads' forks wait, and nothing else.

    It goes around what a child must not inherit half done: a late import, a call into SQLite, or
    opening a descriptor and noting it for `after_fork`. Wait for no other process inside it.
    """
    lock: AbstractContextManager[object] | None = getattr(_this_thread, "lock", None)
    if lock is None:
        with _list_lock:
            _thread_locks.add(lock := _thread.RLock())
            _this_thread.lock = lock
    return lock


@functools.cache
def load(module: str) -> Any:
    """A module that is imported at first use, since it is slow to import or optional."""
    with no_fork():
        try:
            import_module(module)
        except OSError as error:
            if error.errno is None:
                raise
            raise storage_error(error) from error
    if (loaded := imported(module)) is None:
        raise RuntimeError(
            "this call has interrupted the first stowq call of its kind, as one in a signal "
            "handler can. Set a flag there, and make the call after the handler"
        )
    return loaded


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 gives it, which a forked child may inherit taken."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()


def _stop_other_threads() -> None:
    give_up_at = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < give_up_at:
        with ExitStack() as held:
            held.enter_context(_list_lock)
            for lock in list(_thread_locks):
                if not lock.acquire(timeout=_GIVE_WAY_AFTER):
                    break
                held.callback(lock.release)
            else:
                _this_thread.held = held.pop_all()
                break
        _give_way()
    _before.run()


def _give_way() -> None:
    # The logging module's own hook may have taken its lock already, and most imports need that.
    logging_lock: Any = getattr(sys.modules.get("logging"), "_lock", None)
    with ExitStack() as afterwards:
        with suppress(AttributeError, RuntimeError):  # There is none, or it is not ours.
            logging_lock.release()
            afterwards.callback(logging_lock.acquire)
        time.sleep(_GIVE_WAY_FOR)


def _resume_other_threads() -> None:
    if held := vars(_this_thread).pop("held", None):
        held.close()


def _start_child(turn: int) -> None:
    if turn == _last_turn:
        try:
            _in_child.run()
        finally:
            _resume_other_threads()


def follow_threading() -> None:
    """Run a child's hooks after that of `threading`, which forgets any thread that they start."""
    global _last_turn
    if sys.platform != "win32" and not _had_threading:
        os.register_at_fork(after_in_child=functools.partial(_start_child, 1))
        _last_turn = 1


_last_turn, _had_threading = 0, "threading" in sys.modules
if sys.platform != "win32":
    os.register_at_fork(
        before=_stop_other_threads,
        after_in_parent=_resume_other_threads,
        after_in_child=functools.partial(_start_child, 0),
    )


def at_exit(hook: Callable[[], None]) -> Callable[[], None]:
    """`atexit.register`, also for a child that `multiprocessing` forks. `hook` may run twice."""
    atexit.register(hook)
    _add_finalizer(hook)
    _add_after_fork(hook)  # A fork server's child imports the program before it starts.
    after_fork(lambda: _add_after_fork(hook))
    return hook


def _add_finalizer(hook: Callable[[], None]) -> None:
    """Such a child skips `atexit`, but runs these. The module is slow to import, and it has it."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, hook, exitpriority=-1)


def _add_after_fork(hook: Callable[[], None]) -> None:
    """The child is about to clear its finalizers, and then runs what is registered here."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(hook, _add_finalizer)


def imported(name: str) -> Any:
    """A library if the program has imported it, or None. One that is half imported is not."""
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        return None
    return module
