from datetime import UTC, datetime

import pytest
from prometheus_client import CollectorRegistry

import stowq
from rig import directories
from rig.mishaps import bury
from rig.waiting import eventually
from stowq.metrics import Collector


def scrape(collector, **labels):
    """The values of the samples that agree with `labels`, by their names after "stowq_"."""
    return {
        sample.name.removeprefix("stowq_"): sample.value
        for family in collector.collect()
        for sample in family.samples
        if all(sample.labels.get(name, value) == str(value) for name, value in labels.items())
    }


def test_every_figure_is_the_queues_own(tmp_path):
    path = tmp_path / "jobs"
    with stowq.Queue(path, max_dead=1, groups=["default", "audit"]) as queue:
        for n in range(3):
            bury(queue, n, "why")
        queue.enqueue_many(range(20))
        queue.enqueue_many(stowq.Item(n, delay=3600) for n in range(4))
        reader = queue.reader()
        reader.recv_many(6).ack()
        held = reader.recv_many(5)
        queue.pause()
        found = scrape(Collector(path), group="default", directory=str(path))
        assert 0 < found.pop("oldest_age_seconds") <= queue.stats().oldest_age
        assert found.pop("disk_bytes") == pytest.approx(queue.stats().disk_bytes, rel=0.5)
        assert found == {
            "up": 1,
            "ready_messages": 9,
            "delayed_messages": 4,
            "in_flight_messages": len(held),
            "dead_letters": 1,
            "lag_messages": 18,
            "paused": 1,
            "acked_total": 6,
            "dead_lettered_total": 3,
            "dropped_total": 2,
            "expired_total": 0,
            "enqueued_total": 27,
            "torn_tails_total": 0,
        }
        assert scrape(Collector(path), group="audit")["lag_messages"] == 27


def test_what_cannot_be_read_is_down_and_hides_nothing_else(tmp_path, caplog):
    sound, damaged, missing = (tmp_path / name for name in ("sound", "damaged", "missing"))
    for path in (sound, damaged):
        with stowq.Queue(path) as queue:
            queue.enqueue("a")
    (damaged / "manifest").write_bytes(b"rubbish")
    collector = Collector(sound, damaged, missing)
    assert scrape(collector, directory=str(sound))["ready_messages"] == 1
    assert scrape(collector, directory=str(damaged)) == {"up": 0}
    assert scrape(collector, directory=str(missing)) == {"up": 0}
    assert "stowq repair" in caplog.text
    assert not missing.exists()


def test_it_may_be_registered_before_the_queue_is_made_and_keeps_nothing_open(tmp_path):
    path = tmp_path / "jobs"
    registry = CollectorRegistry()
    registry.register(Collector(path))
    stowq.Queue(path).close()
    assert registry.get_sample_value("stowq_up", {"directory": str(path)}) == 1
    assert directories.open_files(path) == []


def test_expired_messages_are_counted_and_no_tenant_is_a_label(tmp_path):
    with stowq.Queue(tmp_path) as queue:
        queue.enqueue("late", tenant="acme", expires=datetime(2020, 1, 1, tzinfo=UTC))
        queue.enqueue("waits", tenant="acme")
    assert scrape(Collector(tmp_path))["expired_total"] == 1
    assert "acme" not in repr(list(Collector(tmp_path).collect()))


def test_tasks_have_workers_and_for_each_task_counts_and_durations(tmp_path):
    collector = Collector(tmp_path)
    with stowq.Tasks(tmp_path) as app:
        invert = app.task(name="invert", retry=stowq.Retry(attempts=1))(lambda n: 1 / n)
        jobs = [invert.using(tenant="acme").enqueue(n) for n in range(3)]
        invert.using(after=jobs).enqueue(1)
        with app.worker(processes=0):
            eventually(lambda: [job.state for job in jobs] == ["dead", "succeeded", "succeeded"])
            found = scrape(collector, task="invert", le="+Inf", state="blocked")
    names = ["workers", "queue_workers", "jobs", "job_failures_total", "job_successes_total"]
    assert [found[name] for name in names] == [1, 1, 1, 1, 2]
    assert found["job_duration_seconds_bucket"] == found["job_duration_seconds_count"] == 2
    assert found["job_duration_seconds_sum"] > 0
    assert scrape(collector)["workers"] == 0
    assert "acme" not in repr(list(collector.collect()))
    assert directories.open_files(tmp_path) == []


def test_tasks_past_the_first_two_hundred_share_a_label_and_none_changes_its_own(memory_path):
    collector = Collector(memory_path)

    def queued():
        [jobs] = [family for family in collector.collect() if family.name == "stowq_jobs"]
        return {s.labels["task"]: s.value for s in jobs.samples if s.labels["state"] == "queued"}

    with stowq.Tasks(memory_path) as app:
        for n in range(202):
            app.task(name=f"task{n:03}")(lambda: None).enqueue()
        before = queued()
        assert (len(before), before["(other)"]) == (201, 2)
        app.task(name="a_later_one")(lambda: None).enqueue()
        assert queued() == before | {"(other)": 3}
