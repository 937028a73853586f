"""How a server's session outlives its connection, and how a new connection finds it.

A resumable session that loses its connection is *detached*. Its model goes on, and its output piles
up in `session.delivery`, until a client comes back with its token or `detached_lifetime` has
passed. A client that closes its WebSocket properly has not lost it, and ends the session at once.

Every connection starts with a new session. If the first message is a `session.resume`, that session
gives a `ResumeWanted` event and does nothing more. The application looks the token up in its
`SessionTable`, and gives the connection to the session that it finds there.
"""

import hashlib
import math
from typing import Generic, TypeVar

import attrs

from jac_proto._support.jsontext import dumps
from jac_proto.errors import ConnectionLost, JacError
from jac_proto.session.channel import Channel, Closed
from jac_proto.transfer.manager import Transfers
from jac_proto.wire.codec import encode
from jac_proto.wire.messages import SessionEnd, SessionResume, SessionResumed

T = TypeVar("T")

# An upload locks its partial file, and the client may come back to another worker or as a new
# process. So a detached session keeps its uploads open for only this many seconds.
_UPLOAD_GRACE = 3.0


@attrs.frozen
class ResumeWanted:
    """A server's event that asks for an earlier session, in place of `SessionDeclare`.

    Find that session with `SessionTable.find`, and call its `take_over`. If there is none, or it
    declines, call `refuse_resume` on the session that gave this event.
    """

    user: str
    """The user whom the new connection's key stands for."""
    request: SessionResume = attrs.field(repr=False)
    """The client's message, which holds its secret token."""


class SessionTable(Generic[T]):
    """Finds a resumable session, or whatever owns it, by its user and its token.

    One lookup covers both, so another user's token is just as unknown as a wrong one. The table
    holds only digests, so the time that a lookup takes says nothing about any token. Any thread may
    use it.
    """

    def __init__(self) -> None:
        self._owners: dict[bytes, T] = {}

    def add(self, user: str, token: str, owner: T) -> None:
        """Enter the `owner` of the session that has this `user` and this resume `token`."""
        self._owners[_key(user, token)] = owner

    def remove(self, user: str, token: str) -> None:
        """Forget the session of this `user` and `token`, when it has closed."""
        self._owners.pop(_key(user, token), None)

    def find(self, wanted: ResumeWanted) -> T | None:
        """Return the owner of the session that is `wanted`, or None."""
        return self._owners.get(_key(wanted.user, wanted.request.resume_token))

    def owners(self) -> list[T]:
        """Return every owner."""
        return list(self._owners.values())


class Detachment:
    """The server's `Recovery`."""

    __slots__ = ("_attempt", "_channel", "_lapses_at", "_release_at", "_transfers")

    def __init__(self, channel: Channel, transfers: Transfers) -> None:
        self._channel = channel
        self._transfers = transfers
        self._attempt = -1
        self._lapses_at = self._release_at = 0.0

    def survives(self, cause: JacError | None) -> bool:
        """Return whether the session waits for a client whose connection has ended like this."""
        channel = self._channel
        return channel.delivery.enabled and isinstance(cause, ConnectionLost) and not channel.ending

    def on_drop(self, cause: JacError | None, now: float) -> None:
        """Detach the session."""
        if not self._channel.delivery.suspended:
            self._channel.delivery.suspend()
            self._transfers.on_drop(now)
            self._release_at = now + _UPLOAD_GRACE
            self._lapses_at = now + self._channel.limits.detached_lifetime

    def on_goodbye(self, message: SessionEnd, now: float) -> bool:
        """Return False, since a client's `session.end` is final."""
        return False

    def receive(self, message: object, now: float) -> None:
        """Drop a late message from the lost connection. The client will send it again."""

    def deadline(self) -> float | None:
        """Return when the detached session lets go of its uploads, or lapses."""
        return min(self._release_at, self._lapses_at)

    def on_deadline(self, now: float) -> None:
        """Let go of the uploads, or close the session, which stops its model."""
        if now < self._lapses_at:
            self._release_at = math.inf
            return self._transfers.release_partials()
        text = f"the client did not come back: {self._channel.limits.exceeded('detached_lifetime')}"
        self._channel.close(Closed(ConnectionLost(text)), now)

    def takes(self, request: SessionResume) -> bool:
        """Return whether `request` can be granted, or is at least worth an answer."""
        channel = self._channel
        return channel.delivery.enabled and not channel.closed and request.attempt > self._attempt

    def resume(self, request: SessionResume, now: float) -> None:
        """Carry on over a new connection, even if the old one still seems to be alive."""
        channel, self._attempt = self._channel, request.attempt
        channel.delivery.suspend()
        if channel.resume(request.received, now):
            self._transfers.hold(False, now)
            self._transfers.rewind(request.files)
            answer = SessionResumed(channel.delivery.received, self._transfers.positions(now))
            channel.delivery.send_ahead([encode(answer)])


def _key(user: str, token: str) -> bytes:
    return hashlib.sha256(dumps([user, token])).digest()
