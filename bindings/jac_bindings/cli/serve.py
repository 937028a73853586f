"""`jac-proto serve`."""

import argparse
import asyncio
import contextlib
import logging
import signal
import ssl
import sys

from jac_bindings.asyncio import Server, serve
from jac_bindings.cli.keyfile import read_keys
from jac_bindings.cli.options import (
    add_cleartext_argument,
    add_trace_arguments,
    api_key,
    check_files,
    trace_path,
)
from jac_bindings.cli.terminal import UsageError, printable
from jac_bindings.cli.upstream import add_upstream_arguments, chosen_model


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments."""
    parser.description = (
        "Serve JAC and the Responses API on one port. Without --upstream the model is echo,"
        " a scripted stand-in. Ctrl-C or SIGTERM lets running work finish for a few seconds."
    )
    parser.epilog = (
        "Clients need the key in JAC_API_KEY or one from --key-file. With neither, a key is made"
        " and printed. The upstream's key comes from JAC_UPSTREAM_KEY."
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8765, metavar="N", help="0 picks one (default: %(default)s)")
    add("--files", metavar="DIR", help="take uploads, into one folder here for each user")
    add("--key-file", metavar="FILE", help="a user's name, a space and a key on each line")
    add("--cert", metavar="FILE", help="serve TLS with this PEM certificate chain")
    add("--cert-key", metavar="FILE", help="its private key, if that is in a file of its own")
    add_upstream_arguments(parser)
    add_cleartext_argument(parser)
    add_trace_arguments(parser, "DIR", "record each JAC session in a file of its own here")


def run(args: argparse.Namespace) -> int:
    """Serve until a signal comes."""
    if args.cert_key and not args.cert:
        raise UsageError("--cert-key needs --cert")
    server = serve(
        chosen_model(args),
        args.host,
        args.port,
        ssl=_tls(args.cert, args.cert_key) if args.cert else None,
        keys=read_keys(args.key_file) if args.key_file else api_key(),
        files=args.files,
        traces=trace_path(args),
        trace_files=args.trace_files,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    _allow_many_sockets()
    asyncio.run(_serve(server))
    return 0


async def _serve(server: Server) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        loop.call_soon_threadsafe(stop.set)

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    async with server:
        print(f"listening on {server.url}", flush=True)
        if server.service.keys.made_key:
            print(f"export JAC_API_KEY={server.key}", flush=True)
        await stop.wait()


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError("must be a number from 0 to 65535")
    return int(text)


def _tls(cert: str, key: str | None) -> ssl.SSLContext:
    check_files([cert, key or cert])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key)
    except ssl.SSLError:
        raise OSError(f"{cert}: not a PEM certificate with a matching private key") from None
    return context


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 descriptors is far below `max_connections`."""
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
