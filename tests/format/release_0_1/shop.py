"""The application whose jobs are stored. It keeps its files in the working directory."""

import os
import sqlite3
import threading
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import stowq
from stowq.tasks import GiveUp, RetryLater, current_job

options = {} if os.environ.get("SHOP_DEFAULTS") else {"keep_results": None}
app = stowq.Tasks(
    os.environ["SHOP_TASKS"], outbox=lambda: sqlite3.connect("shop.db"), queues=["mail"], **options
)


@dataclass
class Order:
    number: int
    total: Decimal


@app.on_success
def record(job, result):
    with open("succeeded.log", "a") as log:
        log.write(f"{job.task} {job.id}\n")


@app.task(name="double")
def double(order: Order) -> Order:
    return Order(order.number, order.total * 2)


@app.task(name="describe")
async def describe(text: str) -> list[object]:
    job = current_job()
    return [text, job.queue, job.key, job.headers.get("tenant")]


@app.task(name="charge", retry=stowq.Retry(delays=[0]))
def charge(card: str, wait: float = 0) -> int:
    attempt = current_job().attempt
    if card == "stolen":
        raise GiveUp("declined")
    if card == "broken" and not Path("mended").exists():
        raise LookupError("no such card")
    if card == "busy" and attempt == 1:
        raise RetryLater("the bank is busy", delay=wait)
    if card == "endless" and attempt == 1:
        threading.Event().wait()
    return attempt


@app.task(name="rare", rate_limit="3/36500d", concurrency=1)
def rare() -> None:
    pass


@app.task(name="slow", rate_limit="1/90s")
def slow() -> None:
    pass


@app.cron("0 3 29 2 *", tz="Europe/Berlin", name="leap-day")
def leap_day() -> str:
    return "five fields"


@app.cron("30 0 3 29 2 *", name="leap-second")
def leap_second() -> str:
    return "six fields"
