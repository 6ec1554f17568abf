"""The recipes of docs/recipes.md that need signals, users or servers, and what each warns of.

test_examples.py runs the other recipes as they stand.
"""

import json
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict, make_dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType

import pytest

import stowq
from rig import jetstream, needs, pages, users
from rig.waiting import DEADLINE, eventually

PAGE = "docs/recipes.md"
BIN = Path(sys.executable).parent


def _recipes():
    lines = (pages.ROOT / PAGE).read_text().splitlines()
    found = {}
    for block in pages.blocks(PAGE):
        heading = next(line for line in reversed(lines[: block.line]) if line.startswith("## "))
        found.setdefault(heading.removeprefix("## "), []).append(block)
    return found


RECIPES = _recipes()
FILES = {block.title: block.code for block in pages.blocks(PAGE) if block.title}


def changed(code, *changes):
    for old, new in changes:
        assert old in code, f"the recipe no longer has {old!r}"
        code = code.replace(old, new)
    return code


def save(folder, name, *changes):
    (folder / name).write_text(changed(FILES[name], *changes))
    return folder / name


def left_to_us(recipe):
    return [block.code for block in RECIPES[recipe] if block.run_by]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs a recipe's first block in this process, with changes, and returns it as a module."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def run(recipe, *changes):
            module = ModuleType("recipe")
            monkeypatch.setitem(sys.modules, "recipe", module)
            exec(changed(RECIPES[recipe][0].code, *changes), vars(module))
            if hasattr(module, "app"):
                stack.callback(module.app.close)
            return module

        yield run


