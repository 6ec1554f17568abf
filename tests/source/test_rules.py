"""Rules for the source that no linter has."""

import ast
import re
from collections import Counter

import pytest

from rig import needs
from rig.pages import ROOT

SOURCE = ROOT / "python" / "stowq"
PUBLIC_MODULES = ["", ".bus", ".tasks", ".streams", ".nats", ".pure", ".metrics", ".tracing", ".ui"]
MOST_FILES = 20


def late_imports(node, *, in_function=False):
    """The imports inside functions that a fork could interrupt."""
    if isinstance(node, ast.With) and any("no_fork" in ast.unparse(each) for each in node.items):
        return
    if in_function and isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from late_imports(child, in_function=in_function)


def test_no_fork_can_fall_inside_a_late_import():
    # The commands have their process to themselves, and `_errors` is below `_os`.
    files = set(SOURCE.rglob("*.py")) - {*SOURCE.glob("cli/*"), SOURCE / "_errors.py"}
    found = [
        f"{file}:{node.lineno}"
        for file in files
        for node in late_imports(ast.parse(file.read_text()))
    ]
    assert found == []


@pytest.mark.parametrize("pattern", ["python/**/*.py", "rust/core/src/**/*.rs"])
def test_no_folder_is_crowded(pattern):
    sizes = Counter(file.parent for file in ROOT.glob(pattern))
    assert max(sizes.values()) <= MOST_FILES, sizes.most_common(1)


@pytest.fixture(scope="module")
def package():
    griffe = needs.module("griffe")
    return griffe.load("stowq", search_paths=[SOURCE.parent], allow_inspection=False)


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_public_call_has_a_docstring(package, module):
    module = package[module[1:]] if module else package
    names = module.exports or [name for name, it in module.members.items() if not it.is_alias]
    exported = [module[str(name)] for name in names if not str(name).startswith("_")]
    members = [
        member
        for each in exported
        if each.is_class
        for name, member in each.all_members.items()
        if not name.startswith("_") and (member.is_function or "property" in member.labels)
        if not any(name in base.members and base[name].docstring for base in each.mro())
    ]
    assert exported
    calls = [each for each in exported if each.is_class or each.is_function] + members
    assert [each.path for each in calls if not each.docstring] == []


def test_the_architecture_names_only_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]+)`", text)
    roots = [ROOT, SOURCE, ROOT / "rust" / "core" / "src"]
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
