"""`jac-proto serve`, which turns its arguments into a server and runs that until a signal comes."""

import argparse
import asyncio
import contextlib
import difflib
import errno
import json
import logging
import os
import re
import signal
import ssl
import sys
from datetime import UTC, datetime
from typing import Any

import attrs

from jac_bindings._driver.server.service import access_log
from jac_bindings.asyncio import Server, serve
from jac_bindings.cli.keyfile import key_fault, read_key_file, read_keys
from jac_bindings.cli.options import (
    add_cleartext_argument,
    add_trace_arguments,
    api_key,
    check_files,
    checked_url,
    trace_path,
)
from jac_bindings.cli.terminal import UsageError, one_line, printable
from jac_bindings.models import Upstream, echo
from jac_bindings.store import state_folder
from jac_proto._support import jsontext
from jac_proto._transport.http.url import Url
from jac_proto.errors import JacError
from jac_proto.limits import DEFAULT_LIMITS, GIB, KIB, MIB, Limits
from jac_proto.model import Model
from jac_proto.transfer.names import hashed

_MEMORY_FLAGS = {"max_memory": "all users", "max_user_memory": "one user"}

_UPSTREAM_FLAGS = {
    "--model": ("M", "a model to offer; NAME=M offers it under another name"),
    "--upstream-field": ("NAME=JSON", "set a field of every upstream request; null drops it"),
    "--upstream-header": ("NAME=VALUE", "send this header to the upstream"),
    "--upstream-header-env": ("NAME=VAR", "the same, with a secret value from the variable VAR"),
    "--upstream-allow": (
        "NAME",
        "let clients send this field, tool type, item type or header, such as service_tier, mcp"
        " or session-id; '*' allows everything but headers",
    ),
}

_UNITS = {"": 1, "kib": KIB, "mib": MIB, "gib": GIB}
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18}) *([kmg]ib|)")
_SECONDS = re.compile(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) *s?")

