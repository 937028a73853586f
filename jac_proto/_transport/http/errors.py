"""Writes the body of our HTTP errors, and reduces any server's to one safe line."""

import html
import re
from http import HTTPStatus

from jac_proto._support import jsontext
from jac_proto._support.redaction import Redactor
from jac_proto.errors import LimitExceeded
from jac_proto.limits import DEFAULT_LIMITS

_LONGEST_LINE = 300
_PAGE_START = 4096
_TITLE = re.compile(r"<title[^<>]*>([^<]+)", re.IGNORECASE)
_TAG = re.compile(r"<[^<>]*>")
PHRASES = {status.value: status.phrase for status in HTTPStatus}


def error_body(
    message: str, *, type: str, code: str | int | None = None, param: str | None = None
) -> bytes:
    """Return an error in the JSON shape that clients of the Responses API expect."""
    error = {"message": message, "type": type, "param": param, "code": code}
    return jsontext.dumps({"error": error})


def error_message(status: int, body: bytes | bytearray, redactor: Redactor | None = None) -> str:
    """Return one short line, such as `HTTP 401: wrong key`, for a JSON, HTML or other body.

    The secrets of `redactor` are hidden before the text is shortened. A cut through a secret would
    leave a part of it that the redactor no longer recognises.
    """
    hide = (redactor or Redactor()).hide
    text = body.decode("utf-8-sig", "replace")
    said = _from_json(text) or _from_page(hide(text)[:_PAGE_START])
    detail = one_line(hide(said)) or PHRASES.get(status)
    return f"HTTP {status}: {detail}" if detail else f"HTTP {status}"


def one_line(text: str) -> str:
    """Shorten a peer's text to one line, and remove anything that a terminal would act on."""
    shown = "".join(char if char.isprintable() else " " for char in text[:_PAGE_START])
    line = " ".join(shown.split())
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."


def _from_json(text: str) -> str | None:
    try:
        value = jsontext.loads(text, DEFAULT_LIMITS)
    except (ValueError, LimitExceeded):
        return None
    while isinstance(value, dict):
        value = value.get("message") or value.get("error") or value.get("detail")
    return value if isinstance(value, str) else None


def _from_page(text: str) -> str:
    if not text.lstrip().startswith("<"):
        return text
    title = _TITLE.search(text)
    return html.unescape(title[1] if title else _TAG.sub(" ", text))
