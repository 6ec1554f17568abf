"""Which system the tests run on."""

import sys
from pathlib import Path

WINDOWS = sys.platform == "win32"
LOOPS = ("asyncio",) if WINDOWS else ("asyncio", "uvloop")

_SCRIPT = Path(sys.executable).with_name("stowq")
STOWQ = (sys.executable, "-P", "-m", "stowq") if WINDOWS else (_SCRIPT,)
"""The start of a command line that runs this environment's `stowq`."""
