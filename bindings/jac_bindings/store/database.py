"""Keeps responses in SQLite or PostgreSQL. The SQL is the same for both.

A response is one row of `jac_responses`, which names its parent. Deleting a response, or its
expiry, only clears its `fields` while another response continues it. A row that has neither fields
nor children is removed, and so are its ancestors for as long as the same holds for them.

The invariant is that every parent exists, and that `jac_users.size` is the sum of a user's rows.
Each transaction that could break it first writes to that user's row of `jac_users`. That makes the
workers take turns for one user, and for nobody else.

A background response also has a row in `jac_runs` and its events in `jac_events`, until it ends.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from jac_bindings.store.connections import Connections, Sql, connections_for
from jac_proto.errors import StoreError
from jac_proto.limits import DEFAULT_LIMITS, KIB, Limits
from jac_proto.responses.server.database import Row, Stop, Unfinished
from jac_proto.responses.server.event_log import Batch

__all__ = ["SqlDatabase", "open_database"]

VERSION = 1
_TABLES = (
    "jac_schema (version INTEGER NOT NULL)",
    "jac_users (owner TEXT PRIMARY KEY, size BIGINT NOT NULL)",
    """jac_responses (id TEXT PRIMARY KEY, owner TEXT NOT NULL, parent TEXT, size BIGINT NOT NULL,
        expires DOUBLE PRECISION, fields BYTEA, content BYTEA)""",
    "jac_items (key TEXT PRIMARY KEY, response TEXT NOT NULL)",
    "jac_runs (id TEXT PRIMARY KEY, lease DOUBLE PRECISION NOT NULL, cancelled INTEGER NOT NULL)",
    """jac_events (response TEXT, past BIGINT, start BIGINT NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (response, past))""",
)
_INDEXES = (
    "jac_responses_by_parent ON jac_responses (parent)",
    "jac_responses_by_age ON jac_responses (owner, expires)",
    "jac_items_by_response ON jac_items (response)",
)
_ANCESTORS = """
    WITH RECURSIVE chain (id, parent, depth) AS (
        SELECT id, parent, 1 FROM jac_responses WHERE id = ?
        UNION ALL
        SELECT r.id, r.parent, depth + 1 FROM jac_responses r JOIN chain ON r.id = chain.parent
        WHERE depth < ?)
    SELECT r.id, r.parent, r.fields, r.content FROM chain JOIN jac_responses r ON r.id = chain.id
    ORDER BY depth"""
_OLDEST_LEAF = """
    SELECT id FROM jac_responses r WHERE owner = ? AND expires IS NOT NULL AND id != ?
    AND NOT EXISTS (SELECT 1 FROM jac_responses WHERE parent = r.id)
    AND NOT EXISTS (SELECT 1 FROM jac_runs WHERE id = r.id AND lease > ?)
    ORDER BY expires LIMIT 1"""
_EXPIRED = "SELECT id FROM jac_responses WHERE owner = ? AND expires <= ? ORDER BY expires LIMIT ?"
_FETCHABLE = "id = ? AND owner = ? AND expires > ?"  # A row without fields has no `expires`.
_ROW_SIZE = KIB // 2  # Roughly the bytes of a row's other columns, and of its index entries.
_MOST_AT_ONCE = 200


class _DoesNotFit(Exception):
    """Rolls a transaction back."""


class SqlDatabase:
    """The `Database` of a Responses server. `open_database` makes it. Any thread may use it.

    A `Site` makes most of the calls. Its owner calls `sweep` now and then, and `close` at the end.
    """

    def __init__(self, connections: Connections, limits: Limits) -> None:
        self.name = connections.name
        """The file's path, or the server's URL without its password."""
        self._connections = connections
        self._lifetime = limits.database_lifetime
        self._most = limits.max_user_database_size

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._connections.close()

    def find(
        self, user: str, response_id: str, is_known: Callable[[str], bool], now: float
    ) -> list[Row]:
        """Return the row `response_id` of `user` at `now`, and ancestors until one `is_known`."""

        def read(sql: Sql) -> list[Row]:
            content = "NULL" if (known := is_known(response_id)) else "content"
            query = f"SELECT id, parent, fields, {content} FROM jac_responses WHERE {_FETCHABLE}"
            rows, depth = [Row(*row) for row in sql(query, response_id, _owner(user), now)], 1
            while rows and not known and (parent := rows[-1].parent) and not is_known(parent):
                if not (found := sql(_ANCESTORS, parent, depth)):
                    return []  # The whole chain has just been deleted.
                rows += map(Row._make, found)
                depth = min(4 * depth, _MOST_AT_ONCE)
            return rows

        return self._connections.read(read)

    def find_items(self, user: str, item_ids: Collection[str], now: float) -> dict[str, str]:
        """Return the response of `user` that holds each of `item_ids`, as of `now`."""
        ids = {_item_key(user, item_id): item_id for item_id in item_ids}
        query = """SELECT key, id FROM jac_items JOIN jac_responses ON id = response
            WHERE expires > ? AND key IN ({})"""

        def read(sql: Sql) -> dict[str, str]:
            return {ids[key]: found for key, found in _for_each(sql, query, list(ids), now)}

        return self._connections.read(read)

    def keep(
        self,
        user: str,
        row: Row,
        item_ids: Collection[str],
        ancestor: Callable[[str], Row],
        background: bool,
        now: float,
    ) -> bool:
        """Store the `row` of `user` at `now`, with its `item_ids` and each missing `ancestor`.

        With `background`, it takes the place of its run.
        """
        owner = _owner(user)

        def write(sql: Sql) -> bool:
            _grow(sql, owner, _size(row))
            ((size, exists, unfinished, has_parent),) = sql(
                """SELECT u.size, r.id IS NOT NULL, r.content IS NULL,
                    EXISTS (SELECT 1 FROM jac_responses WHERE id = ?)
                FROM jac_users u LEFT JOIN jac_responses r ON r.id = ? WHERE u.owner = ?""",
                row.parent, row.id, owner,
            )  # fmt: skip
            if exists and not unfinished:  # The first try was committed, and its answer was lost.
                _grow(sql, owner, -_size(row))
                return True
            if background:
                size -= self._end_run(sql, owner, row.id)
            self._insert(sql, owner, row, now)
            for item_id in item_ids:
                sql(
                    """INSERT INTO jac_items VALUES (?, ?)
                    ON CONFLICT (key) DO UPDATE SET response = excluded.response""",
                    _item_key(user, item_id), row.id,
                )  # fmt: skip
            missing = None if has_parent else row.parent
            while missing and not sql("SELECT 1 FROM jac_responses WHERE id = ?", missing):
                self._insert(sql, owner, older := ancestor(missing), now)
                _grow(sql, owner, _size(older))
                size, missing = size + _size(older), older.parent
            self._make_room(sql, owner, size, row.id, now)
            return True

        try:
            return self._connections.write(write)
        except _DoesNotFit:
            return False

    def delete(self, user: str, response_id: str, now: float) -> bool:
        """Delete the response `response_id` of `user`, if there is one at `now`."""
        owner = _owner(user)

        def write(sql: Sql) -> bool:
            _grow(sql, owner, 0)
            found = sql(f"SELECT 1 FROM jac_responses WHERE {_FETCHABLE}", response_id, owner, now)
            if found:
                _forget(sql, owner, response_id)
            return bool(found)

        if deleted := self._connections.write(write):
            self._connections.scrub()
        return deleted

    def sweep(self, now: float) -> bool:
        """Delete some of the responses that have expired by `now`. Return False if none had."""
        query = """SELECT owner FROM jac_users u WHERE EXISTS
            (SELECT 1 FROM jac_responses WHERE owner = u.owner AND expires <= ?) LIMIT 1"""

        if not (found := self._connections.read(lambda sql: sql(query, now))):
            self._connections.scrub()
            return False
        ((owner,),) = found

        def write(sql: Sql) -> None:
            _grow(sql, owner, 0)
            for (response_id,) in sql(_EXPIRED, owner, now, _MOST_AT_ONCE):
                _forget(sql, owner, response_id)

        self._connections.write(write)
        return True

    # Background responses

    def begin(self, user: str, response_id: str, fields: bytes, lease: float, now: float) -> None:
        """Store the `fields` of the run `response_id` of `user` at `now`, with its `lease`."""
        owner, row = _owner(user), Row(response_id, None, fields, None)

        def write(sql: Sql) -> None:
            _grow(sql, owner, 0)
            if not sql("SELECT 1 FROM jac_runs WHERE id = ?", response_id):
                _grow(sql, owner, _size(row))
                self._insert(sql, owner, row, now)
                sql("INSERT INTO jac_runs VALUES (?, ?, 0)", response_id, lease)
                ((size,),) = sql("SELECT size FROM jac_users WHERE owner = ?", owner)
                self._make_room(sql, owner, size, response_id, now)

        try:
            self._connections.write(write)
        except _DoesNotFit:
            raise StoreError("the user's running responses fill max_user_database_size") from None

    def renew(
        self, news: Mapping[str, Sequence[Batch]], ids: Collection[str], lease: float
    ) -> dict[str, Stop]:
        """Append the `news`, renew those runs to `lease`, and say which of `ids` must stop."""
        query = "SELECT id, lease, cancelled FROM jac_runs WHERE id IN ({})"

        def flags(sql: Sql) -> dict[str, Stop]:
            stops: dict[str, Stop] = dict.fromkeys(ids, "deleted")
            for run, until, cancelled in _for_each(sql, query, list(ids)):
                if cancelled or not until:
                    stops[run] = "cancelled" if until else "lapsed"
                else:
                    del stops[run]
            return stops

        def write(sql: Sql) -> dict[str, Stop]:
            for run in news:  # This locks the rows, so the flags below stay true until the commit.
                sql("UPDATE jac_runs SET lease = ? WHERE id = ? AND lease > 0", lease, run)
            stops = flags(sql)
            for run in news.keys() - stops.keys():
                for first, end, data in news[run]:
                    insert = "INSERT INTO jac_events VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
                    sql(insert, run, end, first, data)
            return stops

        return self._connections.write(write) if news else self._connections.read(flags)

    def follow(
        self, user: str, response_id: str, first: int | None, now: float
    ) -> Unfinished | None:
        """Return the run `response_id` of `user` at `now`, with some events from number `first`."""

        def read(sql: Sql) -> tuple[bytes, float, list[Batch]] | None:
            found = sql(
                "SELECT fields, lease FROM jac_responses JOIN jac_runs USING (id)"
                f" WHERE {_FETCHABLE}",
                response_id, _owner(user), now,
            )  # fmt: skip
            query = """SELECT start, past, data FROM jac_events WHERE response = ? AND past > ?
                ORDER BY past LIMIT 16"""
            batches = [] if first is None else sql(query, response_id, first)
            return (found[0][0], found[0][1], list(map(Batch._make, batches))) if found else None

        if (found := self._connections.read(read)) and 0 < found[1] < now:
            revoke = "UPDATE jac_runs SET lease = 0 WHERE id = ? AND lease < ?"
            self._connections.write(lambda sql: sql(revoke, response_id, now))
            found = self._connections.read(read)
        return found and Unfinished(found[0], found[1] > 0, found[2])

    def cancel(self, user: str, response_id: str) -> None:
        """Set the cancel flag of the run `response_id`, if it belongs to `user`."""
        update = """UPDATE jac_runs SET cancelled = 1
            WHERE id IN (SELECT id FROM jac_responses WHERE id = ? AND owner = ?)"""
        self._connections.write(lambda sql: sql(update, response_id, _owner(user)))

    # Parts of transactions

    def _insert(self, sql: Sql, owner: str, row: Row, now: float) -> None:
        expires = None if row.fields is None else now + self._lifetime
        values = row.id, owner, row.parent, _size(row), expires, row.fields, row.content
        sql("INSERT INTO jac_responses VALUES (?, ?, ?, ?, ?, ?, ?)", *values)

    def _end_run(self, sql: Sql, owner: str, response_id: str) -> int:
        """Remove a run's rows, and return the bytes freed. It must still have its lease."""
        sql("UPDATE jac_runs SET lease = lease WHERE id = ?", response_id)  # This locks the row.
        if not sql("SELECT 1 FROM jac_runs WHERE id = ? AND lease > 0", response_id):
            raise _DoesNotFit
        return _forget(sql, owner, response_id)

    def _make_room(self, sql: Sql, owner: str, size: int, newest: str, now: float) -> None:
        """Delete the conversations that were continued longest ago, until `size` fits."""
        while size > self._most:
            if not (oldest := sql(_OLDEST_LEAF, owner, newest, now)):
                raise _DoesNotFit
            size -= _forget(sql, owner, oldest[0][0])


