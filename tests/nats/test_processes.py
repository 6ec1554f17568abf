"""Forks, signals, deaths and races, where a connection and a thread stand between."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import stowq
from rig.jetstream import ACK_WAIT
from rig.queues import counts, drain, fill, take, take_several
from stowq import Retry


def test_both_sides_of_a_fork_work_and_the_child_settles_nothing_of_the_parents(url, children):
    child = children.python(
        """
        import os, sys, stowq
        queue = stowq.nats.Queue(sys.argv[1])
        reader = queue.reader()
        queue.enqueue("parent's")
        held = reader.recv()
        queue.append("appended")
        if os.fork() == 0:
            queue.enqueue("child's")
            with reader.recv() as message:
                print(message.value)
            try:
                held.ack()
            except stowq.LeaseLost:
                print("refused")
            queue.close()
            sys.exit()
        os.wait()
        print(queue.stats().in_flight, queue.stats().ready)
        held.ack()
        queue.commit()
        print(reader.recv().value, reader.try_recv())
        """,
        url,
    )
    assert child.finish() == ["child's", "refused", "1 0", "appended None"]
    assert child.stderr == ""


def test_a_dead_holders_message_comes_back_though_its_child_lives(url, opened, children):
    queue = opened(url, ack_wait=ACK_WAIT)
    queue.enqueue(1)
    holder = children.python(
        """
        import os, signal, sys, stowq
        message = stowq.nats.Queue(sys.argv[1]).reader().recv()
        if os.fork() == 0:
            print("forked")
        signal.pause()
        """,
        url,
    )
    holder.expect("forked")
    holder.kill()
    assert take(queue.reader()).attempt == 2


def test_ctrl_c_ends_a_wait_and_an_exit_commits_and_leaves_waiting_threads_be(url, queue, children):
    child = children.python(
        """
        import sys, threading, stowq
        queue = stowq.nats.Queue(sys.argv[1], groups=["default", "other"])
        queue.pause(group="other")
        threading.Thread(target=queue.reader("other").recv, daemon=True).start()
        reader = queue.reader()
        try:
            print("waiting")
            reader.recv()
        except KeyboardInterrupt:
            reader.close()
            queue.append("appended")
        """,
        url,
    )
    child.expect("waiting")
    child.signal(signal.SIGINT)
    assert (child.finish(), child.stderr) == ([], "")
    assert drain(queue.reader()) == ["appended"]


@pytest.mark.parametrize("wait", ["reader.recv()", "queue.enqueue('no room')"])
def test_a_wait_heeds_a_ctrl_c_that_did_not_wake_it(url, children, wait):
    # Like a signal that comes just before the thread sleeps, this one interrupts no system call.
    child = children.python(
        f"""
        import _thread, sys, threading, stowq
        queue = stowq.nats.Queue(sys.argv[1], max_items=1)
        reader = queue.reader()
        queue.enqueue("in the way", delay=3600)
        try:
            threading.Timer(0.1, _thread.interrupt_main).start()
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        """,
        url,
    )
    child.expect("interrupted")


def test_a_commit_that_fails_at_exit_keeps_no_other_from_being_made(url, queue, children):
    child = children.python(
        """
        import sys, stowq
        full = stowq.nats.Queue(f"{sys.argv[1]}-full", max_items=1, overflow="reject")
        full.enqueue("in the way")
        # They are committed in no set order.
        queues = [stowq.nats.Queue(sys.argv[1] + name) for name in ("", "-full") * 4]
        for queue in queues:
            queue.append("appended")
        """,
        url,
    )
    child.finish()
    assert "Full" in child.stderr
    assert drain(queue.reader()) == ["appended"] * 4


def test_a_message_whose_holders_fell_silent_twice_is_handed_out_alone(queue):
    fill(queue, ["poison", "bystander"])
    for _ in range(2):
        silent = queue.reader(lease=0.05)
        taken = silent.recv_many(2, linger=30)
    queue.enqueue("fresh")
    reader, sizes = queue.reader(), []
    while sum(sizes) < 3:
        with reader.recv_many(10, timeout=30) as batch:
            if any(message.attempt == 3 for message in batch):
                assert (len(batch), reader.try_recv()) == (1, None)
            sizes.append(len(batch))
    assert (len(taken), counts(queue)) == (2, {})


def test_receives_that_time_out_as_the_message_comes_lose_and_charge_nothing(queue):
    reader = queue.reader(retry=Retry(attempts=1))

    async def race():
        seen = []
        for n in range(300):
            storing = asyncio.ensure_future(queue.enqueue_async(n))
            try:
                message = await asyncio.wait_for(reader.recv_async(), n % 30 / 10_000)
            except TimeoutError:
                message = await reader.recv_async(30)
            async with message:
                seen.append((message.value, message.attempt))
            await storing
        return seen

    assert asyncio.run(race()) == [(n, 1) for n in range(300)]


def test_consume_async_leaves_the_loop_free_while_it_waits_for_an_ack(own_server, opened, caplog):
    server = own_server()
    queue = opened(f"{server.url}/jobs")
    reader = queue.reader()

    async def handle(message):
        if message.value == "first":
            server.process.signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_soon(server.process.signal, signal.SIGCONT)
        else:
            message.ack()
            reader.close()

    fill(queue, ["first", "last"])
    asyncio.run(reader.consume_async(handle))
    assert (queue.stats().acked, "not acked" in caplog.text) == (2, False)


def test_a_cancel_that_races_a_reader_either_wins_or_says_that_it_lost(url, opened):
    queue, reader = opened(url), opened(url).reader()
    received = []

    def work():
        for message in reader:
            with message:
                received.append(message.value)
            if message.value == "end":
                return

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        cancelled = []
        for start in range(0, 300, 3):
            last = fill(queue, range(start, start + 3))[-1]
            cancelled += [start + 2] * queue.cancel(last)
        queue.enqueue("end")
        working.result(30)
    received += drain(reader)
    assert sorted(n for n in received + cancelled if n != "end") == list(range(300))
    assert counts(queue) == {}


def test_racing_producers_never_pass_a_limit(url, opened, children):
    queue = opened(url, max_items=60, overflow="reject")
    code = """
        import sys, stowq
        queue = stowq.nats.Queue(sys.argv[1])
        print("ready")
        input()
        try:
            while True:
                print(queue.enqueue(b""))
        except stowq.Full:
            pass
    """
    producers = [children.python(code, url) for _ in range(3)]
    for producer in producers:
        producer.expect("ready")
    for producer in producers:
        producer.tell()
    positions = sorted(int(line) for producer in producers for line in producer.finish())
    held = take_several(queue.reader(), 60)
    assert positions == [message.position for message in held]
    assert counts(queue) == {"in_flight": 60}


def test_forgotten_handles_may_be_collected_on_the_connections_own_thread(url, children):
    child = children.python(
        """
        import gc, sys, stowq
        from stowq.nats._client.loop import call_soon
        gc.disable()
        queue = stowq.nats.Queue(sys.argv[1])
        queue.enqueue("job")
        def work():
            with stowq.nats.Queue(sys.argv[1]) as own, own.reader().recv():
                yield
        cycle = [stowq.Bus(sys.argv[1] + "-bus"), work()]
        cycle[0].topic("t")
        next(cycle[1])
        cycle.append(cycle)
        del cycle
        call_soon(gc.collect)
        print(queue.reader().recv().attempt)
        """,
        url,
    )
    assert (child.finish(), child.stderr) == (["1"], "")


def test_handles_share_one_connection_which_the_last_one_closes(url, children):
    child = children.python(
        """
        import os, sys, stowq
        def descriptors():
            return len(os.listdir("/dev/fd"))
        stowq.nats.Queue(sys.argv[1]).close()
        before = descriptors()
        queues = [stowq.nats.Queue(sys.argv[1]) for _ in range(10)]
        print(descriptors() - before)
        for queue in queues:
            for n in range(10):
                queue.enqueue(n)
            queue.reader().fileno()
            queue.close()
        print(descriptors() - before)
        """,
        url,
    )
    assert child.finish() == ["1", "0"]


def test_a_run_of_single_writes_is_stored_once_each_through_a_fork_and_a_restart(
    own_server, opened, children
):
    server = own_server()
    producer = children.python(
        """
        import os, sys, stowq
        queue = stowq.nats.Queue(sys.argv[1])
        def store(name):
            for n in range(100):
                os.write(1, b"%d %s%d\\n" % (queue.enqueue(b"%s%d" % (name, n)), name, n))
        store(b"before")
        store(b"parent" if (child := os.fork()) else b"child")
        if child:
            os.wait()
            input()
            store(b"after")
        """,
        f"{server.url}/jobs",
    )
    confirmed = [producer.line() for _ in range(300)]
    server.kill()
    producer.tell()
    server.start()
    confirmed += producer.finish()
    stored = [f"{r.position} {r.value.decode()}" for r in opened(f"{server.url}/jobs").replay()]
    assert (sorted(stored), len(stored)) == (sorted(confirmed), 400)


def test_an_ack_in_an_outage_is_a_lost_lease_which_workers_go_past(own_server, opened, monkeypatch):
    monkeypatch.setattr("stowq.nats._client.connection.RETRY_SECONDS", 0.1)
    server = own_server()
    queue = opened(f"{server.url}/jobs", ack_wait=3600)
    queue.enqueue("job")
    message = take(queue.reader())
    server.kill()
    with pytest.raises(stowq.LeaseLost, match="may be delivered again") as caught:
        message.ack()
    assert isinstance(caught.value, stowq.nats.Unreachable)


def test_a_write_in_an_outage_is_unreachable_and_a_reader_waits_it_out(own_server, opened):
    server = own_server()
    queue = opened(f"{server.url}/jobs")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(queue.reader().recv, 60)
        server.kill()
        with pytest.raises(stowq.nats.Unreachable, match=server.url):
            queue.enqueue("refused", timeout=0)
        server.start()
        queue.enqueue("after")
        assert waiting.result().value == "after"
