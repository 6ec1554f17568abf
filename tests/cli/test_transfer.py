import gzip
import json
import math
from datetime import UTC, datetime

import msgspec
import pytest

import stowq
from rig import directories
from rig.mishaps import bury
from rig.queues import counts, drain, take
from rig.shell import sh
from rig.waiting import eventually

VALUES = [
    *(None, "", 0, 2**64 - 1, -0.0, 1e300, math.inf, math.nan, "zwö\u2028\0"),
    *(b"", b"text\r\n", bytes(range(256))),
    {"photo": b"\xff", "at": datetime(2030, 1, 1, tzinfo=UTC), "by": {1: [2], (3, 4): 5}},
    {"$bytes": "only looks like a tag"},
    msgspec.msgpack.Ext(7, b"unknown"),
    msgspec.Raw(b"\xc1 is never valid"),
]


def everything(path):
    with stowq.Queue(path, create=False) as queue:
        return [(r.codec, r.raw, r.key, r.headers, r.due) for r in queue.replay()]


def test_an_export_comes_back_byte_for_byte(queue, path, tmp_path):
    queue.enqueue_many(VALUES)
    queue.enqueue("all", key="k\n", headers={"a": "ö"}, delay=3600)
    with stowq.Queue(path, codec="json") as as_json:
        as_json.enqueue_many([{"n": 1.0}, msgspec.Raw(b'{ "odd" :1}')])
    exported = sh("export", path).raw
    assert sh("import", tmp_path / "copy", "--json", input=exported).json["imported"] == 19
    assert everything(tmp_path / "copy") == everything(path)
    assert counts(queue) == {"ready": 18, "delayed": 1}


def test_an_export_has_what_is_unsettled_unless_told_otherwise(path):
    def exported(*options):
        return [each["value"] for each in sh("export", path, *options).json_lines]

    with stowq.Queue(path, keep=3600) as queue:
        bury(queue, "dead", "why")
        queue.enqueue_many(["acked", "held", "ready"])
        reader = queue.reader()
        take(reader).ack()
        take(reader)
        assert exported() == ["dead", "held", "ready"]
        assert exported("--state", "dead") == ["dead"]
        assert exported("--all") == ["dead", "acked", "held", "ready"]


def test_an_export_has_the_mended_value_of_a_dead_letter(queue, path):
    first, second = (bury(queue, "wrong", "why") for _ in range(2))
    queue.replace_dead(first, "mended and dead again")
    take(queue.reader()).reject()
    queue.replace_dead(second, "mended")
    exported = [(each["state"], each["value"]) for each in sh("export", path).json_lines]
    assert exported == [("dead", "mended and dead again"), ("ready", "mended")]
    take(reader := queue.reader())
    for command in ("export", "peek --json"):
        assert sh(*command.split(), path, "--state", "held").json["value"] == "mended"
    reader.close()


def fail_for_ever(path):
    with stowq.Queue(path, durability="process") as queue:
        for message in queue.reader():
            message.reject()
            if message.position % 7 == 0:
                queue.retry_dead()


def test_an_export_misses_nothing_that_a_worker_moves_meanwhile(queue, path, children):
    queue.enqueue_many(range(2000))
    children.python(fail_for_ever, path)
    eventually(lambda: queue.stats().dead_lettered)
    assert [each["value"] for each in sh("export", path).json_lines] == list(range(2000))


@pytest.mark.parametrize("command", ["export", "export --all", "tail --json"])
def test_damage_is_named_and_the_rest_is_written(command, queue, path):
    for value in ("before", "needle", "after"):
        queue.enqueue(value)
    queue.close()
    directories.flip(*directories.find(path, b"needle"))
    outcome = sh(*command.split(), path, status=3)
    assert [each["value"] for each in outcome.json_lines] == ["before", "after"]
    assert outcome.err.count("Error: ") == 1
    assert "position 1 " in outcome.err


@pytest.mark.parametrize("command", ["export", "peek"])
def test_damage_is_named_once_however_many_groups_wait_for_it(command, path):
    with stowq.Queue(path, groups=["first", "second"]) as queue:
        queue.enqueue("needle")
        queue.enqueue("after")
    directories.flip(*directories.find(path, b"needle"))
    outcome = sh(command, path, status=3)
    assert "after" in outcome.out
    assert outcome.err.count("position 0 ") == 1


