"""Which system the tests run on."""

import sys
from pathlib import Path

from stowq._native import PORTABLE

WINDOWS = sys.platform == "win32"
LINUX = sys.platform == "linux" and not PORTABLE
LOOPS = ("asyncio",) if WINDOWS else ("asyncio", "uvloop")

_SCRIPT = Path(sys.executable).with_name("stowq")
STOWQ_COMMAND = (sys.executable, "-P", "-m", "stowq") if WINDOWS else (_SCRIPT,)
"""The start of a command line that runs this environment's `stowq`."""
