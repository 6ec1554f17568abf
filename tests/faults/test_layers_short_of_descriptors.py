"""Each layer in processes that can open few files, or for a while none."""

import resource
from contextlib import contextmanager

import pytest

from rig import needs


@pytest.fixture
def layer(tmp_path, new_layer):
    return new_layer(tmp_path / "store")


def with_descriptors(count):
    return lambda *command: (needs.program("prlimit"), f"--nofile={count}", *command)


@contextmanager
def no_new_descriptors(pids):
    """Meanwhile these processes keep the descriptors that they have, and can open no other."""
    limits = {pid: resource.prlimit(pid, resource.RLIMIT_NOFILE) for pid in pids}
    for pid, (_, hard) in limits.items():
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard))
    yield
    for pid, limit in limits.items():
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)


def test_a_worker_under_a_small_limit_drains_or_says_at_its_start_what_it_needs(layer):
    layer.message_bytes = 20_000
    layer.operator = with_descriptors(64)
    layer.start_producer(with_descriptors(128))
    layer.send(200)
    layer.kill()
    worker = layer.start_worker(with_descriptors(64))
    layer.eventually(lambda: layer.done or "ulimit -n" in worker.stderr, "work or a complaint")
    if not layer.done:
        layer.kill()
        assert not layer.done + layer.failed
        layer.start_worker(with_descriptors(128))
    layer.assert_recovers()


def test_work_goes_on_after_a_time_with_no_descriptor_to_spare(layer):
    layer.message_bytes = 10_000
    worker = layer.hold_back(200)

    def has_met_it():
        return layer.has_tried_all() or "Too many open files" in worker.stderr

    with no_new_descriptors(layer.pids):
        layer.stowq_on_it("resume", "DIR")
        while (error := layer.try_to_send(50)) is None:
            pass
        assert "Too many open files" in error
        layer.wait_for(has_met_it, "the worker to finish or to complain")
    layer.send(50)
    layer.assert_recovers()
