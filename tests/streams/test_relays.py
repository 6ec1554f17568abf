import gzip
import itertools
import re
import ssl
import time
from email.utils import formatdate

import pytest
from standardwebhooks import Webhook

import stowq
from rig.waiting import eventually
from streams.receivers import in_turn
from streams.servers import answer, numbered, refusal

ONCE = {"retryAttempts": 1}
AT_ONCE = {"retryAttempts": 100, "retryBackoffMs": 0}


def next_wait(stream, position):
    """The seconds that a message is to wait after its first failure."""
    stream.wait_for(delayed=1)
    with stowq.Queue(stream.path) as queue:
        progress = queue._inner.progress(position, "relay-1")
    return (progress.due - progress.failures[0].time).total_seconds()


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{ "z" :1,\n\t"a":[ ] }\r\n', {"content-type": "application/json"}),
        (bytes(range(256)) * 8000, {"content-type": "image/png"}),
        (gzip.compress(b"text"), {"content-type": "text/plain", "content-encoding": "gzip"}),
        (b"", {}),
    ],
    ids=["spaced", "binary", "gzip", "empty"],
)
def test_a_body_is_relayed_and_signed_byte_for_byte(stream, receiver, body, headers):
    stream.relay(receiver)
    stream.send(body, headers)
    [delivery] = receiver.wait_for(1)
    assert (delivery.method, delivery.path, delivery.body) == ("POST", "/hook", body)
    for name in ("content-type", "content-encoding"):
        assert delivery.headers.get(name) == headers.get(name)
    secret = stream.get("/relays/1/secret")["signingSecret"]
    Webhook(secret).verify(delivery.body, delivery.headers, json_parse=False)
    stream.wait_for(relayed=1, inFlight=0)


@pytest.mark.parametrize("headers", [{"X-Token": "t"}, '{"X-Token": "t"}'])
def test_a_relay_sends_its_method_query_and_headers(stream, receiver, headers):
    stream.relay(receiver, endpointUrl=f"{receiver.url}?a=%26b", httpMethod="put", headers=headers)
    stream.send(b"1")
    [delivery] = receiver.wait_for(1)
    assert (delivery.method, delivery.path) == ("PUT", "/hook?a=%26b")
    assert delivery.headers["x-token"] == "t"


def test_what_python_enqueues_is_relayed_with_its_codecs_type(stream, receiver):
    stream.relay(receiver)
    with stowq.Queue(stream.path, codec="json") as queue:
        queue.enqueue({"a": 1})
    [delivery] = receiver.wait_for(1)
    assert (delivery.body, delivery.headers["content-type"]) == (b'{"a":1}', "application/json")


def test_a_message_that_cannot_be_sent_blocks_no_other(stream, receiver):
    stream.relay(receiver, **ONCE)
    with stowq.Queue(stream.path) as queue:
        queue.enqueue(b"bad", headers={"content-type": "a/b\r\nX-Extra: 1"})
    stream.send(b"good")
    assert stream.failures() == ["a header of the message cannot be sent over HTTP"]
    stream.wait_for(relayed=1)
    assert receiver.bodies == [b"good"]


def test_a_deliverys_id_stays_over_retries_and_differs_between_messages(stream, new_receiver):
    receiver = new_receiver(in_turn((500, {"Set-Cookie": "a=b"}), None))
    stream.relay(receiver, endpointUrl=receiver.url.replace("127.0.0.1", "localhost"), **AT_ONCE)
    stream.send(b"same")
    stream.wait_for(relayed=1)
    stream.send(b"same")
    ids = [delivery.headers["webhook-id"] for delivery in receiver.wait_for(4)]
    assert ids[0] == ids[1] == ids[2] != ids[3]
    assert not any("cookie" in delivery.headers for delivery in receiver.deliveries)


@pytest.mark.parametrize("status", [200, 201, 202, 204, 299])
def test_any_2xx_is_success(stream, new_receiver, status):
    stream.relay(new_receiver(lambda delivery: status), **ONCE)
    stream.send(b"1")
    stream.wait_for(relayed=1, dead=0)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308, 400, 404, 500])
