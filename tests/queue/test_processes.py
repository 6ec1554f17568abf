"""Other processes: asleep, stopped, killed and exiting."""

import asyncio
import itertools
import multiprocessing
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import stowq
from rig import directories, tracing
from rig.queues import counts, drain, take
from rig.stalls import stall
from rig.waiting import eventually

OPEN = "import os, sys, threading, stowq; queue = stowq.Queue(sys.argv[1])\n"


@pytest.fixture
def start(children, path):
    """Starts a process that runs `code` with the test's `queue`."""
    return lambda code: children.python(OPEN + code, path)


def wait_until_asleep(child):
    child.expect("waiting")
    eventually(lambda: tracing.state(child.pid) == "S")


def times_woken(pid):
    """Of the threads that there are now. Upkeep's come and go."""
    total = 0
    for thread in list(Path(f"/proc/{pid}/task").iterdir()):
        with suppress(FileNotFoundError, ProcessLookupError):
            text = (thread / "status").read_text()
            total += int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0])
    return total


@pytest.mark.parametrize(
    "receive", ["reader.recv()", "__import__('asyncio').run(reader.recv_async())"]
)
def test_a_waiting_reader_sleeps_until_it_is_woken(open_queue, start, receive):
    queue = open_queue(durability="process")
    child = start(f"reader = queue.reader()\nwhile True: print('waiting'); {receive}.ack()")
    wait_until_asleep(child)

    def answers_at_once():
        began = time.monotonic()
        queue.enqueue(1)
        wait_until_asleep(child)
        return time.monotonic() - began < 0.1

    # A reader that only looks again every 200 ms never does this, and a slow machine does in time.
    eventually(lambda: all(answers_at_once() for _ in range(3)))

    def rests():
        began, before = time.monotonic(), times_woken(child.pid)
        time.sleep(0.5)
        return times_woken(child.pid) - before < 30 * (time.monotonic() - began)

    eventually(rests)


def test_a_dead_holders_message_reaches_a_reader_that_was_already_waiting(queue, start, in_thread):
    queue.enqueue(1)
    holder = start("held = queue.reader().recv(); print('held'); input()")
    holder.expect("held")
    waiting = in_thread(queue.reader().recv)
    assert waiting.keeps_waiting()
    holder.kill()
    assert (waiting.result().value, waiting.result().attempt) == (1, 2)


@pytest.fixture
def stopped_in_the_lock(queue, start, children):
    """A producer that is stopped at the write of its `enqueue`."""
    queue.enqueue("before")
    child = start("queue.enqueue('warm'); print('ready'); input(); queue.enqueue('in doubt')")
    child.expect("ready")
    inject = "signal=STOP:when=1"
    tracer = tracing.Tracer(children, child, tracing.WRITES, inject, only_main_thread=True)
    child.tell()
    eventually(lambda: "stopped by SIGSTOP" in tracer.output)
    tracer.detach()
    return child


@pytest.fixture
def hang_a_sync(queue, start, children):
    """Makes a producer hang as the leader of a sync, and returns a function that kills it."""

    def hang():
        # It goes on writing, since some upkeep may lead the first sync for it.
        child = start(
            "queue.enqueue('slow'); print('ready'); input()\nwhile True: queue.enqueue('slow')"
        )
        child.expect("ready")
        inject = "delay_enter=1000s"
        tracer = tracing.Tracer(children, child, "fdatasync", inject, only_main_thread=True)
        child.tell()
        eventually(lambda: "fdatasync(" in tracer.output)

        def kill():
            child.signal(signal.SIGKILL)
            tracer.detach()
            child.wait()

        return kill

    return hang


def test_the_others_go_on_when_a_process_is_killed_inside_the_lock(
    queue, stopped_in_the_lock, in_thread
):
    waiting = in_thread(queue.enqueue, "after")
    assert waiting.keeps_waiting()
    stopped_in_the_lock.kill()
    waiting.result()
    assert [value for value in drain(queue.reader()) if value != "in doubt"] == [
        "before",
        "warm",
        "after",
    ]


def test_a_stopped_process_keeps_the_lock_and_is_named_at_the_timeout(queue, stopped_in_the_lock):
    with pytest.raises(stowq.Stalled, match=rf"\b{stopped_in_the_lock.pid}\b"):
        queue.enqueue("refused", timeout=0.3)
    stopped_in_the_lock.signal(signal.SIGCONT)
    stopped_in_the_lock.finish()
    assert drain(queue.reader()) == ["before", "warm", "in doubt"]


def test_close_ends_a_wait_for_the_lock(queue, stopped_in_the_lock, in_thread):
    waiting = in_thread(queue.enqueue, "never")
    assert waiting.keeps_waiting()
    closing = in_thread(queue.close)
    with pytest.raises(stowq.Closed):
        waiting.result()
    closing.result()


