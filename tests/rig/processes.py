"""Child processes that a test can talk to, and that never outlive it."""

import atexit
import contextlib
import inspect
import os
import queue
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from rig import signals
from rig.logs import SharedLog
from rig.systems import STOWQ_COMMAND, WINDOWS
from rig.waiting import DEADLINE, eventually

if WINDOWS:
    from stowq._os.processes.jobs import Job, parents

_TESTS = str(Path(__file__).parent.parent)
_CALL = """
import runpy, sys
sys.path.append({tests!r})
runpy.run_path({file!r}, run_name="child")[{name!r}](*{args!r})
"""


class Child:
    """A process with a session or a console of its own, and with its output read line by line."""

    def __init__(self, command, *, cwd=None, env=None):
        self._errors = SharedLog()
        self.process = subprocess.Popen(
            [os.fspath(part) if isinstance(part, os.PathLike) else str(part) for part in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors.descriptor,
            cwd=cwd,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            text=True,
            errors="replace",
            encoding="utf-8",
            start_new_session=True,
            creationflags=subprocess.CREATE_NO_WINDOW if WINDOWS else 0,
        )
        self.pid = self.process.pid
        self._job = None
        if WINDOWS:
            with contextlib.suppress(OSError):  # It has ended already.
                self._job = Job(self.pid, dies_with_us=True)
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._collect, daemon=True).start()

    def _collect(self):
        with self.process.stdout as output:
            for line in output:
                # A kill can cut the last line short, and half a number is a wrong number.
                if line.endswith("\n"):
                    self._lines.put(line[:-1])
        self._lines.put(None)

    def _next_line(self, timeout):
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            raise AssertionError(f"no output for {timeout} s; stderr:\n{self.stderr}") from None
        if line is None:
            self._lines.put(None)
        return line

    def line(self, timeout=DEADLINE):
        """The next whole line of standard output, without its newline."""
        line = self._next_line(timeout)
        assert line is not None, f"the child's output ended; stderr:\n{self.stderr}"
        return line

    def expect(self, text, timeout=DEADLINE):
        """Assert that the next line is `text`."""
        line = self.line(timeout)
        assert line == text, f"expected {text!r}, got {line!r}; stderr:\n{self.stderr}"

    def rest(self, timeout=DEADLINE):
        """Every unread line, up to the end of the output."""
        return list(iter(lambda: self._next_line(timeout), None))

    def tell(self, line=""):
        """Write a line to standard input."""
        self.process.stdin.write(f"{line}\n")
        self.process.stdin.flush()

    @property
    def stderr(self):
        """All that it has written to standard error so far."""
        return self._errors.read().decode(errors="replace")

    @property
    def alive(self):
        return self.process.poll() is None

    def signal(self, number):
        """Signal this process alone, not its children. After SIGSTOP all its threads stand."""
        if self.alive:
            signals.send(self.pid, number)
        if number == signals.STOP and not WINDOWS and self.alive:
            # The signal is only queued, and other threads run on until one has taken it.
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def kill(self):
        """SIGKILL this process alone, and wait until it is dead."""
        self.signal(signals.KILL)
        self.wait()

    def wait(self, timeout=DEADLINE):
        """Its exit status. That of a kill is `signals.KILLED`."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"running after {timeout} s; stderr:\n{self.stderr}") from None

    def finish(self, timeout=DEADLINE):
        """Close its input, assert that it exits with 0, and return its unread lines."""
        self.process.stdin.close()
        status = self.wait(timeout)
        assert status == 0, f"exit status {status}; stderr:\n{self.stderr}"
        return self.rest(timeout)

    def close(self):
        """Kill it and whatever it has started."""
        if self._job:
            self._job.close()
        elif not WINDOWS:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signals.KILL)
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        self._errors.close()


class Children(contextlib.ExitStack):
    """Starts processes, and kills them all when its `with` ends. The `children` fixture is one."""

    def start(self, *command, cwd=None, env=None):
        """Start any program. `env` is added to this process's environment."""
        child = Child(command, cwd=cwd, env=env)
        self.callback(child.close)
        return child

    def python(self, code, *args, cwd=None, env=None):
        """Start Python on source text or on a function.

        Source is dedented, and finds `args` in `sys.argv[1:]`. A function must be at the top level
        of its file, which the child runs again; `args` are literals, or paths that arrive as text.
        """
        if callable(code):
            assert code.__qualname__ == code.__name__, "the function must be at the top level"
            literals = [os.fspath(arg) if isinstance(arg, os.PathLike) else arg for arg in args]
            file = inspect.getfile(code)
            code, args = (
                _CALL.format(tests=_TESTS, file=file, name=code.__name__, args=literals),
                (),
            )
        return self.start(sys.executable, "-c", textwrap.dedent(code), *args, cwd=cwd, env=env)

    def stowq(self, *args, cwd=None, env=None):
        """Start the `stowq` command of this Python's environment."""
        return self.start(*STOWQ_COMMAND, *args, cwd=cwd, env=env)


def is_running(pid):
    """Whether a process lives, which need not be our child."""
    if WINDOWS:
        return pid in parents()
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def free_port():
    """A loopback TCP port that nothing listens on, and that the kernel gives to nobody else.

    A socket that never listens keeps it for the rest of the run. A server that asks for it by
    number can still have it, again and again, since servers set SO_REUSEADDR.
    """
    keeper = socket.socket()
    keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    keeper.bind(("127.0.0.1", 0))
    port = keeper.getsockname()[1]
    if sys.platform == "linux":
        atexit.register(keeper.close)
    else:  # Other systems would keep the server out too.
        keeper.close()
    return port


def wait_for_port(child, port):
    """Wait until the server `child` accepts connections on the loopback `port`."""

    def listening():
        assert child.alive, f"the server exited; stderr:\n{child.stderr}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listening, what=f"a server on port {port}")
