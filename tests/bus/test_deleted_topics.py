"""Deleting a topic in a directory: kills, power cuts, full disks and other processes."""

import os
import shutil
from itertools import count

import pytest

import stowq
from rig import directories, disks
from rig.shell import sh
from rig.sizes import FULL
from rig.stalls import stall
from rig.topics import kept, publish
from rig.tracing import Tracer
from rig.waiting import eventually

MIB = 2**20


def fill(path):
    with stowq.Bus(path) as bus:
        bus.topic("other").publish("stays")
        topic = bus.topic("t", partitions=2)
        topic.consumer("g").close()
        publish(topic, "abcd")


def assert_whole_or_gone(path):
    """Returns whether it is gone. Either way the bus then works, and has nothing left over."""
    with stowq.Bus(path) as bus:
        if is_gone := "t" not in bus.topics:
            assert os.listdir(path / "topics") == ["other"]
        topic = bus.topic("t")
        found = sorted(kept(topic)), topic.groups, topic.partitions
        assert found == (([], [], 1) if is_gone else (list("abcd"), ["g"], 2))
        topic.publish("e")
        assert kept(bus.topic("other")) == ["stays"]
    return is_gone


def delete_when_told(path):
    bus = stowq.Bus(path)
    input("open\n")
    bus.delete_topic("t")
    os._exit(0)


def kill_at(children, path, calls, step):
    """Whether there was such a step. strace counts each of `calls` by itself."""
    child = children.python(delete_when_told, path)
    child.expect("open")
    Tracer(children, child, calls, f"signal=KILL:when={step}", only_main_thread=True)
    child.tell()
    return child.wait() != 0


def steps():
    return count(1) if FULL else (2**n for n in count())


@pytest.mark.parametrize("calls", ["fsync", "/^rename", "/^unlink"])
def test_a_kill_leaves_it_whole_or_gone_and_then_no_write_is_confirmed(tmp_path, children, calls):
    outcomes = set()
    for step in steps():
        fill(path := tmp_path / str(step))
        with stowq.Bus(path) as bystander:
            old = bystander.topic("t")
            if not kill_at(children, path, calls, step):
                break
            outcomes.add(is_gone := assert_whole_or_gone(path))
            for partition in (0, 1) if is_gone else ():
                with pytest.raises(stowq.NotFound, match="has been deleted"):
                    old.publish("lost", partition=partition)
    assert outcomes == {False, True}


def test_repair_and_backup_do_not_bring_back_one_whose_deleter_was_killed(path, children):
    fill(path)
    assert kill_at(children, path, "/^rename", 2)  # The first is that of bus.json.
    assert (path / "topics/t/0").exists()
    assert {each["queue"] for each in sh("stats", path, "--json").json["groups"]} == {"other/0"}
    sh("backup", path, copy := path.with_name("copy"))
    sh("repair", path)
    assert os.listdir(path / "topics") == os.listdir(copy / "topics") == ["other"]
    assert assert_whole_or_gone(path) and assert_whole_or_gone(copy)


def test_a_power_cut_leaves_it_whole_or_gone(tmp_path, children):
    outcomes = set()
    with disks.Ext4(tmp_path, 32 * MIB) as disk:
        for step in steps():
            fill(path := disk.point / "bus")
            disks.settle(disk.point)
            was_killed = kill_at(children, path, "fsync", step)
            disk.cut_power()
            outcomes.add(is_gone := assert_whole_or_gone(path))
            shutil.rmtree(path)
            if not was_killed:
                assert is_gone
                break
    assert outcomes == {False, True}


def hold_open(path):
    topic = stowq.Bus(path).topic("t")
    topic.publish("a")
    input("open\n")
    with pytest.raises(stowq.NotFound, match="has been deleted"):
        topic.publish("b")


@pytest.mark.parametrize("kind", [disks.Ext4, disks.Btrfs])
def test_a_full_disk_gets_its_space_back_though_an_idle_process_has_it_open(
    tmp_path, children, kind
):
    with kind(tmp_path, 64 * MIB) as disk, stowq.Bus(disk.point / "bus") as bus:
        publish(bus.topic("t"), [os.urandom(MIB)] * 8)
        idle = children.python(hold_open, bus.path)
        idle.expect("open")
        disks.fill_up(disk.point)
        bus.delete_topic("t")
        eventually(lambda: disks.free_space(disk.point) > 7 * MIB)
        idle.tell()
        idle.finish()
        assert idle.stderr == ""
        assert bus.topics == os.listdir(disk.point / "bus/topics") == []
        assert not any("/topics/" in str(each) for each in directories.open_files(bus.path))


def test_a_stopped_process_holds_up_the_deletion_and_nothing_else(path, children, threads):
    fill(path)
    holder = stall(children, path / "topics/t/1")
    with stowq.Bus(path) as bus:
        deleting = threads.submit(bus.delete_topic, "t")
        eventually(lambda: not (path / "topics/t").exists())
        bus.topic("t").publish("new")
        assert not deleting.done()
        holder.kill()
        eventually(deleting.done)
        deleting.result()
        assert kept(bus.topic("t")) == ["new"]
    assert sorted(os.listdir(path / "topics")) == ["other", "t"]


def test_one_whose_folder_was_removed_or_that_the_settings_lack_can_be_deleted(path):
    fill(path)
    shutil.copytree(path / "topics/t", path / "topics/unlisted")
    shutil.rmtree(path / "topics/t")
    with stowq.Bus(path) as bus:
        bus.delete_topic("t")
        bus.delete_topic("unlisted")
    assert os.listdir(path / "run/groups") == []
    assert assert_whole_or_gone(path)


def churn(path):
    with stowq.Bus(path, durability="process") as bus:
        for _ in range(15):
            with pytest.raises(stowq.NotFound, match=r"has been deleted|no topic"):
                topic = bus.topic("t", partitions=2)
                with topic.consumer("g") as consumer:
                    topic.publish("a")
                    consumer.recv(0)
                    bus.delete_topic("t")
                topic.publish("b")


def test_processes_that_make_use_and_delete_it_at_once_leave_nothing(path, children):
    stowq.Bus(path).close()
    for child in [children.python(churn, path) for _ in range(3)]:
        child.finish()
        assert all("has been deleted" in line for line in child.stderr.splitlines())
    with stowq.Bus(path) as bus:
        assert bus.topics == os.listdir(path / "topics") == []


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bus"


def test_topics_that_another_process_deletes_do_not_pile_up(tmp_path):
    with stowq.Bus(tmp_path) as bus, stowq.Bus(tmp_path) as other:
        for number in range(5):
            bus.topic(f"day-{number}").publish("event")
            other.delete_topic(f"day-{number}")
        bus.topic("today")
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        assert [link for link in links if link.startswith(f"{tmp_path}/topics/.delet")] == []
