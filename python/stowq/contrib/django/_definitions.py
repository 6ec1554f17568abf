"""Finds a Django task by its path, which is that of its function, whatever the task is called."""

from __future__ import annotations

import logging
from importlib import import_module
from typing import Any

from stowq.contrib.django import _api
from stowq.tasks._registry import Origin

_log = logging.getLogger("stowq.tasks")

_made: dict[str, tuple[Any, Origin]] = {}


def remember(task: Any) -> None:
    """Django has each task validated as it is made, in whichever module that is."""
    path, definition = task.module_path, Origin.here(task.func)
    earlier = _made.get(path)
    if earlier and earlier[0].func is task.func:
        return
    if earlier and not definition.repeats(earlier[1]):
        raise _api.InvalidTask(
            f"two tasks have the path {path!r}, so a worker could not tell them apart: give each "
            "a function of its own"
        )
    _made[path] = task, definition


def made_at(path: str) -> Any:
    """The task with this path that this process has made, or None."""
    return _made[path][0] if path in _made else None


def imported_from(path: str) -> Any:
    """The task with this path, or None. Nothing else that a job may name is ever called."""
    module, _, name = path.rpartition(".")
    try:
        namespace = vars(import_module(module))
    except Exception as error:
        _log.error("the task %r cannot be imported: %r", path, error)
        return None
    # Not `isinstance`, which would evaluate a module's lazy objects.
    tasks = {key: each for key, each in namespace.items() if issubclass(type(each), _api.base.Task)}
    renamed = (task for task in tasks.values() if task.module_path == path)
    return tasks.get(name) or next(renamed, None) or made_at(path)
