"""`Worker`: a worker that a program starts for itself."""

from __future__ import annotations

import asyncio
import os
import threading
from contextlib import closing, suppress
from dataclasses import replace
from typing import Self

from stowq._errors import DiskFull
from stowq._os.waiting import LONGEST_SLEEP
from stowq.tasks._errors import WorkerFailed
from stowq.tasks._outbox import Relay
from stowq.tasks._worker.chores import Chores
from stowq.tasks._worker.forking import Channel, fork, how_it_ended
from stowq.tasks._worker.log import log
from stowq.tasks._worker.plan import Plan
from stowq.tasks._worker.readiness import ready
from stowq.tasks._worker.supervisor import Supervisor

_RELAY_END_SECONDS = 5


class Worker:
    """Made by `Tasks.worker`. As a context manager it starts, and at the end stops or, for a burst,
    waits. Its processes are forked from this one, and end if this one dies.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._channel: Channel | None = None
        self._relay: Chores | None = None
        self._waiting = threading.Lock()
        self._failure: str | None = None
        self.pid: int | None = None
        """The supervisor's process id, while it runs."""

    def run(self) -> None:
        """Work until SIGTERM or Ctrl-C, or the end of a burst, as `stowq worker` does."""
        if threading.current_thread() is threading.main_thread():
            Supervisor(ready(self._plan)).run()
        else:
            self.start()
            self.wait()

    def start(self) -> None:
        """Return once every process has run its start-up hooks, or raise `WorkerFailed`."""
        self._launch()
        self._await_ready()

    def stop(self) -> None:
        """Take no more jobs, give those running the grace period, and wait for the end."""
        if self._channel:
            self._channel.send("stop")
        self.wait()

    def wait(self) -> None:
        """Wait until it has ended. An interrupt ends it at once, at no cost in attempts."""
        with self._waiting:
            if self._channel is None or self.pid is None:
                return
            try:
                self._listen(self._channel, until="ended")
            except BaseException:
                self._channel.send("abort")
                raise
            finally:
                with suppress(ChildProcessError):  # the program may reap children by itself
                    if (status := os.waitpid(self.pid, 0)[1]) and not self._failure:
                        self._failure = f"the worker's supervisor {how_it_ended(status)}"
                self._channel.close()
                if self._relay:
                    self._relay.stop(_RELAY_END_SECONDS)
                self._channel = self._relay = self.pid = None
        if self._failure:
            raise WorkerFailed(self._failure)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._plan.burst and kind is None:
            self.wait()
        else:
            self.stop()

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self.start)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)

    def _launch(self) -> None:
        if self.pid is not None:
            raise RuntimeError("this worker is running already")
        plan = ready(self._plan)
        # The outbox is read from here. A child would inherit SQLite's notes of the locks that
        # this program holds on the same database, and wait for them for ever.
        relay = Relay(plan.store, plan.registry.outbox) if plan.registry.outbox else None
        if relay and plan.burst:
            with closing(relay):
                try:
                    relay.run()
                except DiskFull as error:
                    log.error("the outbox's jobs wait for the next worker: %s", error)
        self._failure = None
        self.pid, self._channel = fork(lambda host: _supervise(plan, host))
        if relay and not plan.burst:
            self._relay = Chores({"the outbox": relay.run}, relay.close)

    def _await_ready(self) -> None:
        assert self._channel is not None
        try:
            is_ready = self._listen(self._channel, until="ready")
        except BaseException:
            self._channel.send("abort")
            self.wait()
            raise
        if not is_ready:
            self.wait()

    def _listen(self, channel: Channel, *, until: str) -> bool:
        while not channel.ended:
            word, detail = channel.receive(LONGEST_SLEEP) or ("", None)
            if word == "ended":
                self._failure, channel.ended = detail, True
            if word == until:
                return True
        return False


def _supervise(plan: Plan, host: Channel) -> None:
    failure = None
    try:
        Supervisor(replace(plan, relays_outbox=False), host).run()
    except WorkerFailed as error:
        failure = str(error)
    except Exception as error:
        failure = f"the worker's supervisor failed: {error!r}"
        raise
    finally:
        host.send("ended", failure)
