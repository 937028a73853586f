"""The JAC server: its session, its connection, and what it does with each client message.

`ServerSession` and `ServerConnection` are the public machines. `ServerTurns` holds the conversation
and handles the client's messages. Each `user.message` starts a `ServerTurn`, which is in
`session.server_turn`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from hmac import compare_digest
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias, Unpack

import attrs

from jac_proto._support.access import OnRecord
from jac_proto._support.budget import Budget
from jac_proto._support.jsontext import utf8
from jac_proto._support.request_ids import valid_request_id, valid_traceparent
from jac_proto._transport.http.admission import headers_for_model
from jac_proto._transport.http.credentials import Authenticate
from jac_proto._transport.http.exchange import Headers
from jac_proto._transport.http.server import Upgrade
from jac_proto._transport.websocket import ServerWebSocket
from jac_proto.errors import ConnectionLost, LimitExceeded
from jac_proto.model import Image, Item, Message, ModelRequest, StoredFile, weigh
from jac_proto.model.summary import NOT_FOR_A_SUMMARY
from jac_proto.session import history
from jac_proto.session.account import SMALL_ITEM_SIZE, Account
from jac_proto.session.attachments import NamedUpload, from_user
from jac_proto.session.base import MessageSession
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.connection import Connection
from jac_proto.session.conversation import BadUpdate, Conversation
from jac_proto.session.extensions import Command, Peer, is_extension, with_caps
from jac_proto.session.files import Files, MakeSource, memory_source
from jac_proto.session.history_parts import HistoryAssembler
from jac_proto.session.options import SessionOptions, option_fault, resolve
from jac_proto.session.resume import Detachment, ResumeWanted
from jac_proto.session.server_turn import (
    ChunkWriter,
    ModelFiles,
    ReplyWanted,
    ServerTurn,
)
from jac_proto.session.uploads import FindUpload, UploadLookups, named_uploads
from jac_proto.transfer.transfer import FileDone, FileEvent, FileFailed, Transfer
from jac_proto.wire.codec import Malformed, encode
from jac_proto.wire.codes import (
    CAP_FILES,
    CAP_RESUME,
    PATH,
    RESUMABLE_CAPS,
    SERVER_CAPS,
    SUBPROTOCOL,
    Code,
)
from jac_proto.wire.messages import (
    NEW,
    READY,
    ErrorMessage,
    FromClient,
    HistoryPart,
    Reasoning,
    SessionAck,
    SessionCompact,
    SessionDeclare,
    SessionEnd,
    SessionReady,
    SessionResume,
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
ServerEvent: TypeAlias = (
    SessionDeclare | ResumeWanted | ReplyWanted | ErrorMessage | Unknown | FileEvent | Closed
)
"""Every event of a server. `SessionDeclare` or `ResumeWanted` is the first, `Closed` the last."""

_RECENT_UPLOADS = 1000
_NO_SESSION = "there is no such session to resume"


class ServerOptions(SessionOptions, total=False):
    """The keyword arguments of `ServerSession` and `ServerConnection`."""

    folder: Folders
    """Takes a user's name, and gives the `folder` of that user's `ModelRequest`."""
    make_source: MakeSource
    """Turns a user's name and a model's `SendFile` into a `Source`.

    The default takes only a `Source`, or bytes with a name.
    """
    find_upload: FindUpload | None
    """Takes a user and a name, and gives that user's files of that name, when a client names one.

    It runs in a job. The default is the inbox's `find` method, if it has one.
    """
    budget: Budget | None
    """Bounds the memory of all the sessions that share it. By default there is none."""
    on_record: OnRecord | None
    """Called with the `AccessRecord` of each turn, transfer and refusal."""
    model_names: Sequence[str]
    """The models that the server offers. A record names the first if the client asks for none."""
    random: Callable[[int], bytes]
    """Gives that many random bytes, for ids and resume tokens. The default is `os.urandom`."""
    resumable: bool
    """True to let the session outlive its connection, if the client asks for that.

    The default is False, because your loop has to keep such a session and act on `ResumeWanted`.
    """


class ServerSession(MessageSession[ServerEvent]):
    """A JAC server over whole WebSocket messages, for a user whom you have authenticated.

    No call waits, and a session is not thread-safe.

    Args:
        now: The time in seconds, on any clock that does not go back.
        user: The user's name.
        opened: Whether the WebSocket is open already. With False, call `open` when it is.

    Keyword Args:
        limits (Limits): The sizes and timeouts.
        caps (Iterable[str]): Capabilities of your own.
        inbox (Inbox): Where incoming files go. Without one, every offer is refused.
        window (Window): The flow-control policy for incoming files.
        frames (FrameCodec): The layout of binary file data.
        text_data (bool): Send file data as base64 text.
        new_hash (Callable): Makes each transfer's SHA-256.
        trace (Recorder): Records the session.
        folder (Callable): Gives a user's `ModelRequest.folder`.
        make_source (Callable): Turns a user and a model's `SendFile` into a `Source`.
        find_upload (Callable): Gives a user's files of one name, for a client that names one.
        budget (Budget): Bounds the memory of all the sessions that share it.
        on_record (Callable): Called with the record of each turn, transfer and refusal.
        model_names (Sequence[str]): The models that the server offers, for the records.
        random (Callable): Gives the random bytes for ids and resume tokens.
        resumable (bool): Let the session outlive its connection. Act on `ResumeWanted` then.

    Raises:
        LocalProtocolError: An option is invalid.
        TypeError: An option is unknown.
    """

    _turns: ServerTurns
    _recovery: Detachment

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
        built_in = RESUMABLE_CAPS if options.pop("resumable", False) else SERVER_CAPS
        self._caps = caps = with_caps(built_in, options.pop("caps", None))
        random = options.pop("random", os.urandom)
        self._session_id = session_id = random(12).hex()
        account = Account(
            options.pop("budget", None),
            options.pop("on_record", None),
            options.pop("model_names", ()),
        )

        def make_role(channel: Channel, files: Files) -> tuple[ServerTurns, Detachment]:
            tokens = random if built_in is RESUMABLE_CAPS else None
            turns = ServerTurns(channel, files, session_id, caps, folder, make_source, find, tokens)
            return turns, Detachment(channel, files.transfers)

        super().__init__("server", make_role, now, options, account)
        if opened:
            self.open(now, user)

    def open(self, now: float, user: str) -> None:
        """Start a session that was made with `opened=False`, now that its WebSocket is open.

        Args:
            now: The time, from which `declare_timeout` counts.
            user: The name of the user whom you have authenticated.
        """
        self._transfers.user = self._channel.account.user = user
        self._open(now, session_id=self._session_id, user=user, caps=self._caps)

    def set_headers(self, headers: Headers) -> None:
        """Give the headers of the upgrade request, before the first message.

        The model gets them in `ModelRequest.headers`, without the client's credentials.

        Args:
            headers: Pairs of a name in lower case and its value, both as bytes.
        """
        self._turns.set_headers(headers)

    @property
    def user(self) -> str:
        """The name of the session's user."""
        return self._channel.account.user

    @property
    def resume_token(self) -> str | None:
        """The secret for `SessionTable.add`, from the `SessionDeclare` event on, or else None."""
        return self._channel.resume_token

    @property
    def backlogged(self) -> bool:
        """Whether so much output is unconfirmed that the model should be paused.

        Hold back your answers to extensions too, or a client that never confirms has them pile up.
        """
        delivery, was_full = self._delivery, self._delivery.full
        if delivery.suspended:
            self._channel.set_aside()
        delivery.measure()
        if delivery.suspended or delivery.full > was_full:  # No input may come for a long time.
            self._channel.account.charge(self._transfers.started, self._turns.small_items())
        return delivery.full

    def take_over(self, wanted: ResumeWanted, now: float) -> bool:
        """Go on over the new connection on which a client has asked for this session.

        If this returns True, close the old WebSocket without a word, and drop the new connection's
        own session. Its messages are now this session's.

        Args:
            wanted: The event of the new connection's session.
            now: The time.

        Returns:
            False if this session is over or is not the one that is wanted, or if a later request
                has already been granted. Nothing has changed then.
        """
        token, request = self.resume_token or "", wanted.request
        same = wanted.user == self.user and compare_digest(utf8(token), utf8(request.resume_token))
        if not (same and self._recovery.takes(request)):
            return False
        self._channel.note("resume", now, encode(attrs.evolve(request, resume_token="")))
        self._recovery.resume(request, now)
        self._settle(now)
        return True

    def refuse_resume(self, now: float) -> None:
        """Answer this session's `ResumeWanted` event with error 4907, at the time `now`."""
        if not self.closed:
            self._channel.note("no_session", now)
            self._channel.fail(Code.NO_SESSION, _NO_SESSION, now)

    def shut_down(self, now: float, *, wait: bool = True) -> None:
        """Do as `end` does, and tell the client that it may connect again.

        Args:
            now: The time.
            wait: First let the open turn and running transfers finish.
        """
        self._channel.note("shut_down", now, bool(wait))
        self._end(SessionEnd("the server is shutting down", reconnect=True), wait, now)

    def peer(self, command: Command) -> Peer:
        """Return the `Peer` to pass to an `on_extension` handler.

        Args:
            command: Takes a function and calls it with the time, under whatever lock guards this
                session. It should then send the session's output.
        """
        folder = self._folder(self.user) if self._folder else None
        return Peer(self, self.user, folder, self._make_source, command)

    def refuse_extension(self, why: str | LimitExceeded, now: float) -> None:
        """Tell the client that an extension will get no answer, with an error that ends nothing.

        Args:
            why: A text, for error 4903, or the limit that was exceeded, for error 4904.
            now: The time.
        """
        if not self.closed:
            code = Code.LIMIT if isinstance(why, LimitExceeded) else Code.NOT_POSSIBLE
            self._channel.note("refuse", now, code.value, str(why))
            self._channel.refuse(code, why, "message", now)


