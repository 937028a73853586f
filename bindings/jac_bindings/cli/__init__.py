"""The `jac-proto` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jac_bindings.cli.terminal import UsageError, complain
from jac_proto.errors import JacError

COMMANDS = {
    "demo": "see the engine work against its own server on loopback",
    "serve": "serve JAC and the Responses API on one port",
    "ask": "ask a server, once or interactively",
    "send": "upload files; running it again resumes",
    "check": "test a JAC server rule by rule",
    "trace": "show or replay a recorded session",
    "uai": "validate, convert, seal and sign UAI-1 packets",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 when done, 1 on failure, 2 on wrong usage, 130 on Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _run(words)
        sys.stdout.flush()
    except UsageError as error:
        complain(str(error))
        return 2
    except BrokenPipeError:
        # The reader has left. Keep the interpreter's last flush from reporting it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    except JacError as error:
        complain(str(error))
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
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    if args.version:
        from importlib.metadata import version

        print("jac-proto", version("jac-proto"))
        return 0
    if "run" not in args:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    return int(args.run(args))
