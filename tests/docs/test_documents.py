"""The pipeline in docs/examples/documents."""

import itertools
import os
import random
import signal
import sys
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager
from importlib import import_module
from uuid import UUID

import pytest

import stowq
from rig import disks, needs
from rig.pages import ROOT
from rig.processes import free_port, wait_for_port
from rig.waiting import DEADLINE, eventually

EXAMPLE = ROOT / "docs" / "examples" / "documents"
KILLS = 100
TENANTS = ["acme", "globex", "initech"]
PAGE = 2000


def text_of(number):
    """One to four pages, no two of which are alike."""
    return "".join(f"page {n} of {number}".ljust(PAGE, ".") for n in range(1 + number % 4))


def load_pipeline():
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(EXAMPLE))
    return import_module("pipeline")


def victim(pipeline, report, number):
    """Uploads the document `number` unless that is None, and works. It reports what it begins."""

    def say(*words):
        os.write(report, f"{' '.join(map(str, words))}\n".encode())

    @pipeline.app.around_job
    @contextmanager
    def running(job):
        say("runs", job.id, job.attempt, pipeline.app.job(job.id).info().name)
        yield

    @pipeline.app.around_enqueue
    @contextmanager
    def enqueueing(job):
        say("enqueues")
        yield

    if number is not None:
        pipeline.upload(UUID(int=number), TENANTS[number % len(TENANTS)], text_of(number))
        say("uploaded", number)
    pipeline.app.worker(processes=0, concurrency=3, burst=True).run()


def kill_workers(kills, number):
    """Kills each victim a moment after one of its reports, which it prints.

    The victims are forks, since a hundred interpreters would spend their time in imports. An upload
    that was not confirmed is made again, as its client would.
    """
    pipeline, chance = load_pipeline(), random.Random(number)
    pipeline.recognize = str.upper
    for module in ("_worker.worker", "_store.listing", "_store.directory"):
        import_module(f"stowq.tasks.{module}")
    uploads = True
    while kills:
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                victim(pipeline, writing, number if uploads else None)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        os.close(writing)
        with open(reading) as reports:
            lines = list(itertools.islice(reports, chance.randint(1, 7)))
            time.sleep(chance.uniform(0, 0.006))
            os.kill(pid, signal.SIGKILL)
            lines += reports
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        print(*lines, sep="", end="")
        if f"uploaded {number}\n" in lines:
            number, uploads = number + 1, False
        # One that ran out of work does not count.
        kills -= status != 0
        uploads = uploads or status == 0 or chance.random() < 0.3


def finish(number):
    """Uploads the last document, and works until none is left."""
    pipeline = load_pipeline()
    pipeline.recognize = str.upper
    victim(pipeline, sys.stdout.fileno(), number)

    def is_done():
        for job in pipeline.app.jobs(state="dead"):  # Chance may have killed all its attempts.
            assert not any(failure.traceback for failure in job.failures), job.failures
            pipeline.app.job(job.id).retry()
        return all(pipeline.status(UUID(int=n))["state"] == "done" for n in range(number + 1))

    with pipeline.app.worker(processes=0, concurrency=3):
        eventually(lambda: time.sleep(0.1) or is_done(), timeout=4 * DEADLINE)


