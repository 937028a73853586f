"""A store that cannot be used is refused by name, is left as it was, and shows no password."""

import contextlib
import logging
import os
import shutil
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from jac_bindings.asgi import App
from jac_bindings.models import echo
from jac_bindings.store.database import open_database
from jac_bindings.threads import serve
from jac_proto.errors import StoreError
from tests.databases import PASSWORD, Postgres, Sqlite

FAULTS = {
    "UPDATE jac_schema SET version = 2": "it has the later version 2",
    "DELETE FROM jac_schema": "its version is damaged",
    "DROP TABLE jac_items": "jac_items",
    "DROP TABLE jac_schema": "another program's database|already exists",
}


@pytest.fixture
def file(tmp_path):
    return Sqlite(tmp_path / "store")


@pytest.fixture
def closed_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


def refused(database, why):
    files = getattr(database, "files", dict)
    before = files()
    for make in serve, App:
        with pytest.raises(StoreError, match=why) as caught:
            make(echo, store=database.store)
        assert str(caught.value).startswith(f"the store {database.name} cannot be used: ")
    assert files() == before


def test_workers_that_start_together_create_one_store(database):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(open_database, [database.store] * 6))
    assert database.sql("SELECT * FROM jac_schema") == [(1,)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_later_or_damaged_schema_is_refused(database, fault):
    open_database(database.store)
    database.sql(fault)
    refused(database, FAULTS[fault])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_refused_file_keeps_the_log_that_a_crash_has_left(file, fault, tmp_path):
    open_database(file.store)
    with contextlib.closing(file.connect()) as connection:
        connection.execute(fault)
        for suffix in "", "-wal":
            shutil.copy(file.store + suffix, tmp_path / f"crashed{suffix}")
    refused(Sqlite(tmp_path / "crashed"), FAULTS[fault])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"\n",
        lambda data: b"some notes\n" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:-8192] + b"\xff" * 8192,
    ],
    ids=["one-byte", "text", "cut", "overwritten"],
)
def test_a_damaged_file_is_refused(file, damage):
    open_database(file.store)
    file.path.write_bytes(damage(file.path.read_bytes()))
    refused(file, "not a database|malformed|damaged")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_another_programs_file_is_refused(file, journal):
    file.sql(f"PRAGMA journal_mode = {journal}")
    file.sql("CREATE TABLE fossils (name)")
    refused(file, "another program's database")


def test_a_read_only_file_is_refused(file, monkeypatch):
    open_database(file.store)
    file.path.chmod(0o400)
    if os.access(file.path, os.W_OK):  # Permissions do not bind root.
        monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    refused(file, "read-only")


def test_a_folder_and_a_file_in_a_missing_folder_are_refused(tmp_path):
    for path in tmp_path, tmp_path / "missing" / "store":
        with pytest.raises(StoreError, match=f"the store .*{path.name} cannot be used"):
            open_database(path)
    assert not list(tmp_path.iterdir())


def test_a_files_name_may_look_like_part_of_a_url(tmp_path):
    open_database(path := tmp_path / "恐龙 a%41#b&mode=ro@c")
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_size


def test_a_read_only_postgres_is_refused(cluster):
    database = Postgres(cluster)
    open_database(database.store)
    database.store += "%20-cdefault_transaction_read_only%3Don"
    refused(database, "read-only")


def test_an_unreachable_postgres_is_refused_by_name(cluster, closed_port):
    name = f"postgresql://127.0.0.1:{closed_port}/db"
    with pytest.raises(StoreError, match=f"the store {name} cannot be used: .*refused"):
        open_database(name)


def test_postgres_names_its_missing_extra(monkeypatch, closed_port):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(StoreError, match="the extra `postgres`"):
        open_database(f"postgresql://127.0.0.1:{closed_port}/db")


def test_a_password_may_be_escaped_or_in_the_query_or_the_environment(cluster, monkeypatch):
    url = Postgres(cluster).store
    bare = url.replace(":" + PASSWORD, "")
    escaped = url.replace(PASSWORD, PASSWORD.replace("-", "%2D")).replace("postgresql", "POSTGRES")
    names = {open_database(each).name for each in (escaped, f" {bare}&password={PASSWORD}\n")}
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert (
        names == {open_database(bare).name} == {f"postgresql://127.0.0.1:{cluster.port}/postgres"}
    )


@pytest.mark.parametrize(
    "spelling",
    [
        "postgresql://jac:{password}@{place}/postgres",
        "postgres://jac:{password}@{place}",
        "postgresql://jac:{password}@{place}/postgres?nonsense=1",
        "postgresql://jac:{password}@{place}/postgres?connect_timeout=soon",
        "postgresql://jac@{place}/postgres?password={password}",
        "postgresql://jac@{place}/postgres?sslpassword={password}",
        "postgresql://{place}?password={password}",
        "postgresql://jac@{place}/postgres&password={password}",
        "postgresql://jac@{place}/postgres;Password={password}",
        "postgresql://127.0.0.1:XyzzyPlugh/postgres",
        "postgresql+psycopg://jac:{password}@{place}/postgres",
        "jdbc:postgresql://jac:{password}@{place}/postgres",
        "postgresql:/jac:{password}@{place}/postgres",
        "'postgresql://jac:{password}@{place}/postgres'",
        "jac:{password}@{place}",
        "host=127.0.0.1 password = {password}",
    ],
)
def test_no_error_log_or_file_name_has_the_password_however_it_is_spelled(
    spelling, cluster, tmp_path, monkeypatch, caplog
):
    def loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            looked_up.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "not loopback")
        return getaddrinfo(host, *args, **kwargs)

    looked_up, getaddrinfo = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("PGPORT", str(cluster.port))
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    for odd in ["", *"@/:?#&% '[é"]:
        for password in {f"Xyzzy{odd}Plugh", quote(f"Xyzzy{odd}Plugh", safe="")}:
            store = spelling.format(password=password, place=f"127.0.0.1:{cluster.port}")
            with pytest.raises(StoreError) as caught:
                open_database(store)
            said = "".join(traceback.format_exception(caught.value)) + caplog.text + str(looked_up)
            assert "Xyzzy" not in said and "Plugh" not in said, store
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("store", ["", ":memory:", "sqlite:///store"])
def test_what_is_neither_a_path_nor_a_url_is_refused(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="must be the path of a file"):
        open_database(store)
