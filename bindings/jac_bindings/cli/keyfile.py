"""The file behind `--key-file`: a user's name and key on each line."""

import re

from jac_proto.errors import LocalProtocolError

_LINE = re.compile(r"([\w.@+-]+)\s+([!-~]+)")


def read_keys(path: str) -> dict[str, str]:
    """Each user's key. No error quotes the file, since any word in it may be a key."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except UnicodeDecodeError:
        raise LocalProtocolError(f"{path} is not UTF-8 text") from None
    keys: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if line and not line.startswith("#"):
            if not (found := _LINE.fullmatch(line)):
                raise LocalProtocolError(
                    f"{path}, line {number}: expected a user's name, a space and an ASCII key"
                )
            if found[1] in keys:
                raise LocalProtocolError(f"{path}, line {number}: this user already has a key")
            keys[found[1]] = found[2]
    if not keys:
        raise LocalProtocolError(f"{path} has no keys")
    return keys
