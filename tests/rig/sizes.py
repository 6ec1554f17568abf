"""STOWQ_FULL=1 runs the tests that have a size at their full one."""

import os

FULL = os.environ.get("STOWQ_FULL") == "1"
