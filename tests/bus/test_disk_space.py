"""A bus in a directory gives space back, and works with none."""

import os
import shutil
from pathlib import Path

import pytest

import stowq
from rig import directories, disks, users
from rig.topics import kept, receive_values
from rig.waiting import eventually
from stowq import Retention

MIB = 2**20
BLOB = os.urandom(MIB // 16)

NEWEST_TEN = pytest.mark.parametrize(
    "limit",
    [
        {"capacity": 10, "overflow": "drop_oldest"},
        {"retention": Retention(count=10)},
        {"retention": Retention(count=10, age=3600)},
    ],
    ids=["drop_oldest", "count", "count and age"],
)


def flood(topic):
    for _ in range(48):
        topic.publish_many([BLOB] * 10)


@NEWEST_TEN
@pytest.mark.parametrize("groups", [[], ["idle"]])
def test_the_space_of_what_a_count_drops_comes_back(tmp_path, limit, groups):
    with stowq.Bus(tmp_path, durability="process") as bus:
        topic = bus.topic("t", **limit)
        for group in groups:
            topic.add_group(group)
        flood(topic)
        eventually(lambda: directories.size(tmp_path / "topics/t/0") < 8 * MIB, timeout=10)
        assert kept(topic) == [BLOB] * 10


@pytest.mark.parametrize("groups", [[], ["idle"]])
def test_the_space_of_what_an_age_drops_comes_back_even_if_it_is_lifted(tmp_path, groups):
    with stowq.Bus(tmp_path, durability="process") as bus:
        topic = bus.topic("t")
        for group in groups:
            topic.add_group(group)
        flood(topic)
        topic.configure(retention=Retention(age=0.05))
        eventually(lambda: topic.stats().count == 0)
        topic.configure(retention=None)
        eventually(lambda: directories.size(tmp_path / "topics/t/0") < 4 * MIB, timeout=10)


def test_a_topic_that_was_stored_with_no_count_to_keep_is_trimmed_when_it_is_opened(tmp_path):
    with stowq.Bus(tmp_path) as bus:
        bus.topic("t", capacity=10, overflow="drop_oldest").add_group("g")
    with stowq.Queue(tmp_path / "topics/t/0", durability="process") as partition:
        partition.configure(_keep_items=None)  # as 0.1 left it
        for _ in range(48):
            partition.enqueue_many([BLOB] * 10)
    with stowq.Bus(tmp_path) as bus:
        assert bus.topic("t").stats().count == 10
        for _ in range(2):  # The file that is being written goes once it has no newest event.
            bus.topic("t").publish_many(range(10))
        eventually(lambda: directories.size(tmp_path / "topics/t/0") < 8 * MIB, timeout=10)


@pytest.mark.parametrize(
    "options",
    [
        {"retention": Retention(count=5000, age=10**8), "capacity": 50, "overflow": "reject"},
        {"retention": Retention(count=50), "max_dead": 7},
        {"capacity": 50, "overflow": "drop_oldest"},
    ],
)
def test_a_topic_that_restored_settings_lack_keeps_its_partitions_and_limits(tmp_path, options):
    with stowq.Bus(tmp_path) as bus:
        backup = (tmp_path / "bus.json").read_bytes()
        topic = bus.topic("t", partitions=3, **options)
        topic.publish("a", partition=2)
        before = topic.options
    (tmp_path / "bus.json").write_bytes(backup)
    with stowq.Bus(tmp_path) as bus:
        assert (bus.topic("t").options, kept(bus.topic("t"))) == (before, ["a"])


def test_the_copy_of_the_settings_follows_them_and_is_made_if_it_is_missing(tmp_path):
    marker, copy = tmp_path / "bus.json", tmp_path / "bus.json.copy"
    with stowq.Bus(tmp_path) as bus:
        bus.topic("t").configure(capacity=77)
    assert b"77" in copy.read_bytes() == marker.read_bytes()
    copy.unlink()
    stowq.Bus(tmp_path).close()
    assert copy.read_bytes() == marker.read_bytes()


@pytest.mark.parametrize("wrong", ['"partitions": 2.0', '"partitons": 2', '"retention": 2'])
def test_senseless_settings_are_damage_and_do_not_replace_their_copy(tmp_path, wrong):
    with stowq.Bus(tmp_path) as bus:
        bus.topic("t", partitions=2)
    sound = (tmp_path / "bus.json").read_text()
    (tmp_path / "bus.json").write_text(sound.replace('"partitions": 2', wrong))
    with pytest.raises(stowq.Corrupt, match=r"bus\.json.*stowq repair"):
        stowq.Bus(tmp_path)
    assert (tmp_path / "bus.json.copy").read_text() == sound


def work_with_no_byte_free(point):
    """In a child, since a full copy-on-write disk can kill a process."""
    point = Path(point)
    with stowq.Bus(point / "bus") as bus:
        topic = bus.topic("t", partitions=2)
        topic.add_group("unwanted")
        for _ in range(8):
            topic.publish_many([BLOB] * 12)
    shutil.rmtree(point / "bus/run")  # as a power cut may leave it

    def without_space(step, *args, **options):
        disks.fill_up(point)
        return step(*args, **options)

    with without_space(stowq.Bus, point / "bus") as bus:
        topic = without_space(bus.topic, "t")
        members = [without_space(topic.consumer, "new") for _ in range(2)]
        eventually(lambda: [member.assignment for member in members] == [[0], [1]])
        for member in members:
            assert without_space(receive_values, member, 48) == [BLOB] * 48
            member.commit()
        without_space(topic.remove_group, "unwanted")
        assert topic.stats().lag == {"new": 0}
        without_space(topic.configure, retention=Retention(age=0.1))
        eventually(lambda: disks.free_space(point) > 3 * MIB)
        topic.publish("again", partition=0)
    print("done")


@pytest.mark.parametrize("kind", [disks.Ext4, disks.Btrfs])
def test_with_no_byte_free_a_bus_opens_is_joined_drained_and_cut_down(tmp_path, children, kind):
    with kind(tmp_path, 64 * MIB) as disk:
        assert children.python(work_with_no_byte_free, disk.point).finish(120) == ["done"]


def use(path, group):
    with stowq.Bus(path) as bus:
        topic = bus.topic("t", partitions=2)
        bus.topic(f"of-{os.getuid()}").configure(capacity=5)
        with topic.consumer(group) as consumer:
            topic.publish_many(range(2))
            eventually(lambda: consumer.assignment)
            print("joined")
            input()


def leave_rights_to_the_umask(path):
    with stowq.Bus(path) as bus:
        bus.topic("t", partitions=2).consumer("g").close()
    for each in path.rglob("*"):
        each.chmod(0o2755 if each.is_dir() else 0o644)


@pytest.mark.parametrize("is_old", [False, True])
def test_every_user_who_may_write_the_bus_can_join_and_configure_it(children, is_old):
    with users.folder() as folder:
        (folder / "bus").mkdir()
        os.chmod(folder / "bus", 0o2770)
        if is_old:
            leave_rights_to_the_umask(folder / "bus")
        root = children.python(use, folder / "bus", "g")
        root.expect("joined")
        colleague = users.COLLEAGUE.children(children).python(use, folder / "bus", "g")
        colleague.expect("joined")
        root.kill()
        owner = users.OWNER.children(children).python(use, folder / "bus", "g")
        owner.expect("joined")
        for child in (owner, colleague):
            child.tell()
            child.finish()
        assert [file for file in folder.rglob("*") if file.stat().st_mode & 0o007] == []


def test_a_compacted_topic_that_its_keys_fill_says_so_and_goes_on_under_a_higher_cap(tmp_path):
    with stowq.Bus(tmp_path) as bus:
        topic = bus.topic("prices", compact=True, max_bytes="1MB", overflow="reject")
        with pytest.raises(stowq.Full, match=r"each key's newest message.*raise the limit"):
            for count in range(1000):
                topic.publish(bytes(2000), key=str(count))
        topic.configure(max_bytes="2MB")
        for _ in range(3000):
            topic.publish(bytes(2000), key="0")
        assert len(topic.latest()) == count > 100
