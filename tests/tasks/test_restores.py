"""An id never names a second job, whatever is restored."""

import shutil
import signal
from pathlib import Path

import pytest

import stowq
from rig import jetstream
from rig.shell import sh


def echo(text: str) -> str:
    return text


def burst(app):
    with app.worker(burst=True):
        pass


def assert_lost(app, job_id):
    with pytest.raises(stowq.NotFound):
        app.job(job_id)


@pytest.mark.parametrize("dedup_id", [None, "refresh"])
@pytest.mark.parametrize(
    "copy", [lambda *paths: sh("backup", *paths), shutil.copytree], ids=["backup", "copy"]
)
def test_ids_from_after_a_backup_name_no_job_of_any_restore(
    app, location, tmp_path, copy, dedup_id
):
    task, saved, lost = app.task(echo), tmp_path / "saved", []
    kept = task.enqueue("kept").id
    app.close()
    copy(location, saved)
    for text in ("first", "second", "third"):
        job = task.using(dedup_id=dedup_id).enqueue(text)
        for earlier in lost:
            assert_lost(app, earlier.id)
            with pytest.raises(stowq.NotFound):
                earlier.cancel()
        burst(app)
        for earlier in lost:
            assert_lost(app, earlier.id)
        assert [app.job(each).result(0) for each in (kept, job.id)] == ["kept", text]
        lost.append(job)
        app.close()
        shutil.rmtree(location)
        shutil.copytree(saved, location)


def test_results_that_are_newer_than_their_queue_are_not_taken_for_new_jobs(
    app, location, tmp_path
):
    task, queues = app.task(echo), Path(location, "queues")
    task.enqueue("kept")
    app.close()
    shutil.copytree(queues, tmp_path / "saved")
    task.enqueue_many([("lost",)] * 2)
    burst(app)
    app.close()
    shutil.rmtree(queues)
    shutil.copytree(tmp_path / "saved", queues)
    job, cancelled = task.enqueue_many([("new",)] * 2)
    assert job.state == "queued"
    assert cancelled.cancel()
    burst(app)
    assert (job.result(0), cancelled.state) == ("new", "cancelled")


def test_ids_name_no_job_of_a_restored_nats_server(children, tmp_path):
    server = jetstream.Server(children, tmp_path).start()
    stored, saved, lost = tmp_path / server.name, tmp_path / "saved", []

    def stop():
        app.close()
        server.process.signal(signal.SIGINT)
        server.process.wait()

    with stowq.Tasks(f"{server.url}/tasks") as app:
        task = app.task(echo)
        kept = task.enqueue("kept").id
        stop()
        shutil.copytree(stored, saved)
        for text in ("first", "second"):
            server.start()
            job_id = task.enqueue(text).id
            for _ in ("queued", "succeeded"):
                for earlier in lost:
                    assert_lost(app, earlier)
                burst(app)
            assert [app.job(each).result(0) for each in (kept, job_id)] == ["kept", text]
            lost.append(job_id)
            stop()
            shutil.rmtree(stored)
            shutil.copytree(saved, stored)


@pytest.mark.parametrize("queue", ["default", "q" * 64])
def test_an_id_is_shorter_than_64_characters(make_app, queue):
    app = make_app()
    job = app.task(queue=queue)(echo).enqueue("found")
    burst(app)
    assert len(job.id) < 64
    assert make_app().job(job.id).result(0) == "found"


def test_a_schedule_does_not_wait_for_another_job_at_its_lost_jobs_position(app, location, trail):
    app.cron("* * * * * *", name="tick")(lambda: trail.note("tick"))
    with app.worker():
        trail.wait_for(1)
    app.close()
    shutil.rmtree(Path(location, "queues", "default"))
    before = len(trail.notes)
    app.task(echo).using(delay=86_400).enqueue_many([("tomorrow",)] * (before + 100))
    with app.worker():
        trail.wait_for(before + 1)
