"""`stowq forward --subject`, as a client that is not stowq sees it."""

import json
import signal
import socket
from base64 import b64decode
from urllib.parse import unquote

import pytest

import stowq
from rig import jetstream
from rig.queues import counts, take
from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from stowq import Item


def parsed(block):
    return dict(line.split(": ", 1) for line in block.decode().split("\r\n")[1:] if line)


class Theirs:
    """A stream of the user's, which takes all below its name."""

    def __init__(self, server, name=None, **config):
        self.server, self.name = server, name or f"own-{jetstream.new_name()}"
        self.subject = f"{self.name}.new"
        self.configure("CREATE", **config)

    def configure(self, verb="UPDATE", **config):
        config |= {"name": self.name, "subjects": [f"{self.name}.>"]}
        assert "error" not in self.server.api(f"STREAM.{verb}.{self.name}", config)

    @property
    def count(self):
        return self.server.api(f"STREAM.INFO.{self.name}")["state"]["messages"]

    def messages(self):
        ask = f"STREAM.MSG.GET.{self.name}"
        stored = [self.server.api(ask, {"seq": n + 1})["message"] for n in range(self.count)]
        return [(b64decode(it.get("data", "")), parsed(b64decode(it["hdrs"]))) for it in stored]


class Listener:
    def __init__(self, children, server, subject):
        self.socket = children.enter_context(
            socket.create_connection(("127.0.0.1", server.port), DEADLINE)
        )
        self._lines = children.enter_context(self.socket.makefile("rb"))
        greeting = 'CONNECT {"verbose":false,"headers":true}'
        self.socket.sendall(f"{greeting}\r\nSUB {subject} 1\r\nPING\r\n".encode())
        next(line for line in self._lines if line.startswith(b"PONG"))

    def next(self):
        """A message's body, headers and reply subject."""
        head = next(line for line in self._lines if line.startswith(b"HMSG ")).split()
        block = self._lines.read(int(head[-1]))
        return block[int(head[-2]) :], parsed(block[: int(head[-2])]), head[3]


@pytest.fixture
def theirs(server):
    stream = Theirs(server)
    yield stream
    server.api(f"STREAM.DELETE.{stream.name}")


def test_bodies_headers_and_keys_arrive_plain(tmp_path, burst, server, theirs):
    awkward = {"Nats-Rollup": "all", "note": "two\r\nlines é"}
    with stowq.Queue(tmp_path / "queue") as queue:
        queue.enqueue(b"\xff", key="customer-17", headers={"Content-Type": "a/b", **awkward})
        queue.enqueue_many(["text é", {"n": [1]}, Item(b"", key="a b\r\n")])
        assert burst(queue.path, server.url, "--subject", theirs.subject)[0] == 0
        assert counts(queue) == {}
    bodies, headers = zip(*theirs.messages(), strict=True)
    assert bodies == (b"\xff", "text é".encode(), b'{"n": [1]}', b"")
    assert json.loads(unquote(headers[0].pop("Stowq-Headers"))) == awkward
    assert headers[0].keys() == {"Nats-Msg-Id", "Stowq-Key", "Stowq-Time", "Content-Type"}
    assert (headers[0]["Stowq-Key"], headers[0]["Content-Type"]) == ("customer-17", "a/b")
    assert unquote(headers[3]["Stowq-Key"]) == "a b\r\n"


def test_a_topics_events_say_where_they_came_from(tmp_path, burst, server, theirs):
    with stowq.Bus(tmp_path / "bus") as bus:
        bus.topic("orders").publish({"order": 17})
    assert burst(tmp_path / "bus", server.url, "--subject", theirs.subject)[0] == 0
    [(body, headers)] = theirs.messages()
    assert (json.loads(body), unquote(headers["Stowq-Queue"])) == ({"order": 17}, "orders/0")


def test_a_message_that_is_sent_again_is_stored_once_for_each_subject(local, burst, server, theirs):
    local.configure(keep=3600)
    local.enqueue_many(["same", "same"])
    for subject, stored in [(theirs.subject, 2), (theirs.subject, 2), (f"{theirs.name}.old", 4)]:
        local.seek("earliest")
        assert burst(local.path, server.url, "--subject", subject)[1]["forwarded"] == 2
        assert theirs.count == stored


def test_kills_and_an_outage_leave_each_message_once_in_its_keys_order(local, children, own_server):
    theirs = Theirs(server := own_server())
    command = ["forward", local.path, server.url, "--subject", theirs.subject]
    local.enqueue_many(Item(n, key=f"k{n % 3}") for n in range(600))
    first = children.stowq(*command)
    eventually(lambda: theirs.count)
    first.kill()
    second = children.stowq(*command)
    eventually(lambda: counts(local) == {})
    server.kill()
    local.enqueue_many(Item(n, key=f"k{n % 3}") for n in range(600, 650))
    eventually(lambda: "Waiting" in second.stderr)
    server.start()
    eventually(lambda: counts(local) == {})
    assert [int(body) for body, _ in theirs.messages()] == list(range(650))


