import http.server
import os
import re
import threading
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

import stowq
from rig.mishaps import ESCAPES, HTML, bury, work
from rig.processes import free_port
from rig.queues import counts, take
from rig.shell import sh
from rig.waiting import DEADLINE, eventually
from stowq.tasks import current_job
from streams.servers import Server
from streams.workers import Group

expect.set_options(timeout=DEADLINE * 1000)


def mounted_dashboard(path, port):
    import uvicorn
    from fastapi import FastAPI

    from stowq.ui import create_app

    app = FastAPI()
    app.mount("/ops/queue", create_app(path, token="a+token/with=signs%", read_only=True))
    uvicorn.run(app, host="127.0.0.1", port=port)


@pytest.fixture
def server(queue, children):
    child = children.stowq("ui", queue.path, "--port", 0)
    child.link = child.line()
    return child


@pytest.fixture
def page(browser):
    """A page on which no script may fail, and which may ask nothing of another host."""
    with browser.new_context() as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("console", lambda note: "Policy" in note.text and faults.append(note.text))
        opened.on("request", lambda asked: "//127.0.0.1:" in asked.url or faults.append(asked.url))
        yield opened
        assert faults == []


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def visit(page, name):
    tabs = page.get_by_role("navigation", name="Pages")
    tabs.get_by_role("link", name=re.compile(f"^{name}")).click()


def cells(place, text):
    return place.get_by_role("row").filter(has_text=text).get_by_role("cell")


def panel(page, name):
    return page.get_by_role("region", name=name)


def assert_html_is_text(page):
    expect(page.locator("main img, main script, dialog img, dialog script")).to_have_count(0)
    assert "owned" not in page.title()


def test_the_night(queue, server, page):
    def buggy(job):
        raise ValueError(f"{HTML} has no preset")

    queue.enqueue({"caption": HTML, "width": "wide"}, key=HTML, headers={"from": HTML})
    queue.enqueue_many({"caption": HTML, "width": n} for n in range(49))
    work(queue, buggy)
    sh("stats", queue.path, "--check", status=3)

    page.goto(server.link)
    page.locator(".tile.alarm", has_text="50").click()
    assert "token" not in page.url
    cause = page.locator(".cause")
    expect(cause).to_have_count(1)
    expect(cause.get_by_role("heading")).to_have_text(f"ValueError: {HTML} has no preset")
    cause.get_by_text("Traceback", exact=True).click()
    expect(cause.locator("pre")).to_contain_text("in buggy")
    cause.get_by_role("link", name="List all 50").click()
    expect(cause.locator("tbody tr")).to_have_count(50)

    cause.get_by_role("row").filter(has_text="wide").get_by_role("button", name="Edit").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("dd", has_text=HTML)).to_have_count(2)
    assert_html_is_text(page)
    value = dialog.get_by_label("New value")
    mended = value.input_value().replace('"wide"', "1280")
    value.fill(mended[:-1])
    button(dialog, "Save and retry").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Not JSON")
    value.fill(mended)
    button(dialog, "Save and retry").click()

    button(page, "Retry 49").click()
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
    visit(page, "Messages")
    expect(page.locator("td.value", has_text="<script>")).to_have_count(50)
    assert_html_is_text(page)
    done = work(queue, lambda job: int(job["width"]))
    assert sorted(job["width"] for job in done) == [*range(49), 1280]
    assert {job["caption"] for job in done} == {HTML}
    assert sh("stats", queue.path, "--check").out == "OK\n"


def test_dropping_says_how_much_and_asks(queue, server, page):
    first, *_ = [bury(queue, n, "why") for n in range(3)]
    page.goto(server.link)
    visit(page, "Dead letters")
    button(page, "Drop 3").click()
    expect(page.get_by_role("dialog")).to_contain_text("deletes 3 messages for good")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    button(page, f"Drop message {first}").click()
    button(page.get_by_role("dialog"), "Drop").click()
    expect(button(page, "Drop 2")).to_be_visible()
    assert counts(queue) == {"dead": 2}
    button(page, "Drop 2").click()
    button(page.get_by_role("dialog"), "Drop").click()
    expect(page.get_by_role("heading", name="No dead letters")).to_be_visible()
    assert counts(queue) == {}


