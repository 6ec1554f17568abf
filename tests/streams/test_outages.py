"""A relay whose endpoint fails as a whole, asks for time, or is gone."""

import itertools
import signal
import socket
import threading
import time
from datetime import datetime
from email.utils import formatdate
from http.client import parse_headers
from types import SimpleNamespace

import pytest

import stowq
from rig.processes import Children
from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from streams.receivers import in_turn
from streams.servers import Server, Stream, answer, numbered

QUICK = {"retryAttempts": 3, "retryBackoffMs": 20}


def failed(stream, count):
    eventually(lambda: stream.stats()["consecutiveFailures"] >= count, what=f"{count} failures")


def with_attempts_spent(stream, count):
    """How many of the first `count` messages have a failure on record."""
    with stowq.Queue(stream.path) as queue, queue.replay("earliest") as records:
        positions = [record.position for record in records][:count]
        return sum(bool(queue._inner.progress(each, "relay-1").failures) for each in positions)


def next_attempt(stream):
    stream.wait_for(state="backingOff", inFlight=0)
    return datetime.fromisoformat(stream.stats()["nextAttemptAt"]).timestamp()


@pytest.mark.parametrize("outcome", [500, 503, 404, None, "refused"], ids=str)
def test_an_outage_costs_few_requests_and_no_message(stream, new_receiver, outcome):
    receiver = new_receiver(lambda delivery: outcome, listen=outcome != "refused")
    stream.send_lines(numbered(500))
    stream.relay(receiver, retryAttempts=6, retryBackoffMs=20)
    failed(stream, 9)
    stats = stream.stats()
    assert (stats["state"], stats["dead"], stream.metric("backing_off")) == ("backingOff", 0, 1)
    assert ("HTTP" in stats["lastError"]) == isinstance(outcome, int)
    assert stream.metric("consecutive_failures") >= 9
    assert with_attempts_spent(stream, 500) <= 4

    together = threading.Barrier(4)

    def recovered(delivery):
        if 10 <= len(receiver.accepted) < 14 and not together.broken:
            together.wait(DEADLINE)  # It takes four deliveries at once to get past this.
            together.abort()
        return 200

    receiver.respond = recovered
    if outcome == "refused":
        receiver.listen()
    stream.wait_for(relayed=500, dead=0, state="running", consecutiveFailures=0, nextAttemptAt=None)
    assert set(receiver.accepted) == set(numbered(500))
    assert len(receiver.deliveries) < 550
    assert receiver.most_busy == 4


def test_probes_go_ever_more_slowly(new_stream, new_receiver):
    stream, receiver = new_stream(relayWorkerCount=1), new_receiver(lambda delivery: 500)
    stream.send_lines(numbered(100))
    stream.relay(receiver, retryAttempts=1, retryBackoffMs=100)
    times = [each.time for each in receiver.wait_for(8)]
    # The fifth opened the breaker.
    assert times[-1] - times[-2] >= 0.39
    assert times[-2] - times[-3] >= 0.19


@pytest.mark.parametrize(("status", "dead"), [(503, 1), (500, 4)])
def test_an_ordered_stream_outlasts_an_outage_in_order(new_stream, new_receiver, status, dead):
    stream, receiver = new_stream(orderingRequired=True), new_receiver(lambda delivery: status)
    stream.send_lines(numbered(30))
    stream.relay(receiver, retryAttempts=1, retryBackoffMs=0)
    failed(stream, dead + 4)
    receiver.respond = lambda delivery: 200
    stream.wait_for(relayed=30 - dead, dead=dead)
    assert receiver.accepted == numbered(30)[dead:]


