"""The life of one worker process, from its start-up hooks to its shutdown hooks.

It tells its supervisor each "queue" that it serves, then "ready" or "failed", and at last "done".
It may say that it is "retiring", or was "refused" by a queue of another release. It is told to
"stop" and let its jobs end, to "report" a timeout to the hooks, or to "leave" before it is killed.
"""

import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, cast

from stowq._backend.queue import Message
from stowq._backend.tasks import PRUNE_SECONDS
from stowq._errors import DiskFull, Error, Unsupported
from stowq._os import descriptors
from stowq._os.loops import LoopThread
from stowq._os.processes import Channel, Parent, end_self, exit_now, flush_output, memory_in_use
from stowq._os.signals import keep_stop_signals
from stowq._os.threads import start_thread
from stowq._os.waiting import Flag, stall_timeout
from stowq._reports import describe
from stowq.tasks._errors import JobTimeout, WorkerFailed
from stowq.tasks._outbox import Relay
from stowq.tasks._running import RunningJob
from stowq.tasks._schedules import StoredSchedules
from stowq.tasks._store.ids import TASK_HEADER
from stowq.tasks._store.layout import Member, encode
from stowq.tasks._worker.attempts import Attempts, record_failure, timeout_of
from stowq.tasks._worker.executor import Executor, Running, Scoreboard
from stowq.tasks._worker.intake import Intake
from stowq.tasks._worker.log import log
from stowq.tasks._worker.plan import Plan

_NEW_QUEUES_SECONDS = 1
_AFTER_AN_ERROR = 1
# The sweep of workflows seldom finds anything, so it gets a fiftieth of the time.
_SWEEP_SECONDS, _SWEEP_SHARE = 1, 0.02
# Periodic work is due by the wall clock, which may be set while its thread sleeps.
_LONGEST_SLEEP = 30
# For the shutdown hooks of a process that must leave, but has no job to cut short.
_IDLE_LEAVE_SECONDS = 0.75


def run_process(parent: Parent, plan: Plan | list[Any]) -> None:
    channel = parent.channel
    try:
        plan = plan if isinstance(plan, Plan) else Plan.load(*plan)
        process = Process(plan, Scoreboard(parent.memory), channel.send, _exit_for)
        # A service manager may signal every process, and a job's own children must still obey.
        keep_stop_signals(process.executor.stop)
        process.obey(channel, 0)  # Or a burst could be over before the thread has heard a report.
        start_thread("stowq-control", partial(process.obey, channel, None))
        process.start()
    except Exception as error:
        channel.send("refused" if isinstance(error, Unsupported) else "failed", explain(error))
        exit_now(1)
    try:
        process.run()
    except BaseException as error:
        _exit_for(error)
    channel.send("done", process.executor.is_spent)


def explain(error: BaseException) -> str:
    if isinstance(error, WorkerFailed | Unsupported):
        return str(error)
    return "".join(traceback.format_exception(error))


def _exit_for(error: BaseException) -> None:
    log.critical("the worker process cannot go on", exc_info=error)
    exit_now(1)