def open_database(store: str | os.PathLike[str], limits: Limits = DEFAULT_LIMITS) -> SqlDatabase:
    """Open a store of responses for a `Site`, and create it if it is new. This blocks.

    Args:
        store: The path of a SQLite file, or a `postgresql://` URL.
        limits: Its `database_lifetime` and `max_user_database_size` apply.

    Raises:
        StoreError: It cannot be opened, is damaged, or has a later version. It is left as it was.
    """
    connections = connections_for(store, limits)

    def check(sql: Sql) -> None:
        if connections.has_schema(sql):
            _check_schema(sql)

    def set_up(sql: Sql) -> None:
        if not connections.has_schema(sql):
            for table in _TABLES:
                sql(f"CREATE TABLE {table}")
            for index in _INDEXES:
                sql(f"CREATE INDEX {index}")
            sql("INSERT INTO jac_schema VALUES (?)", VERSION)
        _check_schema(sql)
        for table in _TABLES[1:]:  # This fails if a table is read-only.
            sql(f"DELETE FROM {table.split()[0]} WHERE 1 = 0")

    try:
        connections.prepare(check, set_up)
    except StoreError as error:
        raise StoreError(f"the store {connections.name} cannot be used: {error}") from None
    finally:
        connections.close()  # A server may fork before it serves, and must not share a connection.
    return SqlDatabase(connections, limits)


