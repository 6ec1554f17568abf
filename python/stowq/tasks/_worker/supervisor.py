"""Keeps the worker processes alive, keeps time for their jobs, and ends them."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from stowq._errors import Error
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._running import RunningJob
from stowq.tasks._store.ids import TASK_HEADER
from stowq.tasks._worker import descriptors, forking
from stowq.tasks._worker.attempts import record_failure
from stowq.tasks._worker.bell import Bell
from stowq.tasks._worker.forking import STOP_SIGNALS, Channel
from stowq.tasks._worker.intake import open_reader
from stowq.tasks._worker.log import log
from stowq.tasks._worker.plan import Plan
from stowq.tasks._worker.process import Overrun, run_process, stuck_at
from stowq.tasks._worker.slate import Entry, Slate

_LONGEST_SLEEP = 1.0
_SHORTEST_SLEEP = 0.01
# What a process has to store its finished results before it is killed.
_LEAVE_SECONDS = 1.0
# Between the starts of a process that dies with no job to blame, and so may well do it again.
_RESTART_SECONDS = 1.0


@dataclass
class _Child:
    number: int
    pid: int
    channel: Channel
    slate: Slate
    started: float = field(default_factory=time.monotonic)
    holders: dict[str, int] = field(default_factory=dict)
    """For each queue that it serves, in the order of the slate's numbers."""
    ready: bool = False
    failure: str | None = None
    done: bool = False
    stacks: dict[int, str] = field(default_factory=dict)

    def listen(self, timeout: float = 0) -> None:
        end = time.monotonic() + timeout
        while heard := self.channel.receive(max(end - time.monotonic(), 0)):
            match heard:
                case "queue", [queue, holder]:
                    self.holders[queue] = holder
                case "ready", _:
                    self.ready = True
                case "failed", failure:
                    self.failure = failure
                case "stacks", stacks:
                    self.stacks = dict(stacks)
                case "done", _:
                    self.done = True

    def queue_of(self, entry: Entry) -> str:
        self.listen()
        return list(self.holders)[entry.queue]