async def test_the_loop_runs_while_a_stopped_process_has_the_lock(
    queue, reader, stopped_in_the_lock
):
    calls = [queue.enqueue_async("after"), queue.sync_async(), reader.recv_async()]
    tasks = list(map(asyncio.ensure_future, calls))
    done, _ = await asyncio.wait(tasks, timeout=0.1)
    assert not done
    stopped_in_the_lock.kill()
    *_, message = await asyncio.gather(*tasks)
    assert message.value == "before"


def test_a_second_close_returns_only_when_the_first_has_committed(
    queue, open_queue, request, in_thread
):
    closing = open_queue()
    request.getfixturevalue("stopped_in_the_lock")
    closing.append("buffered")
    first = in_thread(closing.close)
    eventually(lambda: closing.closed)
    second = in_thread(closing.close)
    assert second.keeps_waiting()
    request.getfixturevalue("stopped_in_the_lock").kill()
    second.result()
    assert "buffered" in drain(queue.reader())
    first.result()


async def test_an_async_write_keeps_its_timeout_behind_a_hung_sync(queue, hang_a_sync):
    kill_the_leader = hang_a_sync()
    patient = asyncio.ensure_future(queue.enqueue_async("patient"))
    with pytest.raises(stowq.Stalled, match="may still be delivered"):
        await queue.enqueue_async("hasty", timeout=0.1)
    assert not patient.done()
    kill_the_leader()
    await patient
    assert [value for value in drain(queue.reader()) if value != "slow"] == ["hasty", "patient"]


def test_a_loop_in_a_thread_goes_on_writing_after_the_main_thread_has_returned(queue, start):
    start(
        "import asyncio; asyncio.run(queue.enqueue_async(1))\n"
        "def go_on(): threading.main_thread().join(); asyncio.run(queue.enqueue_async(2))\n"
        "threading.Thread(target=go_on).start()"
    ).finish()
    assert drain(queue.reader()) == [1, 2]


def interrupt(child):
    wait_until_asleep(child)
    child.signal(signal.SIGINT)
    assert child.wait() == -signal.SIGINT
    assert child.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    "wait",
    [
        "reader.recv()",
        "reader.recv(3600)",
        "reader.recv_many(5)",
        "list(reader)",
        "reader.consume(print)",
        "list(queue.replay(follow=True))",
        "queue.enqueue(1); queue.enqueue(2)",
        "queue.enqueue(1); reader.recv_many(5, linger=3600)",
        "__import__('asyncio').run(reader.recv_async())",
    ],
)
def test_ctrl_c_ends_a_wait(open_queue, start, wait):
    open_queue(max_items=1, durability="process")
    setup, _, call = wait.rpartition("; ")
    interrupt(start(f"reader = queue.reader(); {setup}\nprint('waiting'); {call}"))


@pytest.mark.parametrize("wait", ["queue.enqueue(1)", "reader.recv()", "queue.pause()"])
def test_ctrl_c_ends_a_wait_for_the_lock(start, request, wait):
    child = start(f"reader = queue.reader(); print('open'); input(); print('waiting'); {wait}")
    child.expect("open")
    request.getfixturevalue("stopped_in_the_lock")
    child.tell()
    interrupt(child)


def test_a_signal_handler_may_close_the_reader_that_it_interrupts(start):
    child = start(
        "import signal; reader = queue.reader()\n"
        "signal.signal(signal.SIGTERM, lambda *_: reader.close())\n"
        "print('waiting'); print(list(reader))"
    )
    wait_until_asleep(child)
    child.signal(signal.SIGTERM)
    assert child.finish() == ["[]"]


@pytest.mark.parametrize(
    "loop",
    ["reader.recv()", "reader.recv(0.0001)", "queue.enqueue(b'x'); reader.recv().ack()"],
    ids=["asleep", "timing out", "busy"],
)
def test_the_interpreter_exits_cleanly_past_daemon_threads(start, loop):
    code = (
        "reader = queue.reader(); started = threading.Barrier(5)\n"
        f"def run():\n started.wait()\n while True: {loop}\n"
        "for _ in range(4): threading.Thread(target=run, daemon=True).start()\n"
        "started.wait(); reader.recv(0.01)"
    )
    for child in [start(code) for _ in range(3)]:
        child.finish()
        assert child.stderr == ""


def test_a_program_that_forgets_to_close_loses_no_append(queue, start):
    start("queue.append('buffered')").finish()
    assert drain(queue.reader()) == ["buffered"]


def test_a_handle_that_is_dropped_loses_no_append(path):
    stowq.Queue(path).append("buffered")
    with stowq.Queue(path) as queue:
        assert drain(queue.reader()) == ["buffered"]


