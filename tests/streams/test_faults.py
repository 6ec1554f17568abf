"""202 means on disk: through kills, power cuts and a full disk. STOWQ_FULL=1 runs them longer."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import stowq
from rig.disks import Ext4, fill_up, tmpfs
from rig.processes import Children
from rig.sizes import FULL
from rig.waiting import DEADLINE, eventually
from streams.servers import Server, Stream, answer, refusal

CLIENTS = 3


class Load:
    """Clients that post numbered bodies to whichever server is current, and note each 202."""

    def __init__(self, server, stream_ids):
        self.server = server
        self.sent = set()
        self.confirmed = {(name, n): [] for name in stream_ids for n in range(CLIENTS)}
        self._stop = threading.Event()

    @property
    def count(self):
        return sum(map(len, self.confirmed.values()))

    def wait_for_more(self, count):
        goal = self.count + count
        eventually(lambda: self.count >= goal, what="more requests to be confirmed")

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(len(self.confirmed)) as threads:
            clients = [threads.submit(self._post, *client) for client in self.confirmed]
            try:
                yield self
            finally:
                self._stop.set()
        for client in clients:
            client.result()

    def _post(self, stream_id, client):
        noise, numbers = random.Random(client), itertools.count()
        while not self._stop.is_set():
            if (server := self.server) is None:
                self._stop.wait(0.01)
                continue
            size = noise.choice([0, 100, 100, 3000, 70_000])
            body = f"{stream_id} {client} {next(numbers)} ".encode() + noise.randbytes(size)
            self.sent.add(body)
            try:
                answer(Stream(server, stream_id).post(body), 202)
            except httpx.TransportError:
                continue
            self.confirmed[stream_id, client].append(body)

    def kill(self):
        # Not before the kill, so that requests are under way when it comes.
        self.server.child.signal(9)
        server, self.server = self.server, None
        server.child.wait()


@pytest.mark.timeout(1800)
def test_every_202_arrives_through_kills_and_a_failing_receiver(serve, new_receiver):
    dice, kills = random.Random(7), 100 if FULL else 4
    outcomes = [200] * 17 + [500, 429, None]
    receivers = {name: new_receiver(lambda d: dice.choice(outcomes)) for name in ("any", "ordered")}
    server = serve()
    for name, receiver in receivers.items():
        stream = server.create(name, orderingRequired=name == "ordered")
        stream.relay(receiver, retryAttempts=1000, retryBackoffMs=1)
    with Load(server, receivers).running() as load:
        for _ in range(kills):
            load.wait_for_more(dice.randrange(50, 400))
            load.kill()
            load.server = serve()
    for name, receiver in receivers.items():
        stream = Stream(load.server, name)
        stream.wait_for(ready=0, delayed=0, inFlight=0, dead=0)
        assert set(receiver.accepted) <= load.sent
        for client in range(CLIENTS):
            assert set(load.confirmed[name, client]) <= set(receiver.accepted)
    with stowq.Queue(server.path / "streams" / "ordered") as queue:
        stored = [record.value for record in queue.replay()]
    # A repeat may follow its original directly, and nowhere else.
    assert [body for body, _ in itertools.groupby(receivers["ordered"].bodies)] == stored
    for client in range(CLIENTS):
        confirmed = load.confirmed["ordered", client]
        wanted = set(confirmed)
        assert [body for body in stored if body in wanted] == confirmed
    failed = sum(len(each.deliveries) - len(each.accepted) for each in receivers.values())
    assert failed
    print(f"\n{kills} kills, {failed:,} failed attempts: all {load.count:,} confirmed arrived")


@pytest.mark.timeout(1800)
def test_every_202_and_every_setting_outlives_a_power_cut(tmp_path):
    confirmed, cuts = set(), 10 if FULL else 1
    with Ext4(tmp_path, (256 if FULL else 64) << 20) as disk:
        for cut in range(cuts + 1):
            with Children() as children:
                server = Server(children, disk.point / "new" / "data")
                names = [each["streamId"] for each in answer(server.admin.get("/admin/streams"))]
                assert names == [f"s{earlier:02}" for earlier in range(cut)]
                stored = set()
                for name in names:
                    with stowq.Queue(server.path / "streams" / name, create=False) as queue:
                        stored |= {record.value for record in queue.replay()}
                assert confirmed <= stored
                if cut == cuts:
                    break
                with Load(server, [server.create(f"s{cut:02}").id]).running() as load:
                    load.wait_for_more(150)
                    load.kill()
            confirmed.update(*load.confirmed.values())
            disk.cut_power()
    print(f"\n{cuts} power cuts: all {len(confirmed):,} confirmed were stored")


def post_until_refused(stream):
    """The bodies that were confirmed, and the response that refused one."""
    confirmed = []
    for number in range(1000):
        body = b"%08d" % number * 8000
        if (response := stream.post(body)).status_code != 202:
            return confirmed, response
        confirmed.append(body)
    raise AssertionError("the disk never filled up")


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(request, tmp_path):
    if request.param == "tmpfs":
        with tmpfs(tmp_path / "disk", "32m") as point:
            yield point
    else:
        with Ext4(tmp_path, 32 << 20) as disk:
            yield disk.point


def test_a_full_disk_is_503_until_there_is_room(small_disk, serve, new_receiver):
    receiver, server = new_receiver().hang(), serve(path=small_disk / "data")
    stream, spare = server.create("s"), server.create("spare")
    stream.relay(receiver)
    stream.send(b"before")
    ballast = fill_up(small_disk)
    confirmed, response = post_until_refused(stream)
    assert refusal(response, 503)
    assert response.headers["retry-after"] == "1"
    assert "full" in refusal(server.stranger.get("/health/ready"), 503)
    refusal(server.admin.post("/admin/streams", json={"streamId": "new"}), 503)
    answer(server.stranger.get("/health"))
    receiver.let_go.set()
    stream.wait_for(relayed=len(confirmed) + 1)
    answer(spare.call("DELETE"))

    ballast.unlink()
    eventually(lambda: server.stranger.get("/health/ready").status_code == 200)
    stream.send(b"after")
    server.create("new").send(b"1")
    stream.wait_for(relayed=len(confirmed) + 2)
    assert sorted(receiver.bodies) == [*confirmed, b"after", b"before"]
    assert "Traceback" not in server.child.stderr


def test_a_server_starts_and_relays_on_a_full_disk(small_disk, serve, new_receiver):
    receiver, first = new_receiver().hang(), serve(path=small_disk / "data")
    stream = first.create("s")
    stream.relay(receiver, timeoutMs=DEADLINE * 1000)
    stream.send(b"before")
    receiver.wait_for(1)
    first.child.kill()
    fill_up(small_disk)
    receiver.let_go.set()
    Stream(serve(path=first.path), "s").wait_for(relayed=1)
