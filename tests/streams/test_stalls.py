"""A process that is stopped while it holds a lock holds up only what needs that lock."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from rig.stalls import stall
from rig.waiting import DEADLINE, eventually
from streams.servers import KEY, Stream, answer, refusal

# More than any pool has threads.
PILE = 70
# `stowq configure`, which stops itself when it has replaced the settings, before it tells anyone.
STOPS_IN_A_CHANGE = """
import os, signal
from stowq.cli import main

def replace(source, target, real=os.replace):
    real(source, target)
    if target.name == "streams.json":
        print("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)

os.replace = replace
main()
"""


def pile_up(server, *requests):
    """The status and answer of `PILE` of each request, all sent at once."""

    async def send(session, method, route, body):
        async with session.request(method, server.url + route, json=body) as response:
            return response.status, await response.json()

    async def send_all():
        async with aiohttp.ClientSession(
            headers={"X-API-Key": KEY},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(DEADLINE),
        ) as session:
            return await asyncio.gather(*(send(session, *each) for each in requests * PILE))

    return asyncio.run(send_all())


def assert_all_name(holder, answers):
    named = {(status, f"process {holder.pid} " in str(body)) for status, body in answers}
    assert named == {(503, True)}


def assert_degraded_by(holder, server):
    eventually(lambda: answer(server.stranger.get("/health"))["status"] == "degraded")
    assert str(holder.pid) not in "".join(answer(server.stranger.get("/health"))["problems"])
    [problem] = answer(server.admin.get("/health"))["problems"]
    assert f"process {holder.pid} " in problem
    assert f"process {holder.pid} " in server.child.stderr


def assert_recovers(holder, server):
    holder.signal(signal.SIGCONT)
    eventually(lambda: answer(server.stranger.get("/health"))["status"] == "healthy")
    assert "Traceback" not in server.child.stderr


def test_a_stalled_stream_holds_up_no_other(serve, children, new_receiver):
    server, slow, prompt = serve(), new_receiver().hang(), new_receiver()
    stalled, other = server.create("stalled", batchMaxSize=2), server.create("other")
    stalled.relay(slow)
    other.relay(prompt)
    stalled.send(b"in flight")
    slow.wait_for(1)
    holder = stall(children, stalled.path)
    slow.let_go.set()  # The relay has an ack to make.
    with ThreadPoolExecutor(1) as thread:
        piled = thread.submit(
            pile_up,
            server,
            ("POST", stalled.ingest, 1),
            ("GET", "/admin/streams/stalled/stats", None),
            ("POST", "/admin/streams/stalled/relays", {"endpointUrl": slow.url}),
        )
        rounds = 0
        while not piled.done():
            rounds += 1
            other.change(displayName=str(rounds))
            other.send(b"1")
            other.wait_for(relayed=rounds)
    # One round each time that a wait for the lock gives up would be far fewer.
    assert rounds >= 10
    assert_all_name(holder, piled.result())
    assert_degraded_by(holder, server)
    assert 'stowq_stream_up{stream="stalled"} 0' in server.admin.get("/metrics").text

    assert_recovers(holder, server)
    stalled.send(b"after")
    stalled.wait_for(relayed=2, inFlight=0)
    assert slow.bodies == [b"in flight", b"after"]


def test_a_server_starts_and_stops_beside_a_stalled_stream(serve, children, receiver):
    first = serve()
    first.create("stalled").relay(receiver)
    first.create("other")
    holder = stall(children, first.path / "streams" / "stalled")
    first.stop()
    server = serve()
    Stream(server, "other").send(b"1")
    assert f"process {holder.pid} " in refusal(Stream(server, "stalled").post(b"refused"), 503)
    assert_degraded_by(holder, server)
    assert_recovers(holder, server)
    Stream(server, "stalled").send(b"after")
    assert receiver.wait_for(1)[0].body == b"after"


@pytest.fixture
def stop_in_a_change(children):
    def start(stream):
        options = ("--stream", stream.id, "--keep", "200h", "--yes")
        holder = children.python(STOPS_IN_A_CHANGE, "configure", stream.server.path, *options)
        holder.expect("stopping")
        return holder

    return start


def test_a_stalled_catalog_holds_up_only_changes(serve, stop_in_a_change, receiver):
    server = serve()
    stream = server.create("s")
    stream.relay(receiver)
    holder = stop_in_a_change(stream)
    with ThreadPoolExecutor(1) as thread:
        piled = thread.submit(pile_up, server, ("PUT", "/admin/streams/s/disable", None))
        rounds = 0
        while not piled.done():
            rounds += 1
            stream.send(b"1")
            stream.wait_for(relayed=rounds)
    assert rounds >= 10
    assert_all_name(holder, piled.result())
    assert_degraded_by(holder, server)

    assert_recovers(holder, server)
    holder.finish()
    assert stream.change(displayName="after")["retentionHours"] == 200


def test_a_change_whose_writer_died_before_it_told_anyone_is_found(serve, stop_in_a_change):
    stream = serve().create("s")
    stop_in_a_change(stream).kill()
    settings = json.loads((stream.server.path / "streams.json").read_text())
    assert settings["streams"]["s"]["retentionHours"] == 200
    eventually(lambda: stream.get()["retentionHours"] == 200)
