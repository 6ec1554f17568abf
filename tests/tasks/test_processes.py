"""How a worker's processes start, end and are replaced."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

import stowq
from rig.stalls import stall
from rig.waiting import DEADLINE, eventually
from stowq.tasks import WorkerFailed

POOL = """
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(1)
pool.submit(int).result()
imported_in = os.getpid()

@app.task
def is_fresh() -> bool:
    return pool.submit(os.getpid).result() == imported_in
"""
WHERE = """
imported_in = os.getpid()

@app.task
def is_fresh() -> bool:
    return os.getpid() == imported_in
"""
A_THREAD = (
    "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
)
NO_FORK = "import stowq.tasks._worker.worker as worker; worker.CAN_FORK = False\n"
ASK = f"with jobs.app.worker(): print(jobs.is_fresh.enqueue().result({DEADLINE}))"


def program(project, children, source):
    return children.python("import jobs\n" + source, cwd=project.folder)


def test_the_command_starts_processes_in_which_a_pool_made_earlier_works(project):
    job = project.write(POOL).is_fresh.enqueue()
    project.worker()
    assert job.result(DEADLINE) is True


@pytest.mark.parametrize(
    ("module", "prelude", "is_fresh"),
    [(WHERE, "", False), (POOL, "", True), (WHERE, A_THREAD, True), (WHERE, NO_FORK, True)],
    ids=["no threads", "a pool", "a thread", "not Linux"],
)
def test_a_program_forks_only_if_it_has_no_threads(project, children, module, prelude, is_fresh):
    project.write(module)
    assert program(project, children, prelude + ASK).finish() == [str(is_fresh)]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns from 3.12 on")
def test_a_fork_beside_stowqs_own_threads_gives_no_warning(project, children):
    project.write(WHERE)
    source = "import warnings; warnings.simplefilter('always'); jobs.is_fresh.enqueue()\n"
    child = program(project, children, source + ASK)
    assert child.finish() == ["False"]
    assert "DeprecationWarning" not in child.stderr


def test_an_async_program_with_no_threads_forks(project, children):
    project.write(WHERE)
    source = f"""import asyncio
async def main():
    async with jobs.app.worker():
        print(await jobs.is_fresh.enqueue().result_async({DEADLINE}))
asyncio.run(main())"""
    assert program(project, children, source).finish() == ["False"]


def test_fresh_processes_import_every_module_that_declares_a_part(project, trail, children):
    project.write(WHERE)
    (project.folder / "lib").mkdir()
    (project.folder / "lib/hooks.py").write_text(
        "import jobs, os, sys\njobs.app.on_startup(lambda: jobs.note([os.getcwd(), sys.argv]))"
    )
    prelude = "import sys; sys.path.append('lib'); sys.argv.append('x'); import hooks\n"
    assert program(project, children, A_THREAD + prelude + ASK).finish() == ["True"]
    assert trail.notes == [[str(project.folder), ["-c", "x"]]]


@pytest.mark.parametrize("part", ["task(name='t')", "on_startup"])
def test_main_is_never_imported_again(project, children, part):
    project.write(WHERE)
    source = f"{A_THREAD}jobs.app.{part}(lambda: None)\n"
    forking = program(project, children, source + ASK)
    assert forking.finish() == ["False"]
    assert "the worker forks" in forking.stderr
    elsewhere = program(project, children, source + NO_FORK + ASK)
    assert elsewhere.wait() == 1
    assert "processes=0" in elsewhere.stderr.splitlines()[-1]


def test_an_application_whose_path_differs_at_each_import_is_refused(project, children):
    project.write("app = stowq.Tasks(f'tasks-{os.getpid()}')" + WHERE)
    child = program(project, children, A_THREAD + ASK)
    assert child.wait() == 1
    assert "the same at each import" in child.stderr


def test_each_process_has_its_own_random_numbers(project, trail):
    pytest.importorskip("numpy")
    project.write("import numpy.random\napp.on_startup(lambda: note(numpy.random.random()))")
    project.burst("--processes", "2")
    assert len(set(trail.notes)) == 2


ENDINGS = """
import atexit, logging, logging.handlers, queue

def buffered(name):
    target = logging.FileHandler("log")
    logging.getLogger(name).addHandler(logging.handlers.MemoryHandler(100, target=target))

