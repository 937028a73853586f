"""The server's side of a JAC session."""

import os
from collections.abc import Callable
from typing import TypeAlias, Unpack, cast

from jac_proto.access import OnRecord
from jac_proto.budget import Budget
from jac_proto.errors import LimitExceeded
from jac_proto.http.exchange import Headers
from jac_proto.session.account import Account
from jac_proto.session.base import MessageSession
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.extensions import Command, Peer, with_caps
from jac_proto.session.files import Files
from jac_proto.session.lookups import FindUpload
from jac_proto.session.model_files import MakeSource, memory_source
from jac_proto.session.options import SessionOptions
from jac_proto.session.server_turn import ReplyWanted
from jac_proto.session.server_turns import Folders, ServerTurns
from jac_proto.transfer.events import FileEvent
from jac_proto.wire.codes import SERVER_CAPS, Code
from jac_proto.wire.messages import ErrorMessage, SessionDeclare, Unknown

ServerEvent: TypeAlias = SessionDeclare | ReplyWanted | ErrorMessage | Unknown | FileEvent | Closed


class ServerOptions(SessionOptions, total=False):
    """The settings of a server session."""

    folder: Folders
    """Gives a user's `ModelRequest.folder`."""
    make_source: MakeSource
    """Turns a user and a model's `SendFile` into a source. By default only bytes are known."""
    find_upload: FindUpload | None
    """Finds the uploads that a history names, in a job. By default the inbox's `find`, if any."""
    budget: Budget | None
    """The memory that this session shares with a server's others."""
    on_record: OnRecord | None
    """Called with the record of each turn, transfer and refusal."""
    random: Callable[[int], bytes]


class ServerSession(MessageSession[ServerEvent]):
    """A server over whole WebSocket messages, for a `user` whom you have authenticated.

    Make it when the WebSocket opens. Or make it earlier with `opened=False`, and call `open` then.
    """

    def __init__(
        self,
        now: float,
        user: str = "default",
        *,
        opened: bool = True,
        **options: Unpack[ServerOptions],
    ) -> None:
        folder, make_source = options.pop("folder", None), options.pop("make_source", memory_source)
        find = options.pop("find_upload", None) or getattr(options.get("inbox"), "find", None)
        self._folder, self._make_source = folder, make_source
        self._caps = caps = with_caps(SERVER_CAPS, options.pop("caps", None))
        self._session_id = options.pop("random", os.urandom)(12).hex()
        account = Account(options.pop("budget", None), options.pop("on_record", None))

        def make_turns(channel: Channel, files: Files) -> ServerTurns:
            channel.account = files.transfers.account = account
            return ServerTurns(channel, files, self._session_id, caps, folder, make_source, find)

        super().__init__("server", make_turns, now, options)
        if opened:
            self.open(now, user)

    def open(self, now: float, user: str) -> None:
        """The WebSocket has opened, for `user`."""
        self._transfers.user = self._channel.account.user = user
        self._open(now, session_id=self._session_id, user=user, caps=self._caps)

    def set_headers(self, headers: Headers) -> None:
        """Give the upgrade request's headers, with names in lower case, before the first message.

        The model gets them in `ModelRequest.headers`, without the client's credentials.
        """
        cast(ServerTurns, self._dispatcher.turns).set_headers(headers)

    @property
    def user(self) -> str:
        """Whose session this is."""
        return self._transfers.user or ""

    def peer(self, command: Command) -> Peer:
        """What a driver gives to an `on_extension` handler."""
        folder = self._folder(self.user) if self._folder else None
        return Peer(self, self.user, folder, self._make_source, command)

    def refuse_extension(self, why: str | LimitExceeded, now: float) -> None:
        """Tell the client that an extension will get no answer, with an error that ends nothing."""
        if not self.closed:
            code = Code.LIMIT if isinstance(why, LimitExceeded) else Code.NOT_POSSIBLE
            self._channel.note("refuse", now, code.value, str(why))
            self._channel.refuse(code, why, "message", now)
