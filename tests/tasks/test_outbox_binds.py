"""SQLAlchemy sessions that have a database for each model, and perhaps none of their own."""

import asyncio
import sqlite3

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session, scoped_session, sessionmaker
from sqlalchemy.pool import NullPool

from rig.postgres import postgres


class Shop(DeclarativeBase):
    pass


class Audit(DeclarativeBase):
    pass


@pytest.fixture
def engine(tmp_path):
    return lambda name: create_engine(f"sqlite:///{tmp_path / name}", poolclass=NullPool)


SESSIONS = {
    "one": lambda shop, audit: Session(binds={Shop: shop}),
    "two": lambda shop, audit: Session(binds={Audit: audit, Shop: shop}),
    "another by default": lambda shop, audit: Session(audit, binds={Shop: shop}),
    "scoped": lambda shop, audit: scoped_session(sessionmaker(binds={Audit: audit, Shop: shop})),
}


@pytest.mark.parametrize("kind", SESSIONS)
@pytest.mark.parametrize("connects", ["engine", "sqlite3", "session"])
def test_a_job_goes_to_the_database_in_which_workers_look(make_app, engine, kind, connects):
    shop = engine("shop")
    connect = {
        "engine": shop.connect,
        "sqlite3": lambda: sqlite3.connect(shop.url.database),
        "session": sessionmaker(binds={Shop: shop}),
    }
    app, session = make_app(outbox=connect[connects]), SESSIONS[kind](shop, engine("audit"))
    runs = []
    task = app.task(name="task")(lambda text: runs.append(text))
    with app.testing() as test:
        task.using(outbox=session).enqueue("rolled back")
        session.rollback()
        task.using(outbox=session).enqueue("committed")
        session.commit()
        test.drain()
    assert runs == ["committed"]


def test_a_session_without_that_database_is_refused(make_app, engine):
    task = make_app(outbox=engine("shop").connect).task(name="task")(lambda: None)
    session = Session(binds={Shop: engine("one"), Audit: engine("other")})
    with pytest.raises(ValueError, match=r"no worker would find this job.*shop"):
        task.using(outbox=session).enqueue()
    with pytest.raises(ValueError, match="bound to no database"):
        task.using(outbox=Session()).enqueue()


def test_an_async_session_finds_it_too(make_app):
    async def enqueue():
        url = f"postgresql+psycopg://test@/{{}}?host={server.host}"
        engines = [create_async_engine(url.format(name), poolclass=NullPool) for name in names]
        async with AsyncSession(binds={Audit: engines[0], Shop: engines[1]}) as session:
            await task.using(outbox=session).enqueue_async()
            await session.commit()

    with postgres() as server:
        names = server.new_database(), server.new_database()
        app = make_app(outbox=lambda: server.connect(names[1]))
        task = app.task(name="task")(lambda: None)
        with app.testing() as test:
            asyncio.run(enqueue())
            assert test.drain() == 1
