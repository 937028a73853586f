"""The stores that outlive a server, and ways to reach into them as another program would."""

import contextlib
import glob
import importlib.util
import os
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "tri-lobite-9Zq"
TABLES = ("jac_responses", "jac_items", "jac_runs", "jac_events")


class Cluster:
    """A PostgreSQL server on loopback, in a temporary folder. Without one, the test skips."""

    def __enter__(self):
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        initdb = shutil.which("initdb", path=os.pathsep.join([*debian, os.environ["PATH"]]))
        if not (initdb and importlib.util.find_spec("psycopg") and os.name == "posix"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("no PostgreSQL or no psycopg")
        self._programs = Path(initdb).resolve().parent
        self._folder = folder = Path(tempfile.mkdtemp(prefix="jac-postgres-"))
        self._options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            self._options["user"] = "nobody"
        (folder / "password").write_text(PASSWORD)
        (folder / "password").chmod(0o644)
        words = "-D data -U jac -A password --pwfile password -E UTF8 --locale C --no-sync"
        subprocess.run([initdb, *words.split()], check=True, **self._options)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://jac:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._start()
        return self

    def __exit__(self, *error):
        self._stop()
        shutil.rmtree(self._folder)

    @contextlib.contextmanager
    def stopped(self):
        self._stop()
        try:
            yield
        finally:
            self._start()

    def _start(self):
        import psycopg

        words = f"-D data -h 127.0.0.1 -p {self.port} -F -c unix_socket_directories="
        command = [self._programs / "postgres", *words.split(), "-c", "log_min_messages=panic"]
        self._process = subprocess.Popen(command, **self._options)
        while True:
            assert self._process.poll() is None, "PostgreSQL did not start"
            with contextlib.suppress(psycopg.OperationalError):
                return psycopg.connect(self.url).close()
            time.sleep(0.02)

    def _stop(self):
        self._process.send_signal(signal.SIGINT)  # This does not wait for clients to leave.
        self._process.wait(60)


class _Database:
    store: str
    """The value for the option `store`."""

    def sql(self, statement):
        with contextlib.closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def rows(self):
        """Every row that is about a response."""
        return [row for table in TABLES for row in self.sql(f"SELECT * FROM {table}")]

    @contextlib.contextmanager
    def locked(self):
        """Keeps every writer waiting."""
        with contextlib.closing(self.connect()) as connection:
            connection.execute(self._LOCK)
            yield

    @contextlib.contextmanager
    def broken(self):
        """Makes every use of a response fail at once."""
        self.sql("ALTER TABLE jac_responses RENAME TO elsewhere")
        yield
        self.sql("ALTER TABLE elsewhere RENAME TO jac_responses")


class Sqlite(_Database):
    _LOCK = "BEGIN IMMEDIATE"

    def __init__(self, path):
        self.path = path
        self.store = self.name = str(path)

    def connect(self):
        return sqlite3.connect(self.path, timeout=20, isolation_level=None)

    def files(self):
        """The bytes of the file and of its log. The index in `-shm` holds no data."""
        paths = self.path.parent.glob(self.path.name + "*")
        return {path.name: path.read_bytes() for path in paths if not path.name.endswith("-shm")}

    def holds(self, text):
        return any(text.encode() in data for data in self.files().values())


class Postgres(_Database):
    """A schema of its own, which is far quicker to make than a database."""

    _LOCK = "BEGIN; LOCK jac_users IN EXCLUSIVE MODE"

    def __init__(self, cluster):
        schema = "test_" + secrets.token_hex(6)
        self.store = f"{cluster.url}?options=-csearch_path%3D{schema}"
        self.name = f"postgresql://127.0.0.1:{cluster.port}/postgres"
        self.sql(f"CREATE SCHEMA {schema}")

    def connect(self):
        import psycopg

        return psycopg.connect(self.store, autocommit=True)

    def holds(self, text):
        return text in repr(self.rows())
