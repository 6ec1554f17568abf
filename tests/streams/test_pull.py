"""Groups that workers pull from over HTTP."""

import json
import os
import select
from base64 import b64decode
from pathlib import Path

import pytest

import stowq
from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from streams.servers import KEY, answer, numbered, refusal
from streams.workers import CONSUME_KEY, LONG, Group, answer_on, bodies, receipts

VERBS = ("receive", "ack", "nack", "release", "extend")


@pytest.fixture
def group(stream):
    return Group.add(stream)


def test_a_message_comes_as_it_is_listed_and_an_ack_settles_it(stream, group):
    stream.send(b"text", {"Content-Type": "text/plain", "X-Ordering-Key": "k"})
    stream.send(binary := bytes(range(256)))
    messages = group.receive()
    assert messages == [
        listed | {"attempt": 1, "receipt": message["receipt"]}
        for listed, message in zip(stream.get("/messages"), messages, strict=True)
    ]
    assert (messages[0]["body"], b64decode(messages[1]["bodyBase64"])) == ("text", binary)
    assert group.receive() == []
    assert group.stats()["inFlight"] == 2
    assert group.settle("ack", messages + messages) == []
    assert group.settle("ack", messages) == receipts(messages)
    assert {"acked": 2, "inFlight": 0, "ready": 0}.items() <= group.stats().items()
    line = f'stowq_pull_acked_total{{group="workers",stream="{stream.id}"}} 2.0'
    assert line in stream.server.admin.get("/metrics").text


def test_a_request_with_no_body_gets_one_message(stream, group):
    stream.send_lines(numbered(2))
    assert bodies(answer(stream.server.admin.post(f"{group.route}/receive"))) == ["0"]


def test_each_group_gets_every_message_from_its_start(stream):
    stream.send(b"before")
    early, late = Group.add(stream, "early"), Group.add(stream, "late", start="latest")
    stream.send(b"after")
    assert (bodies(early.receive()), bodies(late.receive())) == (["before", "after"], ["after"])


def test_a_group_is_listed_changed_and_deleted(stream):
    group = Group.add(stream, retryAttempts=5)
    shown = {"name": "workers", "hasConsumeKey": True, "retryAttempts": 5, "retryBackoffMs": 1000}
    assert shown.items() <= answer(group.admin("GET")).items()
    assert stream.get("/groups") == stream.get()["groups"] == [answer(group.admin("GET"))]
    assert CONSUME_KEY not in str(stream.get())
    assert "already" in refusal(stream.call("POST", "/groups", json={"name": "workers"}), 409)
    stream.send(b"1")
    held = group.receive()
    answer(group.admin("PATCH", json={"retryAttempts": 1}))
    assert group.settle("nack", held) == []
    assert group.stats()["dead"] == 1
    answer(group.admin("DELETE"))
    assert stream.get("/groups") == []
    assert "no pull group" in refusal(group.admin("DELETE"), 404)
    assert "no pull group" in refusal(group.post("receive", KEY), 404)
    with stowq.Queue(stream.path) as queue:
        assert queue.groups == []


@pytest.mark.parametrize(
    "name", ["relay-1", "relay-1-replay-1", "_retention-1", "a/b", "", "x" * 101]
)
def test_a_name_that_is_reserved_or_unsafe_is_refused(stream, name):
    assert refusal(stream.call("POST", "/groups", json={"name": name}), 400).startswith("name: ")


def test_other_groups_are_out_of_reach_until_one_is_taken_over(stream, new_receiver):
    stream.relay(new_receiver(listen=False))
    with stowq.Queue(stream.path, groups=["audit"]) as queue:
        stream.send_lines(numbered(2))
        queue.reader("audit").recv().ack()
        for name in ("audit", "relay-1"):
            refusal(Group(stream, name).post("receive", KEY), 404)
            refusal(Group(stream, name).admin("DELETE"), 404)
        assert bodies(Group.add(stream, "audit", start="latest").receive()) == ["1"]


