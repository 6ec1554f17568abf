"""Real Celery workers."""

import os
import random
import signal
import time
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError, WorkerLostError

import stowq
from rig import celery_app, disks
from rig.celery_app import lines, make_app, start_worker
from rig.shell import sh
from rig.waiting import DEADLINE, eventually

KILLS = 50
POOLS = ["prefork", "threads", "solo"]
LATE = {"task_acks_late": True}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "celery"


@pytest.fixture
def app(path):
    with make_app(path) as made:
        yield made


@pytest.fixture
def queue(app, path):
    app.control.purge()  # It makes the queue.
    with stowq.Queue(path / "queues/celery", create=False) as opened:
        yield opened


def is_drained(queue):
    stats = queue.stats()
    return not (stats.ready or stats.in_flight or stats.delayed)


def errors(queue):
    return sorted((it.headers["task"], it.failures[-1].error) for it in queue.dead_letters())


def work_under_gevent(path):
    code = (
        "from gevent import monkey; monkey.patch_all(); import sys; sys.path.append(sys.argv[2]);"
        "from rig.celery_app import work; work(sys.argv[1], {}, '-Pgevent', '--without-mingle')"
    )
    return code, path, Path(celery_app.__file__).parents[1]


@pytest.mark.parametrize("pool", [*POOLS, "gevent"])
def test_each_pool_runs_chains_groups_and_chords(app, path, children, queue, pool):
    if pool == "gevent":
        worker = children.python(*work_under_gevent(path))
    else:
        worker = start_worker(children, path, f"--pool={pool}")
    add, total = app.tasks["add"], app.tasks["total"]
    assert (add.s(1, 2) | add.s(3)).delay().get(DEADLINE) == 6
    assert group(add.s(n, n) for n in range(9)).delay().get(DEADLINE) == list(range(0, 18, 2))
    assert chord((add.s(n, 0) for n in range(9)), total.s()).delay().get(DEADLINE) == 36
    assert add.apply_async([1, 1], countdown=0.1).get(DEADLINE) == 2
    assert app.control.ping(timeout=DEADLINE, limit=1)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert is_drained(queue)
    assert (queue.stats().enqueued, errors(queue)) == (22, [])  # No task has polled for a chord.


