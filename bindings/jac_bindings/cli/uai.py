"""`jac-proto uai`, which drafts, validates, converts, seals, signs and verifies UAI-1 packets."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jac_bindings.cli.terminal import UsageError, complain, one_line
from jac_proto import uai
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.uai.signing import require_extra

_VALIDATOR = uai.Author(uai.Party("validator", "jac-proto"))
_READER = uai.Party("reader", "anyone")
_FILE = "a packet in any form, or - for stdin"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the actions of `uai` and their arguments."""
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(name: str, action: Callable[[Any], int], summary: str) -> argparse.ArgumentParser:
        command = actions.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        return command

    draft = add("draft", _draft, "write a valid packet to stdout, for you to edit and seal")
    validate = add("validate", _validate, "check packets; exits 1 if any has an error")
    validate.add_argument("files", nargs="+", metavar="FILE", help=_FILE)
    validate.set_defaults(key=None, signature=None)
    convert = add("convert", _convert, "write a packet to stdout in another form")
    convert.add_argument("--to", required=True, choices=uai.FORMS, help="the form to write")
    seal = add("seal", _seal, "write a packet to stdout with a new checksum")
    seal.add_argument("--to", default="keyed", choices=uai.FORMS, help="default: keyed")
    keygen = add("keygen", _keygen, "make a private key file, and write its public key to stdout")
    keygen.add_argument("file", metavar="KEYFILE", help="where to put the private key")
    sign = add("sign", _sign, "write a sealed packet's detached signature to stdout")
    sign.add_argument("--key", required=True, metavar="KEYFILE", help="private key: JWK or PEM")
    verify = add("verify", _validate, "validate a packet and check its signature")
    verify.add_argument("files", nargs=1, metavar="FILE", help=_FILE)
    verify.add_argument("--key", required=True, metavar="KEYFILE", help="public key: JWK or PEM")
    verify.add_argument("--signature", required=True, metavar="FILE", help="what 'sign' wrote")
    add("registry", _registry, "write the registry to stdout as JSON")
    schema = add("schema", _schema, "write a profile's JSON Schema to stdout")
    for command in draft, schema:
        command.add_argument("profile", choices=list(uai.DEFAULT_REGISTRY.profiles))
    for command in convert, seal, sign:
        command.add_argument("file", metavar="FILE", help=_FILE)
    for command in validate, verify:
        command.add_argument(
            "--at", type=_time, metavar="TIME", help="such as 2026-04-22T16:00:00Z; default: now"
        )
        command.add_argument(
            "--json", action="store_true", help="one conformance result packet a line"
        )


def run(args: argparse.Namespace) -> int:
    """Run one action."""
    try:
        return int(args.action(args))
    except uai.InvalidPacket as error:
        complain(f"{args.file}: {error}")
        return 1


def _draft(args: argparse.Namespace) -> int:
    drafts = {packet.profile: packet for packet in _drafts(time.time())}
    return _write(uai.encode(drafts[args.profile], "keyed"), "keyed")


def _drafts(now: float) -> list[uai.Packet[Any]]:
    """Return a packet of each profile. None of them expires, since editing one takes time."""
    agent = uai.Author(uai.Party("agent", "your-agent"))
    service = uai.Author(uai.Party("service", "your-service"))
    body = uai.IntentRequest(intent="your-intent", subject="your-subject", parameters={})
    request = agent.packet(service.party, body, now, mode="async")
    statement = uai.CapabilityStatement(
        operations=[body.intent],
        profiles=list(service.registry.profiles),
        endpoints=[uai.Address("http-keyed", "https://service.example/uai")],
        bindings=["http-keyed"],
        channels=["public-web"],
    )
    verdict = uai.validate(request, now).as_result(uai.Artifact(request.message_id))
    return [
        request,
        service.result(request, {"answer": "your-answer"}, now),
        service.status(service.accept(request, now), "running", now, progress=50),
        service.error(request, "task_failed", "what went wrong", now),
        service.packet(agent.party, statement, now),
        service.packet(agent.party, verdict, now),
    ]


