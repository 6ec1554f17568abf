"""The commands, the server and the dashboard, as far as every system must have them."""

import json
import re
import subprocess
import sys

import httpx
import pytest
from celery import Celery

import stowq
import stowq.contrib.celery
from rig import signals
from rig.queues import counts
from rig.shell import sh
from rig.systems import STOWQ_COMMAND
from rig.waiting import DEADLINE, eventually
from streams.receivers import Receiver
from streams.servers import Server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a queue"


def python(folder, source):
    """A shell command that runs `source`."""
    (script := folder / "script.py").write_text(source)
    return f'"{sys.executable}" "{script}"'


def test_arguments_and_input_arrive_as_typed_and_leave_as_utf_8(path):
    for text in ("*", "~", "%PATH%", "$PATH", "żółć ☃"):
        sh("put", path, text)
    sh("put", path, input="one\r\ntwo\x1a\nthree\n")
    lines = "*\n~\n%PATH%\n$PATH\nżółć ☃\none\ntwo\x1a\nthree\n"
    assert [each["value"] for each in sh("peek", path, "--json").json_lines] == lines.split("\n")[
        :-1
    ]
    assert sh("get", path, "--count", 5).raw == lines.partition("one")[0].encode()


def test_put_stores_what_a_slow_pipe_has_given_so_far(path, children):
    put = children.stowq("put", path)
    with stowq.Queue(path) as queue:
        put.tell("first")
        assert queue.reader().recv(DEADLINE).value == "first"
    put.finish()


def test_a_command_gets_each_message_and_its_failure_is_kept(path, tmp_path):
    command = python(
        tmp_path,
        "import os, sys\n"
        "print(sys.stdin.read(), os.environ['STOWQ_KEY'])\n"
        "sys.exit('it went wrong' if os.environ['STOWQ_POSITION'] == '1' else 0)\n",
    )
    with stowq.Queue(path) as queue:
        queue.enqueue("good", key="a&b")
        queue.enqueue("bad", key="c")
        done = sh("get", path, "--exec", command, "--count", 2, status=3)
        assert done.lines == ["good a&b", "bad c"]
        assert "it went wrong" in done.err
        assert queue.stats().acked == 1


def test_a_missing_program_spends_no_attempt(path):
    with stowq.Queue(path) as queue:
        queue.enqueue("work")
        assert "program is missing" in sh("get", path, "--exec", "no-such-program", status=1).err
        assert queue.reader().try_recv().attempt == 1


@pytest.mark.windows
def test_a_key_is_never_put_into_the_text_of_a_command(path):
    sh("put", path, "work")
    assert (
        "read STOWQ_KEY in your program"
        in sh("get", path, "--exec", "echo %stowq_key%", status=2).err
    )


def test_a_command_dies_with_get(path, tmp_path, children):
    source = f"import stowq, time\nheld = stowq.Queue({str(tmp_path / 'held')!r}).reader().recv()\n"
    with stowq.Queue(path) as queue, stowq.Queue(tmp_path / "held") as sign_of_life:
        queue.enqueue("work")
        sign_of_life.enqueue("hold me")
        get = children.stowq("get", path, "--exec", python(tmp_path, source + "time.sleep(600)"))
        eventually(lambda: counts(sign_of_life) == {"in_flight": 1})
        get.kill()
        assert sign_of_life.reader().recv(DEADLINE).attempt == 2


def test_an_idle_get_ends_with_its_reader(path):
    stowq.Queue(path).close()
    command = [*STOWQ_COMMAND, "get", path, "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as get:
        get.stdout.close()
        try:
            eventually(lambda: get.poll() is not None)
        finally:
            get.kill()


def test_a_folder_may_have_any_letters(tmp_path):
    with stowq.Bus(tmp_path / "José ☃") as bus, bus.topic("t").consumer("g") as consumer:
        bus.topic("t").publish("hello")
        assert consumer.recv(DEADLINE).value == "hello"


@pytest.mark.windows
def test_a_path_that_is_too_long_for_windows_works_or_is_refused_with_the_way_out(tmp_path):
    with stowq.Bus(tmp_path / ("b" * (100 - len(str(tmp_path))))) as bus:
        try:
            bus.topic("t" * 50).consumer("g" * 50).close()
        except OSError as error:
            assert "LongPathsEnabled" in str(error)


def test_a_url_for_celery_is_three_slashes_and_a_path(tmp_path):
    app = Celery(broker=f"stowq:///{(tmp_path / 'broker').as_posix().lstrip('/')}")
    with app.connection() as connection, connection.SimpleQueue("work") as queue:
        queue.put("hello")
    assert (tmp_path / "broker").is_dir()


def test_a_live_queue_is_backed_up_and_a_damaged_one_repaired(path, tmp_path):
    with stowq.Queue(path) as queue:
        queue.enqueue_many(range(100))
        sh("backup", path, tmp_path / "copy")
        sh("verify", path)
    (path / "manifest").write_bytes(b"nonsense")
    sh("verify", path, status=3)
    sh("repair", path)
    for each in (path, tmp_path / "copy"):
        assert sh("get", each).lines == list(map(str, range(100)))


def test_tasks_are_backed_up_with_their_results(tmp_path):
    with stowq.Tasks(tmp_path / "tasks") as app:
        job = app.task(name="answer")(lambda: 42).enqueue()
        with app.worker(processes=0):
            job.result(DEADLINE)
            sh("backup", tmp_path / "tasks", tmp_path / "copy")
    sh("verify", tmp_path / "copy")
    assert sh("job", "show", tmp_path / "copy", job.id, "--json").json["result"] == 42


def test_a_server_relays_what_it_took_before_it_was_killed(children, tmp_path):
    receiver = Receiver(listen=False)
    children.callback(receiver.close)
    first = Server(children, tmp_path / "streams")
    stream = first.create("events")
    stream.relay(receiver)
    stream.send_lines([b"1", b"2", b"3"])
    first.child.kill()
    receiver.listen()
    second = Server(children, tmp_path / "streams")
    eventually(lambda: set(receiver.bodies) == {b"1", b"2", b"3"})
    second.admin.delete("/admin/streams/events").raise_for_status()
    assert second.create("events").send(b"again") == 0


def test_the_dashboard_shows_a_queue(path, children):
    with stowq.Queue(path) as queue:
        queue.enqueue_many(range(7))
    dashboard = children.stowq("ui", path, "--port", 0)
    url = re.search(r"http://\S+", dashboard.line())[0]
    address, token = re.match(r"(http://[^/]+).*token=(.+)", url).groups()
    with httpx.Client(base_url=address, trust_env=False, timeout=DEADLINE) as client:
        assert "javascript" in client.get("/static/main.js").headers["content-type"]
        overview = client.get("/api/overview", headers={"authorization": f"Bearer {token}"})
    assert '"ready": 7' in json.dumps(overview.json())
    dashboard.signal(signals.KILL)
