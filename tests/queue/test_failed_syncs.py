"""Every thread that shares a handle hears of a sync that may have lost its appends."""

import sys
from threading import Thread

import pytest

import stowq
from rig.queues import drain
from rig.tracing import SYNCS, Tracer


def call_in_threads(path, durability):
    """Makes each call that it is told in a new thread, and prints how that ended."""

    queue = stowq.Queue(path, durability=durability, write_buffer=1, groups=["default"])
    queue.enqueue("confirmed")
    queue.sync()
    calls = {
        "append": lambda: queue.append("appended"),
        "enqueue": lambda: queue.enqueue("late"),
        "reopen": lambda: stowq.Queue(path).close(),
    }

    def call(name):
        try:
            calls.get(name, lambda: getattr(queue, name)())()
            print("ok")
        except stowq.Error as error:
            print(type(error).__name__)

    print("ready")
    for line in sys.stdin:
        thread = Thread(target=call, args=[line.strip()])
        thread.start()
        thread.join()


@pytest.mark.parametrize("is_recovered", [False, True], ids=["poisoned", "recovered"])
@pytest.mark.parametrize("durability", ["disk", "process"])
def test_no_commit_sync_or_close_returns_over_another_threads_failed_sync(
    children, path, durability, is_recovered
):
    child = children.python(call_in_threads, path, durability)
    child.expect("ready")

    def ask(*calls):
        return [child.tell(call) or child.line() for call in calls]

    tracer = Tracer(children, child, SYNCS, "error=EIO")
    assert ask("append") == ["ok"]
    assert ask("sync") == ["Poisoned"]
    tracer.detach()
    if is_recovered:
        assert ask("reopen") == ["ok"]
    confirming = ["commit", "sync", *["enqueue"] * (durability == "disk"), "close"]
    assert ask(*confirming) == ["Poisoned"] * len(confirming)
    child.finish()
    with stowq.Queue(path) as queue:
        queue.enqueue("after")
        assert drain(queue.reader()) == ["confirmed", "appended", "after"]
