"""`jac-proto trace`."""

import argparse
import contextlib
import os
import sys
from typing import IO

from jac_bindings.cli.terminal import complain, one_line
from jac_bindings.cli.timeline import json_lines, mermaid, timeline
from jac_proto.testing import replay
from jac_proto.trace import TraceError, TraceReader

_FORMATS = {"timeline": timeline, "jsonl": json_lines, "mermaid": mermaid}
_CUT_SHORT = "the trace is cut short; it was read up to its last whole record"
_CONTEXT = 100


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments."""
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
    # A message can be megabytes long, so show the place where the two part.
    shared = os.path.commonprefix([found.recorded, found.replayed])  # noqa: RUF071
    start = max(0, len(shared) - _CONTEXT)
    print(f"first difference at record {found.number}")
    for label, text in (("trace: ", found.recorded), ("engine:", found.replayed)):
        part = text[start : start + 3 * _CONTEXT]
        print(
            f"  {label} {'…' * bool(start)}{one_line(part)}{'…' * (start + len(part) < len(text))}"
        )
    return 1
