"""The arguments and environment variables that several commands share."""

import argparse
import os
import stat

from jac_bindings.cli.terminal import UsageError
from jac_proto._transport.http.url import Url, parse_url
from jac_proto.errors import LocalProtocolError

_KEY_HELP = "The API key comes from JAC_API_KEY. SSL_CERT_FILE names other roots to trust."


def add_client_arguments(parser: argparse.ArgumentParser, url_help: str) -> None:
    """Add `URL` and `--allow-cleartext`."""
    parser.add_argument("url", metavar="URL", help=url_help)
    add_cleartext_argument(parser)
    parser.epilog = _KEY_HELP


def add_cleartext_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--allow-cleartext`."""
    parser.add_argument(
        "--allow-cleartext",
        action="store_true",
        help="send the key without TLS to a host that is not loopback",
    )


def add_trace_arguments(
    parser: argparse.ArgumentParser,
    metavar: str = "FILE",
    help: str = "record the JAC session in this new file",
) -> None:
    """Add `--trace` and `--trace-files`."""
    parser.add_argument("--trace", metavar=metavar, help=help)
    parser.add_argument("--trace-files", action="store_true", help="record files' bytes too")


def trace_path(args: argparse.Namespace) -> str | None:
    """Return the value of `--trace`. Raises UsageError if it is empty, or needed and missing."""
    path: str | None = args.trace
    if not path and (args.trace_files or path is not None):
        raise UsageError("name where to record with --trace")
    return path


def api_key(variable: str = "JAC_API_KEY") -> str | None:
    """Return the key in the environment, without the line end that a saved file leaves on it."""
    return os.environ.get(variable, "").strip() or None


def checked_url(text: str) -> Url:
    """Parse a URL from the command line. Raises UsageError for a bad one."""
    try:
        return parse_url(text)
    except LocalProtocolError as error:
        raise UsageError(str(error)) from None


def check_files(paths: list[str]) -> None:
    """Raise OSError unless each path is a regular file, so as to fail before anything is sent."""
    for path in paths:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise OSError(f"{path}: not a regular file")
