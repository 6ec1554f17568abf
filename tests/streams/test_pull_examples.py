"""The commands in docs/pull.md, and the worker in Node."""

import json
import random
import re
import signal

import pytest

from rig import needs, pages
from rig.processes import free_port
from rig.sizes import FULL
from streams.servers import answer
from streams.workers import CONSUME_KEY, LONG, Group

ORDERS, KILLS = (5000, 200) if FULL else (240, 12)


def test_the_curl_commands_receive_and_ack(children, serve, tmp_path):
    needs.program("curl")
    server = serve(path=tmp_path / "data" / "streams", env={"STOWQ_API_KEY": ""})
    blocks = pages.blocks("docs/pull.md")
    script = 'curl() { command curl --fail-with-body -sS "$@"; echo; }\n'
    script += "".join(each.code for each in blocks if each.language == "sh")
    shell = ("bash", "-euo", "pipefail", "-c", script.replace("5000", str(server.port)))
    printed = children.start(*shell, cwd=tmp_path, env={"no_proxy": "*"}).finish()
    [shown] = [each.code.splitlines() for each in blocks if each.language == "json"]
    for line, got in zip(shown, printed[-2:], strict=True):
        assert re.fullmatch(".*".join(map(re.escape, line.split("..."))), got)


def test_the_page_names_every_route_and_field(server):
    page = (pages.ROOT / "docs/pull.md").read_text()
    document = answer(server.admin.get("/openapi.json"))
    tail = r"/admin/streams/\{streamId\}(/groups.*)|/streams/\{streamId\}/groups/\{name\}(.*)"
    routes = [it[1] or it[2] for path in document["paths"] if (it := re.fullmatch(tail, path))]
    assert {"/groups", "/receive"} <= set(routes)
    assert [each for each in routes if f"{each}`" not in page] == []
    for name in ("NewGroup", "GroupChange", "Receive", "Nack", "Extend", "ReceivedMessage"):
        for field in document["components"]["schemas"][name]["properties"]:
            assert f"`{field}`" in page


@pytest.fixture
def start_worker(children):
    def start(group, lease):
        env = {"CONSUME_KEY": CONSUME_KEY, "LEASE_SECONDS": str(lease)}
        program = (needs.program("node"), pages.ROOT / "docs/examples/worker.mjs")
        return children.start(*program, group.server.url + group.route, env=env)

    return start


def order(number, seconds):
    return json.dumps({"order": number, "seconds": seconds}).encode()


@pytest.mark.timeout(1800)
def test_nothing_is_lost_when_the_node_worker_and_the_server_are_killed(serve, start_worker):
    port, chance = free_port(), random.Random()
    group = Group.add(serve(port=port).create("s"), retryAttempts=10_000, retryBackoffMs=0)
    printed, share = [], ORDERS // KILLS
    for kill in range(KILLS):
        numbers = range(kill * share, (kill + 1) * share)
        group.stream.send_lines([order(n, chance.uniform(0, 0.05)) for n in numbers])
        worker = start_worker(group, lease=1)
        printed += [worker.line() for _ in range(chance.randint(1, share // 2))]
        if kill % 6 == 3:
            group.server.child.kill()
            group = group.on(serve(port=port))
            group.stream.send(order(f"after {kill}", 0))
            printed += iter(worker.line, f"packed after {kill}")
        worker.kill()
        printed += worker.rest()
    worker = start_worker(group, lease=1)
    group.wait_for(acked=group.stream.received, ready=0, delayed=0, inFlight=0, dead=0)
    worker.signal(signal.SIGTERM)
    assert {*printed, *worker.finish()} >= {f"packed {n}" for n in range(ORDERS)}


def test_the_node_worker_extends_its_lease_and_finishes_at_sigterm(stream, start_worker):
    group = Group.add(stream, retryAttempts=1)
    stream.send(order(17, 4))
    stream.send(b"not JSON")
    worker = start_worker(group, lease=3)
    group.wait_for(inFlight=1, dead=1)
    worker.signal(signal.SIGTERM)
    assert worker.finish() == ["packed 17"]
    assert group.stats()["acked"] == 1
    assert "SyntaxError" in answer(group.admin("GET", "/dead"))[0]["failures"][0]["error"]


def test_the_node_worker_ends_if_its_key_is_wrong(stream, start_worker):
    worker = start_worker(Group.add(stream, consumeKey="another"), lease=LONG)
    assert worker.wait() == 1
    assert "401" in worker.stderr
