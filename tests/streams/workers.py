"""Short ways to be a pull group's worker."""

import json

from rig.waiting import DEADLINE, eventually
from streams.servers import Stream, answer

CONSUME_KEY = "key-of-the-workers"
# Longer than any test waits, so a poll or a lease that ends has been ended by something.
LONG = 10 * DEADLINE


class Group:
    """A group that exists, as one server shows it."""

    def __init__(self, stream, name="workers"):
        self.stream, self.name, self.server = stream, name, stream.server
        self.route = f"/streams/{stream.id}/groups/{name}"

    @classmethod
    def add(cls, stream, name="workers", **fields):
        fields = {"name": name, "consumeKey": CONSUME_KEY, **fields}
        answer(stream.call("POST", "/groups", json=fields), 201)
        return cls(stream, name)

    def on(self, server):
        return Group(Stream(server, self.stream.id), self.name)

    def post(self, verb, key=CONSUME_KEY, **fields):
        headers = {"X-API-Key": key} if key else {}
        return self.server.stranger.post(f"{self.route}/{verb}", json=fields, headers=headers)

    def receive(self, **fields):
        return answer(self.post("receive", **{"max": 100, "leaseSeconds": LONG, **fields}))

    def settle(self, verb, messages, **fields):
        """The receipts of `messages` that were no longer good."""
        return answer(self.post(verb, receipts=receipts(messages), **fields))

    def admin(self, method, route="", **options):
        return self.stream.call(method, f"/groups/{self.name}{route}", **options)

    def stats(self):
        return next(it for it in self.stream.get("/stats")["groups"] if it["name"] == self.name)

    def wait_for(self, **counts):
        eventually(lambda: counts.items() <= self.stats().items(), what=f"a group with {counts}")

    def poll(self, **fields):
        """Start a long poll on a socket of its own, and return that."""
        body = json.dumps({"waitSeconds": LONG, "leaseSeconds": LONG, **fields})
        head = f"POST {self.route}/receive HTTP/1.1\r\nHost: test\r\nConnection: close\r\n"
        head += f"X-API-Key: {CONSUME_KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        connection = self.server.connect()
        connection.sendall((head + body).encode())
        return connection


def answer_on(connection, status=200):
    __tracebackhide__ = True
    with connection, connection.makefile("rb") as reply:
        head, _, body = reply.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status), (head, body)
    return json.loads(body)


def bodies(messages):
    return [each["body"] for each in messages]


def receipts(messages):
    return [each["receipt"] for each in messages]
