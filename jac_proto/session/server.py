"""The server's side of a JAC session."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, Unpack

import attrs

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.model import Message as Said
from jac_proto.model import ModelRequest, SendFile, StoredFile, Usage
from jac_proto.session.base import Closed, Session
from jac_proto.session.conversation import ITEM_SIZE, BadUpdate, Conversation, weigh
from jac_proto.session.options import SessionOptions
from jac_proto.session.reasoning import resolve
from jac_proto.session.states import IDLE, NEW, READY, TOOLS
from jac_proto.session.turn import ReplyWanted, Turn
from jac_proto.transfer.events import FileDone, FileEvent, FileFailed
from jac_proto.transfer.memory import MemorySource
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codec import Malformed
from jac_proto.wire.codes import CAP_CANCEL, CAP_FILES, Code
from jac_proto.wire.messages import (
    MESSAGES,
    ErrorMessage,
    Message,
    Reasoning,
    SessionDeclare,
    SessionReady,
    ToolOutput,
    ToolUpdate,
    Unknown,
    UserMessage,
    has_cap,
)

if TYPE_CHECKING:
    from pathlib import Path

ServerEvent: TypeAlias = SessionDeclare | ReplyWanted | ErrorMessage | Unknown | FileEvent | Closed


class ServerOptions(SessionOptions, total=False):
    """The settings of a server session."""

    folder: Callable[[str], Path | None]
    """Gives a user's `ModelRequest.folder`."""
    make_source: Callable[[str, SendFile], Source]
    """Turns a user and a model's `SendFile` into a source. By default only bytes are known."""
    random: Callable[[int], bytes]


def _memory_source(user: str, file: SendFile) -> Source:
    if isinstance(file.source, Source):
        return file.source
    if isinstance(file.source, bytes) and file.name:
        return MemorySource(file.name, file.source)
    raise LocalProtocolError("this server sends only a Source, or bytes with a name")


