"""Each layer under several Unix users. Whoever may write the directory may use all of it."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest

from faults.layers import StreamsLayer, TasksLayer
from rig import users
from rig.shell import STOWQ
from rig.users import COLLEAGUE, OUTSIDER, OWNER, TEAM
from rig.waiting import DEADLINE

ROOT = users.User(0, umask=0o077)
# Prints each file or folder that the user can use in the way that it is asked about.
_ACCESS = """
import os, sys
for name in sys.argv[2:]:
    if os.access(name, int(sys.argv[1])):
        print(name)
"""


@pytest.fixture
def home():
    with users.folder() as folder:
        yield folder


@pytest.fixture
def layer(home, new_layer):
    return new_layer(home / "store")


def accessible(layer, user, paths, access):
    command = user.command(sys.executable, "-IS", "-c", _ACCESS, access, *paths)
    return set(layer.start(*command).finish())


def assert_may_write_all(layer, user):
    paths = set(map(str, layer.path.rglob("*")))
    closed = paths - accessible(layer, user, paths, os.R_OK | os.W_OK)
    assert not {f"{path} {os.stat(path)[:5]}" for path in closed if os.path.exists(path)}


def assert_may_read_nothing(layer, user, folder=None):
    files = [path for path in (folder or layer.path).rglob("*") if not path.is_dir()]
    assert files
    assert not accessible(layer, user, files, os.R_OK) | accessible(layer, user, files, os.W_OK)


def take_turns(layer, first, second):
    """Each user is the first to make some files, and works on those that the other left."""
    layer.start_producer(first.command)
    layer.send(50)
    layer.operator = second.command
    layer.start_worker(second.command)
    layer.assert_drains()
    for user in (first, second):
        assert_may_write_all(layer, user)
    assert_may_read_nothing(layer, OUTSIDER)
    layer.kill()

    layer.start_producer(second.command)
    layer.send(50)
    layer.operator = first.command
    layer.start_worker(first.command)
    layer.assert_drains()
    layer.reconfigure()
    layer.stop()
    for user in (first, second):
        assert_may_write_all(layer, user)
    assert_may_read_nothing(layer, OUTSIDER)

    layer.start_worker(first.command)
    layer.retry_dead()
    layer.assert_whole()


def prepare(path, uid, gid, mode):
    path.mkdir()
    os.chown(path, uid, gid)
    path.chmod(mode)


def test_two_users_under_umask_022_share_a_directory_of_their_group(layer):
    prepare(layer.path, 0, TEAM, 0o2775)
    take_turns(layer, OWNER, COLLEAGUE)


def test_an_owner_shares_its_directory_with_a_group_that_it_is_not_in(layer):
    prepare(layer.path, OWNER.uid, TEAM, 0o770)
    take_turns(layer, replace(OWNER, groups=(), umask=0o077), replace(COLLEAGUE, umask=0o077))


def test_root_can_stand_in_for_the_owner(layer):
    prepare(layer.path, OWNER.uid, OWNER.uid, 0o755)
    take_turns(layer, ROOT, OWNER)


def test_a_directory_made_under_umask_022_and_its_backup_are_closed_to_outsiders(layer, home):
    layer.operator = OWNER.command
    layer.start_producer(OWNER.command)
    layer.start_worker(OWNER.command)
    layer.send(50)
    layer.assert_drains()
    layer.stowq_on_it("backup", "DIR", home / "backup")
    for folder in (layer.path, home / "backup"):
        assert folder.stat().st_mode & 0o777 == 0o750
        for user in (OUTSIDER, COLLEAGUE):
            assert_may_read_nothing(layer, user, folder)


def assert_all_is_the_owners(path, command):
    rights = {each: (each.stat().st_uid, each.stat().st_mode & 0o600) for each in path.rglob("*")}
    assert not [each for each in rights if rights[each] != (OWNER.uid, 0o600)], f"after {command}"


def open_the_dashboard(layer):
    dashboard = layer.start(*layer.operator(STOWQ, "ui", layer.path, "--port", "0"))
    url, token = dashboard.line().split("#token=")
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=url, headers=headers, timeout=DEADLINE, trust_env=False) as client:
        for route in ("api/overview", "metrics"):
            client.get(route).raise_for_status()
    dashboard.kill()


def harmless_commands(layer, home):
    yield from [("stats", "DIR"), ("peek", "DIR"), ("tail", "DIR"), ("export", "DIR", "--all")]
    yield from [("dead", "list", "DIR"), ("verify", "DIR"), ("repair", "DIR")]
    yield from [("backup", "DIR", home / "backup"), ("pause", "DIR"), ("resume", "DIR")]
    if isinstance(layer, TasksLayer):
        yield ("job", "show", "DIR", layer.confirmed[0])


def test_root_can_be_the_first_to_look_at_a_directory_that_no_worker_has_seen(layer, home):
    layer.operator = OWNER.command
    layer.start_producer(OWNER.command)
    layer.send(50)
    layer.add_group()
    layer.kill()
    layer.operator = ROOT.command
    open_the_dashboard(layer)
    assert_all_is_the_owners(layer.path, "ui")
    for command in harmless_commands(layer, home):
        layer.stowq_on_it(*command)
        assert_all_is_the_owners(layer.path, command)
    layer.operator = OWNER.command
    layer.start_worker(OWNER.command)
    layer.assert_recovers()


def steering_commands(layer, export):
    one = ("DIR", *layer.one_queue)
    dead = json.loads(layer.stowq_on_it("peek", *one, "--state", "dead", "--json")[0])
    yield ("dead", "show", "DIR", "--all")
    yield ("dead", "retry", "DIR", "--all")
    yield ("dead", "drop", "DIR", "--all", "--yes")
    yield ("cancel", "DIR", "--all", "--yes")
    yield ("seek", *one, "latest", "--yes")
    yield ("import", "DIR", export)
    yield ("get", "DIR", *layer.scope, "--group", dead["group"], "--count", "1")
    if isinstance(layer, TasksLayer):
        yield ("job", "retry", "DIR", layer.confirmed[41])
        yield ("job", "cancel", "DIR", layer.confirmed[99])
    else:
        yield ("dead", "edit", *one, dead["position"], "--value", "1")
        yield ("put", "DIR", *layer.scope, "1")
    if not isinstance(layer, StreamsLayer):
        yield ("configure", "DIR", *layer.scope, "--max-dead", "1000", "--yes")


def test_root_can_be_the_first_to_steer_after_a_crash(layer, home):
    layer.operator = OWNER.command
    layer.start_producer(OWNER.command)
    layer.start_worker(OWNER.command)
    layer.send(50)
    layer.assert_drains()
    layer.kill()
    layer.start_producer(OWNER.command)
    layer.send(50)
    layer.kill()
    crashed = copy(layer.path, home / "crashed")
    export = home / "export"
    export.write_text(layer.stowq_on_it("export", "DIR")[0])
    layer.operator = ROOT.command
    for index, command in enumerate(list(steering_commands(layer, export))):
        layer.path = copy(crashed, home / str(index))
        layer.stowq_on_it(*command)
        assert_all_is_the_owners(layer.path, command)


def copy(source, target):
    subprocess.run(["cp", "--archive", source, target], check=True)
    return target