@pytest.mark.timeout(600)
def test_every_document_is_merged_and_notified_through_kills_and_a_power_cut(children, tmp_path):
    with disks.Ext4(tmp_path, 64 << 20) as disk:
        data, lines = disk.point / "data", []

        def run(function, *args):
            uploaded = sum(line.startswith("uploaded") for line in lines)
            child = children.python(function, *args, uploaded, env={"DOCUMENTS_DATA": str(data)})
            lines.extend(child.finish(timeout=240))
            return sum(line.startswith("uploaded") for line in lines)

        documents = run(kill_workers, KILLS // 2)
        while len(list(data.glob("*.mail"))) >= documents:  # The cut must find work in progress.
            documents = run(kill_workers, 1)
        disk.cut_power()
        run(kill_workers, KILLS // 2)
        documents = run(finish)

        expected = []
        for number in range(documents):
            document, tenant = UUID(int=number), TENANTS[number % len(TENANTS)]
            assert (data / f"{document}.txt").read_text() == text_of(number).upper()
            assert (data / f"{document}.mail").read_text().startswith(f"Dear {tenant},")
            parts = ["split", *(f"page {n}" for n in range(1 + number % 4)), "merge", "notify"]
            expected += [(f"{document} {part}", tenant, "succeeded") for part in parts]
        with stowq.Tasks(data / "tasks") as app:
            jobs = app.jobs(limit=100_000)
    assert sorted((job.name, job.tenant, job.state) for job in jobs) == sorted(expected)
    # The store could have lost one of two, so the workers' own word is taken as well.
    runs = [line.split(" ", 3)[1:] for line in lines if line.startswith("runs")]
    ids = defaultdict(set)
    for job_id, _, name in runs:
        ids[name].add(job_id)
    assert ids == {job.name: {job.id} for job in jobs}
    assert any(name.endswith("split") and int(attempt) > 1 for _, attempt, name in runs)


def cancel_during_the_split():
    pipeline, document = load_pipeline(), UUID(int=0)
    pipeline.recognize, enqueues = str.upper, itertools.count()

    @pipeline.app.around_enqueue
    @contextmanager
    def cancelling(job):
        if next(enqueues) == 3:
            pipeline.cancel(document)
        yield

    pipeline.upload(document, "acme", text_of(3))
    with pipeline.app.worker(processes=0, concurrency=3):
        eventually(lambda: {job.state for job in pipeline.app.jobs()} == {"cancelled"})
    print(*pipeline.status(document).values())


def test_a_cancel_during_the_split_leaves_no_page_to_run(children, tmp_path):
    child = children.python(cancel_during_the_split, env={"DOCUMENTS_DATA": str(tmp_path)})
    assert child.finish(timeout=2 * DEADLINE)[0].startswith("cancelled 0")


def gated_worker():
    """Reads a page for each line of its input."""
    pipeline, tickets = load_pipeline(), []

    def recognize(page):
        while not (stowq.tasks.current_job().cancelled or (tickets and tickets.pop())):
            time.sleep(0.01)
        return page.upper()

    pipeline.recognize = recognize
    with pipeline.app.worker(processes=0, concurrency=1):
        for line in sys.stdin:
            tickets.append(line)


@pytest.fixture
def page():
    chromium = needs.program("chromium")
    with needs.module("playwright.sync_api").sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        opened = playwright.chromium.launch(executable_path=chromium, args=[offline]).new_page()
        opened.set_default_timeout(DEADLINE * 1000)
        yield opened


def test_the_page_shows_progress_and_cancels(children, tmp_path, page):
    port, env = free_port(), {"DOCUMENTS_DATA": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = ("-m", "uvicorn", "web:api", "--app-dir", EXAMPLE, "--port", port)
    server = children.start(sys.executable, *command, env=env)
    worker = children.python(gated_worker, env=env)
    wait_for_port(server, port)
    page.goto(f"http://127.0.0.1:{port}")

    def upload(tenant, text):
        page.get_by_label("Tenant").fill(tenant)
        file = {"name": "a.txt", "mimeType": "text/plain", "buffer": text.encode()}
        page.get_by_label("Text file").set_input_files(file)
        page.get_by_role("button", name="Upload").click()
        return page.get_by_role("listitem").filter(has_text=f"{tenant}: a.txt")

    row = upload("<i>acme</i>", text_of(3))
    worker.tell()
    row.get_by_text("working: 1 of 4 pages").wait_for()
    assert row.get_by_role("progressbar").evaluate("bar => bar.position") == 0.25
    for _ in range(3):
        worker.tell()
    url = row.get_by_role("link", name="Read").get_attribute("href")
    assert page.request.get(f"http://127.0.0.1:{port}{url}").text() == text_of(3).upper()

    row = upload("globex", text_of(2))
    worker.tell()
    row.get_by_text("working: 1 of 3 pages").wait_for()
    row.get_by_role("button", name="Cancel").click()
    row.get_by_text("cancelled: 1 of 3 pages").wait_for()
    with stowq.Tasks(tmp_path / "tasks") as app:
        states = lambda: sorted(job.state for job in app.jobs(tenant="globex"))  # noqa: E731
        eventually(lambda: states() == ["cancelled"] * 4 + ["succeeded"] * 2)
    assert len(list(tmp_path.glob("*.mail"))) == 1
