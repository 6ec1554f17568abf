"""The commands, the dashboard and the metrics on topics that grow, or are compacted."""

import json
import os
import shutil
import signal
from itertools import count

import pytest
from starlette.testclient import TestClient

import stowq
from cli.test_deletions import TOKEN, interrupted
from rig.growths import KEYS, assert_in_order, grow_through, publish_round, read_all
from rig.shell import sh
from rig.topics import assert_nothing_comes, receive
from rig.waiting import eventually
from stowq.metrics import Collector
from stowq.ui import create_app

# `stowq`, which is killed at the nth of the steps that change a bus's files.
DYING = """
import os, signal, sys
from stowq.bus._partitions.queue import QueuePartition
from stowq.bus._storage import trash
from stowq.bus._storage.directory import Directory
from stowq.cli import main

left = int(sys.argv.pop(1))

def counted(real):
    def step(*args, **options):
        global left
        if not (left := left - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args, **options)
    return step

for owner, names in [
    (QueuePartition, ["add_group", "fence"]),
    (Directory, ["_write", "_notify"]),
    (trash, ["put", "remove"]),
]:
    for name in names:
        setattr(owner, name, counted(getattr(owner, name)))
main()
"""


@pytest.fixture
def bus(path):
    with stowq.Bus(path) as bus:
        yield bus


@pytest.fixture
def topic(bus):
    (topic := bus.topic("t", partitions=2)).add_group("g")
    return topic


def pairs(lines):
    return [(line["key"], line["value"]) for line in lines]


def is_killed(children, step, *args):
    status = children.python(DYING, step, *args).wait()
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def grow_and_die(children, path, step):
    assert is_killed(children, step, "topic", "configure", path, "t", "--partitions", 3)


def test_a_kill_at_any_step_of_a_growth_costs_live_members_nothing(bus, path, children):
    outcomes = set()
    for step in count(1):
        topic = bus.topic(name := f"t{step}", partitions=2)
        with topic.consumer("g") as consumer:
            publish_round(topic, 0)
            got = [receive(consumer)]
            killed = is_killed(children, step, "topic", "configure", path, name, "--partitions", 3)
            publish_round(topic, 1)
            outcomes.add(topic.partitions)
            topic.configure(partitions=3)
            publish_round(topic, 2)
            got += [receive(consumer) for _ in range(3 * len(KEYS) - 1)]
            assert_in_order([(event.key, event.value) for event in got], 3)
        if not killed:
            break
    assert outcomes == {2, 3} and step > 6
    sh("verify", path)


def test_a_kill_at_any_step_of_a_deletion_leaves_all_of_a_topic_or_none(bus, path, children):
    outcomes, other = set(), bus.topic("other")
    with other.consumer("g") as bystander:
        for step in count(1):
            topic = bus.topic(name := f"t{step}", partitions=2)
            rounds, member = grow_through(topic, [3]), topic.consumer("g")
            killed = is_killed(children, step, "topic", "delete", path, name, "--yes")
            outcomes.add(is_there := name in bus.topics)
            if is_there:
                assert_in_order(read_all(topic), rounds)
                bus.delete_topic(name)
            with pytest.raises(stowq.Closed):
                list(member)
                topic.publish("late")
            assert list(bus.topic(name).replay()) == []
            other.publish(step)
            assert receive(bystander).value == step
            if not killed:
                break
    assert outcomes == {True, False}
    sh("verify", path)
    assert not [name for name in os.listdir(path / "topics") if name.startswith(".")]


def test_no_partition_is_removed(topic, path):
    assert (
        "none can be removed"
        in sh("topic", "configure", path, "t", "--partitions", 1, status=1).err
    )


def test_a_partition_of_a_growth_that_never_began_takes_nothing(topic, path, children):
    grow_and_die(children, path, 1)
    assert (path / "topics/t/2").exists()
    assert "t/2" not in sh("stats", path).out
    assert "nothing named" in sh("put", path, "--topic", "t/2", "lost", status=1).err


def test_a_paused_group_stays_paused_in_added_partitions(topic, path):
    sh("pause", path, "--group", "g")
    topic.configure(partitions=3)
    topic.publish("waits", partition=2)
    with topic.consumer("g") as consumer:
        assert_nothing_comes(consumer)
        sh("resume", path, "--group", "g")
        assert receive(consumer).value == "waits"


def test_a_seek_back_past_a_growth_waits_until_the_members_have_stopped(topic, path):
    rounds = grow_through(topic, [3])
    sh("get", path, "--group", "g")
    with topic.consumer("g"):
        assert "stop them first" in sh("seek", path, "earliest", status=1).err
        sh("seek", path, "latest")
    sh("seek", path, "earliest")
    assert_in_order(read_all(topic, "g"), rounds)


