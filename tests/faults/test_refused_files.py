"""Each call when the system refuses it a file: it works, or says why not and works later."""

import asyncio
import operator
import os
import pickle
import re
import resource
import subprocess
import sys
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

import stowq
from rig import users
from rig.users import OWNER
from stowq import pure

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


@contextmanager
def closed(folder):
    with ExitStack() as stack:
        with suppress(FileNotFoundError):
            mode = os.stat(folder).st_mode
            os.chmod(folder, 0)
            stack.callback(os.chmod, folder, mode)
        yield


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
    with suppress(stowq.NotFound):  # The first try may have been refused only the clearing up.
        call(bus.delete_topic, "state")
    assert bus.topics == ["t"]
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


USES = {each.__name__: each for each in (use_queue, use_bus, use_tasks)}


def use(name, path):
    USES[name](path, operator.call)


def use_despite(faults, name, path, cause):
    """Make each call under a fault and, if it is refused, again without."""

    def call(function, *args, **kwargs):
        try:
            with faults():
                return function(*args, **kwargs)
        except Exception as error:
            is_clear = isinstance(error, stowq.StorageError) and re.search(cause, str(error))
            print("refused" if is_clear else traceback.format_exc())
        return function(*args, **kwargs)

    for _ in ("new", "again"):
        USES[name](path, call)


def use_short_of_descriptors(name, folder):
    use(name, Path(folder, "imports"))
    for spare in range(MOST_SPARE + 1):
        use_despite(partial(spare_descriptors, spare), name, Path(folder, str(spare)), "open files")


def use_with_closed_folders(name, folder):
    use(name, model := Path(folder, "model", "store"))
    inner = sorted(path.relative_to(model) for path in model.rglob("*") if path.is_dir())
    for number, each in enumerate(["..", ".", *inner]):
        path = Path(folder, str(number), "store")
        use_despite(partial(closed, os.path.normpath(path / each)), name, path, "denied|rights")


@pytest.mark.parametrize("name", USES)
def test_a_call_that_lacks_descriptors_raises_a_storage_error(tmp_path, children, name):
    assert set(children.python(use_short_of_descriptors, name, tmp_path).finish()) == {"refused"}


@pytest.mark.parametrize("name", USES)
def test_a_call_that_may_not_open_a_folder_raises_a_storage_error(children, name):
    with users.folder(uid=OWNER.uid) as folder:
        child = OWNER.children(children).python(use_with_closed_folders, name, folder)
        assert set(child.finish()) == {"refused"}


def open_closed_bus(folder):
    with closed(folder), pytest.raises(stowq.StorageError) as raised:
        stowq.Bus(folder)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        print(isinstance(error, stowq.StorageError), isinstance(error, PermissionError), error)


def test_a_storage_error_is_of_the_systems_class_too_also_from_a_process_pool(children):
    with users.folder(uid=OWNER.uid) as folder:
        lines = OWNER.children(children).python(open_closed_bus, folder).finish()
    assert lines == [f"True True [Errno 13] Permission denied: '{folder}/bus.json'"] * 2


@pytest.mark.parametrize("open_store", [stowq.Bus, lambda it: stowq.Tasks(it).stats()])
@pytest.mark.parametrize("name", ["file", "file/store"])
def test_a_file_is_no_place_for_a_store(tmp_path, open_store, name):
    (tmp_path / "file").touch()
    with pytest.raises(stowq.StorageError, match="is a file or lies under one"):
        open_store(tmp_path / name)


def decode_first(path):
    message = stowq.Queue(path).reader().recv()
    assert "msgspec" not in sys.modules
    with spare_descriptors(0):
        try:
            print(message.value)
        except stowq.Error as error:
            print(type(error).__name__)
    print(message.value)


def test_a_decoder_that_cannot_be_imported_does_not_blame_the_message(path, children):
    with stowq.Queue(path) as queue:
        queue.enqueue("hello")
    assert children.python(decode_first, path).finish() == ["StorageError", "hello"]


def read_sealed_sections(path):
    queue = pure.Queue(path, items_per_section=1)
    for _ in range(4):
        queue.enqueue(b"")
    reader = queue.reader()
    with spare_descriptors(0), pytest.raises(stowq.StorageError, match="open files"):
        reader.recv(0)
    print(reader.recv(0).position)


def test_the_pure_queue_reads_on_after_it_could_not_open_a_section(path, children):
    assert children.python(read_sealed_sections, path).finish() == ["0"]


def test_tasks_that_may_only_be_read_are_verified_and_a_backup_says_why_not(children):
    with users.folder(uid=OWNER.uid) as folder:
        OWNER.children(children).python(use, "use_tasks", folder / "0").finish()
        (folder / "0/run/lost+found").mkdir(0o700)
        subprocess.run(["chmod", "-R", "a-w", folder / "0"], check=True)
        assert "No damage" in OWNER.sh("verify", folder / "0").out
        refusal = OWNER.sh("backup", folder / "0", folder / "copy", status=1).err
        assert f"may not write {folder}/0" in refusal


def test_the_queues_may_be_a_disk_of_their_own(children):
    with users.folder(uid=OWNER.uid) as folder:
        OWNER.children(children).python(use, "use_tasks", folder).finish()
        (folder / "queues/lost+found").mkdir(0o700)
        OWNER.children(children).python(use, "use_tasks", folder).finish()
