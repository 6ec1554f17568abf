"""What only stowq.pure has to show: its calls, its refusals and its own failures."""

import errno
import inspect
import os
import threading

import pytest

import stowq
import stowq.pure
from rig.directories import open_files, size
from rig.implementations import damage, deliveries
from rig.queues import counts, drain, take, values_of
from rig.waiting import eventually
from stowq.pure import Queue


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind) for each in found if not each.name.startswith(("_", "self"))]


def test_it_has_every_name_and_the_same_parameters(path):
    with stowq.Queue(path) as rust, Queue(path.with_name("pure")) as pure:
        twins = []
        for queue in (rust, pure):
            queue.enqueue_many([1, 2])
            reader = queue.reader()
            twins.append([queue, reader, take(reader), reader.recv_many(1), queue.replay()])
        assert parameters(Queue) == parameters(stowq.Queue)
        for theirs, ours in zip(*twins, strict=True):
            assert public(theirs) <= public(ours)
            for name in public(theirs) - {"index", "count"}:
                if inspect.ismethod(method := getattr(ours, name)) and method.__name__ == name:
                    assert parameters(method) == parameters(getattr(theirs, name)), name


def test_what_it_leaves_out_is_unsupported(path):
    for limit in ({"max_items": 1}, {"max_bytes": "1MB"}, {"max_age": 1}, {"max_dead": 1}):
        with pytest.raises(stowq.Unsupported, match=next(iter(limit))):
            Queue(path, **limit)
    with Queue(path) as queue:
        queue.enqueue(1)
        reader = queue.reader()
        for call in (
            lambda: queue.reader(lease=1),
            lambda: queue.replay(follow=True),
            lambda: queue.seek("latest"),
            lambda: queue.configure(keep=1),
            lambda: queue.enqueue_async(1),
            lambda: reader.recv_many(2, linger=1),
            lambda: take(reader).extend(1),
            queue.retry_dead,
            reader.fileno,
            reader.__aenter__,
        ):
            with pytest.raises(stowq.Unsupported, match=r"use stowq\.Queue"):
                call()


def test_it_breaks_no_limit_that_is_stored(path):
    with stowq.Queue(path, max_items=1, max_age=3600) as queue:
        queue.enqueue(b"one")
    with Queue(path) as queue:
        with pytest.raises(stowq.Unsupported, match="max_items"):
            queue.enqueue(b"two")
        with pytest.raises(stowq.Unsupported, match="max_age"):
            queue.reader()
        assert values_of(queue.replay()) == [b"one"]


def test_wrong_input_is_refused_and_stores_nothing(path):
    with Queue(path, max_item_bytes=10) as queue:
        for name, wrong in [("key", 1), ("headers", {"n": 1}), ("delay", -1), ("dedup_id", "")]:
            with pytest.raises((TypeError, ValueError), match=name):
                queue.enqueue(1, **{name: wrong})
        with pytest.raises(stowq.TooLarge):
            queue.enqueue_many([b"fits", bytes(11)])
        with pytest.raises(ValueError, match="group"):
            queue.reader("a/b")
        with pytest.raises(ValueError, match="group"):
            queue.reader("a\\b")
        assert (counts(queue), queue.groups) == ({}, [])
    with pytest.raises(ValueError, match="configure"):
        Queue(path, max_item_bytes=11)
    with pytest.raises(ValueError, match="other files"):
        Queue(path.parent)
    with pytest.raises(stowq.NotFound):
        Queue(path / "missing", create=False)


def test_close_releases_messages_ends_waits_and_lets_go_of_the_files(path):
    with Queue(path) as queue:
        queue.enqueue(1)
        held, rest = take(queue.reader()), []
        waiting = threading.Thread(target=rest.extend, args=[queue.reader()])
        waiting.start()
    waiting.join()
    assert (rest, open_files(path)) == ([], [])
    for call in (held.ack, queue.commit, queue.stats, lambda: queue.enqueue(b"")):
        with pytest.raises(stowq.Closed):
            call()
    assert deliveries(Queue(path).reader()) == [(1, 1)]


def test_space_comes_back_with_no_call_but_ack(path):
    with Queue(path, durability="process") as queue:
        queue.enqueue_many([bytes(10_000)] * 100)
        drain(queue.reader())
        eventually(lambda: size(path) < 10_000)


def test_syncs_come_when_the_durability_says(path, monkeypatch):
    synced, fdatasync = [], os.fdatasync

    def note(fd):
        fdatasync(fd)
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            synced.append(file.read())

    monkeypatch.setattr(os, "fdatasync", note)
    with Queue(path) as queue:
        queue.enqueue(b"at once")
        assert any(b"at once" in data for data in synced)
    with Queue(path, durability="process") as queue:
        queue.enqueue(b"by itself")
        eventually(lambda: any(b"by itself" in data for data in synced))


def test_a_write_that_fails_half_way_never_appears(path, monkeypatch):
    def fill_the_disk(fd, data, offset):
        os.pwrite(fd, data[:-1], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    with Queue(path) as queue:
        queue.enqueue(b"before")
        reader = queue.reader()
        with monkeypatch.context() as patch:
            patch.setattr("stowq.pure._journal.write_at", fill_the_disk)
            for call in (lambda: queue.enqueue(bytes(5000)), reader.recv):
                with pytest.raises(stowq.DiskFull):
                    call()
        queue.enqueue(b"after")
        assert deliveries(reader) == [(b"before", 1), (b"after", 1)]
    assert damage(path) == []


def test_a_failed_sync_is_never_retried(path, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    with Queue(path) as queue:
        queue.enqueue(b"confirmed")
        with monkeypatch.context() as patch, pytest.raises(stowq.Poisoned):
            patch.setattr(os, "fdatasync", fail)
            queue.enqueue(b"perhaps")
        with pytest.raises(stowq.Poisoned):
            queue.enqueue(b"never")
    with Queue(path) as queue:
        assert values_of(queue.replay()) == [b"confirmed", b"perhaps"]


def test_a_forked_child_is_refused_and_exit_commits(path, children):
    script = """
        import os, sys, stowq.pure
        queue = stowq.pure.Queue(sys.argv[1])
        queue.append("once")
        if os.fork() == 0:
            try:
                queue.enqueue("child")
            except stowq.Unsupported:
                print("refused")
        else:
            os.wait()
    """
    assert children.python(script, path).finish() == ["refused"]
    with stowq.Queue(path) as queue:
        assert values_of(queue.replay()) == ["once"]


@pytest.mark.parametrize("module", ["crc32c", "pyroaring", "zstandard"])
def test_a_missing_extra_names_the_install_command(children, module):
    child = children.python(f"import sys; sys.modules[{module!r}] = None; import stowq.pure")
    assert child.wait() != 0
    assert "the 'pure' extra: pip install " in child.stderr
