"""The tasks API: `django.tasks` from Django 6 on, and the package `django_tasks` before that.

It also finds a Django task by its path, which is that of its function, whatever the task is called.
"""

import logging
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stowq._errors import missing_extra
from stowq._os.fork import load, no_fork
from stowq.tasks._registry import Origin

_log = logging.getLogger("stowq.tasks")
_made: dict[str, tuple[Any, Origin]] = {}


def _package() -> str:
    if find_spec("django") is None:
        raise missing_extra("django", "stowq.contrib.django")
    settings = load("django.conf").settings
    built_in = find_spec("django.tasks") is not None
    # A project may keep the package after it has moved to Django 6.
    if built_in and not (settings.configured and "django_tasks" in settings.INSTALLED_APPS):
        return "django.tasks"
    if find_spec("django_tasks") is None:
        raise ImportError("before Django 6 the tasks API is a package: pip install django-tasks")
    return "django_tasks"


PACKAGE = _package()
tasks: Any = import_module(PACKAGE)
base: Any = import_module(f"{PACKAGE}.base")
exceptions: Any = import_module(f"{PACKAGE}.exceptions")
InvalidTask: Any = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError
signals: Any = import_module(f"{PACKAGE}.signals")
BaseTaskBackend: Any = import_module(f"{PACKAGE}.backends.base").BaseTaskBackend
normalize_json: Any = import_module(
    "django.utils.json" if PACKAGE == "django.tasks" else "django_tasks.utils"
).normalize_json


def remember(task: Any) -> None:
    """Django has each task validated as it is made, in whichever module that is."""
    path, definition = task.module_path, Origin.here(task.func)
    earlier = _made.get(path)
    if earlier and earlier[0].func is task.func:
        return
    if earlier and not definition.repeats(earlier[1]):
        raise InvalidTask(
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
        with no_fork():
            namespace = vars(import_module(module))
    except Exception as error:
        _log.error("the task %r cannot be imported: %r", path, error)
        return None
    # Not `isinstance`, which would evaluate a module's lazy objects.
    found = {key: each for key, each in namespace.items() if issubclass(type(each), base.Task)}
    renamed = (task for task in found.values() if task.module_path == path)
    return found.get(name) or next(renamed, None) or made_at(path)