def test_the_keyboard_pauses_and_resumes_and_keeps_its_place(queue, server, page):
    queue.add_group("default")
    page.goto(server.link)
    pause = button(page, "Pause default")
    expect(pause).to_be_visible()
    for _ in range(20):
        page.keyboard.press("Tab")
        if pause.evaluate("button => button === document.activeElement"):
            break
    page.keyboard.press("Enter")
    expect(button(page, "Resume default")).to_be_focused()
    assert queue.stats().paused
    page.keyboard.press("Enter")
    expect(pause).to_be_focused()
    assert not queue.stats().paused


def test_charts_holders_and_the_browser_follow_the_queue(queue, server, page):
    page.goto(server.link)
    expect(page.locator(".chart polyline")).to_have_count(6)
    positions = queue.enqueue_many(f"job {n}" for n in range(120))
    held = take(queue.reader())
    expect(page.locator(".legend").first).to_contain_text("Ready 119")
    visit(page, "In flight")
    expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile(f"PID {os.getpid()}.*job 0"))
    held.ack()
    expect(page.get_by_role("heading", name="Nothing is in flight")).to_be_visible()
    visit(page, "Messages")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("td.value").first).to_have_text("job 51")
    page.get_by_label("From position").fill(str(positions[118]))
    page.keyboard.press("Enter")
    expect(page.locator("td.value")).to_have_text(["job 118", "job 119"])


def test_a_message_on_loan_is_shown_with_no_process(tmp_path, children, page):
    stream = Server(children, tmp_path / "streams").create("orders")
    group = Group.add(stream)
    stream.send(b"order 17")
    lent = group.receive()
    page.goto(children.stowq("ui", stream.server.path, "--port", 0).line())
    visit(page, "In flight")
    expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile("An HTTP worker.*order 17"))
    group.settle("ack", lent)
    expect(page.get_by_role("heading", name="Nothing is in flight")).to_be_visible()


def test_a_tile_leads_to_the_group_that_has_its_messages(queue, server, page):
    queue.enqueue("hello")
    queue.add_group("ahead", start="latest")
    queue.add_group("behind")
    page.goto(server.link)
    page.locator(".tile", has_text="Ready").click()
    expect(page.locator("td.value")).to_have_text("hello")
    expect(page.get_by_text("Group behind.")).to_be_visible()


def test_priorities_tenants_expiry_and_completion_show(queue, server, page):
    queue.limit_tenants("5/m", concurrency=2)
    queue.enqueue("late", expires=datetime(2001, 1, 1, tzinfo=UTC))
    queue.enqueue("urgent", priority=7, tenant=HTML, expires=3 * 86400 + 3000)
    queue.enqueue_many(stowq.Item("plain", tenant="large") for _ in range(3))
    queue.complete()
    counted = []
    page.on("request", lambda asked: "api/tenants" in asked.url and counted.append(asked))

    page.goto(server.link)
    expect(page.locator(".tile", has_text="Expired")).to_have_text("Expired1")
    expect(page.get_by_text("complete", exact=True)).to_be_visible()
    visit(page, "Messages")
    expect(cells(page, "urgent")).to_contain_text([HTML, "7", "in 3d", "urgent"])
    button(page, "Show message 1").click()
    expect(page.locator("dialog dd")).to_contain_text([HTML, "7", "in 3d"])
    assert_html_is_text(page)
    page.keyboard.press("Escape")

    visit(page, "Tenants")
    expect(page.locator("td.value")).to_have_text(["large", HTML])
    expect(page.get_by_text("may start 5/m, and have 2 in flight")).to_be_visible()
    assert_html_is_text(page)
    queue.reopen()
    queue.enqueue("new", tenant="newcomer")
    expect(page.get_by_text("complete", exact=True)).to_be_hidden()
    button(page, "Count again").click()
    expect(page.locator("td.value")).to_have_count(3)
    assert len(counted) == 2