buffered("at_import")
logging.getLogger("at_import").warning("imported" if "worker" not in sys.argv else "")
if "worker" in sys.argv:
    records = queue.SimpleQueue()
    logging.getLogger("queued").addHandler(logging.handlers.QueueHandler(records))
    listener = logging.handlers.QueueListener(records, logging.FileHandler("log"))
    listener.start()
    atexit.register(listener.stop)

@app.on_startup
def start():
    buffered("at_start")
    atexit.register(note, "atexit")

@app.task
def talk():
    print("printed")
    for name in ("at_import", "at_start", "queued"):
        logging.getLogger(name).warning(name)
"""


@pytest.mark.parametrize("how", ["command", "fork"])
def test_processes_end_normally(project, trail, children, how):
    (project.folder / "jobs.py").write_text(project.source(ENDINGS))
    run = {"cwd": project.folder, "env": {"PYTHONUNBUFFERED": ""}}
    source = "import atexit, jobs; jobs.talk.enqueue(); atexit.register(jobs.note, 'program')\n"
    if how == "fork":
        worker = children.python(source + "jobs.app.worker(burst=True).run()", **run)
    else:
        children.python(source, **run).finish()
        worker = children.stowq("worker", "jobs:app", "--burst", **run)
    assert worker.finish() == ["printed"]
    logged = ["at_import", "at_start", "imported"] + ["queued"] * (how == "command")
    assert sorted((project.folder / "log").read_text().split()) == logged
    assert sorted(trail.notes) == ["atexit", "program"]


def test_a_thread_that_a_job_left_does_not_keep_exit_hooks_from_running(project, trail):
    module = project.write("""
        import atexit, threading, stowq._os.processes.children

        stowq._os.processes.children._JOIN_SECONDS = 0.1
        app.on_startup(lambda: atexit.register(note, "atexit"))

        @app.task
        def leave_a_thread():
            threading.Thread(target=threading.Event().wait).start()
    """)
    module.leave_a_thread.enqueue()
    project.burst()
    assert trail.notes == ["atexit"]


def test_an_import_that_fails_only_in_a_process_fails_the_start_once(project, trail):
    (project.folder / "jobs.py").write_text(
        project.source("note(1)\nassert os.mkdir('only once') is None")
    )
    worker = project.stowq("worker", "jobs:app")
    assert worker.wait() == 1
    assert "FileExistsError" in worker.stderr
    assert trail.notes == [1, 1]


def test_an_import_that_fails_later_is_tried_ever_more_slowly(project):
    module = project.write(WHERE)
    worker = project.worker("--max-jobs", "1")
    path = project.folder / "jobs.py"
    source = path.read_text()
    path.write_text("def broken(:")
    jobs = module.is_fresh.enqueue_many([(), ()])
    eventually(lambda: "next try is in 2 s" in worker.stderr)
    assert "SyntaxError" in worker.stderr
    path.write_text(source)
    assert [job.result(DEADLINE) for job in jobs] == [True, True]


@pytest.mark.parametrize("how", ["command", "fork"])
def test_jobs_do_not_have_the_terminal(project, how):
    job = project.write("""
        @app.task
        def read() -> list[str]:
            command = "cat; test -t 0 && echo input; (: </dev/tty) 2>/dev/null && echo device"
            return os.popen(command).read().split()
    """).read.enqueue()
    ours, theirs = pty.openpty()
    os.write(ours, b"typed\n\x04")
    run = {
        "command": "from stowq.cli import main; main(['worker', 'jobs:app'])",
        "fork": "import jobs; jobs.app.worker().run()",
    }
    source = f"import os, sys; os.login_tty({theirs}); {run[how]}"
    worker = subprocess.Popen([sys.executable, "-c", source], cwd=project.folder, pass_fds=[theirs])
    try:
        assert job.result(DEADLINE) == []
    finally:
        worker.kill()
        worker.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("concurrency", [1, 3])
def test_max_jobs_replaces_a_process_and_charges_no_attempt(app, trail, concurrency):
    app.on_shutdown(lambda: trail.note("shutdown"))
    jobs = app.task(name="pid")(lambda: os.getpid()).enqueue_many([()] * 7)
    with app.worker(max_jobs=2, concurrency=concurrency, burst=True):
        pass
    pids = [job.result(0) for job in jobs]
    assert sorted(map(pids.count, set(pids))) == [1, 2, 2, 2]
    assert {job.attempts for job in jobs} == {1}
    assert trail.notes == ["shutdown"] * 4


def test_with_max_jobs_a_dead_hook_can_use_a_bus(app, trail, tmp_path):
    @app.on_dead
    def announce(job, error):
        with stowq.Bus(tmp_path / "bus") as bus:
            bus.topic("deaths").publish(job.id)
        trail.note("published")

    app.task(name="dies", retry=stowq.Retry(attempts=1))(lambda: os._exit(1)).enqueue()
    app.worker(max_jobs=5, burst=True).run()
    assert trail.notes == ["published"]


def test_max_memory_replaces_a_process_once_its_jobs_have_ended(project, trail):
    module = project.write("""
        kept = []

        @app.task
        def grow(megabytes: int) -> int:
            kept.append(b"x" * megabytes * 1_000_000)
            return os.getpid()

        @app.task
        def slow():
            note(os.getpid())
            wait_at_gate()
    """)
    slow = module.slow.enqueue()
    worker = project.worker("--max-memory", "150MB", "--concurrency", "2")
    [first] = trail.wait_for(1)
    assert [module.grow.enqueue(size).result(DEADLINE) for size in (0, 150)] == [first, first]
    eventually(lambda: "it has grown to" in worker.stderr)
    later = module.grow.enqueue(0)
    trail.open_gate()
    assert later.result(DEADLINE) != first
    assert (slow.state, slow.attempts, trail.notes) == ("succeeded", 1, [first])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"processes": 0, "max_jobs": 5}, "processes=0 has none"),
        ({"processes": 0, "max_memory": "1GB"}, "processes=0 has none"),
        ({"processes": -1}, "processes must be"),
        ({"max_jobs": 0}, "max_jobs must be at least 1"),
        ({"max_memory": "lots"}, "max_memory must be a size"),
        ({"max_memory": 500}, "such as '500MB'"),
    ],
)
def test_senseless_options_are_refused(app, options, words):
    with pytest.raises(ValueError, match=words):
        app.worker(**options)


@pytest.mark.parametrize("processes", [1, 0])
@pytest.mark.parametrize("doing", ["worker.run()", "worker.start(); worker.wait()"])
def test_stop_works_in_a_signal_handler(project, trail, children, processes, doing):
    job = project.write("@app.task\ndef slow(): note(1); wait_at_gate()").slow.enqueue()
    source = f"""import signal
