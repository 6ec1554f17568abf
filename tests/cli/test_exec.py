"""`stowq get --exec`."""

import json
import signal
import subprocess
import sys

import pytest

import stowq
from rig.processes import is_running
from rig.queues import counts, take
from rig.shell import STOWQ, sh
from rig.waiting import DEADLINE, eventually

# A shell, a program that it waits for and one in the background. It prints their ids.
LINGERING = "sleep 600 & first=$!; sleep 600 & echo $$ $first $!; wait $!"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def running(pids):
    return [pid for pid in pids if is_running(pid)]


def test_each_message_is_a_commands_input(queue, path):
    large = bytes(range(256)) * 8192
    queue.enqueue_many(["two\nlines", {"n": 1}, large, b""])
    output = sh("get", path, "--exec", "cat; printf '|'").raw
    assert output == b'two\nlines|{"n": 1}\n|' + large + b"||"
    assert counts(queue) == {}


def test_a_command_need_not_read_and_may_write_much(queue, path):
    queue.enqueue(bytes(2**21))
    assert len(sh("get", path, "--exec", "head -c 300000 /dev/zero >/dev/stderr").err) == 300_000
    assert counts(queue) == {}


def test_a_messages_text_is_never_code(queue, path, tmp_path):
    text = f'\'; touch {tmp_path}/a; "$(touch {tmp_path}/b)" `touch {tmp_path}/c` {{}} é'
    position = queue.enqueue(text, key=text + "\0", headers={"PATH": text})
    command = 'cat; printf "%s\\n" "$STOWQ_KEY" $STOWQ_POSITION $STOWQ_ATTEMPT $#'
    record, *rest = sh("get", path, "--json", "--exec", command).lines
    assert (json.loads(record)["value"], json.loads(record)["headers"]) == (text, {"PATH": text})
    assert rest == [text + "\ufffd", str(position), "1", "0"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("exit 7", "exited with status 7"), ("kill -9 $$", "was killed by SIGKILL")],
)
def test_a_failure_is_a_nack_with_its_cause_and_the_rest_go_on(queue, path, failure, cause):
    queue.enqueue_many(["bad", "good"])
    command = f"grep good || {{ echo no such order >&2; {failure}; }}"
    outcome = sh("get", path, "--count", 2, "--exec", command, status=3)
    assert (queue.stats().acked, "no such order" in outcome.err, cause in outcome.err) == (1, 1, 1)
    take(queue.reader()).reject()
    [letter] = queue.dead_letters()
    assert (letter.value, letter.attempts) == ("bad", 2)
    assert letter.failures[0].error == f"the command {cause}: no such order"


@pytest.mark.parametrize("kind", ["queue", "bus"])
def test_a_retry_comes_before_its_keys_next_message(path, kind):
    items, options = [stowq.Item(f"{n}\n", key="k") for n in range(3)], []
    if kind == "bus":
        with stowq.Bus(path) as bus:
            (topic := bus.topic("orders", partitions=2)).add_group("workers")
            topic.publish_many(items)
        options = ["--topic", "orders", "--group", "workers"]
    else:
        with stowq.Queue(path) as queue:
            queue.enqueue_many(items)
    command = 'read n; echo $n $STOWQ_ATTEMPT; test "$n $STOWQ_ATTEMPT" != "1 1"'
    outcome = sh("get", path, *options, "-f", "--count", 4, "--exec", command, status=3)
    assert outcome.lines == ["0 1", "1 1", "1 2", "2 1"]
    assert sh("get", path, *options).out == ""


def test_a_topics_partitions_are_drained_and_an_unstarted_event_goes_back(path):
    with stowq.Bus(path) as bus:
        (topic := bus.topic("orders", partitions=3)).add_group("workers")
        for n in range(6):
            topic.publish(n, key=str(n))
    get = ["get", path, "--topic", "orders", "--group", "workers", "--exec"]
    sh(*get, "no-such-program", status=1)
    lines = sh(*get, "echo $(cat) $STOWQ_ATTEMPT").lines
    assert sorted(lines) == [f"{n} 1" for n in range(6)]


@pytest.mark.parametrize(
    ("command", "status"), [("no-such-program", 1), ("/dev/null", 1), ("cat 'a", 2), (" ", 2)]
)
def test_a_command_that_cannot_start_spends_no_attempt(queue, path, command, status):
    queue.enqueue_many(["first", "second"])
    sh("get", path, "--follow", "--exec", command, status=status)
    assert [each.attempt for each in queue.reader().recv_many(2, timeout=0)] == [1, 1]


@pytest.mark.parametrize(
    "command",
    [
        "grep good || no-such-program",
        "if ! grep good; then /dev/null; fi",
        "f () { grep good || exit 127; }; f",
    ],
)
def test_a_command_that_has_started_may_exit_with_126_or_127(queue, path, command):
    queue.enqueue_many(["bad", "good"])
    assert sh("get", path, "--count", 2, "--exec", command, status=3).lines == ["good"]


def test_a_closed_output_spends_no_attempt(queue, path):
    queue.enqueue_many(["first", "second"])
    command = [STOWQ, "get", path, "--exec", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.wait(DEADLINE) == 0
    assert [each.attempt for each in queue.reader().recv_many(2, timeout=0)] == [1, 1]


@on_linux
@pytest.mark.parametrize(
    ("number", "status", "attempt"),
    [(signal.SIGKILL, -9, 2), (signal.SIGINT, 130, 1), (signal.SIGTERM, 143, 1)],
)
def test_a_signal_loses_nothing_and_leaves_no_child(queue, path, children, number, status, attempt):
    queue.enqueue("precious")
    # A command that is stopped has not done its work, whatever it exits with.
    child = children.stowq("get", path, "--exec", f"trap 'exit 0' TERM; {LINGERING}")
    pids = child.line().split()
    assert len(running(pids)) == 3
    child.signal(number)
    assert child.wait() == status
    eventually(lambda: not running(pids))
    message = take(queue.reader())
    assert (message.value, message.attempt) == ("precious", attempt)


@on_linux
def test_a_command_that_will_not_stop_is_killed(queue, path, children):
    queue.enqueue("precious")
    command = "trap 'echo no' TERM; echo $$; while :; do sleep 1 & wait; done"
    child = children.stowq("get", path, "--exec", command)
    pid = child.line()
    child.signal(signal.SIGINT)
    child.expect("no")
    assert child.wait() == 130
    assert (running([pid]), take(queue.reader()).attempt) == ([], 1)


@on_linux
def test_what_a_command_leaves_running_is_killed(queue, path):
    queue.enqueue("one")
    own_group = "import os, time; os.setpgid(0, 0); print(flush=True); time.sleep(600)"
    command = f"sleep 600 & echo $!; ({sys.executable} -c '{own_group}' & echo $! >&2) | read line"
    outcome = sh("get", path, "--exec", command)
    pids = (outcome.out + outcome.err).split()
    assert len(pids) == 2
    eventually(lambda: not running(pids))
