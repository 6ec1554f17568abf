import asyncio
import os
import signal
import sqlite3
import threading
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial

import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool

import stowq
from rig.postgres import postgres
from rig.waiting import DEADLINE, eventually
from stowq.tasks import _outbox, current_job

LIBRARIES = [
    "sqlite3",
    "psycopg",
    "sqlalchemy connection on sqlite",
    "sqlalchemy session on sqlite",
    "sqlalchemy connection on postgresql",
    "sqlalchemy session on postgresql",
]


@pytest.fixture(scope="module")
def server():
    with postgres() as started:
        yield started


@pytest.fixture
def database(server):
    return server.new_database()


def url(server, database):
    return f"postgresql+psycopg://test@/{database}?host={server.host}"


@pytest.fixture
def connect(request, tmp_path):
    """Opens connections with the library in the test's parameter, which is sqlite3 by default."""
    library = getattr(request, "param", "sqlite3")
    if "sqlite" in library:
        plain = partial(sqlite3.connect, tmp_path / "shop.db")
        address = f"sqlite:///{tmp_path}/shop.db"
    else:
        server, database = map(request.getfixturevalue, ("server", "database"))
        plain = partial(server.connect, database, row_factory=dict_row)
        address = url(server, database)
    if "sqlalchemy" not in library:
        return plain
    engine = sqlalchemy.create_engine(address, poolclass=NullPool)
    return partial(Session, engine) if "session" in library else engine.connect


@pytest.fixture
def connection(connect):
    with closing(connect()) as opened:
        yield opened


@pytest.fixture
def app(make_app, connect):
    return make_app(outbox=connect)


@pytest.fixture
def note(app, trail):
    return app.task(name="note")(trail.note)


def left_in(connection):
    return connection.execute("SELECT count(*) FROM stowq_outbox").fetchone()[0]


@pytest.mark.parametrize("connect", LIBRARIES, indirect=True)
def test_a_job_runs_only_if_its_transaction_commits(app, note, connection, trail):
    note.using(outbox=connection).enqueue("rolled back")
    connection.rollback()
    job = note.using(outbox=connection).enqueue("committed")
    with app.worker():
        note.enqueue("direct").result(DEADLINE)
        assert job.state == "queued"
        connection.commit()
        job.result(DEADLINE)
    assert trail.notes == ["direct", "committed"]
    assert app.job(job.id).state == "succeeded"


@pytest.mark.parametrize("connect", ["sqlite3", "psycopg"], indirect=True)
def test_a_committed_job_runs_though_its_producer_died_on_the_next_line(app, note, connect, trail):
    if (pid := os.fork()) == 0:
        try:
            connection = connect()
            note.using(outbox=connection).enqueue("committed")
            connection.commit()
            note.using(outbox=connection).enqueue("open")
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    app.worker(processes=2, burst=True).run()
    assert trail.notes == ["committed"]


def test_stowq_worker_reads_the_outbox(project, trail, connection, tmp_path):
    source = f"""
        import sqlite3
        app = stowq.Tasks({str(tmp_path / "tasks")!r}, outbox=lambda: sqlite3.connect("shop.db"))
        note_it = app.task(note)
    """
    task = project.write(source).note_it
    project.worker("--processes", "2"), project.worker()
    jobs = task.using(outbox=connection).enqueue_many((n,) for n in range(450))
    connection.commit()
    for job in jobs:
        job.result(DEADLINE)
    eventually(lambda: left_in(connection) == 0)
    assert sorted(trail.notes) == list(range(450))


def test_the_worker_changes_no_setting(app, note, connection):
    def settings():
        names = ("journal_mode", "user_version", "auto_vacuum", "page_size")
        return [connection.execute(f"PRAGMA {name}").fetchone() for name in names]

    connection.execute("CREATE TABLE orders (id)")
    before = settings()
    with app.worker():
        job = note.using(outbox=connection.cursor()).enqueue(1)
        connection.commit()
        job.result(DEADLINE)
    assert settings() == before


def test_options_go_through_the_outbox(app, connection):
    seen = []
    task = app.task(name="t")(lambda n: seen.append((n, current_job().key, current_job().id)))
    with app.testing() as test:
        late = task.using(outbox=connection, delay=60, key="k").enqueue(1)
        first, repeat = (task.using(outbox=connection, dedup_id="d").enqueue(n) for n in (2, 3))
        cancelled = task.using(outbox=connection).enqueue(4)
        connection.commit()
        assert cancelled.cancel()
        test.drain()
        states = [job.state for job in (late, repeat, cancelled)]
        assert states == ["scheduled", "succeeded", "cancelled"]
        test.run_for(60)
        assert seen == [(2, None, first.id), (1, "k", late.id)]


