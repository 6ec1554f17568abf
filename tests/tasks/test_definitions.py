import os
import sqlite3
import sys
from datetime import datetime

import pytest

import stowq


def nothing():
    """Does nothing."""


def test_a_task_is_still_its_function(app):
    task = app.task(nothing)
    assert (task(), task.__name__, task.__doc__) == (None, "nothing", "Does nothing.")
    assert task.name == f"{__name__}.nothing"


def test_defining_tasks_touches_no_file(app, tmp_path):
    app.cron("@daily")(nothing)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rate_limit": "fast"}, ValueError, "such as '100/s'"),
        ({"rate_limit": "10/fortnight"}, ValueError, "such as '100/s'"),
        ({"rate_limit": "0/s"}, ValueError, "above 0"),
        ({"rate_limit": "1/0s"}, ValueError, "needs a period"),
        ({"rate_limit": 100}, TypeError, "such as '100/s'"),
        ({"concurrency": 0}, ValueError, "at least 1"),
        ({"timeout": 0}, ValueError, "None for no limit"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"retry": 3}, TypeError, r"Retry\(attempts=3\)"),
        ({"queue": "../up"}, ValueError, "letters, digits"),
        ({"name": ""}, ValueError, "printable"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(app, options, error, words):
    with pytest.raises(error, match=words):
        app.task(**options)(nothing)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"queue": "typo"}, ValueError, r"Tasks\(queues="),
        ({"dedup_id": 17}, TypeError, "text"),
        ({"headers": {"task": "other"}}, ValueError, "stowq's own"),
        ({"headers": [("a", "b")]}, TypeError, "mapping"),
        ({"outbox": object()}, ValueError, r"Tasks\(outbox="),
        ({"delay": datetime(2030, 1, 1)}, ValueError, "aware"),
        ({"key": 17}, TypeError, "key"),
    ],
)
def test_a_wrong_option_for_a_job_is_refused(app, options, error, words):
    with pytest.raises(error, match=words):
        app.task(nothing).using(**options).enqueue()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"concurrency": 0}, ValueError, "at least 1"),
        ({"processes": 10_000}, ValueError, "at most"),
        ({"queues": "a,b"}, TypeError, r"\['a', 'b'\]"),
        ({"queues": []}, ValueError, "empty"),
        ({"queues": ["defualt"]}, ValueError, "no queue 'defualt'.*only default"),
    ],
)
def test_a_wrong_option_for_a_worker_is_refused(app, options, error, words):
    with pytest.raises(error, match=words):
        app.worker(**options).start()


def test_what_could_never_run_is_refused(app):
    def generator():
        yield

    with pytest.raises(TypeError, match="generator"):
        app.task(generator)
    with pytest.raises(TypeError, match="needs name="):
        app.task(lambda: None)
    with pytest.raises(TypeError, match="options by keyword"):
        app.task("a name")
    with pytest.raises(TypeError, match="a function that returns a new connection"):
        stowq.Tasks("tasks", outbox=sqlite3.connect(":memory:"))


def test_two_functions_cannot_share_a_name(app):
    app.task(name="same")(nothing)
    with pytest.raises(ValueError, match="two tasks have the name 'same'"):
        app.task(name="same")(lambda: None)


def test_a_job_can_choose_a_declared_queue(make_app):
    app = make_app(queues=["urgent"])
    job = app.task(nothing).using(queue="urgent").enqueue()
    with app.worker(queues=["urgent"], burst=True):
        pass
    assert (job.queue, job.state) == ("urgent", "succeeded")


SCRIPT = """
@app.task
def hello():
    note("ran")

if __name__ == "__main__":
    hello.enqueue()
"""


@pytest.mark.parametrize(
    ("module", "package", "command"),
    [
        ("jobs", False, ["jobs.py"]),
        ("jobs", False, ["-m", "jobs"]),
        ("shop.jobs", True, ["shop/jobs.py"]),
        ("shop.jobs", False, ["shop/jobs.py"]),
        ("shop.jobs", False, ["-m", "shop.jobs"]),
    ],
)
def test_a_script_and_its_worker_agree_on_names(project, trail, children, module, package, command):
    project.write(SCRIPT, module)
    if package:
        (project.folder / "shop/__init__.py").touch()
    children.start(sys.executable, *command, cwd=project.folder).finish()
    project.burst(module=module)
    assert trail.notes == ["ran"]


@pytest.mark.parametrize("module", ["jobs", "shop.jobs"])
def test_a_worker_does_not_answer_to_the_name_of_another_module(project, trail, module):
    job = project.write(SCRIPT, module).hello.enqueue()
    (project.folder / "staging").mkdir()
    project.write(SCRIPT, f"staging.{module}")
    if module == "shop.jobs":
        (project.folder / "staging/shop/__init__.py").touch()
    assert "wait for a worker that has that task" in project.burst(module=f"staging.{module}")
    assert (trail.notes, job.attempts) == ([], 0)


def test_a_worker_given_a_path_answers_to_the_name_of_the_same_file(project, trail, children):
    (project.folder / "src").mkdir()
    project.write(SCRIPT, "src.shop.jobs")
    (project.folder / "src/shop/__init__.py").touch()
    where = {"cwd": project.folder, "env": {"PYTHONPATH": os.pathsep.join(["src", *sys.path])}}
    children.start(sys.executable, "-m", "shop.jobs", **where).finish()
    children.stowq("worker", "src/shop/jobs.py:app", "--burst", **where).finish()
    assert trail.notes == ["ran"]