def _check_schema(sql: Sql) -> None:
    match sql("SELECT version FROM jac_schema"):
        case [(int(found),)] if found > VERSION:
            text = f"it has the later version {found}, and this jac-proto reads {VERSION}"
            raise StoreError(text)
        case rows if rows != [(VERSION,)]:
            raise StoreError("its version is damaged")
    for table in _TABLES:
        sql(f"SELECT 1 FROM {table.split()[0]} LIMIT 1")


def _grow(sql: Sql, owner: str, size: int) -> None:
    """Add to a user's size, and lock that user until the end of the transaction."""
    upsert = """INSERT INTO jac_users VALUES (?, ?)
        ON CONFLICT (owner) DO UPDATE SET size = jac_users.size + excluded.size"""
    sql(upsert, owner, size)


def _forget(sql: Sql, owner: str, response_id: str) -> int:
    """Make a response unfetchable, remove what no other uses, and return the bytes freed."""
    sql("UPDATE jac_responses SET fields = NULL, expires = NULL WHERE id = ?", response_id)
    sql("DELETE FROM jac_items WHERE response = ?", response_id)
    sql("DELETE FROM jac_runs WHERE id = ?", response_id)
    sql("DELETE FROM jac_events WHERE response = ?", response_id)
    unused = """SELECT parent, size FROM jac_responses r WHERE id = ? AND expires IS NULL
        AND NOT EXISTS (SELECT 1 FROM jac_responses WHERE parent = r.id)"""
    freed = 0
    while response_id and (found := sql(unused, response_id)):
        sql("DELETE FROM jac_responses WHERE id = ?", response_id)
        response_id, freed = found[0][0], freed + found[0][1]
    _grow(sql, owner, -freed)
    return freed


def _for_each(sql: Sql, query: str, keys: list[str], *before: object) -> Iterator[Any]:
    """Yield the rows of a `query` whose `{}` stands for `keys`, of which there may be many."""
    for start in range(0, len(keys), _MOST_AT_ONCE):
        some = keys[start : start + _MOST_AT_ONCE]
        yield from sql(query.format(", ".join("?" * len(some))), *before, *some)


def _size(row: Row) -> int:
    return _ROW_SIZE + len(row.fields or b"") + len(row.content or b"")


def _owner(user: str) -> str:
    """Return a user's name escaped as ASCII, since PostgreSQL refuses some characters."""
    return json.dumps(user)[1:-1]


def _item_key(user: str, item_id: str) -> str:
    """Return the key of an output item. An upstream chooses its id, which may be any text."""
    return hashlib.sha256(json.dumps([user, item_id]).encode()).hexdigest()[:32]
