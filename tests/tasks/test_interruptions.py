"""A signal handler, a fork or a greenlet that comes in the middle of a call."""

import itertools
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import stowq
from rig import needs
from rig.waiting import DEADLINE
from stowq._os.waiting import Flag


def open_app(location):
    app = stowq.Tasks(location)
    return app, app.task(name="one")(lambda: 1)


def give_up(*_):
    raise TimeoutError


def wait_briefly(job):
    """As far as the sleep, however slow the machine is. Only for a child process."""
    Flag.wait = give_up
    with suppress(TimeoutError):
        job.result()


def prepare(call, task):
    """The call that is named `call`, ready to be made."""
    if call == "enqueue":
        return task.enqueue
    job = task.enqueue()
    return job.cancel if call == "cancel" else lambda: wait_briefly(job)


def interrupted(call, line, interruption):
    """Make `call`, with `interruption` before stowq's `line`th line. Returns whether it came."""
    package, lines = os.path.dirname(stowq.__file__), itertools.count(1)

    def trace(frame, event, argument):
        if event == "line" and next(lines) == line:
            interruption()
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(lines) > line


def signal_at_every_line(location, call, in_handler):
    app, task = open_app(location)

    def handle(*_):
        if in_handler == "close":
            app.close()
            return
        with suppress(RuntimeError):
            if in_handler == "enqueue":
                assert task.enqueue().id
            else:
                assert other.cancel()
                assert other.state == "cancelled"

    def call_until_closed():
        with suppress(*([stowq.Closed] if in_handler == "close" else [])):
            make_call()

    signal.signal(signal.SIGUSR1, handle)
    for line in itertools.count(1):
        other, make_call = task.enqueue(), prepare(call, task)
        if not interrupted(call_until_closed, line, lambda: signal.raise_signal(signal.SIGUSR1)):
            break
        assert task.enqueue().cancel()
    print(line)


@pytest.mark.parametrize("in_handler", ["close", "cancel", "enqueue"])
@pytest.mark.parametrize("call", ["enqueue", "cancel", "result"])
def test_a_signal_handler_closes_and_its_other_calls_work_or_raise(
    children, location, call, in_handler
):
    [lines] = children.python(signal_at_every_line, location, call, in_handler).finish(4 * DEADLINE)
    assert int(lines) > 30


def locks_held():
    """The `flock`s behind this process's descriptors."""
    held = []
    for info in Path("/proc/self/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            held += [line for line in info.read_text().splitlines() if "FLOCK" in line]
    return held


def in_child(work):
    """Fork, and return a function that waits for the exit status of `work`."""
    if not (pid := os.fork()):
        signal.alarm(DEADLINE)
        try:
            os._exit(work() or 0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_at(line, call, task):
    """Returns 0, or 2 if the call has fewer lines."""
    reached, forked, came = threading.Event(), threading.Event(), []
    make_call = prepare(call, task)

    def pause():
        reached.set()
        forked.wait(0.02)  # A fork may be waiting for this thread, which must then go on.

    def use():
        assert locks_held() == []
        wait_briefly(job := task.enqueue())
        assert job.cancel()

    def run():
        came.append(interrupted(make_call, line, pause))
        reached.set()

    (thread := threading.Thread(target=run)).start()
    reached.wait()
    status = in_child(use)
    forked.set()
    thread.join()
    assert status() == 0, f"a fork at line {line} left a child that failed"
    return 0 if came[0] else 2


def fork_at_many_lines(location, call, stride):
    _, task = open_app(location)
    for forks in itertools.count():
        # Each in a process that has not used the application yet.
        if status := in_child(lambda n=forks: fork_at(1 + n * stride, call, task))():
            break
    assert status == 2
    print(forks)


@pytest.mark.parametrize(("call", "stride"), [("enqueue", 41), ("cancel", 17), ("result", 19)])
def test_a_fork_during_another_threads_first_call_leaves_a_usable_child_with_no_lock(
    children, location, call, stride
):
    [forks] = children.python(fork_at_many_lines, location, call, stride).finish(5 * DEADLINE)
    assert int(forks) > 10


def test_a_child_of_a_job_does_not_keep_its_concurrency_slot(app, trail):
    @app.task(concurrency=1)
    def leaves_a_child() -> None:
        in_child(trail.wait_at_gate)

    with app.worker():
        for _ in range(2):
            leaves_a_child.enqueue().result(DEADLINE / 2)
        trail.open_gate()


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent, stowq
from stowq.tasks import _job
_job._BACKSTOP = 3600
job = stowq.Tasks(sys.argv[1]).job(sys.argv[2])
waiter = gevent.spawn(getattr(job, sys.argv[3]))
gevent.sleep(0.2)
print("others run")
print(waiter.get())
"""


def test_under_gevent_a_result_wakes_its_waiter_and_other_greenlets_run(app, location, children):
    needs.module("gevent")
    job = app.task(name="one")(lambda: 1).enqueue()
    waiter = children.python(UNDER_GEVENT, location, job.id, "result")
    waiter.expect("others run")
    with app.worker():
        waiter.expect("1")


def test_under_gevent_other_greenlets_run_while_a_write_waits_for_its_lock(app, location, children):
    needs.module("gevent")
    job = app.task(name="one")(lambda: 1).enqueue()
    hold = "import fcntl, sys; fcntl.flock(f := open(sys.argv[1], 'a'), 2); print('held'); input()"
    holder = children.python(hold, Path(location, "run/results.lock"))
    holder.expect("held")
    waiter = children.python(UNDER_GEVENT, location, job.id, "cancel")
    waiter.expect("others run")
    holder.kill()
    waiter.expect("True")


def test_under_gevent_a_wait_for_a_result_leaves_no_thread_pool(location, children):
    needs.module("gevent")
    code = """
        from gevent import monkey; monkey.patch_all()
        import contextlib, gc, sys, gevent.threadpool, stowq

        def pools():
            gc.collect()
            return sum(type(it) is gevent.threadpool.ThreadPool for it in gc.get_objects())

        gevent.get_hub().threadpool
        with stowq.Tasks(sys.argv[1]) as app, contextlib.suppress(TimeoutError):
            app.task(name="one")(lambda: 1).enqueue().result(0.5)
        while pools() > 1:
            gevent.sleep(0.1)
    """
    children.python(code, location).finish()
