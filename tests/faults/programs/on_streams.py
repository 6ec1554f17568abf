"""The `stowq` command in a process that has a mishap: `on_streams.py serve ...`."""

import mishaps

from stowq.cli import main

mishaps.start(None)
main()
