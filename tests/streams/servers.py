"""A real `stowq serve` on a loopback port, and short ways to talk to it."""

import asyncio
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import aiohttp
import httpx

import stowq
from rig.waiting import DEADLINE, eventually

KEY = "the-admin-key"
# `stowq`, with the limits of a few seconds that no option sets put out of a slow machine's reach.
_PATIENT = """
from stowq.cli import main
from stowq._os import loops
from stowq.streams import _registry, _spans, _stream
from stowq.streams._admin import routes

_stream._COMMIT_TIMEOUT = _spans._EXPORT_TIMEOUT = _registry._GRACE = routes._CLOSE_SECONDS = 600
loops._BULKHEAD_TIMEOUT = 600
main()
"""


class Server:
    def __init__(self, children, path, *options, port=0, env=None, patient=False):
        self.path = path
        variables = {"STOWQ_API_KEY": KEY, **(env or {})}
        stowq_command = partial(children.python, _PATIENT) if patient else children.stowq
        self.child = stowq_command("serve", path, "--port", port, *options, env=variables)
        self.greeting = [self.child.line() for _ in range(3)]
        self.url = re.search(r"https?://\S+$", self.greeting[0])[0]
        self.port = urlsplit(self.url).port
        self.admin = children.enter_context(self.client(KEY))
        self.stranger = children.enter_context(self.client(None))

    def client(self, key):
        headers = {"X-API-Key": key} if key else {}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=DEADLINE, trust_env=False, verify=False
        )

    def create(self, stream_id, **fields):
        answer(self.admin.post("/admin/streams", json={"streamId": stream_id, **fields}), 201)
        return Stream(self, stream_id)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), DEADLINE)

    def stop(self):
        self.child.signal(signal.SIGTERM)
        assert self.child.wait() == 0, self.child.stderr


class Stream:
    def __init__(self, server, stream_id):
        self.server = server
        self.id = stream_id
        self.ingest = f"/streams/{stream_id}/ingest"
        self.path = server.path / "streams" / stream_id

    def call(self, method, route="", **options):
        return self.server.admin.request(method, f"/admin/streams/{self.id}{route}", **options)

    def get(self, route=""):
        return answer(self.call("GET", route))

    def change(self, **fields):
        return answer(self.call("PATCH", json=fields))

    def relay(self, receiver, **fields):
        """Add a relay to `receiver`, and return its id."""
        fields = {"endpointUrl": receiver.url, "timeoutMs": 600_000, **fields}
        return answer(self.call("POST", "/relays", json=fields), 201)["configId"]

    def post(self, body, headers=None, route=""):
        return self.server.admin.post(self.ingest + route, content=body, headers=headers)

    def send(self, body, headers=None):
        """Ingest `body`, and return its position."""
        return answer(self.post(body, headers), 202)["position"]

    def send_lines(self, lines, headers=None):
        return answer(self.post(b"\n".join(lines), headers, "/batch"), 202)

    def request_head(self, *headers):
        """The head of an ingest request, for a test that writes to a socket."""
        lines = [f"POST {self.ingest} HTTP/1.1", "Host: test", f"X-API-Key: {KEY}", *headers]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    @contextmanager
    def held_up(self):
        """Meanwhile the queue has no room, so requests wait. It takes a patient server."""
        with stowq.Queue(self.path) as queue:
            queue.configure(max_items=1)
            queue.enqueue(b"in the way")
            try:
                yield
            finally:
                queue.configure(max_items=None)

    @property
    def waiting(self):
        return round(self.get("/metrics")["channelUtilization"] * self.get()["channelCapacity"])

    @property
    def received(self):
        return self.get("/metrics")["totalMessagesReceived"]

    def stats(self, relay=1):
        return next(each for each in self.get("/stats")["relays"] if each["configId"] == relay)

    def wait_for(self, relay=1, **counts):
        eventually(lambda: counts.items() <= self.stats(relay).items(), what=f"relay with {counts}")

    def metric(self, name, relay=1):
        """The relay's figure in `/metrics`."""
        start = f'stowq_relay_{name}{{relay="{relay}",stream="{self.id}"}} '
        lines = self.server.admin.get("/metrics").text.splitlines()
        return next(float(line.removeprefix(start)) for line in lines if line.startswith(start))

    def failures(self, relay=1):
        """The errors of the relay's one dead letter, once there is one."""
        self.wait_for(relay, dead=1)
        return [each["error"] for each in self.get(f"/relays/{relay}/dead")[0]["failures"]]


def answer(response, status=200):
    __tracebackhide__ = True
    assert response.status_code == status, response.text
    return response.json()


def refusal(response, status):
    """The reason that comes with `status`."""
    __tracebackhide__ = True
    assert response.headers["content-type"] == "application/json"
    return answer(response, status)["error"]


def numbered(count):
    return [b"%d" % number for number in range(count)]


def post_together(stream, bodies):
    """The status and answer of each of `bodies`, all sent at once."""

    async def post(session, body):
        async with session.post(stream.server.url + stream.ingest, data=body) as response:
            return response.status, await response.json()

    async def post_all():
        async with aiohttp.ClientSession(headers={"X-API-Key": KEY}) as session:
            return await asyncio.gather(*(post(session, body) for body in bodies))

    return asyncio.run(post_all())


def post_in_company(stream, bodies):
    """`post_together`, with half of `bodies` sure to wait for the disk at the same time."""
    with ThreadPoolExecutor(1) as thread, stream.held_up():
        posting = thread.submit(post_together, stream, bodies)
        eventually(lambda: stream.waiting >= len(bodies) / 2)
    return posting.result()