log = logging.getLogger("jac_proto.command")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `serve`."""
    parser.description = (
        "Serve JAC and the Responses API on one port. Without --upstream the model is echo,"
        " a scripted stand-in. Ctrl-C lets running work finish for a few seconds, and SIGTERM"
        " for --drain. SIGHUP reads the key file and the certificate again."
    )
    parser.epilog = (
        "Clients need the key in JAC_API_KEY or one from --key-file. With neither, a key is made"
        " and printed. The upstream's key comes from JAC_UPSTREAM_KEY."
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_parse_port, default=8765, metavar="N", help="0 picks one (default: 8765)")
    add("--unix", metavar="PATH", help="listen on this Unix socket, for this account alone")
    add("--files", metavar="DIR", help="take uploads, into one folder here for each user")
    add(
        "--store",
        metavar="WHERE",
        help="keep stored responses in this SQLite file, at this postgresql:// URL, or in memory"
        " (default: a SQLite file in the state folder)",
    )
    add(
        "--drain",
        type=_parse_seconds,
        default=25.0,
        metavar="SECONDS",
        help="the time that running work gets after SIGTERM (default: 25)",
    )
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
    _add_limit_arguments(parser)
    add_upstream_arguments(parser)
    add_cleartext_argument(parser)
    add_trace_arguments(parser, "DIR", "record each JAC session in a file of its own here")


def run(args: argparse.Namespace) -> int:
    """Serve until a signal comes."""
    if args.cert_key and not args.cert:
        raise UsageError("--cert-key needs --cert")
    limits = _chosen_limits(args)
    model = chosen_model(args, limits)
    tls = _load_certificate(args.cert, args.cert_key) if args.cert else None
    keys = read_keys(args.key_file) if args.key_file else _single_key(args.host)
    store, why = (args.store, "") if args.store is not None else _default_store(args.key_file, keys)
    server = serve(
        model,
        args.host,
        args.port,
        ssl=tls,
        unix=args.unix,
        keys=keys,
        store=store,
        origins=args.origin,
        limits=limits,
        files=args.files,
        traces=trace_path(args),
        trace_files=args.trace_files,
    )
    _start_logging(args.log_json)
    jobs = server.service.store_jobs
    log.info("stored responses are kept in %s%s", jobs.database.name if jobs else "memory", why)
    _allow_many_sockets()
    asyncio.run(_serve(server, args))
    return 0


async def _serve(server: Server, args: argparse.Namespace) -> None:
    stop, loop, signals = asyncio.Event(), asyncio.get_running_loop(), list[int]()

    def on_signal(number: int, frame: object) -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)  # A second signal ends the process at once.
        signals.append(number)
        loop.call_soon_threadsafe(stop.set)

    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, _reload, server, args)
    async with server:
        print(f"listening on {server.unix or server.url}", flush=True)
        if server.service.keys.made_key:
            print(f"export JAC_API_KEY={server.key}", flush=True)
        await stop.wait()
        await server.close(args.drain if signals[0] == signal.SIGTERM else None)


def _default_store(key_file: str | None, keys: object) -> tuple[str, str]:
    """Return where to keep responses without `--store`, and any reason for using memory.

    The file is named after the keys, so that unrelated servers of one account share nothing.
    """
    if not keys:
        return "memory", ", since the server has made a key of its own"
    source = ("file", os.path.abspath(key_file)) if key_file else ("key", str(keys))
    folder = state_folder() / "responses"
    try:
        if not folder.is_absolute():  # The account has no home.
            raise FileNotFoundError(errno.ENOENT, "there is no home folder")
        os.makedirs(folder.parent, 0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        return "memory", f", since {folder} cannot be used: {error.strerror}"
    return str(folder / f"{hashed('store', *source)}.sqlite"), ""


def _allow_many_sockets() -> None:
    """Raise the limit on open files, whose usual 1,024 is far below `max_connections`."""
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _parse_seconds(text: str) -> float:
    if not (found := _SECONDS.fullmatch(text)):
        raise argparse.ArgumentTypeError("must be a number of seconds")
    return float(found[1])


def _parse_port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise argparse.ArgumentTypeError("must be a number from 0 to 65535")
    return int(text)


# Keys and certificates


def _single_key(host: str) -> str | None:
    """Return JAC_API_KEY. A key that is easy to guess will do only on loopback."""
    key = api_key()
    if key and not Url("http", host.lower(), 0).is_loopback and (fault := key_fault(key)):
        raise UsageError(
            f"JAC_API_KEY {fault}, and --host is not loopback, so it needs a random key;"
            ' make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
        )
    return key


def _load_certificate(cert: str, key: str | None, ask: bool = True) -> ssl.SSLContext:
    """Return a server's TLS context. Raises OSError if the files cannot be used.

    Unless `ask` is true, an encrypted private key fails. A prompt for its password would stop a
    running server.
    """
    check_files([cert, key or cert])
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, None if ask else b"")
    except ssl.SSLError:
        raise OSError(f"{cert}: not a PEM certificate with a matching private key") from None
    return context


def _reload(server: Server, args: argparse.Namespace) -> None:
    """Read the keys and the certificate again, as SIGHUP asks.

    Each is loaded by itself, so that a bad certificate cannot keep a revoked key alive.
    """
    if args.key_file:
        _reload_keys(server, args.key_file)
    if args.cert:
        try:
            server.ssl = _load_certificate(args.cert, args.cert_key, ask=False)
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


# Limits


def _add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--limit`, `--max-memory` and `--max-user-memory`."""
    parser.add_argument(
        "--limit",
        type=_parse_limit,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a field of Limits, as in max_tool_rounds=50, tool_timeout=30 or"
        " max_body_size=64MiB; may be repeated",
    )
    for name, whose in _MEMORY_FLAGS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=_parse_mebibytes,
            metavar="MIB",
            help=f"the memory to hold for {whose}"
            f" (default: {getattr(DEFAULT_LIMITS, name) // MIB})",
        )


def _chosen_limits(args: argparse.Namespace) -> Limits:
    """Return the default limits with the changes that the arguments ask for."""
    changes: dict[str, Any] = {
        name: size for name in _MEMORY_FLAGS if (size := getattr(args, name))
    }
    for name, value in args.limit:
        if name in changes:
            raise UsageError(f"the limit {name} is given twice")
        changes[name] = value
    return Limits(**changes)


