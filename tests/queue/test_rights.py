"""A queue's files are open to exactly those who may write its directory."""

import os
import stat
import subprocess

import pytest

import stowq
import stowq.pure
from rig import needs, users
from rig.users import COLLEAGUE, OUTSIDER, OWNER


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes_in(path):
    return {mode(file) for file in path.iterdir()}


@pytest.mark.parametrize("implementation", [stowq.Queue, stowq.pure.Queue], ids=["rust", "pure"])
@pytest.mark.parametrize(
    ("mask", "folders", "files"), [(0o022, 0o750, 0o600), (0o002, 0o770, 0o660), (0, 0o770, 0o660)]
)
def test_a_new_directory_is_0770_less_the_umask(
    tmp_path, umask, implementation, mask, folders, files
):
    umask(mask)
    path = tmp_path / "data" / "queue"
    with implementation(path, groups=["default"]) as queue:
        queue.enqueue("secret")
    assert (mode(path.parent), mode(path), modes_in(path)) == (folders, folders, {files})


@pytest.mark.parametrize(("folder", "files"), [(0o755, 0o600), (0o775, 0o660), (0o777, 0o666)])
def test_files_that_are_there_follow_their_directory_at_the_next_open(path, folder, files):
    with stowq.Queue(path, groups=["default"]) as queue:
        queue.enqueue("secret")
    for file in path.iterdir():
        file.chmod(0o644)
    path.chmod(folder)
    stowq.Queue(path).close()
    assert modes_in(path) == {files}


def assert_they_take_turns(path, first, second):
    for writer, reader in [(first, second), (second, first)]:
        writer.sh("put", path, f"from {writer.uid}")
        assert reader.sh("get", path).lines == [f"from {writer.uid}"]
    for file in path.iterdir():
        assert subprocess.run(OUTSIDER.command("cat", file), capture_output=True).returncode


def test_two_users_of_the_directorys_group_share_it_without_setgid_under_umask_022():
    with users.folder(mode=0o775) as path:
        assert_they_take_turns(path, OWNER, COLLEAGUE)


def test_an_owner_outside_the_directorys_group_shares_it_with_that_group():
    loner = users.User(54330)
    with users.folder(uid=loner.uid, mode=0o775) as path:
        assert_they_take_turns(path, loner, COLLEAGUE)


def test_a_user_whom_an_access_control_list_admits_shares_it():
    guest = users.User(54331)
    with users.folder(uid=OWNER.uid, mode=0o755) as path:
        subprocess.run([needs.program("setfacl"), "-m", f"u:{guest.uid}:rwx", path], check=True)
        assert_they_take_turns(path, guest, OWNER)


def test_root_gives_away_no_file_that_is_linked_into_a_users_queue():
    with users.folder(uid=OWNER.uid, mode=0o755) as folder:
        OWNER.sh("put", folder / "queue", "x")
        precious = folder / "precious"
        precious.touch(0o644)
        (folder / "queue" / "marks").unlink(missing_ok=True)
        os.link(precious, folder / "queue" / "marks")
        stowq.Queue(folder / "queue").close()
        assert precious.stat().st_uid == 0
        assert (folder / "queue" / "manifest").stat().st_uid == OWNER.uid
