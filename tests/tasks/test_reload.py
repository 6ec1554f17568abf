"""`stowq worker --reload`."""

import signal

import pytest

from rig.waiting import DEADLINE, eventually

VERSION = "@app.task\ndef version() -> int: return {}"


def test_a_change_restarts_the_worker_and_a_syntax_error_does_not_end_it(project, children):
    version = project.write(VERSION.format(1)).version
    worker = children.stowq("worker", "jobs:app", "--reload", cwd=project.folder)
    assert version.enqueue().result(DEADLINE) == 1
    (project.folder / "jobs.py").write_text("def broken(:")
    eventually(lambda: "SyntaxError" in worker.stderr)
    job = version.enqueue()
    project.write(VERSION.format(2))
    assert job.result(DEADLINE) == 2
    worker.signal(signal.SIGINT)
    assert worker.wait() == 0


def test_a_running_job_ends_before_the_restart(project, trail):
    job = project.write("@app.task\ndef slow(): note(1); wait_at_gate()").slow.enqueue()
    worker = project.worker("--reload")
    trail.wait_for(1)
    (project.folder / "other.py").touch()
    eventually(lambda: "stopping" in worker.stderr)
    trail.open_gate()
    eventually(lambda: worker.stderr.count("worker ready") == 2)
    assert (job.state, job.attempts, trail.notes) == ("succeeded", 1, [1])


def test_a_change_in_a_virtual_environment_restarts_nothing(project):
    project.write(VERSION.format(1))
    (packages := project.folder / "venv/lib/site-packages").mkdir(parents=True)
    worker = project.worker("--reload")
    (packages / "library.py").touch()
    (project.folder / "other.py").touch()
    eventually(lambda: "other.py" in worker.stderr and "stopping" in worker.stderr)
    assert "library.py" not in worker.stderr


def test_an_import_that_hangs_holds_up_neither_a_change_nor_a_stop(project, trail):
    hanging = project.source("note('importing'); wait_at_gate()")
    (project.folder / "jobs.py").write_text(hanging)
    worker = project.stowq("worker", "jobs:app", "--reload")
    try:
        trail.wait_for(1)
        (project.folder / "other.py").touch()
        trail.wait_for(2)
        worker.signal(signal.SIGINT)
        assert worker.wait() == 0
    finally:
        trail.open_gate()
    assert "ERROR" not in worker.stderr


@pytest.mark.parametrize("other", ["--burst", "--processes 0"])
def test_senseless_company_is_refused(project, other):
    worker = project.stowq("worker", "jobs:app", "--reload", *other.split())
    assert worker.wait() == 2
    assert f"cannot go with {other}" in worker.stderr


def test_the_missing_extra_is_named(project, children):
    source = "import sys; sys.modules['watchfiles'] = None; from stowq.cli import main; main()"
    worker = children.python(source, "worker", "jobs:app", "--reload", cwd=project.folder)
    assert worker.wait() == 1
    assert "--reload needs" in worker.stderr
