"""Calls from a signal handler, a fork at any moment, and gevent."""

import pytest

from rig import needs
from rig.queues import counts, drain


@pytest.mark.parametrize("handle", ["queue", "reader"])
def test_close_in_a_signal_handler_ends_a_busy_loop(url, queue, children, handle):
    child = children.python(
        f"""
        import signal, sys, stowq
        for round in range(20):
            queue = stowq.nats.Queue(sys.argv[1])
            reader = queue.reader()
            signal.signal(signal.SIGALRM, lambda *_: {handle}.close())
            signal.setitimer(signal.ITIMER_REAL, 0.001 + round / 1500)
            try:
                while True:
                    queue.enqueue(round)
                    reader.recv().ack()
            except (stowq.Closed, stowq.LeaseLost):
                queue.close()
        """,
        url,
    )
    assert (child.finish(), child.stderr) == ([], "")
    assert "in_flight" not in counts(queue)


def test_a_signal_handler_that_interrupts_a_childs_first_call_raises(url, queue, children):
    child = children.python(
        """
        import os, signal, sys, stowq
        queue = stowq.nats.Queue(sys.argv[1])
        def interrupt(event, arguments):
            if event == "socket.connect":
                os.kill(os.getpid(), signal.SIGUSR1)
                os.read(handled, 1)
        def handler(*_):
            os.write(handling, b"!")
            try:
                queue.enqueue("handler's")
            except RuntimeError:
                print("refused")
        if os.fork() == 0:
            handled, handling = os.pipe()
            signal.signal(signal.SIGUSR1, handler)
            sys.addaudithook(interrupt)
            queue.enqueue("child's")
        else:
            os.wait()
        """,
        url,
    )
    assert child.finish() == ["refused"]
    assert drain(queue.reader()) == ["child's"]


def test_a_signal_handler_that_interrupts_logging_does_not_stop_the_connection(url, children):
    child = children.python(
        """
        import logging, signal, sys, stowq
        queue = stowq.nats.Queue(sys.argv[1], max_items=1)
        queue.enqueue("fills it")
        class Interrupted(logging.Handler):
            def emit(self, record):
                if record.name == "root":
                    signal.raise_signal(signal.SIGTERM)
                else:
                    print("logged" if "is full" in record.getMessage() else record)
        def handler(*_):
            try:
                queue.enqueue("waits, with a warning", timeout=1)
            except stowq.Full:
                queue.close()
                print("closed")
        signal.signal(signal.SIGTERM, handler)
        logging.getLogger().addHandler(Interrupted())
        logging.warning("anything")
        input()
        """,
        url,
    )
    child.expect("closed")
    child.expect("logged")


def test_a_fork_during_the_first_import_and_connect_leaves_a_usable_child(url, queue, children):
    child = children.python(
        """
        import os, signal, sys, threading, time, stowq
        def sockets_to_the_server():
            import socket
            for descriptor in map(int, os.listdir("/dev/fd")):
                try:
                    with socket.socket(fileno=os.dup(descriptor)) as each:
                        yield from [each.getpeername()] if each.family == socket.AF_INET else []
                except OSError:
                    pass
        url = sys.argv[1].replace("127.0.0.1", "localhost")
        opened, (go, tell) = [], os.pipe()
        # Forks once for each of these steps, which the opening thread or the connection's takes.
        steps, pids = threading.Semaphore(0), []
        def note(event, arguments):
            is_late_import = event == "import" and arguments[0] in ("nats", "encodings.idna")
            if (is_late_import or event.startswith("socket.")) and os.getpid() == parent:
                steps.release()
                time.sleep(0.02)
        parent = os.getpid()
        sys.addaudithook(note)
        opening = threading.Thread(target=lambda: opened.append(stowq.nats.Queue(url)))
        opening.start()
        while opening.is_alive():
            if steps.acquire(timeout=0.05):
                if (pid := os.fork()) == 0:
                    signal.alarm(25)
                    os.read(go, 1)
                    kept = list(sockets_to_the_server())
                    stowq.nats.Queue(url).enqueue(kept)
                    os._exit(0)
                pids.append(pid)
        os.write(tell, bytes(len(pids)))
        print(len(pids), {os.waitpid(pid, 0)[1] for pid in pids})
        """,
        url,
    )
    forks, statuses = child.finish(60)[0].split(maxsplit=1)
    assert (int(forks) >= 3, statuses) == (True, "{0}")
    assert drain(queue.reader()) == [[]] * int(forks)


def under_gevent(children, url, code):
    needs.module("gevent")
    opening = """
        from gevent import monkey; monkey.patch_all()
        import asyncio, gevent, logging.handlers, os, signal, sys, time, stowq
        url = sys.argv[1].replace("127.0.0.1", "localhost")"""
    child = children.python(opening + code, url)
    lines = child.finish()
    assert child.stderr == ""
    return lines


def test_under_gevent_waits_let_other_greenlets_run(url, children):
    code = """
        queue = stowq.nats.Queue(url, max_items=1)
        reader = queue.reader()
        following = gevent.spawn(next, queue.replay(follow=True))
        receiving = gevent.spawn(reader.recv)
        gevent.sleep(0)
        queue.enqueue("first")
        print(receiving.get().value, following.get().value)
        logging.getLogger("stowq").addHandler(log := logging.handlers.BufferingHandler(10))
        storing = gevent.spawn(queue.enqueue, "second")
        while not log.buffer:  # It warns that the queue is full.
            gevent.sleep(0.01)
        receiving.get().ack()
        print(storing.get(), asyncio.run(reader.recv_async()).value)
    """
    assert under_gevent(children, url, code) == ["first first", "2 second"]


def test_under_gevent_a_bus_delivers_to_plain_and_async_subscribers(url, children):
    code = """
        with stowq.Bus(url) as bus:
            topic, plain, awaited = bus.topic("t"), [], []
            topic.subscribe(group="plain")(lambda event: plain.append(event.value))
            @topic.subscribe(group="async")
            async def handle(event):
                awaited.append(event.value)
            with bus.running():
                for n in range(20):
                    topic.publish(n)
                bus.wait_idle(20)
        print(sorted(plain) == sorted(awaited) == list(range(20)))
    """
    assert under_gevent(children, url, code) == ["True"]


def test_under_gevent_a_greenlet_that_never_yields_keeps_its_message(url, children):
    code = """
        queue = stowq.nats.Queue(url, ack_wait=3)
        queue.enqueue("long")
        with queue.reader().recv():
            monkey.get_original("time", "sleep")(4)
        print(queue.stats().acked)
    """
    assert under_gevent(children, url, code) == ["1"]


def test_under_gevent_a_signal_handler_closes_and_a_forked_child_works(url, children):
    code = """
        queue = stowq.nats.Queue(url)
        reader = queue.reader()
        if os.fork() == 0:
            queue.enqueue("child's")
            os._exit(0)
        signal.signal(signal.SIGALRM, lambda *_: reader.close())
        for message in reader:
            print(message.value)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(queue.reader().recv().value)
    """
    assert under_gevent(children, url, code) == ["child's", "child's"]
