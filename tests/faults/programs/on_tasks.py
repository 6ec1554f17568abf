"""The workload as jobs: `on_tasks.py produce` or `work`, or `stowq worker on_tasks:app`."""

import os
import sys

import mishaps
import workload

import stowq

app = stowq.Tasks(os.environ["STORE"])
handle = workload.Handler(os.environ["NOTES"])
retry = stowq.Retry(attempts=workload.ATTEMPTS, delay=workload.RETRY_DELAY)


@app.task(retry=retry)
def work(body: bytes) -> int:
    return handle(body)


# Limits and schedules have files of their own, which meet the faults too.
@app.task(retry=retry, rate_limit="1000/s", concurrency=2)
def limited_work(body: bytes) -> int:
    return handle(body)


@app.cron("0 0 29 2 *")
def leap() -> None:
    pass


def send(bodies):
    ids = {}
    try:
        for task, delay in [(work, 0), (limited_work, workload.DELAY)]:
            numbers = [number for number in bodies if workload.delay(number) == delay]
            jobs = task.using(delay=delay).enqueue_many((bodies[number],) for number in numbers)
            ids.update(zip(numbers, (job.id for job in jobs), strict=True))
    except stowq.Error as error:
        return [ids.get(number) for number in bodies], error
    return [ids[number] for number in bodies], None


mishaps.start(send)

if __name__ == "__main__":
    with app:
        workload.serve_requests(send) if sys.argv[1] == "produce" else app.worker(processes=0).run()
