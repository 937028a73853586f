"""Turns a request's items into the plain conversation that a model sees on either protocol.

An item that the plain form cannot hold is left out. That is harmless if the item only records what
some model did. If a client wrote it for the model to act on, it becomes the request's objection.
"""

import binascii
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes

from jac_proto._support import jsontext
from jac_proto._support.budget import SMALL, Hold
from jac_proto.limits import Limits
from jac_proto.model import (
    ITEM_SIZE,
    Image,
    Item,
    Message,
    StoredFile,
    ToolCall,
    ToolResult,
    weigh,
)
from jac_proto.responses.response import JSONObject
from jac_proto.responses.server.fields import (
    BadField,
    Unusable,
    nested,
    none_of,
    optional,
    required,
    unsupported,
)
from jac_proto.responses.server.store import DECLARATIONS
from jac_proto.responses.server.toolset import full_name
from jac_proto.responses.server.writer import is_our_id
from jac_proto.tools.output import file_bytes, is_image_url
from jac_proto.transfer.names import safe_name

Part: TypeAlias = str | Image | StoredFile

_ROLES = ("user", "assistant", "system", "developer")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_KINDS = ("message", *_CALLS, *_RESULTS, "reasoning", "additional_tools", "agent_message")
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_UPDATE_FIELDS = ("type", "id", "status", "reasoning", "reasoning.effort")
_LONGEST_MEDIA_TYPE = 255


class InputReader:
    """Reads items in order, within `max_conversation_size`. Raises BadField or LimitExceeded.

    `reservation` grows to cover the objects that the `arguments` of calls are parsed into.
    """

    def __init__(self, reservation: Hold, limits: Limits) -> None:
        self.conversation: list[Item] = []
        self._reservation = reservation
        self._arguments_size = 0
        self._limits = limits
        self._room = limits.max_conversation_size
        self._call_ids: set[str] = set()
        # This is the objection to a part of the current item.
        self._left_out: Unusable | None = None

    def reserve(self, size: int) -> None:
        """Count `size` towards the limit."""
        self._room -= size
        if self._room < 0:
            raise self._limits.exceeded("max_conversation_size")

    def keep(self, item: Item) -> None:
        """Add an item to the conversation."""
        self.conversation.append(item)
        self.reserve(weigh(item))

    def read(self, fields: Any) -> Unusable | None:
        """Read one item. Returns the objection to it, if some of it has to be left out."""
        self._left_out = None
        try:
            self._translate(optional(fields, "type", str) or "message", fields)
        except Unusable as error:
            self.reserve(weigh(fields))
            return self._left_out or error
        return self._left_out

    def _translate(self, kind: str, fields: JSONObject) -> None:
        if kind == "message":
            role = required(fields, "role", str)
            if role not in _ROLES:
                raise none_of("role", _ROLES)
            self.keep(Message(role, self._parts(fields, "content")))
            if role == "assistant" and fields.get("id"):
                # A model made this message, so its strange parts are dropped without objection.
                self._left_out = None
        elif kind in _CALLS:
            name, arguments = full_name(fields), self._arguments(fields)
            self._call_ids.add(call_id := required(fields, "call_id", str))
            self.keep(ToolCall(name, arguments, call_id))
        elif kind in _RESULTS:
            self.keep(self._result(fields))
        elif kind == "agent_message":
            self.keep(Message("user", self._parts(fields, "content")))
        elif kind in DECLARATIONS:
            pass  # The toolset reads and counts these.
        elif kind == "configuration_update":
            _check_update(fields)  # The request's source reads the effort.
            self.reserve(weigh(fields))
        elif _is_a_record(kind, fields):
            self.reserve(weigh(fields))
        elif kind == "compaction":
            raise Unusable("encrypted_content", "was made by another server", "unsupported_value")
        else:
            raise none_of("type", _KINDS)

    def _arguments(self, call: JSONObject) -> JSONObject:
        if call["type"] == "custom_tool_call":
            return {"input": required(call, "input", str)}
        text = required(call, "arguments", str)
        # Both counts are upper bounds. The first is far too high for a short text, and the second
        # for prose.
        values = min(jsontext.check_shape(text, self._limits), sum(map(text.count, ",[{")))
        self._arguments_size += ITEM_SIZE * values
        if self._arguments_size > self._reservation.size + SMALL:
            self._reservation.resize(self._arguments_size)
        try:
            arguments = jsontext.parse(text)
        # A model wrote these arguments, so the client is not to blame for bad JSON.
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}

    def _result(self, fields: JSONObject) -> ToolResult | Message:
        if fields.get("call_id") is None and fields.get("name") is not None:
            # Codex uses this form for what a tool says unasked, so there is no call to match.
            heading = f"The tool {full_name(fields)} reports:\n"
            return Message("user", (heading, *self._parts(fields, "output")))
        call_id, parts = required(fields, "call_id", str), self._parts(fields, "output")
        if call_id not in self._call_ids:
            raise Unusable("call_id", "matches no earlier call")
        text = "".join([part for part in parts if isinstance(part, str)])
        attachments = tuple([part for part in parts if not isinstance(part, str)])
        return ToolResult(call_id, text, attachments=attachments)

    def _parts(self, fields: JSONObject, name: str) -> tuple[Part, ...]:
        content = required(fields, name, str, list)
        if type(content) is str:
            return (content,)
        parts = []
        for index, part in enumerate(content):
            try:
                parts.append(_read_part(part, fields.get("type")))
            except Unusable as error:
                self._left_out = self._left_out or error.inside(f"{name}[{index}]")
            except BadField as error:
                raise error.inside(f"{name}[{index}]") from None
        return tuple(parts)


