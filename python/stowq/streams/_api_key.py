"""The key that opens every route."""

from __future__ import annotations

import os
import re
import secrets
from typing import NamedTuple

from stowq._os.files import replace_durably, share
from stowq.streams._catalog import Catalog

VARIABLE = "STOWQ_API_KEY"
FILE = "api-key"
# What survives the journey in a header unchanged.
KEY = r"^[!-~]([ -~]*[!-~])?$"


class ApiKey(NamedTuple):
    secret: bytes
    source: str

    def __repr__(self) -> str:
        return f"<the API key from {self.source}>"


def find_api_key(catalog: Catalog, given: str | None) -> ApiKey:
    """`given`, else the environment's, else the directory's, which is made if it is missing."""
    path = catalog.root / FILE
    share(path)
    if given is not None:
        return _checked(given, "api_key")
    if os.environ.get(VARIABLE):
        return _checked(os.environ[VARIABLE], VARIABLE)
    with catalog.lock():
        if not path.exists():
            key = f"stowq_{secrets.token_urlsafe(32)}\n"
            replace_durably(path, key.encode(), draft=catalog.run / "key-draft")
        return _checked(path.read_text("utf-8-sig", errors="replace"), str(path))


def _checked(key: object, source: str) -> ApiKey:
    if not isinstance(key, str):
        raise TypeError(f"{source} must be text, not {type(key).__name__}")
    if not re.fullmatch(KEY, key.strip()):
        raise ValueError(f"{source} must hold a key: one line of printable ASCII, not empty")
    return ApiKey(key.strip().encode(), source)
