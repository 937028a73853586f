"""The `jac-proto` command, which picks a subcommand and turns its failure into one line.

Each subcommand is a module with `configure(parser)`, which adds its arguments, and `run(args)`,
which returns the exit status.
"""

import argparse
import contextlib
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jac_bindings.cli.terminal import UsageError, complain, key_hint
from jac_proto.errors import JacError

COMMANDS = {
    "demo": "see the engine work against its own server on loopback",
    "serve": "serve JAC and the Responses API on one port",
    "ask": "ask a server, once or interactively",
    "send": "upload files; running it again resumes",
    "check": "test a JAC server rule by rule",
    "trace": "show or replay a recorded session",
    "uai": "draft, validate, convert, seal and sign UAI-1 packets",
}
_WITH_ACTIONS = ("trace", "uai")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status.

    That is 0 when done, 1 on failure, 2 for wrong usage and 130 after Ctrl-C.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    _prepare_streams()
    try:
        status = _run(words)
        sys.stdout.flush()
    except UsageError as error:
        complain(str(error))
        return 2
    except OSError as error:
        with contextlib.suppress(OSError):  # stderr may be the same closed pipe.
            complain(_cause(error))
        _drop_unwritable_output()
        return 1
    except JacError as error:
        complain(f"{error}{key_hint(error)}")
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _run(words: list[str]) -> int:
    parser = _Parser(prog="jac-proto", description="JAC-1.1, the Responses API and UAI-1.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # Load only the command that runs, to start quickly.
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            # `parse_args` refuses `URL --option VALUE TEXT`, and `parse_intermixed_args` refuses a
            # parser that has subcommands of its own.
            parse = command.parse_args if name in _WITH_ACTIONS else command.parse_intermixed_args
            return int(module.run(parse(words[1:])))
    if parser.parse_args(words).version:
        from importlib.metadata import version

        print("jac-proto", version("jac-proto"))
        return 0
    parser.error(f"name a command: {', '.join(COMMANDS)}")


class _Parser(argparse.ArgumentParser):
    """Raises UsageError where argparse would print its whole usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The parent process has closed this stream.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or a pipe gets the same bytes everywhere. Windows would use a code page, such
            # as GBK, that lacks most characters, and would turn a CRLF into CR CR LF.
            if not stream.isatty():
                encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
                stream.reconfigure(encoding=encoding, newline="\n")
            stream.reconfigure(errors="backslashreplace")


def _cause(error: OSError) -> str:
    closed = isinstance(error, BrokenPipeError)
    if sys.platform == "win32":  # Windows reports a write to a closed pipe as an invalid argument.
        closed |= error.errno == errno.EINVAL and not (error.filename or error.winerror)
    if closed:
        return "the output's reader has closed the pipe"
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def _drop_unwritable_output() -> None:
    """Keep the interpreter's last flush from reporting the failure again."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
