"""Connections to SQLite and PostgreSQL, and all that differs between the two.

Work is a function of `Sql`, which runs one statement and returns its rows. It is run again on a new
connection if its own turns out to have been lost, as after a restart of the server, or if it has
lost a deadlock. So it must be harmless to repeat work that has already been committed.
"""

import contextlib
import math
import os
import re
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from jac_proto._support.redaction import Redactor
from jac_proto.errors import StoreError
from jac_proto.limits import Limits

T = TypeVar("T")

_POSTGRES = re.compile(r"\s*postgres(?:ql)?://(.*?)\s*", re.IGNORECASE | re.DOTALL)
# A mistyped URL must not be taken for a path, since a path is logged and becomes a file's name.
_NOT_A_PATH = re.compile(r"^$|^:memory:$|://|^\W*postgres(ql)?:|^[^/\\]{2,}:.*@|password\s*=", re.I)
_SCRUB_WAIT = 100  # Milliseconds for which a checkpoint waits for readers. Writers wait meanwhile.
_LONGEST_WAIT = 3600.0  # Both databases count their timeouts in small integers.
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
                again = self._may_repeat(connection, reused, error)
                if connection:
                    connection.close()
                if not isinstance(error, self._errors):
                    raise
                if not again:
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
    def prepare(self, check: Callable[[Sql], None], set_up: Callable[[Sql], None]) -> None:
        """Do `set_up` while no other worker does. Raises StoreError, and then changes nothing.

        `check` only reads, and comes first where merely opening for writing could change a file.
        """

    @abstractmethod
    def has_schema(self, sql: Sql) -> bool:
        """Return whether our tables are there."""

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _execute(self, connection: Any, statement: str, *values: object) -> list[Any]: ...

    def _may_repeat(self, connection: Any, reused: bool, error: BaseException) -> bool:
        return False

    def _explain(self, error: BaseException) -> str:
        return getattr(error, "strerror", None) or str(error)


