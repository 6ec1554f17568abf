"""No index has stowq, so a command that installs it by name would find a stranger's package."""

import re

import pytest

from rig.pages import ROOT

BY_NAME = re.compile(
    r"""
    \bstowq\[
    | \b(?:pip3?x?\ (?:install|run) | (?:uv|poetry|pdm)\ add | uv\ tool\ install | uvx)
      (?:\ [^\s`#&;]+)*? \ ["']?stowq(?![\w/-]|\.\w|\ ?@)
    """,
    re.VERBOSE,
)
TEXTS = ("*.md", "docs/**/*.md", "docs/**/*.py", "python/**/*.py", "python/**/*.pyi")


def test_no_page_and_no_message_installs_stowq_by_its_name():
    found = [
        f"{file.relative_to(ROOT)}:{number}: {line}"
        for pattern in TEXTS
        for file in ROOT.glob(pattern)
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if BY_NAME.search(line)
    ]
    assert found == []


@pytest.mark.parametrize(
    ("command", "by_name"),
    [
        ("pip install stowq", True),
        ("pip install -U httpx 'stowq>=0.1'", True),
        ("uv add stowq", True),
        ("pip install 'stowq[pure]'", True),
        ('pip install ".[pure]" && stowq stats data', False),
        ("pip install ./stowq stowq-0.1.0-cp311-abi3-linux_x86_64.whl", False),
        ("pip install 'stowq @ git+https://example.com/stowq.git'", False),
    ],
)
def test_a_name_is_told_from_a_path_or_a_url(command, by_name):
    assert bool(BY_NAME.search(command)) == by_name
