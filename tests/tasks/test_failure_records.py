"""What an error tracker sees of a failure, and exceptions that resist being described."""

import asyncio
import logging
from dataclasses import dataclass

import pytest

import stowq
from rig.waiting import DEADLINE

ONCE = stowq.Retry(attempts=1)


class StrRaises(Exception):
    def __str__(self):
        raise RuntimeError


class StrExits(Exception):
    def __str__(self):
        raise SystemExit


class AnyAttributeRaises(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Empty(Exception):
    def __len__(self):
        return 0


class NotUnicode(Exception):
    def __str__(self):
        return "no such file: \udcff"


@dataclass(frozen=True)
class Frozen(Exception):
    pass


ODD = [StrRaises, StrExits, AnyAttributeRaises, Empty, NotUnicode, Frozen]


def fail(kind):
    raise kind()


class Tracker(logging.Handler):
    """Describes each exception with no guard, as a third party's handler may."""

    def __init__(self, note):
        super().__init__()
        self._note = note

    def emit(self, record):
        if record.exc_info:
            self._note([str(record.exc_info[1]), self.format(record)])


@pytest.fixture
def tracked(trail):
    logger, tracker = logging.getLogger("stowq"), Tracker(trail.note)
    logger.addHandler(tracker)
    yield trail
    logger.removeHandler(tracker)


def test_a_record_has_the_exception_and_a_template_for_its_task_and_event(app, caplog):
    def raising(text):
        raise ValueError(text)

    names = ["mail", "100% of a bill"]
    tasks = [app.task(name=name, retry=stowq.Retry(delays=[0]))(raising) for name in names]
    with app.testing() as test:
        jobs = [task.enqueue(text) for task in tasks for text in ("one", "%s two")]
        test.drain()
    assert len(caplog.records) == 2 * len(jobs)
    for record in caplog.records:
        assert type(error := record.exc_info[1]) is ValueError
        assert "in raising" in logging.Formatter().format(record)
        assert record.getMessage().startswith(f"{record.task} {record.job_id} ")
        assert record.getMessage().endswith(f": ValueError: {error}")
    groups = {(record.msg, record.task, record.levelname) for record in caplog.records}
    assert len(groups) == len({template for template, _, _ in groups}) == 4


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_exception_harms_only_its_job(app, tracked, kind):
    @app.task(retry=ONCE)
    async def awaited():
        fail(kind)

    plain = app.task(name="plain", retry=ONCE)(lambda: fail(kind))
    hidden = app.task(name="hidden", retry=ONCE)(lambda: awaited())
    app.on_failure(lambda job, error: fail(kind))
    app.on_startup(lambda: tracked.note(["started", ""]))
    with app.worker():
        for task in (plain, awaited, hidden):
            with pytest.raises(stowq.tasks.JobFailed) as failed:
                task.enqueue().result(DEADLINE)
            assert kind.__name__ in failed.value.failures[0].traceback
        tracked.wait_for(7)
    assert [text for text, _ in tracked.notes].count("started") == 1
    assert all(kind.__name__ in shown for _, shown in tracked.notes[1:])


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_an_odd_exception_harms_only_its_message(tmp_path, tracked, kind, is_async):
    with stowq.Queue(tmp_path / "queue") as queue, queue.reader(retry=ONCE) as reader:

        def handle(message):
            if message.value == "last":
                reader.close()
            else:
                fail(kind)

        queue.enqueue_many(["odd", "last"])
        asyncio.run(reader.consume_async(handle)) if is_async else reader.consume(handle)
    with stowq.Queue(tmp_path / "queue") as queue:
        [letter] = queue.dead_letters()
        assert letter.failures[0].error.startswith(kind.__name__)
        assert "in fail" in letter.failures[0].traceback
    [[_, shown]] = tracked.notes
    assert kind.__name__ in shown
    assert "in fail" in shown
