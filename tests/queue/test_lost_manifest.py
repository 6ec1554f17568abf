"""The stored options outlive one damaged file, and without them nothing is deleted."""

import pytest

import stowq
import stowq.pure
from rig import directories
from rig.queues import drain, values_of
from rig.shell import sh

VALUES = list(range(10))


@pytest.fixture(autouse=True)
def settled_and_kept(path):
    with stowq.Queue(path, items_per_section=2, max_items=50, keep=1) as queue:
        queue.configure(keep=3600)
        for value in VALUES:
            queue.enqueue(value)
        drain(queue.reader())


def kept_after_pruning(path, **options):
    with stowq.Queue(path, **options) as queue:
        queue.sync()
        return values_of(queue.replay())


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda f: directories.flip(f, 20)])
def test_the_options_survive_the_repair_of_the_manifest(path, harm):
    harm(path / "manifest")
    sh("repair", path)
    assert kept_after_pruning(path) == VALUES
    with stowq.Queue(path) as queue:
        assert (queue.options["keep"], queue.options["max_items"]) == (3600, 50)


def test_they_survive_in_a_backup_that_was_never_opened(path, tmp_path):
    sh("backup", path, tmp_path / "copy")
    (tmp_path / "copy" / "manifest").unlink()
    sh("repair", tmp_path / "copy")
    with stowq.Queue(tmp_path / "copy") as queue:
        assert queue.options["max_items"] == 50


def test_a_damaged_copy_is_made_again_at_the_next_open(path):
    directories.flip(path / "options", 10)
    stowq.Queue(path).close()
    (path / "manifest").unlink()
    sh("repair", path)
    with stowq.Queue(path) as queue:
        assert queue.options["max_items"] == 50


def test_with_both_lost_nothing_is_deleted_until_keep_is_set(path):
    (path / "manifest").unlink()
    (path / "options").unlink(missing_ok=True)
    assert any("nothing is deleted" in line for line in sh("repair", path).lines)
    assert kept_after_pruning(path) == VALUES
    assert kept_after_pruning(path, keep=0) == []


def test_a_repair_does_not_go_back_to_options_that_the_other_implementation_changed(path):
    stowq.pure.Queue(path, dedup_window=3600).close()
    (path / "manifest").unlink()
    assert any("options are lost" in line for line in sh("repair", path).lines)
