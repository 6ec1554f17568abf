"""Keeps the worker processes alive, and ends those that have a stuck job."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from stowq._errors import Error
from stowq._native import Retry
from stowq._os import descriptors
from stowq._os.processes import Child, Parent, reap_orphans
from stowq._os.waiting import Backoff, stall_timeout
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._running import RunningJob
from stowq.tasks._store.ids import TASK_HEADER
from stowq.tasks._worker.attempts import record_failure
from stowq.tasks._worker.executor import Row, Scoreboard
from stowq.tasks._worker.log import log
from stowq.tasks._worker.plan import Plan
from stowq.tasks._worker.process import run_process, stuck_error

# What a process has to store its finished results before it is killed.
_LEAVE_SECONDS = 1.0
# What a process that is done has for its exit hooks.
_EXIT_SECONDS = 30
# Between the starts of a process that dies with no job to blame, and so may well do it again.
_RESTART_SECONDS, _LONGEST_RESTART_SECONDS = 1.0, 30.0
# While a process is about to end, which nothing announces.
_POLL_SECONDS = 0.01
# For a job whose process could not say more.
_TIMED_OUT = "the job was stopped at its timeout"


@dataclass(eq=False)
class _Process:
    number: int
    child: Child
    scoreboard: Scoreboard
    started: float = field(default_factory=monotonic)
    holders: dict[str, int] = field(default_factory=dict)
    """For each queue that it serves, in the order of the scoreboard's numbers."""
    said: dict[str, Any] = field(default_factory=dict)
    """The other words that it has said, with their details."""
    reports: list[Any] = field(default_factory=list)
    """The timeouts whose hooks it was told to run, until it says that it does."""
    retired_at: float | None = None
    """From then on it takes no jobs, and another process has its number."""
    exit_by: float = inf

    def listen(self, timeout: float = 0) -> None:
        end = monotonic() + timeout
        while heard := self.child.channel.receive(max(end - monotonic(), 0)):
            match heard:
                case "queue", [queue, holder]:
                    self.holders[queue] = holder
                case "reported", _:
                    del self.reports[0]
                case word, detail:
                    self.said[word] = detail

    def stop(self) -> None:
        self.scoreboard.stop()
        self.child.channel.send("stop")

    def queue_of(self, row: Row) -> str:
        self.listen()
        return list(self.holders)[row.queue]


