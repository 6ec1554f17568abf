"""Each layer on a full ext4 or btrfs disk: it drains, the space comes back, and work goes on."""

import os
import re

import pytest

from rig import disks

NO_SPACE = re.compile("DiskFull|no (space|room)|too full", re.IGNORECASE)


@pytest.fixture(params=["ext4", "btrfs"])
def point(request, tmp_path):
    kind, size = (disks.Ext4, 24) if request.param == "ext4" else (disks.Btrfs, 48)
    with kind(tmp_path, size << 20) as disk:
        yield disk.point


@pytest.fixture
def layer(point, new_layer):
    layer = new_layer(point / "store")
    # Few and large, so that filling the disk is quick.
    layer.message_bytes = disks.free_space(point) // 500
    return layer


def send_until_full(layer):
    for count in (50, 5, 1):
        while (error := layer.try_to_send(count)) is None:
            pass
        assert NO_SPACE.search(error), error


def assert_space_comes_back_and_work_flows(layer, point):
    wanted = layer.stored * layer.message_bytes // 2
    layer.eventually(lambda: disks.free_space(point) > wanted, "space to come back")
    layer.keep_again()
    layer.start_producer()
    layer.send(50)
    layer.assert_drains()
    layer.assert_whole()


def test_a_backlog_that_fills_the_disk_drains(layer, point):
    layer.start_producer()
    send_until_full(layer)
    layer.start_worker()
    layer.assert_drains()
    layer.retry_dead()
    layer.release_kept()
    assert_space_comes_back_and_work_flows(layer, point)


def test_an_outage_that_makes_dead_letters_of_a_full_disk_can_be_undone(layer, point, request):
    is_on_btrfs = request.node.callspec.params["point"] == "btrfs"
    layer.start_producer()
    send_until_full(layer)
    layer.begin_outage()
    worker = layer.start_worker()

    def says_that_the_rest_waits():
        # On btrfs one queue's reserve can go to another's, or to the file system's own records.
        return is_on_btrfs and "too full to record more failures" in worker.stderr

    dead = layer.wait_until_settled(unless=says_that_the_rest_waits)
    assert dead == len(layer.confirmed) or says_that_the_rest_waits()
    layer.stop()
    layer.end_outage()
    layer.start_worker()
    layer.retry_dead()
    layer.release_kept()
    assert_space_comes_back_and_work_flows(layer, point)


def test_it_drains_after_a_crash_on_a_disk_that_is_filled_again_at_each_step(layer, point):
    layer.start_producer()
    layer.send(200)
    ballast = disks.fill_up(point)
    send_until_full(layer)
    layer.kill()
    size = disks.fill_up(point).stat().st_size
    for step in (layer.start_worker, layer.assert_drains, layer.retry_dead, layer.release_kept):
        with layer.frozen():
            disks.fill_up(point)
        step()
    os.truncate(ballast, size)
    assert_space_comes_back_and_work_flows(layer, point)


def test_beside_a_program_that_keeps_filling_the_disk_it_needs_only_some_room(layer, point):
    """Such a program can take the reserves as they are spent, so the runbook has to stop it."""
    worker = layer.hold_back(150)
    with layer.frozen():
        ballast = disks.fill_up(point)
    layer.stowq_on_it("resume", "DIR")
    with disks.keeping_full(point):
        layer.wait_for(
            lambda: layer.has_tried_all() or NO_SPACE.search(worker.stderr),
            "the worker to finish or to complain",
        )
    os.truncate(ballast, ballast.stat().st_size - (4 << 20))
    layer.wait_until_settled()
    layer.retry_dead()
    layer.assert_whole()


def test_the_runbook_gives_up_a_backlog_with_no_byte_free(layer, point):
    layer.start_producer()
    layer.start_worker()
    layer.send(50)
    layer.assert_drains()
    layer.kill()
    layer.start_producer()
    layer.send(200)
    layer.kill()
    ballast = disks.fill_up(point)
    size = ballast.stat().st_size
    for command in [
        ("stats", "DIR"),
        ("pause", "DIR"),
        ("dead", "drop", "DIR", "--all", "--yes"),
        ("cancel", "DIR", "--all", "--yes"),
        ("resume", "DIR"),
    ]:
        disks.fill_up(point)
        layer.stowq_on_it(*command)
    disks.fill_up(point)
    layer.write_off_backlog()
    layer.start_worker()
    assert layer.wait_until_settled() == 0
    layer.release_kept()
    os.truncate(ballast, size)
    assert_space_comes_back_and_work_flows(layer, point)
