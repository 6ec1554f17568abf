import os
import sys

import pytest

from rig.pages import ROOT

DEMO = ROOT / "docs" / "examples" / "hash_files.py"


@pytest.fixture
def files(tmp_path):
    root = tmp_path / "files"
    root.mkdir()
    for number in range(300):
        (root / f"{number}.txt").write_text("text" * number)
    return root


def tally(lines):
    counts = (line.rpartition(" ") for line in lines if line.startswith(" "))
    return {name.strip(): int(count) for name, _, count in counts}


def test_it_kills_a_producer_and_a_worker_and_loses_nothing(children, files):
    lines = children.start(sys.executable, DEMO, files).finish()
    killed = [line.split()[1] for line in lines if line.startswith("Killed")]
    assert sorted(killed) == ["producer", "worker"]
    assert tally(lines) == {
        "confirmed": 300,
        "processed": 300,
        "redelivered": 1,
        "lost": 0,
        "wrong hashes": 0,
    }


def test_it_takes_odd_names_and_passes_over_what_is_no_file(children, tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9\n\x1b.txt")).write_text("text")
    (tmp_path / "broken link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    lines = children.start(sys.executable, DEMO, tmp_path).finish()
    assert tally(lines)["processed"] == 1
    assert "\x1b" not in "".join(lines)


def test_it_fails_when_a_message_is_lost(children, files, tmp_path):
    # A worker that acks before it works loses the job in its hand when it is killed.
    careless = DEMO.read_text().replace("with message:", "if message.ack() is None:")
    script = tmp_path / "careless.py"
    script.write_text(careless.replace("PATIENCE = 30", "PATIENCE = 3"))
    child = children.start(sys.executable, script, files)
    assert child.wait() == 1
    assert tally(child.rest())["lost"] >= 1


def test_it_refuses_a_directory_without_files(children, tmp_path):
    child = children.start(sys.executable, DEMO, tmp_path)
    assert child.wait() == 2
    assert "has no readable files" in child.stderr
