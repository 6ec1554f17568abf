"""Pausing a relay, replaying a part of its stream, and rotating its secret."""

import itertools
import signal
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import stowq
from rig.shell import sh
from rig.waiting import eventually
from streams.receivers import in_turn
from streams.servers import Stream, answer, numbered, refusal


def replay(stream, choice):
    return answer(stream.call("POST", "/relays/1/replay", json=choice))["count"]


def groups(stream):
    with stowq.Queue(stream.path) as queue:
        return queue.groups


def delivered(stream, receiver, count, **fields):
    """The positions of `count` messages that a new relay has delivered."""
    stream.relay(receiver, **fields)
    positions = [stream.send(body) for body in numbered(count)]
    stream.wait_for(relayed=count)
    return positions


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_a_paused_relay_sends_nothing_until_it_is_resumed(stream, new_receiver, method):
    paused, other = new_receiver(), new_receiver()
    [first] = delivered(stream, paused, 1)
    stream.relay(other)
    assert answer(stream.call(method, "/relays/1/pause"))["state"] == "paused"
    replay(stream, {"positions": [first]})
    stream.send_lines(numbered(50))
    stream.wait_for(2, relayed=50)
    stream.wait_for(1, relayed=1, ready=51, paused=True)
    assert answer(stream.call(method, "/relays/1/resume"))["paused"] is False
    stream.wait_for(1, relayed=52)


@pytest.mark.parametrize(
    ("choice", "chosen"),
    [
        (lambda at, time: {"from": time[2], "to": time[4]}, [2, 3, 4]),
        (lambda at, time: {"from": at[2], "to": at[4]}, [2, 3, 4]),
        (lambda at, time: {"to": time[1]}, [0, 1]),
        (lambda at, time: {"from": at[6], "to": "9999-12-31T23:59:59.999999-12:00"}, [6, 7]),
        (lambda at, time: {"positions": [at[7], at[1], at[2], at[1], at[5], 10**9]}, [1, 2, 5, 7]),
    ],
    ids=["times", "positions-as-ends", "no-start", "far-end", "positions"],
)
def test_a_replay_sends_what_was_chosen_with_the_same_ids(new_stream, receiver, choice, chosen):
    stream = new_stream(orderingRequired=True)
    positions = delivered(stream, receiver, 8)
    times = [each["timestamp"] for each in stream.get("/messages")]
    assert replay(stream, choice(positions, times)) == len(chosen)
    stream.wait_for(replays=0, relayed=8 + len(chosen), ready=0)
    ids = [each.headers["webhook-id"] for each in receiver.deliveries]
    assert ids[8:] == [ids[index] for index in chosen]
    eventually(lambda: groups(stream) == ["relay-1"])
    answer(stream.call("DELETE", "/relays/1"))
    assert stream.get("/metrics")["totalMessagesRelayed"] == 8 + len(chosen)


def test_a_replay_leaves_other_retries_and_dead_letters_alone(stream, new_receiver):
    receiver = new_receiver(lambda delivery: 400 if delivery.body.startswith(b"no") else 200)
    stream.relay(receiver, retryAttempts=1)
    done, dead, _ = (stream.send(body) for body in (b"done", b"no, chosen", b"no"))
    stream.wait_for(relayed=1, dead=2)
    answer(stream.call("PATCH", "/relays/1", json={"retryAttempts": 2, "retryBackoffMs": 600_000}))
    waiting = stream.send(b"not yet")
    stream.wait_for(delayed=1)
    receiver.respond = lambda delivery: 200
    assert replay(stream, {"positions": [done, dead, waiting]}) == 3
    stream.wait_for(replays=0, relayed=3, dead=1, delayed=1)
    assert sorted(receiver.accepted) == [b"done", b"done", b"no, chosen"]


