import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import stowq
from rig import disks
from rig.waiting import DEADLINE, eventually
from stowq.contrib._broker.directory import BrokerDirectory


def values_in(path):
    return closing(BrokerDirectory(path, "dramatiq").values)


@pytest.fixture
def values(tmp_path):
    with values_in(tmp_path) as opened:
        yield opened


def increment(stored):
    stored.set("count", b"%d" % (count := int(stored.get("count") or 0) + 1))
    return count


def count_in_threads(path):
    with values_in(path) as values, ThreadPoolExecutor(4) as pool:
        print(*pool.map(values.change, [increment] * 100), sep="\n")


def test_changes_are_atomic_among_threads_and_processes(tmp_path, children):
    counters = [children.python(count_in_threads, tmp_path) for _ in range(3)]
    assert sorted(int(line) for each in counters for line in each.finish()) == [*range(1, 301)]


def test_a_change_that_fails_stores_nothing_and_harms_none_that_shares_its_commit(values):
    def failing(stored):
        stored.set("half", b"done")
        stored.flush()
        raise KeyError("wrong")

    is_inside = threading.Event()

    def gathering(stored):
        is_inside.set()
        eventually(lambda: len(values._waiting) == 4)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(values.change, gathering)
        assert is_inside.wait(DEADLINE)
        first, bad, last = (pool.submit(values.change, f) for f in (increment, failing, increment))
    assert {first.result(), last.result()} == {1, 2}
    assert isinstance(bad.exception(), KeyError)
    assert values.under("") == {"count": b"2"}


def test_a_write_wakes_those_who_watch_its_key_through_another_handle(tmp_path, values):
    woken = threading.Event()
    with values.watch(["key"], woken.set), values_in(tmp_path) as other:
        other.set("key", b"value")
        assert woken.wait(DEADLINE)
    assert values.wait(["other", "key"], 0) == {"key": b"value"}


def test_what_has_expired_gives_its_space_back(tmp_path, values):
    values.change(lambda stored: [stored.set(f"old {n}", bytes(2000), 0) for n in range(2500)])
    values.close()
    assert (file := tmp_path / "values.sqlite3").stat().st_size > 4_000_000
    with values_in(tmp_path) as later:
        later.set("new", b"kept", time.time())
        later.set("newer", b"kept")
        assert later.under("") == {"new": b"kept", "newer": b"kept"}
    assert file.stat().st_size < 400_000


def test_results_are_stored_on_a_full_disk_until_the_reserve_is_spent(tmp_path):
    with disks.tmpfs(tmp_path / "disk", 16 << 20) as point, values_in(point / "broker") as values:
        values.set("first", b"kept")
        ballast = disks.fill_up(point)
        values.set("second", os.urandom(20_000))
        with pytest.raises(stowq.DiskFull):
            values.set("third", bytes(8 << 20))
        ballast.unlink()
        values.set("third", b"kept")
        assert values.under("").keys() == {"first", "second", "third"}


def test_any_text_names_a_queue_of_its_own_inside_the_directory(tmp_path):
    names = ["a/b", "a%2Fb", "..", ".", "../up", "nul\0", "é", "x" * 300, "x" * 301, "\udc80"]
    with closing(BrokerDirectory(tmp_path, "celery")) as directory:
        assert [directory.queue(name).enqueue(b"") for name in names] == [0] * len(names)
    assert len(os.listdir(tmp_path / "queues")) == len(names)


def test_one_framework_refuses_the_directory_of_another(tmp_path):
    BrokerDirectory(tmp_path, "celery")
    with pytest.raises(ValueError, match="is celery's"):
        BrokerDirectory(tmp_path, "dramatiq")
    with pytest.raises(ValueError, match="holds a broker"), stowq.Tasks(tmp_path) as app:
        app.task(name="any")(lambda: None).enqueue()
