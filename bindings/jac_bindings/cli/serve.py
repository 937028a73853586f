"""`jac-proto serve`."""

import argparse
import asyncio
import contextlib
import signal
import ssl
import sys

from jac_bindings.asyncio import Server, serve
from jac_bindings.cli.keyfile import key_fault, read_key_file, read_keys
from jac_bindings.cli.limits import add_limit_arguments, chosen_limits
from jac_bindings.cli.logs import log, start_logging
from jac_bindings.cli.options import (
    add_cleartext_argument,
    add_trace_arguments,
    api_key,
    check_files,
    trace_path,
)
from jac_bindings.cli.terminal import UsageError, one_line
from jac_bindings.cli.upstream import add_upstream_arguments, chosen_model
from jac_proto.http.url import Url


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments."""
    parser.description = (
        "Serve JAC and the Responses API on one port. Without --upstream the model is echo,"
        " a scripted stand-in. Ctrl-C or SIGTERM lets running work finish for a few seconds."
        " SIGHUP reads the key file and the certificate again."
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
    add(
        "--origin",
        action="append",
        default=[],
        metavar="URL",
        help="let this origin's web pages use the server; may be repeated",
    )
    add("--log-json", action="store_true", help="write the log as one JSON object on each line")
    add_limit_arguments(parser)
    add_upstream_arguments(parser)
    add_cleartext_argument(parser)
    add_trace_arguments(parser, "DIR", "record each JAC session in a file of its own here")


def run(args: argparse.Namespace) -> int:
    """Serve until a signal comes."""
    if args.cert_key and not args.cert:
        raise UsageError("--cert-key needs --cert")
    limits = chosen_limits(args)
    server = serve(
        chosen_model(args, limits),
        args.host,
        args.port,
        ssl=_tls(args.cert, args.cert_key) if args.cert else None,
        keys=read_keys(args.key_file) if args.key_file else _single_key(args.host),
        origins=args.origin,
        limits=limits,
        files=args.files,
        traces=trace_path(args),
        trace_files=args.trace_files,
    )
    start_logging(args.log_json)
    _allow_many_sockets()
    asyncio.run(_serve(server, args))
    return 0


async def _serve(server: Server, args: argparse.Namespace) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        loop.call_soon_threadsafe(stop.set)

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, _reload, server, args)
    async with server:
        print(f"listening on {server.url}", flush=True)
        if server.service.keys.made_key:
            print(f"export JAC_API_KEY={server.key}", flush=True)
        await stop.wait()


def _single_key(host: str) -> str | None:
    """Return JAC_API_KEY. A key that is easy to guess will do only on loopback."""
    key = api_key()
    if key and not Url("http", host.lower(), 0).is_loopback and (fault := key_fault(key)):
        raise UsageError(
            f"JAC_API_KEY {fault}, and --host is not loopback, so it needs a random key;"
            ' make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
        )
    return key


def _reload(server: Server, args: argparse.Namespace) -> None:
    """Read each file by itself, so that a bad certificate cannot keep a revoked key alive."""
    if args.key_file:
        _reload_keys(server, args.key_file)
    if args.cert:
        try:
            server.ssl = _tls(args.cert, args.cert_key, ask=False)
        except OSError as error:
            log.error("the certificate was not reloaded: %s", one_line(str(error)))
        else:
            log.info("reloaded %s", args.cert)
    if not (args.key_file or args.cert):
        log.info("reloaded nothing, since there is no --key-file or --cert")


def _reload_keys(server: Server, path: str) -> None:
    """Admit the keys on the good lines and no others, even if that leaves none."""
    try:
        found = read_key_file(path)
    except OSError as error:
        log.error(
            "the keys were not reloaded, so the old ones still work: %s", one_line(str(error))
        )
        return
    server.replace_keys(found.keys)
    for number, fault in found.faults.items():
        log.error("%s, line %d admits nobody: %s", path, number, fault)
    if not found.keys:
        log.error("%s has no valid key, so every client is refused", path)
    log.info("reloaded %s", path)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError("must be a number from 0 to 65535")
    return int(text)


def _tls(cert: str, key: str | None, ask: bool = True) -> ssl.SSLContext:
    """Without `ask`, an encrypted private key fails, since a prompt would stop the whole server."""
    check_files([cert, key or cert])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, None if ask else b"")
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
