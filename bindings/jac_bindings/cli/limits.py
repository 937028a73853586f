"""The arguments of `jac-proto serve` that set its `Limits`."""

import argparse
import difflib
import re
from typing import Any

import attrs

from jac_bindings.cli.terminal import UsageError
from jac_proto.limits import DEFAULT_LIMITS, GIB, KIB, MIB, Limits

_MEMORY = {"max_memory": "all users", "max_user_memory": "one user"}
_UNITS = {"": 1, "kib": KIB, "mib": MIB, "gib": GIB}
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18}) *([kmg]ib|)")
_SECONDS = re.compile(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) *s?")


def add_limit_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--limit`, `--max-memory` and `--max-user-memory`."""
    parser.add_argument(
        "--limit",
        type=_limit,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a field of Limits, as in max_tool_rounds=50, tool_timeout=30 or"
        " max_body_size=64MiB; may be repeated",
    )
    for name, whose in _MEMORY.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=_mebibytes,
            metavar="MIB",
            help=f"the memory to hold for {whose}"
            f" (default: {getattr(DEFAULT_LIMITS, name) // MIB})",
        )


def chosen_limits(args: argparse.Namespace) -> Limits:
    """Return the default limits with the changes that the arguments ask for."""
    changes: dict[str, Any] = {name: size for name in _MEMORY if (size := getattr(args, name))}
    for name, value in args.limit:
        if name in changes:
            raise UsageError(f"the limit {name} is given twice")
        changes[name] = value
    return Limits(**changes)


def _limit(text: str) -> tuple[str, float]:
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


def _mebibytes(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("must be a whole number of MiB, above 0")
    return int(text) * MIB