class ServerSession(Session[ServerEvent]):
    """A server over whole WebSocket messages, for a `user` whom you have authenticated."""

    role = "server"

    def __init__(self, now: float, user: str = "default", **options: Unpack[ServerOptions]) -> None:
        self._folder = options.pop("folder", None)
        self._make_source = options.pop("make_source", _memory_source)
        self._session_id = options.pop("random", os.urandom)(12).hex()
        super().__init__(now, options)
        self._files.user = user
        self._conversation = Conversation(self.limits)
        self._context: ModelRequest | None = None
        self._expose: str | None = None
        self._takes_files = True
        self._uploads: dict[int | None, StoredFile] = {}
        self._turn: Turn | None = None
        self._total_tokens = 0
        self._setup["session_id"] = self._session_id
        self._open(now)

    @property
    def user(self) -> str:
        """Whose session this is."""
        return self._files.user or ""

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file. It is offered when the limit on transfers allows."""
        if not self._takes_files:
            raise LocalProtocolError(f"the client does not list {CAP_FILES}")
        return super().send_file(source, now)

    # The client's messages

    def _on_message(self, message: Message, now: float) -> None:
        try:
            match message:
                case ToolOutput():
                    self._on_tool_output(message, now)
                case UserMessage():
                    self._on_user_message(message, now)
                case SessionDeclare():
                    self._on_declare(message, now)
                case ToolUpdate():
                    self._on_tool_update(message, now)
                case _:
                    if self._within_rate(now) and self._turn:
                        self._turn.done("cancelled", now)
        except Malformed as error:
            self._fail(Code.MALFORMED, f"session.declare: {error}", now)
        except BadUpdate as error:
            self._refuse(Code.NOT_POSSIBLE, str(error), "message", now)
        except LimitExceeded as error:
            self._on_limit(error, MESSAGES[type(message)][0], now)

    def _on_declare(self, declare: SessionDeclare, now: float) -> None:
        if not self._move("session.declare"):
            return self._fail(Code.DECLARED_TWICE, "session.declare may be sent only once", now)
        wanted = declare.reasoning or Reasoning()
        reasoning = resolve(wanted)
        self._conversation.reserve(weigh(declare.environment) + sum(map(weigh, declare.modules)))
        self._conversation.update_tools(declare.tools, ())
        self._expose = reasoning.expose
        self._takes_files = declare.client_caps is None or has_cap(declare.client_caps, CAP_FILES)
        self._context = ModelRequest(
            user=self.user,
            conversation=(),
            model=declare.model,
            environment=declare.environment or {},
            modules=declare.modules,
            effort=reasoning.effort if wanted.effort or wanted.depth is not None else None,
            depth=reasoning.depth or 0,
            folder=self._folder(self.user) if self._folder else None,
            takes_files=self._takes_files,
        )
        self._events.append(declare)
        self._move("session.ready")
        tools = tuple(self._conversation.tools)
        self._send(SessionReady(self._session_id, tools, reasoning, [CAP_FILES, CAP_CANCEL]))

    def _on_user_message(self, message: UserMessage, now: float) -> None:
        if self.turn_state is not IDLE:
            return self._fail(Code.OUT_OF_ORDER, "user.message came during a turn", now)
        ids = message.attachments or ()
        if missing := [number for number in ids if number not in self._uploads]:
            text = f"the attachment {missing[0]} is not an upload that finished in this session"
            return self._refuse(Code.NOT_POSSIBLE, text[:200], "turn", now)
        if self._ending:
            return self._refuse(Code.NOT_POSSIBLE, "the session is ending", "turn", now)
        self._conversation.reserve(weigh(message.content) + ITEM_SIZE * (4 + len(ids)))
        files = [self._uploads[number] for number in ids]
        self._conversation.items.append(Said("user", (message.content, *files)))
        self._move_turn("user.message")
        self._turn = Turn(self, self._expose, now)
        self._turn.ask_model()

    def _on_tool_update(self, update: ToolUpdate, now: float) -> None:
        # `accepted_tools` shows what a declare lost. An update has no reply that could.
        if not all(entry.spec for entry in update.add):
            raise BadUpdate("tool.update: each entry of `add` must be a function with a name")
        if self._within_rate(now):
            self._conversation.update_tools(update.add, update.remove)

    def _on_tool_output(self, output: ToolOutput, now: float) -> None:
        turn, call_id = self._turn, output.call_id
        in_round = turn is not None and call_id in turn.round
        if turn and in_round and turn.round[call_id] is None:
            turn.answer(output, now)
        elif in_round or not self._conversation.call_ids.get(call_id):
            text = f"no tool call {call_id[:100]!r} waits for an output"
            self._refuse(Code.NOT_POSSIBLE, text, "message", now)

    def _on_limit(self, error: LimitExceeded, name: str | None, now: float) -> None:
        """Refuse as little as possible, but leave no client waiting for a turn."""
        if self.state is not READY:
            super()._on_limit(error, name, now)
        elif name == "tool.output" and self._turn and self._turn.round:
            self._turn.fail(Code.LIMIT, str(error), now)
        elif name == "user.message" and not self._turn:
            self._refuse(Code.LIMIT, str(error), "turn", now)
        elif name in ("tool.output", "tool.update"):
            self._refuse(Code.LIMIT, str(error), "message", now)
        else:
            super()._on_limit(error, name, now)

    def _refuse(self, code: Code, text: str, scope: str, now: float) -> None:
        if self._within_rate(now):
            self._send(ErrorMessage(code.value, text, scope))

    def _on_turn_error(self, error: ErrorMessage, now: float) -> None:
        assert self._turn
        self._events.append(error)
        self._turn.stop(now)

    def _on_file_event(self, event: FileEvent) -> None:
        super()._on_file_event(event)
        transfer = event.transfer
        if isinstance(event, FileDone) and not transfer.sending:
            self._uploads[transfer.transfer_id] = event.file
            if len(self._uploads) > self.limits.max_session_files:
                del self._uploads[next(iter(self._uploads))]
        elif isinstance(event, FileFailed) and self._turn and self._turn.waits_for(transfer):
            self._report_unsent(transfer.name, event.error.reason)

    # For the turn

    def _request(self) -> ModelRequest:
        assert self._context
        conversation = self._conversation
        return attrs.evolve(
            self._context,
            conversation=tuple(conversation.items),
            tools=tuple(conversation.tools.values()),
        )

    def _send_model_file(self, file: SendFile, now: float) -> Transfer | None:
        source = self._make_source(self.user, file)
        self._note("file", now, source.name, source.mime, True)
        self._conversation.reserve(4 * ITEM_SIZE)  # Bounds the queue of a model that never stops.
        if self._takes_files:
            return self._add_file(source, now)
        self._report_unsent(source.name, f"the client does not list {CAP_FILES}")
        return None

    def _report_unsent(self, name: str, why: str) -> None:
        text = f"the file {name[:200]!r} could not be offered: {why}"
        self._send(ErrorMessage(Code.NOT_POSSIBLE.value, text, "message"))

    def _forget_turn(self, usage: Usage) -> int:
        self._turn = None
        self._total_tokens += usage.input_tokens + usage.output_tokens
        return self._total_tokens

    # Waiting and closing

    def _settle(self, now: float) -> None:
        if self._turn:
            self._turn.settle(now)
        super()._settle(now)

    def _busy(self) -> bool:
        return self.transferring or self._turn is not None

    def _on_close(self, closed: Closed, now: float) -> None:
        if self._turn:
            self.turn_state = IDLE
            self._turn.stop(now)
        self._conversation.clear()
        self._context = None

    def _deadline(self) -> float | None:
        if self.state is NEW:
            return self._waiting_since + self.limits.declare_timeout
        if self.turn_state is TOOLS:
            return self._waiting_since + self.limits.tool_timeout
        return None

    def _on_deadline(self, now: float) -> None:
        if self._turn:
            text = f"a tool output is late: {self.limits.exceeded('tool_timeout')}"
            self._turn.fail(Code.TOOL_TIMEOUT, text, now)
        else:
            text = f"no session.declare came: {self.limits.exceeded('declare_timeout')}"
            self._fail(Code.NO_DECLARE, text, now)
