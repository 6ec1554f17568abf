"""Pull groups with several servers, and with deaths, stalls, damage and a full disk."""

import asyncio
import os
import signal

import httpx
import pytest

import stowq
from rig import disks
from rig.shell import sh
from rig.stalls import stall
from rig.waiting import DEADLINE, eventually, eventually_async
from streams.servers import KEY, answer, numbered
from streams.workers import LONG, Group, answer_on, bodies, receipts

# It dies just before it would replace the settings for the second time, or just after the first.
DIES_IN_A_CHANGE = """
import os, sys
from stowq.streams import _catalog, _changes

def save(catalog, contents, real=_catalog.Catalog.save, saves=[]):
    if not saves:
        real(catalog, contents)
    if saves or sys.argv[2] == "delete":
        os._exit(0)
    saves.append(1)

_catalog.Catalog.save = save
catalog = _catalog.Catalog(sys.argv[1])
if sys.argv[2] == "delete":
    _changes.delete_group(catalog, "s", "workers")
fields = dict.fromkeys(["consumeKey", "retryAttempts", "retryBackoffMs"])
fields |= {"name": "new", "start": "earliest", "backoff": "linear", "onDead": "hold"}
_changes.add_group(catalog, "s", fields)
"""


def test_any_server_takes_any_receipt_even_after_its_giver_is_killed(serve):
    first, second = serve(), serve()
    there = Group.add(first.create("s"))
    here = there.on(second)
    waiting = here.poll()
    here.wait_for(waitingPolls=1)
    there.stream.send(b"wakes the other server")
    assert there.settle("ack", answer_on(waiting)) == []
    there.stream.send_lines(numbered(3))
    acked, nacked, extended = there.receive()
    first.child.kill()
    assert here.receive() == []
    assert here.settle("ack", [acked]) == here.settle("nack", [nacked], delaySeconds=LONG) == []

    polls = [here.poll(), here.poll()]
    here.wait_for(waitingPolls=2)
    second.stop()
    assert [answer_on(each) for each in polls] == [[], []]
    again = here.on(serve())
    assert again.receive() == []
    assert again.settle("extend", [extended], leaseSeconds=0.05) == []
    assert bodies(again.receive(waitSeconds=DEADLINE)) == ["2"]
    assert "Traceback" not in second.child.stderr


def test_a_backup_a_repair_and_lost_settings_keep_a_groups_progress(serve, tmp_path):
    server = serve()
    group = Group.add(server.create("s"), retryAttempts=2)
    group.stream.send_lines(numbered(3))
    done, held = group.receive(max=2)
    group.settle("ack", [done])
    sh("backup", server.path, tmp_path / "copy")
    [later] = group.receive()
    server.stop()

    (tmp_path / "copy" / "streams.json").unlink()
    sh("repair", tmp_path / "copy", "--yes")
    copy = group.on(serve(path=tmp_path / "copy"))
    assert "2" in bodies(lent := copy.receive())
    assert "0" not in bodies(lent)
    assert copy.settle("ack", [later]) == receipts([later])

    (server.path / "streams.json").write_text('{"format": 1}')
    adopted = Group.add(serve().create("s"))
    assert adopted.settle("ack", [held]) == receipts([held])
    assert {"acked": 1, "inFlight": 2}.items() <= adopted.stats().items()


@pytest.mark.parametrize(("change", "left"), [("add", ["workers"]), ("delete", [])])
def test_a_change_that_is_cut_short_leaves_no_group_behind(children, server, change, left):
    stream = Group.add(server.create("s")).stream
    children.python(DIES_IN_A_CHANGE, server.path, change).finish()
    answer(stream.call("POST", "/cleanup"))
    with stowq.Queue(stream.path) as queue:
        assert queue.groups == [each["name"] for each in stream.get("/groups")] == left


def test_a_damaged_message_is_a_dead_letter_and_the_rest_are_lent(serve):
    first = serve()
    group = Group.add(stream := first.create("s"))
    for body in (b"before", b"the one to damage", b"after"):
        stream.send(body)
    first.stop()
    for file in filter(lambda path: path.is_file(), stream.path.rglob("*")):
        if b"to damage" in (content := file.read_bytes()):
            file.write_bytes(content.replace(b"to damage", b"is broken"))
    group = group.on(serve())
    assert bodies(group.receive() + group.receive()) == ["before", "after"]
    assert answer(group.admin("GET", "/dead"))[0]["size"] is None


def test_a_stopped_process_holds_up_one_stream_and_is_not_named_to_workers(serve, children):
    server = serve()
    stalled, other = (Group.add(server.create(name)) for name in ("stalled", "other"))
    stalled.stream.send(b"held")
    held = stalled.receive()
    holder = stall(children, stalled.stream.path)
    polls = [stalled.poll() for _ in range(20)]
    other.stream.send(b"1")
    assert other.settle("ack", other.receive()) == []
    reasons = {answer_on(each, 503)["error"] for each in polls}
    assert reasons == {"a stopped process holds this stream up; the server's log names it"}
    assert f"process {holder.pid} " in server.child.stderr
    holder.signal(signal.SIGCONT)
    assert stalled.settle("ack", held) == []
    assert "Traceback" not in server.child.stderr


def test_workers_drain_a_full_disk(serve, tmp_path):
    with disks.Ext4(tmp_path, 64 * 2**20) as disk:
        server = serve(path=disk.point / "data")
        try:
            stream = server.create("s", retentionHours=0)
            group, doomed = Group.add(stream), Group.add(stream, "doomed")
            for _ in range(8):
                stream.send(os.urandom(2**19))
            disks.fill_up(disk.point)
            eventually(lambda: stream.post(bytes(2**20)).status_code == 503)
            while messages := group.receive():
                assert group.settle("extend", messages) == group.settle("ack", messages) == []
            assert group.stats()["acked"] >= 8
            answer(doomed.admin("DELETE"))
            answer(stream.call("POST", "/cleanup"))
            eventually(lambda: stream.post(b"again").status_code == 202)
            assert bodies(group.receive()) == ["again"]
        finally:
            server.child.kill()


@pytest.mark.parametrize("ending", ["hang up", "cancel"])
def test_what_is_taken_as_the_client_goes_is_given_back(tmp_path, ending):
    app = stowq.streams.create_app(tmp_path, api_key=KEY)
    headers = {"X-API-Key": KEY}
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://test", headers=headers
    )
    scope = {"type": "http", "method": "POST", "query_string": b""}
    scope |= {"path": "/streams/s/groups/g/receive", "headers": [(b"x-api-key", KEY.encode())]}

    async def main():
        events, is_watched = asyncio.Queue(), asyncio.Event()
        events.put_nowait({"type": "http.request", "body": b'{"leaseSeconds": %d}' % LONG})

        async def receive():
            if events.empty():
                is_watched.set()
            return await events.get()

        async with app.running(), client:
            await client.post("/admin/streams", json={"streamId": "s"})
            await client.post("/admin/streams/s/groups", json={"name": "g"})
            await client.post("/streams/s/ingest", content=b"1")
            request = asyncio.create_task(app(scope, receive, asyncio.Queue().put))
            await is_watched.wait()
            with stowq.Queue(tmp_path / "streams" / "s") as queue:
                # The loop stands still until the claim is made, so the answer cannot be sent.
                eventually(lambda: queue.stats("g").in_flight)
                if ending == "cancel":
                    request.cancel()
                else:
                    events.put_nowait({"type": "http.disconnect"})
                await eventually_async(lambda: queue.stats("g").ready)
            return answer(await client.post(scope["path"]))

    assert [each["attempt"] for each in asyncio.run(main())] == [1]
