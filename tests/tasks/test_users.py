"""Whoever may write a tasks directory may use every file in it, and nobody else may read one."""

import os
import shutil
import stat
import subprocess

import pytest

import stowq
from rig import users
from rig.shell import sh
from rig.users import COLLEAGUE, OUTSIDER, OWNER
from rig.waiting import eventually

PRELUDE = """
import sys, stowq
app = stowq.Tasks(sys.argv[1], queues=sys.argv[2:])
task = app.task(name="one", rate_limit="100/s", concurrency=2)(lambda: 1)
"""
ENQUEUE = PRELUDE + "print(task.using(queue=sys.argv[-1]).enqueue().id)"
WAIT = PRELUDE + "job = task.enqueue(); print(job.id, flush=True); print(job.result(30))"
BURST = PRELUDE + "app.worker(burst=True, grace=0).run()"


@pytest.fixture(params=[0o2775, 0o775], ids=["setgid", "plain"])
def shared(request):
    """An empty directory that a group may write."""
    with users.folder(mode=request.param) as folder:
        yield folder


@pytest.fixture
def run(children):
    def run(user, code, *args):
        program = user.children(children).python(code, *args)
        return "".join(program.finish())

    return run


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_root_looking_at_a_job_leaves_the_worker_able_to_work(run):
    with users.folder(uid=OWNER.uid, gid=OWNER.uid, mode=0o755) as folder:
        job = run(OWNER, ENQUEUE, folder / "tasks", "default").strip()
        sh("job", "show", folder / "tasks", job)
        run(OWNER, BURST, folder / "tasks")
        assert "succeeded" in OWNER.sh("job", "show", folder / "tasks", job).out


def test_users_of_one_group_take_turns_at_everything(run, shared):
    for producer, worker in [(OWNER, COLLEAGUE), (COLLEAGUE, OWNER)]:
        job = run(producer, ENQUEUE, shared, f"of-{producer.uid}").strip()
        producer.sh("job", "show", shared, job)
        run(worker, BURST, shared)
        assert "succeeded" in producer.sh("job", "show", shared, job).out


def test_a_directory_that_is_opened_to_a_group_later_is_shared_whole(run):
    with users.folder(uid=OWNER.uid, mode=0o750) as folder:
        run(OWNER, ENQUEUE, folder, "default")
        folder.chmod(0o770)
        run(OWNER, ENQUEUE, folder, "default")
        job = run(COLLEAGUE, ENQUEUE, folder, "default").strip()
        run(COLLEAGUE, BURST, folder)
        assert "succeeded" in COLLEAGUE.sh("job", "show", folder, job).out
        assert [path for path in folder.rglob("*") if not path.stat().st_mode & stat.S_IWGRP] == []


@pytest.mark.parametrize("link", ["run", "run/limits", "run/reserves", "run/reserves/planted"])
def test_root_gives_away_no_file_behind_a_link_in_a_users_directory(run, link):
    with users.folder(uid=OWNER.uid, mode=0o755) as folder:
        tasks, elsewhere = folder / "tasks", folder / "elsewhere"
        run(OWNER, ENQUEUE, tasks, "default")
        elsewhere.mkdir()
        elsewhere.chmod(0o1777)
        (precious := elsewhere / "precious.lock").touch(0o600)
        shutil.rmtree(tasks / link, ignore_errors=True)
        (tasks / link).symlink_to(elsewhere)
        stowq.Tasks(tasks).task(name="one")(lambda: 1).enqueue()
        assert stat.S_IMODE(precious.stat().st_mode) == 0o600


def test_a_worker_serves_a_colleague_who_has_the_results_open(run, shared, children):
    waiter = COLLEAGUE.children(children).python(WAIT, shared)
    waiter.line()
    [event] = eventually(lambda: list(shared.glob("run/reserves/job-ended")))
    assert subprocess.run(OWNER.command("/usr/bin/test", "-w", event)).returncode == 0
    run(OWNER, BURST, shared)
    assert waiter.line() == "1"


def test_a_draft_that_a_killed_colleague_left_stops_no_worker(run, shared):
    job = run(OWNER, ENQUEUE, shared, "default").strip()
    (draft := shared / "run/limits/.new-0123456789abcdef").touch(0o600)
    os.chown(draft, COLLEAGUE.uid, COLLEAGUE.uid)
    run(OWNER, BURST, shared)
    assert "succeeded" in OWNER.sh("job", "show", shared, job).out


def test_an_outsider_can_read_no_file(run, shared):
    run(OWNER, ENQUEUE, shared, "default")
    run(OWNER, BURST, shared)
    assert {"tasks.json", "results.sqlite3"} < {path.name for path in files_in(shared)}
    code = "import os, sys; print([path for path in sys.argv[1:] if os.access(path, os.R_OK)])"
    assert run(OUTSIDER, code, *files_in(shared)).strip() == "[]"


def test_the_secret_and_the_results_of_an_old_directory_are_closed_at_open(app, location):
    job = app.task(name="one")(lambda: 1).enqueue()
    assert job.state == "queued"
    app.close()
    os.chmod(location, 0o755)
    secrets = [os.path.join(location, name) for name in ("tasks.json", "results.sqlite3")]
    for path in secrets:
        os.chmod(path, 0o644)
    app.job(job.id)
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in secrets] == [0o600, 0o600]


def test_a_worker_that_cannot_store_results_does_not_start_until_root_has_looked(
    run, shared, children
):
    job = run(OWNER, ENQUEUE, shared, "default").strip()
    OWNER.sh("job", "show", shared, job)
    os.chown(shared / "results.sqlite3", 0, 0)
    os.chmod(shared / "results.sqlite3", 0o644)
    worker = OWNER.children(children).python(BURST, shared)
    eventually(lambda: not worker.alive)
    assert "could not store results" in worker.stderr
    assert "results.sqlite3" in worker.stderr
    with stowq.Tasks(shared) as app:
        assert (app.job(job).state, app.job(job).attempts) == ("queued", 0)
    run(OWNER, BURST, shared)
    assert "succeeded" in sh("job", "show", shared, job).out
