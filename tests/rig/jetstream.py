"""Real NATS servers on loopback and on free ports: one alone, or a cluster of three."""

import json
import os
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from shutil import disk_usage

from rig import needs
from rig.processes import Children, free_port, wait_for_port
from rig.waiting import DEADLINE, eventually

# Tests of a death wait this long, and a live holder loses nothing to a pause of 3.5 seconds.
ACK_WAIT = 5
_IN_MEMORY = Path("/dev/shm")
_names = (f"t{number}" for number in count())


class Server:
    """`settings` are lines of nats-server's configuration, and `limits` of its JetStream part."""

    def __init__(self, children, folder, settings="", *, jetstream=True, limits=""):
        needs.module("nats")
        self.port = free_port()
        self.name = f"n{self.port}"
        self.url = f"nats://127.0.0.1:{self.port}"
        self.store = Path(folder, self.name)
        self._children = children
        self._file = Path(folder, f"{self.name}.conf")
        storage = f'jetstream {{ store_dir: "{self.store}"\n{limits} }}' if jetstream else ""
        self._base = f'listen: "127.0.0.1:{self.port}"\nserver_name: {self.name}\n{storage}\n'
        self.configure(settings)

    def configure(self, settings):
        self._file.write_text(self._base + settings)

    def start(self):
        self.process = self._children.start(needs.program("nats-server"), "-c", self._file)
        wait_for_port(self.process, self.port)
        return self

    def kill(self):
        self.process.kill()

    def api(self, subject, body=None, timeout=DEADLINE):
        """JetStream's answer to a request, as seen by a client that is not stowq."""
        payload = "" if body is None else json.dumps(body)
        with socket.create_connection(("127.0.0.1", self.port), timeout) as connection:
            inbox = f"answer.{connection.getsockname()[1]}"
            connection.sendall(
                f'CONNECT {{"verbose":false}}\r\nSUB {inbox} 1\r\n'
                f"PUB $JS.API.{subject} {inbox} {len(payload)}\r\n{payload}\r\n".encode()
            )
            with connection.makefile("rb") as lines:
                head = next(line for line in lines if line.startswith(b"MSG "))
                return json.loads(lines.read(int(head.split()[-1])))

    def streams(self):
        return self.api("STREAM.NAMES")["streams"] or []

    def consumers(self, stream):
        return self.api(f"CONSUMER.LIST.{stream}")["consumers"]


class Cluster:
    def __init__(self, children, folder):
        self.servers = [Server(children, folder) for _ in range(3)]
        ports = [free_port() for _ in self.servers]
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        for server, port in zip(self.servers, ports, strict=True):
            server.configure(
                f'cluster {{ name: c, listen: "127.0.0.1:{port}", routes: [{routes}] }}'
            )
        self.url = "nats://" + ",".join(f"127.0.0.1:{server.port}" for server in self.servers)

    def start(self):
        for server in self.servers:
            server.start()
        self.wait_until_whole()
        return self

    def wait_until_whole(self):
        """Until a stream can have three replicas."""
        name = f"probe-{new_name()}"
        stream = {"name": name, "num_replicas": 3, "storage": "memory"}
        eventually(lambda: self.api(f"STREAM.CREATE.{name}", stream), what="a cluster of three")
        self.api(f"STREAM.DELETE.{name}")

    def wait_until_current(self, stream):
        """Until both followers have caught up."""

        def current():
            followers = (self.api(f"STREAM.INFO.{stream}") or {}).get("cluster", {}).get("replicas")
            return followers and all(each["current"] for each in followers)

        eventually(current, timeout=2 * DEADLINE, what=f"the replicas of {stream}")

    def api(self, subject, body=None):
        """None unless a good answer comes soon. A cluster with no leader gives none at all."""
        server = next(server for server in self.servers if server.process.alive)
        try:
            answer = server.api(subject, body, timeout=0.5)
        except TimeoutError:
            return None
        return None if "error" in answer else answer

    def leader(self, stream):
        def found():
            name = (self.api(f"STREAM.INFO.{stream}") or {}).get("cluster", {}).get("leader")
            return next((server for server in self.servers if server.name == name), None)

        return eventually(found, what=f"a leader of {stream}")


@contextmanager
def fresh_url(request, options=""):
    """A URL with nothing at it, on a server that the whole test run shares."""
    server = shared(request.config, Server)
    try:
        yield f"{server.url}/{new_name()}{options}"
    finally:
        for stream in server.streams():
            server.api(f"STREAM.DELETE.{stream}")


def slow(*patterns):
    """For a back end's `EXEMPT`: contract tests that pass, but run only in `make nats-full`."""
    wanted = os.environ.get("STOWQ_SLOW")
    return {} if wanted else dict.fromkeys(patterns, "too many round trips for every run")


def require(version):
    """End the test unless the `nats-server` on PATH is at least `version`, such as (2, 11)."""
    __tracebackhide__ = True
    said = subprocess.check_output([needs.program("nats-server"), "--version"], text=True)
    if tuple(map(int, re.findall(r"\d+", said)[:2])) < version:
        needs.lacking(f"needs nats-server {'.'.join(map(str, version))} or later")


def new_name():
    return next(_names)


@cache
def shared(config, kind):
    """The run's own `Server` or `Cluster`."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    # Most of a short test's time would go on the server's making and syncing of files.
    parent = _IN_MEMORY if _IN_MEMORY.is_dir() and disk_usage(_IN_MEMORY).free > 1 << 30 else None
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="stowq-nats-", dir=parent))
    return kind(stack.enter_context(Children()), folder).start()
