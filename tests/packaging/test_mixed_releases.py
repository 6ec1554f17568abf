"""A process of this release and one of 0.1, built from its commit, on one directory."""

import re
import subprocess
import sys
import zipfile

import httpx
import pytest

from rig.pages import ROOT
from rig.waiting import eventually
from streams.receivers import Receiver

RELEASE = "63d3c2f"
UPGRADE_STEP = "stop all its processes, and start them on one version"
NEWER_FORMAT = "has format version 2, and this stowq reads (version|up to) 1: upgrade stowq"

# Each takes what only one process may have, says so, and keeps it until its input ends.
PROGRAMS = {
    "queue": """
queue = stowq.Queue("store")
queue.enqueue("one")
held = queue.reader().recv()
print("has it")
sys.stdin.read()
""",
    "bus": """
topic = stowq.Bus("store").topic("orders")
consumer = topic.consumer("billing")
topic.publish("one")
held = consumer.recv()
print("has it")
sys.stdin.read()
""",
    "tasks": """
app = stowq.Tasks("store")

@app.task(concurrency=1)
def hold():
    print("has it")
    time.sleep(600)

if not os.path.exists("enqueued"):
    hold.enqueue_many([(), ()])
    open("enqueued", "w").close()
app.worker(processes=1).run()
""",
}


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    """The environment in which Python imports 0.1."""
    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", RELEASE]).returncode:
        pytest.skip("needs a clone with the history")
    wheels = list(ROOT.glob("target/last-release/dist/*.whl"))
    assert wheels, "run these tests with `make test-packaging`, which builds that wheel"
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(folder)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(params=["0.1 first", "0.1 second"])
def releases(request, old_release):
    return (old_release, {}) if request.param == "0.1 first" else ({}, old_release)


@pytest.fixture(params=PROGRAMS)
def start(request, children, tmp_path):
    code = f"import os, sys, time, stowq\n{PROGRAMS[request.param]}"
    return lambda env: children.python(code, cwd=tmp_path, env=env)


def end(child):
    child.close()
    child.rest()  # It ends with the last of the process's children.


def reason_of(second):
    """0.1 gets no further than a marker or a manifest that this release has written."""
    return NEWER_FORMAT if second else UPGRADE_STEP


def refuses(child, reason):
    eventually(lambda: re.search(reason, child.stderr), what="the refusal")
    assert child.wait() != 0
    assert child.rest() == []


def test_the_second_to_arrive_refuses_and_this_release_works_once_the_first_has_ended(
    start, releases
):
    first = start(releases[0])
    first.expect("has it")
    refuses(start(releases[1]), reason_of(releases[1]))
    end(first)
    start({}).expect("has it")


def test_0_1_refuses_what_this_release_has_opened_and_takes_nothing(start, old_release, tmp_path):
    def stored():
        files = [*tmp_path.rglob("manifest"), *tmp_path.rglob("*.sec")]
        return {file: file.read_bytes() for file in files}

    for release in (old_release, {}):
        child = start(release)
        child.expect("has it")
        end(child)
    before = stored()
    refuses(start(old_release), NEWER_FORMAT)
    assert before and stored() == before
    start({}).expect("has it")


def test_a_relay_never_has_a_second_owner(children, tmp_path, releases):
    def serve(env):
        command = (sys.executable, "-m", "stowq", "serve", "store", "--port", "0")
        return children.start(*command, cwd=tmp_path, env=env)

    receiver = Receiver(lambda _: 200)
    children.callback(receiver.close)
    first = serve(releases[0])
    url = first.line().split()[-1]
    headers = {"X-API-Key": (tmp_path / "store" / "api-key").read_text().strip()}
    with httpx.Client(base_url=url, headers=headers, trust_env=False) as client:
        client.post("/admin/streams", json={"streamId": "s"}).raise_for_status()
        relay = {"endpointUrl": receiver.url}
        client.post("/admin/streams/s/relays", json=relay).raise_for_status()
        client.post("/streams/s/ingest", content=b"first").raise_for_status()
        second = serve(releases[1])
        eventually(lambda: re.search(reason_of(releases[1]), second.stderr), what="the refusal")
        for number in range(20):
            client.post("/streams/s/ingest", content=b"%d" % number).raise_for_status()
        eventually(lambda: len(receiver.deliveries) >= 21, what="the deliveries")
    assert len({each.body for each in receiver.deliveries}) == len(receiver.deliveries)
    if releases[0]:
        assert second.wait() != 0
