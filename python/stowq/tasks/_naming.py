"""A task's default name, the same whether its module is imported or run as a script,
and whether two functions may share one.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple


def default_name(function: Callable[..., Any]) -> str:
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
    imported, as in a package with no `__init__.py`. A worker answers to both.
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


class Definition(NamedTuple):
    """A function, and the run of a module's code that made it a task."""

    function: Callable[..., Any]
    module_run: CodeType | None

    @classmethod
    def here(cls, function: Callable[..., Any]) -> Definition:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        # Each import or reload of a file has a code object of its own.
        return cls(function, frame.f_code if frame and "__file__" in frame.f_globals else None)

    def repeats(self, earlier: Definition) -> bool:
        """Whether this is `earlier`, or what that became when its module was run again."""
        one, other = self.function, earlier.function
        if one is other or (inspect.ismethod(one) and one == other):
            return True
        if (
            self.module_run
            and earlier.module_run
            and _is_rerun(self.module_run, earlier.module_run)
        ):
            return True
        # The function's own module may have been reloaded, apart from the code that registers it.
        new, old = _code(one), _code(other)
        if not (new and old and _is_rerun(new, old) and new.co_qualname == old.co_qualname):
            return False
        return not (self.module_run and self.module_run.co_filename == new.co_filename)


def layers(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`function`, and then each that it wraps, through decorators and partials."""
    seen: list[Any] = []
    layer: Any = function
    while layer is not None and not any(layer is each for each in seen):
        seen.append(layer)
        yield layer
        layer = getattr(layer, "__wrapped__", layer.func if isinstance(layer, partial) else None)


def _code(function: Callable[..., Any]) -> CodeType | None:
    *_, inner = layers(function)
    code: CodeType | None = getattr(inner, "__code__", None)
    return None if code is None or "<" in code.co_qualname else code


def _is_rerun(one: CodeType, other: CodeType) -> bool:
    if one is other or one.co_filename.startswith("<"):  # such as "<string>", which is no file
        return False
    return os.path.realpath(one.co_filename) == os.path.realpath(other.co_filename)


def _namespace(function: Callable[..., Any]) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})