def test_a_key_is_good_for_its_group_alone_and_refusals_are_all_alike(server, new_stream):
    stream, elsewhere = new_stream(ingestKey="to-ingest"), new_stream()
    group, open_to_none = Group.add(stream), Group.add(stream, "keyless", consumeKey=None)
    others = [Group.add(stream, "other", consumeKey="2"), Group.add(elsewhere, consumeKey="3")]
    unknown = [Group(stream, "unknown"), Group(type(stream)(server, "unknown"))]
    replies = [each.post(verb) for each in (open_to_none, *others, *unknown) for verb in VERBS]
    replies += [group.post(verb, key) for verb in VERBS for key in (None, "wrong", "to-ingest")]
    replies += [open_to_none.post("receive", None)]
    with server.client(CONSUME_KEY) as worker:
        refusal(worker.post(stream.ingest), 401)
        replies += [worker.get("/metrics")]
        replies += [worker.get(f"/admin/streams/{stream.id}/groups/workers")]
        replies += [worker.post(f"{group.route}/..%2Fother/receive")]
    assert len({refusal(each, 401) for each in replies}) == 1
    bearer = {"Authorization": f"Bearer {CONSUME_KEY}"}
    assert answer(server.stranger.post(f"{group.route}/receive", headers=bearer)) == []
    assert answer(open_to_none.post("receive", KEY)) == []


def test_a_key_is_rotated_with_an_overlap(group):
    def statuses():
        return [group.post("receive", key).status_code for key in (CONSUME_KEY, "new")]

    for _ in range(2):
        shown = answer(group.admin("PATCH", json={"consumeKey": "new", "overlapSeconds": LONG}))
    assert shown["oldConsumeKeyUntil"]
    answer(group.admin("PATCH", json={"retryAttempts": 2}))
    assert statuses() == [200, 200]
    answer(group.admin("PATCH", json={"overlapSeconds": 1}))
    eventually(lambda: statuses() == [401, 200])


def test_no_poll_outlasts_the_overlap_of_its_key(group):
    answer(group.admin("PATCH", json={"consumeKey": "new", "overlapSeconds": 3}))
    with group.poll() as connection, connection.makefile("rb") as reply:
        head, _, body = reply.read().partition(b"\r\n\r\n")
    # On a slow machine the overlap is over before the poll starts, which must not wait either.
    assert (head.split()[1], body) == (b"200", b"[]") or head.split()[1] == b"401"


def test_half_a_surrogate_pair_in_an_error_is_replaced(stream):
    group = Group.add(stream, retryAttempts=1)
    stream.send(b"1")
    body = json.dumps({"receipts": receipts(group.receive()), "error": "\ude00 😀 \ud83d"})
    assert answer(stream.server.admin.post(f"{group.route}/nack", content=body)) == []
    [letter] = answer(group.admin("GET", "/dead"))
    assert letter["failures"][0]["error"] == "\ufffd 😀 \ufffd"


def test_fields_in_a_query_string_are_refused(stream, group):
    stream.send(b"1")
    assert "JSON body" in refusal(group.post("receive?waitSeconds=5"), 400)
    assert "JSON body" in refusal(group.admin("POST", "/dead/retry?positions=1"), 400)
    assert group.stats()["ready"] == 1


@pytest.mark.parametrize("by_its_queue", [False, True])
def test_a_command_follows_the_groups_retry_fields(server, new_stream, by_its_queue):
    stream = new_stream(orderingRequired=True)
    group = Group.add(stream, retryAttempts=2, retryBackoffMs=0, onDead="hold")
    stream.send_lines([b"1", b"2"])
    place = [stream.path] if by_its_queue else [server.path, "--stream", stream.id]
    outcome = sh("get", *place, "--group", "workers", "--exec", "cat; false", status=3)
    assert (outcome.out, group.stats()["dead"], group.stats()["ready"]) == ("11", 1, 1)
    assert by_its_queue or f"of '{stream.id}' failed" in outcome.err


def test_the_groups_of_other_programs_are_counted(server, stream, group, receiver):
    stream.relay(receiver)
    stream.send(b"1")
    with stowq.Queue(stream.path) as queue:
        queue.add_group("forward")
    assert [(it["name"], it["ready"]) for it in stream.get("/stats")["otherGroups"]] == [
        ("forward", 1)
    ]
    line = f'stowq_stream_group_lag_messages{{group="forward",stream="{stream.id}"}} 1.0'
    assert line in server.admin.get("/metrics").text


def test_only_a_receipt_that_the_group_gave_is_good(stream, group):
    other = Group.add(stream, "other")
    stream.send(b"1")
    [own], [foreign] = receipts(group.receive()), receipts(other.receive())
    altered = [own[:n] + ("B" if own[n] == "A" else "A") + own[n + 1 :] for n in range(len(own))]
    wrong = [foreign, "", "é", own[:-1], own + "=", own[:32], *altered]
    assert answer(group.post("ack", receipts=wrong)) == wrong
    assert group.stats()["inFlight"] == 1
    answer(other.admin("DELETE"))
    assert bodies(Group.add(stream, "other").receive()) == ["1"]
    assert answer(other.post("ack", receipts=[foreign])) == [foreign]
    assert answer(group.post("ack", receipts=["x", own])) == ["x"]