def test_a_chord_keeps_the_shape_of_a_nested_group(app, path, children):
    start_worker(children, path, "--pool=solo")
    add, echo = app.tasks["add"], app.tasks["echo"]
    nested = chord([add.s(1, 1), add.s(1, 2) | group(add.s(1), add.s(2))], echo.s())
    assert nested.delay().get(DEADLINE) == [2, [4, 5]]


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["with its pool", "alone"])
def test_a_killed_workers_tasks_go_at_once_to_another(app, path, children, queue, tmp_path, kill):
    first = start_worker(children, path, **LATE)
    results = [app.tasks["hold"].delay(str(tmp_path), n) for n in range(20)]
    eventually(lambda: len(lines(tmp_path / "started")) == 2)
    start_worker(children, path, **LATE)
    kill(first.pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert [each.get(DEADLINE) for each in results] == list(range(20))


def test_a_worker_that_is_stopping_keeps_its_running_task(app, path, children, queue, tmp_path):
    first = start_worker(children, path, "--loglevel=debug", **LATE)
    held = app.tasks["hold"].delay(str(tmp_path), "once")
    eventually(lambda: held.state == "HOLDING")
    first.signal(signal.SIGTERM)
    eventually(lambda: "Stopping Pool" in first.stderr)
    start_worker(children, path, **LATE)
    assert app.tasks["echo"].delay(1).get(DEADLINE) == 1
    (tmp_path / "go").touch()
    assert first.wait() == 0
    eventually(lambda: is_drained(queue))
    assert lines(tmp_path / "started") == ["once"]


def send_and_kill(path, log):
    """Each round sends tasks and a chord, and kills a worker in the middle of them."""
    for module in ("apps.worker", "bin.celery", "concurrency.prefork", "worker.consumer"):
        import_module(f"celery.{module}")  # Once, and not in each of the forks.
    app, log, chance = make_app(path), Path(log), random.Random(0)
    note, output = app.tasks["note"], os.dup(1)
    os.dup2(2, 1)
    for kill in range(KILLS):
        plain = [note.delay(str(log), 8 * kill + n, 0.005) for n in range(4)]
        parts = [note.s(str(log), 8 * kill + n, 0.005) for n in range(4, 8)]
        ids = [each.id for each in (*plain, chord(parts, app.tasks["echo"].s()).delay())]
        enough = len(lines(log)) + chance.randint(1, 8)
        if not (pid := os.fork()):
            os.setpgid(0, 0)
            try:
                celery_app.work(path, LATE, f"--pool={POOLS[kill % 3]}", "--without-mingle")
            finally:
                os._exit(1)
        try:
            eventually(lambda enough=enough: len(lines(log)) >= enough)
            time.sleep(chance.uniform(0, 0.008))
        finally:
            os.killpg(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        os.write(output, f"{' '.join(ids)}\n".encode())


@pytest.mark.timeout(600)
def test_nothing_is_lost_through_fifty_kills(app, path, children, queue, tmp_path):
    killer = children.python(send_and_kill, path, tmp_path / "log")
    rounds = [killer.line(2 * DEADLINE).split() for _ in range(KILLS)]
    start_worker(children, path, **LATE)
    for kill, ids in enumerate(rounds):
        numbers = list(range(8 * kill, 8 * kill + 8))
        assert [app.AsyncResult(each).get(DEADLINE) for each in ids] == [*numbers[:4], numbers[4:]]
    eventually(lambda: is_drained(queue))
    assert errors(queue) == []
    assert len(lines(tmp_path / "log")) > 8 * KILLS  # Some kills did interrupt a task.
    eventually(lambda: len(list(path.glob("run/queues/*"))) == 2)  # The live worker's own.


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_what_fails_for_good_is_a_dead_letter(app, path, children, queue, pool):
    start_worker(children, path, f"--pool={pool}", **LATE)
    failed = app.tasks["fail"].delay(2)
    app.tasks["reject"].delay(False)
    app.send_task("unknown")
    assert app.tasks["reject"].delay(True).get(DEADLINE) == "again"
    assert isinstance(failed.get(DEADLINE, propagate=False), KeyError)
    eventually(lambda: is_drained(queue))
    [fail, reject, unknown] = errors(queue)
    assert fail == ("fail", "KeyError: 'no such order'")
    assert (reject[0], "not now" in reject[1]) == ("reject", True)
    assert (unknown[0], "NotRegistered" in unknown[1]) == ("unknown", True)
    assert failed.id in sh("dead", "list", path).out.split()
    letter = next(each for each in queue.dead_letters() if each.headers["id"] == failed.id)
    assert "in fail" in letter.failures[-1].traceback


def test_what_cannot_be_decoded_is_a_dead_letter(app, path, children, queue):
    start_worker(children, path, "--pool=solo")
    with app.connection() as connection:
        for headers in ({}, {"compression": "application/x-gzip"}):
            headers |= {"task": "echo", "id": "17"}
            kinds = {"content_type": "application/json", "content_encoding": "utf-8"}
            connection.Producer().publish("[[", routing_key="celery", headers=headers, **kinds)
    assert app.tasks["echo"].delay(1).get(DEADLINE) == 1
    assert [error.partition(":")[0] for _, error in errors(queue)] == ["DecodeError", "error"]


@pytest.mark.parametrize("pool", POOLS)
def test_a_failure_after_an_early_ack_is_a_dead_letter_too(app, path, children, queue, pool):
    start_worker(children, path, f"--pool={pool}")
    failed = app.tasks["note"].delay(str(path / "missing/log"), "noted")
    eventually(lambda: errors(queue) and is_drained(queue))
    [letter] = queue.dead_letters()
    assert letter.headers["id"] == failed.id
    assert letter.failures[-1].error.startswith("FileNotFoundError: [Errno 2]")
    assert "in note" in letter.failures[-1].traceback
    (path / "missing").mkdir()
    sh("dead", "retry", path, "--task", "note")
    eventually(lambda: app.AsyncResult(failed.id).state == "SUCCESS")
    assert (lines(path / "missing/log"), errors(queue)) == (["noted"], [])


@pytest.mark.parametrize("is_late", [False, True])
def test_a_task_past_its_time_limit_is_one_dead_letter(app, path, children, queue, is_late):
    start_worker(children, path, task_acks_late=is_late)
    app.tasks["note"].apply_async([os.devnull, "", 60], time_limit=0.1)
    eventually(lambda: errors(queue))
    assert app.tasks["echo"].delay(1).get(DEADLINE) == 1
    eventually(lambda: is_drained(queue))
    assert [(task, error.partition(":")[0]) for task, error in errors(queue)] == [
        ("note", "TimeLimitExceeded")
    ]


@pytest.mark.parametrize(
    ("settings", "attempts"), [({}, 1), (LATE, 1), (LATE | {"task_reject_on_worker_lost": True}, 2)]
)
def test_a_task_that_kills_its_process_ends_dead(app, path, children, queue, settings, attempts):
    options = {"attempts": 2}
    start_worker(
        children, path, worker_lost_wait=0.01, broker_transport_options=options, **settings
    )
    result = app.tasks["die"].delay()
    [letter] = eventually(lambda: list(queue.dead_letters()))
    assert (letter.attempts, "WorkerLostError" in letter.failures[-1].error) == (attempts, True)
    assert isinstance(result.get(DEADLINE, propagate=False), WorkerLostError)
    assert app.tasks["echo"].delay(1).get(DEADLINE) == 1


def test_a_task_that_kills_whole_workers_fails_with_its_chord(app, path, children, queue, tmp_path):
    settings = LATE | {"broker_transport_options": {"attempts": 2}}
    die = app.tasks["die"].s().on_error(app.tasks["note"].si(str(tmp_path / "log"), "errback"))
    body = chord([die, app.tasks["echo"].s(1)], app.tasks["total"].s()).delay()
    for _ in range(2):
        start_worker(children, path, "--pool=solo", **settings).wait()
    start_worker(children, path, "--pool=solo", **settings)
    with pytest.raises(ChordError, match="WorkerLostError"):
        app.AsyncResult(body.id).get(DEADLINE)
    assert "died" in str(body.parent.results[0].result)
    assert eventually(lambda: lines(tmp_path / "log")) == ["errback"]
    assert [task for task, _ in errors(queue)] == ["die"]


@pytest.mark.parametrize(
    ("pool", "settings"),
    [
        ("prefork", {}),
        ("prefork", LATE),
        ("solo", LATE | {"worker_deduplicate_successful_tasks": True}),
    ],
)
def test_a_part_counts_if_its_process_dies_after_its_success(app, path, children, pool, settings):
    parts = [app.tasks["succeed_and_die"].s(1), app.tasks["echo"].s(2)]
    body = chord(parts, app.tasks["total"].s()).delay()
    if pool == "solo":
        start_worker(children, path, "--pool=solo", **settings).wait()
    start_worker(children, path, f"--pool={pool}", worker_lost_wait=0.01, **settings)
    assert body.get(DEADLINE) == 3


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_an_early_ack_comes_before_the_task_runs(app, path, children, queue, pool):
    app.tasks["die"].delay()
    children.python(celery_app.work, path, {}, f"--pool={pool}", "--without-mingle").wait()
    assert queue.stats().acked == 1


def test_a_short_wait_goes_to_disk_once_its_worker_has_died(app, path, children, queue):
    first = start_worker(children, path, "--pool=solo")
    app.tasks["echo"].apply_async([1], countdown=59)
    eventually(lambda: queue.stats().in_flight)
    first.kill()
    start_worker(children, path, "--pool=solo")
    assert app.tasks["echo"].delay(2).get(DEADLINE) == 2
    eventually(lambda: (queue.stats().delayed, queue.stats().in_flight) == (1, 0))


def test_revoke_reaches_a_stored_delay_while_no_worker_runs(app, path, children, queue, tmp_path):
    note = app.tasks["note"]
    revoked, _ = (note.apply_async([str(tmp_path / "log"), n], countdown=86_400) for n in "ab")
    expired = note.apply_async([str(tmp_path / "log"), "c"], expires=0.001)
    revoked.revoke()
    start_worker(children, path)
    for result, reason in [(revoked, "revoked"), (expired, "expired")]:
        with pytest.raises(TaskRevokedError, match=reason):
            result.get(DEADLINE)
    assert (queue.stats().delayed, lines(tmp_path / "log")) == (1, [])


def test_a_terminated_task_is_no_dead_letter(app, path, children, queue, tmp_path):
    start_worker(children, path, **LATE)
    held = app.tasks["hold"].delay(str(tmp_path), "once")
    eventually(lambda: held.state == "HOLDING")
    held.revoke(terminate=True)
    with pytest.raises(TaskRevokedError, match="terminated"):
        held.get(DEADLINE)
    assert app.tasks["echo"].delay(1).get(DEADLINE) == 1
    eventually(lambda: is_drained(queue))
    assert (errors(queue), lines(tmp_path / "started")) == ([], ["once"])


def test_a_stored_delay_runs_when_it_is_due(app, path, children, queue, monkeypatch):
    monkeypatch.setattr("stowq.contrib.celery._envelope._LONGEST_IN_MEMORY", timedelta(0))
    start_worker(children, path, "--pool=solo")
    start = time.time()
    result = app.tasks["echo"].apply_async([1], countdown=0.5)
    assert result.get(DEADLINE) == 1
    assert time.time() >= start + 0.5


def test_commands_reach_every_worker_and_a_new_one_learns_what_was_revoked(app, path, children):
    for _ in range(2):
        start_worker(children, path, "--pool=solo", "--hostname=twin")
    app.control.revoke("order-17")
    replies = app.control.broadcast("revoked", reply=True, limit=2, timeout=DEADLINE)
    assert replies == 2 * [{"celery@twin": ["order-17"]}]
    new = start_worker(children, path, "--pool=solo", "--hostname=new", mingles=True)
    inspect = app.control.inspect(["celery@new"], timeout=DEADLINE)
    assert inspect.revoked() == {"celery@new": ["order-17"]}
    assert inspect.active_queues()["celery@new"][0]["name"] == "celery"
    before = len(list(path.glob("run/queues/*")))
    new.kill()
    eventually(lambda: len(list(path.glob("run/queues/*"))) <= before - 2)


def test_beat_sends_tasks_and_a_monitor_gets_their_events(app, path, children, tmp_path):
    start_worker(children, path, "--task-events", "--pool=solo")
    beat = """
        import sys, stowq.contrib.celery
        from celery import Celery
        app = Celery(broker=f"stowq://{sys.argv[1]}")
        app.conf.beat_schedule = {"often": {"task": "add", "args": [20, 22], "schedule": 0.1}}
        app.start(["beat"])
    """
    children.python(beat, path, cwd=tmp_path)
    events, end = [], time.monotonic() + DEADLINE
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={"task-succeeded": events.append})
        for _ in receiver.itercapture(timeout=DEADLINE):
            if len(events) >= 2 or time.monotonic() > end:
                break
    assert [event["result"] for event in events[:2]] == ["42", "42"]


def test_the_rpc_back_end_gets_its_replies(path, children):
    start_worker(children, path, "--pool=solo", result_backend="rpc://")
    with make_app(path, result_backend="rpc://") as app:
        assert [app.tasks["echo"].delay(n).get(DEADLINE) for n in range(3)] == [0, 1, 2]


def test_a_failure_after_an_early_ack_does_not_wait_for_room(app, path, children, queue):
    start_worker(children, path, "--pool=solo")
    queue.pause()
    app.tasks["fail"].delay()
    later = [app.tasks["echo"].delay(n) for n in range(3)]
    queue.configure(max_items=2)
    queue.resume()
    assert [each.get(DEADLINE) for each in later] == [0, 1, 2]


def test_revoke_reaches_a_stored_delay_that_is_sent_later(app, path, children, queue):
    echo = app.tasks["echo"]
    last = (echo.s(1) | echo.s().set(countdown=86_400)).delay()
    last.revoke()
    start_worker(children, path, "--pool=solo")
    with pytest.raises(TaskRevokedError):
        last.get(DEADLINE)
    eventually(lambda: is_drained(queue))


def test_a_worker_says_how_to_start_on_a_full_disk_and_then_drains_it(tmp_path, children):
    with disks.tmpfs(tmp_path / "disk", "64m") as disk, make_app(disk / "celery") as app:
        app.backend.mark_as_done("earlier", None)
        results = [app.tasks["echo"].delay(n) for n in range(5)]
        disks.fill_up(disk)
        refused = children.python(celery_app.work, disk / "celery", {}, "--pool=solo")
        refused.wait()
        assert "worker_enable_remote_control = False" in refused.stderr
        settings = LATE | {"worker_enable_remote_control": False}
        start_worker(children, disk / "celery", "--without-gossip", **settings)
        assert [each.get(DEADLINE) for each in results] == list(range(5))


def test_a_worker_outlasts_a_full_disk(tmp_path, children):
    with disks.tmpfs(tmp_path / "disk", "64m") as disk, make_app(disk / "celery") as app:
        start_worker(children, disk / "celery", "--task-events", **LATE)
        with app.connection() as monitor:
            app.events.Receiver(monitor).queue(monitor).declare()
            held = [app.tasks["hold"].delay(str(tmp_path), "x" * 50_000) for _ in range(20)]
            ballast = disks.fill_up(disk)
            (tmp_path / "go").touch()
            assert all(each.get(DEADLINE) for each in held)
            ballast.unlink()
            assert app.control.ping(timeout=DEADLINE, limit=1)