def test_any_other_status_is_a_failure_and_the_body_goes_nowhere_else(stream, new_receiver, status):
    elsewhere = new_receiver()
    stream.relay(new_receiver(lambda delivery: (status, {"Location": elsewhere.url})), **ONCE)
    stream.send(b"1")
    [error] = stream.failures()
    assert error.startswith(f"HTTP {status} ")
    assert elsewhere.deliveries == []


def test_the_wait_grows_with_each_attempt_and_the_last_makes_a_dead_letter(stream, new_receiver):
    receiver = new_receiver(lambda delivery: 500)
    stream.relay(receiver, retryBackoffMs=100)
    stream.send(b"1")
    assert stream.failures() == ["HTTP 500 Internal Server Error"] * 3
    first, second, third = (delivery.time for delivery in receiver.deliveries)
    assert second - first >= 0.099
    assert third - second >= 0.199


def test_by_default_a_relay_outlasts_an_outage(stream, new_receiver):
    receiver = new_receiver(listen=False)
    stream.relay(receiver)
    stream.send(b"1")
    stream.wait_for(delayed=1)
    receiver.listen()
    stream.wait_for(relayed=1, dead=0)


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [
        (lambda: "120", 119, 121),
        (lambda: formatdate(time.time() + 600, usegmt=True), 560, 601),
        (lambda: "9" * 400, 3599, 3601),
        (lambda: "Fri, 31 Dec 9999 23:59:59 GMT", 3599, 3601),
        (lambda: "1", 39, 41),
        (lambda: "Thu, 01 Jan 1970 00:00:00 GMT", 39, 41),
        (lambda: "soon", 39, 41),
    ],
    ids=["seconds", "date", "huge", "far", "shorter", "past", "nonsense"],
)
def test_retry_after_lengthens_the_wait_up_to_an_hour(stream, new_receiver, header, least, most):
    receiver = new_receiver(lambda delivery: (500, {"Retry-After": header()}))
    stream.relay(receiver, retryBackoffMs=40_000)
    assert least < next_wait(stream, stream.send(b"1")) < most


def test_an_endpoint_that_hangs_delays_no_other(stream, new_receiver):
    hanging, healthy = new_receiver().hang(), new_receiver()
    stream.relay(hanging)
    stream.relay(healthy)
    stream.send_lines(numbered(200))
    stream.wait_for(2, relayed=200)
    stream.wait_for(1, relayed=0, inFlight=4, ready=196)
    assert sorted(healthy.bodies) == sorted(numbered(200))


def test_the_timeout_covers_an_answer_that_trickles(stream, new_receiver):
    def trickle(delivery):
        delivery.output.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        while not receiver.let_go.wait(0.02):
            delivery.output.write(b"a")

    receiver = new_receiver(trickle)
    stream.relay(receiver, timeoutMs=200, **ONCE)
    stream.send(b"1")
    assert stream.failures() == ["no answer in 200 ms"]


@pytest.mark.parametrize("pause", [0, 0.02], ids=["flood", "trickle"])
def test_a_200_with_a_body_without_end_is_a_success(stream, new_receiver, pause):
    written = []

    def without_end(delivery):
        delivery.output.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not receiver.let_go.wait(pause):
            written.append(delivery.output.write(b"x" * (1 if pause else 2**16)))

    receiver = new_receiver(without_end)
    stream.relay(receiver, timeoutMs=500 if pause else 600_000, **AT_ONCE)
    stream.send_lines(numbered(4))
    stream.wait_for(relayed=4)
    eventually(lambda: receiver.busy == 0, what="the relay to hang up")
    # No more was written than the kernel's buffers hold.
    assert sum(written) < 4 * 32 * 2**20


