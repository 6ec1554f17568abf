"""What a topic, a stream or a task queue was told to keep outlives the repair of any one file."""

import pytest

import stowq
from cli.test_kinds import make_tasks, serving
from rig import directories
from rig.queues import drain, take, values_of
from rig.shell import sh

YEAR = 24 * 365
HARMS = {"deleted": lambda file: file.unlink(), "changed": lambda file: directories.flip(file, 0)}
every_harm = pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)


def make_stream(path):
    with serving(path) as admin:
        admin.post("/admin/streams", json={"streamId": "s", "retentionHours": 0}).raise_for_status()
        change = {"retentionHours": YEAR, "ingestKey": "key-of-the-shop"}
        admin.patch("/admin/streams/s", json=change).raise_for_status()
        admin.post("/streams/s/ingest", content="kept").raise_for_status()


def assert_the_stream_is_as_it_was(path):
    with serving(path) as admin:
        admin.post("/admin/streams/s/cleanup").raise_for_status()
        assert admin.get("/admin/streams/s").json()["retentionHours"] == YEAR
        shop = {"x-api-key": "key-of-the-shop"}
        admin.post("/streams/s/ingest", content="new", headers=shop).raise_for_status()
        stored = admin.get("/admin/streams/s/messages").json()
    assert [each["body"] for each in stored] == ["kept", "new"]
    assert sh("configure", path, "--json").json["keep"] == YEAR * 3600


def make_topic(path):
    with stowq.Bus(path) as bus:
        topic = bus.topic("t", retention=stowq.Retention(count=1), ordering="partition")
        topic.configure(retention=stowq.Retention(age=YEAR * 3600), capacity=50)
        topic.publish_many(["first", "second"])
        return topic.options


def assert_the_topic_is_as_it_was(path, options):
    with stowq.Bus(path) as bus:
        topic = bus.topic("t")
        assert topic.options == options
        topic.publish("new")
        with topic.consumer("late", start="earliest") as consumer:
            assert [take(consumer).value for _ in range(3)] == ["first", "second", "new"]
    assert sh("configure", path, "--json").json["keep"] == YEAR * 3600


def repair(path, harm, *files):
    for file in files:
        harm(path / file)
    assert sh("repair", path, "--json").json["lost"] == []
    sh("verify", path)


@every_harm
@pytest.mark.parametrize("files", ["streams.json", "streams/s/manifest streams/s/options"])
def test_a_stream_keeps_its_settings(files, harm, path):
    make_stream(path)
    repair(path, harm, *files.split())
    assert_the_stream_is_as_it_was(path)


@every_harm
@pytest.mark.parametrize("files", ["bus.json", "topics/t/0/manifest topics/t/0/options"])
def test_a_topic_keeps_its_settings(files, harm, path):
    options = make_topic(path)
    repair(path, harm, *files.split())
    assert_the_topic_is_as_it_was(path, options)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [('"capacity"', '"capacitx"'), ('"partitions": 1', '"partitions": 1.0'), ("31536000.0", "NaN")],
)
def test_a_topics_setting_that_makes_no_sense_is_damage(right, wrong, path):
    options, settings = make_topic(path), path / "bus.json"
    settings.write_text(settings.read_text().replace(right, wrong))
    assert sh("verify", path, "--json", status=3).json["damage"][0]["file"] == "bus.json"
    sh("repair", path)
    assert_the_topic_is_as_it_was(path, options)


def test_a_backup_that_was_never_opened_has_second_copies_too(path, tmp_path):
    options = make_topic(tmp_path / "bus")
    make_stream(tmp_path / "streams")
    for kind in ("bus", "streams"):
        sh("backup", tmp_path / kind, path / kind)
        repair(path / kind, HARMS["deleted"], f"{kind}.json")
    assert_the_topic_is_as_it_was(path / "bus", options)
    assert_the_stream_is_as_it_was(path / "streams")


def test_a_lost_copy_is_made_again_and_the_damaged_settings_are_kept_aside(path):
    make_stream(path)
    (path / "streams.json.copy").unlink(missing_ok=True)
    with serving(path):
        pass
    (path / "streams.json").write_text("{ a slip of the hand")
    assert "restored from its second copy" in sh("repair", path).out
    assert [each.read_text() for each in path.glob("damaged/*/*")] == ["{ a slip of the hand"]
    assert_the_stream_is_as_it_was(path)


def test_a_queue_that_has_lost_its_options_says_that_it_keeps_all_until_told_otherwise(path):
    folder = path / make_tasks(path)
    with stowq.Queue(folder) as queue:
        queue.configure(keep=3600)
        jobs = drain(queue.reader())
    repair(folder, HARMS["deleted"], "manifest", "options")
    assert "for ever" in sh("configure", path, "--queue", "mail").out
    with stowq.Queue(folder) as queue:
        assert values_of(queue.replay()) == jobs
    sh("configure", path, "--queue", "mail", "--keep", "1h", "--yes")
    assert sh("configure", path, "--queue", "mail", "--json").json["keep"] == 3600
