"""Each protocol of the workflows, with its process killed before and after each of its writes.

A write of several records is also cut in the middle, either way, as it can be on a server. After
the kill the program is run again, as its user would, and must come to the same end.
"""

import multiprocessing
import os
import sqlite3
import time
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

import stowq
from rig.waiting import DEADLINE
from stowq.tasks import GiveUp, current_job
from stowq.tasks._store.records import Records
from stowq.tasks._store.tables import Marks, Results

KILLED = 9


def die_at(point):
    points = count()

    def is_next():
        return next(points) == point

    def guard(owner, name):
        real = getattr(owner, name)

        def write(self, *args, **kwargs):
            if not args[0]:
                return real(self, *args, **kwargs)
            if is_next():
                os._exit(KILLED)
            if owner is Records and (half := len(args[0]) // 2):
                for part in (args[0][:half], args[0][half:]):
                    if is_next():
                        real(self, part)
                        os._exit(KILLED)
            result = real(self, *args, **kwargs)
            if owner is not Records and is_next():
                os._exit(KILLED)
            return result

        setattr(owner, name, write)

    guard(Records, "write")
    guard(Results, "put")
    guard(Marks, "bind")
    guard(stowq.Queue, "enqueue_many")


class Program:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.app = app = stowq.Tasks(folder / "tasks", outbox=self.connect)
        self.echo = app.task(name="echo")(self._echo)
        self.parent = app.task(name="parent")(self._parent)
        self.join = app.task(name="join")(self._join)
        self.fail = app.task(name="fail")(self._fail)

    def connect(self):
        connection = sqlite3.connect(self.folder / "app.db", check_same_thread=False)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    def work(self):
        with self.app.worker(processes=0, burst=True):
            pass

    def ends(self):
        return Counter((each.task, each.state) for each in self.app.jobs())

    def _echo(self, value):
        (self.folder / f"ran {value}").touch()
        return value

    def _parent(self) -> None:
        pages = current_job().step("split", lambda: [os.urandom(4).hex() for _ in range(2)])
        jobs = [self.echo.using(job_name=page).enqueue(1) for page in pages]
        self.join.using(after=jobs, job_name="join").enqueue()

    def _join(self) -> list:
        return [job.state for job in current_job().after]

    def _fail(self) -> None:
        raise GiveUp


class FanOut(Program):
    def run(self):
        self.parent.using(job_name="parent").enqueue()
        self.work()

    def check(self):
        assert self.app.job(name="join").result(0) == ["succeeded"] * 2
        made = {"parent": 1, "echo": 2, "join": 1}
        assert self.ends() == {(task, "succeeded"): n for task, n in made.items()}


class Failures(Program):
    def prepare(self):
        dying, waiting = self.fail.enqueue(), self.echo.using(delay=60, job_name="n").enqueue(0)
        second = self.echo.using(after=[waiting]).enqueue(0)
        self.join.using(after=[second], when="ended", job_name="cleanup").enqueue()
        self.join.using(after=[dying], when="failed", job_name="alarm").enqueue()

    def run(self):
        self.app.job(name="n").cancel()
        self.work()

    def check(self):
        assert self.app.job(name="cleanup").result(0) == ["cancelled"]
        assert self.app.job(name="alarm").result(0) == ["dead"]
        assert self.ends() == {
            ("fail", "dead"): 1,
            ("echo", "cancelled"): 2,
            ("join", "succeeded"): 2,
        }


class Debounce(Program):
    def prepare(self):
        old = self.echo.using(debounce="doc").enqueue("old")
        self.join.using(after=[old], job_name="follower").enqueue()

    def run(self):
        if self.app.jobs(task="echo")[0].arguments == {"value": "old"}:
            self.echo.using(debounce="doc").enqueue("new")
        self.work()

    def check(self):
        assert self.app.job(self.app.jobs(task="echo")[0].id).result(0) == "new"
        assert not (self.folder / "ran old").exists()
        assert self.ends() == {("echo", "succeeded"): 1, ("join", "succeeded"): 1}


class Outbox(Program):
    def prepare(self):
        with closing(self.connect()) as db, db:
            jobs = [self.echo.using(outbox=db, job_name="n").enqueue(n) for n in (1, 2)]
            jobs += [self.echo.using(outbox=db, debounce="d").enqueue(n) for n in (3, 4)]
            jobs.append(self.join.using(outbox=db, after=jobs[1::2]).enqueue())
        self.ids = [job.id for job in jobs]

    def run(self):
        self.work()

    def check(self):
        assert [self.app.job(each).result(0) for each in self.ids] == [
            1,
            1,
            4,
            4,
            ["succeeded"] * 2,
        ]
        assert self.ends() == {("echo", "succeeded"): 2, ("join", "succeeded"): 1}


class Schedule(Program):
    def prepare(self):
        store, self.app._store.now = self.app._store, lambda: time.time() - 5400
        self.app.schedule("hourly", self.echo, every=3600, args=(0,))
        store.now = time.time

    def run(self):
        self.work()

    def check(self):
        assert self.ends() == {("echo", "succeeded"): 1}
        self.app.unschedule("hourly")


@pytest.mark.timeout(900)  # It starts workers for each write, which is slow on a loaded machine.
@pytest.mark.parametrize("kind", [FanOut, Failures, Debounce, Outbox, Schedule])
def test_a_kill_at_any_write_loses_no_job_and_doubles_none_and_leaves_nothing(
    kind, tmp_path, monkeypatch
):
    for point in count():
        program = kind(tmp_path / str(point))
        with program.app as app:
            getattr(program, "prepare", lambda: None)()
            app.close()
            child = multiprocessing.get_context("fork").Process(
                target=lambda: (die_at(point), program.run())  # noqa: B023
            )
            child.start()
            child.join(DEADLINE)
            assert child.exitcode in (0, KILLED)
            program.run()
            program.check()
            assert leftovers(app, monkeypatch) == [], f"after a kill at point {point}"
        if child.exitcode == 0:
            break
    assert point > 5


def leftovers(app, monkeypatch):
    """The records that are still there some days later."""
    store = app._store
    store.queue("default").drop_dead()
    with monkeypatch.context() as later:
        later.setattr(store, "may_be_in_outbox", lambda name: False)
        for days in (2, 4, 6):
            later.setattr(store, "now", lambda: time.time() + days * 86_400)  # noqa: B023
            store.sweep()
            store.prune()
    with closing(sqlite3.connect(Path(store.location, "jobs.sqlite3"))) as records:
        return records.execute("SELECT kind, owner, item FROM records").fetchall()
