"""What the server answers about a tasks location. The pages are in test_browser.py."""

import os
import threading
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest
from starlette.testclient import TestClient

import stowq
from rig import jetstream
from rig.directories import open_files
from rig.waiting import DEADLINE, eventually
from stowq.ui import create_app

TOKEN = "a-token-for-everything"
VIEWS = ["jobs", "find", "job", "graph", "tasks", "workers", "schedules"]
ACTIONS = ["cancel-job", "retry-job"]

everywhere = pytest.mark.parametrize("location", ["directory", "nats"], indirect=True)


class Client(TestClient):
    def __init__(self, location, **options):
        dashboard = create_app(location, token=TOKEN, **options)
        super().__init__(dashboard, headers={"authorization": f"Bearer {TOKEN}"})

    def ask(self, view, **fields):
        answer = self.get(f"/api/{view}", params=fields)
        assert answer.is_success, answer.text
        return answer.json()

    def tell(self, action, **fields):
        return self.post(f"/api/{action}", json=fields).raise_for_status().json()["count"]

    def listed(self, **fields):
        return [each["id"] for each in self.ask("jobs", **fields)["jobs"]]


@pytest.fixture
def location(request, tmp_path):
    is_remote = getattr(request, "param", None) == "nats"
    with jetstream.fresh_url(request, "") if is_remote else nullcontext(tmp_path / "tasks") as it:
        yield it


@pytest.fixture
def app(location):
    with stowq.Tasks(location) as opened:
        opened.stats()  # The dashboard opens only what exists.
        yield opened


@pytest.fixture
def client(app, location):
    with Client(location) as opened:
        yield opened


@pytest.fixture
def divide(app):
    return app.task(name="divide", retry=stowq.Retry(attempts=1))(lambda by=1: 1 / by)


def burst(app):
    app.worker(processes=0, burst=True).run()


def picture(client, job, names):
    """The columns, edges and rests of a job's graph, in which `names` stand for ids."""
    graph = client.ask("graph", id=job.id)
    name = {each.id: name for name, each in names.items()}
    return (
        {name[each["id"]]: each["column"] for each in graph["jobs"]},
        {name[first] + name[then] for first, then in graph["edges"]},
        {(name[each["of"]], each["side"], each["number"]) for each in graph["rests"]},
    )


def test_the_guard_and_read_only_mode_cover_jobs(location, divide):
    job = divide.enqueue()
    with Client(location, read_only=True) as client:
        for headers, status in [({"authorization": ""}, 401), ({"origin": "null"}, 403)]:
            answers = [client.get(f"/api/{name}", headers=headers) for name in VIEWS]
            answers += [client.post(f"/api/{name}", headers=headers) for name in ACTIONS]
            assert {answer.status_code for answer in answers} == {status}
        for name in ACTIONS:
            assert client.post(f"/api/{name}", json={"id": job.id}).status_code == 403
        assert client.ask("job", id=job.id)["state"] == "queued"


def test_a_wrong_request_is_explained(client, divide):
    mistyped = divide.enqueue().id[:-1]
    for answer, status, reason in [
        (client.get("/api/jobs?state=lost"), 400, "state"),
        (client.get("/api/jobs?before=x"), 404, "never issued"),
        (client.get(f"/api/job?id={mistyped}"), 404, "never issued"),
        (client.get(f"/api/find?text={mistyped}"), 404, "whole id"),
        (client.get("/api/find?text=%00"), 404, "whole id"),
        (client.post("/api/cancel-job", json={}), 400, "id"),
    ]:
        assert (answer.status_code, reason in answer.json()["error"]) == (status, True), answer.text


@everywhere
def test_a_job_is_followed_from_its_name_to_its_end(app, client, divide):
    good, bad = divide.using(job_name="halve").enqueue(2), divide.enqueue(0)
    waiter = divide.using(after=[good, bad]).enqueue()
    assert client.ask("find", text="halve") == client.ask("find", text=f" {good.id}\n")
    assert client.ask("find", text="halve")["id"] == good.id
    burst(app)

    assert client.ask("overview")["workers"]["unserved"] == ["default"]
    assert client.listed() == [waiter.id, bad.id, good.id]
    assert client.ask("job", id=good.id)["result"] == "0.5"
    assert "ZeroDivisionError" in client.ask("job", id=bad.id)["failures"][0]["text"]
    assert client.ask("causes")["causes"][0]["letters"][0]["job"] == bad.id
    assert picture(client, waiter, {"g": good, "b": bad, "w": waiter})[1] == {"gw", "bw"}
    [task] = client.ask("tasks")["tasks"]
    assert [task[each] for each in ("successes", "failures", "dead", "blocked")] == [1, 1, 1, 1]
    assert sum(bucket["jobs"] for bucket in task["durations"]) == 1

    assert [client.tell("retry-job", id=each.id) for each in (good, bad)] == [0, 1]
    assert [client.tell("cancel-job", id=each.id) for each in (good, bad)] == [0, 1]
    assert client.listed(state="cancelled") == [waiter.id, bad.id]
    assert client.ask("job", id=waiter.id)["reason"] == waiter.info().reason