def test_a_program_that_exec_starts_inherits_no_claim(queue, start):
    queue.enqueue(1)
    child = start("held = queue.reader().recv(); print('held'); os.execvp('cat', ['cat'])")
    child.expect("held")
    assert take(queue.reader()).value == 1
    assert child.alive


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_queue_passed_to_a_child_opens_there_by_its_path(open_queue, method):
    queue = open_queue(codec="json")
    child = multiprocessing.get_context(method).Process(target=queue.enqueue, args=([1],))
    child.start()
    child.join()
    assert (child.exitcode, take(queue.reader()).raw) == (0, b"[1]")


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("imported", ["", "from stowq import Queue"], ids=["late", "at the top"])
@pytest.mark.parametrize("opened", ["", "the_queue()"], ids=["in the child", "in the parent"])
def test_what_a_multiprocessing_child_has_appended_is_stored_at_its_end(
    queue, path, tmp_path, children, method, imported, opened
):
    script = tmp_path / "script.py"
    script.write_text(f"""
import functools, multiprocessing
{imported}

@functools.cache
def the_queue():
    import stowq
    return stowq.Queue({str(path)!r})

def append():
    the_queue().append("last words")

if __name__ == "__main__":
    {opened}
    child = multiprocessing.get_context({method!r}).Process(target=append)
    child.start()
    child.join()
""")
    children.start(sys.executable, script).finish()
    assert drain(queue.reader()) == ["last words"]


def test_chdir_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with stowq.Queue("queue", items_per_section=2) as queue:
        monkeypatch.chdir("elsewhere")
        queue.enqueue_many(range(5))
        assert drain(queue.reader()) == list(range(5))
        queue.sync()
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_processes_that_race_to_make_a_queue_make_one(path, children):
    racer = """
        import sys, stowq
        print("ready")
        input()
        with stowq.Queue(sys.argv[1], groups=["default"], max_items=100) as queue:
            queue.enqueue("one each")
            queue.enqueue("one in all", dedup_id="once")
    """
    racers = [children.python(racer, path) for _ in range(6)]
    for child in racers:
        child.expect("ready")
    for child in racers:
        child.tell()
    for child in racers:
        child.finish()
    with stowq.Queue(path) as queue:
        assert counts(queue) == {"ready": 7}


def test_the_library_prints_nothing_and_logs_why_it_blocks_once(open_queue, caplog, capfd):
    queue = open_queue(max_items=1)
    queue.enqueue(1)
    for _ in range(3):
        with pytest.raises(stowq.Full):
            queue.enqueue(2, timeout=0.02)
    [record] = caplog.records
    assert (record.name, "max_items" in record.message) == ("stowq", True)
    assert capfd.readouterr() == ("", "")


def test_a_signal_handler_may_enqueue_for_the_reader_that_it_interrupts(start):
    child = start(
        "import signal; reader = queue.reader()\n"
        "signal.signal(signal.SIGTERM, lambda *_: queue.enqueue('stop'))\n"
        "print('waiting'); print(reader.recv().value)"
    )
    wait_until_asleep(child)
    child.signal(signal.SIGTERM)
    assert child.finish() == ["stop"]


def test_the_values_of_a_batch_may_come_from_the_same_queue(queue, reader):
    queue.enqueue_many([1, 2])
    queue.enqueue_many(value * 10 for _ in range(2) for value in drain(reader))
    assert drain(reader) == [10, 20]


def test_no_append_that_races_a_close_is_taken_and_then_lost(open_queue, in_thread):
    def append_until_closed(queue):
        for count in itertools.count():
            try:
                queue.append(b"x")
            except stowq.Closed:
                return count

    for _ in range(5):
        queue = open_queue()
        calls = [in_thread(append_until_closed, queue) for _ in range(3)]
        queue.commit()
        queue.close()
        taken = sum(call.result() for call in calls)
        with open_queue() as queue:
            assert len(drain(queue.reader())) == taken


@pytest.mark.parametrize(("processes", "threads"), [(1, 8), (4, 1)])
def test_concurrent_writers_share_their_syncs(
    start, children, path, hang_a_sync, processes, threads
):
    code = (
        "write = lambda: queue.enqueue(b'waiting its turn')\n"
        f"others = [threading.Thread(target=write) for _ in range({threads - 1})]\n"
        "print('ready'); input(); [t.start() for t in others]; write()\n"
        "[t.join() for t in others]; print('done'); input()"
    )
    writers, tracers = [start(code) for _ in range(processes)], []
    for writer in writers:
        writer.expect("ready")
    kill_the_leader = hang_a_sync()
    [section] = directories.sections(path)
    for writer in writers:
        tracers.append(tracing.Tracer(children, writer, tracing.SYNCS, only_file=section))
        writer.tell()
    eventually(lambda: section.read_bytes().count(b"waiting its turn") == processes * threads)
    kill_the_leader()
    for writer in writers:
        writer.expect("done")
    assert sum(tracer.detach().total() for tracer in tracers) <= 1


def test_a_queue_is_locked_while_its_holder_is_stopped(queue, children, path):
    holder = stall(children, path)
    assert queue._inner.is_locked()
    holder.signal(signal.SIGKILL)
    eventually(lambda: not queue._inner.is_locked())
