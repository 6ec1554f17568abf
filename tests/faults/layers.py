"""One driver for each layer, so that a test of a fault is written once and meets them all.

A driver runs a producer and workers as real processes, on the workload in `programs`, and knows
what was confirmed, refused and handled. Where a method takes `under`, that is a function which
wraps the command line, such as `users.OWNER.command`.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

import stowq
from faults.programs import workload
from rig.processes import Children
from rig.shell import STOWQ
from rig.waiting import DEADLINE, eventually
from streams.receivers import Receiver

_PROGRAMS = Path(workload.__file__).parent


def directly(*command):
    return command


def family(pid):
    """A process and all its descendants."""
    found = [pid]
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            for child in (thread / "children").read_text().split():
                found += family(int(child))
    return found


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _has_ended(pid):
    """Whether it is gone or a zombie. Only then has the kernel let go of its files."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return "State:\tZ" in status and "Threads:\t1\n" in status
    except (FileNotFoundError, ProcessLookupError):
        return True


def _is_a_mishaps_fork(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0)
    return False


class Layer(Children):
    # The options by which a command names the queues that hold the work, and one of them.
    scope = one_queue = ()
    # The directory of that one, inside the store.
    one_queue_folder = "."

    def __init__(self, path, notes):
        super().__init__()
        self.path = path
        self.operator = directly
        self.message_bytes = 100
        self.mishap = ""  # one of those in programs/mishaps.py, for the processes started next
        self.confirmed = {}  # receipts by number
        self.refused = set()
        self.stored = 0
        self.running = []
        self._notes = notes
        self._next = 0
        self._outcomes = {"done": Counter(), "failed": Counter(), "wrong": Counter()}
        for name in ("log", "stumbled"):
            (notes / name).touch()
            (notes / name).chmod(0o666)
        self._log = self.enter_context((notes / "log").open())
        self.callback(self.kill)

    # Processes

    def _start(self, under, *command):
        env = {"STORE": str(self.path), "NOTES": str(self._notes), "MISHAP": self.mishap}
        child = self.start(*under(*command), cwd=_PROGRAMS, env=env)
        self.running.append(child)
        return child

    def start_producer(self, under=directly):
        self._producer = self._start(under, sys.executable, self.program, "produce")
        self._producer.expect("ready")

    def start_embedded_worker(self, under=directly):
        """A worker that is all in the program's own process."""
        return self._start(under, sys.executable, self.program, "work")

    start_worker = start_embedded_worker

    @property
    def pids(self):
        return [pid for child in self.running if child.alive for pid in family(child.pid)]

    def kill(self):
        """SIGKILL every process, and wait until none has a file open."""
        self._kill(self.pids)

    def kill_all_but_the_forks(self):
        """Spare the children that the mishap has forked. They end with the test."""
        self._kill([pid for pid in self.pids if not _is_a_mishaps_fork(pid)])

    def _kill(self, pids):
        _signal(pids, signal.SIGKILL)
        self.running.clear()
        eventually(lambda: all(map(_has_ended, pids)), what="the processes to end")

    @contextmanager
    def frozen(self):
        pids = self.pids
        _signal(pids, signal.SIGSTOP)
        yield
        _signal(pids, signal.SIGCONT)

    def stop(self):
        """End every process as a deploy would."""
        self.assert_all_alive()
        for child in self.running:
            self._ask_to_stop(child)
        for child in self.running:
            child.finish()
        self.running.clear()

    def _ask_to_stop(self, child):
        if "produce" in child.process.args:
            child.process.stdin.close()
        else:
            child.signal(signal.SIGTERM)

    def assert_all_alive(self):
        for child in self.running:
            assert child.alive, f"exit status {child.wait()}:\n{child.stderr[-3000:]}"

    def stowq_on_it(self, *command):
        """Run a command as the operator, with the directory for "DIR", and return its output."""
        words = [self.path if word == "DIR" else word for word in command]
        return self.start(*self.operator(STOWQ, *words)).finish()

    # Sending

    def try_to_send(self, count):
        """Send one batch. Return None, or the error that refused some or all of it."""
        numbers = range(self._next, self._next + count)
        self._next = numbers.stop
        receipts, error = self._send(numbers)
        for number, receipt in zip(numbers, receipts, strict=True):
            if receipt is None:
                self.refused.add(number)
            else:
                self.confirmed[number] = receipt
                self.stored += 1
        return error

    def send(self, count):
        for first in range(0, count, 100):
            error = self.try_to_send(min(100, count - first))
            assert error is None, error

    def _send(self, numbers):
        self._producer.tell(f"{numbers.start} {len(numbers)} {self.message_bytes}")
        return json.loads(self._producer.line())

    # Handling

    def _count(self, outcome):
        for line in self._log:
            kind, number = line.split()
            self._outcomes[kind][int(number)] += 1
        return self._outcomes[outcome]

    @property
    def done(self):
        """How often each number has been handled with success."""
        return self._count("done")

    @property
    def failed(self):
        return self._count("failed")

    def uses(self):
        """How many of the mishaps' uses of the store have begun, and how many have ended."""
        notes = self._notes / "uses"
        text = notes.read_text() if notes.exists() else ""
        return text.count("("), text.count(")")

    def stop_forking(self):
        (self._notes / "calm").touch()

    def has_tried_all(self):
        return self.confirmed.keys() <= self.done.keys() | self.failed.keys()

    def begin_outage(self):
        (self._notes / "outage").touch()

    def end_outage(self):
        (self._notes / "outage").unlink()

    def wait_for(self, condition, what):
        """Wait for as long as the workers live and go on handling messages."""

        def attempts():
            self.assert_all_alive()
            return self.done.total() + self.failed.total()

        while not condition():
            before = attempts()
            self.eventually(lambda n=before: attempts() > n or condition(), what)

    def eventually(self, condition, what):
        """If the time runs out, the error describes the disk and the processes."""
        try:
            eventually(condition, what=what)
        except AssertionError as error:
            error.add_note(f"{len(self.done)} of {len(self.confirmed)} messages are done")
            sizes = subprocess.run(["du", "-ak", self.path], capture_output=True, text=True)
            error.add_note(f"{shutil.disk_usage(self.path)}, and in KiB:\n{sizes.stdout}")
            for child in self.running:
                error.add_note(f"the end of a log:\n{child.stderr[-2000:]}")
            raise

    def stats(self):
        return json.loads(*self.stowq_on_it("stats", "DIR", "--json"))

    def hold_back(self, count):
        """Start a producer and a worker, which is returned, and send a backlog that is paused."""
        self.start_producer()
        worker = self.start_worker()
        self.send(5)
        self.assert_drains()
        self.stowq_on_it("pause", "DIR")
        self.send(count)
        return worker

    def wait_until_settled(self, unless=lambda: False):
        """Wait until each message is acked or dead, and return the number of dead letters."""
        last, began = {}, time.time()

        def worth_a_look():
            # A command is dear, and takes the processor from the workers.
            failed, left = self.failed, self.confirmed.keys() - self.done.keys()
            seems_over = all(failed[number] >= workload.ATTEMPTS for number in left)
            quiet = time.time() - max(began, os.fstat(self._log.fileno()).st_mtime)
            return quiet > (0.05 if seems_over else 1.5)

        def settled():
            if not worth_a_look():
                return False
            last.update(self.stats())
            if unless():
                return True
            # Until a worker has made its group, there may be nothing to count.
            is_counted = last["dead"] >= len(self.confirmed.keys() - self.done.keys())
            return is_counted and last["ready"] == last["delayed"] == last["in_flight"] == 0

        self.wait_for(settled, "each message to be settled")
        return last["dead"]

    def assert_drains(self):
        """With no help, the workers handle all that can succeed, and keep the rest as dead."""
        self.wait_until_settled()
        left = self.confirmed.keys() - self.done.keys()
        failures = {n: self.failed[n] for n in left if workload.kind(n) != "doomed"}
        assert not failures, f"these are dead, after so many failures each: {failures}"

    # The runbook

    def retry_dead(self):
        """Mend the cause of the dead letters, and wait until the workers have handled them."""
        (self._notes / "mended").touch()
        self.stowq_on_it("dead", "retry", "DIR", "--all")
        self.wait_for(lambda: self.confirmed.keys() <= self.done.keys(), "the retried messages")
        assert self.wait_until_settled() == 0

    def add_group(self):
        """Make the workers' group before they start, in the layers where a command needs it."""

    def reconfigure(self):
        """Change a stored setting that has no bearing on the workload."""
        self.stowq_on_it("configure", "DIR", *self.scope, "--max-dead", "1000000", "--yes")

    def write_off_backlog(self):
        """Expect nothing more of the messages that are not done, since they were given up."""
        (self._notes / "mended").touch()
        self.confirmed = {number: self.confirmed[number] for number in self.done}

    def release_kept(self):
        """Give up what is kept for replay, in the layers that keep by default."""

    def keep_again(self):
        """Undo `release_kept`, where that would drop new work."""

    def assert_whole(self):
        """All that was confirmed has been handled, unchanged, and nothing that was refused."""
        assert not self._count("wrong")
        assert not self.confirmed.keys() - self.done.keys()
        assert not self.refused & (self.done.keys() | self.failed.keys())
        self.stowq_on_it("verify", "DIR")

    def assert_recovers(self):
        """The workers drain it, dead letters can be retried, and nothing is lost."""
        self.assert_drains()
        self.retry_dead()
        self.assert_whole()


