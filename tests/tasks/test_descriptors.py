"""A worker has the file descriptors that its queues need, or says so at its start."""

import pytest

from rig.waiting import DEADLINE, eventually

JOBS = """
    import resource

    app = stowq.Tasks(app._store.shown, queues=[f"q{{n}}" for n in range({queues})])

    @app.task
    def measure(data: bytes) -> int:
        with open(os.devnull):
            return len(data)

    if "worker" in sys.argv:
        resource.setrlimit(resource.RLIMIT_NOFILE, {limits})
"""


def enqueue_in_each(jobs, queues):
    """Enough for each queue to have several files."""
    return [
        jobs.measure.using(queue=f"q{number}").enqueue(bytes(50_000))
        for number in range(queues)
        for _ in range(3)
    ]


def test_a_worker_raises_its_soft_limit(project):
    jobs = enqueue_in_each(project.write(JOBS.format(queues=40, limits=(128, 1024))), 40)
    project.burst()
    assert {(job.state, job.attempts) for job in jobs} == {("succeeded", 1)}


def test_a_worker_that_cannot_says_so_before_it_takes_a_job(project):
    jobs = enqueue_in_each(project.write(JOBS.format(queues=40, limits=(256, 256))), 40)
    worker = project.stowq("worker", "jobs:app")
    eventually(lambda: not worker.alive)
    assert "ulimit -n" in worker.stderr
    assert "Traceback" not in worker.stderr
    assert {(job.state, job.attempts) for job in jobs} == {("queued", 0)}


@pytest.mark.parametrize(("hard", "served"), [(1024, 40), (256, 10)])
def test_queues_that_appear_later_are_served_as_far_as_the_limit_allows(project, hard, served):
    project.write(JOBS.format(queues=0, limits=(256, hard)))
    worker = project.worker()
    module = project.write(JOBS.format(queues=40, limits=None))
    jobs = enqueue_in_each(module, 40)
    if served < 40:
        eventually(lambda: "ulimit -n" in worker.stderr)
    eventually(lambda: sum(job.state == "succeeded" for job in jobs) >= 3 * served)
    assert module.measure.enqueue(b"x").result(DEADLINE) == 1
    assert not any(job.failures for job in jobs)
    assert "Too many open files" not in worker.stderr