def test_a_workflow_is_found_followed_retried_and_stopped(app, tmp_path, children, page):
    is_mended = threading.Event()

    @app.task(name=f"read {HTML}", retry=stowq.Retry(attempts=1))
    def read(text: str) -> str:
        if not is_mended.is_set():
            raise ValueError(text)
        return "all read"

    @app.task(name="merge")
    def merge(text: str) -> None:
        me = current_job()
        me.step(HTML, lambda: "stapled")
        me.progress(3, 4, text + ESCAPES)
        while not me.cancelled:
            time.sleep(0.01)

    first = read.using(tenant=HTML, headers={"from": HTML}).enqueue(HTML)
    second = merge.using(after=[first], job_name=HTML).enqueue(HTML)
    merge.using(after=[second], when="ended", delay=3600).enqueue("never")
    page.goto(children.stowq("ui", tmp_path / "tasks", "--port", 0).line())
    notice, title = page.locator("#notice"), page.locator("h2.title")
    expect(notice).to_contain_text("No worker is running")
    expect(page.get_by_role("link", name="Messages")).to_have_count(0)

    with app.worker(processes=0, grace=0):
        expect(notice).to_be_hidden()
        visit(page, "Jobs")
        page.get_by_label("Job id or name").fill("no such name")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("No job has that id or name")
        page.get_by_label("Job id or name").fill(HTML)
        page.keyboard.press("Enter")
        expect(title).to_have_text("merge blocked")
        nodes = panel(page, "Graph").get_by_role("link")
        expect(nodes).to_have_count(3)
        expect(page.locator(".graph .edge")).to_have_count(2)
        assert_html_is_text(page)

        nodes.filter(has_text="dead").click()
        expect(title).to_have_text(f"read {HTML} dead")
        expect(nodes).to_have_count(3)
        expect(panel(page, "Failures")).to_contain_text(f"ValueError: {HTML}")
        expect(panel(page, "Arguments").locator("pre")).to_contain_text("<script>")
        expect(page.locator("dd", has_text=HTML)).to_have_count(3)
        assert_html_is_text(page)
        is_mended.set()
        button(page, "Retry").click()
        expect(panel(page, "Arguments")).to_contain_text("'all read'")

        visit(page, "Tasks")
        expect(cells(page, "read").nth(7)).to_have_text("1")
        expect(page.get_by_role("img", name=re.compile(": 1 job$"))).to_have_count(1)
        assert_html_is_text(page)
        visit(page, "Workers")
        cells(page, f"PID {os.getpid()}").get_by_role("link", name=HTML).click()
        expect(page.locator(".progress")).to_contain_text(f"3 of 4{HTML}\\x1b]0;owned")
        expect(cells(panel(page, "Steps"), HTML)).to_contain_text([HTML, "'stapled'"])
        assert_html_is_text(page)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        button(page, "Stop").click()
        button(page.get_by_role("dialog"), "Stop job").click()
        expect(title).to_have_text("merge cancelled")
    assert (first.state, second.state) == ("succeeded", "cancelled")
    visit(page, "Workers")
    expect(page.get_by_role("heading", name="No worker is running")).to_be_visible()


def test_a_dead_job_is_mended_from_its_page(app, tmp_path, children, page):
    divide = app.task(name="divide", retry=stowq.Retry(attempts=1))(lambda by: 1 / by)
    job = divide.using(job_name="halve").enqueue(0)
    app.task(name="lonely", queue="mail")(lambda: None).enqueue()
    app.cron("0 0 1 1 *", name="yearly")(lambda: None)
    with app.worker(processes=0, queues=["default"]):
        page.goto(children.stowq("ui", tmp_path / "tasks", "--port", 0).line())
        expect(page.locator("#notice")).to_contain_text("No worker serves the queue mail.")
        visit(page, "Schedules")
        expect(cells(page, "yearly")).to_contain_text(["@app.cron", "0 0 1 1 * UTC"])
        visit(page, "Dead jobs")
        page.get_by_role("link", name=job.id[-8:]).click()
        button(page, "Edit arguments").click()
        page.get_by_label("New value").fill('{"by": 2}')
        button(page, "Save and retry").click()
        expect(page.locator("h2.title")).to_have_text("divide succeeded")
    assert job.result() == 0.5


