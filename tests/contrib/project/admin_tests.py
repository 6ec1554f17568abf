"""The admin pages, through Django's test client."""

import html
import os
import re
import time
from pathlib import Path

from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.contrib.admin.utils import quote
from django.contrib.auth.models import Permission, User
from django.test import Client, TestCase, override_settings
from shop.api import tasks
from shop.tasks import echo, recount, report, wait_for_cancel

ROOT = "/admin/stowq_admin/"
JOBS = f"{ROOT}job/"
NAME = "\"'><script>alert(1)</script>{{ 7|add:7 }}"
MARKUP = f"{NAME}\u202e"
SHOWN = "&gt;&lt;script&gt;alert(1)&lt;/script&gt;{{ 7|add:7 }}"


def staff(*permissions, is_staff=True, **options):
    user = User.objects.create(username=f"user{User.objects.count()}", is_staff=is_staff)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    (client := Client(**options)).force_login(user)
    return client


def page_of(result):
    return f"{JOBS}{quote(result.id)}/"


def words(response):
    """What a reader sees, with each run of tags and spaces as one space."""
    assert response.status_code == 200, response.status_code
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", response.text).split()))


def listed(response):
    return re.findall(r'name="job" value="([^"]+)"', response.text)


class Base(TestCase):
    def setUp(self):
        self.app = tasks.default_task_backend.app
        self.client = staff("change_job", "view_task", "view_worker", "view_schedule")

    def state(self, result):
        return self.app.job(result.id).state


