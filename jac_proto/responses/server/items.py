"""Turns a request's `input`, and the history before it, into a conversation."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jac_proto import jsontext
from jac_proto.budget import Hold
from jac_proto.limits import Limits
from jac_proto.model import ITEM_SIZE, Item, Memo, Message, ToolCall, ToolResult, weigh
from jac_proto.responses.server.fields import BadField, Unusable, none_of, optional, required
from jac_proto.responses.server.history import StoredResponse
from jac_proto.responses.server.parts import Part, read_part
from jac_proto.responses.server.steps import Steps
from jac_proto.responses.server.summary import summary_message
from jac_proto.responses.server.toolset import Toolset, full_name

_ROLES = ("user", "assistant", "system", "developer")
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_DECLARATIONS = ("additional_tools", "tool_search_output")
# Records of what some model did on the way to an answer. Another can go on without them.
_WORKINGS = frozenset(
    {"reasoning", "web_search_call", "file_search_call", "code_interpreter_call"}
    | {"tool_search_call", "mcp_list_tools"}
)
_KINDS = ("message", *_CALLS, *_RESULTS, "reasoning", "additional_tools", "compaction")


class InputReader:
    """Reads items in order, within `max_conversation_size`. Raises BadField or LimitExceeded.

    `find` gives the JSON text of the user's stored output item with an id. `hold` pays for the
    objects that are parsed out of each call's `arguments`.
    """

    def __init__(
        self, tools: Toolset, find: Callable[[str], bytes | None], hold: Hold, limits: Limits
    ) -> None:
        self.conversation: list[Item] = []
        """The items as a plain model sees them."""
        self.raw: list[dict[str, Any]] = []
        """The items as JSON, with references and our own summaries replaced."""
        self.objection: BadField | None = None
        """The first thing that `conversation` had to leave out."""
        self._tools = tools
        self._find = find
        self._hold = hold
        self._limits = limits
        self._room = self._room_for_references = limits.max_conversation_size
        self._call_ids: set[str] = set()
        self._left_out: BadField | None = None  # of the item in hand

    def reserve(self, size: int) -> int:
        """Count `size` towards the limit, and give it back."""
        self._room -= size
        if self._room < 0:
            raise self._limits.exceeded("max_conversation_size")
        return size

    def read_stored(self, stored: StoredResponse) -> Steps[None]:
        """Read the input and output of an earlier response."""
        items = jsontext.parse(stored.input)
        yield len(stored.input)
        for fields in items:
            try:
                yield self._read(fields)
            except BadField as error:  # An output of the model's own that a reference brought in.
                self._left_out = error
        if self._left_out and not self.objection:
            problem = f"holds an item whose {self._left_out}"
            self.objection = Unusable("previous_response_id", problem, "unsupported_value")
        for text in stored.output:
            self._read_output(jsontext.parse(text))
            yield len(text) + ITEM_SIZE

    def read_new(self, items: list[Any]) -> Steps[None]:
        """Read the request's own items."""
        for index, fields in enumerate(items):
            try:
                yield self._read(fields)
            except BadField as error:
                raise error.inside(f"input[{index}]") from None
            if self._left_out and not self.objection:
                self.objection = self._left_out.inside(f"input[{index}]")

    def _read_output(self, value: Any) -> None:
        """What a model made itself is no reason to refuse a request."""
        if type(value) is list:
            self._keep(Memo(value[0]))
            return
        left_out = self._left_out
        self.raw.append(value)
        with suppress(BadField):
            self._translate(value.get("type"), value)
        self._left_out = left_out

    def _read(self, fields: Any) -> int:
        """Read one item, and tell about how much work it was."""
        kind = optional(fields, "type", str)
        if kind is None:
            kind = "item_reference" if fields.keys() - {"type"} == {"id"} else "message"
        if kind == "item_reference":
            return self._read_reference(required(fields, "id", str))
        self.raw.append(fields)
        try:
            if kind == "compaction":
                self.raw[-1] = fields = summary_message(fields)
                kind = "message"
            return self._translate(kind, fields)
        except Unusable as error:
            self._left_out = self._left_out or error
            return self.reserve(weigh(fields))

    def _read_reference(self, item_id: str) -> int:
        text = self._find(item_id)
        if text is None:
            if item_id.startswith("rs_"):  # Clients name reasoning that was never stored.
                return ITEM_SIZE
            raise BadField("id", "names no item that this server still has", "item_not_found")
        # A short id can name a large item many times, whether or not a plain model sees it all.
        self._room_for_references -= (size := weigh(text))
        if self._room_for_references < 0:
            raise self._limits.exceeded("max_conversation_size")
        self._read_output(jsontext.parse(text))
        return size

    def _translate(self, kind: object, fields: dict[str, Any]) -> int:
        if kind == "message":
            role = required(fields, "role", str)
            if role not in _ROLES:
                raise none_of("role", _ROLES)
            return self._keep(Message(role, self._parts(fields, "content")))
        if kind in _CALLS:
            call = ToolCall(
                full_name(fields), self._arguments(fields), required(fields, "call_id", str)
            )
            self._call_ids.add(call.call_id)
            return self._keep(call)
        if kind in _RESULTS:
            return self._keep(self._result(fields))
        if kind in _DECLARATIONS:
            self._tools.declare(required(fields, "tools", list))
            return weigh(fields)  # Tools are counted once all are known.
        if isinstance(kind, str) and kind in _WORKINGS:
            return self.reserve(weigh(fields))
        raise none_of("type", _KINDS)

    def _keep(self, item: Item) -> int:
        self.conversation.append(item)
        return self.reserve(weigh(item))

    def _arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        if call["type"] == "custom_tool_call":
            return {"input": required(call, "input", str)}
        text = required(call, "arguments", str)
        jsontext.check_shape(data := jsontext.utf8(text), self._limits)
        self._hold.resize(self._hold.size + ITEM_SIZE * jsontext.count_values(data))
        try:
            arguments = jsontext.parse(text)
        except ValueError:  # A model once wrote this, and the client can only send it back.
            return {}
        return arguments if isinstance(arguments, dict) else {}

    def _result(self, fields: dict[str, Any]) -> ToolResult:
        call_id, parts = required(fields, "call_id", str), self._parts(fields, "output")
        if call_id not in self._call_ids:
            raise Unusable("call_id", "matches no earlier call")
        text = "".join([part for part in parts if isinstance(part, str)])
        attachments = tuple([part for part in parts if not isinstance(part, str)])
        return ToolResult(call_id, text, attachments=attachments)

    def _parts(self, fields: dict[str, Any], name: str) -> tuple[Part, ...]:
        content = required(fields, name, str, list)
        if type(content) is str:
            return (content,)
        parts = []
        for index, part in enumerate(content):
            try:
                parts.append(read_part(part))
            except Unusable as error:
                self._left_out = self._left_out or error.inside(f"{name}[{index}]")
            except BadField as error:
                raise error.inside(f"{name}[{index}]") from None
        return tuple(parts)
