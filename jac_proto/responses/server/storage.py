"""Finds, keeps and deletes responses, whether a site has only its memory or a database too.

With a database, the memory is only a cache. It saves reading and parsing a chain again at each
link. Whether a response exists is always asked of the database, so every worker sees a deletion.

Each method is `Steps`, and waits for the database in a `StoreJob`. A failed read refuses its
request with 503. A failed write only means that the response is not stored.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar, cast

from jac_proto.errors import LimitExceeded, ModelError, StoreError
from jac_proto.limits import Limits
from jac_proto.responses.server.database import Database, Row, Unfinished, as_row, from_row
from jac_proto.responses.server.steps import Steps, StoreJob
from jac_proto.responses.server.store import ResponseStore, StoredResponse

T = TypeVar("T")

_is_our_id = re.compile(r"resp_[0-9a-f]{32}").fullmatch  # Nothing else is sent to a database.


class Unavailable(ModelError):
    """The refusal of a request that needs the database while that is failing."""

    def __init__(self) -> None:
        message = "the store of responses is not available"
        super().__init__(message, status=503, code="store_unavailable", retry_after=1)


class Storage:
    """A site's stored responses. `on_error` is given a line for the log about each failure."""

    def __init__(
        self,
        memory: ResponseStore,
        database: Database | None,
        limits: Limits,
        wall_time: Callable[[], float],
        on_error: Callable[[str], object],
    ) -> None:
        self.database = database
        self.on_error = on_error
        self._memory = memory
        self._limits = limits
        self._wall_time = wall_time

    def ask(self, call: Callable[[], T], what: str) -> Steps[T]:
        """Return what a `call` of the database gives. Raises Unavailable, after logging `what`."""
        job = StoreJob(call, self._limits.store_timeout)
        try:
            yield job
            if job.finished and not job.error:
                return cast(T, job.value)
        finally:  # The wait also ends if the client leaves, and its request's memory is freed then.
            job.withdraw()
        self.on_error(f"{what}: {describe(job.error or self._limits.exceeded('store_timeout'))}")
        raise Unavailable

    def find(
        self,
        user: str,
        response_id: str,
        now: float,
        first_event: int | None = None,
        runs_here: bool = False,
    ) -> Steps[StoredResponse | Unfinished | None]:
        """Return a response of `user`. One that is unfinished has events from `first_event` on.

        If it `runs_here`, its worker is known to be alive, so a late lease is not revoked.
        """
        if not (database := self.database):
            return self._memory.find(user, response_id, now)
        if not _is_our_id(response_id):
            return None
        load = partial(self._load, database, user, response_id, first_event, runs_here)
        found = yield from self.ask(load, f"{response_id} could not be read")
        if isinstance(found, StoredResponse) and not self._memory.cached(user, response_id):
            self._memory.keep(user, found, now)
        return found

    def find_items(
        self, user: str, item_ids: Collection[str], now: float
    ) -> Steps[dict[str, bytes]]:
        """Return the JSON of those of these output items that the user's responses hold."""
        if not (database := self.database):
            return self._memory.find_items(user, item_ids, now)
        load = partial(self._load_items, database, user, item_ids)
        found = yield from self.ask(load, "stored items could not be read")
        if found is None:
            raise self._limits.exceeded("max_conversation_size")
        return found

    def keep(self, user: str, stored: StoredResponse, now: float) -> Steps[bool]:
        """Store a response. Return False if it does not fit, and raise Unavailable on a failure."""
        what = f"{stored.id} was not stored"
        if not (database := self.database):
            if not (kept := self._memory.keep(user, stored, now)):
                self.on_error(f"{what}: the memory for stored responses has no room for it")
            return kept
        if stored.conversation_size > self._memory.max_size:
            self.on_error(f"{what}: {self._limits.exceeded('max_stored_size')}")
            return False
        if not (yield from self.ask(partial(self._save, database, user, stored), what)):
            self.on_error(f"{what}: it does not fit max_user_database_size, or has been given up")
            return False
        self._memory.keep(user, stored, now)
        return True

    def delete(self, user: str, response_id: str, now: float) -> Steps[bool]:
        """Delete a response of `user`, and return whether there was one."""
        if database := self.database:
            delete = partial(database.delete, user, response_id, self._wall_time())
            what = f"{response_id} could not be deleted"
            existed = bool(_is_our_id(response_id)) and (yield from self.ask(delete, what))
        else:
            existed = self._memory.find(user, response_id, now) is not None
        if stored := self._memory.cached(user, response_id):
            self._memory.delete(user, stored)
        return existed

    # The methods below run in jobs.

    def _load(
        self, database: Database, user: str, response_id: str, first: int | None, runs_here: bool
    ) -> StoredResponse | Unfinished | None:
        known: dict[str, StoredResponse] = {}  # The cache could drop one before it is used.

        def is_known(row_id: str) -> bool:
            if stored := self._memory.cached(user, row_id):
                known[row_id] = stored
            return stored is not None

        now = self._wall_time()
        rows = database.find(user, response_id, is_known, now)
        if rows and rows[0].content is None and response_id not in known:
            if unfinished := database.follow(user, response_id, first, 0.0 if runs_here else now):
                return unfinished
            rows = database.find(user, response_id, is_known, now)  # It has just ended.
        stored = None
        for row in reversed(rows):
            stored = known.get(row.id) or from_row(row, stored or known.get(row.parent or ""))
        return stored

    def _load_items(
        self, database: Database, user: str, ids: Collection[str]
    ) -> dict[str, bytes] | None:
        """Return the items that are stored, or None if no conversation could hold them all."""
        now, found, room = self._wall_time(), {}, self._limits.max_conversation_size
        holders = database.find_items(user, ids, now)
        holder: StoredResponse | None = None
        for item_id in sorted(holders, key=holders.__getitem__):
            response_id = holders[item_id]
            if not (holder and holder.id == response_id):
                holder = self._memory.cached(user, response_id)
            if not holder and (rows := database.find(user, response_id, response_id.__ne__, now)):
                holder = from_row(rows[0], None)
            if holder:
                found[item_id] = bytes(holder.named[item_id])
                if (room := room - len(found[item_id])) < 0:
                    return None
        return found

    def _save(self, database: Database, user: str, stored: StoredResponse) -> bool:
        lineage: dict[str, StoredResponse] = {}

        def ancestor(row_id: str) -> Row:
            """Return an ancestor that was deleted meanwhile, or was never stored."""
            if not lineage:
                lineage.update({each.id: each for each in stored.lineage()})
            return as_row(lineage[row_id], fetchable=False)

        row, background = as_row(stored, fetchable=True), stored.events is not None
        return database.keep(user, row, stored.named, ancestor, background, self._wall_time())


def describe(error: Exception) -> str:
    """Return a failure for the log. Only our own errors are sure to hold no secret or content."""
    return str(error) if isinstance(error, StoreError | LimitExceeded) else type(error).__name__
