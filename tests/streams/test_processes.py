"""Restarts, several servers on one directory, and what a death in the middle of a change leaves."""

import asyncio
import json
import multiprocessing
import shutil
import signal
import stat
import sys

import pytest

import stowq
from rig.waiting import eventually
from streams.receivers import in_turn
from streams.servers import KEY, Stream, answer, numbered, refusal


def test_streams_relays_secrets_and_counts_outlive_a_kill(serve, new_receiver):
    receiver, first = new_receiver(in_turn(500)), serve()
    stream = first.create("s", displayName="Kept", ingestKey="k")
    stream.relay(receiver, retryAttempts=1, headers={"X-Token": "t"})
    stream.send_lines(numbered(3))
    stream.wait_for(relayed=2, dead=1)
    # The endpoint's health is shared a moment later, so let it reach a state that is its last.
    stream.send(b"works")
    health = {"consecutiveFailures": 0, "lastError": "HTTP 500 Internal Server Error"}
    stream.wait_for(relayed=3, **health)
    routes = ("", "/relays/1/secret", "/relays/1/dead", "/stats")
    before, metrics = [stream.get(route) for route in routes], stream.get("/metrics")
    first.child.kill()
    stream = Stream(serve(), "s")
    assert [stream.get(route) for route in routes] == before
    assert stream.get("/metrics") | {"diskUsageBytes": 0} == metrics | {"diskUsageBytes": 0}
    answer(stream.server.stranger.post(stream.ingest, headers={"X-API-Key": "k"}), 202)
    assert receiver.wait_for(5)[4].headers["x-token"] == "t"


def test_sigterm_lets_a_delivery_finish(serve, new_receiver):
    receiver, server = new_receiver().hang(), serve(patient=True)
    stream = server.create("s", orderingRequired=True)
    stream.relay(receiver)
    stream.send_lines(numbered(2))
    receiver.wait_for(1)
    server.child.signal(signal.SIGTERM)
    eventually(lambda: not listens(server), what="the server to stop listening")
    receiver.let_go.set()
    assert (server.child.wait(), server.child.stderr) == (0, "")
    Stream(serve(), "s").wait_for(relayed=2)
    assert receiver.bodies == numbered(2)


def listens(server):
    try:
        server.connect().close()
    except ConnectionError:
        return False
    return True


def test_a_change_in_one_process_binds_the_next_request_to_another(serve, receiver):
    one, other = serve(patient=True), serve()
    for turn in range(5):
        here, there = one.create("s", ingestKey="first"), Stream(other, "s")
        there.send(b"%d" % turn)
        answer(there.call("PUT", "/disable"))
        refusal(here.post(b"refused"), 400)
        here.change(enabled=True, ingestKey="second")
        refusal(other.stranger.post(there.ingest, headers={"X-API-Key": "first"}), 401)
        there.relay(receiver)
        here.wait_for(relayed=1)
        assert here.received == 1
        answer(here.call("DELETE"))
        refusal(there.post(b"refused"), 404)
        assert not here.path.exists()
    assert receiver.bodies == numbered(5)
    logged = (one.child.stderr + other.child.stderr).splitlines()
    assert [line for line in logged if "refused a request" not in line] == []


def test_servers_share_a_relays_limit_and_one_takes_over_from_the_dead(serve, new_receiver):
    receiver, first = new_receiver().hang(), serve()
    here = first.create("s", relayWorkerCount=2)
    here.relay(receiver)
    here.send_lines(numbered(5))
    receiver.wait_for(2)
    there = Stream(serve(), "s")
    there.send_lines(numbered(10)[5:])
    assert there.stats()["inFlight"] == len(receiver.deliveries) == 2
    first.child.kill()
    receiver.let_go.set()
    there.wait_for(relayed=10)
    assert sorted(set(receiver.bodies)) == numbered(10)


def test_an_endpoint_that_hangs_through_two_kills_delays_no_other(serve, new_receiver):
    hanging, healthy, server = new_receiver().hang(), new_receiver(), serve()
    stream = server.create("s")
    stream.relay(hanging)
    stream.relay(healthy)
    stream.send(b"first")
    for attempt in (1, 2):
        hanging.wait_for(attempt)
        server.child.kill()
        server = serve()
    hanging.wait_for(3)
    stream = Stream(server, "s")
    stream.send(b"second")
    stream.wait_for(2, relayed=2)


