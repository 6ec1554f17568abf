"""The commands, the dashboard and the metrics, on the directories of Celery and Dramatiq."""

import os

import pytest
from starlette.testclient import TestClient

import stowq
from rig import directories
from rig.shell import sh
from stowq.metrics import Collector
from stowq.ui import create_app

TOKEN = "a-token-for-everything"


class Tripwire:
    """Unpickling it makes the folder `path`."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (self._path,)


def with_dramatiq(path, tripwire=None):
    import dramatiq

    from stowq.contrib.dramatiq import Broker, ResultBackend

    dramatiq.set_encoder(dramatiq.PickleEncoder())
    broker, results = Broker(path), ResultBackend(path)
    ended = dramatiq.Message("default", "mail", (), {}, {}, "17")
    if tripwire:
        for task, delay in [("mail", None), ("mail", None), ("resize", None), ("resize", 3600_000)]:
            message = dramatiq.Message("default", task, (Tripwire(tripwire),), {}, {})
            broker.enqueue(message, delay=delay)
        results.store_result(ended, "kept", 3600_000)
    print(results.get_result(ended))


def with_celery(path, tripwire=None):
    from rig.celery_app import make_app

    app = make_app(path, task_serializer="pickle", task_default_queue="default")
    if tripwire:
        for task, delay in [("mail", None), ("mail", None), ("resize", None), ("resize", 3600)]:
            app.send_task(task, [Tripwire(tripwire)], countdown=delay)
        app.backend.mark_as_done("17", "kept")
    print(app.AsyncResult("17").result)


@pytest.fixture(params=[with_celery, with_dramatiq])
def program(request):
    return request.param


@pytest.fixture
def path(program, tmp_path, children):
    """It has a result, and pickled messages: a dead and a ready "mail", and two of "resize"."""
    children.python(program, path := tmp_path / "broker", tmp_path / "unpickled").finish()
    with stowq.Queue(path / "queues/default", create=False) as queue:
        queue.reader().recv().reject(KeyError("address"))
    yield path
    assert not (tmp_path / "unpickled").exists()


def test_the_commands_name_each_task_and_retry_it(path):
    report = sh("stats", path, "--json").json
    assert (report["kind"], report["ready"], report["dead"]) == ("broker", 2, 1)
    assert [line.split() for line in sh("stats", path).lines[-3:]] == [
        ["TASK", "READY", "DELAYED", "IN", "FLIGHT", "DEAD"],
        ["mail", "1", "0", "0", "1"],
        ["resize", "1", "1", "0", "0"],
    ]
    assert {"mail", "resize"} <= set(sh("peek", path).out.split())
    assert {"mail", "KeyError:"} <= set(sh("dead", "list", path).out.split())
    assert "KeyError" in sh("dead", "show", path, 0).out
    sh("dead", "retry", path, "--task", "mail")
    [mail, _] = sh("stats", path, "--json").json["tasks"]
    assert mail == {"task": "mail", "ready": 2, "delayed": 0, "in_flight": 0, "dead": 0}


def test_the_dashboard_and_the_metrics_name_each_task(path):
    headers = {"authorization": f"Bearer {TOKEN}"}
    with TestClient(create_app(path, token=TOKEN), headers=headers) as client:
        assert client.get("/api/overview").json()["totals"]["dead"] == 1
        waiting = client.get("/api/messages", params={"state": "ready"}).json()["messages"]
        assert [each["task"] for each in waiting] == ["mail", "resize"]
        assert client.get("/api/message", params={"position": 1}).json()["task"] == "mail"
        assert [each["task"] for each in client.get("/api/causes").json()["causes"]] == ["mail"]
        sample = f'stowq_task_messages{{directory="{path}",state="dead",task="mail"}} 1.0'
        assert sample in client.get("/metrics").text


def test_a_backup_has_the_messages_and_results_and_can_be_repaired(
    path, program, tmp_path, children
):
    sh("backup", path, copy := tmp_path / "copy")
    assert not (copy / "run").exists()
    assert sh("stats", copy, "--json").json["tasks"] == sh("stats", path, "--json").json["tasks"]
    (copy / "broker.json").unlink()
    directories.flip(*directories.find(copy / "queues/default", b"resize"))
    damaged = {each["file"][:11] for each in sh("verify", copy, "--json", status=3).json["damage"]}
    assert damaged == {"broker.json", "queues/defa"}
    assert "restored from its second copy" in sh("repair", copy).out
    sh("verify", copy)
    assert children.python(program, copy).finish() == ["kept"]


def test_the_far_end_of_a_long_backlog_is_counted_unread(tmp_path, children):
    children.python(with_dramatiq, path := tmp_path / "broker", tmp_path / "unpickled").finish()
    with stowq.Queue(path / "queues/default", create=False) as queue:
        queue.enqueue_many([stowq.Item(b"", headers={"task": "mail"})] * 10_500)
    ready = {
        sample.labels["task"]: sample.value
        for family in Collector(path).collect()
        for sample in family.samples
        if sample.name == "stowq_task_messages" and sample.labels["state"] == "ready"
    }
    assert ready == {"mail": 9_999, "resize": 1, "(other)": 503}