class _Sqlite(Connections):
    _errors = sqlite3.Error, OSError
    _begin = "BEGIN IMMEDIATE"

    def __init__(self, path: str, limits: Limits) -> None:
        super().__init__()
        self.name = os.path.abspath(path)
        self._timeout = min(limits.store_timeout, _LONGEST_WAIT)
        self._writing = threading.Lock()  # SQLite's own wait for a lock is a slow poll.
        self._mode = "rw"  # SQLite would create a file that has gone, and let everyone read it.
        self._file: os.stat_result | None = None

    def write(self, work: Callable[[Sql], T]) -> T:
        def checked(sql: Sql) -> T:
            # SQLite would go on writing to a file that no other worker can open any more.
            if self._file and not os.path.samestat(self._file, os.stat(self.name)):
                raise StoreError("its file has been replaced")
            return work(sql)

        with self._turn_to_write():
            return super().write(checked)

    def scrub(self) -> None:
        # The file and the write-ahead log still have the old pages. If a reader is in the way, the
        # next sweep tries again.
        def checkpoint(sql: Sql) -> None:
            sql(f"PRAGMA busy_timeout = {_SCRUB_WAIT}")
            sql("PRAGMA wal_checkpoint(TRUNCATE)")
            sql(f"PRAGMA busy_timeout = {round(1000 * self._timeout)}")

        with contextlib.suppress(StoreError), self._turn_to_write():
            self.read(checkpoint)

    def prepare(self, check: Callable[[Sql], None], set_up: Callable[[Sql], None]) -> None:
        def examine(sql: Sql) -> None:
            check(sql)
            if (verdict := sql("PRAGMA quick_check(1)")[0][0]) != "ok":
                raise StoreError(f"it is damaged: {' '.join(verdict.split())}")

        try:
            with contextlib.suppress(FileExistsError):  # SQLite's other files get this mode too.
                os.close(os.open(self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            self._file = os.stat(self.name)
        except OSError as error:
            raise StoreError(error.strerror) from None
        if not os.access(self.name, os.R_OK | os.W_OK):
            raise StoreError("it is read-only, or belongs to another account")
        if self._file.st_size == 1:  # SQLite takes such a file to be empty, and overwrites it.
            raise StoreError("file is not a database")
        # Closing a connection that may write moves a crashed server's log into the file. One that
        # may not write leaves a new log behind if there was none.
        self._mode = "ro" if os.path.exists(os.path.realpath(self.name) + "-wal") else "rw"
        self.read(examine)
        self.close()
        self._mode = "rw"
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

    @contextlib.contextmanager
    def _turn_to_write(self) -> Iterator[None]:
        if not self._writing.acquire(timeout=self._timeout):
            raise StoreError("database is locked")
        try:
            yield
        finally:
            self._writing.release()

    def _connect(self) -> sqlite3.Connection:
        uri = f"file:{quote(os.fsencode(self.name), safe='')}?mode={self._mode}"
        connection = sqlite3.connect(
            uri, timeout=self._timeout, isolation_level=None, check_same_thread=False, uri=True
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
        self._errors = psycopg.Error, UnicodeError
        try:
            given: dict[str, Any] | None = dict(conninfo_to_dict(url))
        except self._errors:
            given = None
        if given is None or _misplaces_password(given):
            text = "its URL is malformed; write each special character of the password as %XX"
            raise StoreError(f"the PostgreSQL store cannot be used: {text}")
        place = ":".join(str(given[name]) for name in ("host", "port") if name in given)
        self.name = f"postgresql://{place}/{given.get('dbname', '')}"
        for name in ("password", "sslpassword"):
            self._redactor.add(given.get(name))
        self._timeout = min(limits.store_timeout, _LONGEST_WAIT)
        seconds = max(2, round(self._timeout))
        # Without these, a server that has vanished would keep a thread for many minutes.
        timeouts = {"connect_timeout": seconds, "keepalives_idle": seconds}
        timeouts["tcp_user_timeout"] = 2000 * seconds
        self._settings: dict[str, Any] = timeouts | given | {"client_encoding": "UTF8"}

    def prepare(self, check: Callable[[Sql], None], set_up: Callable[[Sql], None]) -> None:
        def locked(sql: Sql) -> None:
            sql("SELECT pg_advisory_xact_lock(?)", _SETUP_LOCK)
            set_up(sql)

        self.write(locked)

    def has_schema(self, sql: Sql) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(sql(query, "jac_schema"))

    def _connect(self) -> Any:
        # A worker that freezes or vanishes inside a transaction holds its user's lock. These keep
        # it from holding that for hours, and the other workers' threads from waiting as long.
        timeouts = """SELECT set_config('lock_timeout', ?, false),
            set_config('idle_in_transaction_session_timeout', ?, false)"""
        connection = self._psycopg.connect(autocommit=True, **self._settings)
        try:
            waits = self._timeout, max(2.0, self._timeout)
            self._execute(connection, timeouts, *[str(math.ceil(1000 * wait)) for wait in waits])
        except BaseException:
            connection.close()
            raise
        return connection

    def _execute(self, connection: Any, statement: str, *values: object) -> list[Any]:
        cursor = connection.execute(statement.replace("?", "%s"), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def _may_repeat(self, connection: Any, reused: bool, error: BaseException) -> bool:
        deadlock = isinstance(error, self._psycopg.errors.DeadlockDetected)
        return deadlock or (reused and connection.broken)

    def _explain(self, error: BaseException) -> str:
        # The lines after the first may quote the values of a row.
        return self._redactor.hide(str(error), "[password]").strip().partition("\n")[0]


def connections_for(store: str | os.PathLike[str], limits: Limits) -> Connections:
    """Return the pool for a path or a URL. Raises StoreError, which quotes no password."""
    text = os.fspath(store)
    if url := _POSTGRES.fullmatch(text):
        return _Postgres("postgresql://" + url[1], limits)
    if _NOT_A_PATH.search(text):
        raise StoreError("a store must be the path of a file, a postgresql:// URL or `memory`")
    return _Sqlite(text, limits)


def _misplaces_password(given: dict[str, Any]) -> bool:
    """Return whether libpq has taken part of a password for something that errors quote."""
    host, port, name, user, password = (
        str(given.get(key, "")) for key in ("host", "port", "dbname", "user", "password")
    )
    return bool(
        "@" in host + name
        or re.search("[^0-9,]", port)
        or "password=" in (host + name + user + password).lower()
    )
