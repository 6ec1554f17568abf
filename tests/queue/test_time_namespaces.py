"""A lease lasts its time for processes whose monotonic clocks differ, as containers' can."""

import sys

import pytest

from rig import needs
from rig.queues import take

RECEIVE = """
import sys, stowq
message = stowq.Queue(sys.argv[1]).reader(lease=float(sys.argv[2])).recv(timeout=0)
print(message and message.value)
input()
"""


@pytest.fixture
def receive_an_hour_ahead(children, path):
    def start(lease):
        needs.root()
        unshare = [needs.program("unshare"), "--time", "--fork", "--monotonic", "3600"]
        return children.start(*unshare, sys.executable, "-c", RECEIVE, path, lease)

    return start


def test_a_reader_whose_clock_is_ahead_ends_no_lease_early(queue, receive_an_hour_ahead):
    queue.enqueue("held")
    message = take(queue.reader(lease=600))
    receive_an_hour_ahead(600).expect("None")
    message.ack()


def test_the_lease_of_a_holder_whose_clock_is_ahead_ends(queue, reader, receive_an_hour_ahead):
    queue.enqueue("held")
    holder = receive_an_hour_ahead(0.05)
    holder.expect("held")
    assert take(reader).attempt == 2
    assert holder.alive
