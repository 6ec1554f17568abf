"""`Worker`, and the places in which one runs: here, in a supervisor's process, or in threads."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from importlib.util import cache_from_source
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Self, TypeAlias

from stowq._errors import DiskFull, missing_extra
from stowq._os import loops
from stowq._os.fork import after_fork, load
from stowq._os.locks import holds_a_lock, run_unlocked
from stowq._os.processes import CAN_FORK, Child, Parent
from stowq._os.signals import on_stop_signals
from stowq._os.threads import Thread, foreign_threads, start_thread
from stowq._os.waiting import LONGEST_SLEEP, Flag
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._outbox import Relay
from stowq.tasks._running import current_job
from stowq.tasks._worker.executor import Scoreboard
from stowq.tasks._worker.log import log, log_to_stderr
from stowq.tasks._worker.plan import Options, Plan, Source
from stowq.tasks._worker.process import Periodic, Process, explain
from stowq.tasks._worker.supervisor import Supervisor

_Runner: TypeAlias = "Supervisor | _SupervisorProcess | _Threads"

# They run jobs, hooks and log handlers.
_JOB_THREADS = "stowq-job", "stowq-loop", "stowq-flush"
_RELAY_END_SECONDS = 5
# With `processes=0`: after the grace, for cancelled jobs to go back and for the shutdown hooks.
_ABANDON_SECONDS = 1.0


class Worker:
    """Runs an application's jobs. Made by `Tasks.worker`.

    As a context manager it starts, and at the end of the block it stops or, for a burst, waits.
    Its processes end if this one dies. Under `Tasks.testing`, starting it does nothing.
    """

    def __init__(
        self, plan: Plan, find_loader: Callable[[], tuple[str, list[Any]] | None] = lambda: None
    ) -> None:
        self._plan, self._find_loader = plan, find_loader
        self._runner: _Runner | None = None
        self._thread: Thread | None = None
        """The one without which the worker cannot end: it is in `run`, or starting another."""
        self._must_stop = False
        self._ready, self._ended = Flag(), Flag()
        self._ended.set()
        self._failure: BaseException | None = None
        after_fork(self._ended.set)  # A fork of the program has no worker to wait for.
        self.pid: int | None = None
        """The id of the supervisor's process, from `start` to the end. None with `processes=0`."""

    def run(self) -> None:
        """Work until SIGTERM, Ctrl-C, `stop` or the end of a burst, as `stowq worker` does.

        Raises:
            WorkerFailed: It could not start, or could not go on.
        """
        is_main = threading.current_thread() is threading.main_thread()
        runner = self._prepare(foreign_threads(), supervises_here=is_main)
        with _stopped_by_signals(runner.stop):
            self._drive(runner)
        self.wait()

    def start(self) -> None:
        """Start beside this program, and return once every process has run its start-up hooks.

        Raises:
            WorkerFailed: It could not start.
            RuntimeError: It is running already.
        """
        if not self._is_under_test():
            self._launch(foreign_threads())
            self._wait_for(self._ready)

    def stop(self) -> None:
        """Take no more jobs, give the running ones the grace period, and wait for the end.

        It works in any thread and in a signal handler. Where a wait could never end, as in a
        handler that has interrupted `run` or in the worker's own jobs and hooks, it does not wait.

        Raises:
            WorkerFailed: The worker had failed.
        """
        self._must_stop, options = True, self._plan.options
        if runner := self._runner:
            runner.stop()
        thread = threading.current_thread()
        in_job_or_hook = current_job() is not None or thread.name in _JOB_THREADS
        is_needed = thread is self._thread or (in_job_or_hook and not options.processes)
        if not is_needed and not holds_a_lock():
            # Our threads may need a lock that a signal handler's thread holds, such as the log's.
            timeout = None if options.processes else options.grace + 5 * _ABANDON_SECONDS
            self._wait_for(self._ended, timeout)

    def wait(self) -> None:
        """Wait until it has ended. An interrupt ends it at once, at no cost in attempts.

        Raises:
            WorkerFailed: It could not go on, as when its supervisor was killed.
        """
        self._wait_for(self._ended)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._plan.options.burst and kind is None:
            self.wait()
        else:
            self.stop()

    async def __aenter__(self) -> Self:
        if self._is_under_test():
            return self
        launch = loops.run(partial(self._launch, foreign_threads()))
        try:
            await asyncio.shield(launch)
            await self._ready.wait_async()
        except asyncio.CancelledError:
            # In a callback, which a second cancellation does not skip.
            launch.add_done_callback(lambda _: launch.exception() or self._abort())
            with suppress(Exception):
                await asyncio.shield(launch)
                await self._ended.wait_async()
            raise
        self._raise_failure()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await loops.run(partial(self.__exit__, kind))

    def _is_under_test(self) -> bool:
        """Then a lifespan may start it, and it stays idle, since the test runs the jobs itself."""
        return self._plan.registry.store.test_backend is not None and not self._plan.options.burst

    def _launch(self, threads: list[Thread]) -> None:
        runner = self._prepare(threads, supervises_here=False)
        start_thread("stowq-worker", partial(copy_context().run, self._drive, runner))
        self._thread = None

    def _prepare(self, threads: list[Thread], *, supervises_here: bool) -> _Runner:
        if self._runner is not None:
            raise RuntimeError("this worker is running already")
        self._must_stop, self._failure, plan = False, None, self._plan
        plan.check()
        if not plan.options.processes:
            self._runner = _Threads(replace(plan, store=plan.store.reopened()))
        elif supervises_here:
            self._runner = Supervisor(self._with_source(threads))
        else:
            self._runner = _SupervisorProcess.of(self._with_source(threads))
            self.pid = self._runner.child.pid
        self._thread = threading.current_thread()
        self._ready.clear()
        self._ended.clear()
        if self._must_stop:
            self._runner.stop()
        return self._runner

    def _with_source(self, threads: list[Thread]) -> Plan:
        """Processes are forks where that is safe, or else fresh where that is possible."""
        if self._plan.source or (CAN_FORK and not threads):
            return self._plan
        if loader := self._find_loader():
            return replace(self._plan, source=Source(*loader, os.getcwd(), log.getEffectiveLevel()))
        advice = (
            "define the application, its tasks and its hooks at the top level of modules that can "
            "be imported, or use processes=0"
        )
        if not CAN_FORK:
            raise WorkerFailed(f"new processes cannot import this application: {advice}")
        names = ", ".join(thread.name for thread in threads[:5])
        log.warning("the worker forks, and its jobs will lack the threads %s: %s", names, advice)
        return self._plan

    def _drive(self, runner: _Runner) -> None:
        try:
            runner.run(self._ready.set)
        except BaseException as error:
            self._failure = error
        self._runner = self._thread = self.pid = None
        self._ended.set()
        self._ready.set()

    def _wait_for(self, flag: Flag, timeout: float | None = None) -> None:
        try:
            flag.wait(timeout)
        except BaseException:
            self._abort()
            self._ended.wait()
            raise
        self._raise_failure()

    def _abort(self) -> None:
        if runner := self._runner:
            runner.stop(abort=True)

    def _raise_failure(self) -> None:
        if self._ended.is_set and (failure := self._failure) is not None:
            self._failure = None
            raise failure


