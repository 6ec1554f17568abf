"""Rows 1 to 6: enqueueing and receiving. `stowq.pure` runs in them too, which is row 15."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benches import limit
from benches.harness import BEST_ACKING_PEER, BEST_PEER, Ratio, Row, Trial
from benches.harness.trial import MESSAGE_BYTES
from benches.queues import ADAPTERS, Adapter, Stowq, workloads
from benches.queues.workloads import BATCH, Load

_PURE = "stowq.pure"
_PLAIN_PYTHON = ["15"]
_PROCESSES = 8
_LARGE = 4096
_LEDGER_EVENT_BYTES = 32
_TAKEN = 500_000
_ALONE = "stowq, one process"


def race(
    row: Row,
    work: Callable[[type[Adapter], Load, Trial], None],
    load: Load,
    *,
    among: Callable[[type[Adapter]], bool] = lambda kind: True,
    bare: Callable[[Trial], float] | None = None,
) -> None:
    for kind in filter(among, ADAPTERS):
        kind.enter(row, partial(work, kind, load))
    if bare:
        row.contender("limit", programs=limit.PROGRAMS)(bare)


def syncs_batches(kind: type[Adapter]) -> bool:
    return kind.syncs and kind.can("put_many")


def bare_batches(count: int, size: int, trial: Trial) -> float:
    return BATCH * limit.writes_per_second(trial, count, BATCH * size, sync=True)


def bare_claims_and_acks(trial: Trial) -> float:
    return limit.writes_per_second(trial, 300_000, _LEDGER_EVENT_BYTES, sync=False) / 2


race(
    Row(
        "1",
        "`enqueue`, one at a time, on disk",
        targets=[Ratio(0.9, "limit"), Ratio(None, BEST_PEER), Ratio(None, _PURE)],
        aliases=_PLAIN_PYTHON,
    ),
    partial(workloads.put_singly, sync=True),
    Load(ours=4000, peers=800),
    among=lambda kind: kind.syncs,
    bare=lambda trial: limit.writes_per_second(trial, 4000, MESSAGE_BYTES, sync=True),
)

contended = Row(
    "2",
    "`enqueue` from 8 processes, on disk",
    targets=[Ratio(0.9, "limit"), Ratio(None, BEST_PEER)],
    method="What they have stored after half a second.",
)
for kind in ADAPTERS:
    if kind.syncs and kind.shared:
        kind.enter(contended, partial(workloads.put_from_processes, kind, _PROCESSES))


@contended.contender("limit", programs=limit.PROGRAMS)
def bare_group_commit(trial: Trial) -> float:
    return limit.writes_per_second(trial, 16_000, MESSAGE_BYTES, sync=True, writers=_PROCESSES)


race(
    Row(
        "3",
        "`enqueue_many` of 1,000, on disk",
        targets=[Ratio(0.6, "limit"), Ratio(None, BEST_PEER), Ratio(None, _PURE)],
        aliases=_PLAIN_PYTHON,
    ),
    workloads.put_in_batches,
    Load(ours=1_500_000, peers=15_000),
    among=syncs_batches,
    bare=partial(bare_batches, 700, MESSAGE_BYTES),
)

race(
    Row("3-dict", "`enqueue_many` of 1,000 dicts, on disk", targets=[Ratio(None, BEST_PEER)]),
    workloads.put_in_batches,
    Load(ours=100_000, peers=6000, size=None),
    among=syncs_batches,
)

race(
    Row(
        "3-large",
        "`enqueue_many` of 1,000 times 4 KiB, on disk",
        targets=[Ratio(None, "limit"), Ratio(None, BEST_PEER)],
    ),
    workloads.put_in_batches,
    Load(ours=40_000, peers=4000, size=_LARGE),
    among=syncs_batches,
    bare=partial(bare_batches, 20, _LARGE),
)

race(
    Row(
        "4",
        '`enqueue`, one at a time, `durability="process"`',
        targets=[Ratio(0.5, "limit"), Ratio(None, BEST_PEER), Ratio(None, _PURE)],
        aliases=_PLAIN_PYTHON,
    ),
    partial(workloads.put_singly, sync=False),
    Load(ours=700_000, peers=3000),
    bare=lambda trial: limit.writes_per_second(trial, 300_000, MESSAGE_BYTES, sync=False),
)

race(
    Row(
        "5",
        "`recv`, `.value` and `ack`, one at a time",
        targets=[
            Ratio(0.5, "limit"),
            Ratio(None, BEST_ACKING_PEER),
            Ratio(None, BEST_PEER),
            Ratio(None, _PURE),
        ],
        method="The limit is two small writes: one for the claim, and one for the ack.",
        aliases=_PLAIN_PYTHON,
    ),
    partial(workloads.take, batched=False),
    Load(ours=_TAKEN, peers=1500),
    bare=bare_claims_and_acks,
)

consumed = Row(
    "5-consume",
    "`consume`, with a handler that reads `.value`",
    targets=[Ratio(0.7, "limit")],
    method="The limit is that of row 5.",
)


@consumed.contender("stowq")
def consume(trial: Trial) -> float:
    values, received, end = trial.messages(trial.scaled(_TAKEN)), [], 0.0
    with Stowq.warmed_up(trial, sync=False) as queue:
        for batch in workloads.batches(values):
            queue.put_many(batch)
        queue.put(b"")

    def handle(message: Any) -> None:
        nonlocal end
        if value := message.value:
            received.append(value)
        else:
            end = time.perf_counter()
            message.ack()
            reader.close()

    with Stowq(trial.path, sync=False) as queue:
        reader, start = queue.reader, time.perf_counter()
        reader.consume(handle)
        trial.check(values, received)
        trial.check([None], [queue.queue.reader().try_recv()])  # Each was acked.
    return len(values) / (end - start)


consumed.contender("limit", programs=limit.PROGRAMS)(bare_claims_and_acks)

shared = Row(
    "5-shared",
    "`recv`, `.value` and `ack`, shared by 16 processes",
    targets=[Ratio(0.6, _ALONE)],
    method="Each process takes an equal share of one group's backlog. The rate is of all together.",
)
shared.contender("stowq")(partial(workloads.take_in_processes, Stowq, 16))
shared.contender(_ALONE, role="baseline")(partial(workloads.take_in_processes, Stowq, 1))

for variant, what, load in [
    ("dict", "a dict", Load(ours=60_000, peers=800, size=None)),
    ("large", "4 KiB", Load(ours=40_000, peers=800, size=_LARGE)),
]:
    race(
        Row(
            f"5-{variant}",
            f"`recv`, `.value` and `ack` of {what}, one at a time",
            targets=[Ratio(None, BEST_ACKING_PEER), Ratio(None, BEST_PEER)],
        ),
        partial(workloads.take, batched=False),
        load,
    )

race(
    Row(
        "6",
        "`recv_many` of 1,000, `.values` and `ack`",
        targets=[Ratio(15, BEST_ACKING_PEER), Ratio(None, BEST_PEER), Ratio(3, _PURE)],
        aliases=_PLAIN_PYTHON,
    ),
    partial(workloads.take, batched=True),
    Load(ours=1_500_000, peers=15_000),
    among=lambda kind: kind.can("take_many"),
)
