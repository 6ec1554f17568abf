import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig import needs
from rig.pages import ROOT

# The builds share their compiled dependencies, and are not optimised.
_QUICK_BUILDS = {
    "CARGO_TARGET_DIR": str(ROOT / "target" / "packaging"),
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
}


class Environment:
    """An empty virtual environment outside the checkout."""

    def __init__(self, directory, python, *options):
        self.directory = directory
        self.python = directory / "venv" / "bin" / "python"
        self.run(python, "-m", "venv", *options, "venv")

    def run(self, *command, status=0):
        __tracebackhide__ = True
        variables = os.environ | _QUICK_BUILDS
        for name in ("PYTHONPATH", "PYO3_PYTHON", "VIRTUAL_ENV"):
            variables.pop(name, None)
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def install(self, *arguments):
        self.run(self.python, "-m", "pip", "install", "--no-compile", *arguments)

    def uv(self, *arguments):
        """`uv pip`, which is far quicker than `install`, where pip itself is not the subject."""
        uv = Path(sys.executable).with_name("uv")
        return self.run(uv, "--quiet", "pip", *arguments, "--python", self.python)

    def stowq(self, *args, status=0):
        return self.run(self.python.with_name("stowq"), *args, status=status)


@pytest.fixture(scope="session")
def wheel():
    built = list(ROOT.glob("dist/stowq-*.whl"))
    assert len(built) == 1, "run these tests with `make test-packaging`, which builds the wheel"
    return built[0]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path, sys.executable)


@pytest.fixture
def environment_without_pip(tmp_path):
    return Environment(tmp_path, sys.executable, "--without-pip")


@pytest.fixture
def newest_environment(tmp_path):
    """On STOWQ_NEWEST_PYTHON, or else on this Python."""
    return Environment(
        tmp_path, Path(os.environ.get("STOWQ_NEWEST_PYTHON", sys.executable)).absolute()
    )


@pytest.fixture(params=["this Python", "the newest Python"])
def each_environment(request):
    if request.param == "this Python":
        return request.getfixturevalue("environment")
    if not os.environ.get("STOWQ_NEWEST_PYTHON"):
        needs.lacking("needs STOWQ_NEWEST_PYTHON")
    return request.getfixturevalue("newest_environment")