@pytest.mark.parametrize("by_range", [True, False])
def test_a_replay_does_not_repeat_what_was_waiting(new_stream, receiver, by_range):
    stream = new_stream(orderingRequired=True)
    positions = delivered(stream, receiver, 2)
    receiver.hang()
    positions += [stream.send(body) for body in (b"in flight", b"ready")]
    receiver.wait_for(3)
    assert replay(stream, {"to": positions[-1]} if by_range else {"positions": positions}) == 4
    assert replay(stream, {"positions": positions[2:]}) == 2
    receiver.let_go.set()
    stream.wait_for(replays=0, ready=0, inFlight=0)
    assert sorted(receiver.bodies[2:]) == [b"0", b"1", b"in flight", b"ready"]


def test_a_range_that_waiting_messages_cut_into_too_many_parts_is_refused(stream, receiver):
    stream.relay(receiver)
    answer(stream.call("POST", "/relays/1/pause"))
    with stowq.Queue(stream.path) as queue:
        at = queue.enqueue_many(stowq.Item(b"", delay=n % 2 * 3600) for n in range(2002))
        queue.resume("relay-1")
    stream.wait_for(relayed=1001)
    answer(stream.call("POST", "/relays/1/pause"))
    assert "smaller" in refusal(stream.call("POST", "/relays/1/replay", json={"to": at[-1]}), 409)
    assert replay(stream, {"to": at[-3]}) == 2000
    assert stream.stats()["replays"] == 1


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_unix_time_is_not_taken_for_a_position(stream, receiver, scale):
    delivered(stream, receiver, 1)
    now = int(time.time()) * scale
    for choice in ({"from": now - 60, "to": now}, {"to": now}):
        assert "Unix time" in refusal(stream.call("POST", "/relays/1/replay", json=choice), 400)


def test_a_failed_replay_is_not_logged_as_a_dead_letter(server, stream, receiver):
    positions = delivered(stream, receiver, 1, retryAttempts=1)
    receiver.respond = lambda delivery: 400
    replay(stream, {"positions": positions})
    about = f"stream {stream.id}, relay 1: message"
    eventually(lambda: about in server.child.stderr)
    [line] = [line for line in server.child.stderr.splitlines() if about in line]
    assert line.endswith("its replay has failed")


@pytest.mark.parametrize("action", ["resume", "change"])
def test_a_retry_after_ends_for_the_message_that_got_it_too(new_stream, receiver, action):
    stream = new_stream(orderingRequired=True)
    receiver.respond = in_turn((429, {"Retry-After": "3000"}))
    stream.relay(receiver, retryBackoffMs=10)
    stream.send_lines(numbered(3))
    stream.wait_for(state="backingOff", inFlight=0)
    if action == "resume":
        answer(stream.call("POST", "/relays/1/resume"))
    else:
        answer(stream.call("PATCH", "/relays/1", json={"endpointUrl": receiver.url + "/new"}))
    stream.wait_for(relayed=3)
    assert receiver.accepted == numbered(3)


def test_a_relay_is_running_once_a_retry_after_has_passed(stream, receiver):
    receiver.respond = in_turn((429, {"Retry-After": "1"}))
    stream.relay(receiver, retryAttempts=1)
    stream.send(b"1")
    stream.wait_for(dead=1, consecutiveFailures=1, state="running", nextAttemptAt=None)
    assert stream.metric("backing_off") == 0


def test_a_replayed_message_has_its_attempts_and_then_counts_as_failed(stream, receiver):
    positions = delivered(stream, receiver, 3, retryAttempts=2, retryBackoffMs=10)
    receiver.respond = in_turn(500, 500, 500)
    replay(stream, {"positions": positions[::2]})
    stream.wait_for(replays=0, relayed=4)
    assert receiver.bodies[3:] == [b"0", b"0", b"2", b"2"]
    assert stream.get("/metrics")["totalMessagesFailed"] == 1


def test_a_later_message_with_a_priority_does_not_hold_a_replay_up(stream, receiver):
    positions = delivered(stream, receiver, 3)
    with stowq.Queue(stream.path) as queue:
        queue.enqueue(b"urgent", priority=5)
    stream.wait_for(relayed=4)
    replay(stream, {"positions": positions[::2]})
    stream.wait_for(replays=0, relayed=6)
    assert receiver.bodies[4:] == [b"0", b"2"]


