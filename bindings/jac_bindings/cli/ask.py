"""`jac-proto ask`, which asks a server over JAC or the Responses API, once or in a conversation.

Only the answer goes to stdout, so that it can be piped. Everything else goes to stderr.
"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import locale
import sys
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from jac_bindings.cli.options import (
    add_client_arguments,
    add_trace_arguments,
    api_key,
    check_files,
    checked_url,
    trace_path,
)
from jac_bindings.cli.progress import Progress, say
from jac_bindings.cli.terminal import UsageError, complain, printable
from jac_bindings.images import image_file
from jac_bindings.store import state_folder
from jac_bindings.threads import Responses, connect
from jac_proto._support.surrogates import Mender
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.model import DEPTHS, Usage
from jac_proto.responses import Event, ItemAdded, ReasoningDelta, ResponseError, TextDelta, message
from jac_proto.session.client_turn import TurnError, TurnResult
from jac_proto.wire.messages import AssistantChunk, ErrorMessage

_END_OF_INPUT = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ask`."""
    parser.description = (
        "Ask a server. The answer goes to stdout; thinking, usage and progress go to stderr."
        " Without TEXT, the question is stdin if that is piped, and otherwise a conversation"
        f" starts, in which Ctrl-C cancels a turn or a line and {_END_OF_INPUT} leaves."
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
    add_trace_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Ask once, or until the user leaves."""
    jac = checked_url(args.url).scheme.startswith("ws")
    if args.files and not jac:
        raise UsageError("--files needs a ws:// or wss:// URL")
    if trace_path(args) and not jac:
        raise UsageError("--trace needs a ws:// or wss:// URL")
    check_files(args.attach)
    if args.text is None and not sys.stdin.isatty():
        args.text = _read_stdin()
    if args.text is not None and not (args.text.strip() or args.attach):
        raise UsageError("the question is empty")
    (_over_jac if jac else _over_responses)(args)
    return 0


def _over_jac(args: argparse.Namespace) -> None:
    with connect(
        args.url,
        api_key=api_key(),
        allow_cleartext=args.allow_cleartext,
        model=args.model,
        effort=args.effort,
        expose="always",
        files=args.files,
        tokens=state_folder(),
        on_transfer=Progress(),
        trace=args.trace,
        trace_files=args.trace_files,
    ) as session:
        attachments = session.send_files(args.attach) if args.attach else []

        def ask(text: str) -> None:
            try:
                _show_files(show_turn(text))
            except TurnError as error:
                _show_files(error.partial)
                raise

        def show_turn(text: str) -> TurnResult:
            with session.ask(text, attachments) as turn, _Printer() as answer:
                attachments.clear()
                for event in turn:
                    if isinstance(event, AssistantChunk):
                        answer.thinking(event.thinking)
                        answer.text(event.content)
                    elif isinstance(event, ErrorMessage):
                        complain(f"the server says: {event.message}")
            result = turn.result()
            reason = result.finish_reason
            _show_ending(result.usage, None if reason == "stop" else reason)
            return result

        _converse(args.text, ask)


def _over_responses(args: argparse.Namespace) -> None:
    images = [image_file(path) for path in args.attach]
    fields: dict[str, Any] = {"reasoning": {"effort": args.effort}} if args.effort else {}
    history: list[Any] = []
    with Responses(args.url, api_key=api_key(), allow_cleartext=args.allow_cleartext) as client:

        def ask(text: str) -> None:
            said = [*history, message("user", text, *images)]
            with client.stream(model=args.model, input=said, **fields) as stream:
                with _Printer() as answer:
                    _show_events(stream, answer)
                    response = stream.result()
                    if not answer.started:  # Some servers answer whole, with no deltas.
                        answer.text(response.text)
                history[:] = stream.history
            images.clear()
            cut = response.status != "completed"
            _show_ending(response.usage, (response.incomplete_reason or "?") if cut else None)

        _converse(args.text, ask)


def _converse(text: str | None, ask: Callable[[str], None]) -> None:
    """Call `ask` with `text`, or if that is None with each line that the user types."""
    if text is not None:
        return ask(text)
    # In the C locale, readline takes the bytes of other scripts for editing keys.
    if codecs.lookup(locale.getencoding()).name != "ascii":
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would put its prompt among the answers.
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if sys.stdout.isatty() else "")
        except EOFError:
            return print(file=sys.stderr)
        # Ctrl-C does not leave, since it may have been meant for a turn that has just ended.
        except KeyboardInterrupt:
            print(f"\n[{_END_OF_INPUT} leaves]", file=sys.stderr)
            continue
        try:
            if line.strip():
                ask(line)
        except KeyboardInterrupt:
            say("[cancelled]")
        except (TurnError, ResponseError) as error:
            complain(str(error))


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


class _TextWriter:
    """Writes streamed text, which is escaped for a terminal and left as it is for a pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._terminal = stream.isatty()
        self._mender = Mender()
        self._pending_cr = ""
        self._in_line = False

    def write(self, piece: str) -> None:
        text, self._pending_cr = self._pending_cr + self._mender.mend(piece), ""
        if text[-1:] == "\r":  # A CR may be half of a CRLF, so it waits for the next piece.
            text, self._pending_cr = text[:-1], text[-1]
        self._put(text)

    def end_line(self) -> None:
        self._put(self._pending_cr + self._mender.rest())
        self._pending_cr = ""
        if self._in_line:
            self._put("\n")

    def _put(self, text: str) -> None:
        if text:
            self._in_line = not text.endswith("\n")
            self._stream.write(printable(text) if self._terminal else text)
            self._stream.flush()