def test_no_recipe_uses_a_name_that_only_an_earlier_one_defines(tmp_path):
    for number, blocks in enumerate(RECIPES.values()):
        own = [block for block in blocks if block.language == "python" and not block.title]
        (tmp_path / f"recipe_{number}.py").write_text(pages.script(own))
    check = [BIN / "ruff", "check", "--isolated", "--no-cache", "--select", "F821", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stdout


# A pipeline with fan-in


@pytest.fixture
def book(tmp_path):
    folder = tmp_path / "book"
    folder.mkdir()
    (folder / "1.txt").write_text("call me Ishmael")
    (folder / "2.txt").write_text("some years ago")
    return folder


def test_a_split_that_runs_twice_makes_each_job_once(load, book):
    fails_at_its_end_once = (".enqueue().id", ".enqueue().id + {2: ''}[me.attempt]")
    words = load("A pipeline with fan-in", fails_at_its_end_once)
    with words.app.testing() as test:
        split = words.split.enqueue(book)
        test.run_for(60)
        assert (split.attempts, len(words.app.jobs())) == (2, 4)
        assert words.app.job(split.result()).result() == 6


def test_a_dead_part_blocks_the_total_until_it_is_retried(load, book):
    words = load("A pipeline with fan-in")
    (book / "2.txt").write_bytes(b"\xff")
    with words.app.testing() as test:
        split = words.split.enqueue(book)
        test.run_for(60)
        total = words.app.job(split.result())
        assert total.state == "blocked"
        (book / "2.txt").write_text("mended")
        words.app.job(name=f"{split.id} 2.txt").retry()
        test.drain()
        assert total.result() == 4


def test_a_total_that_waits_only_for_the_end_goes_on_without_a_dead_part(load, book):
    words = load(
        "A pipeline with fan-in",
        ("after=parts", 'after=parts, when="ended"'),
        ("current_job().after", 'current_job().after if part.state == "succeeded"'),
    )
    (book / "2.txt").write_bytes(b"\xff")
    with words.app.testing() as test:
        split = words.split.enqueue(book)
        test.run_for(60)
        assert words.app.job(split.result()).result() == 3


# Tenants


def test_without_its_parents_tenant_the_small_import_waits_for_the_large(load, capsys):
    load("Tenants", ("tenant=current_job().tenant", ""), ("enqueue(100)", "enqueue(3)"))
    assert capsys.readouterr().out.splitlines() == [f"None {row}" for row in (0, 1, 2, 0, 1)]


# Graceful shutdown

SIGNAL_IN_THE_WORK = ("time.sleep(5)", "signal.raise_signal(signal.SIGTERM)")


@pytest.fixture
def videos(tmp_path):
    with stowq.Queue(tmp_path / "data/videos") as queue:
        queue.enqueue_many(["first", "second"])
        yield queue


def test_a_signal_lets_the_message_in_hand_finish_and_no_other_start(children, tmp_path, videos):
    script = save(tmp_path, "consumer.py", SIGNAL_IN_THE_WORK)
    assert children.start(sys.executable, script, cwd=tmp_path).finish() == ["finished first"]
    message = videos.reader().try_recv()
    assert (message.value, message.attempt) == ("second", 1)


def test_an_idle_consumer_stops_at_ctrl_c(children, tmp_path, videos):
    script = save(tmp_path, "consumer.py", ("time.sleep(5)", "pass"))
    consumer = children.start(sys.executable, script, cwd=tmp_path)
    eventually(lambda: videos.stats().acked == 2)
    consumer.signal(signal.SIGINT)
    assert consumer.finish() == ["finished first", "finished second"]


def test_closing_the_reader_at_the_signal_repeats_finished_work(children, tmp_path, videos):
    script = save(
        tmp_path, "consumer.py", SIGNAL_IN_THE_WORK, ("stopping = True", "reader.close()")
    )
    consumer = children.start(sys.executable, script, cwd=tmp_path)
    assert consumer.rest() == ["finished first"]
    assert videos.reader().try_recv().value == "first"


# Poison messages


def test_only_the_poison_is_dead_and_the_rest_is_handled(children, tmp_path):
    save(tmp_path, "resizer.py")
    commands = changed(
        RECIPES["Poison messages"][1].code,
        ("stowq ", f"{shlex.quote(str(BIN / 'stowq'))} "),
        ("python ", f"{shlex.quote(sys.executable)} "),
    )
    printed = children.start("bash", "-euc", commands, cwd=tmp_path).finish()
    assert [line for line in printed if "resized" in line] == ["resized 17.png", "resized 18.png"]
    with stowq.Queue(tmp_path / "data/uploads") as queue:
        dead = [(letter.value, letter.attempts) for letter in queue.dead_letters()]
    assert dead == [("notes.txt", 1), ("bomb.png", 3)]


# Sentry

# With no DSN and a transport of ours, the SDK has nowhere to send. The integrations that it would
# turn on by itself import every framework that the tests have.
IN_MEMORY = """
import atexit, json

class Memory(sentry_sdk.Transport):
    events = []

    def capture_envelope(self, envelope):
        self.events.extend(filter(None, [envelope.get_event()]))

atexit.register(lambda: [print(json.dumps(event)) for event in Memory.events])
sentry_sdk.init(
    dsn="", transport=Memory(), spotlight=False, auto_enabling_integrations=False, release="1", """


def sentry_events(children, folder, *changes, processes=1):
    """A job that fails three times in a real worker, and the events of that worker's processes."""
    needs.module("sentry_sdk")
    at_once = ("attempts=3", "attempts=3, delay=0")
    save(folder, "payments.py", ("sentry_sdk.init(", IN_MEMORY), at_once, *changes)
    with stowq.Tasks(folder / "data/payments") as app:
        job = app.task(name="payments.charge")(lambda order: None).enqueue(17)
        worker = children.stowq("worker", "payments:app", "--processes", processes, cwd=folder)
        eventually(lambda: job.state == "dead" or not worker.alive)
        worker.signal(signal.SIGTERM)
        events = [json.loads(line) for line in worker.finish()]
        assert job.attempts == 3
        return job.id, events


def test_sentry_gets_one_event_for_a_dead_job(children, tmp_path):
    job_id, (event,) = sentry_events(children, tmp_path)
    (error,) = event["exception"]["values"]
    assert (error["type"], error["value"]) == ("ConnectionError", "the bank is down")
    assert error["stacktrace"]["frames"][-1]["function"] == "charge"
    told = {"job_id": job_id, "task": "payments.charge", "queue": "default", "attempt": 3}
    assert told.items() <= event["extra"].items()


@pytest.mark.parametrize(
    ("option", "attempts"), [("", []), ("event_level=logging.WARNING", [1, 2, 3])]
)
def test_the_event_level_decides_which_attempts_sentry_gets(children, tmp_path, option, attempts):
    level = ("event_level=logging.ERROR", option)
    _, events = sentry_events(children, tmp_path, level, processes=0)
    assert sorted(event["extra"]["attempt"] for event in events) == attempts


# A web user and a worker user

ACCOUNTS = {"web": users.OWNER, "worker": users.COLLEAGUE}


def start_as_shown(children, folder, line, umask=0o022):
    command = shlex.split(line.replace("shop", str(users.TEAM)))
    command = [part.replace(".venv/bin", str(BIN)) for part in command]
    if command[:2] == ["sudo", "-u"]:
        command = replace(ACCOUNTS[command[2]], umask=umask).command(*command[3:])
    return children.start(*command, cwd=folder)


def test_a_job_goes_from_the_web_user_to_the_worker_user_and_its_result_back(children):
    commands, shown, _ = map(str.splitlines, left_to_us("A web user and a worker user"))
    with users.folder(gid=0, mode=0o755) as folder:
        save(folder, "mail.py").chmod(0o644)
        printed = [start_as_shown(children, folder, line, 0o077).finish() for line in commands]
    assert printed[-1] == shown


def test_a_directory_that_the_web_user_made_shuts_the_worker_out_until_it_is_mended(children):
    commands, shown, mending = map(str.splitlines, left_to_us("A web user and a worker user"))
    _, enqueue, work, read = commands
    with users.folder(uid=users.OWNER.uid, gid=0, mode=0o755) as folder:
        save(folder, "mail.py").chmod(0o644)
        start_as_shown(children, folder, enqueue).finish()
        refused = start_as_shown(children, folder, work)
        assert refused.wait() == 1
        assert "ermission" in refused.stderr
        lines = [*mending, work, read]
        printed = [start_as_shown(children, folder, line).finish() for line in lines]
    assert printed[-1] == shown


# Changing a message's type


def test_a_reader_of_another_type_fills_in_a_default_drops_a_field_or_fails(tmp_path):
    def read(*fields):
        with stowq.Queue(tmp_path / "images", type=make_dataclass("Resize", fields)) as queue:
            return asdict(next(iter(queue.replay())).value)

    with stowq.Queue(tmp_path / "images") as queue:
        queue.enqueue({"file": "17.png", "widths": [640]})
    assert read(("file", str), ("quality", int, 80)) == {"file": "17.png", "quality": 80}
    with pytest.raises(stowq.DecodeError, match="width"):
        read(("file", str), ("width", int))


# A topic into pandas


def test_a_batch_that_is_archived_twice_counts_once(load, capsys):
    needs.module("pandas")
    recipe = load("A topic into pandas", ("consumer.commit()", "pass"))
    (stored,) = recipe.database.execute("SELECT count(*) FROM sales").fetchone()
    recipe.database.close()
    assert stored == 5
    assert capsys.readouterr().out == RECIPES["A topic into pandas"][1].code


# An edge device that forwards


def test_readings_from_an_outage_reach_the_hub_with_their_own_times(children, tmp_path):
    hub = jetstream.Server(children, tmp_path)
    here = ("nats://hub:4222", hub.url)
    commands, shown = left_to_us("An edge device that forwards")
    record, forward = (shlex.split(line) for line in changed(commands, here).splitlines())
    save(tmp_path, "sensor.py")
    children.start(BIN / record[0], *record[1:], cwd=tmp_path).finish()
    recorded = datetime.now(UTC)

    forwarder = children.start(BIN / forward[0], *forward[1:], cwd=tmp_path)
    eventually(lambda: str(hub.port) in forwarder.stderr, what="a word of the outage")
    hub.start()

    with_times = ('["celsius"])', '["celsius"], "at", message.timestamp)')
    collector = children.start(sys.executable, save(tmp_path, "collector.py", here, with_times))
    for line in shown.splitlines():
        reading, time = collector.line().split(" at ")
        assert reading == line
        assert datetime.fromisoformat(time) <= recorded
