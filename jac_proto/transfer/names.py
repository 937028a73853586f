"""Turns whatever name a peer has sent into a file name that is safe on every system."""

import hashlib
import re
import unicodedata
from collections.abc import Callable

MAX_NAME_BYTES = 200
PARTIAL_SUFFIX = ".jacpart"

# This matches control characters, line separators, direction marks, lone surrogates and whatever
# Windows forbids. Zero-width joiners are allowed, since emoji and several scripts need them.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff"
    r'<>:"|?*]'
)
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.I)
_EXTENSION = re.compile(r"(?<=.)(\.tar)?\.[^. ]{1,16}\Z")
_PLAIN_USER = re.compile(r"[a-z0-9_.@-]+")


def safe_name(text: str) -> str:
    """Return one visible path component of at most 200 bytes. A safe name comes back unchanged."""
    name = text[max(text.rfind("/"), text.rfind("\\")) + 1 :]
    if len(name) > 5 * MAX_NAME_BYTES:
        # Normalising takes quadratic time on a run of combining marks.
        name = name[: 4 * MAX_NAME_BYTES] + name[-MAX_NAME_BYTES:]
    name = _UNSAFE.sub("_", unicodedata.normalize("NFC", name))
    while True:
        name = name.lstrip(" ").rstrip(". ") or "unnamed"
        if name.startswith(".") or _DEVICE.match(name):
            name = "_" + name
        if name[-len(PARTIAL_SUFFIX) :].lower() == PARTIAL_SUFFIX:
            name = "_".join(name.rsplit(".", 1))
        if len(name.encode()) <= MAX_NAME_BYTES:
            return name
        name = _fit(name, "")  # Cutting can expose a final dot or a device name, so check again.


def numbered(name: str, number: int) -> str:
    """Return a safe `name` with a number in it, such as `photo (2).png`. 0 leaves it unchanged."""
    return safe_name(_fit(name, f" ({number})")) if number else name


def free_name(name: str, taken: Callable[[str], bool]) -> str:
    """Return `name`, or a numbered form of it that is not `taken`.

    The search doubles and then bisects, so many files of one name cost few calls to `taken`.
    """
    used, free = -1, 0
    while taken(numbered(name, free)):
        used, free = free, 2 * free + 1
    while free - used > 1:
        middle = (used + free) // 2
        if taken(numbered(name, middle)):
            used = middle
        else:
            free = middle
    return numbered(name, free)


def folder_name(user: str) -> str:
    """Return a safe name that no other user gets, even on a filesystem that ignores case."""
    if _PLAIN_USER.fullmatch(user) and safe_name(user) == user:
        return user
    return f"{safe_name(user[:32])}~{hashed(user)}"


def hashed(*parts: str) -> str:
    """Return 32 hex digits that identify these texts without revealing them."""
    joined = "".join([f"{len(part)}:{part}" for part in parts])
    return hashlib.sha256(joined.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def _fit(name: str, insert: str) -> str:
    """Put `insert` before the extension, and cut the stem until the whole is short enough."""
    extension = _EXTENSION.search(name)
    split = extension.start() if extension else len(name)
    tail = insert + name[split:]
    room = MAX_NAME_BYTES - len(tail.encode())
    return name[:split].encode()[:room].decode(errors="ignore") + tail
