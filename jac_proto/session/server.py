"""A JAC server over bytes. It stands apart so that a client need not import it.

The server's part in the conversation: what it makes of each of the client's messages.

The server's side of a JAC session.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, Unpack, cast

from jac_proto._support.access import OnRecord
from jac_proto._support.budget import Budget
from jac_proto._transport.http.admission import headers_for_model
from jac_proto._transport.http.credentials import Authenticate
from jac_proto._transport.http.exchange import Headers
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto.errors import LimitExceeded
from jac_proto.model import Message, ModelRequest, StoredFile, weigh
from jac_proto.session import history
from jac_proto.session.account import SMALL_THING, Account
from jac_proto.session.base import MessageSession
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.connection import Connection
from jac_proto.session.conversation import BadUpdate, Conversation
from jac_proto.session.extensions import Command, Peer, is_extension, with_caps
from jac_proto.session.files import Files, FindUpload, Lookups
from jac_proto.session.options import SessionOptions, resolve
from jac_proto.session.server_turn import (
    ChunkWriter,
    MakeSource,
    ModelFiles,
    ReplyWanted,
    ServerTurn,
    memory_source,
)
from jac_proto.transfer.transfer import FileDone, FileEvent, FileFailed
from jac_proto.wire.codec import Malformed
from jac_proto.wire.codes import CAP_FILES, PATH, SERVER_CAPS, SUBPROTOCOL, Code
from jac_proto.wire.messages import (
    NEW,
    READY,
    ErrorMessage,
    Reasoning,
    SessionDeclare,
    SessionReady,
    ToolOutput,
    ToolUpdate,
    TurnCancel,
    Unknown,
    UserMessage,
    has_cap,
)

if TYPE_CHECKING:
    from pathlib import Path


Folders: TypeAlias = Callable[[str], "Path | None"]


class ServerTurns:
    """Holds the conversation, and the turn that is adding to it."""

    def __init__(
        self,
        channel: Channel,
        files: Files,
        session_id: str,
        caps: tuple[str, ...],
        folder: Folders | None,
        make_source: MakeSource,
        find_upload: FindUpload | None,
    ) -> None:
        self._channel = channel
        self._files = files
        self._session_id = session_id
        self._caps = caps
        self._folder = folder
        self._make_source = make_source
        self._find_upload = find_upload
        self._conversation = Conversation(channel.limits, channel.account)
        self._context: ModelRequest | None = None
        self._headers = ""  # One to a line. A dict would take several times the size.
        self._expose: str | None = None
        self._uploads: dict[int | None, StoredFile] = {}
        self._latest: ServerTurn | None = None
        files.listener = self._on_file_event
        channel.busy = self._busy
        channel.on_close.append(self._on_close)

    @property
    def _turn(self) -> ServerTurn | None:
        if self._latest and self._latest.ended:
            self._latest = None
        return self._latest

    def set_headers(self, headers: Headers) -> None:
        """Keep the headers that a model may see."""
        self._headers = "\n".join(map(" ".join, headers_for_model(headers).items()))

    # The client's messages

    def on_declare(self, declare: SessionDeclare, now: float) -> None:
        """Take the client's context, and say that we are ready."""
        conversation, files, caps = self._conversation, self._files, declare.client_caps
        wanted, user = declare.reasoning or Reasoning(), files.transfers.user or ""
        try:
            reasoning = resolve(wanted)
        except Malformed as error:
            raise Malformed(f"session.declare: {error}") from None
        conversation.reserve(weigh(declare.environment) + sum(map(weigh, declare.modules)))
        conversation.reserve(weigh(declare.instructions or ""))
        conversation.update_tools(declare.tools, ())
        if declare.history is not None and not self._restore(declare.history, user, now):
            return
        self._expose = reasoning.expose
        files.wanted = caps is None or has_cap(caps, CAP_FILES)
        self._context = ModelRequest(
            user=user,
            conversation=(),
            model=declare.model,
            instructions=declare.instructions,
            environment=declare.environment or {},
            modules=declare.modules,
            effort=reasoning.effort if wanted.effort or wanted.depth is not None else None,
            depth=reasoning.depth or 0,
            folder=self._folder(user) if self._folder else None,
            takes_files=files.wanted,
            shows_thinking=reasoning.expose != "never",
        )
        self._channel.events.append(declare)
        tools, owner = tuple(conversation.tools), history.owner_mark(user)
        self._channel.send(SessionReady(self._session_id, tools, reasoning, [*self._caps], owner))

    def _restore(self, value: object, user: str, now: float) -> bool:
        """Take a history, or end the session. Raises Malformed or LimitExceeded."""
        items, owner = history.read(value, self._channel.limits)
        first = next((file for item in items for file in history.uploads_in(item)), None)
        if first and owner not in (None, history.owner_mark(user)):
            text = f"the history names another user's file, {first.name!r}"
            self._channel.fail(Code.NOT_POSSIBLE, text, now)
            return False
        self._conversation.restore(items)
        if first:
            self._files.lookups = Lookups(self._conversation, user, self._find_upload)
        return True

    def on_message(self, message: UserMessage, now: float) -> None:
        """Open a turn."""
        channel, conversation, ids = self._channel, self._conversation, message.attachments or ()
        if missing := [number for number in ids if number not in self._uploads]:
            text = f"the attachment {missing[0]} is not an upload that finished in this session"
            return channel.refuse(Code.NOT_POSSIBLE, text[:200], "turn", now)
        if channel.ending:
            return channel.refuse(Code.NOT_POSSIBLE, "the session is ending", "turn", now)
        conversation.ask(Message("user", (message.content, *map(self._uploads.__getitem__, ids))))
        assert self._context
        chunks = ChunkWriter(channel, self._expose)
        files = ModelFiles(channel, self._files, self._make_source)
        headers = dict(line.split(" ", 1) for line in self._headers.splitlines())
        self._latest = ServerTurn(channel, conversation, self._context, headers, chunks, files, now)
        self._move_turn(now)

    def on_output(self, output: ToolOutput, now: float) -> None:
        """Take a tool's output. One for a turn that has ended is dropped."""
        turn, call_id, results = self._turn, output.call_id, self._conversation.round
        if turn and call_id in results and results[call_id] is None:
            turn.answer(output, now)
        elif call_id in results or not self._conversation.call_ids.get(call_id):
            text = f"no tool call {call_id[:100]!r} waits for an output"
            self._channel.refuse(Code.NOT_POSSIBLE, text, "message", now)

    def on_update(self, update: ToolUpdate, now: float) -> None:
        """Change the tools for the next reply."""
        try:
            # `accepted_tools` shows what a declare lost. An update has no reply that could.
            if not all(entry.spec for entry in update.add):
                raise BadUpdate("tool.update: each entry of `add` must be a function with a name")
            if self._channel.within_rate(now):
                self._conversation.update_tools(update.add, update.remove)
        except BadUpdate as error:
            self._channel.refuse(Code.NOT_POSSIBLE, str(error), "message", now)

    def on_cancel(self, cancel: TurnCancel, now: float) -> None:
        """Stop the model."""
        if self._channel.within_rate(now) and self._turn:
            self._turn.done("cancelled", now)

    def on_error(self, error: ErrorMessage, now: float) -> None:
        """An error that ends the open turn."""
        if self._turn or error.scope != "turn":
            self._channel.events.append(error)
        if self._turn:
            self._turn.stop("cancelled", now)

    def on_notice(self, notice: ErrorMessage | Unknown, now: float) -> None:
        """A message that ends nothing."""
        self._channel.events.append(notice)

    def on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """Refuse as little as possible, but leave no client waiting for a turn."""
        channel, turn = self._channel, self._turn
        ready = channel.state in READY
        if name == "tool.output" and turn and self._conversation.round:
            turn.fail(Code.LIMIT, error, now)
        elif name == "user.message" and ready and not turn:
            channel.refuse(Code.LIMIT, error, "turn", now)
        elif ready and (name in ("tool.output", "tool.update") or is_extension(name)):
            channel.refuse(Code.LIMIT, error, "message", now)
        else:
            channel.fail(Code.LIMIT, error, now)

    def _on_file_event(self, event: FileEvent) -> None:
        transfer = event.transfer
        if isinstance(event, FileDone) and not transfer.sending:
            self._uploads[transfer.transfer_id] = event.file
            if len(self._uploads) > self._channel.limits.max_session_files:
                del self._uploads[next(iter(self._uploads))]
        elif isinstance(event, FileFailed) and self._turn:
            self._turn.files.on_failed(transfer, event.error)

    # Waiting and closing

    def settle(self, now: float) -> None:
        """End a turn that was only waiting for its files, and bring the account up to date."""
        self._move_turn(now)
        things = len(self._uploads) + len(self._channel.outbox) + len(self._headers) // SMALL_THING
        kept = 0 if self._channel.closed else things
        self._channel.account.settle(self._files.transfers.started, kept, now)

    def _move_turn(self, now: float) -> None:
        # Hashing a history's files can take long, so the first turn waits and the session opens.
        if (turn := self._turn) and not self._files.lookups:
            turn.settle(now)

    def deadline(self) -> float | None:
        """When the wait for the client runs out, or the next sign of life is due."""
        limits, since = self._channel.limits, self._channel.waiting_since
        if not self._turn:
            return since + limits.declare_timeout if self._channel.state is NEW else None
        if self._conversation.round:
            return since + limits.tool_timeout
        return since + min(limits.ping_interval, limits.silence_timeout / 4)

    def on_deadline(self, now: float) -> None:
        """Act on `deadline`."""
        channel, turn = self._channel, self._turn
        if not turn:
            text = f"no session.declare came: {channel.limits.exceeded('declare_timeout')}"
            channel.fail(Code.NO_DECLARE, text, now)
        elif self._conversation.round:
            text = f"a tool output is late: {channel.limits.exceeded('tool_timeout')}"
            turn.fail(Code.TOOL_TIMEOUT, text, now)
        else:
            turn.chunks.beat()
            channel.waiting_since = now

    def _busy(self) -> object:
        return self._files.transfers.started or self._turn

    def _on_close(self, closed: Closed, now: float) -> None:
        if self._turn:
            self._turn.stop("cancelled", now)
        self._conversation.clear()
        self._uploads.clear()
        self._channel.account.settle(self._files.transfers.started, 0, now)
        self._context = self._latest = None
        self._headers = ""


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


class ServerConnection(Connection[ServerEvent]):
    """A server over bytes. `authenticate` maps the client's key to its user, or to None."""

    session: ServerSession
    _socket: ServerWebSocket

    def __init__(
        self, authenticate: Authenticate, now: float, **options: Unpack[ServerOptions]
    ) -> None:
        session = ServerSession(now, opened=False, **options)
        socket = ServerWebSocket(
            now,
            path=PATH,
            subprotocol=SUBPROTOCOL,
            authenticate=authenticate,
            limits=session.limits,
            budget=options.get("budget"),
            on_record=options.get("on_record"),
            on_accept=session.set_headers,
        )
        super().__init__(session, socket, lambda now: session.open(now, socket.user))

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the peer. Never raises because of them, and keeps no reference."""
        super().receive_data(data, now)
        self._socket.digested()
        return False

    @property
    def user(self) -> str:
        """Whose connection this is, once it has upgraded."""
        return self.session.user