def _check_update(update: JSONObject) -> None:
    """Raise BadField unless a `configuration_update` sets nothing but `reasoning.effort`."""
    nested(update, "reasoning", lambda reasoning: optional(reasoning, "effort", str))
    reasoning = {f"reasoning.{name}": v for name, v in (update.get("reasoning") or {}).items()}
    for name, value in (update | reasoning).items():
        if value is not None and name not in _UPDATE_FIELDS:
            raise unsupported(name)


def _is_a_record(kind: str, fields: JSONObject) -> bool:
    """Whether an item only records what some model did, so that another can go on without it.

    A model may yield an item of any type, and each one that a server sends has an id.
    """
    if kind in ("reasoning", "mcp_list_tools") or kind.endswith("_call"):
        return True
    if not isinstance(item_id := fields.get("id"), str) or kind == "compaction":
        return False
    # A client writes these, and its model is meant to act on them.
    from_client = kind.endswith(("_output", "_response"))
    return bool(is_our_id(item_id)) or not from_client


def _read_part(part: Any, item_type: object) -> Part:
    """Return what a model sees of `part`. Raises BadField."""
    kind = required(part, "type", str)
    # Codex passes a model's own words to a sub-agent like this. A plain model encrypts nothing.
    is_task = kind == "encrypted_content" and item_type == "agent_message"
    if kind in _TEXT_FIELDS or is_task:
        text: str = required(part, _TEXT_FIELDS.get(kind, kind), str)
        return text
    if kind not in ("input_image", "input_file"):
        raise none_of("type", [*_TEXT_FIELDS, "input_image", "input_file"])
    if part.get("file_id") is not None:
        raise unsupported("file_id")
    if kind == "input_image":
        return Image(_url(part, "image_url"), optional(part, "detail", str))
    if part.get("file_url") is None:
        return _file(part, "file_data", required(part, "file_data", str))
    if not _is_data_url(url := _url(part, "file_url")):
        problem = "cannot be used, since this server fetches nothing; send file_data"
        raise Unusable("file_url", problem, "unsupported_parameter")
    return _file(part, "file_url", url)


def _url(part: Any, name: str) -> str:
    url: str = required(part, name, str)
    if not is_image_url(url):
        raise BadField(name, "must be an http, https or data URL")
    return url


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _file(part: Any, field: str, text: str) -> StoredFile:
    """Decode a file that a client sent as a data URL (RFC 2397) or as bare base64."""
    head, payload = ";base64", text
    if _is_data_url(text):
        head, comma, payload = text.partition(",")
        if not comma:
            raise BadField(field, "must have a comma before its data")
        head = head[5:].lower()
    if head.endswith(";base64"):
        try:
            data = binascii.a2b_base64("".join(payload.split()), strict_mode=True)
        except ValueError:
            raise BadField(field, "must be base64 or a data URL") from None
    else:
        data = unquote_to_bytes(jsontext.utf8(payload))
    name = safe_name(optional(part, "filename", str) or "")
    mime = head[:_LONGEST_MEDIA_TYPE].partition(";")[0] or None
    return file_bytes(data, name, mime)
