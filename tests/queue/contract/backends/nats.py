"""The queue on a NATS server. docs/scaling.md lists the same differences for users."""

from contextlib import contextmanager
from functools import partial

import stowq
from rig import jetstream

# The caller's loop does no I/O here, so a second kind of loop would show nothing more.
CALLS = ("sync", "asyncio")

_NOT_ATOMIC = "JetStream cannot store a batch all or nothing"
_NO_KEYS = "later messages overtake one that waits for a retry"
_NO_TENANTS = "a consumer delivers in the order of storing"
UNSUPPORTED = {
    "keys::*": _NO_KEYS,
    "priorities::a_keys_order_*": _NO_KEYS,
    "expiry::the_rest_of_its_key_*": _NO_KEYS,
    # All but those of bad arguments.
    **dict.fromkeys(["tenants::[!a]*", "tenants::a_[!b]*", "tenants::a_batch_*"], _NO_TENANTS),
    "completion::a_dead_letter_*": "a retry is a write, which a complete stream refuses",
    "enqueue::a_batch_is_stored_in_order": _NOT_ATOMIC,
    "enqueue::batches_from_two_threads_do_not_interleave": _NOT_ATOMIC,
    "limits::a_batch_gets_room_for_all_of_it_or_none": _NOT_ATOMIC,
    "options::compression_*": "compression is a setting of the server's",
    "steering::seek_leaves_held_messages_*": "a seek makes the consumer anew",
}
EXEMPT = {
    "delays::*_in_the_order_of_their_times": "those that fall due together come by position",
}


@contextmanager
def fresh(request):
    with jetstream.fresh_url(request, f"?ack_wait={jetstream.ACK_WAIT}") as url:
        yield partial(stowq.nats.Queue, url)