class QueueLayer(Layer):
    program = "on_queue.py"


class BusLayer(Layer):
    program = "on_bus.py"
    scope, one_queue = ("--topic", "work"), ("--topic", "work/1")
    one_queue_folder = "topics/work/1"

    def add_group(self):
        self.stowq_on_it("configure", "DIR", *self.scope, "--add-group", "workers")

    def release_kept(self):
        self.stowq_on_it("configure", "DIR", *self.scope, "--max-age", "0.1s", "--yes")

    def keep_again(self):
        self.stowq_on_it("configure", "DIR", *self.scope, "--max-age", "none", "--yes")


class TasksLayer(Layer):
    program = "on_tasks.py"
    scope = one_queue = ("--queue", "default")
    one_queue_folder = "queues/default"

    def start_worker(self, under=directly):
        options = ("--processes", "1", "--concurrency", "4", "--log-level", "warning")
        return self._start(under, STOWQ, "worker", "on_tasks:app", *options)

    def assert_whole(self):
        super().assert_whole()
        with stowq.Tasks(self.path) as app:
            results = {number: app.job(id).result(0) for number, id in self.confirmed.items()}
        assert results == {number: number for number in self.confirmed}


class StreamsLayer(Layer):
    """One server is both producer and worker. Until it is the worker, its endpoint hangs."""

    scope = one_queue = ("--stream", "work")
    one_queue_folder = "streams/work"

    def __init__(self, path, notes):
        super().__init__(path, notes)
        self._handle = workload.Handler(notes)
        self._answering = threading.Event()
        self._receiver = Receiver(self._respond)
        self._client = None
        self.callback(self._handle.close)
        self.callback(self._receiver.close)

    def _respond(self, delivery):
        answering = self._answering
        answering.wait()
        if answering is not self._answering:
            return None
        try:
            self._handle(delivery.body)
        except ConnectionError:
            return 422  # It blames the message. At a 500 the relay would wait out an outage.
        return 200

    def _hang_up(self):
        earlier, self._answering = self._answering, threading.Event()
        earlier.set()

    def start_producer(self, under=directly):
        if self.running:
            return
        command = (sys.executable, "on_streams.py") if self.mishap else (STOWQ,)
        server = self._start(under, *command, "serve", self.path, "--port", "0")
        url = re.search(r"http://\S+$", server.line())[0]
        headers = {"X-API-Key": (self.path / "api-key").read_text().strip()}
        is_first = self._client is None
        client = httpx.Client(base_url=url, headers=headers, timeout=DEADLINE, trust_env=False)
        self._client = self.enter_context(client)
        if is_first:
            relay = {
                "endpointUrl": self._receiver.url,
                "timeoutMs": 600_000,
                "retryAttempts": workload.ATTEMPTS,
                "retryBackoffMs": round(workload.RETRY_DELAY * 1000),
            }
            self._admin("POST", "", streamId="work")
            self._admin("POST", "/work/relays", **relay)

    def start_worker(self, under=directly):
        self.start_producer(under)
        self._answering.set()
        return self.running[0]

    def _kill(self, pids):
        super()._kill(pids)
        self._hang_up()

    def stop(self):
        # Otherwise the server would wait out its deliveries.
        self._answering.set()
        super().stop()
        self._hang_up()

    def _admin(self, method, route, **fields):
        response = self._client.request(method, f"/admin/streams{route}", json=fields or None)
        assert response.is_success, response.text

    def _send(self, numbers):
        lines = b"\n".join(workload.body(number, self.message_bytes) for number in numbers)
        response = self._client.post("/streams/work/ingest/batch", content=lines)
        if response.status_code == 202:
            return numbers, None
        assert response.status_code == 503, response.text
        return [None] * len(numbers), response.json()["error"]

    def reconfigure(self):
        self._admin("PATCH", "/work", displayName="Work")

    def release_kept(self):
        self.stowq_on_it("configure", "DIR", *self.scope, "--keep", "0", "--yes")


LAYERS = {"queue": QueueLayer, "bus": BusLayer, "tasks": TasksLayer, "streams": StreamsLayer}
