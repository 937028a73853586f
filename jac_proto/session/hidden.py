"""Keeps keys out of a trace. Stars of the same length stand in, so that it replays alike."""

import re
from typing import Any

from jac_proto.jsontext import dumps, utf8
from jac_proto.trace import START

_LONG = 12  # A shorter secret could be part of another word, or of the format itself.
_JSON_KINDS = ("in", "out", "send")
_PROSE_KINDS = ("text", "thinking", "fail", "end", "transport", "closed", "refuse")
_STRING = r'"(?:[^"\\]|\\.)*+"?'  # One that never ends is read once, not from each quote in it.
_FORMAT = "type|version|scope|role|name|mime|token|data|sha256|owner|session_id|id|call_id"
# What a session acts on must stay as it is: those fields, lists of names, and the names of fields.
_VALUES = re.compile(
    rf'"(?:{_FORMAT})"\s*:\s*{_STRING}|"(?:\w+_caps|accepted_tools|remove)"\s*:\s*\[[^\]]*+'
    rf"|{_STRING}\s*:|({_STRING})"
)
_WORD_START = r"(?:(?<![A-Za-z0-9\\])|(?<=\\[\\bfnrt])|(?<=\\u....))"  # Perhaps after an escape.


class Hidden:
    """A long secret is hidden wherever it stands, and a short one as a whole word of a text."""

    def __init__(self) -> None:
        self._long: dict[bytes, None] = {}
        self._in_json: dict[re.Pattern[str], str] = {}
        self._in_prose: dict[re.Pattern[str], str] = {}

    def add(self, secret: str) -> None:
        """Hide one more."""
        escaped = dumps(secret)[1:-1]
        if len(secret) >= _LONG:
            self._long |= dict.fromkeys((escaped, utf8(secret)))
        else:
            stars = "*" * len(escaped)
            self._in_prose[_word("(?<![A-Za-z0-9])", secret)] = stars
            self._in_json[_word(_WORD_START, escaped.decode())] = stars

    def in_fields(self, kind: str, value: Any) -> Any:
        """The fields of a record of this `kind`, without the short secrets."""
        if not self._in_prose:
            return value
        if isinstance(value, list | tuple):
            return [self.in_fields(kind, each) for each in value]
        if isinstance(value, dict) and kind == START and "declare" in value:
            return {**value, "declare": self.in_fields(kind, value["declare"])}
        if isinstance(value, bytes):
            return self.in_fields("in", value.decode()).encode()
        if isinstance(value, str) and kind in _JSON_KINDS:
            return _VALUES.sub(lambda it: _starred(it[1], self._in_json) if it[1] else it[0], value)
        if isinstance(value, str) and kind in _PROSE_KINDS:
            return _starred(value, self._in_prose)
        return value

    def in_record(self, record: bytes) -> bytes:
        """A record without the long secrets."""
        for secret in self._long:
            record = record.replace(secret, b"*" * len(secret))
        return record


def _word(start: str, word: str) -> re.Pattern[str]:
    return re.compile(f"{start}{re.escape(word)}(?![A-Za-z0-9])")


def _starred(text: str, words: dict[re.Pattern[str], str]) -> str:
    for word, stars in words.items():
        text = word.sub(stars, text)
    return text
