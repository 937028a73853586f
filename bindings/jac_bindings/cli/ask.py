"""`jac-proto ask`, which asks a server over JAC or the Responses API, once or in a conversation.

Only the answer goes to stdout, so that it can be piped. Everything else goes to stderr.

Each protocol has a chat class with `ask`, `compact` and `history`. Either keeps the conversation on
this side, so that it outlives the server. `_Conversation` runs the turns and saves what they leave.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterable
from typing import Any, Self, TextIO

from jac_bindings.cli.history_file import HistoryFile, ResponsesHistory
from jac_bindings.cli.options import (
    add_client_arguments,
    add_trace_arguments,
    api_key,
    check_files,
    checked_url,
    trace_path,
)
from jac_bindings.cli.progress import Notices, Progress, say
from jac_bindings.cli.prompt import END_OF_INPUT, questions
from jac_bindings.cli.terminal import UsageError, complain, key_hint, printable
from jac_bindings.images import image_file
from jac_bindings.store import state_folder
from jac_bindings.threads import Responses, Session, connect
from jac_proto._support.surrogates import Mender
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import DEPTHS, Usage
from jac_proto.responses import Event, ItemAdded, ReasoningDelta, ResponseError, TextDelta, message
from jac_proto.responses.response import member
from jac_proto.session.client_turn import TurnError, TurnResult
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import AssistantChunk, ErrorMessage

_COMPACT = "/compact"
_LIBRARY_ADVICE = "; session.compact() makes room in the conversation"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ask`."""
    parser.description = (
        "Ask a server. The answer goes to stdout; thinking, usage and progress go to stderr."
        " Without TEXT, the question is stdin if that is piped, and otherwise a conversation"
        f" starts, in which Ctrl-C cancels a turn or a line and {END_OF_INPUT} leaves."
        f" The question {_COMPACT} replaces the older part of a conversation with a summary."
    )
    add_client_arguments(parser, "ws(s)://host speaks JAC, http(s)://host the Responses API")
    parser.add_argument("text", nargs="?", metavar="TEXT", help="the question")
    parser.add_argument("--model", metavar="M", help="the model to ask for")
    parser.add_argument("--effort", choices=list(DEPTHS), help="how hard the model should think")
    parser.add_argument(
        "--attach",
        action="append",
        default=[],
        metavar="FILE",
        help="goes with the first question: any file over JAC, an image otherwise; may be repeated",
    )
    parser.add_argument("--files", metavar="DIR", help="keep the files that a JAC server sends")
    parser.add_argument(
        "--history", metavar="FILE", help="carry on from this file, and keep the conversation in it"
    )
    add_trace_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Ask once, or until the user leaves."""
    jac = checked_url(args.url).scheme.startswith("ws")
    if args.files and not jac:
        raise UsageError("--files needs a ws:// or wss:// URL")
    if trace_path(args) and not jac:
        raise UsageError("--trace needs a ws:// or wss:// URL")
    if args.history == "":
        raise UsageError("--history needs the name of a file")
    check_files(args.attach)
    file = HistoryFile(args.history, jac) if args.history else None
    if args.text is None and not sys.stdin.isatty():
        args.text = _read_stdin()
    if args.text is not None and not (args.text.strip() or args.attach):
        raise UsageError("the question is empty")
    with (_JacChat if jac else _ResponsesChat)(args, file.loaded if file else None) as chat:
        conversation = _Conversation(chat, file, lasting=bool(file) or args.text is None)
        try:
            if args.text is None:
                conversation.converse()
            else:
                return conversation.turn(args.text)
        finally:
            conversation.save()  # More of a cancelled turn may have come since it was saved.
    return 0


class _Conversation:
    """Runs turns. It is `lasting` if a later question can follow, in this run or another."""

    def __init__(
        self, chat: _JacChat | _ResponsesChat, file: HistoryFile | None, lasting: bool
    ) -> None:
        self._chat = chat
        self._file = file
        self._lasting = lasting

    def converse(self) -> None:
        """Run a turn for each question that the user types. No failure of a turn ends this."""
        self.save()
        for question in questions():
            try:
                self.turn(question)
            except KeyboardInterrupt:
                say("[cancelled]")

    def turn(self, text: str) -> int:
        """Ask or compact, and return the exit status."""
        self.save()  # If another program has changed the file, fail before the model is paid.
        try:
            if text.strip() == _COMPACT and self._lasting:
                usage = self._chat.compact()
                say("[the conversation was compacted]")
                _show_ending(usage, None)
            else:
                self._chat.ask(text)
        except JacError as error:
            complain(self._explain(error, text))
            return 1
        finally:
            self.save()
        return 0

    def save(self) -> None:
        """Bring the file up to date, if there is one."""
        if self._file:
            self._file.save(self._chat.history)

    def _explain(self, error: JacError, question: str) -> str:
        text = str(error).partition(_LIBRARY_ADVICE)[0]
        if not self._lasting or question.strip() == _COMPACT:
            return text + key_hint(error)
        if (isinstance(error, TurnError) and error.overflowed) or (
            isinstance(error, ResponseError) and error.code == "context_length_exceeded"
        ):
            return f"{text}; send {_COMPACT} to make room, and then ask again"
        if isinstance(error, TurnError) and error.code == "session_lost":
            return f"{text}; the conversation is kept, so you can ask again"
        # Only a Responses server knows which items it takes, so it finds the damage in a file.
        if self._file and (getattr(error, "param", None) or "").startswith("input["):
            return f"{text}; the input is the conversation in {self._file.name}, then the question"
        return text + key_hint(error)


class _JacChat:
    """A conversation over JAC. If its session ends, the next question opens another."""

    def __init__(self, args: argparse.Namespace, history: dict[str, Any] | None) -> None:
        self._args = args
        self._first_history = history
        self._answer = _Printer()
        self._notices = Notices(lambda line: self._answer.note(f"[{line}]"))
        self._attachments: list[Transfer] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._notices)
            self._session = self._connect(self._first_history, self._args.trace)
            stack.push(lambda *error: self._session.__exit__(*error))
            if self._args.attach:
                self._attachments = self._session.send_files(self._args.attach)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @property
    def history(self) -> object:
        return self._session.history

    def ask(self, text: str) -> None:
        try:
            result = self._show_turn(text)
        except TurnError as error:
            _show_files(error.partial)
            raise
        reason = result.finish_reason
        _show_ending(result.usage, None if reason == "stop" else reason)
        _show_files(result)

    def compact(self) -> Usage | None:
        return self._open_session().compact().usage

    def _show_turn(self, text: str) -> TurnResult:
        self._answer = answer = _Printer()
        with self._open_session().ask(text, self._attachments) as turn, answer:
            self._attachments = []
            for event in turn:
                self._notices.reconnecting = False
                if isinstance(event, AssistantChunk):
                    answer.thinking(event.thinking)
                    answer.text(event.content)
                elif isinstance(event, ErrorMessage):
                    answer.note(f"jac-proto: the server says: {event.message}")
        return turn.result()

    def _open_session(self) -> Session:
        self._notices.reconnecting = False
        if self._session.closed:
            self._session.close()
            self._session = self._connect(self._session.history, None)
            untraced = ", without a trace" if self._args.trace else ""
            say(f"[the session had ended; a new one goes on from its history{untraced}]")
        return self._session

    def _connect(self, history: dict[str, Any] | None, trace: str | None) -> Session:
        args = self._args
        return connect(
            args.url,
            api_key=api_key(),
            allow_cleartext=args.allow_cleartext,
            reconnect="always",
            history=history,
            model=args.model,
            effort=args.effort,
            expose="always",
            files=args.files,
            tokens=state_folder(),
            on_transfer=Progress(),
            trace=trace,
            trace_files=args.trace_files,
        ).open()


class _ResponsesChat:
    """A conversation over the Responses API. Only a turn that reaches its end is kept."""

    def __init__(self, args: argparse.Namespace, history: dict[str, Any] | None) -> None:
        self.history = ResponsesHistory(**history) if history else ResponsesHistory(1, [])
        self._images = [image_file(path) for path in args.attach]
        self._model = args.model
        self._fields: dict[str, Any] = {"reasoning": {"effort": args.effort}} if args.effort else {}
        self._client = Responses(args.url, api_key=api_key(), allow_cleartext=args.allow_cleartext)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._client.close()

    def ask(self, text: str) -> None:
        said = [*self.history.input, message("user", text, *self._images)]
        with self._client.stream(model=self._model, input=said, **self._fields) as stream:
            with _Printer() as answer:
                _show_events(stream, answer)
                response = stream.result()
                if not answer.started:  # Some servers answer whole, with no deltas.
                    answer.text(response.text)
            model = member(response.data, "model", str) or None
            self.history = ResponsesHistory(1, stream.history, model)
        self._images = []
        cut = response.status != "completed"
        _show_ending(response.usage, (response.incomplete_reason or "?") if cut else None)

    def compact(self) -> Usage | None:
        if not self.history.input:
            return None
        model = self._model or self.history.model
        response = self._client.compact(model=model, input=self.history.input)
        if not response.output:
            raise ResponseError("the server gave an empty compaction")
        self.history.input = response.output
        return response.usage


def _read_stdin() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(DEFAULT_LIMITS.max_message_size + 1)
    except UnicodeDecodeError:
        raise LocalProtocolError("stdin is not UTF-8 text") from None
    if len(text) > DEFAULT_LIMITS.max_message_size:
        raise DEFAULT_LIMITS.exceeded("max_message_size")
    return text.rstrip("\n")


def _show_events(events: Iterable[Event], answer: _Printer) -> None:
    commentary = set()
    for event in events:
        if isinstance(event, ItemAdded) and event.item.get("phase") == "commentary":
            commentary.add(event.output_index)
        elif isinstance(event, TextDelta) and not (event.raw and event.output_index in commentary):
            answer.text(event.delta)
        elif isinstance(event, TextDelta | ReasoningDelta):
            answer.thinking(event.delta)


def _show_files(result: TurnResult) -> None:
    for transfer in result.transfers:
        if transfer.file:
            say(f"saved {transfer.file.path}")
        elif transfer.declined:
            say(f"the server offered {transfer.name}; pass --files DIR to keep it")


def _show_ending(usage: Usage | None, cut_short: str | None) -> None:
    """Show what a reply cost, and why it stopped if it did so early."""
    if cut_short:
        say(f"[the answer was cut short: {cut_short}]")
    if usage and usage != Usage():
        thinking = f", {usage.thinking_tokens} of them thinking" if usage.thinking_tokens else ""
        say(f"[tokens: {usage.input_tokens} in, {usage.output_tokens} out{thinking}]")


class _Printer:
    """Prints one reply. Leaving its `with` block ends any open line."""

    def __init__(self) -> None:
        self.started = False
        """True once any of the answer has been shown."""
        self._text = _TextWriter(sys.stdout)
        self._thinking = _TextWriter(sys.stderr)

    def __enter__(self) -> _Printer:
        return self

    def __exit__(self, *error: object) -> None:
        self._thinking.end_line()
        self._text.end_line()

    def text(self, piece: str) -> None:
        """Show a piece of the answer."""
        if piece:
            self.started = True
            self._thinking.end_line()
            self._text.write(piece)

    def thinking(self, piece: str) -> None:
        """Show a piece of the reasoning."""
        if piece:
            self._thinking.write(piece)

    def note(self, line: str) -> None:
        """Show a line of our own on stderr, and leave the answer on stdout as it is."""
        if self._thinking.in_line or (self._text.in_line and sys.stdout.isatty()):
            print(file=sys.stderr)
        say(line)


class _TextWriter:
    """Writes streamed text, which is escaped for a terminal and left as it is for a pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._terminal = stream.isatty()
        self._mender = Mender()
        self._pending_cr = ""
        self.in_line = False

    def write(self, piece: str) -> None:
        text, self._pending_cr = self._pending_cr + self._mender.mend(piece), ""
        if text[-1:] == "\r":  # A CR may be half of a CRLF, so it waits for the next piece.
            text, self._pending_cr = text[:-1], text[-1]
        self._put(text)

    def end_line(self) -> None:
        self._put(self._pending_cr + self._mender.rest())
        self._pending_cr = ""
        if self.in_line:
            self._put("\n")

    def _put(self, text: str) -> None:
        if text:
            self.in_line = not text.endswith("\n")
            self._stream.write(printable(text) if self._terminal else text)
            self._stream.flush()
