"""A wrong path, option or format gets a clear error, and changes nothing."""

import errno
import os
from datetime import timedelta

import pytest
from crc32c import crc32c

import stowq
from rig import directories, tracing
from rig.queues import drain


def test_a_path_that_is_a_file(path):
    path.write_text("my notes")
    for wrong in (path, path / "below"):
        with pytest.raises(ValueError, match="is a file") as info:
            stowq.Queue(wrong)
        assert str(path) in str(info.value)
    assert path.read_text() == "my notes"


@pytest.mark.parametrize("name", ["notes.txt", "tmp-notes.txt", "lock", "control", "manifest"])
def test_a_directory_of_somebody_elses_files(path, name):
    path.mkdir()
    (path / name).write_text("mine, and long enough to be taken for a header of some kind")
    (path / "thesis.tex").write_text("mine too")
    before = directories.contents(path)
    with pytest.raises((ValueError, stowq.Corrupt), match=str(path)):
        stowq.Queue(path)
    assert directories.contents(path) == before


@pytest.mark.parametrize("name", [None, "lost+found", ".gitkeep", ".DS_Store"])
def test_an_empty_directory_or_a_fresh_volume_is_welcome(path, name):
    path.mkdir()
    if name:
        (path / name).mkdir() if name == "lost+found" else (path / name).touch()
    with stowq.Queue(path) as queue:
        queue.enqueue(1)
    with stowq.Queue(path) as queue:
        assert drain(queue.reader()) == [1]


@pytest.mark.parametrize("name", ["a b", "очередь", "a/b/c", "trailing/", os.fsdecode(b"\xff")])
def test_any_name_that_the_system_allows_will_do(tmp_path, name):
    with stowq.Queue(f"{tmp_path}/{name}") as queue:
        queue.enqueue(1)
        assert os.path.samefile(queue.path, tmp_path / name)
    with stowq.Queue(tmp_path / name, create=False) as queue:
        assert drain(queue.reader()) == [1]


def test_two_spellings_of_a_path_are_one_queue(queue, path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    queue.enqueue(1)
    held = queue.reader().recv()
    with stowq.Queue(tmp_path / "link") as other:
        assert (other.stats().in_flight, other.reader().try_recv()) == (1, None)
    held.ack()


@pytest.mark.parametrize("wrong", ["", "a\0b", "nats://localhost/jobs", b"bytes", None, 7])
def test_what_is_no_path(tmp_path, monkeypatch, wrong):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError)):
        stowq.Queue(wrong)
    assert list(tmp_path.iterdir()) == []


def test_create_false_makes_nothing(path):
    with pytest.raises(stowq.NotFound, match=str(path)):
        stowq.Queue(path, create=False)
    assert not path.exists()
    path.mkdir()
    with pytest.raises(stowq.NotFound, match=str(path)):
        stowq.Queue(path, create=False)
    assert list(path.iterdir()) == []


@pytest.mark.parametrize("exists", [False, True])
def test_no_permission(path, children, exists):
    if exists:
        with stowq.Queue(path) as queue:
            queue.enqueue(1)
    path.mkdir(exist_ok=True)
    before = directories.contents(path)
    path.chmod(0)
    refused = """
        import os, sys, stowq
        if os.geteuid() == 0:
            os.setuid(65534)
        try:
            stowq.Queue(sys.argv[1])
        except stowq.StorageError as error:
            print(error.errno, sys.argv[1] in str(error))
    """
    try:
        assert children.python(refused, path).finish() == [f"{errno.EACCES} True"]
    finally:
        path.chmod(0o700)
    assert directories.contents(path) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("durability", "paper"),
        ("codec", "pickle"),
        ("page_cache", -1),
        ("write_buffer", "lots"),
        ("groups", "billing"),
        ("groups", ["../x"]),
        ("max_items", 0),
        ("max_items", -1),
        ("max_items", 1.5),
        ("max_bytes", 63_999),
        ("max_bytes", "12 parsecs"),
        ("max_age", 0),
        ("max_age", float("nan")),
        ("max_age", timedelta(seconds=-1)),
        ("overflow", "drop"),
        ("max_item_bytes", 0),
        ("max_item_bytes", "1TB"),
        ("max_dead", -1),
        ("keep", "1h"),
        ("dedup_window", -1),
        ("compression", 23),
        ("compression", True),
        ("section_bytes", 1),
        ("section_bytes", 2**70),
        ("items_per_section", 0),
    ],
)
def test_an_option_out_of_range(tmp_path, name, value):
    with pytest.raises((TypeError, ValueError), match=name.removesuffix("s")):
        stowq.Queue(tmp_path / "queue", **{name: value})
    assert list(tmp_path.iterdir()) == []


def test_an_oversized_item_leaves_every_byte_as_it_was(open_queue, path):
    queue = open_queue(max_item_bytes=1000)
    queue.enqueue(1)
    before = directories.sections(path)[-1].read_bytes()
    for oversized in ({"value": bytes(1001)}, {"value": 1, "headers": {"h": "x" * 10_000_000}}):
        with pytest.raises((stowq.TooLarge, ValueError)):
            queue.enqueue(**oversized)
    assert directories.sections(path)[-1].read_bytes() == before


def test_a_newer_format_is_refused_by_naming_both_versions(path):
    with stowq.Queue(path) as queue:
        queue.enqueue(1)
    later = b"stowqman" + (7).to_bytes(4, "little") + b"whatever that version holds"
    (path / "manifest").write_bytes(later + crc32c(later).to_bytes(4, "little"))
    before = directories.contents(path)
    with pytest.raises(stowq.Unsupported, match=r"version 7.*version 2"):
        stowq.Queue(path)
    assert directories.contents(path) == before


def test_a_group_name_cannot_reach_outside_the_directory(queue, tmp_path):
    with pytest.raises(ValueError, match=r"\.\./x"):
        queue.reader("../x")
    assert [entry.name for entry in tmp_path.iterdir()] == ["queue"]


@pytest.mark.parametrize(("magic", "name"), [(0x6969, "NFS"), (0xFE534D42, "SMB")])
def test_a_network_file_system_is_refused(path, children, magic, name):
    path.mkdir()
    child = children.python(
        "import sys, stowq; print('ready'); input(); stowq.Queue(sys.argv[1])", path
    )
    child.expect("ready")
    kind = magic.to_bytes(4, "little").hex()
    tracing.Tracer(children, child, "fstatfs", f"poke_exit=@arg2={kind}")
    child.tell()
    assert child.wait() == 1
    assert (
        f"Unsupported: {path} is on a network file system, or one that may be ({name})"
        in child.stderr
    )
    assert list(path.iterdir()) == []


def test_one_group_too_many(memory_path):
    names = [f"g{number}" for number in range(4092)]
    with stowq.Queue(memory_path / "queue", groups=names) as queue:
        with pytest.raises(ValueError, match="most groups allowed, 4092: remove one"):
            queue.add_group("more")
        queue.remove_group("g0")
        queue.add_group("more")
        queue.enqueue("work")
    with stowq.Queue(memory_path / "queue") as queue:
        assert set(queue.groups) == {*names[1:], "more"}
        assert queue.reader("more").recv(0).value == "work"
