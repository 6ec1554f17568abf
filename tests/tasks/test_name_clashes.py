import functools
import textwrap

import pytest

CLASH = "two tasks have the name"


class Mailer:
    def __init__(self, host):
        self.host = host

    def send(self):
        return self.host

    @classmethod
    def kind(cls):
        return cls.__name__


class BulkMailer(Mailer):
    pass


def greet(host):
    return host


def supplying(host, function):
    return functools.wraps(function)(lambda: function(host))


def closure(host):
    def send():
        return host

    return send


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda host: Mailer(host).send, None),
        (lambda host: Mailer(host).send, "send"),
        (lambda host: {"a": Mailer, "b": BulkMailer}[host].kind, None),
        (lambda host: supplying(host, greet), None),
        (closure, None),
        (lambda host: functools.partial(greet, host), "send"),
        (lambda host: lambda: host, "send"),
    ],
    ids=["method", "named method", "class method", "decorated", "closure", "partial", "lambda"],
)
def test_two_callables_cannot_share_a_name_and_the_first_keeps_it(app, make, name):
    first = app.task(name=name)(make("a"))
    with pytest.raises(ValueError, match=CLASH):
        app.task(name=name)(make("b"))
    second = app.task(name="another")(make("b"))
    with app.testing() as test:
        jobs = first.enqueue(), second.enqueue()
        test.drain()
        assert [job.result() for job in jobs] == [make("a")(), make("b")()]


def test_one_objects_method_can_have_two_schedules(app):
    mailer = Mailer("a")
    app.cron("0 1 * * *")(mailer.send)
    app.cron("0 2 * * *")(mailer.send)
    with app.testing() as test:
        assert test.run_for(86_400) == 2


SHARED = """
import stowq

app = stowq.Tasks("tasks")

class Mailer:
    def __init__(self, host):
        self.host = host

    def send(self):
        return self.host

def plain():
    return "plain"
"""
DEFINITIONS = """
import functools
from shared import Mailer, app

def closure(host):
    return lambda: host

@app.task
def function():
    return "a"

tasks = [
    function,
    app.task(Mailer("a").send),
    app.task(name="closure")(closure("a")),
    app.task(name="partial")(functools.partial(str.lower, "A")),
]
"""
RUN = """
with app.testing() as test:
    enqueued = [task.enqueue() for task in tasks]
    test.drain()
    print(*(job.result() for job in enqueued))
"""


@pytest.fixture
def run(children, tmp_path):
    def run(jobs, main):
        for name, source in [("shared", SHARED), ("jobs", jobs)]:
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        prelude = f"import importlib, os, runpy, sys; os.chdir({str(tmp_path)!r}); "
        return children.python(f"{prelude}sys.path.insert(0, os.getcwd())\n{main}")

    return run


@pytest.mark.parametrize(
    "again", ["importlib.reload(jobs)", "runpy.run_path('jobs.py', run_name='__main__')"]
)
def test_a_module_that_is_run_again_is_no_clash(run, again):
    child = run(DEFINITIONS, f"import jobs\nfrom jobs import *\n{again}\n{RUN}")
    assert child.finish() == ["a a a a"]


def test_a_reloaded_function_can_be_registered_again_from_elsewhere(run):
    main = "import shared\napp = shared.app\napp.task(shared.plain)\nimportlib.reload(shared)\n"
    assert run("", f"{main}tasks = [app.task(shared.plain)]\n{RUN}").finish() == ["plain"]


@pytest.mark.parametrize(
    "jobs",
    [
        "for host in 'ab':\n    @app.task\n    def send(host=host): ...",
        "@app.task\ndef send(): ...\n@app.task\ndef send(): ...",
        "app.task(Mailer('a').send), app.task(Mailer('b').send)",
    ],
    ids=["loop", "copied", "instances"],
)
def test_one_run_of_a_module_cannot_define_a_name_twice(run, jobs):
    child = run(f"from shared import *\n{jobs}", "import jobs")
    assert child.wait() == 1
    assert CLASH in child.stderr


def test_running_a_notebooks_cell_again_replaces_its_task_and_its_schedule(app):
    notebook = {"__name__": "__main__", "app": app}

    def run_cell(number, line):
        cell = f"@app.cron({line!r})\ndef report():\n    return {number}"
        exec(compile(cell, f"/tmp/ipykernel_1/{number}.py", "exec"), notebook)

    with app.testing() as test:
        run_cell(1, "@daily")
        job = notebook["report"].enqueue()
        run_cell(2, "@yearly")
        test.drain()
        assert (job.result(), [each.cron for each in app.schedules()]) == (2, ["0 0 1 1 *"])
