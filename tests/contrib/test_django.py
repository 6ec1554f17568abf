"""The back end in the Django project beside this file, driven through its manage.py."""

import inspect
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from rig.postgres import postgres
from rig.processes import free_port
from rig.waiting import eventually

PRELUDE = """
import asyncio, datetime, io, time
from django.db import transaction
from django.utils import timezone
from shop.api import exceptions, signals, tasks
from shop.models import Order
from shop.tasks import *

def finished(result):
    while not result.is_finished:
        time.sleep(0.01)
        result.refresh()
    return result

def raises(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind:
        return True
"""


class Site:
    def __init__(self, children, folder):
        self._children = children
        self._folder = folder
        self.project = Path(__file__).parent / "project"
        self.database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "db")}
        self.options = {"PATH": str(folder / "tasks")}
        self.queues = ["default", "mail"]

    def manage(self, *args):
        env = {
            "DATABASE": json.dumps(self.database),
            "OPTIONS": json.dumps(self.options),
            "QUEUES": json.dumps(self.queues),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        script = self.project / "manage.py"
        return self._children.start(sys.executable, script, *args, cwd=self._folder, env=env)

    def shell(self, code, *options):
        source = f"exec({PRELUDE + inspect.cleandoc(code)!r}, {{}})"
        return self.manage("shell", "--verbosity", "0", "--command", source, *options).finish()

    def migrate(self):
        self.manage("migrate", "--run-syncdb").finish()

    def worker(self, *options):
        worker = self.manage("stowq_worker", *options)
        eventually(lambda: "worker ready" in worker.stderr or not worker.alive)
        assert worker.alive, worker.stderr
        return worker


@pytest.fixture
def site(children, tmp_path):
    return Site(children, tmp_path)


def test_tasks_run_and_their_results_are_found_from_any_process(site):
    site.migrate()
    shipping, counting = site.shell("""
        order = Order.objects.create(item="tea")
        result = ship.enqueue(order.pk, note="fragile")
        assert (result.status, result.attempts) == ("READY", 0) and len(result.id) < 64
        assert result.kwargs == {"note": "fragile"} and ship.get_result(result.id) == result
        print(result.id)
        print(asyncio.run(count_orders.aenqueue()).id)
    """)
    worker = site.manage("stowq_worker", "--burst", "--queues", "mail,default")
    assert worker.finish() == [
        f"signal {name} {status}"
        for name in ("count_orders", "ship")
        for status in ("RUNNING", "SUCCESSFUL")
    ]
    site.shell(f"""
        result = ship.get_result({shipping!r})
        assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])
        assert (result.args, result.kwargs) == ([1], {{"note": "fragile"}})
        assert result.return_value == {{"shipped": [1, "fragile"]}}
        assert result.enqueued_at <= result.started_at <= result.finished_at <= timezone.now()
        assert Order.objects.get().shipped
        other = asyncio.run(tasks.default_task_backend.aget_result({counting!r}))
        assert (other.return_value, other.task.queue_name) == (1, "mail")
        assert raises(exceptions.TaskResultMismatch, ship.get_result, {counting!r})
        assert raises(exceptions.TaskResultDoesNotExist, ship.get_result, "nonsense")
    """)


def test_failures_retries_timeouts_and_delays(site):
    site.options |= {
        "RETRY": {"delays": [0, 0]},
        "TASKS": {"shop.tasks.stuck": {"TIMEOUT": 0.1, "RETRY": {"attempts": 1}}},
    }
    worker = site.worker("--concurrency", "2")
    site.shell("""
        later = ship.using(run_after=timezone.now() + datetime.timedelta(hours=1)).enqueue(1)
        mended = finished(flaky.enqueue(2))
        assert mended.return_value == [3, mended.id, 2]
        assert [error.exception_class for error in mended.errors] == [OutOfStock, KeyError]
        dead = finished(flaky.enqueue(3))
        assert (dead.status, dead.attempts, dead.args) == ("FAILED", 3, [3])
        assert "in flaky" in dead.errors[-1].traceback
        [error] = finished(not_json.enqueue()).errors
        assert "not JSON data" in error.traceback and error.exception_class is TypeError
        [error] = finished(stuck.enqueue()).errors
        assert error.exception_class.__name__ == "JobTimeout"
        later.refresh()
        assert later.status == "READY"
        assert raises(TypeError, ship.enqueue, object())
        assert raises(exceptions.TaskException, ship.using, priority=101)
    """)
    worker.signal(signal.SIGTERM)
    assert worker.finish().count("signal flaky FAILED") == 1


def test_a_task_that_is_killed_for_the_last_time_is_announced_as_finished(site):
    site.options |= {"RETRY": {"attempts": 1}, "TASKS": {"shop.tasks.stuck": {"TIMEOUT": 0.1}}}
    site.shell("stuck.enqueue(), crash.enqueue()")
    worker = site.worker()
    announced = {worker.line() for _ in range(4)}
    assert {"signal stuck FAILED", "signal crash FAILED"} < announced


def test_the_worker_reloads_and_replaces_its_fresh_processes(site, tmp_path):
    worker = site.worker("--reload", "--max-jobs", "1", "--max-memory", "1GB")
    (tmp_path / "changed.py").touch()
    eventually(lambda: worker.stderr.count("worker ready") == 2)
    site.shell("for _ in range(2): assert finished(surroundings.enqueue(False)).return_value")
    assert "max_jobs=1" in worker.stderr


def test_a_tasks_module_that_cannot_be_imported_is_named_with_its_line(site, tmp_path):
    site.project = shutil.copytree(site.project, tmp_path / "project")
    (site.project / "shop/tasks.py").write_text("import missing_library")
    worker = site.manage("stowq_worker", "--burst")
    assert worker.wait() == 1
    assert 'tasks.py", line 1' in worker.stderr
    assert "missing_library" in worker.stderr


def test_a_running_task_has_its_start(site):
    site.worker()
    site.shell("""
        result = stuck.enqueue()
        while result.status == "READY":
            time.sleep(0.01)
            result.refresh()
        assert result.started_at == result.last_attempted_at <= timezone.now()
    """)


def test_a_task_may_have_another_name_than_its_function(site):
    [result] = site.shell("""
        print(wrap_later.get_result(wrap_later.enqueue("tea").id).id)
    """)
    site.manage("stowq_worker", "--burst").finish()
    site.shell(f"assert wrap_later.get_result({result!r}).return_value == 'wrapped tea'")


def test_two_tasks_cannot_share_a_path(site):
    site.shell("""
        import functools
        try:
            tasks.task(functools.wraps(wrap)(lambda item: "another function"))
        except exceptions.TaskException as error:
            assert "two tasks have the path 'shop.tasks.wrap'" in str(error)
        else:
            raise AssertionError
    """)


NAMES = ["emails.high", "emails:high", "emails-high", "für später", "q" * 64, "q" * 100]


@pytest.mark.parametrize("queues", [["default", "mail", *NAMES], []], ids=["listed", "any"])
def test_any_text_names_a_queue_and_ids_stay_under_64_characters(site, queues):
    site.queues = queues
    site.options["OUTBOX"] = "default"
    ids = site.shell(f"""
        for name in {NAMES!r}:
            print(surroundings.using(queue_name=name).enqueue(False).id)
            with transaction.atomic():
                print(surroundings.using(queue_name=name).enqueue(False).id)
    """)
    assert max(map(len, ids)) < 64
    site.manage("stowq_worker", "--burst", "--queues", "emails.high").finish()
    found = f"results = [surroundings.get_result(id) for id in {ids!r}]\n"
    ran = site.shell(found + "print(*(r.task.queue_name for r in results if r.is_finished))")
    assert ran == ["emails.high emails.high"]
    site.manage("stowq_worker", "--burst").finish()
    ran = site.shell(found + "for r in results[::2]: print(r.task.queue_name, r.status)")
    assert ran == [f"{name} SUCCESSFUL" for name in NAMES]


@pytest.mark.parametrize("concurrency", ["1", "2"])
def test_each_task_starts_from_the_settings_as_a_request_does(site, concurrency):
    site.worker("--concurrency", concurrency)
    site.shell("""
        for task in [surroundings, surroundings_async] * 3:
            seen = finished(task.enqueue(True)).return_value
            assert seen == ["en-us", "America/Chicago", "/shop/"], seen
    """)


def test_a_transaction_that_a_task_leaves_open_does_not_take_in_the_next(site):
    site.migrate()
    site.shell("place.enqueue('abandoned', True), place.enqueue('tea', False)")
    site.manage("stowq_worker", "--burst").finish()
    assert site.shell("print(*Order.objects.values_list('item', flat=True))") == ["tea"]


def test_a_job_can_name_only_a_django_task(site):
    site.shell(f"""
        import stowq
        app = stowq.Tasks({site.options["PATH"]!r})
        app.task(name="shop.tasks.not_a_task")(lambda args, kwargs: None).enqueue([], {{}})
    """)
    worker = site.manage("stowq_worker", "--burst")
    assert worker.finish() == []
    assert "jobs of shop.tasks.not_a_task wait for a worker" in worker.stderr


ATOMIC = """
    def order(fail):
        with transaction.atomic():
            result = ship.enqueue(Order.objects.create(item="tea").pk)
            assert ship.get_result(result.id).args == result.args
            results.append(result)
            assert not fail

    results = []
    assert raises(AssertionError, order, fail=True)
    order(fail=False)
    assert finished(results[1]).status == "SUCCESSFUL"
    assert raises(exceptions.TaskResultDoesNotExist, results[0].refresh)
    assert Order.objects.filter(shipped=False).count() == 0
    assert finished(count_orders.enqueue()).return_value == Order.objects.count()
"""


def test_with_the_outbox_a_task_is_part_of_the_transaction(site):
    site.options["OUTBOX"] = "default"
    site.migrate()
    worker = site.worker()
    site.shell(ATOMIC)
    worker.signal(signal.SIGTERM)
    assert worker.finish().count("signal ship RUNNING") == 1


def test_the_worker_outlives_a_restart_of_postgresql(site):
    with postgres() as server:
        name = server.new_database()
        site.database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": name,
            "HOST": server.host,
            "USER": "test",
        }
        site.options |= {"OUTBOX": "default", "RETRY": {"attempts": 1}}
        site.migrate()
        site.worker()
        recount = "assert recount.enqueue().result(60) == Order.objects.count()"
        site.shell(ATOMIC + "    " + recount)
        server.drop_connections(name)
        site.shell(ATOMIC + "    " + recount)


