"""How often a loop or a greenlet looks for what only a thread can sleep on."""

from stowq._os.waiting import Backoff

# The descriptor stays readable while a batch fills, so a lingering call looks this often.
LINGER_STEP = 0.005


def room_backoff() -> Backoff:
    """Only a thread can sleep until there is room, so other writers try again, ever less often."""
    return Backoff(0.001, 0.05)