def test_a_compressed_export_is_known_for_one(path, tmp_path):
    file = tmp_path / "saved.jsonl.gz"
    file.write_bytes(gzip.compress(b'{"value": 1}'))
    assert "zcat" in sh("import", path, file, status=1).err


def test_a_file_is_taken_as_people_save_it(queue, path, tmp_path):
    file = tmp_path / "saved.jsonl"
    file.write_bytes(b'\xef\xbb\xbf{"value": 1}\r\n\r\n  \r\n {"text": "two"} ')
    sh("import", path, file)
    assert drain(queue.reader()) == [1, b"two"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("[", "whole on one line"),
        ('{"value": NaN}', "no NaN"),
        ("# exported on Monday", "no comments"),
        ('{"value": "ö", oops}', "at 'oops}'"),
        ('{"resize": "17.png"}', "stowq put --json"),
        ('{"value": 1, "kye": "k"}', "kye"),
        ('{"value": 1, "headers": {"a": 1}}', "headers"),
        ('{"base64": "%"}', "not base64"),
        ('{"value": 1, "due": "2030-01-01T00:00:00"}', "time zone"),
        (json.dumps({"value": 2**64}), "cannot be stored"),
        (json.dumps({"text": "x" * 2000}), "max_item_bytes"),
        ('{"value": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named_and_nothing_is_imported(line, reason, path):
    with stowq.Queue(path, max_item_bytes=1024) as queue:
        error = sh("import", path, input=f'{{"value": 1}}\n\n{line}\n{{"value": 2}}', status=1).err
        assert error.startswith("Error: line 3: ")
        assert reason in error
        assert counts(queue) == {}


def test_an_import_with_no_room_stores_nothing(path):
    with stowq.Queue(path, max_items=3, overflow="reject") as queue:
        queue.enqueue("there")
        error = sh("import", path, input='{"value": 1}\n' * 3, status=1).err
        assert "Nothing was imported" in error
        assert counts(queue) == {"ready": 1}


def test_in_parts_it_goes_through_a_queue_that_is_smaller(path, tmp_path, children):
    file = tmp_path / "many.jsonl"
    file.write_text("".join(f'{{"value": {n}}}\n' for n in range(10)))
    with stowq.Queue(path, max_items=3) as queue, queue.reader() as reader:
        assert "--in-parts" in sh("import", path, file, status=1).err
        child = children.stowq("import", path, file, "--in-parts")
        for expected in range(10):
            with take(reader) as message:
                assert message.value == expected
        assert child.finish() == ["Imported 10 messages."]


def long_lines(count):
    """An import in parts holds eight of them in memory."""
    return [{"text": f"{n} zwö\u2028".ljust(2**20), "key": str(n)} for n in range(count)]


def as_file(lines, file):
    file.write_text("\n\n".join(json.dumps(line, ensure_ascii=False) for line in lines), "utf-8")
    return file


def test_in_parts_a_long_file_arrives_whole_and_in_order(path, tmp_path):
    lines = long_lines(20)
    lines[0]["dedup_id"] = lines[-1]["dedup_id"] = "twice"
    result = sh("import", path, as_file(lines, tmp_path / "long"), "--in-parts", "--json")
    assert result.json == {"imported": 19, "duplicates": 1}
    stored = [(raw.decode(), key) for _, raw, key, *_ in everything(path)]
    assert stored == [(line["text"], line["key"]) for line in lines[:-1]]


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ({"text": 1}, "line 21:"),
        ({"text": "x" * 2**21}, "line 21: larger than"),
        ({"text": "", "queue": "other"}, "several queues"),
    ],
)
def test_in_parts_the_end_of_a_long_file_is_checked_before_any_is_stored(
    path, tmp_path, last, error
):
    stowq.Queue(path, max_item_bytes=2**21 - 1).close()
    lines = [*(line | {"queue": "one"} for line in long_lines(10)), last]
    file = as_file(lines, tmp_path / "long")
    assert error in sh("import", path, file, "--in-parts", status=1).err
    assert everything(path) == []


def test_repeated_dedup_ids_are_counted_apart(path):
    lines = '{"value": 1, "dedup_id": "a"}\n' * 2 + '{"value": 2}'
    assert sh("import", path, "--json", input=lines).json == {"imported": 2, "duplicates": 1}
