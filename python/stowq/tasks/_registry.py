"""`Registry`: an application's tasks, schedules and hooks, and the rules for naming a task."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self, TypeVar

from stowq._backend.location import remote
from stowq._errors import Unsupported
from stowq._os.fork import imported
from stowq.tasks._cron import Schedule
from stowq.tasks._definition import TaskDefinition
from stowq.tasks._outbox import Outbox
from stowq.tasks._running import Hooks
from stowq.tasks._signature import layers
from stowq.tasks._store.ids import checked_queue
from stowq.tasks._store.jobs import JobStore

H = TypeVar("H")


class Registry:
    """All that an application declares, which is all that a worker needs."""

    def __init__(self, store: JobStore, queues: Iterable[str], outbox: Outbox | None) -> None:
        self.store = store
        """Where new jobs go. `testing()` puts another store here for a while."""
        self.tasks: dict[str, TaskDefinition] = {}
        self.schedules: dict[str, Schedule] = {}
        self.hooks = Hooks()
        self.outbox = outbox
        self.queue_names = dict.fromkeys([*map(checked_queue, queues), "default"])
        """An ordered set."""
        self.load_task: Callable[[str], TaskDefinition | None] = lambda name: None
        """For a framework that finds a task only when a job names it."""
        self._modules: dict[str, None] = {}
        self._origins: dict[str, Origin] = {}
        self._script_names: dict[str, TaskDefinition | None] = {}
        self.note_declaration()

    def add(self, task: TaskDefinition, script_name: str | None) -> None:
        """The task also answers to `script_name`, unless that may mean another function."""
        self.check_limits(task)
        earlier, origin = self.tasks.get(task.name), Origin.here(task.function)
        if not origin.repeats(self._origins.get(task.name, origin)):
            raise ValueError(f"two tasks have the name {task.name!r}: give one another with name=")
        if earlier is not None and earlier.function != task.function:
            # The new definition declares its own.
            self.schedules = {n: s for n, s in self.schedules.items() if s.task.name != task.name}
        self._origins[task.name] = origin
        self.tasks[task.name] = task
        self.note_declaration()
        self.queue_names[task.queue] = None
        if script_name and script_name != task.name and not _is_taken(script_name, task.function):
            ambiguous = self._script_names.get(script_name, earlier) is not earlier
            self._script_names[script_name] = None if ambiguous else task

    def check_limits(self, task: TaskDefinition) -> None:
        if task.limits_tenants and remote(os.fspath(self.store.path)):
            raise Unsupported(
                f"{task.name} has a limit for each tenant, and {self.store.shown} keeps no "
                "tenants: use rate_limit and concurrency, or keep the jobs in a directory"
            )

    def find(self, name: str) -> TaskDefinition | None:
        return self.tasks.get(name) or self._script_names.get(name) or self.load_task(name)

    def add_hook(self, hooks: list[Any], hook: H) -> H:
        """`hooks` is one of the lists in `self.hooks`."""
        hooks.append(hook)
        self.note_declaration()
        return hook

    def note_declaration(self) -> None:
        """Remember the module whose top-level code is declaring a part of the application."""
        frame = _module_frame()
        self._modules[frame.f_globals.get("__name__", "") if frame else ""] = None

    def importable_modules(self) -> list[str]:
        """The modules whose import declares the whole application again, or none if none would."""
        return list(self._modules) if all(map(_is_importable, self._modules)) else []


def _module_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame


def _is_importable(name: str) -> bool:
    """One that is still being imported is not: its import would start a worker again."""
    if name in ("__main__", "__mp_main__") or not getattr(imported(name), "__spec__", None):
        return False
    # It may have been loaded from a path. `find_spec` of importlib would trust `sys.modules`.
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def default_name(function: Callable[..., Any]) -> str:
    """It is the same whether the function's module is imported or run as a script."""
    if not hasattr(function, "__qualname__") or function.__name__ == "<lambda>":
        raise TypeError(f"{function!r} has no name of its own, so its task needs name=")
    if function.__module__ not in ("__main__", "__mp_main__"):
        return f"{function.__module__}.{function.__qualname__}"
    if spec := _namespace(function).get("__spec__"):  # python -m
        return f"{spec.name}.{function.__qualname__}"
    return script_name(function) or f"__main__.{function.__qualname__}"


def script_name(function: Callable[..., Any]) -> str | None:
    """The name that `function` has when its file is run as a script.

    It differs from the imported name only if the file's place alone does not tell how it is
    imported, as in a package with no `__init__.py`. A worker answers to both, if it can import no
    other module of that name.
    """
    file = _namespace(function).get("__file__")
    if not file:
        return None
    path = Path(file).absolute()
    parts = [] if path.stem == "__init__" else [path.stem]
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        parts.insert(0, folder.name)
    return ".".join([*parts, function.__qualname__])


def _is_taken(name: str, function: Callable[..., Any]) -> bool:
    """Whether the module in `name` is another file than `function`'s. This imports nothing."""
    package, *inner = name.removesuffix(f".{function.__qualname__}").split(".")
    files: list[str] = []
    with suppress(ImportError, ValueError):
        if (spec := find_spec(package)) and inner:
            stems = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
            files = [f"{stem}{ending}" for stem in stems for ending in (".py", "/__init__.py")]
        elif spec and spec.origin:
            files = [spec.origin]
    own = os.path.realpath(_namespace(function)["__file__"])
    return any(os.path.exists(file) and os.path.realpath(file) != own for file in files)


class Origin(NamedTuple):
    """A function, and the run of a module's code that made it a task."""

    function: Callable[..., Any]
    module_run: CodeType | None

    @classmethod
    def here(cls, function: Callable[..., Any]) -> Self:
        frame = _module_frame()
        # Each import or reload of a file has a code object of its own.
        return cls(function, frame.f_code if frame and "__file__" in frame.f_globals else None)

    def repeats(self, earlier: Self) -> bool:
        """Whether this is `earlier`, or what that became when its module was run again."""
        one, other = self.function, earlier.function
        if one is other or (inspect.ismethod(one) and one == other):
            return True
        run, earlier_run = self.module_run, earlier.module_run
        if run and earlier_run and _is_rerun(run, earlier_run):
            return True
        # The function's own module may have been reloaded, apart from the code that registers it.
        new, old = _code(one), _code(other)
        if not (new and old and new is not old and new.co_qualname == old.co_qualname):
            return False
        if _namespace(one) is _namespace(other) and _is_typed_in(new, _namespace(one)):
            return True
        return _is_rerun(new, old) and not (run and run.co_filename == new.co_filename)


def _code(function: Callable[..., Any]) -> CodeType | None:
    *_, inner = layers(function)
    code: CodeType | None = getattr(inner, "__code__", None)
    return None if code is None or "<" in code.co_qualname else code


def _is_typed_in(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether it is from a notebook's cell or a prompt, and not from its module's own file."""
    file = namespace.get("__file__")
    return not file or os.path.realpath(file) != os.path.realpath(code.co_filename)


def _is_rerun(one: CodeType, other: CodeType) -> bool:
    if one is other or one.co_filename.startswith("<"):  # such as "<string>", which is no file
        return False
    return os.path.realpath(one.co_filename) == os.path.realpath(other.co_filename)


def _namespace(function: Callable[..., Any]) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})
