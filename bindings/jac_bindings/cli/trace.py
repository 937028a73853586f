"""`jac-proto trace`, which shows a recorded session in one of three formats, or replays it.

A trace holds a peer's text, so each format gives lines that are safe to show on a terminal.
"""

import argparse
import base64
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple

from jac_bindings.cli.terminal import complain, one_line
from jac_proto.errors import JacError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.session.trace import START, Binary, TraceError, TraceReader, TraceRecord
from jac_proto.testing import replay
from jac_proto.wire.codec import decode
from jac_proto.wire.messages import AssistantChunk

_PEER = {"client": "server", "server": "client"}
_WIDTH, _DIAGRAM_WIDTH = 120, 60

_CONTEXT = 100

_STREAMED = ("assistant.chunk", "file.data", "file.ack", "session.ack")

# These records are shown as notes. Others, such as `timer` and `listen`, matter only to a replay.
_NOTES = {
    "drop": "no connection",
    "open": "connected again",
    "no_session": "no such session to resume",
    "shut_down": "the server is shutting down",
}

_CUT_SHORT = "the trace is cut short; it was read up to its last whole record"

# Only letters, digits and harmless marks reach a diagram as they are. Even ":" can be syntax.
_NOT_PLAIN = re.compile(r"[^\w .,=/+?!…()-]")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the actions of `trace` and their arguments."""
    parser.description = "Read a trace that --trace, trace= or traces= has recorded."
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, action, summary in (
        ("show", _show, "print the session"),
        ("replay", _replay, "feed it to a fresh engine, and name the first difference"),
    ):
        command = actions.add_parser(name, help=summary, description=summary)
        command.add_argument("path", metavar="FILE", help="the trace, or - for stdin")
        command.set_defaults(action=action)
        if action is _show:
            command.add_argument(
                "--format", choices=list(_FORMATS), default="timeline", help="default: %(default)s"
            )


def run(args: argparse.Namespace) -> int:
    """Show or replay the trace."""
    piped = args.path == "-"
    with contextlib.nullcontext(sys.stdin.buffer) if piped else open(args.path, "rb") as file:
        try:
            return int(args.action(file, args))
        except TraceError as error:
            raise TraceError(f"{'stdin' if piped else args.path}: {error}") from None


def _show(file: IO[bytes], args: argparse.Namespace) -> int:
    reader = TraceReader(file)
    for line in _FORMATS[args.format](reader):
        print(line)
    if reader.cut_short:
        complain(_CUT_SHORT)
    return 0


def _replay(file: IO[bytes], args: argparse.Namespace) -> int:
    result = replay(file)
    if result.cut_short:
        complain(_CUT_SHORT)
    if (found := result.difference) is None:
        sessions = f"{result.sessions} session" + "s" * (result.sessions != 1)
        print(f"no difference in {result.records:,} records of {sessions}")
        return 0
    # A message can be megabytes long, so show only the place where the two begin to differ.
    shared = os.path.commonprefix([found.recorded, found.replayed])  # noqa: RUF071
    start = max(0, len(shared) - _CONTEXT)
    print(f"first difference at record {found.number}")
    for label, text in (("trace: ", found.recorded), ("engine:", found.replayed)):
        part = text[start : start + 3 * _CONTEXT]
        print(
            f"  {label} {'…' * bool(start)}{one_line(part)}{'…' * (start + len(part) < len(text))}"
        )
    return 1


def timeline(records: Iterable[TraceRecord]) -> Iterator[str]:
    """Yield a line for each message, with its record's number, time, direction and fields."""
    for step in _steps(records):
        way = {"client": "C->S", "server": "S->C"}.get(step.sender or "", "    ")
        text = _shorten(f"{step.name} {step.detail}", _WIDTH)
        yield f"{step.number:>6} {step.time:9.3f}  {way}  {text}"


def json_lines(records: Iterable[TraceRecord]) -> Iterator[str]:
    """Yield each record whole, as a line of ASCII JSON. File bytes are base64."""
    for record in records:
        head = {"number": record.number, "kind": record.kind, "time": record.time}
        yield json.dumps(head | record.fields, default=lambda data: base64.b64encode(data).decode())


