import sys

# These ask about the GIL, which an ordinary build always has.
collect_ignore = [] if "free-threading" in sys.version else ["test_no_gil.py"]
