"""Mounts on which two processes may not see the same bytes are refused, and local ones are not."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import stowq
import stowq.pure
from rig import needs
from rig.queues import drain
from rig.waiting import eventually

SFTP_SERVERS = ("/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh")


@contextmanager
def mounted(point, *commands):
    """Runs the `commands`, each with its options for `Popen`, until they have mounted `point`."""
    needs.root()
    point.mkdir()
    processes = [subprocess.Popen(command, **options) for command, options in commands]
    try:
        eventually(lambda: f" {point} " in Path("/proc/self/mountinfo").read_text())
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=False)
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def sshfs(tmp_path):
    """It talks to an SFTP server over two pipes."""
    (tmp_path / "remote").mkdir()
    requests, replies = os.pipe(), os.pipe()
    server = [needs.program("sftp-server", also_in=SFTP_SERVERS)]
    client = [needs.program("sshfs"), f":{tmp_path}/remote", tmp_path / "a", "-f", "-o", "passive"]
    with mounted(
        tmp_path / "a",
        (server, {"stdin": requests[0], "stdout": replies[1]}),
        (client, {"stdin": replies[0], "stdout": requests[1]}),
    ) as point:
        yield point
    for descriptor in (*requests, *replies):
        os.close(descriptor)


def use_tasks(path):
    stowq.Tasks(path).task(name="nothing")(lambda: None).enqueue()


def use_streams(path):
    from stowq.streams import create_app

    create_app(path)


@pytest.mark.parametrize(
    "use",
    [stowq.Queue, stowq.pure.Queue, stowq.Bus, use_tasks, use_streams],
    ids=["queue", "pure", "bus", "tasks", "streams"],
)
def test_sshfs_is_refused_with_the_way_out_and_no_file_is_written(sshfs, use):
    with pytest.raises(stowq.Unsupported, match=r"fuse\.sshfs.*STOWQ_TRUST_FILESYSTEM=1"):
        use(sshfs / "data")
    assert [each for each in sshfs.rglob("*") if each.is_file()] == []


def test_the_switch_opens_a_mount_that_would_be_refused(sshfs, monkeypatch):
    monkeypatch.setenv("STOWQ_TRUST_FILESYSTEM", "1")
    with stowq.Queue(sshfs / "data") as queue:
        queue.enqueue("trusted")
        assert drain(queue.reader()) == ["trusted"]
    monkeypatch.setenv("STOWQ_TRUST_FILESYSTEM", "0")
    with pytest.raises(stowq.Unsupported):
        stowq.Queue(sshfs / "data")


def test_fuse_overlayfs_needs_no_switch(tmp_path):
    layers = {name: tmp_path / name for name in ("lowerdir", "upperdir", "workdir")}
    for folder in layers.values():
        folder.mkdir()
    options = ",".join(f"{name}={folder}" for name, folder in layers.items())
    command = [needs.program("fuse-overlayfs"), "-f", "-o", options, tmp_path / "merged"]
    with mounted(tmp_path / "merged", (command, {})) as point, stowq.Queue(point / "q") as queue:
        queue.enqueue("local")
        assert drain(queue.reader()) == ["local"]
