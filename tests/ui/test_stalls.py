"""The dashboard and the metrics beside a process that is stopped inside one queue's lock."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import TestClient

import stowq
from rig.stalls import stall
from rig.waiting import DEADLINE, eventually
from stowq.ui import create_app

TOKEN = "a-token-for-everything"
# More than the server's pool has threads.
CROWD = 100


@pytest.fixture
def client(tmp_path):
    with stowq.Bus(tmp_path) as bus:
        for name in ("halted", "moving"):
            bus.topic(name).add_group("g")
            bus.topic(name).publish(name)
    app = create_app(tmp_path, token=TOKEN)
    with TestClient(app, headers={"authorization": f"Bearer {TOKEN}"}) as opened:
        yield opened


def test_they_name_the_stalled_queue_and_answer_for_the_rest(client, tmp_path, children, caplog):
    holder = stall(children, tmp_path / "topics/halted/0")
    named = f"process {holder.pid} holds"
    pool = ThreadPoolExecutor(CROWD)
    try:
        overview = pool.submit(client.get, "/api/overview").result(DEADLINE).json()
        assert [(e["queue"], named in e["error"]) for e in overview["errors"]] == [
            ("halted/0", True)
        ]
        assert [each["queue"] for each in overview["groups"]] == ["moving/0"]

        # A call that waits on the stall logs it, so the log counts the threads that were tied up.
        caplog.clear()
        urls = ["/api/overview", "/api/holdings", "/api/causes", "/metrics"] * (CROWD // 4)
        answers = list(pool.map(client.get, urls, timeout=DEADLINE))
        assert {answer.status_code for answer in answers} == {200}
        waiters = {each.threadName for each in caplog.records if each.name == "stowq"}
        assert waiters <= {"stowq-stalled", "stowq-ui"}
        metrics = answers[-1].text
        assert f'stowq_up{{directory="{tmp_path}"}} 0.0' in metrics
        assert (
            f'stowq_stalled{{directory="{tmp_path}",partition="0",queue="halted"}} 1.0' in metrics
        )
        assert metrics.count("stowq_ready_messages{") == 1

        for refused in (
            client.post("/api/pause", json={}),
            client.get("/api/messages?queue=halted"),
        ):
            assert (refused.status_code, named in refused.json()["error"]) == (503, True)
        assert client.post("/api/pause", json={"queue": "moving"}).json() == {"count": 1}
    finally:
        holder.kill()
        pool.shutdown()
    eventually(lambda: not client.get("/api/overview").json()["errors"])
    assert "stowq_stalled{" not in client.get("/metrics").text
    eventually(lambda: "stowq-stalled" not in {each.name for each in threading.enumerate()})


def test_the_jobs_name_a_stalled_queue_and_go_on_after_it(app, tmp_path, children):
    job = app.task(name="send")(lambda: None).enqueue()
    dashboard = create_app(tmp_path / "tasks", token=TOKEN)
    with TestClient(dashboard, headers={"authorization": f"Bearer {TOKEN}"}) as client:
        holder = stall(children, tmp_path / "tasks/queues/default")
        try:
            overview = client.get("/api/overview").json()
            assert (len(overview["errors"]), overview["workers"]["all"]) == (1, 0)
            for refused in (
                client.get("/api/jobs"),
                client.post("/api/cancel-job", json={"id": job.id}),
            ):
                assert refused.status_code == 503
                assert f"process {holder.pid} holds" in refused.json()["error"]
        finally:
            holder.kill()
        eventually(lambda: client.get("/api/jobs").is_success)
    assert job.state == "queued"
    eventually(lambda: "stowq-stalled" not in {each.name for each in threading.enumerate()})
