"""Waits under gevent. Each case runs in a patched process, in which a greenlet ends the wait."""

import inspect

import pytest

from rig import needs
from rig.stalls import stall

PATCH = "from gevent import monkey; monkey.patch_all()\n"
OPEN = """
import sys, stowq
queue = stowq.Queue(sys.argv[1], max_items=2, write_buffer=1, keep=60)
reader = queue.reader()
"""


@pytest.fixture(params=["patched first", "patched after the open"])
def run(request, children, path):
    needs.module("gevent")
    prelude = PATCH + OPEN if request.param == "patched first" else OPEN + PATCH

    def run(code):
        return children.python(f"{prelude}import gevent\n{inspect.cleandoc(code)}", path).finish()

    return run


@pytest.mark.parametrize(
    "wait",
    [
        "reader.recv()",
        "reader.recv(60)",
        "reader.recv_many(5)[0]",
        "next(reader)",
        "next(queue.replay(follow=True))",
    ],
)
def test_a_receive_lets_the_greenlet_run_that_it_waits_for(run, wait):
    assert run(f"gevent.spawn(queue.enqueue, 7); print({wait}.value)") == ["7"]


def test_a_batch_fills_while_it_lingers(run):
    printed = run("""
        queue.enqueue(1)
        gevent.spawn(queue.enqueue, 2)
        print(reader.recv_many(2, linger=60).values)
    """)
    assert printed == ["[1, 2]"]


@pytest.mark.parametrize(
    "write",
    [
        "queue.enqueue(3)",
        "queue.enqueue_many([3])",
        "queue.append(3); queue.commit()",
        "queue.append(3); queue.append(4); queue.commit()",
    ],
)
def test_a_write_lets_the_greenlet_run_that_makes_room(run, write):
    printed = run(f"""
        queue.enqueue_many([1, 2])
        gevent.spawn(lambda: reader.recv_many(2).ack())
        {write}
        print(reader.recv().value)
    """)
    assert printed == ["3"]


def test_timeouts_and_closes_end_the_waits(run):
    printed = run("""
        print(reader.recv(0.01), len(reader.recv_many(2, timeout=0.01)))
        gevent.spawn(reader.close)
        print(list(reader))
        queue.enqueue_many([1, 2])
        try:
            queue.enqueue(3, timeout=0.01)
        except stowq.Full:
            print("full", [record.value for record in queue.replay()])
    """)
    assert printed == ["None 0", "[]", "full [1, 2]"]


def test_a_killed_greenlet_has_taken_nothing(run):
    printed = run("""
        waiting = gevent.spawn(reader.recv)
        gevent.sleep(0)
        queue.enqueue(1)
        waiting.kill()
        print(reader.recv().attempt)
    """)
    assert printed == ["1"]


def test_a_timeout_does_not_start_the_wait_for_a_stalled_lock_afresh(children, path):
    needs.module("gevent")
    waiter = children.python(
        f"""{PATCH}{OPEN}
import contextlib, gevent
print("open")
sys.stdin.read()
with contextlib.suppress(stowq.Stalled):
    reader.try_recv()
try:
    with gevent.Timeout(2.9):  # A fresh wait takes three seconds.
        reader.recv(0.01)
except stowq.Stalled:
    print("stalled")
""",
        path,
    )
    waiter.expect("open")
    stall(children, path)
    assert waiter.finish() == ["stalled"]
