"""Streams on a disk that has no byte free."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import disks
from rig.shell import sh
from rig.waiting import eventually
from streams.servers import Stream, answer, refusal

MIB = 2**20


@pytest.fixture(params=[disks.Ext4, disks.Btrfs])
def disk(request, tmp_path):
    with request.param(tmp_path, 64 * MIB) as mounted:
        yield mounted.point


def stocked(server, name, **fields):
    stream = server.create(name, **fields)
    for _ in range(8):
        stream.send(os.urandom(MIB // 2))
    return stream


def post_until_refused(stream):
    return eventually(lambda: (sent := stream.post(bytes(MIB))).status_code != 202 and [sent])[0]


def test_a_server_starts_refuses_drains_and_is_changed(disk, serve, new_receiver):
    first, receiver = serve(path=disk / "data"), new_receiver(listen=False)
    for name in ("relayed", "kept", "doomed"):
        stocked(first, name)
    for _ in range(2):
        Stream(first, "relayed").relay(receiver, retryAttempts=1000, start="earliest")
    first.stop()
    disks.fill_up(disk)
    receiver.listen()
    server = serve(path=first.path)
    relayed, kept, doomed = (Stream(server, name) for name in ("relayed", "kept", "doomed"))
    assert "disk" in refusal(post_until_refused(doomed), 503)
    relayed.wait_for(relayed=8)
    for change in (
        lambda: relayed.call("PATCH", "/relays/1", json={"timeoutMs": 1000}),
        lambda: relayed.call("DELETE", "/relays/2"),
        lambda: relayed.call("PUT", "/disable"),
    ):
        disks.fill_up(disk)
        answer(change())
    disks.fill_up(disk)
    kept.change(retentionHours=0)
    answer(kept.call("POST", "/cleanup"))
    eventually(lambda: disks.free_space(disk) > 2 * MIB)
    disks.fill_up(disk)
    answer(doomed.call("DELETE"))
    eventually(lambda: kept.post(b"again").status_code == 202)
    assert "Traceback" not in server.child.stderr


def test_senders_that_keep_trying_do_not_take_the_room_for_changes(disk, serve):
    server, stop = serve(path=disk / "data"), threading.Event()
    busy, doomed = server.create("busy"), stocked(server, "doomed")
    disks.fill_up(disk)
    post_until_refused(busy)

    def keep_trying():
        while not stop.is_set():
            busy.post(bytes(8000))

    with ThreadPoolExecutor(2) as threads:
        senders = [threads.submit(keep_trying) for _ in range(2)]
        try:
            for number in range(5):
                doomed.change(displayName=f"number {number}")
            answer(doomed.call("DELETE"))
        finally:
            stop.set()
    assert [each.result() for each in senders] == [None, None]


def test_commands_free_a_streams_space_with_no_server(disk, serve, new_receiver):
    server = serve(path=disk / "data")
    stocked(server, "s").relay(new_receiver(listen=False), retryAttempts=1000)
    server.stop()
    for command in (["stats"], ["configure", "--remove-group", "relay-1", "--yes"]):
        disks.fill_up(disk)
        sh(command[0], server.path, *command[1:])
    disks.fill_up(disk)
    sh("configure", server.path, "--stream", "s", "--keep", 0, "--yes")
    assert disks.free_space(disk) > 2 * MIB
