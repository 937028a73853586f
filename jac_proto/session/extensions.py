"""Extensions, which are messages and capabilities that an application adds to JAC."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from jac_proto._support.jsontext import check_shape, dumps_exact
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.model import SendFile
from jac_proto.session.channel import Closed
from jac_proto.session.files import MakeSource
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import MESSAGES

if TYPE_CHECKING:
    from pathlib import Path

Command: TypeAlias = Callable[[Callable[[float], None]], None]
"""Runs a function with the time, under the session's lock, and then sends what it queued."""

_BUILT_IN = frozenset(rule.name for rule in MESSAGES.values())


class _Sender(Protocol):
    """The part of a server session that a `Peer` uses."""

    @property
    def closed(self) -> Closed | None: ...

    def send_extension(self, type: str, fields: Mapping[str, Any], now: float) -> None: ...

    def send_file(self, source: Source, now: float) -> Transfer: ...


class Peer:
    """The client that has sent an extension, as a server's `on_extension` handler sees it.

    Its methods never wait, so they are not awaited. What they send after the session's end is
    dropped.
    """

    def __init__(
        self,
        session: _Sender,
        user: str,
        folder: Path | None,
        make_source: MakeSource,
        command: Command,
    ) -> None:
        self.user = user
        """The name that the client's key stands for."""
        self.folder = folder
        """Where this user's uploads are, or None if the server stores no files."""
        self._session = session
        self._make_source = make_source
        self._command = command

    def send_extension(self, type: str, fields: Mapping[str, Any]) -> None:
        """Send a message of your own to this client.

        Args:
            type: The message's type, which must not be that of a built-in message.
            fields: Its other fields, which must be JSON.

        Raises:
            LocalProtocolError: The type is built in, a field is called `type`, JSON cannot carry a
                value, or the message exceeds the limits.
        """
        self._do(lambda now: self._session.send_extension(type, fields, now))

    def send_file(self, file: Any, name: str | None = None) -> None:
        """Offer a file to this client. It belongs to whichever turn is open at that time.

        Args:
            file: A path, bytes, a seekable binary file or a `Source`. Never build a path from the
                client's text.
            name: The name that the client sees. Bytes need one.

        Raises:
            LocalProtocolError: The client takes no files, the session is ending, or `file` is not
                one of those kinds.
        """
        wanted = SendFile(file, name)
        self._do(lambda now: self._session.send_file(self._make_source(self.user, wanted), now))

    def _do(self, action: Callable[[float], object]) -> None:
        def unless_closed(now: float) -> None:
            if not self._session.closed:
                action(now)

        self._command(unless_closed)


def is_extension(type: str | None) -> bool:
    """Return whether `type` names a message that is not built in."""
    return type is not None and type not in _BUILT_IN


def with_caps(built_in: tuple[str, ...], added: Iterable[str] | None) -> tuple[str, ...]:
    """Return the `built_in` capabilities and then those `added`. Raises LocalProtocolError."""
    if not added:
        return built_in
    names = tuple(added) if isinstance(added, Iterable) else (None,)
    if isinstance(added, str) or not all(isinstance(name, str) and name for name in names):
        raise LocalProtocolError(f"`caps` takes a list of names, not {added!r:.80}")
    # A server passes the result of an earlier call, and all of its sessions share that tuple.
    if names[: len(built_in)] == built_in:
        return names
    return tuple(dict.fromkeys(built_in + names))


def encode_extension(type: str, fields: Mapping[str, Any], limits: Limits) -> bytes:
    """Return the JSON of an extension message. Raises LocalProtocolError."""
    if not (isinstance(type, str) and type):
        raise LocalProtocolError(f"an extension's type must be a name, not {type!r:.80}")
    if not is_extension(type):
        raise LocalProtocolError(f"{type} is a built-in message, so no extension can have its name")
    if not isinstance(fields, Mapping) or "type" in fields:
        raise LocalProtocolError("an extension's fields must be a dict without the key `type`")
    try:
        text = dumps_exact({"type": type, **fields})
        if len(text) > limits.max_message_size:
            raise limits.exceeded("max_message_size")
        check_shape(text, limits)
    except (ValueError, LimitExceeded) as error:
        raise LocalProtocolError(str(error)) from None
    return text