class Supervisor:
    """`host` is the program that started it, which may say "stop" or "abort"."""

    def __init__(self, plan: Plan, host: Parent | None = None) -> None:
        self._plan, self._options, self._store = plan, plan.options, plan.store
        self._host = host
        self._waker = descriptors.Waker()
        self._processes: list[_Process] = []
        self._starts = dict.fromkeys(range(plan.options.processes), 0.0)
        self._unready = set(self._starts)
        self._restart_pauses = Backoff(_RESTART_SECONDS, _LONGEST_RESTART_SECONDS)
        self._reports: list[Any] = []
        self._queues = 0
        self._must_stop = self._must_abort = False
        self._stop_by = inf

    def run(self, on_ready: Callable[[], object]) -> None:
        """Until it is stopped, or a burst is over."""
        with closing(self._waker):
            try:
                while self._processes or self._starts:
                    was_starting = bool(self._unready)
                    wake = self._step()
                    if was_starting and not self._unready:
                        self._plan.log_ready()
                        on_ready()
                    if self._processes or self._starts:
                        self._sleep_until(wake)
            finally:
                self._end_all()
        log.info("worker stopped")

    def stop(self, *, abort: bool = False) -> None:
        """Safe in a signal handler."""
        self._must_stop, self._must_abort = True, self._must_abort or abort
        self._waker.wake()

    def _step(self) -> float:
        """Do what is due, and return when more may be."""
        self._heed_requests()
        for number in [n for n, due in self._starts.items() if due <= monotonic()]:
            self._start(number)
        for process in self._processes:
            if self._reports and process.retired_at is None and "done" not in process.said:
                process.reports += self._reports
                while self._reports:
                    process.child.channel.send("report", self._reports.pop(0))
        # No wait here for a stopped process's lock may keep a signal from its answer.
        with stall_timeout(0):
            due = [self._tend(process) for process in list(self._processes)]
        reap_orphans([process.child for process in self._processes])
        if monotonic() >= self._stop_by:
            self._end_all()
        return min([self._stop_by, *self._starts.values(), *due])

    def _sleep_until(self, wake: float) -> None:
        channels = [process.child.channel for process in self._processes]
        channels += [self._host.channel] if self._host else []
        self._waker.wait([each.fileno() for each in channels if not each.ended], wake - monotonic())

    def _heed_requests(self) -> None:
        if self._host:
            while request := self._host.channel.receive(0):
                self.stop(abort=request[0] == "abort")
            if not self._host.is_alive():
                self.stop(abort=True)
        if self._must_stop and self._stop_by == inf:
            grace = 0 if self._must_abort else self._options.grace
            self._stop_by = monotonic() + grace
            self._starts.clear()
            for process in self._processes:
                process.stop()
            log.info("stopping: running jobs have %g s to end", grace)
        if self._must_abort:
            self._stop_by = 0

    def _start(self, number: int) -> None:
        del self._starts[number]
        plan = self._plan
        # One process is enough to poll the outbox, but in a burst that one may be gone.
        relays = plan.relays_outbox and (number == 0 or self._options.burst)
        try:
            child = Child(
                run_process,
                plan.for_child(relays_outbox=relays),
                fresh_in=plan.source.directory if plan.source else None,
                dies_with_us=True,
                shared_bytes=Scoreboard.size(self._options.concurrency),
            )
        except OSError as error:
            self._note_failed_start(number, str(error))
        else:
            self._processes.append(_Process(number, child, Scoreboard(child.memory)))

    def _restart(self, number: int, due: float = 0) -> None:
        is_taken = any(each.number == number and not each.retired_at for each in self._processes)
        if not self._must_stop and not is_taken:
            self._starts.setdefault(number, due)

    def _note_failed_start(self, number: int, why: str) -> None:
        if number in self._unready and not self._must_stop:
            raise WorkerFailed(f"the worker could not start:\n{why}")
        pause = self._restart_pauses.next()
        log.error("a process could not start, and the next try is in %g s:\n%s", pause, why)
        self._restart(number, monotonic() + pause)

    def _tend(self, process: _Process) -> float:
        """Deal with its news, its death or its stuck jobs, and return when to look again."""
        is_alive, said = process.child.is_alive(), process.said
        rows, now = process.scoreboard.read(), monotonic()
        process.listen()  # Last, since it said "ready" before it began a job or ended.
        if "refused" in said:
            raise WorkerFailed(said["refused"])
        if len(process.holders) > self._queues:  # Ending its jobs opens the queues that it found.
            self._queues = len(process.holders)
            self._plan.raise_descriptor_limit(self._queues, descriptors.count_open())
        if "ready" in said:
            self._unready.discard(process.number)
        if not is_alive or now >= process.exit_by:
            self._note_exit(process)
            return 0
        if "done" in said or process.child.channel.ended:
            process.exit_by = min(process.exit_by, now + _EXIT_SECONDS)
            return now + _POLL_SECONDS
        stuck = {n: row for n, row in rows.items() if row.deadline <= now and not row.has_ended}
        if (stuck or "retiring" in said) and process.retired_at is None:
            cause = "has a stuck job" if stuck else "has killed a job's programs"
            log.warning("process %d %s, and is replaced", process.child.pid, cause)
            process.retired_at = now
            process.stop()
            self._restart(process.number)
        if not stuck:
            return min((row.deadline for row in rows.values() if row.deadline > now), default=inf)
        grace_end = (process.retired_at or now) + self._options.grace
        if any(now < (grace_end if row.deadline == inf else row.deadline) for row in rows.values()):
            return inf  # Its other jobs still have time, and no sleep is long.
        self._end_stuck(process, stuck)
        return 0

    def _note_exit(self, process: _Process) -> None:
        child, said = process.child, process.said
        rows = [row for row in process.scoreboard.read().values() if not row.has_ended]
        self._forget(process)
        if "ready" not in said:
            if not self._must_stop or "failed" in said:
                why = said.get("failed", f"it {child.how_it_ended()}")
                self._note_failed_start(process.number, why)
            return
        self._restart_pauses.reset()
        if "done" not in said:
            jobs = ", ".join(self._job_id(process, row) for row in rows)
            how = child.how_it_ended() + (jobs and f" while running {jobs}")
            log.error("process %d %s", child.pid, how)
        # A burst does not end while the hooks of a timeout have yet to run.
        if rows or self._reports or said.get("done") or process.retired_at:
            self._restart(process.number)
        elif "done" not in said or not self._options.burst:
            self._restart(process.number, process.started + _RESTART_SECONDS)

    def _end_stuck(self, process: _Process, stuck: dict[int, Row]) -> None:
        """Kill the process. Its stuck jobs spend an attempt, and any others none."""
        with suppress(Error, OSError), ExitStack() as readers:
            jobs = {n: self._take_over(process, row, readers) for n, row in stuck.items()}
            if not any(jobs.values()) and not stuck.items() & process.scoreboard.read().items():
                return  # They ended just in time.
            self._end([process], list(stuck))
            self._restart(process.number)
            whys = dict(process.said.get("stuck", ()))
            for row, job in jobs.items():
                if job:
                    self._fail(job, whys.get(row) or [_TIMED_OUT])

    def _take_over(self, process: _Process, row: Row, readers: ExitStack) -> RunningJob | None:
        queue, custody = process.queue_of(row), self._store.backend.custody
        try:
            # Each task has its own retry policy, so the queue itself gives up on no job.
            reader = self._store.queue(queue).reader(retry=Retry(attempts=None))
            readers.enter_context(reader)
            message = custody.take_over(reader, process.holders[queue], row.position)
            task = message and self._plan.registry.find(message.headers[TASK_HEADER])
            # A process may have imported newer code than we have. It will count the attempts.
            if message and not task:
                message.nack(stuck_error(_TIMED_OUT), delay=_EXIT_SECONDS)
        except (Error, OSError) as error:
            job_id = self._job_id(process, row)
            log.error("the timeout of job %s cannot be recorded: %s", job_id, error)
            return None
        if not (message and task):
            return None
        headers, find = message.headers, self._plan.registry.find
        return RunningJob(self._store, queue, message, task, headers, message.attempt, find)

    def _fail(self, job: RunningJob, why: list[str]) -> None:
        try:
            dead = record_failure(job, stuck_error(*why))
        except (Error, OSError) as error:
            log.error("the timeout of job %s cannot be recorded: %s", job.id, error)
            return
        if not job.is_stopping:
            self._reports.append([job.queue, job.message.position, job.message.attempt, why, dead])

    def _end_all(self) -> None:
        self._starts.clear()
        with stall_timeout(0):
            for process in self._processes:
                for row in process.scoreboard.read().values():
                    if not row.has_ended:
                        job_id = self._job_id(process, row)
                        log.warning("job %s is stopped, and goes back to its queue", job_id)
            self._end(list(self._processes), [])

    def _end(self, processes: Sequence[_Process], stuck_rows: list[int]) -> None:
        for process in processes:
            process.listen()
            for queue, holder in process.holders.items():
                try:
                    backend = self._store.backend
                    backend.with_room(partial(backend.custody.forgive, queue, holder))
                except (Error, OSError) as error:
                    pid = process.child.pid
                    log.error("the jobs of process %d will spend an attempt: %s", pid, error)
            process.child.channel.send("leave", stuck_rows)
        end = monotonic() + _LEAVE_SECONDS
        for process in processes:
            process.listen(end - monotonic())
            self._forget(process)

    def _forget(self, process: _Process) -> None:
        self._processes.remove(process)
        self._reports[:0] = process.reports
        process.child.end()

    def _job_id(self, process: _Process, row: Row) -> str:
        queue = process.queue_of(row)
        with suppress(Error, OSError):
            if (ref := self._store.ref_at(queue, row.position)) is not None:
                return self._store.job_id(queue, ref)
        return f"at position {row.position} of {queue}"
