"""The tasks API: `django.tasks` from Django 6 on, and the package `django_tasks` before that."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stowq._errors import missing_extra


def _package() -> str:
    if find_spec("django") is None:
        raise missing_extra("django", "stowq.contrib.django")
    from django.conf import settings

    built_in = find_spec("django.tasks") is not None
    # A project may keep the package after it has moved to Django 6.
    if built_in and not (settings.configured and "django_tasks" in settings.INSTALLED_APPS):
        return "django.tasks"
    if find_spec("django_tasks") is None:
        raise ImportError("before Django 6 the tasks API is a package: pip install django-tasks")
    return "django_tasks"


_NAME = _package()
tasks: Any = import_module(_NAME)
base: Any = import_module(f"{_NAME}.base")
exceptions: Any = import_module(f"{_NAME}.exceptions")
InvalidTask: Any = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError
signals: Any = import_module(f"{_NAME}.signals")
BaseTaskBackend: Any = import_module(f"{_NAME}.backends.base").BaseTaskBackend
normalize_json: Any = import_module(
    "django.utils.json" if _NAME == "django.tasks" else "django_tasks.utils"
).normalize_json


def register_checks() -> None:
    """The package does so only if it is in INSTALLED_APPS, which nothing else here needs."""
    import_module(f"{_NAME}.checks")