class Supervisor:
    """`host` is the program that started it, which says "stop" or "abort", and hears "ready"."""

    def __init__(self, plan: Plan, host: Channel | None = None) -> None:
        self._plan = plan
        self._store = plan.store
        self._host = host
        self._parent = os.getppid()
        self._bell = Bell()
        self._children: dict[int, _Child] = {}
        self._starts = dict.fromkeys(range(plan.processes), 0.0)
        self._overruns: list[Overrun] = []
        self._unready = set(self._starts)
        self._queues = len(plan.queues)
        self._signals = 0
        self._stop_by = math.inf

    def run(self) -> None:
        """Until it is stopped, or a burst is over. It must have the main thread."""
        with closing(self._bell), self._handling_signals():
            try:
                while self._children or self._starts:
                    self._step()
            finally:
                self._end_all()
        log.info("worker stopped")

    def _step(self) -> None:
        self._heed_requests()
        self._start_due()
        wake = min([self._stop_by, *self._starts.values()])
        for child in list(self._children.values()):
            wake = min(wake, self._tend(child))
        if time.monotonic() >= self._stop_by:
            self._end_all()
        if not self._children and not self._starts:
            return
        # A job that starts during the sleep cannot be overdue before the shortest timeout.
        longest = min(max(self._plan.registry.shortest_timeout(), _SHORTEST_SLEEP), _LONGEST_SLEEP)
        channels = [self._host, *(child.channel for child in self._children.values())]
        watched = [each.fileno() for each in channels if each and not each.ended]
        self._bell.wait(watched, min(wake - time.monotonic(), longest))

    def _heed_requests(self) -> None:
        stop, abort = self._signals > 0, self._signals > 1
        if self._host:
            while request := self._host.receive(0):
                stop, abort = True, abort or request[0] == "abort"
            abort = abort or self._host.ended or os.getppid() != self._parent
        if (stop or abort) and self._stop_by == math.inf:
            self._stop_by = time.monotonic() + self._plan.grace
            self._starts.clear()
            for child in self._children.values():
                child.slate.stop()
                child.channel.send("stop")
            log.info("stopping: running jobs have %g s to end", 0 if abort else self._plan.grace)
        if abort:
            self._stop_by = 0

    def _start_due(self) -> None:
        for number in [n for n, due in self._starts.items() if due <= time.monotonic()]:
            del self._starts[number]
            self._start(number)

    def _start(self, number: int) -> None:
        slate, supervisor = Slate(self._plan.concurrency), os.getpid()
        overruns, self._overruns = self._overruns, []

        def main(channel: Channel) -> None:
            forking.die_with(supervisor)
            # Else a sibling would keep a channel open after its real owner's death.
            for each in (self._host, *(child.channel for child in self._children.values())):
                if each:
                    each.close()
            self._bell.close()
            run_process(self._plan, number, slate, overruns, channel)

        pid, channel = forking.fork(main)
        self._children[number] = _Child(number, pid, channel, slate)

    def _tend(self, child: _Child) -> float:
        """Deal with its news, its death or its overdue jobs, and return its next deadline."""
        pid, status = os.waitpid(child.pid, os.WNOHANG)
        self._hear(child)
        if pid:
            self._note_exit(child, forking.how_it_ended(status))
            return 0
        self._reap_orphans()
        entries, now = child.slate.read(), time.monotonic()
        if overdue := {lane: entry for lane, entry in entries.items() if entry.deadline <= now}:
            self._enforce(child, overdue)
        return min((entry.deadline for entry in entries.values()), default=math.inf)

    def _hear(self, child: _Child) -> None:
        child.listen()
        if len(child.holders) > self._queues:  # ending its jobs opens the queues that it has found
            self._queues = len(child.holders)
            descriptors.make_room(self._plan, self._queues, descriptors.count_open())
        if child.ready and child.number in self._unready:
            self._note_ready(child)

    def _note_ready(self, child: _Child) -> None:
        self._unready.remove(child.number)
        if not self._unready:
            plan = self._plan
            log.info(
                "worker ready on %s: queues %s, processes %d, concurrency %d",
                self._store.shown,
                (" > " if plan.by_priority else ", ").join(plan.queues),
                plan.processes,
                plan.concurrency,
            )
            if self._host:
                self._host.send("ready")

    def _note_exit(self, child: _Child, how: str) -> None:
        running = ", ".join(self._job_id(child, entry) for entry in child.slate.read().values())
        self._forget(child)
        if not child.done:
            forking.kill_group(child.pid)
            if child.number in self._unready and self._stop_by == math.inf:
                raise WorkerFailed(f"the worker could not start:\n{child.failure or f'it {how}'}")
            how = f"could not start:\n{child.failure}" if child.failure else how
            log.error("process %d %s%s", child.pid, how, running and f" while running {running}")
        if self._stop_by == math.inf and not (child.done and self._plan.burst):
            self._starts[child.number] = 0 if running else child.started + _RESTART_SECONDS

    def _enforce(self, child: _Child, overdue: dict[int, Entry]) -> None:
        """Replace the process. Its overdue jobs spend an attempt, and its other jobs none."""
        self._hear(child)  # it said "ready" before it began these jobs
        with ExitStack() as readers:
            jobs = {lane: self._take_over(child, entry, readers) for lane, entry in overdue.items()}
            if not any(jobs.values()) and not overdue.items() & child.slate.read().items():
                return  # they ended just in time
            log.warning("process %d is replaced, to stop a job that has timed out", child.pid)
            self._end([child], list(overdue))
            for lane, job in jobs.items():
                if job:
                    error = stuck_at(job, child.stacks.get(lane))
                    self._overruns.append(Overrun(job, error, record_failure(job, error)))
        if self._stop_by == math.inf:
            self._starts[child.number] = 0

    def _take_over(self, child: _Child, entry: Entry, readers: ExitStack) -> RunningJob | None:
        queue, custody = child.queue_of(entry), self._store.backend.custody
        try:
            reader = readers.enter_context(open_reader(self._store.queue(queue)))
            message = custody.take_over(reader, child.holders[queue], entry.position)
        except (Error, OSError) as error:
            job_id = self._job_id(child, entry)
            log.error("the timeout of job %s cannot be recorded: %s", job_id, error)
            return None
        task = message and self._plan.registry.find(message.headers[TASK_HEADER])
        return RunningJob(self._store, queue, message, task) if message and task else None

    def _end_all(self) -> None:
        self._starts.clear()
        children = list(self._children.values())
        for child in children:
            for entry in child.slate.read().values():
                job_id = self._job_id(child, entry)
                log.warning("job %s is stopped, and goes back to its queue", job_id)
        self._end(children, [])

    def _end(self, children: Sequence[_Child], overdue_lanes: list[int]) -> None:
        for child in children:
            child.listen()
            for queue, holder in child.holders.items():
                try:
                    store = self._store.backend
                    store.with_room(partial(store.custody.forgive, queue, holder))
                except (Error, OSError) as error:
                    log.error("the jobs of process %d will spend an attempt: %s", child.pid, error)
            child.channel.send("leave", overdue_lanes)
        end = time.monotonic() + _LEAVE_SECONDS
        for child in children:
            child.listen(end - time.monotonic())
            os.kill(child.pid, signal.SIGKILL)
            forking.kill_group(child.pid)
            os.waitpid(child.pid, 0)
            self._forget(child)

    def _forget(self, child: _Child) -> None:
        del self._children[child.number]
        child.channel.close()
        child.slate.close()

    def _reap_orphans(self) -> None:
        """As a container's first process it inherits whatever jobs leave behind."""
        if os.getpid() != 1:
            return
        ours = {child.pid for child in self._children.values()}
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in ours:
                    return
                os.waitpid(ended.si_pid, 0)

    def _job_id(self, child: _Child, entry: Entry) -> str:
        queue, place = child.queue_of(entry), None
        with suppress(Error, OSError):
            place = self._store.ref_at(queue, entry.position)
        if place is None:
            return f"at position {entry.position} of {queue}"
        return self._store.job_id(queue, place)

    @contextmanager
    def _handling_signals(self) -> Iterator[None]:
        def count() -> None:
            self._signals += 1

        earlier = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGCHLD)}
        wakeup = signal.set_wakeup_fd(self._bell.rung, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        forking.handle_stop_signals(count)
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