def test_a_message_comes_again_when_its_lease_ends_until_it_is_dead(stream):
    group = Group.add(stream, retryAttempts=3, retryBackoffMs=0)
    stream.send(b"1")
    first = group.receive(leaseSeconds=0.05)
    second = group.receive(waitSeconds=DEADLINE)
    assert [each["attempt"] for each in first + second] == [1, 2]
    for verb in VERBS[1:]:
        assert group.settle(verb, first) == receipts(first)
    assert group.settle("extend", second, leaseSeconds=0.05) == []
    assert group.receive(waitSeconds=DEADLINE, leaseSeconds=0.05)[0]["attempt"] == 3
    eventually(lambda: not group.receive() and group.stats()["dead"])


def test_an_extended_lease_outlasts_the_others_of_its_answer(stream, group):
    stream.send_lines(numbered(2))
    kept, _ = group.receive(leaseSeconds=3)
    assert group.settle("extend", [kept], leaseSeconds=LONG) == []
    assert bodies(group.receive(waitSeconds=DEADLINE)) == ["1"]
    assert group.settle("ack", [kept]) == []


def test_a_nack_waits_as_the_group_or_the_worker_says_and_a_release_is_free(stream):
    group = Group.add(stream, retryAttempts=9, retryBackoffMs=3_600_000)
    stream.send_lines(numbered(4))
    usual, soon, free, later = group.receive()
    group.settle("nack", [usual])
    group.settle("nack", [soon], delaySeconds=0.05)
    assert [(it["body"], it["attempt"]) for it in group.receive(waitSeconds=DEADLINE)] == [("1", 2)]
    group.settle("release", [later], delaySeconds=LONG)
    group.settle("release", [free])
    assert [(it["body"], it["attempt"]) for it in group.receive()] == [("2", 1)]
    assert group.stats()["delayed"] == 2


def test_dead_letters_are_listed_retried_and_dropped(stream):
    group = Group.add(stream, retryAttempts=1)
    stream.send_lines(numbered(2))
    group.settle("nack", group.receive(), error="no stock")
    first, second = answer(group.admin("GET", "/dead"))
    assert [each["error"] for each in first["failures"]] == ["no stock"]
    assert answer(group.admin("GET", f"/dead/{first['position']}"))["body"] == "0"
    answer(group.admin("DELETE", f"/dead/{first['position']}"))
    assert "'workers' has no" in refusal(group.admin("GET", f"/dead/{first['position']}"), 404)
    assert answer(group.admin("POST", "/dead/retry")) == {"count": 1}
    assert [(it["position"], it["attempt"]) for it in group.receive()] == [(second["position"], 1)]


def test_a_key_has_one_message_on_loan(stream, group):
    for body in (b"a1", b"a2", b"b1"):
        stream.send(body, {"X-Ordering-Key": body[:1]})
    held = group.receive()
    assert bodies(held) == ["a1", "b1"]
    waiting = group.poll()
    group.wait_for(waitingPolls=1)
    group.settle("ack", held)
    assert bodies(answer_on(waiting)) == ["a2"]


@pytest.mark.parametrize(("on_dead", "then"), [("continue", ["1"]), ("hold", [])])
def test_an_ordered_stream_lends_one_at_a_time(new_stream, on_dead, then):
    stream = new_stream(orderingRequired=True)
    group = Group.add(stream, retryAttempts=1, onDead=on_dead)
    stream.send_lines(numbered(3))
    held = group.receive()
    assert (bodies(held), group.receive()) == (["0"], [])
    group.settle("nack", held)
    assert bodies(group.receive()) == then


def test_what_a_group_has_yet_to_settle_does_not_expire(new_stream):
    stream = new_stream(retentionHours=0)
    group = Group.add(stream)
    stream.send_lines(numbered(3))
    group.settle("ack", group.receive(max=2)[:1])
    answer(stream.call("POST", "/cleanup"))
    assert bodies(stream.get("/messages")) == ["1", "2"]
    assert bodies(Group.add(stream, "new").receive()) == ["1", "2"]


def test_an_answer_is_limited_in_count_and_in_bytes(stream, group):
    stream.send_lines(numbered(1001))
    assert group.settle("ack", most := group.receive(max=1000)) == []
    assert (len(most), len(group.receive())) == (1000, 1)
    for size in (600_000, 600_000, 2**21, 1):
        stream.send(b"x" * size)
    sizes = [[each["size"] for each in group.receive()] for _ in range(3)]
    assert sizes == [[600_000, 600_000], [2**21], [1]]