class Pages(Base):
    def setUp(self):
        super().setUp()
        self.test = self.enterContext(self.app.testing())

    def test_each_page_needs_its_own_permission(self):
        detail = page_of(echo.enqueue())
        pages = {f"{ROOT}{name}/": name for name in ("job", "task", "worker", "schedule")}
        for granted in [*pages.values(), "nothing"]:
            client = staff(f"view_{granted}")
            index = client.get("/admin/").text
            for url, name in {**pages, detail: "job"}.items():
                self.assertEqual(client.get(url).status_code, 200 if name == granted else 403)
                self.assertEqual(f"{ROOT}{name}/" in index, name == granted)
        for outsider in (Client(), staff("view_job", "change_job", is_staff=False)):
            for url in [*pages, detail]:
                self.assertIn("/admin/login/", outsider.get(url).url)

    def test_viewing_is_not_changing(self):
        result, viewer = echo.enqueue(), staff("view_job")
        for url in (JOBS, page_of(result)):
            self.assertNotContains(viewer.get(url), 'name="action"')
            self.assertContains(self.client.get(url), 'name="action"')
            response = viewer.post(url, {"action": "cancel", "job": result.id})
            self.assertEqual(response.status_code, 403)
        self.assertEqual(self.state(result), "queued")

    def test_a_change_needs_a_post_with_the_pages_token(self):
        client = staff("change_job", enforce_csrf_checks=True)
        for url_of in (lambda result: JOBS, page_of):
            result = echo.enqueue()
            url, form = url_of(result), {"action": "cancel", "job": result.id}
            tokens = re.findall(r'csrfmiddlewaretoken" value="(\w+)"', client.get(url, form).text)
            self.assertEqual(client.post(url, form).status_code, 403)
            self.assertEqual(self.state(result), "queued")
            client.post(url, form | {"csrfmiddlewaretoken": tokens[-1]})
            self.assertEqual(self.state(result), "cancelled")

    def test_selected_jobs_are_cancelled_or_retried_and_that_is_logged(self):
        dead = report.enqueue("no", fail=True)
        self.test.drain()
        waiting = echo.enqueue()
        both = [dead.id, waiting.id, "nonsense"]
        response = self.client.post(JOBS, {"action": "cancel", "job": both}, follow=True)
        self.assertIn("Cancelled 1 job. Skipped 2 jobs: a job must be waiting", words(response))
        self.assertEqual([self.state(dead), self.state(waiting)], ["dead", "cancelled"])
        self.client.post(JOBS, {"action": "retry", "job": both})
        self.assertEqual([self.state(dead), self.state(waiting)], ["queued", "cancelled"])
        logged = [(each.get_admin_url(), each.change_message) for each in LogEntry.objects.all()]
        self.assertCountEqual(
            logged, [(page_of(waiting), "Cancelled."), (page_of(dead), "Retried.")]
        )
        self.assertEqual(self.client.post(JOBS, {"action": "delete"}).status_code, 400)

    def test_the_list_is_filtered_and_paged(self):
        dead = report.enqueue("no", fail=True)
        self.test.drain()
        made = [echo.using(tenant="a&b").enqueue(n).id for n in range(101)]
        echo.enqueue()
        for chosen in ({"state": "dead"}, {"task": "shop.tasks.report"}, {"queue": "default"}):
            self.assertEqual(listed(self.client.get(JOBS, chosen)), [dead.id])
        first = self.client.get(JOBS, {"tenant": "a&b"})
        [link] = re.findall(r'href="([^"]+)" rel="next"', first.text)
        second = self.client.get(JOBS + html.unescape(link))
        self.assertEqual(listed(first) + listed(second), made[::-1])
        self.assertNotContains(second, 'rel="next"')
        self.assertIn("No worker is running", words(first))

    def test_a_job_is_found_by_its_id_or_name(self):
        result = echo.using(job_name="invoice 17").enqueue()
        for sought in (f" {result.id} ", "invoice 17"):
            self.assertRedirects(self.client.get(JOBS, {"q": sought}), page_of(result))

    def test_bad_input_gets_an_answer(self):
        for text in (MARKUP, "\0", "x" * 5000):
            for name in ("q", "state", "task", "queue", "tenant", "before"):
                response = self.client.get(JOBS, {name: text})
                self.assertNotContains(response, "<script>alert")
            self.assertEqual(self.client.get(JOBS, {"backend": text}).status_code, 404)
        self.assertIn("No job has this id or name", words(self.client.get(JOBS, {"q": "x"})))
        self.assertEqual(self.client.get(f"{JOBS}nonsense/").status_code, 404)

    def test_a_jobs_page_has_all_that_is_known(self):
        done = report.using(key="k1", tenant="acme", priority=3).enqueue("x" * 300)
        dead = report.using(after=[done]).enqueue("broken", fail=True)
        blocked = echo.using(after=[dead]).enqueue(1, two=2)
        own = recount.enqueue()
        self.test.drain()
        text = words(self.client.get(page_of(done)))
        for fact in ("State succeeded", "Priority 3", "Key k1", "Tenant acme"):
            self.assertIn(fact, text)
        self.assertIn(f"Arguments {'x' * 300!r} Result {'x' * 300!r}", text)
        response = self.client.get(page_of(dead))
        for fact in ("Arguments 'broken', fail=True", "2,000: broken", "raise GiveUp(text)"):
            self.assertIn(fact, words(response))
        self.assertRegex(words(response), r"Step Finished Result broken [\d: -]+ 'broken'")
        for part in (page_of(done), page_of(blocked), '<progress value="1234" max="2000">'):
            self.assertContains(response, part)
        self.assertIn("Arguments 1, two=2", words(self.client.get(page_of(blocked))))
        self.assertIn("Result 0", words(self.client.get(page_of(own))))
        response = self.client.post(page_of(blocked), {"action": "cancel"}, follow=True)
        self.assertIn("State cancelled: a cancel was asked for", words(response))

    def test_users_text_stays_text(self):
        marked = report.using(key=MARKUP, tenant=MARKUP, headers={MARKUP: MARKUP})
        done = marked.using(job_name=NAME).enqueue(MARKUP)
        dead = marked.using(after=[done]).enqueue(MARKUP, fail=True)
        self.app.schedule(NAME, echo, every=3600, args=[MARKUP])
        self.app.task(name=NAME)(lambda: None).enqueue()
        self.test.drain()
        for url in (JOBS, page_of(done), page_of(dead), f"{ROOT}schedule/", f"{ROOT}task/"):
            response = self.client.get(url)
            self.assertContains(response, SHOWN)
            self.assertNotContains(response, "<script>alert")
            self.assertNotContains(response, "\u202e")

    def test_each_task_has_its_figures(self):
        for fail in (False, False, False, True):
            report.enqueue("text", fail=fail)
        self.test.drain()
        report.enqueue("text")
        response = self.client.get(f"{ROOT}task/")
        self.assertRegex(words(response), r"report 0 1 0 0 3 1 0 0.05 3 1 [\d.]+m?s [\d.]+m?s ")
        self.assertIn("default 0 1 0 0 3 1 0", words(response))
        link = re.findall(r'href="([^"]+task=[^"]+succeeded)"', response.text)[0]
        self.assertEqual(len(listed(self.client.get(html.unescape(link)))), 3)

    def test_schedules_show_their_next_tick_in_the_sites_time_zone(self):
        self.app.schedule("digest", echo, cron="0 18 * * *", tz="Asia/Tokyo", args=[17])
        for use_tz in (True, False):
            with override_settings(USE_TZ=use_tz, TIME_ZONE="Asia/Kolkata"):
                text = words(self.client.get(f"{ROOT}schedule/"))
            self.assertRegex(text, r"digest shop.tasks.echo 17 mail .*Tokyo\) [\d-]+ 14:30:00")
        self.assertIn("shop.tasks.tidy", text)

    def test_each_back_end_of_stowqs_has_its_jobs(self):
        with tasks.task_backends["second"].app.testing():
            first, second = echo.enqueue(), echo.using(backend="second").enqueue()
            self.assertEqual(listed(self.client.get(JOBS)), [first.id])
            self.assertEqual(listed(self.client.get(JOBS, {"backend": "second"})), [second.id])
            self.assertEqual(self.client.get(JOBS, {"backend": "dummy"}).status_code, 404)
            self.client.post(page_of(second), {"action": "cancel"})
            second.refresh()
            self.assertEqual((second.status, self.state(first)), ("FAILED", "queued"))

    def test_a_site_of_ones_own_links_to_itself(self):
        result = echo.enqueue()
        response = self.client.get("/own/stowq_admin/job/", {"q": result.id}, follow=True)
        self.assertIn(result.id, words(response))
        for each in (response, self.client.get("/own/stowq_admin/job/")):
            self.assertNotContains(each, '"/admin/')


class WithoutTheTestClock(Base):
    def test_a_worker_is_listed_and_its_job_is_stopped(self):
        result = wait_for_cancel.enqueue()
        with self.app.worker(processes=0):
            while self.state(result) != "running":
                time.sleep(0.01)
            response = self.client.get(f"{ROOT}worker/")
            self.assertContains(response, f">{os.getpid()}<")
            self.assertContains(response, page_of(result))
            self.assertNotContains(staff("view_worker").get(f"{ROOT}worker/"), result.id)
            self.assertNotContains(self.client.get(JOBS), "No worker is running")
            self.assertContains(self.client.get(page_of(result)), 'value="stop"')
            self.client.post(page_of(result), {"action": "stop"})
            while self.state(result) == "running":
                time.sleep(0.01)
        self.assertEqual(self.state(result), "cancelled")
        self.assertContains(self.client.get(f"{ROOT}worker/"), "No worker is running")

    def test_a_store_that_cannot_be_opened_is_named(self):
        Path("a file").touch()
        broken = {**settings.TASKS["default"], "OPTIONS": {"PATH": "a file/tasks"}}
        with override_settings(TASKS={"default": broken}):
            self.assertContains(self.client.get(JOBS), "a file", status_code=503)
