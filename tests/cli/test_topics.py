"""`stowq topic`, and the other commands while a topic is deleted."""

import json
import os
import shutil

import pytest
from starlette.testclient import TestClient

import stowq
from cli.test_deletions import TOKEN, interrupted
from rig import jetstream
from rig.shell import sh
from rig.topics import kept, publish
from rig.waiting import eventually
from stowq.ui import create_app

NAMES = ("first", "second", "third")


@pytest.fixture
def bus(path):
    with stowq.Bus(path) as bus:
        for name in NAMES:
            bus.topic(name).add_group("g")
            bus.topic(name).publish(name)
        yield bus


@pytest.fixture(params=["directory", "nats"])
def location(request, path):
    if request.param == "directory":
        yield str(path)
    else:
        with jetstream.fresh_url(request) as url:
            yield url


def test_a_topic_is_made_shown_changed_deleted_and_made_again(location):
    sh("topic", "create", location, "t", "--partitions", 2, "--keep", "1h", "--retention-count", 5)
    assert "configure" in sh("topic", "create", location, "t", "--keep", "2h", status=1).err
    changes = "--max-bytes", "1MB", "--retention-age", "1d", "--keep", "none"
    shown = sh("topic", "configure", location, "t", *changes, "--json").json
    assert (shown["partitions"], shown["max_bytes"], shown["keep"]) == (2, 1_000_000, None)
    assert shown["retention"] == {"count": 5, "age": 86_400}
    sh("put", location, "old")
    refused = sh("topic", "delete", location, "t", input="n\n", status=1)
    assert "This deletes the topic t:" in refused.err and "1 uncommitted event " in refused.err
    assert sh("topic", "list", location).lines[1].split() == ["t", "2"]
    sh("topic", "delete", location, "t", input="y\n")
    for command in (["delete"], ["delete", "--yes"], ["configure"]):
        assert "no topic 't'" in sh("topic", *command, location, "t", status=1).err
    table = sh("topic", "create", location, "t").lines
    assert ["keep", "7d00h"] in [line.split()[:2] for line in table]
    sh("put", location, "new")
    [line] = sh("tail", location, "--json").json_lines
    assert (line["queue"], line["value"]) == ("t/0", "new")


def test_a_bad_option_makes_no_bus(path):
    assert "64KB" in sh("topic", "create", path, "t", "--max-bytes", "1KB", status=1).err
    assert not path.exists()


def test_a_change_that_drops_events_asks_first(bus, path):
    publish(topic := bus.topic("first"), "abc")
    command = "topic", "configure", path, "first", "--retention-count", 1
    assert "drops up to 3 waiting messages" in sh(*command, status=1).err
    assert len(kept(topic)) == 4
    sh(*command, "--yes")
    assert kept(topic) == ["c"]


def test_a_short_keep_gives_back_the_space_of_what_is_committed(bus, path):
    topic = bus.topic("large", compression=1)
    publish(topic, [b"x" * 2**20, os.urandom(2**21)])
    with topic.consumer("g") as consumer:
        consumer.recv_many(2)
        consumer.commit()

    def size():
        return sh("stats", path, "--topic", "large", "--json").json["disk_bytes"]

    before = size()
    command = "configure", path, "--topic", "large", "--keep", 0
    assert "2 settled messages" in sh(*command, status=1).err
    sh(*command, "--yes")
    assert topic.options.keep == 0
    assert 2**21 <= before - size() < 2**21 + 2**19


def test_the_rest_is_shown_when_a_folder_is_removed_by_hand(bus, path):
    bus.close()
    shutil.rmtree(path / "topics/second")
    for command in ("stats", "tail", "peek", "export"):
        outcome = sh(command, path, status=3)
        assert [name for name in NAMES if name in outcome.out] == ["first", "third"]
        assert "stowq topic delete" in outcome.err
    assert "Not all of it can be read" in sh("topic", "delete", path, "second", input="y\n").err
    sh("repair", path)
    assert "second" not in sh("stats", path).out


@pytest.mark.parametrize("doomed", ["first", "third"])
@pytest.mark.parametrize("made_again", [False, True])
def test_a_backup_ends_well_without_a_deleted_topic(bus, path, children, doomed, made_again):
    def meanwhile():
        bus.delete_topic(doomed)
        if made_again:
            bus.topic(doomed).publish("another")

    copy, others = path.with_name("copy"), [name for name in NAMES if name != doomed]
    interrupted(children, meanwhile, "backup", "after", "backup", path, copy)
    assert sorted(os.listdir(copy / "topics")) == others
    with stowq.Bus(copy) as restored:
        assert [kept(restored.topic(name)) for name in restored.topics] == [[n] for n in others]


def test_verify_finds_no_damage_in_a_deleted_topic(bus, path, children):
    arguments = "verify", "before", "verify", path, "--json"
    [line] = interrupted(children, lambda: bus.delete_topic("third"), *arguments)
    assert (json.loads(line)["ok"], json.loads(line)["messages"]) == (True, 2)


@pytest.mark.parametrize("command", ["stats", "export", "tail"])
def test_a_command_goes_on_without_a_deleted_topic(bus, path, children, command):
    lines = interrupted(
        children, lambda: bus.delete_topic("second"), "Queue", "before", command, path
    )
    assert [name for name in NAMES if name in "\n".join(lines)] == ["first", "third"]


def test_get_goes_on_with_the_other_topics_and_ends_with_the_last(bus, path, children):
    getter = children.stowq("get", path, "--group", "g", "--follow")
    assert sorted(getter.line() for _ in NAMES) == list(NAMES)
    bus.delete_topic("first")
    bus.topic("second").publish("more")
    getter.expect("more")
    bus.delete_topic("second")
    bus.delete_topic("third")
    assert getter.finish() == []
    assert getter.stderr.count("has been deleted") == 3


def test_the_dashboard_shows_the_new_topic_of_an_old_name(location, monkeypatch):
    monkeypatch.setattr("stowq.ui._history.History.start", lambda self: None)
    with stowq.Bus(location) as bus:
        publish(bus.topic("t"), "abc")
        app = create_app(location, token=TOKEN)
        client = TestClient(app, headers={"authorization": f"Bearer {TOKEN}"})
        try:
            assert client.get("/api/overview").json()["totals"]["ready"] == 3
            bus.delete_topic("t")
            assert client.get("/api/holdings").status_code == 200
            bus.topic("t").publish("d")
            eventually(lambda: client.get("/api/overview").json()["totals"]["ready"] == 1)
        finally:
            app.close()
