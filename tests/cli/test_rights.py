"""Who may use the files that a server, a backup and a repair make."""

import os
import stat
import subprocess

import pytest

import stowq
from cli.test_kinds import MAKERS, application, make_streams, make_tasks, run_worker, serving
from rig import directories, needs, users
from rig.shell import sh
from rig.users import COLLEAGUE, OUTSIDER, OWNER, TEAM
from rig.waiting import DEADLINE
from streams.servers import Server, Stream, answer


def make_queue(path):
    sh("put", path, "needle", "other")
    return "."


every_kind = pytest.mark.parametrize("make", [make_queue, *MAKERS.values()])


@pytest.fixture
def home():
    """A folder that anyone may enter and write, so that it protects nothing in it."""
    with users.folder(gid=0, mode=0o777) as folder:
        yield folder


@pytest.fixture
def shared(home):
    """An empty directory of the owner's, which the team may write and anyone may list."""
    (path := home / "data").mkdir()
    os.chown(path, OWNER.uid, TEAM)
    path.chmod(0o775)
    return path


def files(user, path, *test):
    """The files and folders in `path` that `find` picks as `user`."""
    command = user.command(needs.program("find"), path, *test)
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def assert_only_for_the_team(path):
    assert files(OUTSIDER, path, "-type", "f", "-readable") == []
    for user in (OWNER, COLLEAGUE):
        assert files(user, path, "!", "-writable") == []
        assert files(user, path, "-type", "f", "-readable")


def test_each_of_the_team_and_root_can_serve_and_administer(shared, children):
    no_key = {"STOWQ_API_KEY": ""}
    starters = [OWNER.children(children), children, COLLEAGUE.children(children)]
    for number, starter in enumerate(starters):
        server = Server(starter, shared, env=no_key)
        server.admin.headers["X-API-Key"] = (shared / "api-key").read_text().strip()
        server.create(f"s{number}")
        for earlier in range(number + 1):
            Stream(server, f"s{earlier}").send(b"1")
            Stream(server, f"s{earlier}").change(displayName=str(number))
        answer(server.stranger.get("/health/ready"))
        server.stop()
        assert_only_for_the_team(shared)
    answer(Stream(Server(starters[0], shared), "s2").call("DELETE"))
    assert not (shared / "streams/s2").exists()


def test_secrets_that_anyone_could_read_are_closed_at_the_next_start(path):
    make_streams(path)
    (path / "api-key").write_text("a-key\n")
    path.chmod(0o755)
    for secret in ("api-key", "streams.json"):
        (path / secret).chmod(0o644)
    with serving(path):
        modes = {stat.S_IMODE((path / each).stat().st_mode) for each in ("api-key", "streams.json")}
    assert modes == {0o600}


@every_kind
@pytest.mark.parametrize("user", [COLLEAGUE, None], ids=["colleague", "root"])
def test_a_backup_and_its_restored_copy_are_for_the_same_users(make, user, shared, home):
    make(shared)
    (user.sh if user else sh)("backup", shared, home / "backups/monday")
    assert_only_for_the_team(home / "backups/monday")
    assert not list((home / "backups").rglob("reserve"))
    assert_only_for_the_team(shared)
    shared.rename(home / "old")
    restore = [needs.program("cp"), "-a", home / "backups/monday", shared]
    subprocess.run(user.command(*restore) if user else restore, check=True)
    OWNER.sh("import", shared, input=OWNER.sh("export", shared).out)
    assert OWNER.sh("stats", shared, "--json").json["ready"] == 4
    assert_only_for_the_team(shared)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_what_root_repairs_and_keeps_aside_is_for_the_same_users(elsewhere, shared, home):
    directories.flip(*directories.find(shared / make_tasks(shared), b"needle"))
    (shared / "results.sqlite3").write_bytes(b"rubbish" * 1000)
    aside = home / "aside" if elsewhere else shared / "damaged"
    sh("repair", shared, *(["--aside", aside] if elsewhere else []))
    assert list(aside.rglob("results.sqlite3"))
    assert_only_for_the_team(aside)
    assert_only_for_the_team(shared)


@pytest.fixture
def fuse(tmp_path):
    """A folder, and the place where it is mounted through FUSE."""
    needs.root()
    behind, point = tmp_path / "behind", tmp_path / "fuse"
    behind.mkdir()
    point.mkdir()
    subprocess.run([needs.program("bindfs"), behind, point], check=True)
    yield behind, point
    subprocess.run([needs.program("umount"), "--lazy", point], check=True)


def test_streams_are_not_served_from_a_fuse_mount(fuse):
    behind, point = fuse
    make_streams(behind / "old")
    for name in ("new", "old"):
        with (
            pytest.raises(stowq.Unsupported, match="STOWQ_TRUST_FILESYSTEM"),
            serving(point / name),
        ):
            pass
    assert not (behind / "new").exists()
    assert "STOWQ_TRUST_FILESYSTEM" in sh("repair", point / "old", status=1).err


def test_a_backup_may_go_to_a_fuse_mount(fuse, path, children):
    make_tasks(path)
    children.python(run_worker, path)
    app, invert, _ = application(path)
    with app:
        job = invert.enqueue(2)
        job.result(DEADLINE)
    sh("backup", path, fuse[1] / "copy")
    sh("verify", fuse[1] / "copy")
    with application(fuse[0] / "copy")[0] as restored:
        assert restored.job(job.id).result(0) == 0.5


def test_damaged_originals_may_go_to_a_fuse_mount_but_none_is_backed_up(fuse, path):
    make_queue(path)
    directories.flip(*directories.find(path, b"needle"))
    sh("repair", path, "--aside", fuse[1] / "aside")
    assert directories.sections(fuse[0] / "aside")
    make_queue(fuse[0] / "live")
    assert "STOWQ_TRUST" in sh("backup", fuse[1] / "live", path / "copy", status=1).err
