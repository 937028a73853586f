"""Reads the file behind `--key-file`, and tests whether a key is fit to guard a server.

Each line of the file holds a user's name and one key. No message quotes a line, since any word in
it may be a key.

A key must look random, or a remark such as `bob left-on-monday` would make a key that anyone can
guess. Each test of that is one which a generated key practically never fails.
"""

import re
import string
from collections import defaultdict
from itertools import pairwise

import attrs

from jac_proto.errors import LocalProtocolError

_SHORTEST_KEY = 16
_NAME = re.compile(r"[\w.@+-]+")
_KEY = re.compile(r"[!-~]+")
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_PLACEHOLDER = re.compile(
    r"replace-with-.*|key-for-your-clients|key-for-the-upstream|the-upstreams-key", re.IGNORECASE
)
_EMAIL = re.compile(r"[\w.+-]+@[\w-]+(\.[\w-]+)+")
# These are the punctuation marks, apart from the five that base64 uses.
_SIGNS = frozenset(string.punctuation + _QUOTES) - set("+/=-_")
_REMARK = re.compile(r"revoked|disabled|expired|removed|changeme|placeholder", re.IGNORECASE)
_HEX = re.compile(r"[0-9a-f]+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_WORD = re.compile(r"(?:[a-z]{2,}|[A-Z]+|(?:[a-z]{2,}|Mc)?(?:[A-Z][a-z]{2,})+)?[0-9]*")
# This matches a short label such as `k8s`, or a timestamp.
_LABEL = re.compile(r"[a-z0-9]{1,4}|[A-Z0-9]{1,4}|[0-9]+T[0-9]+Z?")
# No word has six consonants in a row, a stray q, or a capital with only consonants after it.
_UNPRONOUNCEABLE = re.compile(
    r"(?i:[^aeiouy0-9]{6}|q[^uai0-9])|(?![AEIOUY])[A-Z][b-df-hj-np-tv-xz]{2,}(?![a-z])"
)
_MOST_RANDOM_IN_A_NAME = 11


@attrs.frozen
class KeyFile:
    """What a key file holds. A bad line adds a fault and no key."""

    keys: dict[str, list[str]] = attrs.field(repr=False)
    """Each user's keys."""
    faults: dict[int, str]
    """What is wrong with each bad line, by its number and in order."""


def read_key_file(path: str) -> KeyFile:
    """Read the good lines and note the bad ones. Raises OSError if the file cannot be read."""
    faults: dict[int, str] = {}
    holders: defaultdict[str, dict[int, str]] = defaultdict(dict)
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            words = line.split()
            if not words or words[0].startswith("#"):
                continue
            if fault := _line_fault(words):
                faults[number] = fault
            else:
                holders[words[1]][number] = words[0]
    keys: dict[str, list[str]] = {}
    for key, lines in holders.items():
        user, *others = set(lines.values())
        if others:  # Either user could pass for the other, so neither line counts.
            faults |= dict.fromkeys(lines, "another user has the same key")
        else:
            keys.setdefault(user, []).append(key)
    return KeyFile(keys, dict(sorted(faults.items())))


def read_keys(path: str) -> dict[str, list[str]]:
    """Return each user's keys. Raises LocalProtocolError if a line is bad or there is no key."""
    found = read_key_file(path)
    if found.faults:
        (number, fault), *others = found.faults.items()
        more = ", ".join(str(other) for other, _ in others[:10]) + ", ..." * (len(others) > 10)
        also = f" (other bad lines: {more})" if more else ""
        raise LocalProtocolError(f"{path}, line {number}: {fault}{also}")
    if not found.keys:
        raise LocalProtocolError(f"{path} has no keys")
    return found.keys


def key_fault(key: str) -> str | None:
    """Say why `key` is easy to guess or is not what its writer meant, or return None."""
    if key[0] in _QUOTES and key[-1] in _QUOTES:
        return "is in quotes, which would be part of it"
    if len(key) < _SHORTEST_KEY:
        return f"has under {_SHORTEST_KEY} characters"
    if _PLACEHOLDER.fullmatch(key):
        return "is a placeholder from the manual"
    if not any(map(str.isalnum, key)):
        return "has no letter or digit"
    if _EMAIL.fullmatch(key):
        return "is an email address"
    if "://" in key:
        return "is a URL"
    if key[0] in _SIGNS or key[-1] in _SIGNS:
        return "begins or ends with a sign such as #, $, a quote, a bracket or a comma"
    if _REMARK.search(key) or not _random_characters(key):
        return "reads as words or a date, and is not random"
    if _is_pattern(key):
        return "repeats or counts, and is not random"
    return None


def _line_fault(words: list[str]) -> str | None:
    if any("\ufffd" in word or "\0" in word for word in words):
        return "this is not UTF-8 text"
    if len(words) != 2 or not _NAME.fullmatch(words[0]):
        return "expected a user's name, a space and an ASCII key; start a comment with #"
    name, key = words
    if fault := key_fault(key):
        return f"the key, which is the second word, {fault}"
    if not _KEY.fullmatch(key):
        return "the key has a character that is not printable ASCII"
    if _may_be_swapped(name, key):
        return (
            "the name looks as random as a key, so the columns may be swapped; put the name first,"
            " and make it of words"
        )
    return None


def _may_be_swapped(name: str, key: str) -> bool:
    """Whether the first word may be the real key, which the log would then show as a name.

    If either word would do as a key, the line counts only when it is clear which is which.
    """
    if key_fault(name) or not name.isascii():
        return False
    in_name = _random_characters(name)
    return in_name > _MOST_RANDOM_IN_A_NAME or in_name >= _random_characters(key)


def _random_characters(text: str) -> int:
    """Count the letters and digits that are not part of a word, a number or a short label."""
    # Hex and base64 can look like words by chance, but their form gives them away.
    if _HEX.fullmatch(text) or "+" in text or text.endswith("="):
        return len(text)
    return sum(len(part) for part in re.split(r"[\W_]", text) if not _is_plain(part))


def _is_plain(part: str) -> bool:
    return bool(
        _LABEL.fullmatch(part) or (_WORD.fullmatch(part) and not _UNPRONOUNCEABLE.search(part))
    )


def _is_pattern(key: str) -> bool:
    """True for `xxxxxxxxxxxxxxxx`, `abababababababab` and `0123456789abcdef`."""
    steps = [abs(ord(left) - ord(right)) <= 1 for left, right in pairwise(key)]
    return len(set(key)) <= 4 or sum(steps) >= 0.85 * len(steps)
