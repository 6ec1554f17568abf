import errno
import os
import sys

import pytest

from rig import disks, users


@pytest.mark.parametrize("kind", [disks.Ext4, disks.Btrfs])
def test_a_disk_that_was_filled_up_takes_no_byte_even_after_a_commit(tmp_path, kind):
    with kind(tmp_path, 48 << 20) as disk:
        (disk.point / "deleted").write_bytes(bytes(1 << 20))
        disks.settle(disk.point)
        (disk.point / "deleted").unlink()
        ballast = disks.fill_up(disk.point)
        disks.settle(disk.point)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (disk.point / "byte").write_bytes(b"x")
        ballast.unlink()
        assert disks.free_space(disk.point) > 16 << 20


def introduce():
    import stowq

    with open("/proc/self/status") as file:
        status = dict(line.split(":", 1) for line in file)
    capabilities = {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapAmb")}
    print(os.getuid(), os.getgid(), os.getgroups(), oct(os.umask(0)), capabilities, stowq.__name__)


def test_another_user_has_its_groups_and_umask_and_no_capability(children):
    child = users.User(4001, (4002,), 0o027).children(children).python(introduce)
    assert child.finish() == ["4001 4001 [4002] 0o27 {0} stowq"]


def test_another_user_imports_from_a_closed_folder_and_sees_nothing_else_there(
    children, monkeypatch
):
    with users.folder(mode=0o700) as closed:
        (closed / "code").mkdir(mode=0o700)
        (closed / "code/greeting.py").write_text("print('hello')")
        (closed / "private").touch()
        monkeypatch.setattr(sys, "path", [*sys.path, str(closed / "code")])
        code = "import greeting, os; print(os.listdir('..'))"
        child = users.OUTSIDER.children(children).python(code, cwd=closed / "code")
        assert child.finish() == ["hello", "['code']"]
        assert (closed.stat().st_mode & 0o777, closed.is_mount()) == (0o700, False)


def test_only_the_team_may_write_its_folder():
    with users.folder() as folder:
        users.OWNER.sh("put", folder / "ours", "1")
        assert "ermission" in users.OUTSIDER.sh("put", folder / "theirs", "1", status=1).err
        assert os.listdir(folder) == ["ours"]
