"""The same commands on a bus, on tasks and on streams."""

import json
import shutil
import stat
from contextlib import contextmanager, suppress

import pytest
from starlette.testclient import TestClient

import stowq
from rig import directories
from rig.queues import take
from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from stowq.metrics import Collector

KEY = "a-key-for-these-tests"
ONCE = stowq.Retry(attempts=1)


def application(path):
    app = stowq.Tasks(path)

    @app.task(name="maths.invert", retry=ONCE)
    def invert(n: int) -> float:
        return 1 / n

    @app.task(name="mail.send", queue="mail", retry=ONCE)
    def send(to: str) -> str:
        if "@" not in to:
            raise ValueError("no address")
        return f"sent to {to} " * 50

    return app, invert, send


def run_worker(path):
    with application(path)[0].worker(concurrency=4):
        input()


@contextmanager
def serving(path):
    app = stowq.streams.create_app(path, api_key=KEY)
    with TestClient(app, headers={"x-api-key": KEY}) as client:
        yield client


def make_bus(path):
    with stowq.Bus(path) as bus:
        orders = bus.topic("orders", partitions=2)
        orders.consumer("billing").close()
        orders.publish("needle", partition=0)
        orders.publish("other", partition=1)
    return "topics/orders/0"


def make_tasks(path):
    app, invert, send = application(path)
    with app:
        send.enqueue("needle")
        invert.enqueue(1)
    return "queues/mail"


def make_streams(path):
    with serving(path) as client:
        for name, body in (("github", b"needle"), ("stripe", b"other")):
            client.post("/admin/streams", json={"streamId": name}).raise_for_status()
            client.post(f"/streams/{name}/ingest", content=body).raise_for_status()
    return "streams/github"


MAKERS = {"bus": make_bus, "tasks": make_tasks, "streams": make_streams}
every_kind = pytest.mark.parametrize("kind", MAKERS)


@every_kind
def test_the_kind_is_told_and_a_backup_has_everything(kind, path, tmp_path):
    MAKERS[kind](path)
    report = sh("stats", path, "--json").json
    assert (report["kind"], report["ready"], len(report["groups"])) == (kind, 2, 2)
    sh("backup", path, tmp_path / "copy")
    assert sh("verify", tmp_path / "copy", "--json").json["messages"] == 2
    exported = sh("export", tmp_path / "copy").raw
    assert exported == sh("export", path).raw
    sh("import", tmp_path / "copy", input=exported)
    doubled = sh("stats", tmp_path / "copy", "--json").json["groups"]
    assert [group["ready"] for group in doubled] == [2, 2]


@every_kind
def test_damage_in_one_queue_is_found_and_repaired(kind, path):
    queue = MAKERS[kind](path)
    file, offset = directories.find(path / queue, b"needle")
    directories.flip(file, offset)
    [damage] = sh("verify", path, "--json", status=3).json["damage"]
    assert damage["file"] == f"{queue}/{file.name}"
    repaired = sh("repair", path, "--json").json
    assert [loss["queue"] for loss in repaired["lost"]] == [queue.partition("/")[2]]
    assert damage["file"] in repaired["kept_aside"]
    assert sh("verify", path, "--json").json["messages"] == 1


@every_kind
def test_settings_that_are_newer_damaged_or_missing_are_named(kind, path, tmp_path):
    MAKERS[kind](path)
    marker = path / f"{kind}.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 3}))
    assert "format version 3" in sh("stats", path, status=1).err
    marker.write_text("{")
    (path / f"{kind}.json.copy").unlink(missing_ok=True)
    assert f"{marker.name} " in sh("repair", path, status=3).lines[1]
    assert marker.name in sh("backup", path, tmp_path / "copy", status=1).err
    marker.unlink()
    assert sh("verify", path, "--json", status=3).json["damage"][0]["file"] == marker.name


def test_a_lost_partition_fails_the_checks_until_it_is_made_anew(path):
    shutil.rmtree(path / make_bus(path))
    sh("stats", path, "--check", status=3)
    assert next(Collector(path).collect()).samples[0].value == 0
    assert "whole queue is missing" in sh("verify", path, status=3).out
    assert "orders/0: made anew" in sh("repair", path).out
    with stowq.Bus(path) as bus:
        assert take(bus.topic("orders").consumer("billing")).value == "other"


def test_a_topic_is_filled_steered_and_configured_as_a_whole(path):
    make_bus(path)
    with stowq.Bus(path) as bus:
        orders = bus.topic("orders")
        partition = orders.publish("first", key="k").partition
        assert sh("put", path, "second", "--key", "k", "--positions").out[0] == str(partition)
        with orders.consumer():
            assert len(sh("pause", path, "--topic", "orders", "--json").json["paused"]) == 2
        assert sh("get", path, "--group", "billing").out == ""
        sh("resume", path)
        got = sh("get", path, "--group", "billing").lines
        assert sorted(got) == ["first", "needle", "other", "second"]
        sh("configure", path, "--topic", "orders", "--max-items", 50, "--max-age", "1h")
    with stowq.Bus(path) as bus:
        options = bus.topic("orders").options
    assert (options.capacity, options.retention) == (50, stowq.Retention(age=3600))
    assert "it has orders/0, orders/1" in sh("peek", path, "--topic", "order", status=1).err