@pytest.mark.parametrize("how", [(), ("--exec", "cat")])
def test_get_takes_all_of_a_grown_topic_in_each_keys_order(topic, path, how):
    rounds = grow_through(topic, [3, 5])
    assert_in_order(pairs(sh("get", path, "--group", "g", "--json", *how).json_lines), rounds)


@pytest.mark.parametrize("command", [("get", "--group", "g"), ("tail", "--count", 100)])
def test_a_command_that_follows_takes_up_added_partitions(topic, path, children, command):
    publish_round(topic, 0)
    follower = children.stowq(*command, path, "--follow", "--json")
    lines = [json.loads(follower.line()) for _ in KEYS]
    topic.configure(partitions=5)
    publish_round(topic, 1)
    lines += [json.loads(follower.line()) for _ in KEYS]
    assert_in_order(pairs(lines), 2)
    assert "t/4" in {line["queue"] for line in lines}


@pytest.mark.parametrize("partitions", [1, 2, 5, 7])
def test_an_export_of_a_grown_topic_keeps_each_keys_order_in_any_other(topic, path, partitions):
    rounds = grow_through(topic, [3, 5])
    exported = sh("export", path)
    assert_in_order(pairs(exported.json_lines), rounds)
    with stowq.Bus(copy := path.with_name("copy")) as there:
        target = there.topic("t", partitions=partitions)
        sh("import", copy, input=exported.raw)
        publish_round(target, rounds)
        assert_in_order(read_all(target), rounds + 1)
        assert len({(event.key, event.partition) for event in target.replay()}) == len(KEYS)


def test_an_export_ends_at_a_growth_that_comes_meanwhile(topic, path, children):
    publish_round(topic, 0)

    def meanwhile():
        topic.configure(partitions=3)
        publish_round(topic, 1)

    lines = interrupted(children, meanwhile, "Queue", "before", "export", path)
    assert_in_order(pairs(map(json.loads, lines)), 1)


def test_an_import_follows_the_keys_that_a_growth_has_moved(topic, path, children):
    publish_round(topic, 0)
    exported = sh("export", path).raw
    sh("seek", path, "latest", "--yes")
    grow_and_die(children, path, 5)
    sh("import", path, input=exported)
    publish_round(topic, 1)
    with topic.consumer("g") as consumer:
        events = [receive(consumer) for _ in range(2 * len(KEYS))]
    assert_in_order([(event.key, event.value) for event in events], 2)
    assert len({(event.key, event.partition) for event in events}) == len(KEYS)


def test_keys_of_a_partitioner_of_ones_own_are_not_placed_by_guess(bus, path):
    grow_through(bus.topic("t", partitioner=lambda key, count: count - 1), [2])
    refused = sh("import", path, input=sh("export", path).raw, status=1)
    assert "partitioner of your own" in refused.err and "Nothing was imported" in refused.err


def test_a_backup_during_a_growth_has_all_partitions(topic, path, children):
    def meanwhile():
        topic.configure(partitions=3)
        publish_round(topic, 1)

    publish_round(topic, 0)
    interrupted(children, meanwhile, "backup", "after", "backup", path, copy := path.with_name("c"))
    with stowq.Bus(copy) as restored:
        rounds = grow_through(restored.topic("t"), [4], first=2)
        assert_in_order(read_all(restored.topic("t")), rounds)


def test_a_backup_never_has_a_later_event_committed_and_an_earlier_not(topic, path, children):
    grow_through(topic, [3])
    copy = path.with_name("copy")
    interrupted(
        children, lambda: sh("get", path, "--group", "g"), "backup", "after", "backup", path, copy
    )
    assert sh("stats", copy, "--json").json["lag"] == 0


def test_a_backup_loses_no_key_that_moves_to_a_partition_which_it_has_copied(bus, path, children):
    topic = bus.topic("t", partitions=2, compact=True, keep=0)
    publish_round(topic, 0)
    topic.configure(partitions=3)
    old = {event.key for event in topic.replay(partition=1)}

    def meanwhile():
        publish_round(topic, 1)
        assert old & {event.key for event in topic.replay(partition=0)}
        topic._sweeper._sweep()

    interrupted(children, meanwhile, "backup", "after", "backup", path, copy := path.with_name("c"))
    with stowq.Bus(copy) as restored:
        assert restored.topic("t").latest().keys() == set(KEYS)
    eventually(lambda: len({(it.key, it.partition) for it in topic.replay()}) == len(KEYS))


