"""Connections to SQLite and PostgreSQL, and all that differs between the two.

Work is a function of `Sql`, which runs one statement and returns its rows. It is run again on a new
connection if its own turns out to have been lost, as after a restart of the server. So it must be
harmless to repeat work that has already been committed.
"""

import contextlib
import os
import re
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from jac_proto._support.redaction import Redactor
from jac_proto.errors import StoreError
from jac_proto.limits import Limits

T = TypeVar("T")

_SCHEME = re.compile(r"\s*([a-zA-Z][\w+.-]+)://")
_SETUP_LOCK = 0x6A6163  # Any number will do that no other program on the database uses.


class Sql(Protocol):
    """Runs statements on one connection."""

    def __call__(self, statement: str, /, *values: object) -> list[Any]:
        """Run a statement, in which each `?` stands for one of `values`, and return its rows."""


class Connections(ABC):
    """A pool of connections, each of which one thread uses at a time."""

    name: str
    _errors: tuple[type[Exception], ...]
    _begin: str

    def __init__(self) -> None:
        self._idle: list[Any] = []

    def read(self, work: Callable[[Sql], T]) -> T:
        """Return what `work` gives. Raises StoreError."""
        while True:
            try:
                connection, reused = self._idle.pop(), True
            except IndexError:
                connection, reused = None, False
            try:
                connection = connection or self._connect()
                result = work(partial(self._execute, connection))
            except BaseException as error:
                # Closing rolls back, and leaves no doubt about the state of the connection.
                lost = reused and getattr(connection, "broken", False)
                if connection:
                    connection.close()
                if not isinstance(error, self._errors):
                    raise
                if not lost:
                    raise StoreError(self._explain(error)) from None
            else:
                self._idle.append(connection)
                return result

    def write(self, work: Callable[[Sql], T]) -> T:
        """Do `work` as one transaction, which is durable once this returns. Raises StoreError."""

        def transaction(sql: Sql) -> T:
            sql(self._begin)
            result = work(sql)
            sql("COMMIT")
            return result

        return self.read(transaction)

    def close(self) -> None:
        """Close the connections that are not in use."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def scrub(self) -> None:  # noqa: B027
        """Remove what has just been deleted from the disk too, where that is up to us."""

    @abstractmethod
    def prepare(self, set_up: Callable[[Sql], None]) -> None:
        """Check the database, and do `set_up` while no other worker does. Raises StoreError."""

    @abstractmethod
    def has_schema(self, sql: Sql) -> bool:
        """Return whether our tables are there."""

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _execute(self, connection: Any, statement: str, *values: object) -> list[Any]: ...

    def _explain(self, error: BaseException) -> str:
        return str(error)


class _Sqlite(Connections):
    _errors = sqlite3.Error, OSError
    _begin = "BEGIN IMMEDIATE"

    def __init__(self, path: str, limits: Limits) -> None:
        super().__init__()
        self.name = os.path.abspath(path)
        self._timeout = limits.store_timeout
        self._writing = threading.Lock()  # SQLite's own wait for a lock is a slow poll.

    def write(self, work: Callable[[Sql], T]) -> T:
        with self._writing:
            return super().write(work)

    def scrub(self) -> None:
        # The write-ahead log still has the old pages. If a reader is in the way, the log is
        # overwritten soon enough.
        with self._writing, contextlib.suppress(StoreError):
            self.read(lambda sql: sql("PRAGMA wal_checkpoint(TRUNCATE)"))

    def prepare(self, set_up: Callable[[Sql], None]) -> None:
        try:  # SQLite gives its other files the same permissions.
            os.close(os.open(self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            pass
        except OSError as error:
            raise StoreError(error.strerror) from None
        if (verdict := self.read(lambda sql: sql("PRAGMA quick_check(1)"))[0][0]) != "ok":
            raise StoreError(f"it is damaged: {' '.join(verdict.split())}")
        if not os.access(self.name, os.W_OK):
            raise StoreError("it is read-only")
        self.write(set_up)
        # This comes last, because it changes the file. It does not wait for other workers.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self.read(lambda sql: sql("PRAGMA journal_mode = WAL"))
                return
            except StoreError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def has_schema(self, sql: Sql) -> bool:
        tables = sql("SELECT name FROM sqlite_master WHERE type = 'table'")
        if tables and ("jac_schema",) not in tables:
            raise StoreError("it is another program's database")
        return bool(tables)

    def _connect(self) -> sqlite3.Connection:
        os.stat(self.name)  # SQLite would create a file that has gone, and let everyone read it.
        connection = sqlite3.connect(
            self.name, self._timeout, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA secure_delete = ON")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _execute(self, connection: Any, statement: str, *values: object) -> list[Any]:
        rows: list[Any] = connection.execute(statement, values).fetchall()
        return rows


class _Postgres(Connections):
    _begin = "BEGIN ISOLATION LEVEL READ COMMITTED"

    def __init__(self, url: str, limits: Limits) -> None:
        super().__init__()
        self._redactor = Redactor()
        try:
            import psycopg
            from psycopg.conninfo import conninfo_to_dict
        except ImportError:
            text = "it needs the extra `postgres`: pip install 'psycopg[binary]'"
            raise StoreError(f"the PostgreSQL store cannot be used: {text}") from None
        self._psycopg = psycopg
        self._errors = (psycopg.Error,)
        try:
            given: dict[str, Any] = dict(conninfo_to_dict(url))
        except (psycopg.Error, UnicodeError):
            given = {"host": "@"}
        # libpq would take part of such a password for the host or the database, and quote it.
        if any("@" in str(given.get(name, "")) for name in ("host", "port", "dbname")):
            text = "its URL is malformed; write each special character of the password as %XX"
            raise StoreError(f"the PostgreSQL store cannot be used: {text}")
        place = ":".join(str(given[name]) for name in ("host", "port") if name in given)
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"
        for name in ("password", "sslpassword"):
            self._redactor.add(given.get(name))
        seconds = max(2, round(limits.store_timeout))
        # Without these, a server that has vanished would keep a thread for many minutes.
        timeouts = {"connect_timeout": seconds, "keepalives_idle": seconds}
        self._settings: dict[str, Any] = timeouts | {"tcp_user_timeout": 2000 * seconds} | given

    def prepare(self, set_up: Callable[[Sql], None]) -> None:
        def locked(sql: Sql) -> None:
            sql("SELECT pg_advisory_xact_lock(?)", _SETUP_LOCK)
            set_up(sql)

        self.write(locked)

    def has_schema(self, sql: Sql) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(sql(query, "jac_schema"))

    def _connect(self) -> Any:
        return self._psycopg.connect(autocommit=True, **self._settings)

    def _execute(self, connection: Any, statement: str, *values: object) -> list[Any]:
        cursor = connection.execute(statement.replace("?", "%s"), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def _explain(self, error: BaseException) -> str:
        # The lines after the first may quote the values of a row.
        return self._redactor.hide(str(error), "[password]").strip().partition("\n")[0]


def connections_for(store: str | os.PathLike[str], limits: Limits) -> Connections:
    """Return the pool for a path or a URL. Raises StoreError, which quotes no password."""
    text = os.fspath(store)
    if (scheme := _SCHEME.match(text)) and scheme[1].lower() in ("postgresql", "postgres"):
        return _Postgres("postgresql://" + text[scheme.end() :].strip(), limits)
    if scheme or not text or "password=" in text:
        raise StoreError("a store must be the path of a file, a postgresql:// URL or `memory`")
    return _Sqlite(text, limits)
