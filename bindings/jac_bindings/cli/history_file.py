"""The file in which `jac-proto ask --history` keeps a conversation.

Over JAC it holds `session.history` as it is, so a program can share it with the command. Over the
Responses API it holds the next request's `input`. The file is replaced after each turn, so one that
we have not written is refused: it may be the user's only copy of something else.
"""

import json
import os
import secrets
from typing import Any, Literal

import msgspec

from jac_bindings.cli.options import check_files
from jac_bindings.store import disk
from jac_proto._support.jsontext import dumps
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS
from jac_proto.session.history import ClientHistory

# JSON's escapes take up to six bytes for a character.
_LARGEST_FILE = 6 * DEFAULT_LIMITS.max_conversation_size
_FOREIGN = "this is not a conversation that --history has kept"


class ResponsesHistory(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The file's content over the Responses API."""

    version: Literal[1]
    input: list[dict[str, Any]]
    model: str | None = None
    """The model that answered last. A request to compact must name one."""


class HistoryFile:
    """Reads the file at once, and raises OSError or LocalProtocolError with its name."""

    def __init__(self, name: str, jac: bool) -> None:
        self.name = name
        self._path = os.path.realpath(name)  # A symlink should go on pointing to the conversation.
        if not os.access(os.path.dirname(self._path), os.W_OK):
            raise OSError(f"{name}: its folder is missing or cannot be written")
        self._first = data = self._read()
        self._ours = [data]
        try:
            self.loaded = _parse(data, jac)
            """The conversation that the file held, or None if it was missing or empty."""
        except (ValueError, RecursionError) as error:
            raise LocalProtocolError(f"{name}: the history is not JSON: {error}") from None
        except LocalProtocolError as error:
            raise LocalProtocolError(f"{name}: {error}") from None

    def save(self, history: object) -> None:
        """Replace the file in one step, unless another program has written it. Raises OSError."""
        data, found = dumps(history) + b"\n", self._read()
        if found and found not in self._ours:
            raise OSError(f"{self.name}: another program has changed it, so it is left as it is")
        if found == data or (found == self._first and json.loads(data) == self.loaded):
            return
        self._ours = [found, data]  # After Ctrl-C in the next lines, the file may hold either.
        draft = os.path.join(os.path.dirname(self._path), f".jac-{secrets.token_hex(8)}.tmp")
        try:
            disk.save(self._path, data, draft, durable=True)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None
        finally:
            if os.path.exists(draft):
                disk.remove(draft)

    def _read(self) -> bytes:
        try:
            check_files([self.name])
        except FileNotFoundError:
            return b""
        if os.path.getsize(self.name) > _LARGEST_FILE:
            raise OSError(f"{self.name}: too large to be a conversation")
        with open(self.name, "r+b") as file:  # This mode refuses a file that is read-only.
            return file.read()


def _parse(data: bytes, jac: bool) -> dict[str, Any] | None:
    if not (text := data.decode(json.detect_encoding(data))).strip():
        return None
    value = json.loads(text)
    if not (isinstance(value, dict) and "version" in value):
        raise LocalProtocolError(_FOREIGN)
    if ("input" if jac else "items") in value:
        needed = "an http:// or https://" if jac else "a ws:// or wss://"
        raise LocalProtocolError(f"this conversation needs {needed} URL")
    if jac:
        ClientHistory(DEFAULT_LIMITS).restore(value)
        if value.keys() - {"version", "owner", "items"}:
            raise LocalProtocolError(_FOREIGN)
    elif isinstance(version := value["version"], int) and version > 1:
        raise LocalProtocolError(
            f"the history has the newer version {version}, and this jac-proto reads 1"
        )
    else:
        try:
            msgspec.convert(value, ResponsesHistory)
        except msgspec.ValidationError as error:
            raise LocalProtocolError(f"the history is malformed: {error!s:.300}") from None
    return value