def test_changes_that_a_death_cut_short_are_finished_at_the_next_start(serve, receiver):
    first = serve()
    kept, doomed = first.create("kept"), first.create("doomed")
    kept.relay(receiver)
    first.stop()
    with stowq.Queue(kept.path) as queue:
        queue.add_group("relay-2")
        queue.configure(keep=1)
    marker = first.path / "streams.json"
    contents = json.loads(marker.read_text())
    contents["deleted"] = {"doomed": contents["streams"].pop("doomed")["uid"]}
    marker.write_text(json.dumps(contents))
    serve()
    with stowq.Queue(kept.path) as queue:
        eventually(lambda: (queue.groups, queue.options["keep"]) == (["relay-1"], 168 * 3600))
    eventually(lambda: json.loads(marker.read_text())["deleted"] == {})
    assert not doomed.path.exists()
    assert stat.S_IMODE(marker.stat().st_mode) == 0o600


def test_a_stream_whose_queue_is_gone_says_so_and_harms_no_other(serve, tmp_path):
    first = serve()
    lost, _ = first.create("lost"), first.create("fine")
    lost.send(b"precious")
    first.stop()
    shutil.move(lost.path, tmp_path / "aside")
    shutil.rmtree(first.path / "run")
    server = serve()
    lost = Stream(server, "lost")
    assert "unavailable" in refusal(lost.post(b"1"), 503)
    assert 'stowq_stream_up{stream="lost"} 0' in server.admin.get("/metrics").text
    Stream(server, "fine").send(b"1")
    shutil.move(tmp_path / "aside", lost.path)
    eventually(lambda: lost.post(b"1").status_code == 202)
    assert lost.get("/messages")[0]["body"] == "precious"


def test_a_damaged_message_is_a_dead_letter_and_the_rest_are_relayed(serve, receiver):
    first = serve()
    stream = first.create("s")
    for body in (b"before", b"the one to damage", b"after"):
        stream.send(body)
    first.stop()
    for file in filter(lambda path: path.is_file(), stream.path.rglob("*")):
        if b"to damage" in (content := file.read_bytes()):
            file.write_bytes(content.replace(b"to damage", b"is broken"))
    stream = Stream(serve(), "s")
    stream.relay(receiver)
    stream.wait_for(relayed=2, dead=1)
    assert sorted(receiver.bodies) == [b"after", b"before"]
    assert stream.get("/relays/1/dead")[0]["size"] is None
    assert [each["body"] for each in stream.get("/messages")] == ["before", None, "after"]


def embed_and_fork(path):
    """Runs the relays until it is told to fork, and then leaves them while its child lives on."""

    async def main():
        async with stowq.streams.create_app(path, api_key=KEY).running():
            await asyncio.to_thread(input)
            multiprocessing.get_context("fork").Process(target=signal.pause).start()

    asyncio.run(main())
    print("left")


def test_a_child_forked_from_an_application_keeps_no_lock(serve, children, receiver):
    first = serve()
    stream = first.create("s")
    stream.relay(receiver)
    first.stop()
    with stowq.Queue(stream.path) as queue:
        queue.enqueue(b"by the application")
    application = children.python(embed_and_fork, first.path)
    receiver.wait_for(1)
    application.tell()
    application.expect("left")
    stream = Stream(serve(), "s")
    stream.send(b"by the server")
    assert receiver.wait_for(2)[1].body == b"by the server"
    answer(stream.call("DELETE"))
    assert not stream.path.exists()


def assert_refuses_to_start(children, path):
    refused = children.stowq("serve", path, "--port", 0, env={"STOWQ_API_KEY": KEY})
    assert refused.wait() == 1
    assert "stop all its processes, and start them on one version" in refused.stderr
    assert ("Traceback" in refused.stderr, refused.rest()) == (False, [])


def test_a_stream_that_another_release_has_open_stops_the_start(serve, children, receiver):
    first = serve()
    relayed, shared = first.create("a"), first.create("b")
    relayed.relay(receiver)
    first.stop()
    with stowq.Queue(relayed.path) as queue:
        queue.enqueue(b"waiting")
    with stowq.Queue(shared.path), open(shared.path / "control", "r+b", buffering=0) as control:
        control.write(b"stowqc01")
        assert_refuses_to_start(children, first.path)
    assert receiver.bodies == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_a_server_of_release_0_1_stops_the_start_even_with_no_stream(serve, children):
    first = serve()
    first.stop()
    with open(first.path / "run" / "revision", "w+b"):  # as that server has it
        assert_refuses_to_start(children, first.path)
    serve().create("s")