def test_jobs_are_filtered_paged_and_cancelled(app, tmp_path, children, page):
    send, purge = (app.task(name=name)(lambda text: None) for name in ("send", "purge"))
    odd = f"a&b=c?#\t{HTML}"
    oldest = send.using(tenant=odd).enqueue("oldest")
    send.using(tenant="plain").enqueue_many((f"n{n}",) for n in range(50))
    purge.using(tenant=odd, delay=3600).enqueue("later")
    app.schedule(HTML, purge, every=2 * 86400 + 3000, args=(HTML,))
    page.goto(children.stowq("ui", tmp_path / "tasks", "--port", 0).line())
    arguments = page.locator("td.value")

    page.locator(".tile", has_text="Queued").click()
    expect(arguments.first).to_have_text("text='n49'")
    page.get_by_role("link", name="Older").click()
    expect(arguments).to_have_text(["text='oldest'"])
    page.get_by_role("link", name=HTML).click()
    expect(page).to_have_url(re.compile("tenant="))
    page.get_by_role("navigation", name="States").get_by_role(
        "link", name="All", exact=True
    ).click()
    expect(arguments).to_have_text(["text='later'", "text='oldest'"])
    assert_html_is_text(page)
    page.get_by_role("combobox", name="Task").select_option("send")
    expect(arguments).to_have_text(["text='oldest'"])
    button(page, f"Cancel job …{oldest.id[-8:]}").click()
    button(page.get_by_role("dialog"), "Cancel job").click()
    expect(cells(page, "oldest")).to_contain_text(["cancelled"])
    assert oldest.state == "cancelled"
    page.get_by_label("Tenant").fill("plain")
    page.keyboard.press("Enter")
    expect(arguments).to_have_count(50)

    visit(page, "Schedules")
    expect(cells(page, "purge")).to_contain_text([HTML, "purge", "every 2d", "in 2d", "<script>"])
    assert_html_is_text(page)


def test_light_and_dark_follow_the_system_until_one_is_chosen(server, page):
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 23)"
    page.goto(server.link)
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    button(page, "Theme: system").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_missing_token_and_a_lost_server_are_explained(server, page):
    page.goto(server.link.partition("#")[0])
    expect(page.get_by_role("heading", name="A token is needed")).to_be_visible()
    for typed, heading in [("wrong", "That token is not valid"), (server.link, "Throughput")]:
        page.get_by_label("Token").fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=heading)).to_be_visible()
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_it_works_mounted_in_another_application_and_read_only(queue, page, children):
    bury(queue, "dead", "why")
    queue.enqueue("hello")
    port = free_port()
    child = children.python(mounted_dashboard, queue.path, port)
    eventually(lambda: "Uvicorn running" in child.stderr)
    page.goto(f"http://127.0.0.1:{port}/ops/queue#token=a+token/with=signs%25")
    buttons = page.get_by_role("main").get_by_role("button")
    expect(page.get_by_role("table", name="Groups")).to_be_visible()
    expect(page.get_by_text("read-only")).to_be_visible()
    expect(buttons).to_have_count(0)
    visit(page, "Messages")
    expect(page.locator("td.value")).to_have_text("hello")
    visit(page, "Dead letters")
    expect(buttons).to_have_text(["Find", "0"])


class Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


def test_a_page_of_another_origin_can_neither_read_nor_change(queue, server, browser):
    base, _, token = server.link.partition("#token=")
    attempts = """async ([base, token]) => {
        const headers = {authorization: `Bearer ${token}`};
        const tries = [
            fetch(`${base}api/overview`, {credentials: "include"}),
            fetch(`${base}api/overview`, {headers}),
            fetch(`${base}api/pause`, {method: "POST", body: "{}", headers}),
            fetch(`${base}api/pause`, {method: "POST", body: "{}", mode: "no-cors"}),
        ];
        return (await Promise.allSettled(tries)).map((each) => each.value?.ok ?? false);
    }"""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other,
        browser.new_context() as context,
    ):
        threading.Thread(target=other.serve_forever, daemon=True).start()
        ours, theirs = context.new_page(), context.new_page()
        ours.goto(server.link)
        theirs.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
        assert theirs.evaluate(attempts, [base, token]) == [False] * 4
        assert not queue.stats().paused
        assert ours.evaluate(attempts, [base, token]) == [False, True, True, False]
        assert queue.stats().paused
