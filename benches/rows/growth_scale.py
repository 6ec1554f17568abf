"""Growth with the number of processes, the size of a message, and groups, keys and partitions."""

from collections.abc import Callable
from functools import partial

import stowq
from benches.harness import AtLeast, Row, Trial
from benches.queues import Stowq, workloads
from benches.queues.stowq_queues import take_singly
from benches.queues.workloads import BATCH, batches
from benches.rows.bus import spread_over_partitions

_PROCESSES = (1, 2, 4, 8, 16)
# The work for each message is the same at every step, and only the caches hold less of it.
_LEVEL = 0.7
_SIZES = {
    "16 B": 16,
    "256 B": 256,
    "4 KiB": 2**12,
    "64 KiB": 2**16,
    "1 MiB": 2**20,
    "16 MiB": 2**24,
}


def over_range(
    row: Row,
    work: Callable[[int, Trial], float | None],
    steps: dict[str, int],
    goal: float,
    *,
    first: str | None = None,
) -> None:
    """Run `work` at each step, and judge the last against the first.

    Judged step by step, a fall to a tenth would pass if it were spread over enough steps.
    """
    for name, step in steps.items():
        row.contender(name, role="ours")(partial(work, step))
    base, last = first or next(iter(steps)), next(reversed(steps))
    row.targets = [AtLeast(goal, f"speed, {last} against {base}", lambda m: m[last] / m[base])]


def counted(noun: str, *counts: int) -> dict[str, int]:
    return {f"{count:,} {noun}{'s' * (count > 1)}": count for count in counts}


def move_bytes(size: int, trial: Trial) -> float:
    count = trial.scaled(min(500_000, 2**28 // size))
    values = trial.messages(count, size)
    with Stowq(trial.path, sync=True) as queue:
        for batch in batches(values, max(1, min(BATCH, 2**22 // size))):
            with trial.timed(len(batch)):
                queue.put_many(batch)
                received = queue.take_many(len(batch))
            trial.check(batch, received)
    trial.note("messages/s", count / trial.seconds)
    return count * size / 1e6 / trial.seconds


def fan_out(groups: int, trial: Trial) -> None:
    values = trial.messages(trial.scaled(200_000 // groups, multiple_of=100))
    names = [f"group-{number}" for number in range(groups)]
    with stowq.Queue(trial.path, durability="process", groups=names) as queue:
        readers = [queue.reader(name) for name in names]
        for batch in batches(values, 100):
            with trial.timed(len(batch) * groups):
                queue.enqueue_many(batch)
                received = [take_singly(reader, len(batch)) for reader in readers]
            trial.check([batch] * groups, received)


def order_by_key(keys: int, trial: Trial) -> None:
    values = trial.messages(trial.scaled(200_000))
    with stowq.Queue(trial.path, durability="process") as queue:
        queue.enqueue_many(stowq.Item(value, key=str(n % keys)) for n, value in enumerate(values))
        with trial.timed(len(values)):
            received = take_singly(queue.reader(), len(values))
    trial.check(values, received)


over_range(
    Row("growth-producers", "`enqueue` from more processes, on disk", suite="growth"),
    partial(workloads.put_from_processes, Stowq),
    counted("producer", *_PROCESSES),
    goal=2,  # Producers that did not share their syncs would stay at 1.
)
over_range(
    Row("growth-workers", "`recv` and `ack` shared among more processes", suite="growth"),
    partial(workloads.take_in_processes, Stowq),
    counted("worker", *_PROCESSES),
    goal=0.6,  # As in row 5-shared.
)
over_range(
    Row(
        "growth-size",
        "Larger messages, enqueued on disk, received and acked",
        unit="MB/s",
        method="In batches of 1,000 messages or 4 MiB, whichever is less.",
        suite="growth",
    ),
    move_bytes,
    _SIZES,
    goal=_LEVEL,
    first="4 KiB",  # Below it the cost is for each message, and MB/s could hardly fail to rise.
)
over_range(
    Row(
        "growth-groups",
        "More groups, each receiving every message",
        unit="deliveries/s",
        suite="growth",
    ),
    fan_out,
    counted("group", 1, 10, 100),
    goal=_LEVEL,
)
over_range(
    Row("growth-keys", "`recv` and `ack` with more keys", suite="growth"),
    order_by_key,
    counted("key", 1, 100, 10_000, 100_000),
    goal=_LEVEL,
)
over_range(
    Row(
        "growth-partitions",
        "Publish and consume on more partitions of a topic",
        suite="growth",
        method="100 events are published and then received. A partition's first event makes its "
        "files, and is timed apart.",
    ),
    spread_over_partitions,
    counted("partition", 4, 12, 40, 120),
    goal=_LEVEL,
)
over_range(
    Row(
        "growth-partitions-keyed",
        "Publish by key and consume on more partitions of a topic",
        suite="growth",
        method="As without keys, but here partitions run dry, and the consumer has to be woken.",
    ),
    partial(spread_over_partitions, keyed=True),
    counted("partition", 4, 12, 40, 120),
    goal=_LEVEL,
)
