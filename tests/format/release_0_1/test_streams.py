import base64
import hmac
from contextlib import closing
from pathlib import Path

import pytest
from standardwebhooks import Webhook

import stowq
from rig.waiting import eventually
from streams.receivers import Receiver
from streams.servers import Server, Stream, answer
from streams.workers import Group, bodies


@pytest.fixture
def facts(unpack):
    return unpack("streams")


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture
def server(receiver, children, facts):
    # The stored port may be anybody's by now.
    settings = Path("streams/streams.json")
    text = settings.read_text()
    assert facts["address"] in text
    settings.write_text(text.replace(facts["address"], f"127.0.0.1:{receiver.port}"))
    server = Server(children, Path("streams").absolute(), env={"STOWQ_API_KEY": ""})
    server.admin.headers["X-API-Key"] = facts["key"]
    yield server
    server.stop()
    assert "Traceback" not in server.child.stderr


def assert_includes(now, then, rename):
    """Answers may have gained fields."""
    if isinstance(then, dict):
        for name in then:
            assert_includes(now[name], then[name], rename)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_includes(*pair, rename)
    else:
        assert now == (then.replace(*rename) if isinstance(then, str) else then)


def test_settings_secrets_dead_letters_and_messages_read_as_they_did(server, facts, receiver):
    rename = facts["address"], f"127.0.0.1:{receiver.port}"
    for route, then in facts["answers"].items():
        assert_includes(answer(server.admin.get(f"/admin/streams{route}")), then, rename)


def test_a_relay_goes_on_with_the_same_ids_secret_and_headers(server, facts, receiver):
    orders = Stream(server, "orders")
    orders.wait_for(relayed=3, dead=1, ready=0, delayed=0, inFlight=0)
    answer(orders.call("POST", "/relays/1/dead/retry"))
    orders.wait_for(relayed=4, dead=0)
    assert sorted(receiver.bodies) == [b"in flight", b"later", b"refused"]
    secret = Webhook(*facts["answers"]["/orders/relays/1/secret"].values())
    for delivery in receiver.deliveries:
        secret.verify(delivery.body, delivery.headers, json_parse=False)
        assert (
            delivery.headers.items()
            >= {
                "webhook-id": facts["webhook_ids"][f"/orders {delivery.body.decode()}"],
                "authorization": f"Basic {base64.b64encode(b'user:password').decode()}",
                "x-token": "relay-token",
                "x-event": "paid",
                "content-type": "text/plain",
            }.items()
        )
    metrics = orders.get("/metrics")
    totals = [metrics[f"totalMessages{name}"] for name in ("Received", "Relayed", "Failed")]
    assert totals == [4, 5, 1]
    assert orders.relay(receiver) == 3


def test_an_ordered_stream_waits_behind_its_dead_letter(server, receiver):
    ordered = Stream(server, "ordered")
    ordered.send(b"new")
    answer(ordered.call("POST", "/relays/1/dead/retry"))
    ordered.wait_for(relayed=4)
    found = [(each.method, each.body) for each in receiver.deliveries if each.path == "/ordered"]
    assert found == [("PUT", body) for body in (b"refused", b"second", b"third", b"new")]


def test_the_senders_credentials_are_still_good(server, receiver):
    def status(stream, **headers):
        url = f"/streams/{stream}/ingest"
        return server.stranger.post(url, content=b"new", headers=headers).status_code

    signature = hmac.digest(b"secret-of-the-sender", b"new", "sha256").hex()
    assert status("ordered", **{"X-Hub-Signature-256": signature}) == 202
    assert status("orders", **{"X-API-Key": "key-of-the-shop"}) == 202
    assert status("orders") == status("ordered") == 401
    assert Stream(server, "disabled").post(b"new").status_code == 400
    eventually(lambda: b"new" in receiver.bodies)


def test_retention_goes_on(server):
    weekly = Stream(server, "weekly")
    weekly.send(b"new")
    assert [message["body"] for message in weekly.get("/messages")] == ["new"]


def test_workers_pull_what_was_stored(server):
    group = Group.add(Stream(server, "archive"))
    lent = group.receive()
    assert bodies(lent) == ['{"line": 1}', '{"line": 2}']
    assert group.settle("ack", lent) == []


def test_a_program_reads_a_stream_as_a_queue(facts):
    with stowq.Queue("streams/streams/archive", groups=["audit"]) as queue:
        assert queue.reader("audit").recv_many(9).values == [b'{"line": 1}', b'{"line": 2}']
