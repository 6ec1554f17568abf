"""Checks of users' arguments, made before anything is stored."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from stowq._queue.options import given, to_stored
from stowq.pure._left_out import refuse
from stowq.pure._manifest import OPTION_RANGES

_GROUP_NAME = re.compile(r"[^/\\\x00-\x1f\x7f-\x9f]+")
_MAX_GROUP_BYTES = 255
_LIMITS = ("max_items", "max_bytes", "max_age", "overflow", "max_dead")


def stored_options(**options: object) -> Mapping[str, int | None]:
    """Those that were not left out, as the manifest has them."""
    for name in given({name: options[name] for name in _LIMITS}):
        refuse(f"setting {name}")
    stored = to_stored(given(options))
    for name, allowed in OPTION_RANGES.items():
        if stored.get(name, allowed[0]) not in allowed:
            raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}")
    return stored


def directory(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path) or "://" in str(path):
        raise ValueError(f"path must name a directory, not {path!r}")
    return Path(path).absolute()


def group_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a group's name must be text, not {type(name).__name__}")
    well_formed = _GROUP_NAME.fullmatch(name) and name == name.strip() and name not in (".", "..")
    if not well_formed or len(name.encode()) > _MAX_GROUP_BYTES:
        raise ValueError(
            f"a group's name takes 1 to {_MAX_GROUP_BYTES} bytes, with no slash, no control "
            f"character and no space at either end, not {name[:300]!r}"
        )
    return name