def test_the_counts_are_those_of_the_filter_or_absent(app, client, divide):
    divide.enqueue_many([(), ()])
    other = app.task(name="other", queue="slow")(lambda: None)
    late = other.using(delay=3600, tenant="a").enqueue()

    def counts(**fields):
        found = client.ask("jobs", **fields)["counts"]
        return found and {state: count for state, count in found.items() if count}

    assert counts() == counts(state="dead") == {"queued": 2, "scheduled": 1}
    assert (counts(task="divide"), counts(queue="slow")) == ({"queued": 2}, {"scheduled": 1})
    assert (counts(tenant="a"), counts(task="divide", queue="slow")) == (None, None)
    assert client.listed(queue="slow") == [late.id]


def test_a_page_outlives_the_job_that_it_starts_from(location):
    with stowq.Tasks(location, keep_results=0) as app:
        task = app.task(name="task")(lambda: None)
        older, gone = task.using(delay=3600).enqueue(), task.enqueue()
        enqueued = gone.info().enqueued_at.isoformat()
        burst(app)
    with Client(location) as client:
        assert client.get("/api/job", params={"id": gone.id}).status_code == 404
        assert client.listed(before=gone.id, enqueued=enqueued) == [older.id]
    assert open_files(location) == []


def test_a_cancel_stops_a_running_job_only_if_it_says_so(app, client):
    may_end = threading.Event()
    job = app.task(name="wait", queue="slow")(lambda: may_end.wait(2 * DEADLINE)).enqueue()
    app.task(name="other")(lambda: None).enqueue()
    with app.worker(processes=0, concurrency=2, queues=["slow"]):
        try:
            eventually(lambda: job.state == "running")
            [worker] = client.ask("workers")["workers"]
            assert (worker["pid"], worker["running"][0]["id"]) == (os.getpid(), job.id)
            assert client.ask("workers", queue="default")["workers"] == []
            present = client.ask("overview", queue="default")["workers"]
            assert present == {"all": 1, "serving": 0, "unserved": ["default"]}
            assert client.tell("cancel-job", id=job.id) == 0
            assert not client.ask("job", id=job.id)["is_stopping"]
            assert client.tell("cancel-job", id=job.id, running=True) == 1
            shown = client.ask("job", id=job.id)
            assert shown["is_stopping"] or shown["state"] == "cancelled"
        finally:
            may_end.set()


def test_dropping_a_dead_job_cancels_it_and_those_that_wait_for_it(app, client, divide):
    dead = divide.enqueue(0)
    waiter = divide.using(after=[dead]).enqueue()
    burst(app)
    assert client.ask("overview")["totals"]["dead"] == 1
    position = client.ask("job", id=dead.id)["position"]
    assert client.tell("drop-letter", queue="default", position=position) == 1
    assert (dead.state, waiter.state) == ("cancelled", "cancelled")


def test_every_edge_of_a_graph_leads_to_a_later_column(client, divide):
    jobs = {"a": divide.enqueue()}
    for name, after in {"b": "a", "c": "ab", "d": "c", "e": "cd", "f": "e", "g": "f"}.items():
        jobs[name] = divide.using(after=[jobs[each] for each in after]).enqueue()
    jobs["h"] = divide.using(after=[jobs["g"], divide.enqueue()]).enqueue()
    columns, edges, rests = picture(client, jobs["c"], jobs)
    assert columns == {"a": -2, "b": -1, "c": 0, "d": 1, "e": 2, "f": 3, "g": 4}
    assert edges == {"ab", "ac", "bc", "cd", "ce", "de", "ef", "fg"}
    assert rests == {("g", 1, 1)}


def test_a_wide_graph_is_drawn_in_part_with_its_troubles(app, client, divide):
    root = divide.enqueue()
    calls = [(n - 30,) for n in range(40)]
    near = divide.enqueue_many(calls)
    burst(app)
    far = divide.using(after=[root]).enqueue_many([()] * 2000)
    merge = divide.using(after=near + far).enqueue()
    for centre, side, total in [(merge, -1, 2040), (root, 1, 2000)]:
        graph = client.ask("graph", id=centre.id)
        beside = [each["id"] for each in graph["jobs"] if each["column"] == side]
        assert {"of": centre.id, "side": side, "number": total - len(beside)} in graph["rests"]
        assert len(graph["jobs"]) < 10
        assert (near[30].id in beside) == (centre == merge)


def test_arguments_of_any_kind_and_size_make_a_small_answer(app, client):
    task = app.task(name="task")(lambda value: None)
    odd = task.enqueue([b"\xff", float("nan"), datetime(2030, 1, 1, tzinfo=UTC), "\x1b"])
    huge = task.enqueue("x" * 5_000_000)
    shown = client.ask("job", id=odd.id)["arguments"]
    assert [each in shown for each in ("$bytes", "nan", "2030-01-01", "\\u001b")] == [True] * 4
    assert client.ask("job", id=huge.id)["preview"] == "value=<5,000,005 bytes>"
    for question in ("jobs", f"job?id={huge.id}", f"graph?id={huge.id}"):
        assert len(client.get(f"/api/{question}").raise_for_status().content) < 5000


def test_schedules_come_in_pages_with_their_next_ticks(app, client, divide):
    for n in range(51):
        app.schedule(f"tick {n:02}", divide, cron="0 0 1 1 *", args=(n,))
    first = client.ask("schedules")
    rest = client.ask("schedules", skip=first["next"])
    [last] = rest["schedules"]
    assert (len(first["schedules"]), rest["next"]) == (50, None)
    assert (last["name"], last["arguments"]) == ("tick 50", "by=50")
    assert last["next_at"].endswith("-01-01T00:00:00+00:00")
    assert client.ask("schedules", queue="other")["schedules"] == []
