"""The file behind `--key-file`: a user's name and one key on each line."""

import re

from jac_proto.errors import LocalProtocolError

_LINE = re.compile(r"([\w.@+-]+)\s+([!-~]+)")
_HEADING = re.compile(r"(api[_-]?)?(key|token|secret|password)s?:?|[-=_]+", re.IGNORECASE)


def read_keys(path: str) -> dict[str, list[str]]:
    """Each user's keys. No error quotes the file, since any word in it may be a key."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except UnicodeDecodeError:
        raise LocalProtocolError(f"{path} is not UTF-8 text") from None
    keys: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        if not (found := _LINE.fullmatch(line)):
            fault = "expected a user's name, a space and an ASCII key"
        elif _HEADING.fullmatch(found[2]):
            fault = "this looks like a heading, and anyone could guess it; start it with #"
        elif owners.setdefault(found[2], found[1]) != found[1]:
            fault = "another user has the same key"
        else:
            keys.setdefault(found[1], []).append(found[2])
            continue
        raise LocalProtocolError(f"{path}, line {number}: {fault}")
    if not keys:
        raise LocalProtocolError(f"{path} has no keys")
    return keys