def test_tail_follows_every_partition(path, children):
    make_bus(path)
    child = children.stowq("tail", path, "--follow", "-n", 1)
    assert child.line().endswith("other")
    with stowq.Bus(path) as bus:
        for partition in (0, 1):
            offset = bus.topic("orders").publish("new", partition=partition).offset
            assert child.line().endswith(f"orders/{partition}:{offset}  new")


def test_dead_jobs_are_told_apart_by_task_and_mended(path, children):
    app, invert, send = application(path)
    with app:
        broken, unsent = invert.enqueue(0), send.enqueue("nobody")
        children.python(run_worker, path)
        eventually(lambda: (broken.state, unsent.state) == ("dead", "dead"))
        assert "2 dead letters, 2 causes" in sh("dead", "list", path).out
        shown = sh("dead", "show", path, "--task", "invert", "--json").json
        assert (shown["job"], shown["value"]) == (broken.id, {"n": 0})
        sh("dead", "edit", path, shown["position"], "-q", "default", "--value", '{"n": 4}')
        assert broken.result(DEADLINE) == 0.25
        assert "only their task" in sh("put", path, "x", status=1).err


def test_an_empty_name_does_not_mean_every_queue(path):
    make_tasks(path)
    assert "nothing named ''" in sh("cancel", path, "--all", "--yes", "--queue", "", status=1).err
    assert sh("stats", path, "--json").json["ready"] == 2


def test_a_backup_beside_workers_loses_no_job_and_no_result(path, tmp_path, children):
    app, invert, _ = application(path)
    children.python(run_worker, path)
    with app:
        ids = [invert.enqueue(n).id for n in range(1, 200)]
        app.job(ids[0]).result(DEADLINE)
        backup = children.stowq("backup", path, tmp_path / "copy")
        while backup.alive:
            invert.enqueue(-1).result(DEADLINE)
        backup.finish()
    sh("verify", tmp_path / "copy")
    restored, invert, _ = application(tmp_path / "copy")
    with restored:
        assert restored.job(ids[0]).state == "succeeded"
        fresh = [invert.enqueue(2) for _ in range(20)]
        assert {job.state for job in fresh} == {"queued"}
        children.python(run_worker, tmp_path / "copy")
        results = [restored.job(each).result(DEADLINE) for each in ids]
    assert results == [1 / n for n in range(1, 200)]


@pytest.fixture
def finished(path, children):
    """The ids of 200 jobs whose results fill many pages, in a directory that nothing has open."""
    app, _, send = application(path)
    with app:
        jobs = [send.enqueue(f"{n}@example.org") for n in range(200)]
        worker = children.python(run_worker, path)
        for job in jobs:
            job.result(DEADLINE)
        worker.tell()
        worker.finish()
    with application(path)[0] as last:
        last.job(jobs[0].id).result(0)
    return [job.id for job in jobs]


def test_damaged_results_are_found_and_the_legible_ones_saved(finished, path):
    database = path / "results.sqlite3"
    page = database.read_bytes().index(b"sent to 100@") // 4096 * 4096
    directories.overwrite(database, page, bytes(4096))
    before = directories.contents(path)
    assert sh("verify", path, "--json", status=3).json["damage"][0]["file"] == database.name
    assert directories.contents(path) == before
    said = sh("repair", path).out
    sh("verify", path)
    assert next(path.glob("damaged/*/results.sqlite3")).read_bytes() == before[database.name]
    saved = 0
    with application(path)[0] as app:
        for number, each in enumerate(finished):
            with suppress(stowq.NotFound):
                assert app.job(each).result(0).startswith(f"sent to {number}@")
                saved += 1
    assert 190 < saved < 200
    assert f"saved {saved} rows of results" in said


def test_results_that_are_beyond_saving_are_set_aside(path, children):
    make_tasks(path)
    (path / "results.sqlite3").write_bytes(b"rubbish" * 1000)
    assert "saved nothing" in sh("repair", path).out
    app, invert, _ = application(path)
    children.python(run_worker, path)
    with app:
        assert invert.enqueue(2).result(DEADLINE) == 0.5


def test_a_streams_backup_keeps_its_settings_private_and_serves(path, tmp_path):
    make_streams(path)
    with serving(path) as client:
        client.put("/admin/streams/stripe/disable").raise_for_status()
        sh("put", path, "--stream", "github", "--json", '{"odd" : 1}')
        sh("backup", path, tmp_path / "copy")
    assert stat.S_IMODE((tmp_path / "copy/streams.json").stat().st_mode) == 0o600
    with serving(tmp_path / "copy") as client:
        assert client.get("/admin/streams/stripe").json()["enabled"] is False
    last = sh("tail", tmp_path / "copy", "--stream", "github", "-n", 1, "--json").json
    assert (last["text"], last["headers"]) == ('{"odd" : 1}', {"content-type": "application/json"})
