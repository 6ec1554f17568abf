"""Ctrl-C ends every wait, even if it came an instant before the process went to sleep."""

import _thread
import sys
import threading
import time

import pytest

import stowq
from stowq.cli import main


def full_channel():
    channel = stowq.Channel(1)
    channel.send(1)
    return channel


def wait_for_a_worker(path):
    with stowq.Tasks(path).worker(processes=1) as worker:
        worker.wait()


def run_command(command, path, *options):
    stowq.Queue(path).close()
    sys.argv = ["stowq", command, path, *options]
    main()


WAITS = {
    "queue": lambda path: stowq.Queue(path).reader().recv(),
    "channel": lambda path: stowq.Channel(1).recv(),
    "full channel": lambda path: full_channel().send(2, timeout=3600),
    "bus in memory": lambda path: stowq.Bus().topic("t").consumer("g").recv(),
    "bus": lambda path: stowq.Bus(path).topic("t").consumer("g").recv(),
    "job": lambda path: stowq.Tasks(path).task(name="f")(lambda: 1).enqueue().result(),
    "worker": wait_for_a_worker,
    "get": lambda path: run_command("get", path, "--follow"),
    "put": lambda path: run_command("put", path),
}


def interrupt_once_asleep():
    """`interrupt_main` leaves what such a signal does: a handler due, and no system call ended."""
    main_thread = threading.main_thread().ident
    places = []
    while len(places) < 20 or len(set(places[-20:])) > 1:
        frame = sys._current_frames()[main_thread]
        places.append((frame.f_code, frame.f_lasti))
        time.sleep(0.01)
    _thread.interrupt_main()


def wait_in(name, path):
    threading.Thread(target=interrupt_once_asleep, daemon=True).start()
    try:
        WAITS[name](path)
    except KeyboardInterrupt:
        sys.exit(130)


@pytest.mark.parametrize("name", WAITS)
def test_a_signal_just_before_the_sleep_ends_the_wait(tmp_path, children, name):
    assert children.python(wait_in, name, str(tmp_path / "store")).wait() == 130
