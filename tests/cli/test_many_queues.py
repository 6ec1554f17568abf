"""More topics than a process can have open at once."""

import json
import shutil

import httpx
import pytest

import stowq
from rig.shell import STOWQ
from rig.waiting import DEADLINE

TOPICS = [f"t{n:02}" for n in range(50)]
TOKEN = "a-token-for-everything"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("many") / "bus"
    with stowq.Bus(path) as bus:
        for name in TOPICS:
            bus.topic(name).add_group("g")
            bus.topic(name).publish_many([f"dead {name}", f"ready {name}"])
    for name in TOPICS:
        with stowq.Queue(path / "topics" / name / "0") as queue:
            queue.reader("g").recv().reject("no")
    return path


@pytest.fixture
def start(original, path, children):
    """Starts a command on a copy of the bus, with fewer descriptors than two for each topic."""
    shutil.copytree(original, path, ignore=shutil.ignore_patterns("run"))

    def start(command, *args, env=None):
        limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", STOWQ]
        return children.start(*limited, *command.split(), path, *args, env=env)

    return start


def test_every_topic_is_shown(start):
    assert json.loads(*start("stats", "--json").finish())["ready"] == len(TOPICS)
    for command in ("peek", "tail", "dead list"):
        assert len(start(command, "--json", "-n", len(TOPICS)).finish()) == len(TOPICS)
    assert len(start("configure", "--json", "--add-group", "h").finish()) == len(TOPICS)


def test_every_topic_is_steered(start):
    def changed(command, *args):
        return next(iter(json.loads(*start(command, "--json", *args).finish()).values()))

    assert len(changed("pause")) == len(changed("resume")) == len(TOPICS)
    assert changed("dead retry", "--all") == len(TOPICS)
    assert changed("cancel", "--all", "--yes") == 2 * len(TOPICS)
    assert len(changed("seek", "earliest")) == len(TOPICS)
    assert len(start("get", "--group", "g").finish()) == 2 * len(TOPICS)


def test_every_topic_is_copied(start, tmp_path):
    (lines := tmp_path / "lines").write_text("\n".join(start("export").finish()))
    assert start("import", lines).finish() == [f"Imported {2 * len(TOPICS)} messages."]
    assert json.loads(*start("verify", "--json").finish())["messages"] == 4 * len(TOPICS)
    assert json.loads(*start("backup", tmp_path / "copy", "--json").finish())["damage"] == []


@pytest.mark.parametrize(("command", "first"), [(["tail", "-n", 1], 1), (["get", "-g", "g"], 50)])
def test_every_topic_is_followed(command, first, start, path):
    child = start(*command, "--follow")
    for _ in range(first):
        child.line()
    with stowq.Bus(path) as bus:
        for name in (TOPICS[-1], TOPICS[0]):
            bus.topic(name).publish(f"new in {name}")
            assert child.line().endswith(f"new in {name}")


def test_the_dashboard_and_the_metrics_have_every_topic(start):
    url = start("ui", "--port", 0, env={"STOWQ_UI_TOKEN": TOKEN}).line().partition("#")[0]
    headers = {"authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=url, headers=headers, timeout=DEADLINE, trust_env=False) as client:
        overview = client.get("/api/overview").json()
        assert (overview["errors"], overview["totals"]["ready"]) == ([], len(TOPICS))
        assert client.get("/api/causes").json()["causes"][0]["count"] == len(TOPICS)
        assert client.get("/api/holdings").json()["holdings"] == []
        assert client.get("/metrics").text.count("stowq_ready_messages{") == len(TOPICS)
