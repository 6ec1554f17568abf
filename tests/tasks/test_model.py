"""Tasks against a model, over days of the test clock.

The model does not say which job starts next. It checks that each start is allowed, that no job
which may start is left waiting, and that every job is reported as the model has it.
"""

import logging
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import stowq
from rig.shell import sh
from rig.waiting import eventually
from stowq.tasks import GiveUp, JobCancelled, JobFailed, current_job

MINUTE, HOUR, DAY = 60, 3600, 86_400
# Ahead of the real clock, by which a copy of the directory is read.
START = datetime(2090, 1, 1, tzinfo=UTC)
RETRY_WAITS = [10, 2 * HOUR]
STARTS, PERIOD = 2, MINUTE
GAP = PERIOD / STARTS
TICK = 6 * HOUR
KEEP_RESULTS = DAY
DEDUP_WINDOW = 5 * MINUTE
# A job that found no slot comes back within this.
SLOT_WAIT = 2
# The clock moves in milliseconds.
HAIR = 0.01
RESULT = bytes(20_000)

tasks = st.sampled_from(["plain", "limited", "single"])
queues = st.sampled_from(["default", "other"])
durations = st.sampled_from([1, 7, 45, 4 * MINUTE + 1, 25 * MINUTE, 3 * HOUR + 7, DAY + 11])
choices = st.integers(0, 10_000)


@dataclass
class Expected:
    task: str
    queue: str
    due: float
    key: str | None = None
    failures: int = 0
    """How many of its runs fail."""
    gives_up: bool = False
    job: stowq.Job | None = None
    joins_late: bool = False
    """Delayed, or once dead, so later jobs of its key may be ahead of it."""
    state: str = "waiting"
    runs: int = 0
    attempts: int = 0
    ended: float = 0
    first_of_key_since: float = 0