@pytest.mark.parametrize(
    ("poison", "status"),
    [
        (range(1), 500),
        (range(1), 503),
        (range(0, 200, 10), 500),
        (range(60), 500),
        (range(200), 400),
    ],
    ids=["one", "one-503", "scattered", "a-run", "all-400"],
)
def test_poison_becomes_dead_letters_and_the_rest_flow(stream, new_receiver, poison, status):
    receiver = new_receiver(lambda delivery: status if int(delivery.body) in poison else 200)
    stream.send_lines(numbered(200))
    stream.relay(receiver, **QUICK)
    stream.wait_for(relayed=200 - len(poison), dead=len(poison))
    assert {each["attempts"] for each in stream.get("/relays/1/dead")} == {3}
    stream.send(b"200")
    stream.wait_for(relayed=201 - len(poison), state="running")


def test_poison_that_opened_the_breaker_does_not_keep_it_open(stream, new_receiver):
    receiver = new_receiver(lambda delivery: 200 if delivery.body == b"good" else 500)
    stream.send_lines(numbered(8))
    stream.relay(receiver, **QUICK)
    failed(stream, 9)
    stream.send(b"good")
    stream.wait_for(relayed=1, dead=8)


@pytest.mark.parametrize(("poison", "size"), [(600, 1), (5, 6 * 2**20)], ids=["many", "large"])
def test_no_run_of_poison_is_too_long_to_get_past(new_stream, new_receiver, poison, size):
    stream = new_stream(relayWorkerCount=1)
    receiver = new_receiver(lambda delivery: 200 if delivery.body == b"good" else 500)
    for _ in range(4 + poison):
        stream.send(b"x" * size)
    stream.send(b"good")
    stream.relay(receiver, retryAttempts=1, retryBackoffMs=0)
    stream.wait_for(relayed=1)
    eventually(lambda: stream.stats()["dead"] >= min(poison, 256))


def test_poison_that_takes_the_endpoint_down_is_not_every_probe(new_stream):
    stream = new_stream(relayWorkerCount=1)
    stream.send_lines([b'"fatal"', *numbered(20)])
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        address = reserved.getsockname()
        endpoint = SimpleNamespace(url=f"http://127.0.0.1:{address[1]}")
        stream.relay(endpoint, retryAttempts=100, retryBackoffMs=50)
        stream.wait_for(state="backingOff")
        for _ in range(3):
            with socket.create_server(address, reuse_port=True) as listener:
                listener.settimeout(DEADLINE)
                connection, _ = listener.accept()
            with connection, connection.makefile("rb") as request:
                request.readline()
                body = request.read(int(parse_headers(request)["content-length"]))
                failures = stream.stats()["consecutiveFailures"]
            if body != b'"fatal"':
                return
            failed(stream, failures + 2)  # It starts again only after a probe has found it down.
    pytest.fail("the same message took it down each time")


def test_an_outage_soon_after_a_recovery_costs_no_more_than_the_first(new_stream, new_receiver):
    stream, receiver = new_stream(relayWorkerCount=1), new_receiver(lambda delivery: 500)
    stream.send_lines(numbered(200))
    stream.relay(receiver, retryAttempts=1, retryBackoffMs=0)
    failed(stream, 11)
    statuses = itertools.chain([200] * 20, itertools.repeat(500))
    receiver.respond = lambda delivery: next(statuses)
    stream.wait_for(relayed=20)
    eventually(lambda: {each.status for each in receiver.deliveries[-6:]} == {500})
    stream.wait_for(state="backingOff", dead=8)


class Impatient(Children):
    def stowq(self, *args, env):
        code = (
            "from stowq.cli import main; from stowq.streams._relay import breaker\n"
            "breaker._PATIENCE = 0.1; main()"
        )
        return self.python(code, *args, env=env)


def test_a_run_of_poison_does_not_hold_an_ordered_stream_for_good(tmp_path, new_receiver):
    receiver = new_receiver(lambda delivery: 500 if int(delivery.body) < 6 else 200)
    with Impatient() as children:
        stream = Server(children, tmp_path / "data").create("s", orderingRequired=True)
        stream.send_lines(numbered(10))
        stream.relay(receiver, **QUICK)
        stream.wait_for(relayed=4, dead=6)
    assert receiver.accepted == numbered(10)[6:]


