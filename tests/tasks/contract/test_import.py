import sqlite3
from contextlib import closing

import pytest

import stowq
from rig.shell import sh
from rig.waiting import eventually
from stowq.tasks import GiveUp, current_job


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same place", "twice, elsewhere"])
def test_exported_outbox_and_cron_jobs_run_when_they_are_imported(
    location, tmp_path, trail, elsewhere
):
    def work(origin: str = "cron") -> None:
        if not trail.gate.exists():
            raise GiveUp("a bug")
        trail.note([origin, current_job().id])

    def connect():
        return sqlite3.connect(tmp_path / "shop.db")

    def dead_origins():
        lines = sh("export", location, "--state", "dead").out
        return lines if lines.count("\n") >= 2 and "outbox" in lines else None

    with stowq.Tasks(location, outbox=connect) as app, closing(connect()) as database:
        with database:
            app.cron("* * * * * *", name="work")(work).using(outbox=database).enqueue("outbox")
        with app.worker():
            eventually(dead_origins)
    saved = dead_origins()
    sh("dead", "drop", location, "--all", "--yes")
    trail.open_gate()
    target, copies = (tmp_path / "other", 2) if elsewhere else (location, 1)
    with stowq.Tasks(target) as app:
        app.task(name="work")(work)
        with app.worker(burst=True):
            pass
        before = len(trail.notes)
        for _ in range(copies):
            sh("import", target, input=saved)
        with app.worker(burst=True):
            pass
    origins, ids = zip(*trail.notes[before:], strict=True)
    assert origins.count("outbox") == copies
    assert len(set(ids)) == len(ids) == copies * saved.count("\n")
