"""The arguments of `jac-proto serve` that make it a gateway."""

import argparse
from typing import Any

from jac_bindings.cli.options import api_key, checked_url
from jac_bindings.cli.terminal import UsageError
from jac_bindings.models import Upstream, echo
from jac_proto import jsontext
from jac_proto.errors import JacError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Model

_LISTS = {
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


def add_upstream_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments."""
    group = parser.add_argument_group("gateway", "All but --upstream may be repeated.")
    group.add_argument(
        "--upstream", metavar="URL", help="pass requests on to this Responses server"
    )
    for flag, (metavar, text) in _LISTS.items():
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)


def chosen_model(args: argparse.Namespace, limits: Limits) -> Model:
    """The upstream that the arguments describe, or else `echo`."""
    if bool(args.upstream) != bool(args.model):
        raise UsageError("--upstream and --model go together")
    if not args.upstream:
        for flag in _LISTS:
            if getattr(args, flag[2:].replace("-", "_")):
                raise UsageError(f"{flag} needs --upstream")
        return echo
    if not checked_url(args.upstream).scheme.startswith("http"):
        raise UsageError("--upstream needs an http:// or https:// URL")
    models = _pairs("--model", [text if "=" in text else f"{text}={text}" for text in args.model])
    fields = _pairs("--upstream-field", args.upstream_field)
    headers = _pairs("--upstream-header", args.upstream_header)
    for name, variable in _pairs("--upstream-header-env", args.upstream_header_env).items():
        if not (value := api_key(variable)):
            raise UsageError(f"--upstream-header-env {name}: that variable is not set")
        headers[name] = value
    return Upstream(
        args.upstream,
        models,
        api_key("JAC_UPSTREAM_KEY"),
        args.allow_cleartext,
        options={name: _value(name, text) for name, text in fields.items()},
        headers=headers,
        allow=args.upstream_allow,
        limits=limits,
    )


def _pairs(flag: str, texts: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):  # The text is not quoted, since it may be a secret.
            raise UsageError(f"{flag} needs {_LISTS[flag][0]}")
        if name in pairs:
            raise UsageError(f"{flag} is given twice for one name")
        pairs[name] = value
    return pairs


def _value(name: str, text: str) -> Any:
    """JSON, or a bare word as a string, since shells eat quotes."""
    try:
        return jsontext.loads(text, DEFAULT_LIMITS)
    except (ValueError, JacError) as error:
        if text.startswith(("{", "[", '"', "'")) or text in ("True", "False", "None"):
            raise UsageError(f"--upstream-field {name} is not valid JSON: {error}") from None
        return text
