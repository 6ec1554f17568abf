"""The directory that a `stowq://` URL names."""

import os
from urllib.parse import unquote

from stowq._backend.location import shown


def directory_of(url: str | None) -> str:
    scheme, _, rest = (url or "").partition("://")
    host, _, path = rest.partition("/")
    if scheme.lower() != "stowq" or not path.strip("/"):
        fault = "names no directory"
    elif host not in ("", "localhost"):
        fault = "names a host or a relative path"
    elif "?" in path:
        fault = "has a query (options go in Celery's transport options, and a path's ? is %3F)"
    elif "#" in path:
        fault = "has a # (in a path that is %23)"
    else:
        try:
            path = unquote(path.lstrip("/"), errors="strict")
            return path if os.path.splitdrive(path)[0] else f"/{path}"
        except UnicodeDecodeError:
            fault = "has an escape that is not UTF-8 (a path's % is %25)"
    raise ValueError(
        f"the URL {shown(url or '')!r} {fault}: write three slashes and an absolute path, "
        "as in stowq:///srv/data/celery or stowq:///C:/data/celery"
    )