def test_deliveries_run_in_parallel_up_to_a_count_that_can_change(new_stream, new_receiver):
    stream, receiver = new_stream(relayWorkerCount=3), new_receiver().hang()
    stream.relay(receiver)
    stream.send_lines(numbered(20))
    stream.wait_for(inFlight=3, ready=17)
    stream.change(relayWorkerCount=5)
    receiver.wait_for(5)
    receiver.let_go.set()
    stream.wait_for(relayed=20)
    assert (receiver.most_busy, len(receiver.deliveries)) == (5, 20)


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"orderingRequired": True}, {}),
        ({}, {"X-Ordering-Required": "True"}),
        ({}, {"X-Ordering-Key": "k"}),
    ],
)
def test_ordered_messages_arrive_one_at_a_time_through_failures(
    new_stream, new_receiver, fields, headers
):
    statuses = itertools.cycle([200, 500, 200])
    stream, receiver = new_stream(**fields), new_receiver(lambda delivery: next(statuses))
    stream.send_lines(numbered(30), headers)
    stream.relay(receiver, retryAttempts=100, retryBackoffMs=2)
    stream.wait_for(relayed=30)
    assert (receiver.accepted, receiver.most_busy) == (numbered(30), 1)


def test_a_key_that_waits_holds_up_only_itself(stream, new_receiver):
    receiver = new_receiver(lambda delivery: 500 if delivery.body == b"a1" else 200)
    stream.relay(receiver, retryBackoffMs=600_000)
    for body in (b"a1", b"a2", b"b1", b"b2"):
        stream.send(body, {"X-Ordering-Key": body[:1]})
    stream.send(b"free")
    stream.wait_for(relayed=3, delayed=1, ready=1)
    assert sorted(receiver.bodies) == [b"a1", b"b1", b"b2", b"free"]


def test_on_dead_says_whether_ordered_messages_wait_behind_a_dead_letter(new_stream, new_receiver):
    stream = new_stream(orderingRequired=True)
    holding, going = new_receiver(in_turn(500)), new_receiver(in_turn(500))
    stream.relay(holding, onDead="hold", **ONCE)
    stream.relay(going, **ONCE)
    stream.send_lines(numbered(3))
    stream.wait_for(2, dead=1, relayed=2)
    stream.wait_for(1, dead=1, ready=2)
    assert answer(stream.call("POST", "/relays/1/dead/retry")) == {"count": 1}
    stream.wait_for(1, relayed=3)
    assert (holding.accepted, going.accepted) == (numbered(3), numbered(3)[1:])


def test_only_the_first_relay_is_sent_old_messages_unless_asked(stream, new_receiver):
    first, second, third = new_receiver(), new_receiver(), new_receiver()
    stream.send(b"old")
    assert stream.relay(first) == 1
    stream.wait_for(relayed=1)
    assert [stream.relay(second), stream.relay(third, start="earliest")] == [2, 3]
    stream.send(b"new")
    for relay, count in [(1, 2), (2, 1), (3, 2)]:
        stream.wait_for(relay, relayed=count, ready=0, inFlight=0)
    assert (second.bodies, sorted(third.bodies)) == ([b"new"], [b"new", b"old"])


def test_dead_letters_are_listed_shown_retried_and_dropped(stream, new_receiver):
    receiver = new_receiver(lambda delivery: 500)
    stream.relay(receiver, **ONCE)
    text, binary, third = (stream.send(body) for body in (b"text", b"\xff", b"third"))
    stream.wait_for(dead=3)
    page = stream.get(f"/relays/1/dead?from={binary}&limit=1")
    assert [(each["position"], each["size"], each["attempts"]) for each in page] == [(binary, 1, 1)]
    assert stream.get(f"/relays/1/dead/{text}")["body"] == "text"
    assert stream.get(f"/relays/1/dead/{binary}")["bodyBase64"] == "/w=="
    receiver.respond = lambda delivery: 200
    for positions, count in [([], 0), ([text], 1)]:
        retried = stream.call("POST", "/relays/1/dead/retry", json={"positions": positions})
        assert answer(retried) == {"count": count}
    answer(stream.call("DELETE", f"/relays/1/dead/{third}"))
    stream.wait_for(relayed=1, dead=1)
    assert receiver.accepted == [b"text"]
    for method in ("GET", "DELETE"):
        assert "no dead letter" in refusal(stream.call(method, f"/relays/1/dead/{text}"), 404)


