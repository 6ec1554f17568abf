from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from rig.waiting import DEADLINE
from streams.receivers import Receiver
from streams.servers import Server, Stream, answer
from streams.workers import Group, receipts

WAITING = ['{"type": "user.new"}', '{"type": "invoice.sent"}']


@pytest.fixture
def facts(unpack):
    return unpack("streams")


@contextmanager
def serving(children, env=None):
    server = Server(children, Path("streams").absolute(), env=env)
    yield Stream(server, "orders")
    server.stop()
    assert "Traceback" not in server.child.stderr


def signers(orders, facts):
    """Resume the relay, and say which of the old and the new secret have signed what it sends."""
    assert orders.get("/relays/1")["endpointUrl"] == facts["url"]
    with closing(Receiver()) as receiver:
        # The stored port may be anybody's by now.
        answer(orders.call("PATCH", "/relays/1", json={"endpointUrl": receiver.url}))
        answer(orders.call("POST", "/relays/1/resume"))
        orders.wait_for(relayed=2, ready=0, inFlight=0)
    [delivery] = receiver.deliveries
    headers, body = delivery.headers, delivery.body.decode()
    assert body == WAITING[1]
    signed = headers["webhook-id"], datetime.fromtimestamp(int(headers["webhook-timestamp"]), UTC)
    signatures = headers["webhook-signature"].split()
    return [Webhook(secret).sign(*signed, body) in signatures for secret in facts["secrets"]]


def send(orders, key):
    headers = {"X-API-Key": key, "Idempotency-Key": "once"}
    return orders.server.stranger.post(orders.ingest, content=b"again", headers=headers)


def test_an_upgrade_keeps_idempotency_keys_and_overlaps(children, facts, clock_at):
    with serving(children, clock_at(facts)) as orders:
        assert signers(orders, facts) == [True, True]
        for key in ("the-old-key", "the-new-key"):
            assert answer(send(orders, key), 202)["position"] == facts["position"]


def test_loans_idempotency_keys_and_overlaps_end_in_their_time(children, facts):
    with serving(children) as orders:
        assert signers(orders, facts) == [False, True]
        group = Group(orders)
        lent = [each for _ in range(3) for each in group.receive(max=1, waitSeconds=DEADLINE)]
        attempts = {each["body"]: each["attempt"] for each in lent}
        assert attempts == {"on loan": 2, **dict.fromkeys(WAITING, 1)}
        assert group.settle("ack", facts["loan"] + lent) == receipts(facts["loan"])
        assert send(orders, "the-old-key").status_code == 401
        assert answer(send(orders, "the-new-key"), 202)["position"] > facts["position"]
