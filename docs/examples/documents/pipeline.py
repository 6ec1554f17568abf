"""Reads the documents of several tenants. Run it with `stowq worker pipeline:app --concurrency 4`.

    upload -> split -> read_page, for all pages in parallel -> merge -> notify

Any process may be killed at any moment, and the job that it ran then runs again. So each job has a
name, which makes it once however often it is enqueued, and each can safely do its work twice.
"""

import os
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import UUID

import stowq
from stowq.tasks import Job, current_job

DATA = Path(os.environ.get("DOCUMENTS_DATA", "data")).absolute()
PAGE_CHARACTERS = 2000

app = stowq.Tasks(DATA / "tasks")


def upload(document: UUID, tenant: str, text: str) -> None:
    save(f"{document}.upload", text)
    split.using(job_name=f"{document} split", tenant=tenant).enqueue(document)


@app.task
def split(document: UUID) -> None:
    me = current_job()

    def named(task, part, after):
        return task.using(job_name=f"{document} {part}", tenant=me.tenant, after=after)

    text = (DATA / f"{document}.upload").read_bytes().decode()
    # The pages wait for this job too, so if it is cancelled halfway, so is all that it has made.
    pages = [
        named(read_page, f"page {number}", [me.id]).enqueue(text[start : start + PAGE_CHARACTERS])
        for number, start in enumerate(range(0, len(text), PAGE_CHARACTERS))
    ]
    merged = named(merge, "merge", pages).enqueue(document)
    named(notify, "notify", [merged]).enqueue(document)


# Tenants take turns, and none can fill all of a worker's slots.
@app.task(tenant_concurrency=3, timeout=60)
def read_page(page: str) -> str:
    return recognize(page)


# What finishes a document goes before the pages of others.
@app.task(priority=10)
def merge(document: UUID) -> None:
    save(f"{document}.txt", "".join(page.result() for page in current_job().after))


@app.task(priority=10)
def notify(document: UUID) -> None:
    # A file stands for a mail. Give a real mail service `current_job().id` as its idempotency key.
    save(f"{document}.mail", f"Dear {current_job().tenant}, your document is ready.")


def status(document: UUID) -> dict[str, str | int]:
    """Raises `stowq.NotFound` if the document is unknown, or its jobs ended over a day ago."""
    first, pages, last = jobs_of(document)
    read = [page.state for page in pages]
    states = {first.state, *read, *(job.state for job in last)}
    state = "done" if states == {"succeeded"} and len(last) == 2 else "working"
    state = "cancelled" if "cancelled" in states else "failed" if "dead" in states else state
    return {"state": state, "done": read.count("succeeded"), "pages": len(pages)}


def cancel(document: UUID) -> None:
    # First the split, so that no page that it makes from now on will run.
    app.job(name=f"{document} split").cancel(running=True)
    _, pages, last = jobs_of(document)
    for job in [*last, *pages]:
        job.cancel(running=True)


def jobs_of(document: UUID) -> tuple[Job, list[Job], list[Job]]:
    """Its split, its pages, and its merge and notice, as far as they have been made."""
    first, pages, last = app.job(name=f"{document} split"), [], []
    with suppress(stowq.NotFound):
        for number in count():
            pages.append(app.job(name=f"{document} page {number}"))
    with suppress(stowq.NotFound):
        for part in ("merge", "notify"):
            last.append(app.job(name=f"{document} {part}"))
    return first, pages, last


def recognize(page: str) -> str:
    """Stands for slow work, such as OCR."""
    time.sleep(0.5)
    return page.upper()


def save(name: str, text: str) -> None:
    """The file appears whole or not at all, and is on disk when this returns."""
    DATA.mkdir(parents=True, exist_ok=True)
    with (draft := DATA / f"{name}.draft").open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(DATA / name)
    if os.name == "posix":  # On Windows Python cannot open a folder.
        folder = os.open(DATA, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
