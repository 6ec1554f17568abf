"""Libraries that stowq heeds only if the program has imported them."""

import sys
from typing import Any


def imported(name: str) -> Any:
    """The module, or None. A module is listed, though still empty, while a thread imports it."""
    module = sys.modules.get(name)
    if module is None or getattr(getattr(module, "__spec__", None), "_initializing", False):
        return None
    return module
