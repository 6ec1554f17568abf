"""Commands beside the live members of an application's groups."""

import json
import signal
import subprocess

import pytest

import stowq
from cli.test_kinds import MAKERS, make_tasks
from rig.queues import counts, take
from rig.shell import STOWQ, sh
from rig.waiting import eventually


@pytest.fixture
def bus(path):
    with stowq.Bus(path) as opened:
        yield opened


@pytest.mark.parametrize("kind", MAKERS)
def test_get_takes_from_no_group_that_was_not_named(kind, path):
    queue = MAKERS[kind](path)
    if kind == "streams":
        sh("configure", path, "--add-group", "audit")
    outcome = sh("get", path, "--queue", queue.split("/")[1], status=1)
    assert (outcome.out, "--group" in outcome.err, "tail" in outcome.err) == ("", True, True)
    assert sh("stats", path, "--json").json["ready"] == 2


@pytest.mark.parametrize("kind", ["bus", "tasks"])
def test_get_takes_nothing_by_the_path_of_an_inner_queue(kind, path):
    outcome = sh("get", path / MAKERS[kind](path), status=1)
    assert (outcome.out, f"a part of {path}" in outcome.err) == ("", True)
    assert sh("stats", path, "--json").json["ready"] == 2


def test_get_leaves_a_live_member_its_partition(bus, path):
    orders = bus.topic("orders")
    orders.publish_many(range(6))
    with orders.consumer("billing") as member:
        first = take(member).value
        outcome = sh("get", path, "--topic", "orders", "--group", "billing")
        assert (outcome.out, "orders/0" in outcome.err) == ("", True)
        assert [first, *(take(member).value for _ in range(5))] == list(range(6))


def test_get_is_given_its_share_and_hands_it_back(bus, path, children):
    orders = bus.topic("orders", partitions=2)
    with orders.consumer("billing") as member:
        child = children.stowq("get", path, "--group", "billing", "--follow", "--json")
        eventually(lambda: member.assignment == [0])
        orders.publish("ours", partition=0)
        offset = orders.publish("theirs", partition=1).offset
        line = json.loads(child.line())
        assert (line["queue"], line["position"], line["value"]) == ("orders/1", offset, "theirs")
        assert take(member).value == "ours"
        member.commit()
        eventually(lambda: sh("stats", path, "--json").json["lag"] == 0)
        child.signal(signal.SIGINT)
        assert child.wait() == 130
        orders.publish("later", partition=1)
        assert take(member).value == "later"


def test_get_commits_only_what_it_has_printed(bus, path):
    for name in ("orders", "refunds"):
        bus.topic(name).add_group("audit")
        bus.topic(name).publish_many(f"{name} {n}" for n in range(3))
    assert sh("get", path, "--group", "audit", "-n", 1).lines == ["orders 0"]
    with open("/dev/full", "wb") as full:
        assert subprocess.run([STOWQ, "get", path, "--group", "audit"], stdout=full).returncode == 1
    assert sh("get", path, "--group", "audit", "-n", 3).lines == [
        "orders 1",
        "orders 2",
        "refunds 0",
    ]
    assert sh("stats", path, "--json").json["lag"] == 2


def test_get_cannot_choose_a_partition(bus, path):
    bus.topic("orders", partitions=2).add_group("audit")
    assert "--topic orders," in sh("get", path, "-q", "orders/1", "-g", "audit", status=1).err


@pytest.mark.parametrize("command", [["cancel", "--all"], ["cancel", 0], ["seek", "latest"]])
def test_the_question_names_the_only_group(command, bus, path):
    bus.topic("orders").add_group("billing")
    bus.topic("orders").publish(1)
    assert "billing" in sh(command[0], path, command[1], input="n\n", status=1).err


def test_a_group_is_not_removed_under_a_live_member(bus, path):
    orders = bus.topic("orders", partitions=2)
    with orders.consumer("billing") as member:
        orders.publish(1)
        assert "in use" in sh("configure", path, "--remove-group", "billing", "-y", status=1).err
        assert take(member).value == 1
    sh("configure", path, "--remove-group", "billing", "-y")
    assert orders.groups == []


def test_the_workers_group_is_not_removed(path):
    make_tasks(path)
    assert "cancel" in sh("configure", path, "--remove-group", "default", "-y", status=1).err


@pytest.mark.parametrize("before", [0, 10_000])
def test_head_takes_exactly_its_lines_whatever_the_pipe_held(before, queue, path):
    queue.enqueue_many(range(500))
    # The reader starts once `get` has, so that the pipe is not empty then.
    script = """
        { head -c "$2" /dev/zero; "$0" get "$1"; } |
        { until "$0" stats "$1" --json | grep -q '"in_flight": 1\\|"acked": [1-9]'; do :; done
          head -n 3 | tr -d '\\0'; }
    """
    done = subprocess.run(["sh", "-c", script, STOWQ, path, str(before)], capture_output=True)
    assert (done.stdout.split(), counts(queue)) == ([b"0", b"1", b"2"], {"ready": 497})