def test_the_next_leader_goes_on_backing_off(serve, new_receiver):
    first, receiver = serve(), new_receiver(lambda delivery: 500)
    stream = first.create("s", relayWorkerCount=1)
    stream.send_lines(numbered(50))
    stream.relay(receiver, retryAttempts=1)
    stream.wait_for(state="backingOff")
    other = Stream(serve(), "s")
    assert other.stats()["state"] == "backingOff"
    first.stop()
    failed(other, other.stats()["consecutiveFailures"] + 1)
    other.wait_for(inFlight=0)
    receiver.respond = lambda delivery: 200
    assert other.stats()["dead"] == 4
    answer(other.call("POST", "/relays/1/resume"))
    other.wait_for(relayed=46, dead=4)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_holds_every_message(new_stream, new_receiver, status):
    stream = new_stream(relayWorkerCount=1)
    receiver = new_receiver(in_turn((status, {"Retry-After": "1"})))
    stream.send_lines(numbered(20))
    stream.relay(receiver, **QUICK)
    stream.wait_for(relayed=20, state="running")
    assert receiver.deliveries[1].time - receiver.deliveries[0].time >= 0.99


@pytest.mark.parametrize(
    ("header", "seconds"),
    [(lambda now: formatdate(now + 600, usegmt=True), 600), (lambda now: "999999", 3600)],
    ids=["date", "capped"],
)
def test_a_wait_that_was_asked_for_shows_and_resume_ends_it(stream, new_receiver, header, seconds):
    began = time.time()
    receiver = new_receiver(lambda delivery: (429, {"Retry-After": header(began)}))
    stream.send_lines(numbered(20))
    stream.relay(receiver, retryAttempts=1)
    assert began + seconds - 1 <= next_attempt(stream) <= time.time() + seconds
    assert (len(receiver.deliveries) <= 4, stream.stats()["dead"]) == (True, 1)
    receiver.respond = lambda delivery: 200
    assert answer(stream.call("POST", "/relays/1/resume"))["state"] == "running"
    stream.wait_for(relayed=19)


def test_retry_after_on_another_status_delays_only_its_message(stream, new_receiver):
    stream.send_lines(numbered(20))
    stream.relay(new_receiver(in_turn((500, {"Retry-After": "600"}))), **QUICK)
    stream.wait_for(relayed=19, delayed=1)


def test_410_pauses_the_relay_for_good_and_loses_nothing(serve, new_receiver):
    first, receiver = serve(), new_receiver(lambda delivery: 410)
    stream = first.create("s")
    stream.send_lines(numbered(20))
    stream.relay(receiver, retryAttempts=1)
    paused = {"state": "paused", "paused": True, "lastError": "HTTP 410 Gone"}
    stream.wait_for(ready=20, **paused)
    eventually(lambda: "410 Gone; the relay is paused" in first.child.stderr)
    first.child.signal(signal.SIGKILL)
    first.child.wait()
    stream = Stream(serve(), "s")
    stream.wait_for(ready=20, dead=0, **paused)
    assert stream.metric("paused") == 1
    assert "paused" in sh("stats", first.path).out
    assert len(receiver.deliveries) <= 4
    receiver.respond = lambda delivery: 200
    sh("resume", first.path, "--stream", "s", "--group", "relay-1")
    stream.wait_for(relayed=20, state="running")


def test_a_410_from_the_former_endpoint_does_not_pause_the_relay(stream, new_receiver):
    former, current = new_receiver(), new_receiver()
    former.respond = lambda delivery: former.let_go.wait() and 410
    stream.relay(former)
    stream.send(b"1")
    former.wait_for(1)
    answer(stream.call("PATCH", "/relays/1", json={"endpointUrl": current.url}))
    former.let_go.set()
    stream.wait_for(relayed=1, state="running")
