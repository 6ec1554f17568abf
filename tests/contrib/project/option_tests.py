"""Priorities, the options of a job, and schedules, as a project's own tests would use them."""

import copy
from datetime import UTC, datetime

from django.conf import settings
from django.db import transaction
from django.test import TransactionTestCase, override_settings
from shop.api import exceptions, signals, tasks
from shop.tasks import echo, flaky, gather, new_year, not_a_task, recount, report, ship

import stowq
from stowq.tasks import JobCancelled

backend = tasks.default_task_backend


class Base(TransactionTestCase):
    def setUp(self):
        self.app, self.started = backend.app, []
        self.test = self.enterContext(self.app.testing(now=datetime(2030, 1, 1, tzinfo=UTC)))
        signals.task_started.connect(self.note)
        self.addCleanup(signals.task_started.disconnect, self.note)

    def note(self, task_result, **kwargs):
        self.started.append(task_result)

    def order(self):
        self.test.drain()
        return [each.args[0] for each in self.started]


class Options(Base):
    def test_a_higher_priority_goes_first_and_is_the_results(self):
        made = [echo.using(priority=each).enqueue(each) for each in (-100, 0, 100, 5.0)]
        made.append(echo.enqueue(7))
        self.assertEqual([backend.get_result(each.id) for each in made], made)
        self.assertEqual(self.order(), [100, 7, 5, 0, -100])
        for each in [*self.started, *(backend.get_result(each.id) for each in made)]:
            self.assertEqual(each.task.priority, each.args[0])

    def test_a_keys_order_beats_priority(self):
        keyed = echo.using(key="account")
        keyed.using(priority=0).enqueue("first")
        keyed.using(priority=9).enqueue("second")
        self.assertEqual(self.order(), ["first", "second"])

    def test_tenants_take_turns(self):
        for tenant in "aaab":
            echo.using(tenant=tenant).enqueue(tenant)
        self.assertEqual(self.order(), list("abaa"))

    def test_each_tenant_has_the_limit_of_the_settings(self):
        for tenant in "aab":
            report.using(tenant=tenant).enqueue(tenant)
        self.assertEqual(self.order(), list("ab"))
        self.test.run_for(3601)
        self.assertEqual(self.order(), list("aba"))

    def test_an_expired_task_has_failed(self):
        result = echo.using(expires=10).enqueue()
        self.test.advance(11)
        self.assertEqual(self.order(), [])
        result.refresh()
        self.assertEqual(result.status, "FAILED")
        self.assertIn("expired", result.errors[-1].traceback)

    def test_unique_and_job_name_return_the_earlier_task_as_it_stands(self):
        for option in ("unique", "job_name", "dedup_id"):
            first = echo.using(**{option: "doc"}).enqueue(option)
            self.assertEqual(echo.using(**{option: "doc"}).enqueue("ignored"), first)
        self.assertEqual(self.order(), ["unique", "job_name", "dedup_id"])
        again = echo.using(job_name="doc").enqueue("ignored")
        self.assertEqual(again.return_value, [["job_name"], {}])

    def test_debounce_gives_the_task_new_arguments(self):
        first = echo.using(debounce="doc").enqueue("old")
        second = echo.using(debounce="doc").enqueue("new")
        self.assertEqual((second.id, second.args), (first.id, ["new"]))
        self.assertEqual(self.order(), ["new"])

    def test_options_hold_in_a_transaction(self):
        with transaction.atomic():
            made = [echo.using(unique="doc", tenant="acme").enqueue(n) for n in (1, 2)]
            self.assertEqual(backend.get_result(made[0].id), made[0])
        self.assertEqual(self.order(), [1])
        for each in made:
            self.assertEqual(backend.get_result(each.id).return_value, [[1], {}])
            self.assertEqual(self.app.job(each.id).info().tenant, "acme")

    def test_a_blocked_task_is_ready_and_then_gets_the_results(self):
        parts = (echo.enqueue(n) for n in (1, 2))
        joined = gather.using(after=parts).enqueue()
        last = echo.using(after=[joined.id]).enqueue("last", note=1)
        self.assertEqual(backend.get_result(last.id), last)
        self.assertEqual((self.app.job(last.id).state, last.status), ("blocked", "READY"))
        self.test.drain()
        joined.refresh()
        self.assertEqual(joined.return_value, [[[1], {}], [[2], {}]])

    def test_a_cancelled_task_has_failed_and_says_why(self):
        first = echo.enqueue()
        never = echo.using(after=[first]).enqueue()
        self.app.job(first.id).cancel()
        for each in (first, never):
            each.refresh()
            [error] = each.errors
            self.assertEqual((each.status, error.exception_class), ("FAILED", JobCancelled))
            self.assertIn(self.app.job(each.id).info().reason, error.traceback)
            self.assertIsNotNone(each.finished_at)

    def test_a_task_has_a_retry_of_its_own(self):
        result = flaky.using(retry=stowq.Retry(attempts=1)).enqueue(1)
        self.test.drain()
        result.refresh()
        self.assertEqual(result.status, "FAILED")

    def test_a_copy_keeps_its_options(self):
        result = copy.copy(echo.using(key="account")).enqueue()
        self.assertEqual(self.app.job(result.id).info().key, "account")

    def test_wrong_options_are_refused_and_store_nothing(self):
        with self.assertRaisesRegex(TypeError, "no option 'delay'.*run_after"):
            echo.using(delay=3)
        for options in ({"tenant": ""}, {"unique": "a", "debounce": "b"}, {"when": "failed"}):
            with self.assertRaises(ValueError):
                echo.using(**options).enqueue()
        self.assertEqual(self.app.jobs(), [])

    def test_another_kind_of_back_end_does_not_get_options_that_it_would_ignore(self):
        other = {"BACKEND": f"{tasks.__name__}.backends.dummy.DummyBackend"}
        with override_settings(TASKS={**settings.TASKS, "other": other}):
            self.assertEqual(ship.using(backend="other").enqueue(1).backend, "other")
            with self.assertRaisesRegex(exceptions.TaskException, "would ignore key"):
                ship.using(key="account").using(backend="other")


