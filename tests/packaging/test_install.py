import os
import shlex
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rig import pages
from rig.pages import ROOT

pytestmark = pytest.mark.timeout(1200)
builds = pytest.mark.xdist_group("builds")  # One at a time, since they share a folder.

# A reloading worker, which its application stops as soon as it has started.
RELOAD = """
import os, pathlib, sys, stowq.cli
pathlib.Path("jobs.py").write_text(
    "import os, signal, stowq; app = stowq.Tasks('tasks'); "
    f"app.on_startup(lambda: os.kill({os.getpid()}, signal.SIGTERM))"
)
sys.argv[1:] = ["worker", "jobs:app", "--reload", "--processes", "1"]
stowq.cli.main()
"""

# What each extra is for, in a line that fails without it.
USES = {
    "celery": "import stowq.contrib.celery",
    "cron": "import stowq; stowq.Tasks('tasks').cron('0 3 * * *', name='nightly')(lambda: None)",
    "django": "import stowq.contrib.django._api",
    "dramatiq": "import stowq.contrib.dramatiq as it; it.Broker('dramatiq')",
    "kafka": "import stowq._admin.kafka_sink",
    "metrics": "import stowq.metrics",
    "nats": "import stowq.nats",
    "otel": "import stowq.tracing",
    "pure": "import stowq.pure; stowq.pure.Queue('pure').enqueue(b'')",
    "reload": RELOAD,
    "server": "import stowq.streams; stowq.streams.create_app('streams')",
    "ui": "import stowq; stowq.Queue('ui').close(); stowq.ui.create_app('ui', token='t' * 32)",
}


def assert_works(environment):
    __tracebackhide__ = True
    location = environment.run(environment.python, "-c", "import stowq; print(stowq.__file__)")
    assert Path(location.strip()).is_relative_to(environment.directory), location
    assert pages.run("README.md", environment.directory, python=environment.python)
    environment.stowq("put", "greetings", "hello")
    assert environment.stowq("get", "greetings") == "hello\n"


def test_the_wheel_runs_the_readme_and_the_demo(each_environment, wheel):
    each_environment.install(wheel)
    assert_works(each_environment)
    each_environment.run(each_environment.python, ROOT / "docs/examples/hash_files.py")


@builds
def test_the_sdist_builds_with_the_lowest_maturin_and_runs_the_readme(environment):
    maturin, manifest = Path(sys.executable).with_name("maturin"), ROOT / "rust/bindings/Cargo.toml"
    environment.run(
        "env", "-C", ROOT, maturin, "sdist", "-m", manifest, "-o", environment.directory
    )
    [sdist] = environment.directory.glob("stowq-*.tar.gz")
    [backend] = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    environment.install(backend.replace(">=", "=="))
    path = f"PATH={environment.python.parent}:{os.environ['PATH']}"
    environment.run("env", path, "pip", "install", "--no-compile", "--no-build-isolation", sdist)
    assert_works(environment)


@builds
def test_the_git_url_runs_the_readme_and_takes_every_extra(newest_environment):
    newest_environment.install(f"git+{ROOT.as_uri()}")
    assert_works(newest_environment)
    # pip finds the name installed, and adds only what the extras need.
    newest_environment.install(f"stowq[{','.join(USES)}]")
    for use in USES.values():
        newest_environment.run(newest_environment.python, "-c", use)


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_names_a_command_that_is_enough(environment_without_pip, wheel, extra):
    environment = environment_without_pip
    use = (environment.python, "-c", USES[extra])
    environment.uv("install", wheel)
    error = environment.run(*use, status=1).splitlines()[-1]
    _, named, arguments = error.partition(f"the '{extra}' extra: pip install ")
    assert named and "stowq" not in arguments, error
    environment.uv("install", *shlex.split(arguments))
    environment.run(*use)


def test_every_extra_is_tried_and_in_the_readme():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() == USES.keys()
    assert [name for name in USES if f"`{name}`" not in (ROOT / "README.md").read_text()] == []


def test_every_command_shows_its_help_without_any_extra(environment, wheel):
    environment.install(wheel)
    listing = "import stowq.cli as cli; print(*cli.main.list_commands(None))"
    commands = environment.run(environment.python, "-c", listing).split()
    assert {"put", "serve", "worker"} <= set(commands)
    for command in commands:
        assert f"Usage: stowq {command}" in environment.stowq(command, "--help")


def test_the_wheel_is_the_package_for_every_python_and_needs_two_libraries(environment, wheel):
    tracked = environment.run("git", "-C", ROOT / "python", "ls-files").split()
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        [metadata] = [archive.read(name) for name in names if name.endswith("/METADATA")]
    assert {name for name in names if ".dist-info/" not in name} == {
        *tracked,
        "stowq/_native.abi3.so",
    }
    assert "-cp311-abi3-" in wheel.name
    requirements = map(Requirement, message_from_bytes(metadata).get_all("Requires-Dist"))
    assert {each.name for each in requirements if not each.marker} == {"click", "msgspec"}