class TasksAgainstAModel(RuleBasedStateMachine):
    @initialize(max_results=st.sampled_from([None, 12]))
    def open(self, max_results):
        self.max_results = max_results
        self.jobs, self.results, self.dedup_ids, self.faults = [], [], {}, []
        self.limited_starts, self.ticks = [], []
        self.running_single, self.held_up = False, []
        self.working_since = self.holes_until = self.ticked_until = 0

        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(patch.object(tempfile, "tempdir", str(self.folder)))
        self.stack.enter_context(patch.object(logging.getLogger("stowq.tasks"), "disabled", True))
        self.app = stowq.Tasks(
            "unused", keep_results=KEEP_RESULTS, max_results=max_results, queues=["other"]
        )
        retry = stowq.Retry(delays=RETRY_WAITS)
        limits = {"limited": {"rate_limit": f"{STARTS}/{PERIOD}s"}, "single": {"concurrency": 1}}
        self.tasks = {
            name: self.app.task(name=name, retry=retry, **limits.get(name, {}))(
                lambda number: self.run(number)
            )
            for name in ("plain", "limited", "single")
        }
        self.app.cron("0 */6 * * *", name="tick")(lambda: self.tick())
        self.test = self.stack.enter_context(self.app.testing(now=START))

    @property
    def now(self):
        return (self.test.now - START).total_seconds()

    def waiting(self):
        return [each for each in self.jobs if each.state == "waiting"]

    def candidates(self):
        """For each key, and each job that has none, the jobs of which one is next."""
        lines = defaultdict(list)
        for each in self.waiting():
            lines[each.queue, each.key or id(each)].append(each)
        for line in lines.values():
            if started := [each for each in line if each.attempts]:
                yield started
            else:
                first = next((n for n, each in enumerate(line) if not each.joins_late), len(line))
                yield [each for each in line[: first + 1] if each.due <= self.now + HAIR]

    def unblocked(self):
        """The waiting jobs that are surely behind no other of their key."""
        return [jobs[0] for jobs in self.candidates() if len(jobs) == 1]

    def end(self, job, state):
        job.state, job.ended = state, self.now
        if state != "dead":
            self.results.append(job)
        for each in self.waiting() if job.key else ():
            if (each.queue, each.key) == (job.queue, job.key):
                each.first_of_key_since = self.now

    # What the application's tasks do. An assertion in one would only fail its attempt.

    def tick(self):
        self.ticks.append(self.now)
        self.results.append(None)

    def run(self, number):
        job = self.jobs[number]
        try:
            self.check_start(job)
        except AssertionError as fault:
            self.faults.append(fault)
        job.runs, job.attempts = job.runs + 1, job.attempts + 1
        if job.task == "limited":
            self.limited_starts.append(self.now)
        if job.task == "single" and not self.running_single:
            # Other jobs get their chance while this one holds the slot, as in a second thread.
            self.running_single, job.state = True, "running"
            held_up = [each for each in self.jobs if job.key and each.key == job.key]
            self.held_up = [each for each in held_up if each.queue == job.queue]
            self.test.drain()
            self.running_single, job.state = False, "waiting"
        if job.runs > job.failures:
            self.end(job, "succeeded")
            return RESULT
        if job.gives_up or job.attempts > len(RETRY_WAITS):
            self.end(job, "dead")
            raise GiveUp("for good") if job.gives_up else ValueError("again")
        job.due = self.now + RETRY_WAITS[job.attempts - 1]
        raise ValueError("again")

    def check_start(self, job):
        assert self.now >= job.due - HAIR, f"{job} started early, at {self.now}"
        assert any(job is each for each in chain(*self.candidates())), f"{job} may not start"
        assert (current_job().id, current_job().attempt) == (job.job.id, job.attempts + 1)
        if self.running_single:
            assert job.task != "single", "two jobs hold the one slot"
            assert not any(job is each for each in self.held_up), "two jobs of a key run at once"
        if job.task == "limited":
            assert self.now >= self.next_turn(), f"{job} passed the rate limit at {self.now}"
            self.check_limit_is_used()
        else:
            self.check_not_overdue(job)

    def startable_since(self, job):
        return max(job.due, job.first_of_key_since, self.working_since)

    def next_turn(self):
        return self.limited_starts[-STARTS] + PERIOD if len(self.limited_starts) >= STARTS else 0

    def check_not_overdue(self, job):
        slack = SLOT_WAIT if job.task == "single" else HAIR
        assert self.now <= self.startable_since(job) + slack, f"{job} still waits at {self.now}"

    def check_limit_is_used(self):
        since = [self.startable_since(job) for job in self.unblocked() if job.task == "limited"]
        if since:
            idle = self.now - max(min(since), self.next_turn(), self.holes_until)
            assert idle <= GAP + HAIR, f"the rate limit has gone unused for {idle} s at {self.now}"

    # What a program does.

    @rule(
        task=tasks,
        queue=queues,
        delay=st.sampled_from([None, None, 30, 2 * HOUR, 2 * DAY]),
        key=st.sampled_from([None, "a", "b"]),
        dedup_id=st.sampled_from([None, None, "x"]),
        failures=st.sampled_from([0, 0, 1, 2, 4]),
        gives_up=st.booleans(),
    )
    def enqueue(self, task, queue, delay, key, dedup_id, failures, gives_up):
        options = self.tasks[task].using(queue=queue, delay=delay, key=key, dedup_id=dedup_id)
        job = options.enqueue(len(self.jobs))
        earlier, since = self.dedup_ids.get((task, queue, dedup_id), (None, 0))
        if earlier and self.now - since < DEDUP_WINDOW:
            assert job.id == earlier.id
            return
        assert job.id not in {each.job.id for each in self.jobs}
        if dedup_id:
            self.dedup_ids[task, queue, dedup_id] = job, self.now
        due = self.now + (delay or 0)
        self.jobs.append(Expected(task, queue, due, key, failures, gives_up, job, bool(delay)))

    @precondition(lambda self: len(self.jobs) < 150)
    @rule(task=tasks, queue=queues, count=st.sampled_from([5, 70]))
    def enqueue_a_backlog(self, task, queue, count):
        first = len(self.jobs)
        calls = [(number,) for number in range(first, first + count)]
        jobs = self.tasks[task].using(queue=queue).enqueue_many(calls)
        self.jobs += [Expected(task, queue, self.now, job=job) for job in jobs]

    @precondition(lambda self: self.jobs)
    @rule(first=choices, count=st.sampled_from([1, 1, 60]))
    def cancel(self, first, count):
        # The turns that were kept for the cancelled may go unused: a sixteenth of their time.
        line = sum(job.task == "limited" for job in self.waiting())
        for job in self.jobs[first % len(self.jobs) :][:count]:
            if not self.has_expired(job):
                assert job.job.cancel() == (job.state == "waiting")
            if job.state == "waiting":
                self.end(job, "cancelled")
                if job.task == "limited":
                    self.holes_until = max(self.holes_until, self.now + GAP * (1 + line / 16))

    @precondition(lambda self: self.jobs)
    @rule(choice=choices)
    def retry(self, choice):
        dead = [job for job in self.jobs if job.state == "dead"]
        job = (dead or self.jobs)[choice % len(dead or self.jobs)]
        if not self.has_expired(job):
            assert job.job.retry() == (job.state == "dead")
        if job.state == "dead":
            job.state, job.attempts, job.due, job.joins_late = "waiting", 0, self.now, True

    @rule(duration=durations)
    def stay_down(self, duration):
        self.test.advance(duration)
        self.working_since = self.now

    @rule(duration=durations)
    def work(self, duration):
        begun, self.ticks = self.now, []
        self.test.run_for(duration)
        if self.faults:
            raise self.faults[0]
        for jobs in self.candidates():
            if jobs and all(job.task != "limited" for job in jobs):
                self.check_not_overdue(max(jobs, key=self.startable_since))
        self.check_limit_is_used()
        # Ticks that were missed make one job.
        missed = [begun] if self.ticked_until // TICK < begun // TICK else []
        ticks = range(int(begun // TICK + 1) * TICK, int(self.now) + 1, TICK)
        assert self.ticks == pytest.approx([*missed, *ticks], abs=HAIR)
        self.ticked_until = self.now

    # What it sees.

    def has_expired(self, job):
        if job.state not in ("succeeded", "cancelled"):
            return False
        newest = self.results[-(self.max_results or 0) :]
        return self.now >= job.ended + KEEP_RESULTS or not any(job is each for each in newest)

    @invariant()
    def jobs_are_reported_as_they_are(self):
        for job in self.jobs:
            if self.has_expired(job):
                with pytest.raises(stowq.NotFound):
                    self.app.job(job.job.id)
                continue
            info = job.job.info()
            assert (info.task, info.attempts) == (job.task, job.attempts)
            if job.state == "waiting":
                assert info.state in ("queued", "scheduled")
            elif job.state == "succeeded":
                assert job.job.result() == RESULT
            else:
                with pytest.raises(JobFailed if job.state == "dead" else JobCancelled):
                    job.job.result()

    def the_disk_agrees_with_memory(self):
        """A new application finds in a backup what this one, open all along, reports."""
        [directory] = self.folder.iterdir()
        with tempfile.TemporaryDirectory(dir=self.folder) as copy:
            sh("backup", directory, f"{copy}/tasks")
            with stowq.Tasks(f"{copy}/tasks") as restored:
                for job in self.jobs:
                    if not self.has_expired(job):
                        seen, stored = job.job.info(), restored.job(job.job.id).info()
                        if job.state == "waiting":  # whether it is due depends on the clock
                            assert stored.state in ("queued", "scheduled")
                            stored = replace(stored, state=seen.state, due_at=seen.due_at)
                        assert stored == seen

    def size(self, pattern="*"):
        return sum(path.stat().st_size for path in self.folder.rglob(pattern) if path.is_file())

    def all_ends_and_the_disk_comes_back(self):
        self.work(3 * DAY)
        while self.waiting():
            self.work(DAY)
        self.work(2 * DAY)
        self.jobs_are_reported_as_they_are()
        assert self.test.pending() == []
        assert self.size("*-wal") < 4 << 20
        eventually(lambda: self.size() - self.size("*-wal") < 1 << 20, what="the disk")

    def teardown(self):
        if hasattr(self, "stack"):
            with self.stack:
                if sys.exception() is None:
                    self.the_disk_agrees_with_memory()
                    self.all_ends_and_the_disk_comes_back()


TestTasks = TasksAgainstAModel.TestCase
TestTasks.settings = settings(
    max_examples=int(os.environ.get("STOWQ_MODEL_EXAMPLES", "20")),
    stateful_step_count=30,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
