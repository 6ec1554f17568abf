"""Names, conditions, steps, cancels, expiry, schedules and lists against a model, over days.

test_model.py checks when a job may start. This one checks which jobs exist, and how each ends.
"""

import logging
import os
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import stowq
from stowq.tasks import GiveUp, current_job

HOUR, DAY = 3600, 86_400
START = datetime(2090, 1, 1, tzinfo=UTC)
KEEP_RESULTS, RETRY_WAIT, TICK = DAY, 600, 5 * HOUR
OVER = ("succeeded", "cancelled")

choices = st.integers(0, 10_000)


@dataclass(eq=False)
class Expected:
    task: str
    number: int = 0
    """Its argument."""
    name: tuple | None = None
    after: list | None = None
    when: str = "succeeded"
    due: float = 0
    expires: float = inf
    plan: str = "succeed"
    attempts_allowed: int = 2
    tenant: str | None = None
    job: stowq.Job | None = None
    state: str = "waiting"
    is_skipped: bool = False
    attempts: int = 0
    runs: int = 0
    steps: int = 0
    ended: float = 0
    child: "Expected | None" = None
    needed_at: float = -inf
    aliases: list = field(default_factory=list)


class WorkflowsAgainstAModel(RuleBasedStateMachine):
    @initialize()
    def open(self):
        self.jobs, self.by_number, self.faults = [], [], []
        self.next_tick, self.ticks, self.drained = None, 0, 0
        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(patch.object(tempfile, "tempdir", str(self.folder)))
        self.stack.enter_context(patch.object(logging.getLogger("stowq.tasks"), "disabled", True))
        self.app = stowq.Tasks("unused", keep_results=KEEP_RESULTS, outbox=self.connect)
        retry = stowq.Retry(delays=[RETRY_WAIT])
        self.tasks = {
            name: self.app.task(name=name, retry=retry)(lambda number: self.run(number))
            for name in "ab"
        }
        self.tick = self.app.task(name="tick", queue="ticks")(lambda: self.count_tick())
        self.db = self.stack.enter_context(closing(self.connect()))
        self.test = self.stack.enter_context(self.app.testing(now=START))

    def connect(self):
        connection = sqlite3.connect(self.folder / "app.db")
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    @property
    def now(self):
        return (self.test.now - START).total_seconds()

    # The rules of the product

    def end(self, job, state, *, skipped=False):
        job.state, job.ended, job.is_skipped = state, self.now, skipped
        self.apply_conditions()

    def apply_conditions(self):
        for job in self.jobs:
            if job.state != "blocked":
                continue
            states = [each.state for each in job.after]
            if job.when == "succeeded":
                holds, is_hopeless = set(states) <= {"succeeded"}, "cancelled" in states
            elif job.when == "ended":
                holds, is_hopeless = set(states) <= {*OVER, "dead"}, False
            else:
                holds = any(
                    e.state in ("dead", "cancelled") and not e.is_skipped for e in job.after
                )
                is_hopeless = set(states) <= set(OVER)
            if holds:
                job.state = "waiting"
            elif is_hopeless:
                self.end(job, "cancelled", skipped=True)

    def is_listed(self, job):
        return job.state not in OVER or self.now < job.ended + KEEP_RESULTS

    def is_needed(self, job):
        live = [each for each in self.jobs if each.state not in OVER]
        return any(job is each.child or job in (each.after or ()) for each in live)

    def exists(self, job):
        if self.is_listed(job) or self.is_needed(job):
            return True
        if self.drained > job.needed_at + HOUR:
            return False
        try:  # A result that was needed until lately goes at some later drain.
            return bool(job.job.state)
        except stowq.NotFound:
            return False

    def holder(self, name):
        for job in reversed(self.jobs):
            if name and job.name == name:
                is_unstarted = job.state in ("blocked", "waiting") and not job.runs
                return job if (self.exists(job) if name[0] == "job" else is_unstarted) else None
        return None

    def waits_for(self, jobs, target):
        blocked = (job for job in jobs if job.state == "blocked")
        return target in jobs or any(self.waits_for(job.after, target) for job in blocked)

    def add(self, job):
        job.number = len(self.by_number)
        self.by_number.append(job)
        return job

    # What the tasks do. An assertion in one would only fail its attempt.

    def count_tick(self):
        self.ticks += 1

    def run(self, number):
        job, me = self.by_number[number], current_job()
        try:
            self.check_run(job, me)
        except BaseException as fault:
            self.faults.append(fault)
        if job.plan == "be cancelled":
            assert job.job.cancel(running=True)
            self.end(job, "cancelled")
        elif job.plan in ("fail once", "give up once") and job.runs == 1:
            if job.plan == "give up once" or job.attempts == job.attempts_allowed:
                self.end(job, "dead")
            job.due = self.now + RETRY_WAIT
            raise GiveUp if job.plan == "give up once" else ValueError
        else:
            self.end(job, "succeeded")
        return number

    def check_run(self, job, me):
        assert (job.state, job.job.id, job.tenant) == ("waiting", me.id, me.tenant)
        assert job.number == self.by_number.index(job), "it has the arguments that were replaced"
        assert job.due <= self.now
        assert job.runs or self.now < job.expires
        job.runs, job.attempts = job.runs + 1, job.attempts + 1
        assert (me.attempt, me.cancelled) == (job.attempts, False)
        assert [each.id for each in me.after] == [each.job.id for each in job.after or ()]
        for seen, each in zip(me.after, job.after or (), strict=True):
            assert each.state != "succeeded" or seen.result(0) == each.number
        assert me.step("once", lambda: setattr(job, "steps", job.steps + 1) or 7) == 7
        assert job.steps == 1
        me.progress(job.runs)
        if job.plan.endswith("once") and job.number % 2:
            new = self.add(Expected("b", name=("job", f"child of {job.number}")))
            new.job = self.tasks["b"].using(job_name=new.name[1]).enqueue(new.number)
            if job.child is None:
                self.jobs.append(new)
                job.child = new
            assert new.job == job.child.job, "a child was made twice"

    # What a program does

    @rule(
        task=st.sampled_from("aab"),
        option=st.sampled_from([None, None, "job_name", "unique", "debounce"]),
        text=st.sampled_from("xxy"),
        after=st.none() | st.lists(choices, max_size=3),
        when=st.sampled_from(["succeeded", "ended", "failed"]),
        delay=st.sampled_from([0, 0, 30, 2 * DAY]),
        expires=st.sampled_from([None, None, 45, 3 * HOUR]),
        plan=st.sampled_from(["succeed", "succeed", "fail once", "give up once", "be cancelled"]),
        is_single=st.booleans(),
        tenant=st.sampled_from([None, "t", "u"]),
        in_outbox=st.booleans(),
    )
    def enqueue(
        self, task, option, text, after, when, delay, expires, plan, is_single, tenant, in_outbox
    ):
        options = {"delay": delay, "expires": expires, "tenant": tenant}
        name = option and (("job", text) if option == "job_name" else (task, text))
        new = self.add(Expected(task, name=name, due=self.now + delay, plan=plan, tenant=tenant))
        new.expires, holder = self.now + (expires or inf), self.holder(name)
        if option:
            options[option] = text
        if is_single:
            options["retry"], new.attempts_allowed = stowq.Retry(attempts=1), 1
        if after is not None and (recent := self.jobs[-8:]):
            new.after = [recent[choice % len(recent)] for choice in after]
            new.when, new.state = when, "blocked"
            options |= {"after": [each.job for each in new.after], "when": when}
        replaces, using = holder and option == "debounce", self.tasks[task].using
        if replaces and self.waits_for(new.after or [], holder):
            with pytest.raises(ValueError, match="itself"):
                using(**options).enqueue(new.number)
            return
        if not all(map(self.exists, new.after or ())):
            if replaces or not holder:
                with pytest.raises(stowq.NotFound):
                    using(**options).enqueue(new.number)
            return
        with self.db:
            new.job = using(**options, outbox=self.db if in_outbox else None).enqueue(new.number)
        self.test.pending()  # which relays the row
        if holder is None:
            assert new.job.id not in {each.job.id for each in self.jobs}
            self.jobs.append(new)
        else:
            holder.aliases.append(new.job)
            assert in_outbox or new.job == holder.job
        if replaces:
            self.by_number[holder.number], self.by_number[new.number] = Expected(task), holder
            vars(holder).update(vars(new) | {"job": holder.job, "aliases": holder.aliases})
        self.apply_conditions()

    @precondition(lambda self: self.jobs)
    @rule(choice=choices)
    def cancel(self, choice):
        job = self.jobs[-8:][choice % len(self.jobs[-8:])]
        if self.exists(job):
            is_waiting = job.state in ("blocked", "waiting")
            assert [job.job, *job.aliases][-1].cancel() == is_waiting
            if is_waiting:
                self.end(job, "cancelled")

    @precondition(lambda self: any(job.state == "dead" for job in self.jobs))
    @rule(choice=choices)
    def retry(self, choice):
        dead = [job for job in self.jobs if job.state == "dead"]
        job = dead[choice % len(dead)]
        assert job.job.retry()
        job.state, job.attempts, job.due = "waiting", 0, self.now

    @rule(is_on=st.booleans())
    def schedule(self, is_on):
        if is_on:
            self.app.schedule("s", self.tick, every=TICK)
            self.next_tick = self.next_tick or self.now + TICK
        else:
            assert self.app.unschedule("s") == (self.next_tick is not None)
            self.next_tick = None

    @rule(duration=st.sampled_from([0, 0, 31, 601, 2 * HOUR, DAY + 11]))
    def work(self, duration):
        self.test.advance(duration)
        for job in filter(self.is_needed, self.jobs):
            job.needed_at = self.now
        unstarted = [j for j in self.jobs if j.state in ("blocked", "waiting") and not j.runs]
        for job in [each for each in unstarted if each.expires <= self.now]:
            job.state, job.ended = "cancelled", self.now
        self.apply_conditions()
        self.ticks, self.drained = 0, self.now
        self.test.drain()
        if self.faults:
            raise self.faults[0]
        assert [job for job in self.jobs if job.state == "waiting" and job.due <= self.now] == []
        assert self.ticks == (self.next_tick is not None and self.next_tick <= self.now)
        while self.next_tick is not None and self.next_tick <= self.now:
            self.next_tick += TICK

    # What it sees

    def shown(self, job):
        if job.state == "waiting":
            return "queued" if job.due <= self.now else "scheduled"
        return job.state

    @invariant()
    def jobs_are_reported_as_they_are(self):
        for job in self.jobs:
            if self.is_needed(job):
                job.needed_at = self.now
            if not self.exists(job):
                with pytest.raises(stowq.NotFound):
                    self.app.job(job.job.id)
                continue
            info = job.job.info()
            assert (info.task, info.state, info.tenant) == (job.task, self.shown(job), job.tenant)
            assert info.arguments in ({"number": job.number}, f"number={job.number}")
            assert (info.progress.done if info.progress else 0) == job.runs
            assert {each.state for each in job.aliases} <= {info.state}
            if job.name and job.name[0] == "job" and self.holder(job.name) is job:
                assert self.app.job(name=job.name[1]) == job.job

    @invariant()
    def the_lists_and_counts_agree(self):
        listed = [job for job in self.jobs if self.is_listed(job)]
        found = self.app.jobs(queue="default", limit=1000)
        assert {e.id: e.state for e in found} == {j.job.id: self.shown(j) for j in listed}
        own = {job.job.id for job in listed if job.tenant == "t" and job.task == "a"}
        assert {each.id for each in self.app.jobs(task="a", tenant="t", limit=1000)} == own
        if counts := self.app.stats().queues.get("default"):
            assert +Counter(asdict(counts)) == Counter(map(self.shown, listed))
        ticks = [(each.next_at - START).total_seconds() for each in self.app.schedules()]
        assert ticks == ([self.next_tick] if self.next_tick else [])

    def all_ends_and_no_record_is_left(self):
        self.schedule(False)
        while any(job.state not in OVER for job in self.jobs):
            while any(job.state == "dead" for job in self.jobs):
                self.retry(0)
            self.work(DAY)
            self.jobs_are_reported_as_they_are()
        for _ in range(4):
            self.work(DAY)
        assert self.app.jobs() == []
        for path in self.folder.glob("*/jobs.sqlite3"):
            with closing(sqlite3.connect(path)) as records:
                assert records.execute("SELECT kind, owner FROM records").fetchall() == []

    def teardown(self):
        if hasattr(self, "stack"):
            with self.stack:
                if sys.exception() is None:
                    self.all_ends_and_no_record_is_left()


TestWorkflows = WorkflowsAgainstAModel.TestCase
TestWorkflows.settings = settings(
    max_examples=int(os.environ.get("STOWQ_MODEL_EXAMPLES", "30")),
    stateful_step_count=40,
    phases=[Phase.generate],
    derandomize="STOWQ_MODEL_EXAMPLES" not in os.environ,
    suppress_health_check=list(HealthCheck),
)