def test_a_replay_sends_again_from_a_time_with_the_same_ids(stream, new_receiver):
    receiver = new_receiver(lambda delivery: 500 if delivery.body == b"dead" else 200)
    stream.relay(receiver, **ONCE)
    for body in (b"dead", b"before", b"after"):
        stream.send(body)
    stream.wait_for(relayed=2, dead=1)
    moment = stream.get("/messages")[2]["timestamp"]
    assert answer(stream.call("POST", "/relays/1/replay", json={"from": moment})) == {"count": 1}
    stream.wait_for(relayed=3, dead=1, ready=0, inFlight=0)
    ids = [each.headers["webhook-id"] for each in receiver.deliveries if each.body == b"after"]
    assert (len(receiver.deliveries), ids) == (4, [ids[0]] * 2)


def test_a_replay_never_skips_what_is_still_to_be_sent(stream, new_receiver):
    stream.relay(new_receiver(in_turn(500)), retryBackoffMs=600_000)
    stream.send(b"waits")
    stream.wait_for(delayed=1)
    stream.send(b"later")
    moment = stream.get("/messages")[1]["timestamp"]
    assert "skip" in refusal(stream.call("POST", "/relays/1/replay", json={"from": moment}), 409)
    stream.wait_for(delayed=1, relayed=1)


def test_a_changed_relay_keeps_its_backlog_and_its_hidden_headers(stream, new_receiver):
    wrong, right = new_receiver(listen=False), new_receiver()
    stream.relay(wrong, headers={"X-Token": "t"}, retryAttempts=1000, retryBackoffMs=20)
    stream.send(b"1")
    stream.wait_for(delayed=1)
    headers = stream.get("/relays/1")["headers"] | {"X-New": "n"}
    answer(stream.call("PATCH", "/relays/1", json={"endpointUrl": right.url, "headers": headers}))
    [delivery] = right.wait_for(1)
    assert (delivery.headers["x-token"], delivery.headers["x-new"]) == ("t", "n")
    assert stream.get("/relays/1")["retryAttempts"] == 1000


def test_a_hidden_login_is_kept_or_asked_for_and_never_stored(stream, receiver):
    stream.relay(receiver, endpointUrl=receiver.url.replace("//", "//me:secret@"))
    shown = stream.get("/relays/1")["endpointUrl"]
    answer(stream.call("PATCH", "/relays/1", json={"endpointUrl": shown}))
    for method, route in [("PATCH", "/relays/1"), ("POST", "/relays")]:
        response = stream.call(method, route, json={"endpointUrl": f"{shown}/other"})
        assert "send the login" in refusal(response, 400)
    stream.send(b"1")
    assert receiver.wait_for(1)[0].headers["authorization"] == "Basic bWU6c2VjcmV0"


def test_a_deleted_relay_sends_nothing_more_and_its_counts_stay(stream, new_receiver):
    gone, staying = new_receiver(in_turn(500)), new_receiver()
    stream.relay(gone, **ONCE)
    stream.send_lines(numbered(3))
    stream.wait_for(relayed=2, dead=1)
    answer(stream.call("DELETE", "/relays/1"))
    assert stream.relay(staying) == 2
    stream.send(b"later")
    stream.wait_for(2, relayed=1)
    metrics = stream.get("/metrics")
    assert (metrics["totalMessagesRelayed"], metrics["totalMessagesFailed"]) == (3, 1)
    assert len(gone.deliveries) == 3
    with stowq.Queue(stream.path) as queue:
        assert queue.groups == ["relay-2"]


def test_an_https_endpoint_needs_a_certificate_that_is_trusted(
    serve, stream, new_receiver, certificate
):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    receiver = new_receiver(tls=tls)
    stream.relay(receiver, **ONCE)
    stream.send(b"not trusted")
    assert re.search("certificate was refused: self.signed", stream.failures()[0])
    trusting = serve(env={"SSL_CERT_FILE": str(certificate[0])}).create("s")
    trusting.relay(receiver)
    trusting.send(b"trusted")
    assert receiver.wait_for(1)[0].body == b"trusted"


def test_an_outage_is_logged_in_a_few_lines(server, stream, new_receiver):
    stream.relay(new_receiver(listen=False), circuitBreaker=False, **ONCE)
    stream.send_lines(numbered(200))
    stream.wait_for(dead=200)
    lines = [line for line in server.child.stderr.splitlines() if f"{stream.id}," in line]
    assert 1 <= len(lines) <= 4
    assert "Connection refused; it is now a dead letter" in lines[0]