def test_resuming_a_relay_resumes_its_replays(server, stream, receiver):
    positions = delivered(stream, receiver, 1)
    answer(stream.call("POST", "/relays/1/pause"))
    replay(stream, {"positions": positions})
    sh("pause", server.path, "--stream", stream.id)
    answer(stream.call("POST", "/relays/1/resume"))
    stream.wait_for(replays=0, relayed=2)


def test_a_replay_outlives_a_kill_and_an_outage(serve, receiver):
    first = serve()
    stream = first.create("s")
    start = stream.send_lines(numbered(60))["position"]
    stream.relay(receiver, retryAttempts=10, retryBackoffMs=20)
    stream.wait_for(relayed=60)
    statuses = itertools.chain([200] * 10, itertools.repeat(503))
    receiver.respond = lambda delivery: next(statuses)
    assert replay(stream, {"from": start + 5, "to": start + 54}) == 50
    stream.wait_for(state="backingOff")
    first.child.signal(signal.SIGKILL)
    first.child.wait()
    receiver.respond = lambda delivery: 200
    Stream(serve(), "s").wait_for(replays=0, relayed=110)
    assert set(receiver.accepted[60:]) == set(numbered(55)[5:])


def test_replays_are_bounded_and_can_be_cancelled(stream, receiver):
    positions = delivered(stream, receiver, 2)
    receiver.hang()
    assert replay(stream, {"positions": []}) == 0
    for _ in range(50):
        replay(stream, {"positions": positions[:1]})
    response = stream.call("POST", "/relays/1/replay", json={"positions": positions})
    assert "limit" in refusal(response, 409)
    receiver.wait_for(3)
    assert answer(stream.call("DELETE", "/relays/1/replay")) == {"count": 50}
    assert groups(stream) == ["relay-1"]
    receiver.let_go.set()
    replay(stream, {"positions": positions[1:]})
    stream.wait_for(replays=0, relayed=3)
    assert receiver.bodies[2:] == [b"0", b"1"]


@pytest.mark.parametrize(
    "choice",
    [
        {},
        {"from": 3, "to": 2},
        {"to": "soon"},
        {"to": -1},
        {"to": True},
        {"to": 1, "positions": [1]},
    ],
    ids=str,
)
def test_a_wrong_replay_is_refused(stream, receiver, choice):
    stream.relay(receiver)
    assert "to" in refusal(stream.call("POST", "/relays/1/replay", json=choice), 400)


def verifying(stream, receiver, *secrets):
    """Those of `secrets` with which a delivery that is made now verifies."""
    count = len(receiver.deliveries)
    stream.send(b"1")
    delivery, good = receiver.wait_for(count + 1)[-1], []
    for secret in secrets:
        try:
            Webhook(secret).verify(delivery.body, delivery.headers)
        except WebhookVerificationError:
            continue
        good.append(secret)
    return good


def test_both_secrets_sign_until_the_overlap_ends(stream, receiver):
    first, third, fourth = ("whsec_" + letter * 32 for letter in "ABC")
    stream.relay(receiver, signingSecret=first)
    second = answer(stream.call("POST", "/relays/1/secret/rotate"))["signingSecret"]
    assert stream.get("/relays/1/secret") == {"signingSecret": second} != {"signingSecret": first}
    assert verifying(stream, receiver, first, second) == [first, second]
    assert "whsec_" not in stream.call("GET").text

    answer(stream.call("PATCH", "/relays/1", json={"signingSecret": third, "overlapSeconds": 600}))
    assert verifying(stream, receiver, first, second, third) == [first, second, third]
    answer(stream.call("PATCH", "/relays/1", json={"signingSecret": fourth}))
    assert verifying(stream, receiver, first, second, third, fourth) == [fourth]

    brief = {"signingSecret": first, "overlapSeconds": 1}
    answer(stream.call("POST", "/relays/1/secret/rotate", json=brief))
    eventually(lambda: verifying(stream, receiver, first, fourth) == [first])
