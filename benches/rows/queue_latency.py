"""Row 7: how soon a waiting reader has a new message, and what its waiting costs."""

import multiprocessing
import statistics
import time
from functools import partial
from typing import Any

from benches import limit
from benches.harness import AtMost, Ratio, Row, Trial
from benches.harness.trial import MESSAGE_BYTES
from benches.queues import ADAPTERS, Adapter, Stowq

_MESSAGES = 100
_GAP = 0.003
_IDLE_SECONDS = 2
_UPKEEP_SECONDS = 1

latency = Row(
    "7",
    "From `enqueue` to a waiting reader in another process",
    unit="ms",
    targets=[Ratio(0.65, "limit"), Ratio(None, "Redis")],
    method='The median of messages sent 3 ms apart, with `durability="process"`. '
    "Queues with no waiting call of their own are left out.",
)


def wake(kind: type[Adapter], trial: Trial) -> float:
    values = kind.values(trial.messages(trial.scaled(_MESSAGES)))
    trial.fork(lambda: kind.warmed_up(trial, sync=False).close()).result()
    listening = multiprocessing.get_context("fork").Event()

    def receive() -> list[tuple[Any, float]]:
        arrivals = []
        with kind(trial.path, sync=False) as queue:
            listening.set()
            for _ in values:
                arrivals.append((queue.wait(), time.monotonic()))
                queue.ack()
        return arrivals

    reader = trial.fork(receive)
    trial.wait_until(listening.is_set)
    departures = {}
    with kind(trial.path, sync=False) as queue:
        for value in values:
            time.sleep(_GAP)
            departures[value] = time.monotonic()
            queue.put(value)
        arrivals = reader.result()
    trial.check(values, [value for value, _ in arrivals])
    return 1000 * float(statistics.median(at - departures[value] for value, at in arrivals))


for kind in ADAPTERS:
    if kind.shared and kind.can("wait"):
        kind.enter(latency, partial(wake, kind))


@latency.contender("limit", programs=limit.PROGRAMS)
def bare_wake(trial: Trial) -> float:
    return 1000 * limit.seconds_to_wake(trial, _MESSAGES, MESSAGE_BYTES, _GAP)


idle = Row(
    "7-idle",
    "A reader that waits on an empty queue",
    unit="% of a core",
    targets=[AtMost(0.1, "% of a core", lambda medians: medians["stowq"])],
    method="The processor time of all the threads in the reader's process, over two seconds that "
    "start a second after its last ack, when the upkeep for that is done.",
)


@idle.contender("stowq")
def wait_idly(trial: Trial) -> float:
    with Stowq(trial.path, sync=False) as queue:
        values = trial.messages(1)
        queue.put_many(values)
        trial.check(values, queue.take(1))
        queue.reader.recv(timeout=_UPKEEP_SECONDS)
        start, spent = time.monotonic(), time.process_time()
        queue.reader.recv(timeout=_IDLE_SECONDS)
        return 100 * (time.process_time() - spent) / (time.monotonic() - start)
