"""What every request passes before it is served: its key, its origin and its user's budget."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Generic

import attrs

from jac_proto.access import AccessRecord, OnRecord
from jac_proto.budget import Budget, Hold, OverBudget
from jac_proto.errors import HandshakeError
from jac_proto.http.admission import path_of, presented_key, refusal, user_of, verdict_on
from jac_proto.http.auth import Authenticate
from jac_proto.http.cors import Origins, is_preflight
from jac_proto.http.exchange import Answer, Exchange, Headers, Work
from jac_proto.limits import KIB

_CONNECTION_SIZE = 20 * KIB  # What an open connection counts for, its small buffers included.


@attrs.frozen
class KeyLookup:
    """The verdict of a binding that will await `result`. Any other awaitable refuses the key."""

    result: Awaitable[object]
    key: str | None = attrs.field(repr=False)


class Guest:
    """A connection that has shown a valid key, and its part of that user's budget."""

    __slots__ = ("_hold", "_on_record", "key", "user")

    def __init__(
        self, user: str, key: str | None, budget: Budget, on_record: OnRecord | None
    ) -> None:
        self._on_record = on_record
        self.user = user
        self.key = key
        self._hold = Hold(budget, user)
        self._hold.resize(_CONNECTION_SIZE)

    def unsent(self, size: int) -> bool:
        """The transport holds `size` bytes that the peer has yet to read.

        False if there is no room for them. Close the connection then, since it cannot be told.
        """
        try:
            if self._hold.size:
                self._hold.resize(_CONNECTION_SIZE + size, overdraft=True)
        except OverBudget as error:
            if self._on_record:
                self._on_record(AccessRecord("refusal", self.user, error.limit))
            return False
        return True

    def leave(self) -> None:
        """The connection has closed."""
        self._hold.release()


class Gate(Generic[Work]):
    """Lets requests through to `routes`, and records every refusal.

    `routes` is given the method, the path, the query, the user, the headers and the time. A
    request takes two steps, so that a key can be looked up in between: `check`, and then
    `open` or `upgrade`.
    """

    def __init__(
        self,
        authenticate: Authenticate,
        routes: Callable[[str, str, str, str, Headers, float], Exchange[Work]],
        budget: Budget,
        origins: str | Iterable[str] = (),
        on_record: OnRecord | None = None,
    ) -> None:
        self._authenticate = authenticate
        self._routes = routes
        self._budget = budget
        self._origins = Origins(origins)
        self._on_record = on_record

    def check(self, method: str, target: str, headers: Headers) -> object:
        """The key function's verdict on a request. It is not asked where no key is needed."""
        if _is_health(target) or is_preflight(method, headers):
            return None
        return verdict_on(self._authenticate, presented_key(headers))

    def open(
        self, method: str, target: str, headers: Headers, verdict: object, now: float
    ) -> tuple[Exchange[Work], Guest | None]:
        """The exchange that answers a request, and who asked if that took a key."""
        exchange: Exchange[Work] = Exchange(now)
        guest, user = None, ""
        try:
            if is_preflight(method, headers):
                exchange.answer = self._origins.preflight(headers, now)
            else:
                if not _is_health(target):
                    user = user_of(verdict)
                    guest = self._admit(user, headers)
                path, query = path_of(target), target.partition("?")[2]
                exchange = self._routes(method, path, query, user, headers, now)
        except HandshakeError as error:
            exchange.answer = refusal(error)
            exchange.answer.written_at = now
        exchange.answer.cors = self._origins.headers_for(headers)
        exchange.answer.watch(partial(self.refused, user or None))
        return exchange, guest

    def upgrade(self, headers: Headers, verdict: object) -> Guest | Answer:
        """Who asks for a WebSocket, or the answer that refuses it."""
        user = None
        try:
            user = user_of(verdict)
            self._origins.check_upgrade(headers)
            return self._admit(user, headers)
        except HandshakeError as error:
            return self.refuse(user, error)

    def refuse(self, user: str | None, error: HandshakeError) -> Answer:
        """The answer that reports `error`, which is recorded."""
        answer = refusal(error)
        answer.watch(partial(self.refused, user))
        return answer

    def refused(self, user: str | None, code: str) -> None:
        """Record a refusal."""
        if self._on_record:
            self._on_record(AccessRecord("refusal", user, code))

    def _admit(self, user: str, headers: Headers) -> Guest:
        try:
            return Guest(user, presented_key(headers), self._budget, self._on_record)
        except OverBudget as error:
            raise HandshakeError(str(error), 503) from error


def _is_health(target: str) -> bool:
    # Only the end of the path counts, so any prefix or mount point works.
    return path_of(target).rstrip("/").rpartition("/")[2] == "health"
