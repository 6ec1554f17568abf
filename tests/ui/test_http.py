import socket
import time
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import stowq
from rig import directories
from rig.directories import open_files
from rig.mishaps import bury, work
from rig.queues import counts, drain
from rig.shell import sh
from rig.waiting import eventually
from stowq.ui import create_app

TOKEN = "a-token-for-everything"
SCRAPER = "a-token-for-metrics"
VIEWS = ["overview", "holdings", "messages", "message", "tenants", "causes", "letters"]
ACTIONS = [
    *("pause", "resume", "retry-all", "retry-cause", "drop-cause"),
    *("retry-letter", "drop-letter", "edit-letter"),
]


def bearing(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture
def client(queue):
    with TestClient(create_app(queue.path, token=TOKEN, metrics_token=SCRAPER)) as opened:
        opened.headers.update(bearing(TOKEN))
        yield opened


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": ""}, 401),
        (bearing(""), 401),
        (bearing(TOKEN[:-1]), 401),
        (bearing(SCRAPER), 401),
        ({"origin": "http://other.invalid"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
    ],
)
def test_nothing_is_read_or_changed_without_the_token_or_from_elsewhere(headers, status, client):
    answers = [client.get(f"/api/{name}", headers=headers) for name in VIEWS]
    answers += [client.post(f"/api/{name}", json={}, headers=headers) for name in ACTIONS]
    assert {answer.status_code for answer in answers} == {status}
    assert not client.get("/api/overview").json()["totals"]["paused"]


def test_a_read_only_dashboard_shows_everything_and_changes_nothing(queue):
    position = bury(queue, "kept", "why")
    dashboard = create_app(queue.path, token=TOKEN, read_only=True)
    with TestClient(dashboard, headers=bearing(TOKEN)) as client:
        for name in ACTIONS:
            fields = {"position": position} if name.endswith("letter") else {}
            answer = client.post(f"/api/{name}", json=fields)
            assert (answer.status_code, "read-only" in answer.text) == (403, True), name
        assert client.get("/api/causes").json()["total"] == 1
    assert (counts(queue), queue.stats().paused) == ({"dead": 1}, False)


def test_metrics_need_either_token(client, queue):
    queue.enqueue("a")
    assert client.get("/metrics", headers={"authorization": ""}).status_code == 401
    for token in (TOKEN, SCRAPER):
        assert "stowq_ready_messages{" in client.get("/metrics", headers=bearing(token)).text


def test_only_the_pages_own_files_are_served_and_it_cannot_be_framed(client):
    assert "frame-ancestors 'none'" in client.get("/").headers["content-security-policy"]
    assert client.get("/static/..%2F_app.py").status_code == 404


@pytest.mark.parametrize("token", ["", "short", None, "sixteen characters with spaces"])
def test_a_weak_token_is_refused(token, queue):
    with pytest.raises(ValueError, match="16 to 512"):
        create_app(queue.path, token=token)


def test_a_wrong_request_is_explained(client, queue):
    position = bury(queue, {"n": 1}, "why")
    for answer, status, reason in [
        (client.get("/api/messages?start=-1"), 400, "start"),
        (client.get("/api/overview?queue=x"), 404, "single queue"),
        (client.get("/api/message?position=99"), 404, "no longer stored"),
        (client.post("/api/pause", content=b"{"), 400, "truncated"),
        (client.post("/api/pause", json={"grop": "a"}), 400, "grop"),
        (client.post("/api/pause", content=b" " * 2**22), 413, "too large"),
        (client.post("/api/edit-letter", json={"position": position, "text": "{"}), 400, "JSON"),
    ]:
        assert (answer.status_code, reason in answer.json()["error"]) == (status, True), answer.text
    assert counts(queue) == {"dead": 1}


def test_a_mended_message_shows_its_new_value(client, queue):
    position = bury(queue, "wrong", "why")
    client.post("/api/edit-letter", json={"position": position, "text": '"mended"'})
    reader = queue.reader()
    for state in ("ready", "held"):
        shown = client.get("/api/message", params={"position": position}).json()
        assert (shown["state"], shown["body"]) == (state, '"mended"')
        reader.try_recv()
    assert client.get("/api/holdings").json()["holdings"][0]["preview"] == "mended"


def test_the_browser_names_damage_and_lists_the_rest(queue):
    for value in ("before", "needle", "after"):
        queue.enqueue(value)
    queue.close()
    directories.flip(*directories.find(Path(queue.path), b"needle"))
    with TestClient(create_app(queue.path, token=TOKEN), headers=bearing(TOKEN)) as client:
        page = client.get("/api/messages?state=stored").json()
    assert [each["preview"] for each in page["messages"]] == ["before", "after"]
    assert "position 1 " in page["damage"][0]


def test_dropping_a_cause_spares_what_died_after_it_was_shown(client, queue):
    bury(queue, "shown", "why")
    bury(queue, "another cause", "because")
    cause = client.get("/api/causes").json()["causes"][0]
    bury(queue, "later", "why")
    shown = {"cause": cause["id"], "until": cause["last"], "count": cause["count"]}
    assert client.post("/api/drop-cause", json=shown | {"count": 0}).status_code == 409
    assert client.post("/api/drop-cause", json=shown).json() == {"count": 1}
    assert [letter.value for letter in queue.dead_letters()] == ["another cause", "later"]


def test_answers_stay_small_however_much_is_stored(client, queue):
    queue.enqueue_many(range(10_500))
    work(queue, lambda value: 1 / 0)
    huge = queue.enqueue("x" * 10_000_000)
    queue.enqueue_many(range(100_000))
    grouped = client.get("/api/causes").json()
    assert (grouped["total"], grouped["read"]) == (10_500, grouped["causes"][0]["count"])
    for question in ("overview", "causes", "messages", f"message?position={huge}"):
        assert len(client.get(f"/api/{question}").raise_for_status().content) < 20_000
    assert client.post("/api/retry-all", json={}).json() == {"count": 10_500}


def test_only_the_largest_tenants_are_listed(client, queue):
    queue.enqueue_many(stowq.Item(n, tenant=f"small {n}") for n in range(500))
    queue.enqueue_many(stowq.Item(n, tenant="z", delay=3600 if n else None) for n in range(3))
    queue.enqueue_many(range(2))
    found = client.get("/api/tenants").json()
    largest, second = found["tenants"][:2]
    assert (largest["tenant"]["exact"], largest["ready"], largest["delayed"]) == ("z", 1, 2)
    assert (second["tenant"], second["ready"]) == (None, 2)
    assert (len(found["tenants"]), found["more"], found["messages"]) == (100, 402, 505)


def test_the_charts_points_add_up_to_what_happened(client, queue):
    def points():
        return client.get("/api/overview").json()["points"]

    queue.add_group("default")
    queue.add_group("audit")
    eventually(lambda: len(points()) > 1)
    queue.enqueue_many(range(30))
    drain(queue.reader())
    done = time.time()
    # The first sample that ends later may have begun earlier.
    settled = eventually(lambda: (now := points())[-2]["time"] > done and now)
    assert settled[-1]["ready"] == 30
    for rate, total in (("enqueue_rate", 60), ("ack_rate", 30)):
        steps = pairwise(settled)
        assert sum(b[rate] * (b["time"] - a["time"]) for a, b in steps) == pytest.approx(total)


def test_it_can_be_mounted_under_a_prefix(queue):
    queue.enqueue("a")
    dashboard = create_app(queue.path, token=TOKEN)
    with TestClient(Starlette(routes=[Mount("/ops/queue", dashboard)])) as client:
        assert client.get("/ops/queue").url.path == "/ops/queue/"
        answer = client.get("/ops/queue/api/overview", headers=bearing(TOKEN))
        assert answer.json()["totals"]["ready"] == 1
    dashboard.close()
    queue.close()
    sh("repair", queue.path)


def test_a_mistyped_path_is_an_error(tmp_path):
    with pytest.raises(stowq.NotFound):
        create_app(tmp_path / "nothing", token=TOKEN)


def test_the_command_listens_on_loopback_with_a_new_token_each_time(queue, children):
    links = [urlsplit(children.stowq("ui", queue.path, "--port", 0).line()) for _ in range(2)]
    assert [link.hostname for link in links] == ["127.0.0.1"] * 2
    tokens = [link.fragment.removeprefix("token=") for link in links]
    url = f"http://{links[0].netloc}/api/overview"
    answers = [httpx.get(url, headers=bearing(token), trust_env=False) for token in tokens]
    assert [answer.status_code for answer in answers] == [200, 401]


def test_the_command_can_be_read_only(queue, children):
    link = children.stowq("ui", queue.path, "--port", 0, "--read-only").line()
    base, _, token = link.partition("#token=")
    answer = httpx.post(f"{base}api/pause", json={}, headers=bearing(token), trust_env=False)
    assert (answer.status_code, queue.stats().paused) == (403, False)


def test_a_port_that_is_taken_is_named(queue):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use" in sh("ui", queue.path, "--port", port, status=1).err


def test_a_queue_that_two_requests_opened_at_once_is_closed_with_it(queue, monkeypatch):
    queue.close()
    real, opened = stowq.Queue, []

    def open_after_another_request(*args, **options):
        monkeypatch.setattr(stowq, "Queue", real)
        opened.append(client.get("/api/holdings").status_code)
        return real(*args, **options)

    dashboard = create_app(queue.path, token=TOKEN)
    client = TestClient(dashboard, headers=bearing(TOKEN))
    monkeypatch.setattr(stowq, "Queue", open_after_another_request)
    assert (client.get("/api/holdings").status_code, opened) == (200, [200])
    dashboard.close()
    assert open_files(queue.path) == []
