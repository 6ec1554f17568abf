"""A benchmark that could not fail would show nothing."""

import os
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner

from benches import against
from benches.harness import (
    BEST_ACKING_PEER,
    BEST_PEER,
    Ratio,
    Row,
    publishing,
    row,
    summary,
    tables,
)
from benches.harness.runner import Settings, run_row
from benches.rows import growth_scale, tasks
from benches.runners.runner import App, Runner, job, one_by_one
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


def test_a_target_can_judge_another_contender_than_the_first(run):
    race = Row("1", "work", targets=[Ratio(3, BEST_PEER), Ratio(3, BEST_PEER, ours="stowq, many")])
    for name, figure in {"stowq": 20, "stowq, many": 40, "peer": 10}.items():
        race.contender(name)(scoring(figure))
    assert [(t["value"], t["met"]) for t in run(race)["targets"]] == [(2, False), (4, True)]


def test_a_fall_that_is_spread_over_many_steps_is_short(run):
    race, steps = Row("growth", "work"), growth_scale.counted("worker", 1, 2, 3, 4)
    growth_scale.over_range(race, lambda step, trial: scoring(0.8**step)(trial), steps, goal=0.7)
    [target] = run(race)["targets"]
    assert (target["value"], target["met"]) == (pytest.approx(0.8**3), False)


@pytest.mark.parametrize("work", [tasks.drain, tasks.enqueue])
def test_a_task_runner_that_lacks_one_job_s_result_gets_no_figure(run, work):
    def make(trial, function):
        return App(one_by_one(int), lambda number: job(0 if number == 3 else number), lambda: None)

    Runner("forgetful", make, jobs=10).enter(race := Row("17", "work"), work)
    [result] = run(race)["contenders"]
    assert "1 lost" in result["error"]


@pytest.mark.parametrize(
    ("unit", "winner", "loser"), [("messages/s", "high", "low"), ("ms", "low", "high")]
)
def test_every_peer_that_wins_a_row_is_named_to_users(run, unit, winner, loser):
    race = Row("1", "work", unit=unit)
    for name, figure in {"stowq": 2, "high": 3, "low": 1, "limit": 9}.items():
        race.contender(name, acks=False)(scoring(figure))
    listed = summary.losses([run(race)])
    assert (winner in listed, loser in listed, "limit" in listed) == (True, False, False)


def test_the_headline_sets_jobs_beside_celery_at_its_best(run):
    race = Row("17", "jobs", unit="jobs/s")
    for name, figure in {"stowq": 800, "Celery": 100, "Celery, tuned": 200, "RQ": 400}.items():
        race.contender(name, acks=name == "RQ")(scoring(figure))
    header, _, line = summary.headline([run(race)]).splitlines()
    assert "or Celery" in header
    assert [cell.strip() for cell in line.split("|")[3:5]] == ["Celery, tuned, 200/s", "4.00"]


def test_rows_that_were_kept_from_other_code_are_said_to_be():
    rows = [{"id": id, "code": code} for id, code in [("1", "old"), ("2", "new"), ("3", "new")]]
    assert summary.code({"rows": rows}) == "The figures are of new. These rows are of old: `1`."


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