def mermaid(records: Iterable[TraceRecord]) -> Iterator[str]:
    """Yield the lines of a sequence diagram. A run of chunks, file data or acks is one arrow."""
    for index, step in enumerate(_fold_streams(_steps(records))):
        if not index:
            yield from ("sequenceDiagram", "    participant client", "    participant server")
        text = _shorten(f"{step.name} {step.detail}", _DIAGRAM_WIDTH) or "?"
        text = _NOT_PLAIN.sub(lambda found: f"#{ord(found[0])};", text)
        if step.sender:
            yield f"    {step.sender}->>{_PEER[step.sender]}: {text}"
        else:
            yield f"    Note over client,server: {text}"


_FORMATS = {"timeline": timeline, "jsonl": json_lines, "mermaid": mermaid}


class _Step(NamedTuple):
    """One line to show: a message from `sender`, or a note about the session if that is None."""

    number: int
    time: float
    sender: str | None
    name: str
    detail: str = ""
    size: int = 0


def _steps(records: Iterable[TraceRecord]) -> Iterator[_Step]:
    role, start = "", 0.0
    # A session's last messages are recorded after its close, so the close is shown after them.
    closing: list[_Step] = []
    for record in records:
        kind, fields = record.kind, record.fields
        if kind == START:
            role, start = fields["setup"]["role"], start if role else record.time
        at = record.number, record.time - start
        if kind == START:
            yield from closing
            closing = []
            yield _Step(*at, None, "opened,", f"as seen by the {role}")
        elif kind == "closed":
            cause = fields["cause"]
            detail = f"with {fields['code']}" + f", {cause}" * bool(cause)
            closing.append(_Step(*at, None, "closed", detail))
        elif kind in _NOTES:
            cause = fields.get("cause") or ""
            yield _Step(*at, None, _NOTES[kind] + ":" * bool(cause), cause)
        elif kind == "resume":  # The request came on a connection that has a trace of its own.
            name, detail, _ = _describe(fields["message"])
            yield _Step(*at, "client", name, detail)
        elif kind in ("in", "out"):
            for message in fields["messages"]:
                name, detail, size = _describe(message)
                yield _Step(*at, role if kind == "out" else _PEER[role], name, detail, size)
    yield from closing


def _fold_streams(steps: Iterable[_Step]) -> Iterator[_Step]:
    for streaming, run in groupby(steps, lambda step: step.name in _STREAMED):
        if not streaming:
            yield from run
            continue
        totals: dict[tuple[str, str | None], tuple[_Step, int, int]] = {}
        for step in run:
            first, count, size = totals.get((step.name, step.sender), (step, 0, 0))
            totals[step.name, step.sender] = first, count + 1, size + step.size
        for first, count, size in totals.values():
            detail = f"x{count}" + f", {size:,} bytes" * bool(size)
            yield first if count == 1 else first._replace(detail=detail)


def _describe(message: str | Binary) -> tuple[str, str, int]:
    """Return a message's type, its other fields, and its count of file bytes."""
    if not isinstance(message, str):
        if "id" not in message:
            return "(unreadable)", f"{message['size']} bytes", 0
        where = f"transfer_id={message['id']} offset={message.get('offset', 0)}"
        return "file.data", f"{where} size={message['size']}", message["size"]
    try:
        read = decode(message, DEFAULT_LIMITS)
        fields: dict[str, Any] = json.loads(message)
        name = fields.pop("type")
        fields.pop("resume_token", None)  # It is masked, and would only crowd out other fields.
        if isinstance(read, AssistantChunk):
            fields = fields.get("delta") or {}
        shown = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
    except (JacError, ValueError, RecursionError):
        return "(unreadable)", message, 0
    return name, " ".join(shown), 0


def _shorten(text: str, width: int) -> str:
    line = one_line(text[: 2 * width])
    return line if max(len(line), len(text) // 2) <= width else line[: width - 1] + "…"