def test_repair_gives_an_older_bus_json_the_partitions_that_it_lacks(bus, topic, path):
    older = (path / "bus.json").read_bytes()
    rounds = grow_through(topic, [3])
    bus.close()
    (path / "bus.json").write_bytes(older)
    assert "growth to 3 partitions" in sh("repair", path).out
    assert_in_order(pairs(sh("get", path, "--group", "g", "--json").json_lines), rounds)


def test_a_partition_that_repair_makes_anew_holds_the_newest_values(bus, path):
    topic = bus.topic("t", partitions=2, compact=True)
    for number in range(3):
        publish_round(topic, number)
    grow_through(topic, [3, 5])
    bus.close()
    shutil.rmtree(path / "topics/t/0")
    assert "made anew" in sh("repair", path).out
    with stowq.Bus(path) as repaired:
        publish_round(repaired.topic("t"), "new")
        assert repaired.topic("t").latest() == dict.fromkeys(KEYS, "new")


@pytest.fixture
def table(bus, path):
    """A compacted topic that has grown, in which the key "milk" has been deleted."""
    sh("topic", "create", path, "t", "--compact", "yes")
    (topic := bus.topic("t")).add_group("g")
    sh("put", path, "--key", "tea", "old")
    topic.publish("gone", key="milk")
    topic.configure(partitions=3)
    topic.publish("new", key="tea")
    sh("topic", "delete-key", path, "t", "milk")
    return topic


def test_a_tombstone_is_shown_as_one(table, path):
    assert pairs(sh("topic", "latest", path, "t").json_lines) == [("tea", "new")]
    for command in ("peek", "tail"):
        assert '(deletes the key "milk")' in sh(command, path).out
    said = sh("get", path, "--group", "g", "--exec", 'echo "$STOWQ_KEY=$STOWQ_DELETED"').lines
    assert [line for line in said if "milk" in line] == ["milk=", "milk=1"]


def test_a_table_comes_back_from_an_export_and_from_a_backup(table, path):
    sh("backup", path, copy := path.with_name("copy"))
    sh("topic", "create", other := path.with_name("other"), "t", "--compact", "yes")
    sh("import", other, input=sh("export", path, "--all").raw)
    for each in (copy, other):
        with stowq.Bus(each) as there:
            assert there.topic("t").latest() == {"tea": "new"}


def test_a_compacted_topic_takes_nothing_without_a_key(table, path):
    assert "--key" in sh("put", path, "x", status=1).err
    assert "whole topic" in sh("put", path, "--topic", "t/0", "x", status=1).err
    assert '"key"' in sh("import", path, "--topic", "t", input='{"value": 1}', status=1).err


def test_to_begin_or_end_compaction_asks_first(topic, path):
    assert "not compacted" in sh("topic", "delete-key", path, "t", "k", status=1).err
    for word in ("yes", "no"):
        command = "topic", "configure", path, "t", "--compact", word
        assert "This lets t delete" in sh(*command, status=1).err
        assert sh(*command, "--yes", "--json").json["compact"] == (word == "yes")


def test_counts_leave_out_what_compaction_has_taken(bus, path):
    topic = bus.topic("t", compact=True, keep=0)
    grow_through(topic, [2])
    eventually(lambda: len(list(topic.replay())) < 2 * len(KEYS))
    topic.add_group("g")
    kept = len(list(topic.replay()))
    assert sh("stats", path, "--json").json["lag"] == kept
    assert len(sh("peek", path, "--count", 100, "--json").lines) == kept
    assert sh("verify", path, "--json").json["messages"] == kept
    assert len(sh("get", path, "--group", "g").lines) == kept


def test_the_dashboard_and_the_metrics_follow_a_growth(table, path, monkeypatch):
    monkeypatch.setattr("stowq.ui._history.History.start", lambda self: None)
    app, collector = create_app(str(path), token=TOKEN), Collector(path)
    client = TestClient(app, headers={"authorization": f"Bearer {TOKEN}"})

    def measured():
        return {
            it.labels.get("partition") for family in collector.collect() for it in family.samples
        }

    try:
        assert client.get("/api/overview").json()["totals"]["ready"] == 4
        assert "2" in measured()
        table.configure(partitions=4)
        table.publish("last", key="jam", partition=3)
        eventually(lambda: client.get("/api/overview").json()["totals"]["ready"] == 5)
        eventually(lambda: "3" in measured())
        [tombstone] = [event for event in table.replay() if event.deleted]
        asked = {"queue": f"t/{tombstone.partition}", "group": "g", "state": "ready"}
        assert "deletes the key" in client.get("/api/messages", params=asked).text
    finally:
        app.close()
