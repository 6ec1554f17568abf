"""Workflows beside a fault that lasts, a process that is stopped, and a race at a chosen write."""

from contextlib import contextmanager

import pytest

import stowq
from stowq.tasks._store.flows import relay
from stowq.tasks._store.jobs import JobStore
from stowq.tasks._store.records import Records

HOUR, DAY = 3600, 86_400


@pytest.fixture
def app(make_app):
    return make_app(queues=["other"])


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    return app.task(name="note")(lambda value: ran.append(value))


@contextmanager
def killed_at_a_cancel():
    def cancel(*args):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stowq.Queue, "cancel", cancel)
        yield


def test_a_queue_that_refuses_its_jobs_holds_up_no_others(app, note, ran, caplog):
    with app.testing() as test:
        first = note.enqueue("first")
        refused = note.using(after=[first], queue="other").enqueue("refused")
        note.using(after=[first]).enqueue("beside")
        dropped = note.using(delay=DAY).enqueue("dropped")
        note.using(after=[dropped], when="failed").enqueue("swept")
        app._store.queue("other").complete()
        app._store.queue("default").cancel(dropped._ref.position)
        test.drain()
        test.drain()
        assert (sorted(ran), refused.state) == (["beside", "first", "swept"], "blocked")
        assert caplog.text.count("is complete") == 1
        app._store.queue("other").reopen()
        test.drain()
        assert ran[3:] == ["refused"]


def test_a_queue_that_cannot_be_read_holds_up_no_others(app, note, ran, monkeypatch):
    def queue(self, name):
        if name == "other":
            raise stowq.Corrupt("its ledger is damaged")
        return real(self, name)

    real, store = JobStore.queue, app._store
    far = note.using(queue="other", delay=DAY, job_name="far").enqueue("far")
    near, dropped = note.enqueue("near"), note.enqueue("dropped")
    note.using(after=[far, near], when="ended").enqueue("both")
    note.using(after=[dropped], when="failed", job_name="swept").enqueue("swept")
    store.queue("default").cancel(dropped._ref.position)
    monkeypatch.setattr(JobStore, "queue", queue)
    with app.worker(processes=0, burst=True, queues=["default"]):
        pass
    assert sorted(ran) == ["near", "swept"]
    later = store.now() + 3 * DAY
    monkeypatch.setattr(store, "now", lambda: later)
    store.prune()
    kept = store.backend.records.scan("name", 0, 10)
    assert [each.key[1] for each in kept] == ["job_name far"]


@pytest.mark.parametrize("is_replaced_again", [False, True])
def test_a_call_that_was_replaced_never_runs_however_late_it_is_due(
    app, note, ran, is_replaced_again
):
    with app.testing() as test:
        note.using(debounce="doc", delay=4 * DAY).enqueue("old")
        with killed_at_a_cancel():
            note.using(debounce="doc").enqueue("new")
        if is_replaced_again:
            note.using(debounce="doc").enqueue("new")
        for _ in range(5):
            test.run_for(DAY)
        assert ran == ["new"]


def test_a_debounce_takes_the_room_of_the_job_that_it_replaces(app, note, ran):
    with app.testing() as test:
        app._store.queue("default").configure(max_items=2, overflow="drop_oldest")
        note.enqueue("older")
        for value in ("old", "new"):
            note.using(debounce="doc").enqueue(value)
        test.drain()
        assert ran == ["older", "new"]


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, "job"), ({"job_name": "n"}, "name"), ({"debounce": "doc"}, "job")],
    ids=["no name", "job_name", "debounce"],
)
def test_an_enqueue_that_is_stopped_for_hours_still_makes_its_job(
    app, note, ran, monkeypatch, options, kind
):
    def write(self, changes, **more):
        if changes and changes[0].key[0] == kind:
            monkeypatch.setattr(Records, "write", real)
            test.run_for(2 * HOUR)
        return real(self, changes, **more)

    real = Records.write
    with app.testing() as test:
        first = note.using(delay=3 * HOUR).enqueue("first")
        note.using(debounce="doc", after=[first]).enqueue("old")
        monkeypatch.setattr(Records, "write", write)
        job = note.using(after=[first], **options).enqueue("second")
        test.run_for(2 * HOUR)
        assert (job.state, ran.count("second")) == ("succeeded", 1)


def test_a_skipped_job_is_no_failure_although_its_result_is_not_kept(make_app, ran, monkeypatch):
    def cancel(*args, **kwargs):
        if cancelled := real(*args, **kwargs):
            app._store.sweep()  # Another worker's, before this one has told the waiters.
        return cancelled

    app, real = make_app(keep_results=0), relay.cancel
    note = app.task(name="note")(lambda value: ran.append(value))
    with app.testing() as test:
        skipped = note.using(after=[note.enqueue("first")], when="failed").enqueue("skipped")
        note.using(after=[skipped], when="failed").enqueue("alarm")
        monkeypatch.setattr(relay, "cancel", cancel)
        test.drain()
        assert ran == ["first"]