@pytest.mark.parametrize("options", [{}, {"OUTBOX": "default"}], ids=["plain", "outbox"])
def test_a_projects_own_tests_need_no_worker(site, options):
    site.options |= options
    run = site.manage("test", "shop")
    run.finish()
    assert "Ran 4 tests" in run.stderr
    assert not os.path.exists(site.options["PATH"])


@pytest.mark.parametrize("options", [{}, {"OUTBOX": "default"}], ids=["plain", "outbox"])
def test_priorities_job_options_and_schedules(site, options):
    site.options |= options | {"TASKS": {"shop.tasks.report": {"TENANT_RATE_LIMIT": "1/h"}}}
    run = site.manage("test", "option_tests")
    run.finish(timeout=150)
    assert "Ran 0 tests" not in run.stderr


def test_a_fresh_worker_keeps_priorities_and_a_stored_schedule(site):
    site.shell("""
        surroundings.enqueue(False), wrap_later.using(priority=1).enqueue("tea")
        tasks.default_task_backend.app.schedule("often", flaky, every=0.05, args=[0])
    """)
    worker, finished = site.worker(), []
    while not {"flaky", "surroundings"} <= set(finished):
        _, name, status = worker.line().split()
        finished += [name] * (status == "SUCCESSFUL")
    assert finished[0] == "wrap"


