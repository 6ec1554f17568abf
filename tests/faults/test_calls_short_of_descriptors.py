"""Each call with ever fewer descriptors to spare: it works, or says why not and works later."""

import asyncio
import errno
import os
import pickle
import resource
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import stowq

MOST_SPARE = 16


@contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


def use_queue(path, call):
    queue = call(stowq.Queue, path, groups=["g"])
    reader = call(queue.reader, "g")
    with asyncio.Runner() as runner:
        assert call(lambda: runner.run(reader.recv_async(timeout=0.001))) is None
        call(lambda: runner.run(queue.enqueue_async("a")))
    call(call(reader.recv).reject, "bad")
    assert call(lambda: list(queue.dead_letters("g")))
    call(queue.stats)
    call(queue.close)


def use_bus(path, call):
    bus = call(stowq.Bus, path)
    topic = call(bus.topic, "t", partitions=2)
    call(topic.add_group, "g")
    call(topic.publish, "a", key="k")
    consumer = call(topic.consumer, "g")
    call(consumer.recv).reject("bad")
    assert call(lambda: list(topic.dead_letters("g")))
    call(topic.retry_dead, "g")
    call(consumer.commit, call(consumer.recv))
    call(consumer.close)
    assert call(lambda: list(topic.replay()))
    call(topic.configure, capacity=100)
    call(topic.stats)
    call(topic.remove_group, "g")
    call(call(bus.topic, "state", compact=True).publish, "a", key="k")
    assert call(bus.topic("state").latest) == {"k": "a"}
    assert call(lambda: bus.topics) == ["state", "t"]
    call(bus.delete_topic, "state")
    call(bus.close)


def use_tasks(path, call):
    app = call(stowq.Tasks, path)
    task = app.task(name="any")(lambda n: n)
    job = call(task.enqueue, 1)
    call(task.enqueue_many, [(n,) for n in range(1000)])  # For these the reserve grows.
    call(task.using(after=[job]).enqueue, 2)
    call(job.info)
    call(app.job, job.id)
    call(job.cancel)
    assert len(call(app.jobs, limit=5)) == 5
    call(app.schedule, "nightly", task, cron="0 0 * * *", args=(1,))
    assert call(app.schedules)
    call(app.unschedule, "nightly")
    assert "default" in call(app.stats).queues
    call(app.workers)
    call(app.close)


USES = {use.__name__: use for use in (use_queue, use_bus, use_tasks)}


def print_errors(name, folder):
    def call(function, *args, **kwargs):
        try:
            with spare_descriptors(spare):
                return function(*args, **kwargs)
        except Exception as error:
            is_clear = isinstance(error, stowq.StorageError) and "open files" in str(error)
            print("refused" if is_clear else traceback.format_exc())
        return function(*args, **kwargs)

    USES[name](Path(folder, "imports"), lambda function, *args, **kwargs: function(*args, **kwargs))
    for spare in range(MOST_SPARE + 1):
        for _ in ("new", "again"):
            USES[name](Path(folder, str(spare)), call)


@pytest.mark.parametrize("name", USES)
def test_a_call_that_lacks_descriptors_raises_a_storage_error(tmp_path, children, name):
    assert set(children.python(print_errors, name, tmp_path).finish()) == {"refused"}


@pytest.mark.parametrize("open_store", [stowq.Bus, lambda path: stowq.Tasks(path).workers()])
def test_a_storage_error_is_of_the_systems_class_too_also_from_a_process_pool(tmp_path, open_store):
    (tmp_path / "file").touch()
    with pytest.raises(stowq.StorageError) as raised:
        open_store(tmp_path / "file" / "store")
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, stowq.StorageError)
        assert isinstance(error, NotADirectoryError)
        assert (error.errno, error.filename) == (errno.ENOTDIR, str(tmp_path / "file" / "store"))
