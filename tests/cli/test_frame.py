import click
import pytest

import stowq
from rig.directories import overwrite
from rig.mishaps import ESCAPES, bury
from rig.processes import free_port
from rig.queues import take
from rig.shell import on_terminal, sh
from stowq.cli import main

READING = [
    "get",
    "stats",
    "peek",
    "tail",
    "export",
    "pause",
    "configure",
    "dead list",
    "verify",
    "repair",
    "ui",
]


def leaves(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from leaves(command) if isinstance(command, click.Group) else [command]


def test_every_command_has_examples_in_its_help():
    lacking = [
        command.name
        for command in leaves(main)
        if "Example" not in command.get_help(click.Context(command))
    ]
    assert lacking == []


@pytest.mark.parametrize("command", READING)
def test_a_mistyped_path_is_an_error_and_creates_nothing(command, path):
    assert f"there is no directory '{path}'" in sh(*command.split(), path, status=1).err
    assert not path.exists()


def test_somebody_elses_directory_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not a queue, bus, tasks, streams" in sh("stats", tmp_path, status=1).err
    assert "is a file" in sh("stats", tmp_path / "notes.txt", status=1).err
    assert str(tmp_path) in sh("put", tmp_path, "x", status=1).err
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]


def test_a_mistyped_group_is_an_error_and_is_not_made(queue, path):
    queue.add_group("billing")
    assert "it has billing" in sh("get", path, "--group", "biling", status=1).err
    assert queue.groups == ["billing"]


def test_the_shell_completes_commands_and_options():
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return sh(env={"_STOWQ_COMPLETE": "bash_complete", **words}).lines

    assert completions("stowq pe") == ["plain,peek"]
    assert completions("stowq dead retry --er") == ["plain,--error"]


def test_stored_control_characters_never_reach_a_terminal(queue, path):
    nasty = {"key": f"k{ESCAPES}", "headers": {"h": ESCAPES}}
    dead = bury(queue, f"dead{ESCAPES}", RuntimeError(ESCAPES), **nasty)
    queue.enqueue({ESCAPES: ESCAPES})
    queue.enqueue(ESCAPES.encode(), **nasty)
    queue.enqueue(b"\xff" + ESCAPES.encode())
    with queue.reader() as reader:
        take(reader)
        for command in (
            ["peek", path],
            ["peek", path, "--json"],
            ["tail", path],
            ["export", path],
            ["dead", "list", path],
            ["dead", "show", path, dead],
            ["stats", path, "--group", ESCAPES],
            ["get", path],
        ):
            shown = on_terminal(*command).replace("\r\n", "\n")
            plain = shown.replace("\x1b[1m", "").replace("\x1b[0m", "")
            assert "owned" in plain, command
            assert not set(plain) & set("\x1b\x07\x9b\r\u202e"), command


def test_the_version_is_the_packages():
    assert sh("--version").out == f"stowq {stowq.__version__}\n"


def test_a_queue_that_another_release_has_open_is_refused_in_one_line(queue, path):
    queue.enqueue("kept")
    # The version of the layout follows the prefix of the control file's magic.
    overwrite(path / "control", len(b"stowqc"), b"01")
    commands = [[*each.split(), path] for each in READING if each not in ("verify", "repair", "ui")]
    commands += [
        ["put", path, "x"],
        ["stats", path, "--check"],
        ["backup", path, path.with_name("copy")],
        ["forward", path, f"nats://127.0.0.1:{free_port()}/jobs"],
    ]
    for command in commands:
        [line] = sh(*command, status=1).err.splitlines()
        assert line.startswith("Error: another version of stowq has the queue"), command
