"""The life of one worker process, from its fork to its exit.

It tells its supervisor each "queue" that it serves, then "ready" or "failed", and at last "done".
It is told "stop", to let its jobs end, or "leave", just before it is killed.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from stowq._backend.tasks import PRUNE_SECONDS
from stowq._errors import DiskFull, Error
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._outbox import Relay
from stowq.tasks._running import RunningJob
from stowq.tasks._worker import descriptors, forking
from stowq.tasks._worker.attempts import Attempts, record_failure, timeout_of
from stowq.tasks._worker.chores import Chores
from stowq.tasks._worker.executor import Executor
from stowq.tasks._worker.forking import Channel
from stowq.tasks._worker.intake import Intake, open_reader
from stowq.tasks._worker.log import log
from stowq.tasks._worker.loop import LoopThread
from stowq.tasks._worker.plan import Plan, every_queue
from stowq.tasks._worker.slate import Slate

_NEW_QUEUES_SECONDS = 1
_CHORE_END_SECONDS = 1
# For the shutdown hooks of a process that must leave, but has no job to cut short.
_IDLE_LEAVE_SECONDS = 0.75


class Overrun(NamedTuple):
    """A timeout that the supervisor has recorded. The next process tells the hooks."""

    job: RunningJob
    error: BaseException
    dead: bool


def run_process(
    plan: Plan, number: int, slate: Slate, overruns: Sequence[Overrun], channel: Channel
) -> None:
    try:
        process = _Process(plan, number, slate, channel)
    except Exception as error:
        channel.send(
            "failed", str(error) if isinstance(error, WorkerFailed) else traceback.format_exc()
        )
        forking.exit_now(1)
    process.run(overruns)
    channel.send("done")


class _Process:
    def __init__(self, plan: Plan, number: int, slate: Slate, channel: Channel) -> None:
        registry = plan.registry
        self._plan = plan
        self._store = plan.store
        self._channel = channel
        self._loop = LoopThread()
        self._attempts = Attempts(registry.hooks, plan.store, self._loop.wait)
        self._intake = Intake(registry, plan.store, self._attempts, by_priority=plan.by_priority)
        self._other_files = descriptors.count_open()
        self._setbacks: set[str] = set()
        descriptors.require(plan, len(plan.queues), self._other_files)
        for queue in plan.queues:
            with suppress(DiskFull):  # the search for new queues says so, and tries again
                self._serve(queue)
        self._lanes = Executor(plan, self._intake, self._attempts, self._loop, slate)
        self._chores: dict[str, Callable[[], float]] = {"the expiry of results": self._prune}
        self._chores |= {s.name: partial(s.fire, self._store) for s in registry.schedules.values()}
        self._chores["the search for new queues"] = self._serve_new_queues
        # One process is enough to poll the database, but in a burst that one may be gone.
        relays = plan.relays_outbox and (number == 0 or plan.burst)
        self._relay = Relay(self._store, registry.outbox) if registry.outbox and relays else None

        # A service manager may signal every process, and a job's own children must still obey.
        forking.handle_stop_signals(self._lanes.stop)
        forking.restore_stop_signals_in_children()
        threading.Thread(target=self._obey, name="stowq-control", daemon=True).start()
        for hook in registry.hooks.startup:
            self._attempts.run_hook(hook)
        if plan.burst:
            for name, chore in self._chores.items():
                self._in_burst(name, chore)
            self._refill()
        channel.send("ready")

    def run(self, overruns: Sequence[Overrun]) -> None:
        for overrun in overruns:
            self._attempts.report_failure(*overrun)
        threads = [] if self._plan.burst else [Chores(self._chores)]
        if self._relay and not self._plan.burst:
            threads.append(Chores({"the outbox": self._relay.run}, self._relay.close))
        self._lanes.run(self._refill)
        for thread in threads:
            thread.stop(_CHORE_END_SECONDS)
        self._attempts.run_hooks(reversed(self._plan.registry.hooks.shutdown))
        self._loop.close()
        self._intake.close()
        with suppress(Error, OSError):  # the next worker does it too
            self._store.fit_room()
        self._store.close()

    def _refill(self) -> None:
        if self._relay:
            self._in_burst("the outbox", self._relay.run)
        self._in_burst("the search for new queues", self._serve_new_queues)

    def _in_burst(self, name: str, chore: Callable[[], object]) -> None:
        """A lack of space or of descriptors must not keep a burst from the jobs that it can run."""
        try:
            chore()
        except (DiskFull, WorkerFailed) as error:
            if name not in self._setbacks:
                log.error("%s failed: %s", name, error)
            self._setbacks.add(name)

    def _serve(self, queue: str) -> None:
        plan, reader = self._plan, open_reader(self._store.queue(queue))
        # First, so that the supervisor knows the queue of every job on the slate.
        self._channel.send("queue", [queue, self._store.backend.custody.holder(queue)])
        self._intake.serve(queue, reader, plan.queues.index(queue) if plan.by_priority else 0)

    def _serve_new_queues(self) -> float:
        plan, served = self._plan, self._intake.readers
        wanted = plan.queues if plan.by_priority else every_queue(plan)
        lack_of_space = None
        for queue in [name for name in wanted if name not in served]:
            descriptors.require(plan, len(self._intake.readers) + 1, self._other_files)
            try:
                self._serve(queue)
            except DiskFull as error:
                lack_of_space = error
            self._lanes.wake()
        if lack_of_space:
            raise lack_of_space
        return time.time() + _NEW_QUEUES_SECONDS

    def _prune(self) -> float:
        self._store.backend.prune(time.time())
        self._store.fit_room()
        return time.time() + PRUNE_SECONDS

    def _obey(self) -> None:
        while order := self._channel.receive(None):
            self._lanes.stop()
            if order[0] == "leave":
                self._leave(order[1])
        forking.kill_group(os.getpid())  # the supervisor has died

    def _leave(self, overdue_lanes: list[int]) -> None:
        if not overdue_lanes and not self._lanes.running:
            time.sleep(_IDLE_LEAVE_SECONDS)  # the main thread ends the process when it is done
        running, frames = dict(self._lanes.running), sys._current_frames()
        overdue = {lane: running[lane] for lane in overdue_lanes if lane in running}
        stacks = {
            lane: "".join(traceback.format_stack(frames[thread]))
            for lane, (_, thread) in overdue.items()
            if thread in frames
        }
        self._channel.send("stacks", list(stacks.items()))

        def fail_overdue() -> None:
            failed = []
            for lane, (job, _) in overdue.items():
                error = stuck_at(job, stacks.get(lane))
                failed.append(Overrun(job, error, record_failure(job, error)))
            for overrun in failed:
                self._attempts.report_failure(*overrun)

        try:
            self._attempts.completions.flush()
            self._store.backend.custody.leave(list(self._intake.readers.values()), fail_overdue)
        finally:
            forking.exit_now(0)


def stuck_at(job: RunningJob, stack: str | None) -> BaseException:
    error = timeout_of(job)
    if stack:
        error.add_note(f"It was at:\n{stack.rstrip()}")
    return error
