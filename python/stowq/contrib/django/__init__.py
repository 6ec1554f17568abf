"""A back end for Django's tasks API, and the command `manage.py stowq_worker`.

INSTALLED_APPS += ["stowq.contrib.django"]
TASKS = {"default": {"BACKEND": "stowq.contrib.django.Backend", "OPTIONS": {"PATH": "data/tasks"}}}
"""

from typing import TYPE_CHECKING

from stowq._os.fork import load as _load

if TYPE_CHECKING:
    from stowq.contrib.django._backend import Backend

__all__ = ["Backend"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Django imports an app's package before much of itself can be used.
        if name != "Backend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _load(f"{__name__}._backend").Backend
