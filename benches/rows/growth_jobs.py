"""Row 26: a page of `app.jobs`, as the jobs grow."""

import statistics
import time
from functools import partial

from benches.harness import AtMost, Row, Trial

_CHUNK = 1000
_PAGE = 100
_ROUNDS = 21
_FEW, _MANY = "10,000 jobs", "1,000,000 jobs"

row = Row(
    "26",
    "Tasks: one page of `app.jobs`",
    unit="ms",
    targets=[AtMost(2, "time, a million against 10,000", lambda ms: ms[_MANY] / ms[_FEW])],
    method=f"The slowest of five pages of {_PAGE}, each by its median: the newest, one from the "
    "middle, and those of a state, a task and a tenant that only the oldest jobs have. These have "
    "succeeded, and the others wait. A job is enqueued before each call. The first call, which "
    "indexes all the jobs, is shown apart.",
    suite="growth",
    max_rounds=1,
)


def _echo(number: int) -> int:
    return number


def list_pages(count: int, trial: Trial) -> float:
    import stowq

    app = stowq.Tasks(trial.path / "tasks")
    rare, usual = app.task(name="rare")(_echo), app.task(name="usual")(_echo)
    oldest = rare.using(tenant="rare").enqueue_many((number,) for number in range(_PAGE))
    app.worker(processes=0, burst=True).run()
    calls, chunks = [(number,) for number in range(_CHUNK)], max(2, trial.scaled(count) // _CHUNK)
    for chunk in range(chunks):
        jobs = usual.enqueue_many(calls)
        if chunk == chunks // 2:
            middle = jobs[: _PAGE + 1]
    began = time.perf_counter()
    app.jobs()
    trial.note("first call, s", time.perf_counter() - began)

    medians, newest = [], jobs[-_PAGE:]
    for options, expected in [
        ({}, newest),
        ({"before": middle.pop()}, middle),
        ({"state": "succeeded"}, oldest),
        ({"task": rare}, oldest),
        ({"tenant": "rare"}, oldest),
    ]:
        times = []
        for _ in range(_ROUNDS):
            newest.append(usual.enqueue(0))
            began = time.perf_counter()
            page = app.jobs(**options, limit=_PAGE)
            times.append(time.perf_counter() - began)
        trial.check([job.id for job in expected[-_PAGE:]], [job.id for job in page])
        medians.append(statistics.median(times))
    return max(medians) * 1000


for name, count in {_FEW: 10_000, _MANY: 1_000_000}.items():
    row.contender(name, role="ours")(partial(list_pages, count))
