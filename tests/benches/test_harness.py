"""A benchmark that could not fail would show nothing."""

import os
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner

from benches import against
from benches.harness import BEST_ACKING_PEER, BEST_PEER, Ratio, Row, publishing, row, tables
from benches.harness.runner import Settings, run_row
from rig.pages import ROOT


@pytest.fixture(autouse=True)
def no_rows(monkeypatch):
    monkeypatch.setattr(row, "ROWS", {})


@pytest.fixture
def run(tmp_path):
    return lambda row: run_row(row, Settings(rounds=2, scale=1, directory=tmp_path))


def scoring(figure, received=(b"a", b"b")):
    def measure(trial):
        trial.check([b"a", b"b"], received)
        return figure

    return measure


@pytest.mark.parametrize(
    ("measure", "error"),
    [
        (scoring(1, [b"a"]), "1 lost and 0 unexpected"),
        (scoring(1, [b"a", b"b", b"b"]), "0 lost and 1 unexpected"),
        (lambda trial: 1, "never checked"),
        (lambda trial: os._exit(0), "died"),
    ],
)
def test_a_contender_that_does_not_bring_back_every_message_gets_no_figure(run, measure, error):
    race = Row("1", "work")
    race.contender("stowq")(measure)
    [result] = run(race)["contenders"]
    assert error in result["error"]
    assert result["median"] is None


@pytest.mark.parametrize(("unit", "ratios"), [("messages/s", [0.5, 2]), ("ms", [0.25, 0.25])])
def test_a_target_is_judged_against_the_best_peer_that_ran(run, unit, ratios):
    race = Row("1", "work", unit=unit, targets=[Ratio(2, BEST_PEER), Ratio(2, BEST_ACKING_PEER)])
    race.contender("stowq")(scoring(100))
    race.contender("slow")(scoring(25))
    race.contender("careful")(scoring(50))
    race.contender("careless", acks=False)(scoring(200))
    race.contender("absent", modules=["no_such_module"])(scoring(1000))
    race.contender("limit")(scoring(1000))
    result = run(race)
    assert [(t["value"], t["met"]) for t in result["targets"]] == [(r, r >= 2) for r in ratios]
    assert "**short**" in tables.targets([result])
    assert "not installed: no_such_module" in tables.row_section(result)


def test_published_rows_are_kept_only_beside_rows_of_the_same_machine():
    def made(cores, *ids):
        return {"machine": {"cores": cores}, "rows": [{"id": id, "of": ids} for id in ids]}

    published = made(2, "1", "10")
    rows = publishing.merged(published, made(2, "1", "2"))["rows"]
    assert [(row["id"], row["of"][-1]) for row in rows] == [("1", "2"), ("2", "2"), ("10", "10")]
    assert publishing.merged(published, made(64, "2")) == made(64, "2")


@pytest.mark.parametrize(
    ("unit", "ratio", "verdict"), [("messages/s", "0.500", "**slower**"), ("ms", "2.00", "kept")]
)
def test_two_commits_are_compared_round_by_round(unit, ratio, verdict):
    # By their medians alone, the two are equal.
    line = against.summary(Row("1", "work", unit=unit), [1, 2, 4], [2, 4, 1])
    assert (line[4], line[6]) == (ratio, verdict)


def test_the_other_commit_runs_from_its_own_wheel(tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "other.whl", "w") as archive:
        archive.writestr("stowq/__init__.py", "raise SystemExit('the other stowq')")
    command = [sys.executable, "-m", "benches.against", wheel, "16", "--directory", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "failed on the wheel:\nthe other stowq" in done.stderr


def test_a_row_that_the_other_commit_cannot_run_does_not_end_the_comparison(tmp_path, monkeypatch):
    with zipfile.ZipFile(wheel := tmp_path / "other.whl", "w") as archive:
        archive.writestr("stowq/__init__.py", "raise SystemExit('too old')")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(against.rows, "load", lambda: True)
    monkeypatch.setattr(against.rows, "select", lambda names: [Row("23", "a"), Row("24", "b")])
    done = CliRunner().invoke(against.main, [str(wheel), "--directory", str(tmp_path)])
    assert (done.exit_code, done.stdout.count("fails on the wheel")) == (0, 2)