@pytest.mark.parametrize(
    ("verb", "field", "values"),
    [
        ("receive", "max", [0, 1001, "1"]),
        ("receive", "waitSeconds", [-1, 301]),
        ("receive", "leaseSeconds", [0, 1e-9, 86_401]),
        ("extend", "leaseSeconds", [0, 86_401]),
        ("ack", "receipts", [["x"] * 1001, ["x" * 201], "x", [1]]),
        ("nack", "delaySeconds", [-1, 31 * 86_400]),
        ("nack", "error", ["x" * 65_537]),
    ],
)
def test_a_field_past_its_limit_is_named(group, verb, field, values):
    for value in values:
        fields = {field: value} if verb == "receive" else {"receipts": [], field: value}
        assert refusal(group.post(verb, **fields), 400).startswith(field)


def test_a_receipt_that_is_not_unicode_is_refused(group):
    body = rb'{"receipts": ["\ud800"]}'
    refusal(group.server.admin.post(f"{group.route}/nack", content=body), 400)


def test_a_poll_ends_empty_at_its_own_time_even_behind_another(group):
    with group.poll():
        group.wait_for(waitingPolls=1)
        assert group.receive(waitSeconds=0.05) == []
    group.wait_for(waitingPolls=0)
    assert group.receive(waitSeconds=0.05) == []


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_waiting_polls_have_no_threads_and_each_gets_one_message(stream, group):
    def threads():
        return len(os.listdir(f"/proc/{stream.server.child.pid}/task"))

    before, polls = threads(), [group.poll() for _ in range(100)]
    group.wait_for(waitingPolls=100)
    assert threads() < before + 20
    stream.send(b"first")
    [served], _, _ = select.select(polls, [], [], DEADLINE)
    assert bodies(answer_on(served)) == ["first"]
    polls.remove(served)
    stream.send_lines(numbered(99))
    assert sorted(int(answer_on(each)[0]["body"]) for each in polls) == list(range(99))


def test_a_client_that_has_hung_up_takes_nothing(stream, group):
    polls = [group.poll() for _ in range(3)]
    group.wait_for(waitingPolls=3)
    for each in polls:
        each.close()
    group.wait_for(waitingPolls=0)
    stream.send(b"1")
    assert [each["attempt"] for each in group.receive()] == [1]


def test_a_paused_group_lends_nothing_until_it_is_resumed(stream, group):
    scope = (stream.server.path, "--stream", stream.id, "--group", group.name)
    sh("pause", *scope)
    stream.send(b"1")
    waiting = group.poll()
    group.wait_for(waitingPolls=1, paused=True, ready=1)
    line = f'stowq_pull_paused{{group="workers",stream="{stream.id}"}} 1.0'
    assert line in stream.server.admin.get("/metrics").text
    sh("resume", *scope)
    assert bodies(answer_on(waiting)) == ["1"]


def test_commands_show_a_group_and_share_its_messages(stream):
    group = Group.add(stream, retryAttempts=1)
    scope = (stream.server.path, "--stream", stream.id, "--group", group.name)
    stream.send_lines(numbered(3))
    failed, held = group.receive(max=2)
    group.settle("nack", [failed], error="out of boxes")
    assert "out of boxes" in sh("dead", "list", *scope).out
    [shown] = sh("peek", *scope, "--state", "held", "--json").json_lines
    assert (shown["position"], shown["pid"]) == (held["position"], None)
    assert "PID" not in sh("peek", *scope, "--state", "held").out
    assert sh("get", *scope, "--exec", "cat").out == "2"
    sh("dead", "retry", *scope, "--all")
    assert bodies(group.receive()) == ["0"]
    assert group.settle("ack", [held]) == []


@pytest.mark.parametrize("change", ["key", "group", "stream", "command"])
def test_a_change_ends_the_polls_of_a_key_that_is_no_longer_good(stream, group, change):
    polls = [group.poll(), group.poll()]
    group.wait_for(waitingPolls=2)
    if change == "key":
        answer(group.admin("PATCH", json={"consumeKey": "new"}))
    elif change == "command":
        sh("configure", stream.server.path, "-q", stream.id, "--remove-group", "workers", "--yes")
    else:
        answer((group.admin if change == "group" else stream.call)("DELETE"))
    assert [answer_on(each) for each in polls] == [[], []]
    refusal(group.post("receive"), 401)


def test_a_group_that_a_program_has_removed_is_made_again(stream, group):
    stream.send(b"1")
    held, waiting = group.receive(), group.poll()
    group.wait_for(waitingPolls=1)
    with stowq.Queue(stream.path) as queue:
        queue.remove_group(group.name)
    assert bodies(answer_on(waiting)) == ["1"]
    assert group.settle("ack", held) == receipts(held)
