"""How `stowq worker` finds an application, and what it says when it cannot."""

import pytest

TASK = "@app.task\ndef hello(): note('ran')"


@pytest.mark.parametrize("spelling", ["shop.jobs", "shop/jobs.py", "./shop/jobs.py:app"])
def test_a_module_may_be_given_as_people_type_it(project, trail, spelling):
    project.write(TASK, "shop.jobs").hello.enqueue()
    project.stowq("worker", spelling, "--burst").finish()
    assert trail.notes == ["ran"]


@pytest.mark.parametrize(
    ("application", "ending", "words"),
    [
        ("jbos:app", "", "there is no module 'jbos'"),
        ("shop.jobs:app", "", "src/shop/jobs.py:app"),
        ("jobs:api", "", "jobs:api is not a stowq.Tasks: try jobs:app"),
        ("jobs:app", "import missing_library", "No module named 'missing_library'"),
        ("jobs:app", "def broken(:", "SyntaxError"),
        ("jobs:app", "sys.exit(0)", "SystemExit"),
        ("jobs:app", "app.cron('61 * * * *')", "is not a cron line (Bad minute)"),
        ("jobs:app", "app.on_startup(lambda: 1 / 0)", "ZeroDivisionError"),
        ("jobs:app", "app.on_startup(lambda: os._exit(7))", "exited with status 7"),
    ],
)
def test_a_worker_that_cannot_start_says_why_and_takes_no_job(project, application, ending, words):
    job = project.write(TASK).hello.enqueue()
    with (project.folder / "jobs.py").open("a") as file:
        file.write(ending)
    worker = project.stowq("worker", application)
    assert worker.wait() == 1
    assert words in worker.stderr
    assert "importlib" not in worker.stderr
    assert (job.state, job.attempts) == ("queued", 0)


@pytest.mark.parametrize("options", ["--max-memory lots", "--processes 0 --max-jobs 2"])
def test_a_wrong_option_is_wrong_usage(project, options):
    worker = project.stowq("worker", "jobs:app", *options.split())
    assert worker.wait() == 2
    assert "max_memory" in worker.stderr


def test_the_log_level_silences_successes(project):
    project.write(TASK).hello.enqueue()
    assert project.burst("--log-level", "warning") == ""


def test_the_job_command_makes_no_directory(project, tmp_path):
    command = project.stowq("job", "show", tmp_path / "typo", "default.1.0")
    assert command.wait() == 1
    assert "there is no directory" in command.stderr
    assert not (tmp_path / "typo").exists()