def test_the_admin_pages(site):
    run = site.manage("test", "admin_tests", "--settings", "admin_settings")
    run.finish(timeout=150)
    assert "Ran 0 tests" not in run.stderr


def test_the_admin_has_permissions_and_needs_no_table_or_migration(site):
    code = """
        from django.contrib.auth.models import Permission
        from django.core.management import call_command
        call_command("migrate", verbosity=0)
        call_command("check", fail_level="WARNING", stdout=io.StringIO())
        call_command("makemigrations", check=True, verbosity=0)
        call_command("dumpdata", exclude=["shop"], all=True, stdout=io.StringIO())
        ours = Permission.objects.filter(content_type__app_label__startswith="stowq")
        print(*sorted(each.codename for each in ours))
    """
    found = site.shell(code, "--settings", "admin_settings")
    assert found == ["change_job view_job view_schedule view_task view_worker"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs 'PATH'"),
        ({"PATH": "t", "RETRIES": 3}, "has no option 'RETRIES'"),
        ({"PATH": "t", "OUTBOX": "replica"}, "must be a key of DATABASES"),
        ({"PATH": "t", "TASKS": {"a.b": {"RATE_LIMIT": "fast"}}}, "such as '100/s'"),
        ({"PATH": "t", "TASKS": {"a.b": {"TENANT_CONCURRENCY": 0}}}, "must be at least 1"),
        # The check opens nothing, so no server is needed.
        (
            {
                "PATH": f"nats://127.0.0.1:{free_port()}/t",
                "TASKS": {"a.b": {"TENANT_CONCURRENCY": 1}},
            },
            "no tenants",
        ),
    ],
)
def test_wrong_settings_are_named_by_the_system_check(site, options, words):
    site.options = options
    check = site.manage("check")
    assert check.wait() == 1
    assert words in check.stderr
