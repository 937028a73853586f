"""Takes secrets out of text: out of errors, logs, reports and traces.

Only a whole, exact occurrence of a secret is replaced. A gateway passes its upstream's errors on,
and an upstream quotes a client's bad values back, so a client can have any text redacted and read
the result. If a prefix or a near match made any difference, the client could find the key one
character at a time.

A long secret is replaced wherever it stands. A short one could be part of another word, so it is
replaced only as a whole word. Redact a text before you cut it short, since a secret that has lost
its end is no longer recognised.
"""

import html
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from jac_proto._support.jsontext import dumps, utf8
from jac_proto._support.request_ids import LABELS

_LABEL = "[key]"
_LONG = 12
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.~-]+")
_ORDINARY = re.compile(r"[A-Z]?[a-z]*|[A-Z]+|v?[0-9.]{1,4}")
_AFTER_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|key) +(\S+)|[a-z-]+ +(\S{12,})")
_COOKIE_VALUE = re.compile(r"=([^;\s]{12,})")
_CODE_FIELDS = ("code", "param", "type")

# A word may start straight after an escape such as \n. In JSON it never starts inside one.
_WORD_START = r"(?:(?<![A-Za-z0-9_])|(?<=\\[bfnrt])|(?<=\\u....))"
_JSON_WORD_START = r"(?:(?<![A-Za-z0-9_\\])|(?<=\\[\\bfnrt])|(?<=\\u....))"


class Redactor:
    """Replaces secrets in text, such as an API key that a server quotes in an error.

    Args:
        headers: A request's headers, whose values are the first secrets. A value that is a short,
            plain word or number, such as the placeholder key `ollama`, is left alone. To replace it
            would garble ordinary text, and the gaps would give it away.
    """

    def __init__(self, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        # Each list holds every spelling of its secrets. The longest is first, so that a secret
        # which contains another one is replaced whole.
        self._long: list[str] = []
        self._short: list[str] = []
        self._long_bytes: list[bytes] = []
        for secret in header_secrets([each for each in headers if each[0].decode() not in LABELS]):
            if not _is_ordinary(secret):
                self.add(secret)

    def __bool__(self) -> bool:
        return bool(self._long or self._short)

    @property
    def has_short(self) -> bool:
        """True if any secret is short, so that `star_short` has something to look for."""
        return bool(self._short)

    def add(self, secret: str | None) -> None:
        """Hide `secret` from now on, even if it is an ordinary word."""
        if secret:
            known = self._long if len(secret) >= _LONG else self._short
            known[:] = sorted({*known, *_spellings(secret)}, key=lambda it: (-len(it), it))
            self._long_bytes = [utf8(spelling) for spelling in self._long]

    def hide(self, text: str, label: str = _LABEL) -> str:
        """Return `text` with `label` in place of each secret."""
        for spelling in self._long:
            text = text.replace(spelling, label)
        words = _whole_words(self._short, text)
        return words.sub(label, text) if words else text

    def hide_in_code(self, code: str) -> str:
        """Like `hide`, for a name that programs act on, such as an error's code.

        Only a long secret that stands as a whole word is replaced. Any other match is chance.
        """
        words = _whole_words(self._long, code)
        return words.sub(_LABEL, code) if words else code

    def hide_in_error(self, value: Any) -> Any:
        """Return a server's parsed JSON `value` without secrets. Any `output` stays as it is."""
        if isinstance(value, dict):
            return {name: self._hide_in_field(name, each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.hide_in_error(each) for each in value]
        return self.hide(value) if isinstance(value, str) else value

    def star_long(self, data: bytes) -> bytes:
        """Return `data` with a star in place of each byte of a long secret."""
        for spelling in self._long_bytes:
            data = data.replace(spelling, b"*" * len(spelling))
        return data

    def star_short(self, text: str) -> str:
        """Return `text` with stars in place of each short secret, as many as its JSON has bytes."""
        words = _whole_words(self._short, text)
        return words.sub(lambda it: "*" * len(utf8(_in_json(it[0]))), text) if words else text

    def star_short_in_json(self, string: str) -> str:
        """Like `star_short`, for a JSON string that still has its escapes."""
        words = _whole_words(map(_in_json, self._short), string, _JSON_WORD_START)
        return words.sub(lambda it: "*" * len(utf8(it[0])), string) if words else string

    def _hide_in_field(self, name: str, value: Any) -> Any:
        if name in _CODE_FIELDS and isinstance(value, str):
            return self.hide_in_code(value)
        return value if name == "output" else self.hide_in_error(value)


def header_secrets(headers: Iterable[tuple[bytes, bytes]]) -> Iterator[str]:
    """Yield what may be secret in a request's headers.

    That is each whole value, or the credential after a scheme such as Bearer, and each long value
    of a cookie. Other words of a value are not secrets, or it could be guessed a word at a time.
    """
    for name, line in headers:
        value = line.decode("latin-1")
        found = _AFTER_SCHEME.fullmatch(value)
        yield (secret := found[1] or found[2] if found else value)
        if found and _is_ordinary(secret):
            yield value  # With its scheme in front, even a plain word is clearly the key.
        if name.lower() == b"cookie":
            yield from _COOKIE_VALUE.findall(value)


def _is_ordinary(secret: str) -> bool:
    """True for a short, plain word or number, which could occur in any text."""
    return len(secret) < _LONG and bool(_ORDINARY.fullmatch(secret))


def _spellings(secret: str) -> set[str]:
    """Return the secret as it is, and as JSON, Python's repr, a URL and HTML would quote it."""
    if _NEVER_ESCAPED.fullmatch(secret):
        return {secret}
    return {
        secret,
        _in_json(secret),
        json.dumps(secret)[1:-1],
        json.dumps(secret)[1:-1].replace("/", "\\/"),
        repr(secret)[1:-1],
        repr(secret + '"')[1:-2],  # In a text that holds a double quote, repr escapes single ones.
        quote(utf8(secret)),
        quote(utf8(secret), safe=""),
        html.escape(secret),
    }


def _in_json(text: str) -> str:
    return dumps(text)[1:-1].decode()


def _whole_words(
    words: Iterable[str], text: str, start: str = _WORD_START
) -> re.Pattern[str] | None:
    """Return a pattern for those of `words` that occur in `text`, or None if none does."""
    present = "|".join([re.escape(word) for word in words if word in text])
    return re.compile(f"{start}(?:{present})(?![A-Za-z0-9_])") if present else None
