"""One way to run SQL on each library's connections. None is imported: the caller has done that."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from stowq._errors import Unsupported
from stowq._os.fork import load


class Statement(NamedTuple):
    sql: str
    """With a "?" for each parameter, and for nothing else."""
    parameters: Sequence[object] = ()


class Database(NamedTuple):
    """What tells one database from another."""

    dialect: str
    name: str
    """For SQLite, the path of its file."""
    server: tuple[str | None, int | None] | None = None
    """The host and port, if they are known."""


class Driver:
    """A DB-API connection, from sqlite3 or psycopg."""

    def __init__(self, connection: Any, dialect: str, placeholder: str = "%s") -> None:
        if dialect not in ("sqlite", "postgresql"):
            raise Unsupported(f"the outbox works on SQLite and PostgreSQL, not on {dialect}")
        self.dialect = dialect
        self._connection = connection
        self._placeholder = placeholder
        self._routing: dict[str, Any] = {}

    def execute(self, statement: Statement) -> list[tuple[Any, ...]]:
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(*self._adapted(statement))
            rows = cursor.fetchall() if cursor.description else []
        return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]

    async def execute_async(self, statement: Statement) -> None:
        # A blocking connection may belong to its thread, and its owner has put it on the loop.
        self.execute(statement)

    def commit(self) -> None:
        self._connection.commit()

    def close(self) -> None:
        self._connection.close()

    def database(self) -> Database:
        if self.dialect == "sqlite":
            file = self.execute(Statement("PRAGMA database_list"))[0][2]
            return Database(self.dialect, os.path.realpath(file))
        return Database(self.dialect, self.execute(Statement("SELECT current_database()"))[0][0])

    def _adapted(self, statement: Statement) -> tuple[str, tuple[object, ...]]:
        return statement.sql.replace("?", self._placeholder), tuple(statement.parameters)


class _Awaiting(Driver):
    """psycopg's AsyncConnection, or aiosqlite's."""

    def execute(self, statement: Statement) -> list[tuple[Any, ...]]:
        raise TypeError(
            "this connection is an async one: use it with `await enqueue_async(...)`, and give "
            "Tasks(outbox=...) a function that opens a blocking one"
        )

    async def execute_async(self, statement: Statement) -> None:
        await self._connection.execute(*self._adapted(statement), **self._routing)

    def close(self) -> None:
        """Only its own loop can."""


class _SQLAlchemy(Driver):
    """A Connection, or a Session with the `bind` that it is to use."""

    def __init__(self, connection: Any, bind: Any = None) -> None:
        self._bind = connection if bind is None else bind
        super().__init__(connection, self._bind.dialect.name)
        self._routing = {} if bind is None else {"bind_arguments": {"bind": bind}}

    def database(self) -> Database:
        return _database_at(self._bind)

    def _adapted(self, statement: Statement) -> Any:
        head, *parts = statement.sql.split("?")
        sql = head + "".join(f":p{number}{part}" for number, part in enumerate(parts))
        parameters = {f"p{number}": value for number, value in enumerate(statement.parameters)}
        return load("sqlalchemy").text(sql), parameters

    def execute(self, statement: Statement) -> list[tuple[Any, ...]]:
        result = self._connection.execute(*self._adapted(statement), **self._routing)
        return list(map(tuple, result)) if result.returns_rows else []


class _AwaitingSQLAlchemy(_Awaiting, _SQLAlchemy):
    """An AsyncConnection, or an AsyncSession."""


class _Django(Driver):
    async def execute_async(self, statement: Statement) -> None:
        await load("asgiref.sync").sync_to_async(self.execute)(statement)

    def commit(self) -> None:
        if not self._connection.in_atomic_block:
            self._connection.commit()

    def close(self) -> None:
        if not self._connection.in_atomic_block:
            self._connection.close()


def driver_for(connection: Any, wanted: Callable[[], Database] | None = None) -> Driver:
    """`wanted` is asked only about a session that is bound to several databases."""
    for kind in type(connection).mro():
        match kind.__module__.partition(".")[0], kind.__name__:
            case "sqlite3" | "psycopg" | "psycopg2", "Cursor" | "AsyncCursor" | "cursor":
                return driver_for(connection.connection)
            case "sqlite3", "Connection":
                return Driver(connection, "sqlite", "?")
            case "aiosqlite", "Connection":
                return _Awaiting(connection, "sqlite", "?")
            case ("psycopg", "Connection") | ("psycopg2", "connection"):
                return Driver(connection, "postgresql")
            case "psycopg", "AsyncConnection":
                return _Awaiting(connection, "postgresql")
            case "sqlalchemy", "Connection":
                return _SQLAlchemy(connection)
            case "sqlalchemy", "Session" | "scoped_session":
                return _SQLAlchemy(connection, _bind_of(connection, wanted))
            case "sqlalchemy", "AsyncConnection":
                return _AwaitingSQLAlchemy(connection)
            case "sqlalchemy", "AsyncSession" | "async_scoped_session":
                return _AwaitingSQLAlchemy(connection, _bind_of(connection, wanted))
            case "django", "BaseDatabaseWrapper" | "ConnectionProxy":
                return _Django(connection, connection.vendor)
    raise TypeError(
        "the outbox needs the connection or session that holds the transaction, from sqlite3, "
        f"psycopg, SQLAlchemy or Django, not {type(connection).__name__}"
    )


def database_of(connect: Callable[[], Any]) -> Database:
    """The database that `connect` opens connections to."""
    owner = getattr(connect, "__self__", None)
    if hasattr(owner, "dialect") and hasattr(owner, "engine"):  # `engine.connect`
        return _database_at(owner)
    with closing(driver_for(connect())) as driver:
        return driver.database()


def _bind_of(session: Any, wanted: Callable[[], Database] | None) -> Any:
    """The engine or connection of a session's in whose database the workers look."""
    session = session() if callable(session) else session  # a scoped one
    session = getattr(session, "sync_session", session)
    # The attribute is public from SQLAlchemy 2.1 on.
    mapped = session.binds if hasattr(session, "binds") else session._Session__binds
    binds = list(mapped.values())
    try:
        binds.insert(0, session.get_bind())
    except load("sqlalchemy.exc").UnboundExecutionError:
        if not binds:
            raise ValueError("the session given for the outbox is bound to no database") from None
    if len(set(binds)) == 1:
        return binds[0]
    if wanted is None:
        raise ValueError(
            "Tasks(outbox=...) gives a session with several databases: give it the one that is to "
            "hold the outbox, as engine.connect"
        )
    target, found = wanted(), [(_database_at(bind), bind) for bind in binds]
    alike = [(database, bind) for database, bind in found if database[:2] == target[:2]]
    # One server can have several spellings, so it only decides between databases of one name.
    if len({database for database, _ in alike}) > 1:
        alike = [(database, bind) for database, bind in alike if database == target]
    if not alike:
        raise ValueError(
            f"no worker would find this job: workers look in the database {target.name!r}, which "
            "cannot be told among the session's. Give Tasks(outbox=...) the `connect` of one of "
            "its engines, or pass outbox=session.connection(bind_arguments={'bind': engine})"
        )
    return alike[0][1]


def _database_at(bind: Any) -> Database:
    url, dialect = bind.engine.url, bind.dialect.name
    if dialect == "sqlite":
        return Database(dialect, os.path.realpath(url.database or ""))
    server = url.host or url.query.get("host"), url.port
    return Database(dialect, url.database or url.username or "", server)