class Process:
    """`tell` takes its words for the supervisor. With `processes=0` it lives in a thread."""

    def __init__(
        self,
        plan: Plan,
        scoreboard: Scoreboard,
        tell: Callable[[str, Any], object],
        on_broken: Callable[[BaseException], object],
    ) -> None:
        registry, store = plan.registry, plan.store
        self._plan, self._store, self._tell = plan, store, tell
        self._loop = LoopThread()
        self._attempts = Attempts(registry.hooks, store, self._loop.wait)
        self._intake = Intake(registry, store, self._attempts)
        retire = partial(tell, "retiring", None)
        self.executor = Executor(
            plan, self._intake, self._attempts, self._loop, scoreboard, retire, on_broken
        )
        self._other_files = descriptors.count_open()
        self._failed_in_burst: set[str] = set()
        self._periodic: dict[str, Callable[[], float]] = {"the expiry of results": self._prune}
        self._periodic |= {s.name: partial(s.fire, store) for s in registry.schedules.values()}
        self._periodic["the stored schedules"] = StoredSchedules(store).fire
        self._periodic["the search for new queues"] = self._serve_new_queues
        self._started, self._listed_queues = time.time(), -1
        self._unlist: Callable[[], object] = lambda: None
        outbox = registry.outbox if plan.relays_outbox else None
        self._relay = Relay(store, outbox) if outbox else None

    def start(self) -> None:
        plan, limit = self._plan, self._plan.options.max_memory
        plan.require_descriptors(len(queues := plan.queues()), self._other_files)
        for queue in queues:
            with suppress(DiskFull):  # The search for new queues says so, and tries again.
                self._serve(queue)
        for hook in plan.registry.hooks.startup:
            self._attempts.run_hook(hook)
        if limit and (used := memory_in_use()) > limit:
            log.warning("this process is over max_memory before any job, at %.0f MB", used / 1e6)
        self._be_listed()
        if plan.options.burst:
            for name, work in self._periodic.items():
                self._in_burst(name, work)
            self._in_burst("the sweep of workflows", partial(self._store.sweep, inf))
            self._refill()
        self._tell("ready", None)

    def run(self) -> None:
        threads = [] if self._plan.options.burst else [Periodic(self._periodic)]
        if threads:
            threads.append(Periodic({"the sweep of workflows": self._sweep}))
            threads.append(Periodic({"the expiry of jobs": self._intake.sweep}))
        if self._relay and threads:
            threads.append(Periodic({"the outbox": self._relay.run}, self._relay.close))
        try:
            self.executor.run(self._refill)
        finally:
            for thread in threads:
                thread.stop(timeout=1)
        self._attempts.run_hooks(reversed(self._plan.registry.hooks.shutdown))
        with suppress(Error, OSError):  # The next worker does it too.
            self._store.fit_room()
        self.close()

    def close(self) -> None:
        with suppress(Error, OSError):
            self._unlist()
        if self._relay and self._plan.options.burst:
            self._relay.close()
        self._loop.close()
        self._intake.close()
        self._store.close()

    def give_back_at_exit(self) -> None:
        """With `processes=0`: jobs that the program's end cuts short spend no attempt."""
        if not (readers := self._intake.readers.by_name()):
            return
        with suppress(Error, OSError), stall_timeout(0):
            custody = self._store.backend.custody
            for queue in readers:
                custody.forgive(queue, custody.holder(queue))
            custody.leave(list(readers.values()), lambda: None)

    def _refill(self) -> None:
        if self._relay:
            self._in_burst("the outbox", self._relay.run)
        self._in_burst("the search for new queues", self._serve_new_queues)
        self._in_burst("the expiry of jobs", self._intake.sweep)
        self._in_burst("the sweep of workflows", self._sweep)

    def _in_burst(self, name: str, work: Callable[[], object]) -> None:
        """A lack of space or of descriptors must not keep a burst from the jobs that it can run."""
        try:
            work()
        except (DiskFull, WorkerFailed) as error:
            if name not in self._failed_in_burst:
                log.error("%s failed: %s", name, error)
            self._failed_in_burst.add(name)

    def _serve(self, queue: str) -> None:
        def tell() -> None:
            """So that the supervisor knows the queue of every job on the scoreboard."""
            self._tell("queue", [queue, self._store.backend.custody.holder(queue)])

        by_priority = self._plan.options.queues
        self._intake.serve(queue, by_priority.index(queue) if by_priority else 0, tell)

    def _serve_new_queues(self) -> float:
        served, lack_of_space = self._intake.readers.by_name(), None
        for queue in [name for name in self._plan.queues() if name not in served]:
            self._plan.require_descriptors(len(self._intake.numbers) + 1, self._other_files)
            try:
                self._serve(queue)
            except DiskFull as error:
                lack_of_space = error
            except Unsupported as error:
                self._tell("refused", str(error))
        self._be_listed()
        if lack_of_space:
            raise lack_of_space
        return time.time() + _NEW_QUEUES_SECONDS

    def _be_listed(self) -> None:
        """In `Tasks.workers`. The search for new queues tries again, as after a full disk."""
        if len(queues := list(self._intake.numbers)) == self._listed_queues:
            return
        backend, plan = self._store.backend, self._plan
        with suppress(Error, OSError):
            holders = {queue: backend.custody.holder(queue) for queue in queues}
            schedules = [each.declared for each in plan.registry.schedules.values()]
            facts = holders, plan.options.concurrency, self._started, schedules
            leave = backend.presence.join(encode(Member(os.getpid(), socket.gethostname(), *facts)))
            earlier, self._unlist, self._listed_queues = self._unlist, leave, len(queues)
            earlier()

    def _sweep(self) -> float:
        self._store.sweep(_SWEEP_SECONDS * _SWEEP_SHARE)
        return time.time() + _SWEEP_SECONDS

    def _prune(self) -> float:
        self._store.prune()
        self._store.fit_room()
        return time.time() + PRUNE_SECONDS

    def obey(self, supervisor: Channel, timeout: float | None) -> None:
        while order := supervisor.receive(timeout):
            match order:
                case "stop", _:
                    self.executor.stop()
                case "report", report:
                    self.executor.between_jobs.append(partial(self._report_timeout, *report))
                    self._intake.readers.wake()
                case "leave", stuck_rows:
                    self._leave(stuck_rows)
        if supervisor.ended:
            end_self()

    def _report_timeout(
        self, queue: str, position: int, attempt: int, why: list[str], dead: bool
    ) -> None:
        """Run the hooks for a job whose process was killed, since the supervisor runs none."""
        self._tell("reported", None)
        record = None
        with suppress(Error, OSError):
            record = self._store.queue(queue)._inner.record(position, "default")
        if record and (task := self._plan.registry.find(record.headers[TASK_HEADER])):
            message = cast("Message[Any]", record)  # Hooks only read it.
            find = self._plan.registry.find
            job = RunningJob(self._store, queue, message, task, record.headers, attempt, find)
            self._attempts.report_failure(job, stuck_error(*why), dead)

    def _leave(self, stuck_rows: list[int]) -> None:
        executor = self.executor
        running = executor.running.copy()
        stuck = {row: _why_stuck(running[row]) for row in stuck_rows if row in running}
        self._tell("stuck", list(stuck.items()))
        executor.abandon()
        if not stuck_rows and not running:
            time.sleep(_IDLE_LEAVE_SECONDS)  # The main thread ends the process when it is done.

        def fail_stuck() -> None:
            errors = [(running[row].job, stuck_error(*why)) for row, why in stuck.items()]
            for failure in [(job, error, record_failure(job, error)) for job, error in errors]:
                self._attempts.report_failure(*failure)

        try:
            self._attempts.flush()
            flush_output()
            readers = self._intake.readers.by_name().values()
            self._store.backend.custody.leave(list(readers), fail_stuck)
        finally:
            exit_now(0)