@pytest.mark.parametrize("step", ["bind", "_delete"])
def test_a_relay_that_dies_half_way_runs_the_job_once(app, note, connection, trail, step):
    with app.testing() as test:
        job = note.using(outbox=connection).enqueue("once")
        connection.commit()
        with pytest.MonkeyPatch.context() as crash, pytest.raises(ZeroDivisionError):
            crash.setattr(app._store.backend.marks if step == "bind" else _outbox, step, divide)
            test.drain()
        test.advance(3600)  # past the queue's own dedup window
        test.drain()
        assert (trail.notes, job.state, left_in(connection)) == (["once"], "succeeded", 0)


def divide(*args):
    return 1 / 0


def test_a_rolled_back_job_is_not_found_after_a_day(app, note, connection):
    with app.testing() as test:
        job = note.using(outbox=connection).enqueue(1)
        connection.rollback()
        test.run_for(timedelta(days=1))
        with pytest.raises(stowq.NotFound, match="rolled back"):
            app.job(job.id)


def test_a_damaged_row_blocks_no_other(app, note, connection, trail, caplog):
    with app.testing() as test:
        note.using(outbox=connection).enqueue_many([(1,), (2,)])
        connection.execute("UPDATE stowq_outbox SET job = x'c1' WHERE id = 1")
        connection.commit()
        test.drain()
    assert (trail.notes, left_in(connection)) == ([2], 1)
    assert "row 1 stays in stowq_outbox" in caplog.text


def test_applications_that_share_a_database_keep_to_their_own_jobs(note, connect, tmp_path):
    with closing(connect()) as connection, stowq.Tasks(tmp_path / "other", outbox=connect) as other:
        note.using(outbox=connection).enqueue(1)
        connection.commit()
        other.worker(burst=True).run()
        assert left_in(connection) == 1


def test_what_holds_no_transaction_is_refused(note, connection):
    for wrong in (sqlalchemy.create_engine("sqlite://"), "shop.db"):
        with pytest.raises(TypeError, match="connection or session that holds the transaction"):
            note.using(outbox=wrong).enqueue(1)
    with pytest.raises(TypeError, match="key"):
        note.using(outbox=connection, key=17).enqueue(1)
    assert not connection.in_transaction


@pytest.mark.parametrize("connect", ["psycopg"], indirect=True)
class TestOnPostgres:
    def test_async_connections_join_their_transactions(self, app, note, trail, server, database):
        async def main():
            engine = create_async_engine(url(server, database), poolclass=NullPool)
            plain = await psycopg.AsyncConnection.connect(
                host=server.host, user="test", dbname=database
            )
            async with plain, AsyncSession(engine) as session:
                for name, connection in {"psycopg": plain, "sqlalchemy": session}.items():
                    with pytest.raises(TypeError, match="enqueue_async"):
                        note.using(outbox=connection).enqueue("never")
                    await note.using(outbox=connection).enqueue_async("rolled back")
                    await connection.rollback()
                    await note.using(outbox=connection).enqueue_async(name)
                    await connection.commit()

        asyncio.run(main())
        with app.worker(burst=True):
            pass
        assert trail.notes == ["psycopg", "sqlalchemy"]

    def test_a_transaction_that_commits_late_is_not_passed_over(self, app, note, connect):
        with app.worker(), connect() as early, connect() as late:
            note.using(outbox=early).enqueue("makes sure of the table")
            early.commit()
            slow = note.using(outbox=late).enqueue("lower id")
            quick = note.using(outbox=early).enqueue("higher id")
            early.commit()
            quick.result(DEADLINE)
            late.commit()
            assert slow.result(DEADLINE) is None

    def test_first_transactions_do_not_collide_over_the_table(self, app, note, connect, trail):
        barrier = threading.Barrier(6)

        def produce(connection):
            barrier.wait()
            note.using(outbox=connection).enqueue(1)
            connection.commit()

        with ExitStack() as stack:
            connections = [stack.enter_context(connect()) for _ in range(6)]
            threads = [threading.Thread(target=produce, args=[each]) for each in connections]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        app.worker(burst=True).run()
        assert trail.notes == [1] * 6

    def test_the_worker_outlives_a_restart_of_the_database(
        self, app, note, connect, server, database
    ):
        with app.worker():
            for round in range(2):
                with connect() as connection:
                    job = note.using(outbox=connection).enqueue(round)
                assert job.result(DEADLINE) is None
                server.drop_connections(database)
