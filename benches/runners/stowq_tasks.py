"""stowq's own tasks, with default options."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from benches.harness import Trial
from benches.queues.workloads import batches
from benches.runners.runner import PATIENCE, PROCESSES, App, log_to_file, one_by_one


def stowq_app(
    trial: Trial, function: Callable[[int], Any], *, batched: bool = False, **worker: int
) -> App:
    import stowq

    log_to_file(trial)
    app, running = stowq.Tasks(trial.path / "tasks"), ExitStack()
    task = app.task(function)

    def send_batches(numbers: Sequence[int]) -> list[Any]:
        return [job for batch in batches(numbers) for job in task.enqueue_many(zip(batch))]

    return App(
        send_batches if batched else one_by_one(task.enqueue),
        lambda job: job.result(PATIENCE),
        lambda: running.enter_context(app.worker(processes=PROCESSES, **worker)),
        stop_workers=running.close,
    )
