import stowq
from rig.mishaps import bury
from rig.queues import counts, drain, take
from rig.shell import on_terminal, sh


def test_cancel_says_how_much_and_needs_consent(queue, path):
    positions = queue.enqueue_many(list("abcd"))
    assert "cancels 2 waiting messages" in sh("cancel", path, *positions[:2], status=1).err
    assert "nothing was changed" in on_terminal("cancel", path, "--all", typed=b"n\n")
    assert counts(queue) == {"ready": 4}
    assert "Cancelled 1 message" in on_terminal("cancel", path, positions[0], typed=b"y\n")
    assert sh("cancel", path, positions[2], "--yes", "--json").json["cancelled"] == 1
    assert drain(queue.reader()) == ["b", "d"]


def test_cancel_changes_nothing_if_one_position_is_wrong(queue, path):
    held, waiting = queue.enqueue_many(["a", "b"])
    message = take(queue.reader())
    assert "is held" in sh("cancel", path, held, waiting, "--yes", status=1).err
    assert "no message at" in sh("cancel", path, waiting, 10**9, "--yes", status=1).err
    assert counts(queue) == {"ready": 1, "in_flight": 1}
    message.ack()


def test_cancel_all_leaves_held_messages_and_dead_letters(queue, path):
    bury(queue, "dead", "why")
    queue.enqueue_many(range(120_000))
    queue.enqueue("later", delay=3600)
    message = take(queue.reader())
    assert sh("cancel", path, "--all", "--yes").out == "Cancelled 120,000 messages.\n"
    assert counts(queue) == {"in_flight": 1, "dead": 1}
    message.release()
    assert drain(queue.reader()) == [0]


def test_pause_stops_a_live_reader_and_resume_starts_it(queue, path):
    reader = queue.reader()
    sh("pause", path)
    queue.enqueue("a")
    assert reader.try_recv() is None
    assert sh("stats", path).lines[1].endswith("paused")
    sh("resume", path)
    assert take(reader).value == "a"


def test_seek_asks_before_it_skips_but_not_before_it_goes_back(path):
    with stowq.Queue(path, keep=3600) as queue:
        reader = queue.reader()
        positions = queue.enqueue_many(range(10))
        assert "skips up to 7 waiting" in sh("seek", path, positions[7], status=1).err
        assert counts(queue) == {"ready": 10}
        sh("seek", path, positions[7], "--yes")
        assert drain(reader) == [7, 8, 9]
        assert "10 messages ready" in sh("seek", path, "1h").out
        assert drain(reader) == list(range(10))


def test_seek_refuses_what_is_unclear(queue, path):
    queue.add_group("a")
    queue.add_group("b")
    assert "--group" in sh("seek", path, "latest", status=1).err
    assert "no time zone" in sh("seek", path, "2030-01-31T03:00", "-g", "a", status=2).err
    assert "past the end" in sh("seek", path, 10**12, "-g", "a", status=1).err


def test_configure_changes_a_live_queue_and_shows_the_options(queue, path):
    shown = sh("configure", path, "--max-bytes", "200MB", "--keep", "7d", "--json").json
    assert (shown["max_bytes"], shown["keep"]) == (200_000_000, 604_800)
    assert queue.options["max_bytes"] == 200_000_000
    assert ["max_bytes", "none"] in map(str.split, sh("configure", path, "--max-bytes=none").lines)
    assert queue.options["max_bytes"] is None


def test_configure_says_what_a_limit_would_drop_and_needs_consent(queue, path):
    for n in range(3):
        bury(queue, n, "why")
    queue.enqueue_many(range(10))
    before = queue.options
    for options, loss in [
        ("--max-dead 1", "2 dead letters"),
        ("--max-items 4 --overflow drop-oldest", "6 waiting messages"),
        ("--max-age 1ms", "10 waiting messages"),
        ("--remove-group default", "10 unsettled messages and 3 dead letters"),
    ]:
        assert loss in sh("configure", path, *options.split(), status=1).err
    assert (queue.options, counts(queue)) == (before, {"ready": 10, "dead": 3})
    sh("configure", path, "--max-dead", 1, "--yes")
    assert queue.options["max_dead"] == 1


def test_configure_adds_and_removes_groups(queue, path):
    queue.add_group("old")
    sh("configure", path, "--add-group", "new", "--remove-group", "old", "--yes")
    assert queue.groups == ["new"]
    assert "../x" in sh("configure", path, "--add-group", "../x", status=1).err


def test_configure_removes_no_group_if_the_rest_is_refused(queue, path, tmp_path):
    queue.add_group("old")
    with stowq.Bus(bus_path := tmp_path / "bus") as bus:
        (topic := bus.topic("t")).add_group("old")
        for refused in (["--max-items", 0], ["--add-group", "../x"]):
            sh("configure", path, "--remove-group", "old", *refused, "-y", status=1)
            sh("configure", bus_path, "-q", "t", "--remove-group", "old", *refused, "-y", status=1)
        assert (queue.groups, topic.groups) == (["old"], ["old"])
