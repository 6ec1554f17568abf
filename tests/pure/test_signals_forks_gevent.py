"""Calls from a signal handler, a fork at any moment, and gevent."""

import pytest

import stowq
import stowq.pure
from rig import needs
from rig.queues import values_of

# The signal comes in the middle of a write, while the queue's lock is held.
INTERRUPTED = """
    import os, signal, sys, stowq, stowq.pure
    queue = stowq.pure.Queue(sys.argv[1])
    reader, journal = queue.reader(), stowq.pure._journal
    def interrupted(*arguments):
        journal.write_at = os.pwrite
        signal.raise_signal(signal.SIGTERM)
        return os.pwrite(*arguments)
    signal.signal(signal.SIGTERM, lambda *_: handler())
    journal.write_at = interrupted"""


@pytest.mark.parametrize("handle", ["queue", "reader"])
def test_close_works_in_a_signal_handler(path, children, handle):
    code = f"""
    handler = {handle}.close
    queue.enqueue("stored")
    for message in reader:
        pass
    print({handle}.closed)
    """
    child = children.python(INTERRUPTED + code, path)
    assert (child.finish(), child.stderr) == (["True"], "")
    with stowq.Queue(path) as queue:
        assert (queue.reader().recv(0).attempt, queue.stats().torn_tails) == (1, 0)


def test_another_call_in_a_signal_handler_raises_if_it_has_interrupted_one(path, children):
    code = """
    def handler():
        try:
            queue.enqueue("handler's")
        except RuntimeError:
            print("refused")
    queue.enqueue("stored")
    """
    assert children.python(INTERRUPTED + code, path).finish() == ["refused"]
    with stowq.Queue(path) as queue:
        assert values_of(queue.replay()) == ["stored"]


def test_a_child_that_is_forked_during_the_opening_does_not_keep_the_directory(path, children):
    code = """
        import os, signal, sys, threading, stowq.pure
        opening, forked = threading.Event(), threading.Event()
        def pause(event, arguments):
            if event == "os.rename" and not opening.is_set():
                opening.set()
                forked.wait()
        sys.addaudithook(pause)
        opened = []
        thread = threading.Thread(target=lambda: opened.append(stowq.pure.Queue(sys.argv[1])))
        thread.start()
        opening.wait()
        if os.fork() == 0:
            with stowq.pure.Queue(sys.argv[1] + "-own") as own:
                print(own.enqueue("child's"))
        else:
            forked.set()
            thread.join()
            print(0)
        signal.pause()
    """
    parent = children.python(code, path)
    assert [parent.line(), parent.line()] == ["0", "0"]
    parent.kill()
    stowq.pure.Queue(path).close()


def test_under_gevent_a_wait_lets_other_greenlets_run(path, children):
    needs.module("gevent")
    code = """
        from gevent import monkey; monkey.patch_all()
        import gevent, sys, stowq.pure
        with stowq.pure.Queue(sys.argv[1]) as queue:
            receiving = gevent.spawn(queue.reader().recv)
            gevent.sleep(0)
            queue.enqueue("from another greenlet")
            print(receiving.get().value)
    """
    child = children.python(code, path)
    assert (child.finish(), child.stderr) == (["from another greenlet"], "")