def _stopped_by_signals(stop: Callable[..., object]) -> AbstractContextManager[None]:
    """The first signal stops the worker, and the second does so with no grace."""
    earlier = count()
    return on_stop_signals(lambda _: stop(abort=next(earlier) > 0))


class _SupervisorProcess:
    """A supervisor in a process of its own, with the `run` and `stop` of one in this process."""

    def __init__(self, plan: Plan | list[Any], source: Source | None, relay: Relay | None) -> None:
        directory = source.directory if source else None
        # It outlives us for long enough to give the jobs back at no cost in attempts.
        self.child = Child(_supervise, plan, fresh_in=directory, dies_with_us=False)
        self._relay = Periodic({"the outbox": relay.run}, relay.close) if relay else None
        self._is_importing, self._was_terminated = source is not None, False

    @classmethod
    def of(cls, plan: Plan) -> Self:
        # The outbox is read from here. A fork would inherit SQLite's notes of the locks that this
        # program holds on the same database, and wait for them for ever.
        relay = Relay(plan.store, plan.registry.outbox) if plan.registry.outbox else None
        if relay and plan.options.burst:
            with closing(relay):
                try:
                    relay.run()
                except DiskFull as error:
                    log.error("the outbox's jobs wait for the next worker: %s", error)
            relay = None
        return cls(plan.for_child(relays_outbox=False), plan.source, relay)

    def run(self, on_ready: Callable[[], object]) -> None:
        child, failure = self.child, None
        try:
            while heard := child.channel.receive(None):
                self._is_importing = False
                if heard[0] == "ready":
                    on_ready()
                elif heard[0] == "failed":
                    failure = heard[1]
        finally:
            child.channel.close()  # If we were interrupted, this tells it to end at once.
            ended_well = child.wait()
            child.end()
            if self._relay:
                self._relay.stop(_RELAY_END_SECONDS)
        if failure or not (ended_well or self._was_terminated):
            raise WorkerFailed(failure or f"the worker's supervisor {child.how_it_ended()}")

    def stop(self, *, abort: bool = False) -> None:
        if self._is_importing:  # It hears nothing yet, and the import may never end.
            self._is_importing, self._was_terminated = False, True
            self.child.terminate()
        run_unlocked(partial(self.child.channel.send, "abort" if abort else "stop"))


