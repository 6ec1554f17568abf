"""Names that a file system cannot hold, or cannot tell apart, work or are refused."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import stowq
from rig import caseless as rig_caseless
from rig.shell import sh
from stowq.contrib._broker.directory import BrokerDirectory
from streams.servers import Server

UNFIT_FOR_WINDOWS = ["CON", "nul", "Com1", "aux.log", "t."]


@pytest.fixture
def caseless(tmp_path, children, monkeypatch):
    monkeypatch.setenv("STOWQ_TRUST_FILESYSTEM", "1")
    with rig_caseless.folder(tmp_path, children) as folder:
        yield folder


def to_topic(path, name):
    with stowq.Bus(path) as bus:
        return bus.topic(name).publish(name).offset


def to_task_queue(path, name):
    with stowq.Tasks(path) as app:
        app.task(name="any", queue=name)(lambda: None).enqueue()
        return app.stats().queues[name].queued - 1


def to_broker_queue(path, name):
    with closing(BrokerDirectory(path, "celery")) as directory:
        return directory.queue(name).enqueue(b"")


# Each stores a message under a name, and returns how many that name had before.
each_store = pytest.mark.parametrize("store", [to_task_queue, to_broker_queue])


@each_store
def test_another_spelling_is_refused_where_case_is_ignored(caseless, store):
    assert store(caseless, "Orders") == 0
    with pytest.raises(ValueError, match=r"'orders' cannot name .* takes it for 'Orders'"):
        store(caseless, "orders")
    assert store(caseless, "Orders") == 1


@pytest.mark.parametrize("store", [to_topic, to_task_queue, to_broker_queue])
def test_one_of_two_spellings_wins_a_race(caseless, store):
    store(caseless, "first")
    both = threading.Barrier(2)

    def wins(name):
        both.wait()
        try:
            return store(caseless, name) == 0
        except ValueError as error:
            assert "case" in str(error)
            return None

    with ThreadPoolExecutor(2) as pool:
        for letter in "abc":
            assert set(pool.map(wins, [letter, letter.upper()])) == {True, None}


def test_a_topic_does_not_adopt_the_partitions_of_another_spelling(caseless):
    to_topic(caseless, "first")
    stowq.Queue(caseless / "topics" / "Orders" / "0").close()
    with pytest.raises(ValueError, match="takes it for 'Orders'"):
        to_topic(caseless, "orders")


def test_a_deleted_topic_frees_every_spelling(caseless):
    to_topic(caseless, "Orders")
    with stowq.Bus(caseless) as bus:
        with pytest.raises(stowq.NotFound):
            bus.delete_topic("orders")
        bus.delete_topic("Orders")
    assert to_topic(caseless, "orders") == 0


def test_a_stream_does_not_adopt_the_queue_of_another_spelling(caseless, children):
    server = Server(children, caseless)
    stowq.Queue(caseless / "streams" / "Hooks").close()
    reply = server.admin.post("/admin/streams", json={"streamId": "hooks"})
    assert reply.status_code == 409
    assert "takes it for 'Hooks'" in reply.json()["error"]
    server.create("Hooks")


def test_any_name_of_a_group_works(caseless):
    names = ["Billing", "billing", "billing.", *UNFIT_FOR_WINDOWS]
    with stowq.Bus(caseless) as bus:
        topic = bus.topic("t")
        consumers = [topic.consumer(name) for name in names]
        topic.publish("for all")
        assert [each.recv(timeout=30).value for each in consumers] == ["for all"] * len(names)


def test_any_text_names_a_brokers_queue_on_every_system(caseless):
    accents = ["\u00e9", "e\u0301", "\u00c9"]
    names = [*UNFIT_FOR_WINDOWS, "t", "t ", *(f"t{each}u" for each in ':*?"<>|\\'), *accents]
    with closing(BrokerDirectory(caseless, "celery")) as directory:
        assert [directory.queue(name).enqueue(b"") for name in names] == [0] * len(names)
    folders = os.listdir(caseless / "queues")
    assert len(folders) == len(names)
    assert all(map(str.isascii, folders))
    assert {"%43ON", "%61ux.log", "t%2E", "t%3Au"} < set(folders)


@pytest.mark.linux
@each_store
def test_linux_keeps_them_all_apart(tmp_path, store):
    names = ["Orders", "orders", "CON", "con"]
    assert [store(tmp_path, name) for name in names * 2] == [0] * 4 + [1] * 4
    sh("verify", tmp_path)


@pytest.mark.linux
@pytest.mark.parametrize("name", UNFIT_FOR_WINDOWS)
def test_linux_takes_a_topic_that_windows_refuses(tmp_path, name):
    assert [to_topic(tmp_path, name), to_topic(tmp_path, name)] == [0, 1]


@pytest.mark.linux
@each_store
def test_a_copy_that_has_merged_two_names_is_refused(tmp_path, caseless, store):
    store(original := tmp_path / "original", "Orders")
    store(original, "orders")
    shutil.copytree(original, caseless, dirs_exist_ok=True, copy_function=shutil.copyfile)
    with pytest.raises(stowq.Unsupported, match="'Orders', 'orders', whose files are mixed"):
        store(caseless, "Orders")
    assert "whose files are mixed" in sh("stats", caseless, status=1).err


@pytest.mark.linux
def test_a_copy_opens_once_one_of_the_two_is_gone(tmp_path, caseless):
    to_task_queue(original := tmp_path / "original", "Orders")
    to_task_queue(original, "orders")
    shutil.rmtree(original / "queues" / "orders")
    sh("stats", original)
    shutil.copytree(original, caseless, dirs_exist_ok=True, copy_function=shutil.copyfile)
    assert to_task_queue(caseless, "Orders") == 1


@pytest.mark.windows
@pytest.mark.parametrize("name", UNFIT_FOR_WINDOWS)
def test_windows_refuses_a_topic(tmp_path, name):
    with pytest.raises(ValueError, match="cannot name a topic on Windows"):
        to_topic(tmp_path, name)
    assert to_topic(tmp_path, "console") == 0


@pytest.mark.windows
def test_windows_refuses_a_task_queue(tmp_path):
    with pytest.raises(ValueError, match="where NUL is a device"):
        to_task_queue(tmp_path, "nul")


@pytest.mark.windows
def test_windows_refuses_a_stream(tmp_path, children):
    reply = Server(children, tmp_path).admin.post("/admin/streams", json={"streamId": "con.1"})
    assert reply.status_code == 409
    assert "where CON is a device" in reply.json()["error"]


@pytest.mark.windows
@pytest.mark.parametrize("name", ["CON", "t.", "T"])
def test_windows_refuses_a_bus_that_has_such_a_topic(tmp_path, name):
    to_topic(tmp_path, "t")
    stored = json.loads((marker := tmp_path / "bus.json").read_bytes())
    stored["topics"][name] = stored["topics"]["t"]
    marker.write_text(json.dumps(stored))
    with pytest.raises(stowq.Unsupported, match=repr(name)):
        stowq.Bus(tmp_path)
