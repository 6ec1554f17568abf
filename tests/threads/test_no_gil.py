"""On a free-threaded Python, nothing that stowq imports brings the GIL back."""


def test_the_gil_is_off_after_a_queue_a_bus_and_a_worker_have_run(children, tmp_path):
    child = children.python(
        """
        import sys, stowq, stowq.cli, stowq.nats

        with stowq.Queue("queue") as queue:
            queue.enqueue({"n": 1})
            print(queue.reader().recv().value["n"])
        with stowq.Bus("bus") as bus:
            bus.topic("t").publish(2)
            print(bus.topic("t").consumer("g").recv().value)
        with stowq.Tasks("tasks") as app:
            job = app.task(name="three")(lambda: 3).enqueue()
            app.worker(processes=0, burst=True).run()
            print(job.result())
        print(sys._is_gil_enabled())
        """,
        cwd=tmp_path,
    )
    assert child.finish() == ["1", "2", "3", "False"], child.stderr
