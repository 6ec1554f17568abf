"""Commands beside a process that is stopped while it holds one queue's lock."""

import json
import signal

import pytest

import stowq
from rig import tracing
from rig.mishaps import bury
from rig.processes import Children, free_port
from rig.shell import sh
from rig.stalls import stall
from rig.waiting import eventually

COMMANDS = {
    "stats": "moving",
    "stats --group default": "moving",
    "peek": "moving",
    "tail": "moving",
    "export": "moving",
    "configure": "MOVING",
    "dead list": "moving",
    "dead show --all": "moving",
}


def make_tasks(path):
    with stowq.Tasks(path) as app:
        jobs = {}
        for name in ("halted", "moving"):
            with stowq.Queue(path / "queues" / name, groups=["default"]) as queue:
                bury(queue, "buried", "why")
            jobs[name] = app.task(name=name, queue=name)(lambda: None).enqueue().id
    return jobs


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    """A tasks directory whose first queue is stalled, words that name the holder, and a job."""
    path = tmp_path_factory.mktemp("stalls") / "tasks"
    jobs = make_tasks(path)
    with Children() as children:
        holder = stall(children, path / "queues/halted")
        yield path, f"process {holder.pid} holds", jobs["halted"]


def test_a_command_that_looks_names_the_holder_and_shows_the_other_queues(stalled, children):
    path, holder, job = stalled
    running = {command: children.stowq(*command.split(), path) for command in COMMANDS}
    running["job show"] = children.stowq("job", "show", path, job)
    for command, child in running.items():
        assert child.wait() == 3, command
        assert f"Error: timed out: {holder}" in child.stderr, command
        assert COMMANDS.get(command, "") in "\n".join(child.rest()), command


def test_the_check_fails_on_a_writer_that_is_stopped_in_its_sync(tmp_path, children):
    code = "import sys, stowq; q = stowq.Queue(sys.argv[1]); q.enqueue(0); print('open'); input()"
    writer = children.python(f"{code}\nwhile True: q.enqueue(1)", tmp_path)
    writer.expect("open")
    stop = "signal=STOP:when=1"
    tracer = tracing.Tracer(children, writer, "fdatasync", stop, only_main_thread=True)
    writer.tell()
    eventually(lambda: "stopped by SIGSTOP" in tracer.output)
    check = children.stowq("stats", tmp_path, "--check")
    assert check.wait() != 0
    assert f"process {writer.pid} holds" in "".join(check.rest())


def test_the_check_fails_on_a_stall(stalled, children):
    path, holder, _ = stalled
    check = ("stats", "--max-dead", 1)
    whole = children.stowq(*check, path, "--json")
    alone = children.stowq(*check, path / "queues/halted", "--group", "default")
    assert (whole.wait(), alone.wait()) == (3, 3)
    report = json.loads(whole.line())
    assert (report["ok"], [each["queue"] for each in report["groups"]]) == (False, ["moving"])
    assert [holder in each for each in report["problems"]] == [True]
    assert [each.startswith("FAIL") and holder in each for each in alone.rest()] == [True]


def test_a_command_that_changes_logs_the_stall_and_answers_ctrl_c(stalled, children):
    path, holder, _ = stalled
    queue = path / "queues/halted"
    running = {
        children.stowq("pause", path): 130,
        children.stowq("put", queue, "x"): 130,
        children.stowq("get", path, "--group", "default"): 130,
        children.stowq("dead", "retry", path, "--all"): 130,
        children.stowq("forward", queue, f"nats://127.0.0.1:{free_port()}/jobs"): 0,
    }
    for child in running:
        eventually(lambda child=child: holder in child.stderr)
        child.signal(signal.SIGINT)
    assert [child.wait() for child in running] == list(running.values())


def test_what_follows_goes_on_with_the_other_queues_and_then_with_all(path, children):
    make_tasks(path)
    holder = stall(children, path / "queues/halted")
    watch = children.stowq("stats", path, "--watch", "--json", "--interval", 0.1)
    tail = children.stowq("tail", path, "--follow", "--count", 1)
    assert f"process {holder.pid} " in json.loads(watch.line())["stalled"][0]
    tail.line()
    sh("put", path / "queues/moving", "meanwhile")
    assert tail.line().endswith("meanwhile")
    holder.kill()
    eventually(lambda: len(json.loads(watch.line())["groups"]) == 2)

    def is_followed():
        # The tail begins at the queue's end once it notices, so the first lines may be earlier.
        for name in ("halted", "moving"):
            with stowq.Queue(path / "queues" / name) as queue:
                queue.enqueue(name)
        return tail.line().endswith("halted")

    eventually(is_followed)


def test_get_outwaits_a_stall_that_begins_while_it_follows(queue, path, children):
    child = children.stowq("get", path, "--follow")
    queue.enqueue("before")
    child.expect("before")
    holder = stall(children, path)
    eventually(lambda: f"process {holder.pid} holds" in child.stderr)
    holder.kill()
    queue.enqueue("after")
    child.expect("after")