class Schedules(Base):
    def test_a_stored_schedule_keeps_arguments_queue_and_priority(self):
        self.app.schedule("digest", echo.using(priority=2), every=60, args=[1], kwargs={"a": (2,)})
        self.app.schedule("by path", "shop.tasks.echo", cron="2 * * * *")
        self.test.run_for(150)
        self.assertTrue(self.app.unschedule("digest"))
        self.test.run_for(150)
        results = [backend.get_result(each.id) for each in self.started]
        seen = sorted((r.task.priority, r.task.queue_name, r.return_value) for r in results)
        self.assertEqual(seen, [(2, "mail", [[1], {"a": [2]}])] * 2 + [(7, "mail", [[], {}])])

    def test_stowqs_own_tasks_are_scheduled_as_before(self):
        self.app.schedule("count", recount.name, every=60)
        self.test.run_for(61)
        self.assertEqual([job.state for job in self.app.jobs(task=recount)], ["succeeded"])

    def test_cron_stacks_on_a_django_task(self):
        self.test.run_for(4 * 3600)
        [result] = (new_year.get_result(each.id) for each in self.started)
        self.assertEqual((result.return_value, result.args), ("cheers", []))
        self.assertEqual((result.task.priority, result.task.queue_name), (-3, "mail"))

    def test_a_schedule_that_could_not_be_kept_is_refused(self):
        with self.assertRaisesRegex(TypeError, "missing a required argument: 'text'"):
            self.app.cron("@daily")(report)
        with self.assertRaisesRegex(TypeError, "too many"):
            self.app.schedule("x", ship, every=1, args=[1, 2])
        with self.assertRaisesRegex(TypeError, "must be a tuple"):
            self.app.schedule("x", echo, every=1, args="text")
        with self.assertRaisesRegex(ValueError, "but not key"):
            self.app.schedule("x", echo.using(key="k"), every=1)
        with self.assertRaisesRegex(ValueError, "not a task"):
            self.app.schedule("x", f"shop.tasks.{not_a_task.__name__}", every=1)
        self.assertFalse(any(each.is_stored for each in self.app.schedules()))