def _validate(args: argparse.Namespace) -> int:
    if [*args.files, args.key, args.signature].count("-") > 1:
        raise UsageError("stdin can be read only once")
    key = signature = None
    if args.key is not None:
        key, data = _key(args.key), _read(args.signature)
        signature = data.decode(json.detect_encoding(data), "replace")
    status = 0
    for name in args.files:
        try:
            data = _read(name)
        except OSError as error:
            complain(f"{name}: {error.strerror}")
            status = 1
            continue
        now = time.time() if args.at is None else args.at
        report = uai.validate(data, now, key=key, signature=signature)
        if args.json:
            whole = len(data) <= DEFAULT_LIMITS.max_packet_size
            artifact = uai.Artifact(
                one_line(name)[-2048:] or "?", uai.digest(data) if whole else None
            )
            packet = _VALIDATOR.packet(_READER, report.as_result(artifact), time.time())
            _write(uai.encode(packet), "minified")
        else:
            _describe(name, report)
        status |= not report.valid
    return status


def _describe(name: str, report: uai.Report) -> None:
    lines = [f"{name}: valid, at level {report.level}" if report.valid else f"{name}: invalid"]
    lines += [f"{issue.severity} {issue}" for issue in report.issues]
    lines += [f"not checked {claim.path}: {claim.reason}" for claim in report.unchecked]
    text = "\n  ".join(map(one_line, lines))
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def _convert(args: argparse.Namespace) -> int:
    return _write(uai.encode(_read(args.file), args.to), args.to)


def _seal(args: argparse.Namespace) -> int:
    return _write(uai.encode(uai.seal(_read(args.file)), args.to), args.to)


def _sign(args: argparse.Namespace) -> int:
    if args.file == args.key == "-":
        raise UsageError("stdin can be read only once")
    print(uai.sign(_read(args.file), _key(args.key)))
    return 0


def _keygen(args: argparse.Namespace) -> int:
    if args.file == "-":
        raise UsageError("name a file for the private key; stdout gets the public one")
    require_extra()
    from joserfc.jwk import ECKey

    key = ECKey.generate_key("P-256", {"alg": "ES256", "use": "sig"}, auto_kid=True)
    # The file must not replace an existing key, or be readable by others even for a moment.
    with open(args.file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        print(json.dumps(key.as_dict(private=True), indent=2), file=file)
    return _show(key.as_dict(private=False))


def _registry(args: argparse.Namespace) -> int:
    return _show(uai.DEFAULT_REGISTRY.export())


def _schema(args: argparse.Namespace) -> int:
    return _show(uai.DEFAULT_REGISTRY.json_schema(args.profile))


def _time(text: str) -> float:
    try:
        seconds = uai.parse_time(text)
        uai.format_time(seconds)
    except (ValueError, OverflowError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return seconds


def _key(name: str) -> uai.Key:
    try:
        return uai.Key(_read(name))
    except LocalProtocolError as error:
        raise LocalProtocolError(f"{name}: {error}") from None


def _read(name: str) -> bytes:
    """Return the file's bytes, or just enough of them to be refused as too large."""
    size = DEFAULT_LIMITS.max_packet_size + 1
    if name == "-":
        return sys.stdin.buffer.read(size)
    with Path(name).open("rb") as file:
        return file.read(size)


def _show(value: Any) -> int:
    print(json.dumps(value, indent=2))
    return 0


def _write(data: bytes, form: uai.Form) -> int:
    if sys.stdout.isatty():
        if form == "cbor":
            raise UsageError("CBOR is binary; send it to a file or a pipe")
        # JSON leaves some characters unescaped that a terminal acts on. Escaping them does not
        # change the packet.
        data = "".join(
            char if char.isprintable() or char == "\n" else json.dumps(char)[1:-1]
            for char in data.decode()
        ).encode()
    sys.stdout.buffer.write(data + b"\n" if form in ("minified", "keyless") else data)
    return 0