def _why_stuck(running: Running) -> list[str]:
    """The arguments of `stuck_error`."""
    if running.error is not None:
        summary, trace = describe(running.error)
        if isinstance(running.error, JobTimeout):
            return [f"{running.error}, and its threads or programs did not end", trace or summary]
        return [f"the job failed with {summary}, and its threads did not end", trace or summary]
    frame = sys._current_frames().get(running.thread)
    stack = [f"It was at:\n{''.join(traceback.format_stack(frame)).rstrip()}"] if frame else []
    return [str(timeout_of(running.job)), *stack]


def stuck_error(text: str, note: str | None = None) -> JobTimeout:
    error = JobTimeout(text)
    if note:
        error.add_note(note)
    return error


class Periodic:
    """Runs functions in a thread. Each returns the Unix time at which it is next due."""

    def __init__(
        self, work: dict[str, Callable[[], float]], finish: Callable[[], object] = lambda: None
    ) -> None:
        self._work, self._finish = work, finish
        self._errors: dict[str, str] = {}
        self._stopped = Flag()
        self._thread = start_thread("stowq-periodic", self._run)

    def stop(self, timeout: float) -> None:
        """Each function is safe to cut short, so one that hangs is not waited for."""
        self._stopped.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        due, last = dict.fromkeys(self._work, 0.0), time.time()
        while not self._stopped.wait(max(min(min(due.values()) - time.time(), _LONGEST_SLEEP), 0)):
            now = time.time()
            for name in due:
                if due[name] <= now or now < last:
                    due[name] = self._attempt(name)
            last = now
        self._finish()

    def _attempt(self, name: str) -> float:
        try:
            due = self._work[name]()
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            if self._errors.get(name) != text:
                log.error("%s failed, and will be tried again: %s", name, text)
            self._errors[name] = text
            return time.time() + _AFTER_AN_ERROR
        if self._errors.pop(name, None):
            log.info("%s works again", name)
        return due