def _supervise(host: Parent, plan: Plan | list[Any]) -> None:
    try:
        if not isinstance(plan, Plan):
            plan = Plan.load(*plan)
            plan.check()
        supervisor = Supervisor(plan, host)
        with _stopped_by_signals(supervisor.stop):
            host.channel.send("listening")
            supervisor.run(partial(host.channel.send, "ready"))
    except Exception as error:
        host.channel.send("failed", explain(error))


class _Threads:
    """What `processes=0` has in place of a supervisor and its processes."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        scoreboard = Scoreboard(bytearray(Scoreboard.size(plan.options.concurrency)))
        self._process = Process(plan, scoreboard, self._hear, self._fail)
        self._stop_by = inf
        self._ended = Flag()
        self._failure: BaseException | None = None

    def run(self, on_ready: Callable[[], object]) -> None:
        executor = self._process.executor
        start_thread("stowq-job", partial(copy_context().run, self._work, on_ready))
        try:
            while not self._ended.is_set and (left := self._stop_by - monotonic()) > 0:
                self._ended.wait(min(left, LONGEST_SLEEP))
        finally:
            executor.abandon()
        if not self._ended.wait(_ABANDON_SECONDS):
            atexit.register(self._process.give_back_at_exit)
        for running in executor.running.copy().values():
            log.warning("job %s goes on, since a thread cannot be stopped", running.job.id)
        if (failure := self._failure) is not None:
            if not executor.running:
                self._process.close()
            raise WorkerFailed(f"the worker failed:\n{explain(failure)}") from failure
        log.info("worker stopped")

    def stop(self, *, abort: bool = False) -> None:
        self._stop_by = min(self._stop_by, 0 if abort else monotonic() + self._plan.options.grace)
        self._process.executor.stop()

    def _work(self, on_ready: Callable[[], object]) -> None:
        try:
            self._process.start()
            self._plan.log_ready()
            on_ready()
            self._process.run()
        except BaseException as error:
            self._fail(error)
        self._ended.set()

    def _hear(self, word: str, detail: Any) -> None:
        if word == "refused":
            self._fail(WorkerFailed(detail))

    def _fail(self, error: BaseException) -> None:
        self._failure = error if self._failure is None else self._failure
        self.stop(abort=True)


def run_with_reload(source: Source, options: Options, folders: Iterable[str]) -> None:
    """Run a worker until a stop signal, and a new one whenever Python source in `folders` changes.

    Each has a new supervisor too, so a change of a task's options or of a schedule counts.
    """
    try:
        watchfiles = load("watchfiles")
    except ModuleNotFoundError as error:
        raise missing_extra("reload", "--reload") from error
    log_to_stderr(source.log_level)
    is_python = watchfiles.PythonFilter()
    changes = watchfiles.watch(
        *set(folders),
        watch_filter=lambda change, path: (
            is_python(change, path) and f"{os.sep}site-packages{os.sep}" not in path
        ),
        rust_timeout=int(LONGEST_SLEEP * 1000),
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(changes)  # Only now is it watching, so no change during the first import is missed.
    stopped, supervisors = Flag(), list[_SupervisorProcess]()

    def stop(*, abort: bool) -> None:
        stopped.set()
        for supervisor in supervisors:
            supervisor.stop(abort=abort)

    def run(supervisor: _SupervisorProcess) -> None:
        try:
            supervisor.run(lambda: None)
        except WorkerFailed as error:
            log.error("%s\nThe worker starts again at the next change.", str(error).rstrip())

    with _stopped_by_signals(stop), closing(changes):
        while not stopped.is_set:
            supervisors[:] = [_SupervisorProcess([source, options, True], source, None)]
            thread = start_thread("stowq-worker", partial(run, supervisors[0]))
            changed = next(batch for batch in changes if batch or stopped.is_set)
            for path in sorted({path for _, path in changed}):
                log.info("reloading, since %s has changed", path)
                # Python trusts cached bytecode if a file has kept its size and its second.
                with suppress(OSError):
                    os.remove(cache_from_source(path))
            supervisors[0].stop()
            thread.join()
