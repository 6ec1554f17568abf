"""Handles on both sides of a fork. Each case runs in a process of its own, away from pytest."""

import inspect

import pytest

from rig.queues import counts, drain, take

PRELUDE = """
import stowq, asyncio, contextlib, os, sys, threading
queue = stowq.Queue(sys.argv[1])
reader = queue.reader()

def in_child(function):
    if os.fork() == 0:
        function()
        sys.exit()
    assert os.wait()[1] == 0
"""


@pytest.fixture
def start(children, path):
    return lambda code: children.python(PRELUDE + inspect.cleandoc(code), path)


def test_both_sides_use_the_handles(queue, start):
    printed = start("""
        def work():
            queue.enqueue("child")
            with reader.recv() as message:
                print(message.value)
        queue.enqueue("parent")
        in_child(work)
        work()
    """).finish()
    assert (printed, counts(queue)) == (["parent", "child"], {"ready": 1})


@pytest.mark.parametrize("ending", ["None", "reader.close()", "queue.close()"])
def test_a_childs_end_releases_nothing_of_its_parents(queue, start, ending):
    queue.enqueue(1)
    parent = start(f"""
        held = reader.recv()
        in_child(lambda: {ending})
        print("gone")
        input()
        held.ack()
    """)
    parent.expect("gone")
    assert queue.reader().recv(0.15) is None
    parent.tell()
    parent.finish()
    assert counts(queue) == {}


def test_a_child_cannot_settle_its_parents_messages(queue, start):
    queue.enqueue_many(range(2))
    printed = start("""
        held, batch = reader.recv(), reader.recv_many(1)
        def meddle():
            for call in (held.ack, held.nack, held.release, held.reject, batch.ack):
                with contextlib.suppress(stowq.LeaseLost):
                    print(call, call())
            reader.ack_up_to(2)
        in_child(meddle)
        print(queue.stats().in_flight)
    """).finish()
    assert printed == ["2"]


def test_what_the_parent_had_appended_is_stored_once(queue, start):
    start("""
        queue.append("parent")
        in_child(lambda: queue.enqueue("child"))
        queue.close()
    """).finish()
    assert drain(queue.reader()) == ["child", "parent"]


@pytest.mark.parametrize("use", ["pass", "queue.enqueue('child')"], ids=["idle", "at work"])
def test_a_long_lived_child_does_not_keep_its_dead_parents_messages(queue, start, use):
    queue.enqueue("held")
    parent = start(f"""
        held = reader.recv()
        if os.fork() == 0:
            {use}
            print("forked")
        threading.Event().wait()
    """)
    parent.expect("forked")
    parent.kill()
    assert take(queue.reader()).value == "held"


def test_a_dead_childs_messages_come_back_to_its_parent(queue, start):
    queue.enqueue(1)
    printed = start("""
        in_child(lambda: (reader.recv(), os._exit(0)))
        print(reader.recv().attempt)
    """).finish()
    assert printed == ["2"]


def test_forking_while_other_threads_are_in_calls(queue, start):
    start("""
        queue.enqueue("so that no child has to import the codec")
        def churn():
            while True:
                queue.append(b"noise")
                queue.enqueue(b"noise")
                reader.recv_many(2).ack()
                stowq.Queue(queue.path).close()
        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
        for n in range(40):
            in_child(lambda: (queue.enqueue(n, delay=3600), reader.try_recv(), os._exit(0)))
    """).finish()
    assert queue.stats().delayed == 40


def test_asyncio_works_on_both_sides(queue, start):
    printed = start("""
        async def echo(value):
            receive = asyncio.ensure_future(reader.recv_async())
            await asyncio.sleep(0)
            await queue.enqueue_async(value)
            with await receive as message:
                print(message.value)
        asyncio.run(echo("before"))
        in_child(lambda: asyncio.run(echo("child")))
        asyncio.run(echo("after"))
    """).finish()
    assert printed == ["before", "child", "after"]


# A finder that holds up one import until the main thread is about to fork.
FORK_DURING_AN_IMPORT = """
importing, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

class SlowLoader:
    def __init__(self, loader):
        self.create_module, self.execute = loader.create_module, loader.exec_module

    def exec_module(self, module):
        importing.set()
        forking.wait()
        self.execute(module)

class Finder:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            spec = sys.meta_path[-1].find_spec(name, path)
            spec.loader = SlowLoader(spec.loader)
            return spec

sys.meta_path.insert(0, Finder())
thread = threading.Thread(target=lambda: {call})
thread.start()
importing.wait()
in_child(lambda: ({call}, print("done")))
thread.join()
"""


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("msgspec", "queue.enqueue(1)"),
        ("stowq._reports", "queue.stats()"),
        ("stowq.bus", "stowq.Bus()"),
        ("stowq._queue.consume", "(reader.close(), reader.consume(print))"),
        ("stowq._queue.async_writes", "asyncio.run(queue.enqueue_async(b''))"),
    ],
)
def test_a_fork_during_another_threads_first_call_leaves_a_usable_child(start, module, call):
    assert start(FORK_DURING_AN_IMPORT.format(module=module, call=call)).finish() == ["done"]


def test_a_child_forked_inside_a_mutex_does_not_free_it_under_another_thread(children):
    code = """
        import os, threading
        from stowq._os.locks import Mutex

        mutex = Mutex()
        with mutex:
            if os.fork():
                os.wait()
                os._exit(0)
            taker = threading.Thread(target=mutex.acquire)
            taker.start()
            taker.join()
        print(mutex.acquire(timeout=0))
    """
    assert children.python(code).finish() == ["False"]


def test_a_child_knows_the_thread_that_goes_on_with_planned_work(children):
    program = """
        import os, sys
        sys.modules.pop("threading", None)  # A site's hook may have imported it.
        import stowq._os.fork
        from stowq._os.threads import Scheduler
        import threading

        scheduler = Scheduler("stowq-planned")
        scheduler.later(60, print)
        if not os.fork():
            print("stowq-planned" in [each.name for each in threading.enumerate()], flush=True)
            os._exit(0)
        os.wait()
    """
    assert children.python(program).finish() == ["True"]
