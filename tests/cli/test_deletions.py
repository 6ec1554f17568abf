"""Commands, the dashboard and the metrics, while a stream or a group is deleted."""

import json
import subprocess

import pytest
from starlette.testclient import TestClient

import stowq
from cli.test_kinds import serving
from rig.processes import free_port
from rig.shell import STOWQ, sh
from rig.waiting import DEADLINE
from stowq.metrics import Collector
from stowq.ui import create_app

TOKEN = "a-token-for-everything"
NAMES = ("first", "second", "third")
# `stowq`, which waits for a line of input before or after its first call of one function.
PAUSING = """
import sys, stowq
from stowq.cli import main

name, when = sys.argv.pop(1), sys.argv.pop(1)
owner = stowq if name == "Queue" else stowq._native
real = getattr(owner, name)

def pausing(*args, **options):
    setattr(owner, name, real)
    if when == "before":
        input("paused\\n")
    result = real(*args, **options)
    if when == "after":
        input("paused\\n")
    return result

setattr(owner, name, pausing)
main()
"""


@pytest.fixture
def admin(path):
    with serving(path) as client:
        for name in NAMES:
            create(client, name, name)
        yield client


def create(admin, name, body):
    admin.post("/admin/streams", json={"streamId": name}).raise_for_status()
    admin.post(f"/streams/{name}/ingest", content=body).raise_for_status()


def delete(admin, name):
    admin.delete(f"/admin/streams/{name}").raise_for_status()


def interrupted(children, meanwhile, *args):
    child = children.python(PAUSING, *args)
    child.expect("paused")
    meanwhile()
    child.tell()
    return child.finish()


@pytest.mark.parametrize("doomed", ["first", "third"])
@pytest.mark.parametrize("made_again", [False, True])
def test_a_backup_ends_well_without_a_deleted_stream(doomed, made_again, admin, path, children):
    def meanwhile():
        delete(admin, doomed)
        if made_again:
            create(admin, doomed, "another")

    copy, others = path.with_name("copy"), [name for name in NAMES if name != doomed]
    interrupted(children, meanwhile, "backup", "after", "backup", path, copy)
    assert sorted(each.name for each in (copy / "streams").iterdir()) == others
    with serving(copy) as restored:
        assert [each["streamId"] for each in restored.get("/admin/streams").json()] == others
        assert restored.get("/admin/streams/second/messages").json()[0]["body"] == "second"
        create(restored, doomed, "new")


def test_a_backup_does_not_bring_back_a_deleted_relay(admin, path, children):
    relay = "/admin/streams/third/relays"
    # With nothing stored after its start, the relay connects to nothing.
    admin.post(relay, json={"endpointUrl": f"http://127.0.0.1:{free_port()}/", "start": "latest"})
    copy, meanwhile = path.with_name("copy"), lambda: admin.delete(f"{relay}/1").raise_for_status()
    interrupted(children, meanwhile, "backup", "after", "backup", path, copy)
    assert json.loads((copy / "streams.json").read_text())["streams"]["third"]["relays"] == {}


def test_verify_finds_no_damage_in_a_deleted_stream(admin, path, children):
    meanwhile = lambda: delete(admin, "third")  # noqa: E731
    [line] = interrupted(children, meanwhile, "verify", "before", "verify", path, "--json")
    assert (json.loads(line)["ok"], json.loads(line)["messages"]) == (True, 2)


@pytest.mark.parametrize("command", ["stats", "export", "tail", "configure"])
def test_a_command_goes_on_without_a_deleted_stream(command, admin, path, children):
    lines = interrupted(children, lambda: delete(admin, "second"), "Queue", "before", command, path)
    shown = "\n".join(lines).lower()
    assert [name for name in NAMES if name in shown] == ["first", "third"]


def at_first_open(monkeypatch, action):
    real = stowq.Queue

    def opening(*args, **options):
        monkeypatch.setattr(stowq, "Queue", real)
        action()
        return real(*args, **options)

    monkeypatch.setattr(stowq, "Queue", opening)


def test_the_metrics_stay_up_while_a_stream_goes(admin, path, monkeypatch):
    at_first_open(monkeypatch, lambda: delete(admin, "second"))
    up, ready, *_ = Collector(path).collect()
    assert up.samples[0].value == 1
    assert [sample.labels["queue"] for sample in ready.samples] == ["first", "third"]


@pytest.fixture
def dashboard(admin, path):
    app = create_app(path, token=TOKEN)
    yield TestClient(app, headers={"authorization": f"Bearer {TOKEN}"})
    app.close()


@pytest.mark.parametrize("view", ["holdings", "causes"])
def test_the_dashboard_answers_after_a_stream_has_gone(view, dashboard, admin):
    delete(admin, "second")
    assert dashboard.get(f"/api/{view}").status_code == 200


def test_the_dashboard_shows_the_new_stream_of_an_old_name(dashboard, admin, monkeypatch):
    monkeypatch.setattr("stowq.ui._history.History.start", lambda self: None)
    assert dashboard.get("/api/overview").json()["totals"]["ready"] == 3
    delete(admin, "second")
    create(admin, "second", "one")
    admin.post("/streams/second/ingest", content="two")
    assert dashboard.get("/api/overview").json()["totals"]["ready"] == 4


def test_the_counts_leave_out_a_group_that_has_just_gone(queue, path, monkeypatch):
    for group in ("a", "b", "c"):
        queue.add_group(group)
    real = stowq.Queue.stats

    def stats(self, group):
        if group == "a":
            queue.remove_group("b")
        return real(self, group)

    monkeypatch.setattr(stowq.Queue, "stats", stats)
    up, ready, *_ = Collector(path).collect()
    assert (up.samples[0].value, [each.labels["group"] for each in ready.samples]) == (
        1,
        ["a", "c"],
    )


def test_an_export_goes_on_with_the_groups_that_remain(queue, path):
    for group in ("a", "b"):
        queue.add_group(group)
    values = [f"{n:0200}" for n in range(5000)]
    queue.enqueue_many(values)
    with subprocess.Popen([STOWQ, "export", path], stdout=subprocess.PIPE, bufsize=0) as export:
        first = export.stdout.readline()
        queue.remove_group("a")
        rest = export.communicate(timeout=DEADLINE)[0]
    assert export.returncode == 0
    assert [json.loads(line)["value"] for line in (first + rest).splitlines()] == values


def test_the_files_of_a_deleted_stream_are_no_part_of_the_directory(admin, path):
    settings = json.loads((path / "streams.json").read_text())
    settings["deleted"] = {"second": settings["streams"].pop("second")["uid"]}
    (path / "streams.json").write_text(json.dumps(settings))
    (path / "streams/second/manifest").unlink()
    assert sh("verify", path, "--json").json["messages"] == 2
    assert sh("stats", path, "--json").json["ready"] == 2