def test_a_full_stream_is_waited_out_and_no_message_overtakes(local, children, server, theirs):
    theirs.configure(max_bytes=1000, discard="new")
    values = ["a" * 500, "b" * 500, "c"]
    local.enqueue_many(Item(value.encode(), key="k") for value in values)
    child = children.stowq(
        "forward", local.path, server.url, "--subject", theirs.subject, "--burst"
    )
    eventually(lambda: "maximum bytes" in child.stderr)
    assert (theirs.count, local.stats().acked) == (1, 0)
    theirs.configure()
    assert child.wait() == 0
    assert [body.decode() for body, _ in theirs.messages()] == values


def test_only_what_is_too_large_becomes_a_dead_letter(local, burst, own_server):
    theirs = Theirs(server := own_server("max_payload: 4096"), max_msg_size=1000)
    local.enqueue_many([b"first", bytes(2000), bytes(4090), b"last"])
    status, done, _ = burst(local.path, server.url, "--subject", theirs.subject)
    assert (status, done) == (3, {"forwarded": 2, "dead": 2})
    assert [body for body, _ in theirs.messages()] == [b"first", b"last"]
    assert [len(letter.raw) for letter in local.dead_letters()] == [2000, 4090]


@pytest.mark.parametrize("has_jetstream", [True, False])
def test_nothing_is_acked_until_something_listens(
    local, children, burst, own_server, has_jetstream
):
    server = own_server(jetstream=has_jetstream)
    local.enqueue_many(Item(n, key="k") for n in range(3))
    status, _, said = burst(local.path, server.url, "--subject", "orders.new")
    assert (status, "nothing listens" in said, counts(local)) == (1, True, {"ready": 3})
    child = children.stowq("forward", local.path, server.url, "--subject", "orders.new")
    eventually(lambda: "nothing listens" in child.stderr)
    assert local.stats().acked == 0
    listener = Listener(children, server, ">")
    assert [listener.next()[0] for _ in range(3)] == [b"0", b"1", b"2"]
    eventually(lambda: counts(local) == {})
    assert "No stream takes orders.new" in child.stderr
    child.signal(signal.SIGTERM)
    assert child.wait() == 0


def test_a_subscriber_cannot_stand_in_for_the_stream(local, children, own_server):
    server = own_server()
    child = children.stowq("forward", local.path, server.url, "--subject", "orders.new")
    local.enqueue("before there is a stream")
    eventually(lambda: "nothing listens" in child.stderr)
    Theirs(server, "orders")
    eventually(lambda: counts(local) == {})
    local.enqueue("to the stream")
    eventually(lambda: counts(local) == {})
    listener = Listener(children, server, "orders.new")
    server.api("STREAM.DELETE.orders")
    local.enqueue("precious")
    for _ in range(2):  # It comes again, so the reply was no confirmation.
        body, _, inbox = listener.next()
        assert body == b'"precious"'
        listener.socket.sendall(b"PUB %s 2\r\n{}\r\n" % inbox)
    assert local.stats().acked == 2
    again = Theirs(server, "orders")
    eventually(lambda: counts(local) == {})
    assert again.count == 1


def test_a_subject_that_the_user_may_not_use_is_an_error(local, burst, own_server):
    user = '{user: me, password: secret, permissions: {publish: {deny: ["orders.>"]}}}'
    server = own_server(f"authorization {{ users = [{user}] }}")
    local.enqueue("precious")
    url = server.url.replace("//", "//me:secret@")
    status, _, said = burst(local.path, url, "--subject", "orders.new")
    assert (status, "does not let this user use orders.new" in said) == (1, True)
    assert take(local.reader()).attempt == 1


@pytest.mark.parametrize(
    ("url", "subject", "said"),
    [
        ("{}", "orders.*", "a subject is"),
        ("{}", "a 1\r\nPUB b", "a subject is"),
        ("{}", "", "a subject is"),
        ("{}/jobs", "orders", "only the servers"),
        ("jobs", "orders", "--subject needs"),
    ],
)
def test_a_wrong_subject_or_url_is_refused(local, server, url, subject, said):
    assert (
        said
        in sh("forward", local.path, url.format(server.url), "--subject", subject, status=1).err
    )


@pytest.mark.parametrize("options", [[], ["--group", "new"], ["--group", "old"]])
def test_a_forward_that_fails_at_once_leaves_no_new_group(tmp_path, server, options):
    with stowq.Bus(tmp_path) as bus:
        (topic := bus.topic("orders", partitions=2)).add_group("old")
        topic.publish(1)
    url = f"nats://127.0.0.1:{server.port}"
    outcome = sh("forward", tmp_path, url, "--subject", "nobody", "--burst", *options, status=1)
    assert "nothing listens" in outcome.err
    for partition in "01":
        with stowq.Queue(tmp_path / "topics" / "orders" / partition, create=False) as queue:
            assert queue.groups == ["old"]