worker = jobs.app.worker(processes={processes})
signal.signal(signal.SIGUSR1, lambda *_: (print("stopping"), worker.stop()))
{doing}"""
    child = program(project, children, source)
    trail.wait_for(1)
    child.signal(signal.SIGUSR1)
    child.expect("stopping")
    trail.open_gate()
    child.finish()
    assert (job.state, job.attempts) == ("succeeded", 1)


def test_a_stopped_process_elsewhere_does_not_keep_the_supervisor_from_ending(
    project, trail, children, location
):
    (project.folder / "jobs.py").write_text(
        project.source("""
            supervisor._LEAVE_SECONDS = 0.1

            @app.task(timeout=2)
            def slow():
                note(1)
                time.sleep(600)
        """)
    )
    program(project, children, "jobs.slow.enqueue()").finish()
    worker = project.worker("--grace", "0")
    trail.wait_for(1)
    stall(children, f"{location}/queues/default")
    eventually(lambda: "has a stuck job" in worker.stderr)
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


REFUSES = """
from stowq.tasks._store.jobs import JobStore

def queue(store, name, opened=JobStore.queue):
    if "worker" in sys.argv and os.path.exists("old release") and name == {name!r}:
        raise stowq.Unsupported("a process of release 0.1 has it open")
    return opened(store, name)

