"""Opening a queue of version 1 upgrades its manifest, and rewrites no message."""

from pathlib import Path

import pytest

from rig.directories import sections
from rig.implementations import IMPLEMENTATIONS, copy, damage, deliveries

OLD = Path(__file__).parent / "version-1" / "standby"


def version(file):
    return int.from_bytes(file.read_bytes()[8:12], "little")


@pytest.mark.parametrize("open_queue", IMPLEMENTATIONS.values(), ids=list(IMPLEMENTATIONS))
def test_the_first_open_is_the_upgrade(open_queue, tmp_path):
    path = copy(OLD, tmp_path / "queue")
    assert (damage(path), version(path / "manifest")) == ([], 1)
    with open_queue(path):
        assert version(path / "manifest") == 2
    assert [file.read_bytes() for file in sections(path)] == [
        file.read_bytes() for file in sections(OLD)
    ]
    assert ({version(file) for file in sections(path)}, damage(path)) == ({1}, [])


def test_new_fields_can_go_into_a_section_of_version_1(tmp_path):
    path = copy(OLD, tmp_path / "queue")
    with IMPLEMENTATIONS["rust"](path) as queue:
        queue.configure(max_items=None, max_bytes=None, max_age=None, items_per_section=None)
        queue.enqueue("urgent", priority=1)
    assert {version(file) for file in sections(path)} == {1}
    for name, open_queue in IMPLEMENTATIONS.items():
        with open_queue(copy(path, tmp_path / name)) as queue:
            queue.add_group("first")
            assert [value for value, _ in deliveries(queue.reader("first"))] == ["urgent", 3, 4, 5]
