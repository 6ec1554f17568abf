"""A Celery application for the tests, and real workers of it."""

import os
import signal
import sys
import time
from pathlib import Path

from celery import Celery, signals
from celery.exceptions import Reject

import stowq.contrib.celery  # noqa: F401
from rig.waiting import eventually


def make_app(path, **settings):
    app = Celery("shop", broker=f"stowq://{path}", backend=f"stowq://{path}", set_as_current=True)
    app.conf.update(settings)

    def task(function):
        return app.task(name=function.__name__, bind=True, shared=False)(function)

    @task
    def add(self, a, b):
        return a + b

    @task
    def total(self, numbers):
        return sum(numbers)

    @task
    def echo(self, value):
        return value

    @task
    def note(self, file, text, seconds=0):
        with open(file, "a") as lines:
            lines.write(f"{text}\n")
        time.sleep(seconds)
        return text

    @task
    def hold(self, folder, name):
        """Runs until the file "go" is there."""
        note(f"{folder}/started", name)
        self.update_state(state="HOLDING")
        eventually(Path(folder, "go").exists, timeout=120)
        return name

    @task
    def fail(self, retries=0):
        raise self.retry(exc=KeyError("no such order"), countdown=0, max_retries=retries)

    @task
    def reject(self, requeue):
        if not self.request.delivery_info.get("redelivered"):
            raise Reject("not now", requeue=requeue)
        return "again"

    @task
    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    @task
    def succeed_and_die(self, value):
        """As a kill does between the two writes that end a chord's part."""
        self.backend.store_result(self.request.id, value, "SUCCESS")
        die()

    return app


def work(path, settings, *options):
    """Be a worker. It says "ready" once it takes tasks."""
    signals.worker_ready.connect(lambda **_: os.write(1, b"ready\n"), weak=False)
    sys.exit(make_app(path, **settings).start(["--quiet", "worker", "--concurrency=2", *options]))


def start_worker(children, path, *options, mingles=False, **settings):
    options = options if mingles else (*options, "--without-mingle")  # That step waits a second.
    worker = children.python(work, path, settings, *options)
    worker.expect("ready")
    return worker


def lines(file):
    return file.read_text().splitlines() if file.exists() else []