JobStore.queue = queue
"""


@pytest.mark.parametrize("processes", ["1", "0"])
@pytest.mark.parametrize("queue", ["default", "new"])
def test_a_queue_of_another_release_ends_the_worker(project, make_app, queue, processes):
    (project.folder / "jobs.py").write_text(project.source(REFUSES.format(name=queue)))
    (project.folder / "old release").touch()
    worker = project.stowq("worker", "jobs:app", "--processes", processes)
    if queue == "new":
        eventually(lambda: "worker ready" in worker.stderr)
        make_app().task(name="task", queue="new")(lambda: None).enqueue()
    assert worker.wait() == 1
    assert "a process of release 0.1 has it open" in worker.stderr.splitlines()[-1]
    assert "Traceback" not in worker.stderr


def test_an_application_that_patches_for_gevent_runs_and_times_out(project, children):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey

        monkey.patch_all()

        @app.task(timeout=1, retry=stowq.Retry(attempts=1))
        def sleep(seconds: int):
            time.sleep(seconds)
    """
    (project.folder / "jobs.py").write_text(project.source(source))
    program(project, children, "jobs.sleep.enqueue_many([(0,), (600,)])").finish()
    log = project.burst("--concurrency", "2")
    assert "succeeded" in log
    assert "is dead after attempt 1 of 1: JobTimeout" in log


# With no processes


def test_with_no_processes_jobs_and_hooks_run_in_threads_of_any_caller(app):
    seen = []
    app.on_startup(lambda: seen.append("startup"))
    app.on_shutdown(lambda: seen.append("shutdown"))

    @app.task
    async def awaited():
        seen.append("async")

    jobs = [app.task(name="plain")(lambda: seen.append("sync")).enqueue(), awaited.enqueue()]
    earlier = set(threading.enumerate())
    thread = threading.Thread(target=app.worker(processes=0, burst=True).run)
    thread.start()
    thread.join(DEADLINE)
    assert seen == ["startup", "sync", "async", "shutdown"]
    assert {job.state for job in jobs} == {"succeeded"}
    ours = "stowq-job", "stowq-loop", "stowq-flush", "stowq-timeouts"
    eventually(lambda: all(it in earlier or it.name not in ours for it in threading.enumerate()))


def test_with_no_processes_a_failed_start_is_raised(app):
    app.on_startup(lambda: 1 / 0)
    with pytest.raises(WorkerFailed, match="ZeroDivisionError"), app.worker(processes=0):
        pass


def test_with_no_processes_a_sync_job_is_only_flagged_at_its_timeout(app, trail, caplog):
    @app.task(timeout=0.05, retry=stowq.Retry(attempts=1))
    def slow():
        trail.wait_at_gate()
        trail.note("ended by itself")

    job = slow.enqueue()
    with app.worker(processes=0):
        eventually(lambda: f"job {job.id} has timed out" in caplog.text)
        assert job.state == "running"
        trail.open_gate()
        eventually(lambda: job.state == "dead")
    assert "JobTimeout" in job.failures[0].error
    assert trail.notes == ["ended by itself"]


def test_with_no_processes_a_stop_cancels_async_jobs_and_leaves_sync_ones_held(app, trail):
    @app.task
    def blocking():
        trail.note(1)
        trail.wait_at_gate()

    @app.task
    async def awaiting():
        trail.note(1)
        await asyncio.sleep(10 * DEADLINE)

    held, cancelled = blocking.enqueue(), awaiting.enqueue()
    with app.worker(processes=0, concurrency=2, grace=0):
        trail.wait_for(2)
    eventually(lambda: cancelled.state == "queued")
    assert (held.state, cancelled.attempts) == ("running", 0)
    trail.open_gate()
    assert held.result(DEADLINE) is None


def test_with_no_processes_a_job_can_stop_its_worker(app):
    worker = app.worker(processes=0, grace=10 * DEADLINE)
    first, second = app.task(name="stop")(lambda: worker.stop()).enqueue_many([(), ()])
    worker.run()
    assert (first.state, second.state) == ("succeeded", "queued")


def test_with_no_processes_a_hook_can_stop_its_worker(app, trail):
    worker = app.worker(processes=0, grace=10 * DEADLINE)
    app.on_success(lambda *_: (worker.stop(), trail.note("returned")))
    app.task(name="task")(lambda: None).enqueue()
    worker.start()
    trail.wait_for(1)
    worker.wait()


def test_the_command_with_no_processes_gives_back_what_outlasts_the_grace(project, trail):
    job = project.write("@app.task\ndef slow(): note(os.getpid()); wait_at_gate()").slow.enqueue()
    worker = project.worker("--processes", "0", "--grace", "0")
    assert trail.wait_for(1) == [worker.pid]
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert (job.state, job.attempts) == ("queued", 0)