class ServerConnection(Connection[ServerEvent]):
    """A JAC server over bytes, for one connection that you have accepted.

    It has these methods of `ServerSession` too: `send_extension`, `send_file`, `cancel_transfer`,
    `end`, `next_job`, `finish_job` and `run_jobs`. No call waits, and a connection is not
    thread-safe.

    Args:
        authenticate: A function from the client's key to its user's name, or to None to refuse the
            client. `Keys` is one.
        now: The time in seconds, on any clock that does not go back.

    Keyword Args:
        limits (Limits): The sizes and timeouts.
        caps (Iterable[str]): Capabilities of your own.
        inbox (Inbox): Where incoming files go. Without one, every offer is refused.
        window (Window): The flow-control policy for incoming files.
        frames (FrameCodec): The layout of binary file data.
        text_data (bool): Send file data as base64 text.
        new_hash (Callable): Makes each transfer's SHA-256.
        trace (Recorder): Records the session.
        folder (Callable): Gives a user's `ModelRequest.folder`.
        make_source (Callable): Turns a user and a model's `SendFile` into a `Source`.
        find_upload (Callable): Gives a user's files of one name, for a client that names one.
        budget (Budget): Bounds the memory of all the sessions that share it.
        on_record (Callable): Called with the record of each turn, transfer and refusal.
        model_names (Sequence[str]): The models that the server offers, for the records.
        random (Callable): Gives the random bytes for ids and resume tokens.
        resumable (bool): Let the session outlive its connection. Act on `ResumeWanted` then.

    Raises:
        LocalProtocolError: An option is invalid.
        TypeError: An option is unknown.
    """

    session: ServerSession
    """The session that this connection carries."""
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
            over_budget_code=Code.LIMIT.value,
            on_accept=session.set_headers,
        )
        super().__init__(session, socket, lambda now: session.open(now, socket.user))

    def accept(self, upgrade: Upgrade, now: float) -> None:
        """Take over a connection whose upgrade request an `HttpServer` has already read.

        Args:
            upgrade: The `HttpServer`'s event. It names the user, so `authenticate` is not called.
            now: The time.
        """
        self._socket.accept(upgrade, now)
        self.receive_data(upgrade.rest, now)

    def take_over(self, new: ServerConnection, wanted: ResumeWanted, now: float) -> bool:
        """Take the WebSocket of a connection on which a client has asked for this session.

        If this returns True, close the old socket, and give the new socket's bytes to this
        connection from now on. Drop `new`.

        Args:
            new: The connection that gave the event.
            wanted: The event.
            now: The time.

        Returns:
            False if the session declines. Call `new.session.refuse_resume` then.
        """
        old = self._socket
        self._use(new.websocket, None)  # An impossible count must be answered on the new one.
        if new.closed or not self.session.take_over(wanted, now):
            self._socket, self._close_reported = old, old.closed
            return False
        old.receive_eof(now)
        return True

    @property
    def websocket(self) -> ServerWebSocket:
        """The WebSocket, for the library's own use."""
        return self._socket

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the client. A fault of the client becomes an event, and never raises.

        Args:
            data: The bytes. No reference to them is kept, so you may reuse the buffer.
            now: The time.

        Returns:
            Always False, since any input to a server may bring output.
        """
        super().receive_data(data, now)
        self._socket.digested()
        return False

    @property
    def user(self) -> str:
        """The name of the connection's user, which is empty until the upgrade."""
        return self.session.user


