"""Settings that were lost, or restored from an older copy, cost no message."""

import pytest

import stowq
from rig.shell import sh
from streams.receivers import in_turn
from streams.servers import Stream, answer

YEAR = 24 * 365


@pytest.fixture(params=["lost", "older"])
def stream(request, serve, new_receiver):
    """It keeps messages for a year, and its relay had one delivered, one dead and one to retry."""
    first = serve()
    stream = first.create("s", retentionHours=0)
    older = (first.path / "streams.json").read_text()
    stream.change(retentionHours=YEAR)
    stream.relay(new_receiver(in_turn(200, 500)), retryAttempts=1)
    for number, body in enumerate([b"delivered", b"dead"]):
        stream.send(body)
        stream.wait_for(relayed=1, dead=number)
    first.stop()
    with stowq.Queue(stream.path) as queue:
        queue.enqueue(b"waiting")
    (first.path / "streams.json").write_text(older if request.param == "older" else '{"format": 1}')
    server = serve()
    stream = Stream(server, "s") if request.param == "older" else server.create("s")
    answer(stream.call("POST", "/cleanup"))
    return stream


def test_the_queues_retention_and_a_relays_progress_outlive_them(stream, receiver):
    assert stream.get()["retentionHours"] == YEAR
    assert [each["body"] for each in stream.get("/messages")] == ["delivered", "dead", "waiting"]
    stream.relay(receiver)
    stream.wait_for(relayed=2, dead=1, ready=0)
    assert receiver.bodies == [b"waiting"]
    stream.change(retentionHours=1)
    answer(stream.call("POST", "/cleanup"))
    assert stream.get()["retentionHours"] == 1


def test_commands_change_a_streams_retention_and_delete_its_relay(serve, new_receiver):
    stream = serve().create("s")
    stream.relay(new_receiver(listen=False))
    stream.send(b"1")
    path = stream.server.path
    assert "relay's name" in sh("configure", path, "--add-group", "relay-2", status=1).err
    sh("configure", path, "--stream", "s", "--remove-group", "relay-1", "--keep", "2h", "--yes")
    assert (stream.get()["relays"], stream.get()["retentionHours"]) == ([], 2)
    assert "1 settled message" in sh("configure", path, "-q", "s", "--keep", 0, status=1).err


def test_put_takes_its_place_in_an_ordered_stream(serve, new_receiver):
    stream, receiver = serve().create("s", orderingRequired=True), new_receiver(in_turn(500))
    stream.relay(receiver, retryBackoffMs=100)
    sh("put", stream.server.path, "first", "second")
    stream.wait_for(relayed=2)
    assert receiver.accepted == [b"first", b"second"]
