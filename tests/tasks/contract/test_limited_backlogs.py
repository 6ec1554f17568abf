from rig.waiting import DEADLINE, eventually


def test_new_jobs_do_not_wait_for_the_turns_of_cancelled_ones(app, backend):
    task = app.task(name="call", rate_limit="1/s")(lambda: None)
    backlog = task.enqueue_many([()] * 80)
    with app.worker():
        backlog[0].result(DEADLINE)
        eventually(lambda: backlog[-1].state == ("scheduled" if backend == "nats" else "queued"))
        for job in backlog:
            job.cancel()
        for job in task.enqueue_many([()] * 3):
            job.result(DEADLINE)