class ServerTurns:
    """The server's `Turns`. It holds the conversation, and the open turn that adds to it."""

    def __init__(
        self,
        channel: Channel,
        files: Files,
        session_id: str,
        caps: tuple[str, ...],
        folder: Folders | None,
        make_source: MakeSource,
        find_upload: FindUpload | None,
        random: Callable[[int], bytes] | None,
    ) -> None:
        """`random` makes the resume token. Without it, the session is not resumable."""
        self._random = random
        self._channel = channel
        self._files = files
        self._session_id = session_id
        self._caps = caps
        self._folder = folder
        self._make_source = make_source
        self._find_upload = find_upload
        self._conversation = Conversation(channel.limits, channel.account)
        self._context: ModelRequest | None = None
        # The headers are kept one to a line, since a dict would take several times the memory.
        self._headers = ""
        self._expose: str | None = None
        self._uploads: dict[int | None, StoredFile] = {}
        self._latest: ServerTurn | None = None
        self._turn_count = 0
        self._lookups: UploadLookups | None = None
        # This is set while the parts of a history are arriving.
        self._opening: tuple[SessionDeclare, HistoryAssembler] | None = None

    @property
    def _turn(self) -> ServerTurn | None:
        """The open turn, if any. Its reply can end it without a call to this object."""
        if self._latest and self._latest.ended:
            self._latest = None
        return self._latest

    def set_headers(self, headers: Headers) -> None:
        """Keep the headers that a model may see."""
        self._headers = "\n".join(map(" ".join, headers_for_model(headers).items()))

    # The client's messages

    def receive(self, message: FromClient | ErrorMessage | Unknown, now: float) -> None:
        """Act on a message that the dispatcher has checked against the message table."""
        match message:
            case UserMessage():
                self._on_message(message, now)
            case ToolOutput():
                self._on_output(message, now)
            case ToolUpdate():
                self._on_update(message, now)
            case TurnCancel():
                self._on_cancel(now)
            case SessionCompact():
                self._open_turn(None, message, now)
            case SessionDeclare():
                self._on_declare(message, now)
            case HistoryPart():
                self._on_history_part(message, now)
            case SessionResume() if self._random:
                self._channel.events.append(ResumeWanted(self._channel.account.user, message))
            case SessionResume():
                self._channel.fail(Code.NO_SESSION, _NO_SESSION, now)
            case ErrorMessage() if message.ends == "turn":
                self._on_error(message, now)
            case _:
                # mypy fails on this line if a message of the client has no case above.
                notice: ErrorMessage | Unknown = message
                self._channel.events.append(notice)

    def _on_declare(self, declare: SessionDeclare, now: float) -> None:
        """Keep the client's context, and open the session unless its history is still to come."""
        channel, conversation, caps = self._channel, self._conversation, declare.client_caps
        wanted, user = declare.reasoning or Reasoning(), channel.account.user
        try:
            reasoning = resolve(wanted)
            if fault := option_fault(declare.options or ()):
                raise Malformed(fault)
        except Malformed as error:
            raise Malformed(f"session.declare: {error}") from None
        conversation.reserve(weigh(declare.environment) + sum(map(weigh, declare.modules)))
        conversation.reserve(weigh(declare.instructions or "") + weigh(declare.options or ""))
        conversation.update_tools(declare.tools, ())
        self._expose = reasoning.expose
        self._files.peer_takes_files = caps is None or has_cap(caps, CAP_FILES)
        self._context = ModelRequest(
            user=user,
            conversation=(),
            model=declare.model,
            instructions=declare.instructions,
            environment=declare.environment or {},
            modules=declare.modules,
            effort=reasoning.effort if wanted.effort or wanted.depth is not None else None,
            depth=reasoning.depth or 0,
            options=declare.options or {},
            session_id=self._session_id,
            folder=self._folder(user) if self._folder else None,
            takes_files=self._files.peer_takes_files,
            shows_thinking=reasoning.expose != "never",
        )
        if declare.history_follows:
            self._opening = (
                declare,
                HistoryAssembler(channel.limits, channel.account.new_reservation()),
            )
            channel.waiting_since = now
        elif declare.history is None:
            self._open(declare, [], None, now)
        else:
            self._open(declare, *history.read(declare.history, channel.limits), now)

    def _on_history_part(self, part: HistoryPart, now: float) -> None:
        """Take a part of the history, and open the session after the last."""
        channel = self._channel
        if not self._opening:
            return channel.fail(Code.OUT_OF_ORDER, "session.history came unannounced", now)
        declare, assembler = self._opening
        if whole := assembler.add(part):
            assembler.release()
            self._opening = None
            self._open(declare, *whole, now)
        else:
            channel.waiting_since = now
            if not channel.outbox:
                channel.send(SessionAck(0))

    def _open(
        self, declare: SessionDeclare, past: list[Item], owner: str | None, now: float
    ) -> None:
        """Start from the items of a history, and answer with `session.ready`."""
        channel, conversation = self._channel, self._conversation
        mark = history.owner_mark(channel.account.user)
        first = next((file for item in past for file in named_uploads(item)), None)
        if first and owner not in (None, mark):
            text = f"the history names another user's file, {first.name!r}"
            return channel.fail(Code.NOT_POSSIBLE, text, now)
        conversation.restore(past)
        if first:
            self._look_up(past)
        if self._random and has_cap(declare.client_caps or [], CAP_RESUME):
            channel.resume_token = self._random(24).hex()
        channel.events.append(declare)
        tools, reasoning = tuple(conversation.tools), resolve(declare.reasoning or Reasoning())
        token = channel.resume_token
        channel.send(SessionReady(self._session_id, tools, reasoning, [*self._caps], mark, token))
        channel.start_counting(bool(token))

    def _look_up(self, items: list[Item]) -> None:
        """Search for the uploads that `items` name. No turn starts its model meanwhile."""
        user = self._channel.account.user
        lookups = self._files.lookups or UploadLookups(self._conversation, user, self._find_upload)
        lookups.add(items)
        self._files.lookups = self._lookups = lookups

    def _on_message(self, message: UserMessage, now: float) -> None:
        """Open a turn with the user's message, unless it names what this server does not have."""
        parts: list[Image | StoredFile] = []
        fault = option_fault(message.options or ())
        for each in message.attachments or ():
            if not isinstance(each, int):
                parts.append(self._upload_named(from_user(each)))
            elif each in self._uploads:
                parts.append(self._uploads[each])
            else:
                fault = (
                    f"the attachment {each!s:.30} is not an upload that finished in this session"
                )
        if fault:
            return self._channel.refuse(Code.NOT_POSSIBLE, fault, "turn", now)
        self._open_turn(Message("user", (message.content, *parts)), message, now)

    def _upload_named(self, part: Image | NamedUpload) -> Image | StoredFile:
        """Return this session's own upload for `part` if there is one, which saves a search."""
        if isinstance(part, NamedUpload):
            for file in islice(reversed(self._uploads.values()), _RECENT_UPLOADS):
                if (file.name, file.size, file.sha256) == (part.name, part.size, part.sha256):
                    return file
        return part

    def _open_turn(
        self, said: Message | None, message: UserMessage | SessionCompact, now: float
    ) -> None:
        """Open a turn for what the user has `said`, or else for a compaction."""
        channel, conversation, context = self._channel, self._conversation, self._context
        assert context
        if channel.ending:
            return channel.refuse(Code.NOT_POSSIBLE, "the session is ending", "turn", now)
        if said is None:
            kept = {n: v for n, v in context.options.items() if n not in NOT_FOR_A_SUMMARY}
            context = attrs.evolve(context, options=kept, compact=True)
            context = attrs.evolve(context, takes_files=False, shows_thinking=False)
        else:
            if isinstance(message, UserMessage) and (options := message.options):
                conversation.reserve(size := weigh(options))
                conversation.reserve(-size)  # They last only for this turn, but must fit.
                context = attrs.evolve(context, options={**context.options, **options})
            conversation.ask(said)
            if len(said.content) > 1 and named_uploads(said):
                self._look_up([said])
        self._turn_count += 1
        request_id = (
            valid_request_id(message.request_id) or f"{self._session_id}.{self._turn_count}"
        )
        traceparent = valid_traceparent(message.traceparent)
        context = attrs.evolve(context, request_id=request_id, traceparent=traceparent)
        # A client asks a restored session again only if it has not had this confirmation.
        channel.delivery.acknowledge()
        chunks = ChunkWriter(channel, self._expose)
        files = ModelFiles(channel, self._files, self._make_source)
        headers = dict(line.split(" ", 1) for line in self._headers.splitlines())
        self._latest = ServerTurn(
            channel, conversation, context, headers, chunks, files, not said, now
        )
        self._settle_turn(now)

    def _on_output(self, output: ToolOutput, now: float) -> None:
        """Take a tool's output. One for a turn that has ended is dropped."""
        turn, call_id, results = self._turn, output.call_id, self._conversation.round
        if turn and call_id in results and results[call_id] is None:
            turn.answer(output, now)
        elif call_id in results or not self._conversation.call_ids.get(call_id):
            text = f"no tool call {call_id[:100]!r} waits for an output"
            self._channel.refuse(Code.NOT_POSSIBLE, text, "message", now)

    def _on_update(self, update: ToolUpdate, now: float) -> None:
        """Change the tools for the next reply."""
        try:
            # A declare's bad entries are skipped, and `accepted_tools` shows that. An update has
            # no reply that could show it, so a bad entry is an error.
            if not all(entry.spec for entry in update.add):
                raise BadUpdate("tool.update: each entry of `add` must be a function with a name")
            if self._channel.within_rate(now):
                self._conversation.update_tools(update.add, update.remove)
        except BadUpdate as error:
            self._channel.refuse(Code.NOT_POSSIBLE, str(error), "message", now)

    def _on_cancel(self, now: float) -> None:
        """Stop the model."""
        if self._channel.within_rate(now) and self._turn:
            self._turn.done("cancelled", now)

    def _on_error(self, error: ErrorMessage, now: float) -> None:
        """End the open turn without an answer, since an error is never answered."""
        if self._turn or error.scope != "turn":
            self._channel.events.append(error)
        if self._turn:
            self._turn.stop("cancelled", now)

    def on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """Answer a message that has exceeded a limit, and end as little as possible.

        The turn ends if the client would otherwise wait for it for ever. The session ends only if
        it could not go on without the message.
        """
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

    # Files

    def on_offer(self, transfer: Transfer, now: float) -> None:
        """Do nothing, since an upload belongs to no turn until a message attaches it."""

    def on_file_event(self, event: FileEvent) -> None:
        """Remember a finished upload for later messages, and tell the turn of a failed file."""
        transfer = event.transfer
        if isinstance(event, FileDone) and not transfer.sending:
            self._uploads[transfer.transfer_id] = event.file
            if len(self._uploads) > self._channel.limits.max_session_files:
                del self._uploads[next(iter(self._uploads))]
        elif isinstance(event, FileFailed) and self._turn:
            self._turn.files.on_failed(transfer, event.error)

    # Waiting and closing

    def settle(self, now: float) -> None:
        """Let the open turn go on if its files are ready, and bring the account up to date."""
        self._settle_turn(now)
        self._channel.account.update(self._files.transfers.started, self.small_items(), now)

    def small_items(self) -> int:
        """Return what the session keeps beside its conversation, in the account's small items."""
        channel = self._channel
        kept = len(self._uploads) + len(channel.outbox) + len(self._headers) // SMALL_ITEM_SIZE
        return 0 if channel.closed else kept + channel.delivery.measure() // SMALL_ITEM_SIZE

    def _settle_turn(self, now: float) -> None:
        # A history's files can take long to hash. So `session.ready` goes out without them, and
        # the first turn waits for them here.
        if self._files.lookups:
            return
        missing, self._lookups = self._lookups and self._lookups.missing, None
        if (turn := self._turn) and missing and not turn.compacts:
            text = f"the attachment {missing!r} is not among this user's uploads"
            turn.fail(Code.NOT_POSSIBLE, text, now)
        elif turn:
            turn.settle(now)

    def deadline(self) -> float | None:
        """Return when the declare or a tool output is late, or when a keep-alive is due."""
        limits, since = self._channel.limits, self._channel.waiting_since
        if not self._turn:
            if self._opening:
                return since + limits.body_timeout
            return since + limits.declare_timeout if self._channel.state is NEW else None
        if self._conversation.round:
            return since + limits.tool_timeout
        return since + min(limits.ping_interval, limits.silence_timeout / 4)

    def on_deadline(self, now: float) -> None:
        """Fail the session or the turn whose message is late, or keep a silent turn alive."""
        channel, turn = self._channel, self._turn
        if self._opening:
            channel.exceed("body_timeout", now)
        elif not turn:
            text = f"no session.declare came: {channel.limits.exceeded('declare_timeout')}"
            channel.fail(Code.NO_DECLARE, text, now)
        elif self._conversation.round:
            text = f"a tool output is late: {channel.limits.exceeded('tool_timeout')}"
            turn.fail(Code.TOOL_TIMEOUT, text, now)
        else:
            turn.chunks.keep_alive()
            channel.waiting_since = now

    @property
    def busy(self) -> bool:
        """Whether a turn is open, which a graceful end waits for."""
        return self._turn is not None

    def on_close(self, closed: Closed, now: float) -> None:
        """Stop the open turn, and free the session's memory at once."""
        if self._turn:
            ending, lost = self._channel.ending, isinstance(closed.cause, ConnectionLost)
            shutdown = ending and ending.reconnect
            self._turn.stop(
                "disconnected" if lost else "shutdown" if shutdown else "cancelled", now
            )
        self._conversation.release()
        self._uploads.clear()
        self._channel.account.update(self._files.transfers.started, 0, now)
        if self._opening:
            self._opening[1].release()
        self._context = self._latest = self._opening = None
        self._headers = ""