def _parse_limit(text: str) -> tuple[str, float]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise argparse.ArgumentTypeError("must be NAME=VALUE, as in max_tool_rounds=50")
    fields = attrs.fields_dict(Limits)
    if name not in fields:
        nearest = difflib.get_close_matches(name.lower(), fields, n=1, cutoff=0)[0]
        raise argparse.ArgumentTypeError(f"there is no limit {name}; the nearest is {nearest}")
    if fields[name].type is float:
        found = _SECONDS.fullmatch(value)
        number = float(found[1]) if found else 0
        wanted = "a number of seconds above 0"
    else:
        found = _WHOLE_NUMBER.fullmatch(value.lower())
        number = int(found[1]) * _UNITS[found[2]] if found else 0
        wanted = "a whole number above 0 (a size may end in KiB, MiB or GiB)"
    if not number:
        raise argparse.ArgumentTypeError(f"{name} must be {wanted}, not {value}")
    return name, number


def _parse_mebibytes(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("must be a whole number of MiB, above 0")
    return int(text) * MIB


# The upstream


def add_upstream_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--upstream`, and the arguments that set up the gateway."""
    group = parser.add_argument_group("gateway", "All but --upstream may be repeated.")
    group.add_argument(
        "--upstream", metavar="URL", help="pass requests on to this Responses server"
    )
    for flag, (metavar, text) in _UPSTREAM_FLAGS.items():
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def chosen_model(args: argparse.Namespace, limits: Limits) -> Model:
    """Return the upstream that the arguments describe, or else `echo`."""
    if bool(args.upstream) != bool(args.model):
        raise UsageError("--upstream and --model go together")
    if not args.upstream:
        for flag in _UPSTREAM_FLAGS:
            if getattr(args, flag[2:].replace("-", "_")):
                raise UsageError(f"{flag} needs --upstream")
        return echo
    if not checked_url(args.upstream).scheme.startswith("http"):
        raise UsageError("--upstream needs an http:// or https:// URL")
    models = _parse_pairs(
        "--model", [text if "=" in text else f"{text}={text}" for text in args.model]
    )
    fields = _parse_pairs("--upstream-field", args.upstream_field)
    headers = _parse_pairs("--upstream-header", args.upstream_header)
    for name, variable in _parse_pairs("--upstream-header-env", args.upstream_header_env).items():
        if not (value := api_key(variable)):
            raise UsageError(f"--upstream-header-env {name}: that variable is not set")
        headers[name] = value
    return Upstream(
        args.upstream,
        models,
        api_key("JAC_UPSTREAM_KEY"),
        args.allow_cleartext,
        options={name: _parse_field(name, text) for name, text in fields.items()},
        headers=headers,
        allow=args.upstream_allow,
        limits=limits,
    )


def _parse_pairs(flag: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):  # The text is not quoted, since it may be a secret.
            raise UsageError(f"{flag} needs {_UPSTREAM_FLAGS[flag][0]}")
        if name in pairs:
            raise UsageError(f"{flag} is given twice for one name")
        pairs[name] = value
    return pairs


def _parse_field(name: str, text: str) -> Any:
    """Parse a field's value as JSON. A bare word is a string, since shells remove quotes."""
    try:
        return jsontext.loads(text, DEFAULT_LIMITS)
    except (ValueError, JacError) as error:
        if text.startswith(("{", "[", '"', "'")) or text in ("True", "False", "None"):
            raise UsageError(f"--upstream-field {name} is not valid JSON: {error}") from None
        return text


# The log


def _start_logging(as_json: bool) -> None:
    """Send access records, the command's own messages and all warnings to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    access_log.setLevel(logging.INFO)
    log.setLevel(logging.INFO)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # An exception may quote a peer, whose text must not pass for a line of its own.
        return "\n    ".join(printable(super().format(record)).splitlines())


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if access := getattr(record, "access", None):
            fields = attrs.asdict(access) | {"seconds": round(access.seconds, 6)}
        else:
            fields = {"kind": record.levelname.lower(), "message": super().format(record)}
        return json.dumps({"time": when, **fields})
