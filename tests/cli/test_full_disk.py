"""The runbook's remedies for a full disk, each with no byte free."""

import os

import pytest

import stowq
from cli.test_kinds import MAKERS
from rig import disks
from rig.shell import sh

MIB = 2**20
GROUPS = {"bus": "billing", "streams": "audit"}


@pytest.fixture(params=[disks.Ext4, disks.Btrfs])
def disk(request, tmp_path):
    with request.param(tmp_path, 64 * MIB) as mounted:
        yield mounted.point


def stock(path, group):
    """Leaves `group` two dead letters and ten ready messages, whose positions it returns."""
    with stowq.Queue(path, groups=[group, "idle"]) as queue:
        queue.configure(keep=7 * 24 * 3600)
        queue.seek("latest", group=group)
        positions = [queue.enqueue(os.urandom(MIB // 2)) for _ in range(12)]
        for message in queue.reader(group).recv_many(2):
            message.reject("no")
    return positions


@pytest.mark.parametrize("kind", ["queue", *MAKERS])
def test_each_remedy_works_and_together_they_free_the_space(kind, disk):
    path, group = disk / "data", GROUPS.get(kind, "default")
    relative = MAKERS[kind](path) if kind in MAKERS else ""
    positions = stock(path / relative, group)
    whole = ["--queue", relative.split("/")[1]] if relative else []
    one = ["--queue", relative.partition("/")[2]] if relative else []

    def when_full(command, *options):
        disks.fill_up(disk)
        return sh(*command.split(), path, *options, "--json")

    def left_after(command, *options):
        when_full(command, *options, *one, "--group", group)
        counts = sh("stats", path, *one, "--group", group, "--json").json
        return counts["ready"], counts["dead"]

    def configured(*options):
        return when_full("configure", *options, *whole, "--yes").json_lines[0]

    assert when_full("stats").json["dead"] == 2
    assert "idle" not in configured("--remove-group", "idle", "--add-group", "new")["groups"]
    assert configured("--remove-group", "new")["groups"] == [group]
    assert left_after("dead retry", positions[0]) == (11, 1)
    assert left_after("dead drop", "--all", "--yes") == (11, 0)
    assert left_after("cancel", positions[2], "--yes") == (10, 0)
    assert left_after("seek", positions[6], "--yes") == (6, 0)
    assert left_after("cancel", "--all", "--yes") == (0, 0)
    if kind == "bus":
        assert configured("--max-items", 100)["max_items"] == 100
        configured("--max-age", 0.001)
    else:
        assert configured("--max-bytes", "20MiB")["max_bytes"] == 20 * MIB
        configured("--keep", 0)
    assert disks.free_space(disk) > 2 * MIB
    with stowq.Queue(path / relative) as queue:
        queue.enqueue(os.urandom(MIB // 2))
