"""What the rows ask of a task runner, and what the runners share."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

from benches.harness import Row, Trial
from benches.harness.row import Role

PROCESSES = 2
PATIENCE = 240
# Short beside a drain of seconds, and long enough for the looks to take little from the workers.
LOOK_SECONDS = 0.005

Outcome = tuple[int, float]
"""A job's number, and when it started."""


def job(number: int) -> Outcome:
    return number, time.monotonic()


async def async_job(number: int) -> Outcome:
    return number, time.monotonic()


class App(NamedTuple):
    """An application with one task, `job` or `async_job`. No worker runs yet."""

    send: Callable[[Sequence[int]], list[Any]]
    """Enqueue a job for each number."""
    result: Callable[[Any], Outcome]
    """Wait until a job's result is stored, and read it. Raises if the job has failed."""
    start_workers: Callable[[], object]
    handle: Callable[[Any], Any] = lambda sent: sent
    """What `result` is given for a job that was sent."""
    stop_workers: Callable[[], object] = lambda: None
    """For workers that the end of the trial would not reach."""


@dataclass(frozen=True)
class Runner:
    name: str
    make: Callable[[Trial, Callable[[int], Any]], App]
    _: KW_ONLY
    jobs: int
    """About as many as it drains in two seconds."""
    modules: Sequence[str] = ()
    on_redis: bool = False
    acks: bool = True
    """Whether a job outlives the death of the worker that is running it."""
    role: Role | None = None

    def enter(self, row: Row, measure: Callable[["Runner", Trial], float | None]) -> None:
        """Make this runner a contender in `row`."""
        remarks = ["Redis, no sync"] * self.on_redis + ["no acks"] * (not self.acks)
        row.contender(
            self.name,
            role=self.role,
            modules=[*self.modules, *["redis", "hiredis"] * self.on_redis],
            programs=["redis-server"] * self.on_redis,
            acks=self.acks,
            remark="; ".join(remarks),
        )(partial(measure, self))


def one_by_one(send: Callable[[int], Any]) -> Callable[[Iterable[int]], list[Any]]:
    return lambda numbers: list(map(send, numbers))


def polled(look: Callable[[Any], Outcome | None]) -> Callable[[Any], Outcome]:
    """`App.result` for a runner that cannot wake the caller."""

    def result(handle: Any) -> Outcome:
        end = time.monotonic() + PATIENCE
        while (outcome := look(handle)) is None:
            if time.monotonic() > end:
                raise TimeoutError(f"no result for {handle} after {PATIENCE} s")
            time.sleep(LOOK_SECONDS)
        return outcome

    return result


def on_standby(trial: Trial, works: Iterable[Callable[[], object]]) -> Callable[[], None]:
    """Fork now, before there is a connection or a loop to inherit. Returns what starts them."""
    go = multiprocessing.get_context("fork").Event()

    def wait_and(work: Callable[[], object]) -> None:
        go.wait()
        work()

    for work in works:
        trial.fork(wait_and, work)
    return go.set


def log_to_file(trial: Trial) -> None:
    logging.basicConfig(
        filename=trial.path / "log",
        level=logging.INFO,
        format="%(asctime)s %(levelname)s [%(process)d] %(message)s",
    )


def start_redis(trial: Trial) -> str:
    """The URL of a new Redis with its defaults."""
    port = trial.free_port()
    trial.start("redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", trial.path)
    log = trial.path.parent / "log"
    trial.wait_until(lambda: "ready to accept connections" in log.read_text().lower())
    return f"redis://127.0.0.1:{port}"
