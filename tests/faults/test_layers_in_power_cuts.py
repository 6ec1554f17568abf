"""Each layer through real power cuts, which leave only what had reached the device."""

import pytest

from rig import disks


@pytest.fixture
def disk(tmp_path, scaled):
    with disks.Ext4(tmp_path, scaled(32, 128) << 20) as mounted:
        yield mounted


@pytest.fixture
def layer(disk, new_layer):
    return new_layer(disk.point / "new" / "store")


def cut_power(layer, disk):
    layer.kill()
    disk.cut_power()


def test_nothing_confirmed_is_lost_from_the_first_message_on(layer, disk, scaled):
    layer.start_producer()
    layer.send(1)
    cut_power(layer, disk)
    for _ in range(scaled(2, 20)):
        layer.start_producer()
        layer.send(300)
        goal = len(layer.done) + 100
        layer.start_worker()
        layer.wait_for(lambda goal=goal: len(layer.done) >= goal, "some messages to be done")
        layer.send(100)
        cut_power(layer, disk)
    layer.start_producer()
    layer.start_worker()
    layer.send(100)
    layer.wait_until_settled()
    layer.retry_dead()
    layer.assert_whole()


def test_it_drains_after_a_power_cut_on_a_full_disk(layer, disk):
    layer.message_bytes = 20_000
    layer.start_producer()
    layer.send(300)
    disks.fill_up(disk.point)
    layer.start_worker()
    layer.wait_for(lambda: len(layer.done) >= 100, "some messages to be done")
    cut_power(layer, disk)
    disks.fill_up(disk.point)
    layer.start_worker()
    layer.wait_until_settled()
    layer.retry_dead()
    layer.assert_whole()
