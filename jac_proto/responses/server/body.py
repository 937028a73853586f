"""Parses a request's JSON in one pass, without decoding its long strings and schemas.

An agent resends its whole history with each request, and a gateway reads almost none of it. So
the usual items and tools are decoded into the Structs below, which keep each long string as a
`msgspec.Raw`: a view of the request's own bytes. Anything else becomes ordinary dicts and lists.

The invariant is that a Struct needs no further check. It has only listed keys, with values of the
right types, so the plain form can read it and the gateway would let it through. Property
tests hold the Structs to both. `jsontext.decoded` turns any of these values into plain JSON.
"""

from codecs import BOM_UTF8, utf_8_decode
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from jac_proto._support import jsontext
from jac_proto._support.budget import Hold
from jac_proto.errors import ModelError
from jac_proto.limits import KIB, Limits
from jac_proto.model import ITEM_SIZE
from jac_proto.responses.response import JSONObject
from jac_proto.responses.server.steps import Steps

VALUES_IN_AN_ITEM = 5
"""About how many JSON values a usual item holds."""
_USUAL_DEPTH = 6  # A request that holds only Structs is nested no deeper than this.

_QUOTE = ord('"')
_ABSENT = Raw()
_EMPTY: tuple[object, ...] = Raw(b'""'), []
# A long text is checked in slices. Decoding it whole takes twice as long, because of page faults.
_UTF8_SLICE = 32 * KIB

_OptionalString: TypeAlias = str | UnsetType | None
_Scalar: TypeAlias = str | int | float | bool | UnsetType | None


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """An object that fails to decode if it has a key that its class does not list."""


def _check_string(raw: Raw) -> None:
    if memoryview(raw)[0] != _QUOTE:
        raise ValueError("not a string")


class _TextPart(_Strict):
    type: Literal["input_text", "output_text"]
    text: Raw
    annotations: tuple[()] | UnsetType = UNSET
    logprobs: tuple[()] | UnsetType = UNSET

    def __post_init__(self) -> None:
        _check_string(self.text)


class _ReasoningPart(_Strict):
    type: Literal["summary_text", "reasoning_text"]
    text: Raw

    def __post_init__(self) -> None:
        _check_string(self.text)


# The parts of an item are not counted one by one, so an item with many is not a usual one.
_FEW = Meta(max_length=8)
_parts: Callable[[Raw], Any] = msgspec.json.Decoder(Annotated[list[_TextPart], _FEW]).decode


class UsualItem(_Strict, kw_only=True):
    """An input item of one of the types that make up nearly all of an agent's history."""

    id: _OptionalString = UNSET
    status: _OptionalString = UNSET


class _UntypedMessage(UsualItem):
    role: Literal["user", "assistant", "system", "developer"]
    content: Raw
    phase: _OptionalString = UNSET

    def __post_init__(self) -> None:
        # msgspec has no union of a raw string and a list, so a list takes a second look.
        if memoryview(self.content)[0] != _QUOTE:
            self.content = _parts(self.content)
        if self.id and self.content in _EMPTY:
            raise ValueError("a server might look it up by its id")


class _MessageItem(_UntypedMessage, tag="message"):
    pass


class FunctionCallItem(UsualItem, tag="function_call"):
    """A past call. Its arguments are decoded, because the gateway has to check them."""

    call_id: str
    name: str
    arguments: str
    namespace: _OptionalString = UNSET


class _CustomCallItem(UsualItem, tag="custom_tool_call"):
    call_id: str
    name: str
    input: Raw
    namespace: _OptionalString = UNSET

    def __post_init__(self) -> None:
        _check_string(self.input)


class _OutputItem(UsualItem, tag="function_call_output"):
    call_id: str
    output: Raw

    def __post_init__(self) -> None:
        if memoryview(self.output)[0] != _QUOTE:
            self.output = _parts(self.output)


class _CustomOutputItem(_OutputItem, tag="custom_tool_call_output"):
    pass


class ReasoningItem(UsualItem, tag="reasoning"):
    """A model's past reasoning."""

    summary: Annotated[list[_ReasoningPart], _FEW]
    content: Annotated[list[_ReasoningPart], _FEW] | UnsetType | None = UNSET
    encrypted_content: _OptionalString = UNSET


class UsualTool(_Strict):
    """A function tool with no field but these."""

    # This is a field and not a tag, because outside a union msgspec lets a tag be absent.
    type: Literal["function"]
    name: Annotated[str, Meta(min_length=1)]
    description: Raw = _ABSENT
    parameters: Raw = _ABSENT
    strict: bool | UnsetType | None = UNSET

    def __post_init__(self) -> None:
        if self.description:
            _check_string(self.description)
        if self.parameters and memoryview(self.parameters)[0] != ord("{"):
            raise ValueError("not an object")


_TypedItem: TypeAlias = (
    _MessageItem
    | FunctionCallItem
    | _CustomCallItem
    | _OutputItem
    | _CustomOutputItem
    | ReasoningItem
)

_SCALARS = """background frequency_penalty max_output_tokens max_tool_calls model
    parallel_tool_calls presence_penalty previous_response_id prompt_cache_key safety_identifier
    service_tier store stream temperature top_logprobs top_p truncation user
    type generate"""  # WebSocket mode adds the last two.
_NESTED = """instructions tools client_metadata context_management include metadata reasoning
    stream_options text tool_choice"""


def _request_decoder(item: Any) -> Any:
    fields = [
        ("input", str | list[item] | UnsetType | None, UNSET),
        *((name, _Scalar, UNSET) for name in _SCALARS.split()),
        *((name, Raw, UNSET) for name in _NESTED.split()),
    ]
    request = msgspec.defstruct("UsualRequest", fields, bases=(_Strict,))
    return msgspec.json.Decoder(request).decode


# The decoders in each list are tried in order. So a request with an unusual item takes a second
# pass, in which its items stay raw.
_REQUEST_DECODERS = _request_decoder(_TypedItem), _request_decoder(Raw)
_ITEM_DECODERS = [msgspec.json.Decoder(kind).decode for kind in (_TypedItem, _UntypedMessage)]
_TOOL_DECODERS = [msgspec.json.Decoder(UsualTool).decode]
_decode_list = msgspec.json.Decoder(list[Raw]).decode


def parse_body(data: bytes, reservation: Hold, limits: Limits) -> Steps[JSONObject]:
    """Return the JSON object in `data`, and grow `reservation` to cover its memory.

    `instructions` may be a `Raw` string, and `input` and `tools` may hold Structs. Every other
    value is plain JSON. Raises ModelError or LimitExceeded.
    """
    data = data.removeprefix(BOM_UTF8)
    # A model that reads the request holds its text, the strings in it, and a copy in the store.
    text_size = len(data) * (3 if data.isascii() else 6)
    reservation.resize(text_size)
    try:
        # Usual items are not counted value by value. They have a comma for at least every second
        # value, so a request with few commas is within the limit.
        most = limits.max_json_items
        many = len(data) > 2 * most and 2 * data.count(b",") > most
        if many or limits.max_json_depth < _USUAL_DEPTH:
            jsontext.check_shape(data, limits)
            yield len(data)
        if (request := _first_that_fits(_REQUEST_DECODERS, data)) is not None:
            yield len(data) // 4
            _check_utf8(data)
            return (yield from _Members(data, reservation, limits).read(request))
        reservation.resize(text_size + ITEM_SIZE * jsontext.check_shape(data, limits))
        yield len(data)
        body = jsontext.parse(data)
        if not isinstance(body, dict):
            raise ValueError("it is another kind of value")
    except ValueError as error:
        raise invalid_json(error) from None
    yield len(data)
    return body


def invalid_json(error: ValueError) -> ModelError:
    """Return the refusal of a request that cannot be parsed."""
    message = f"the request must be a JSON object: {error}"
    return ModelError(message, status=400, code="invalid_json")


class _Members:
    """Decodes the members that the request's Struct has left raw, within the limits on JSON."""

    def __init__(self, data: bytes, reservation: Hold, limits: Limits) -> None:
        self._data = data
        self._reservation = reservation
        self._limits = limits
        self._text_size = reservation.size
        self._values = 0
        self._checked_whole = False

    def read(self, request: msgspec.Struct) -> Steps[JSONObject]:
        members = zip(request.__struct_fields__, msgspec.structs.astuple(request), strict=True)
        body = {name: value for name, value in members if value is not UNSET}
        for name, value in body.items():
            if type(value) is Raw:
                body[name] = self._member(name, value)
        items = body.get("input")
        if type(items) is list and items:
            self._count(VALUES_IN_AN_ITEM * len(items))
            if type(items[0]) is Raw:
                for index, raw in enumerate(items):
                    item = _first_that_fits(_ITEM_DECODERS, raw)
                    items[index] = item or jsontext.parse(self._checked(raw, depth=2))
                    yield len(raw) // 4 + ITEM_SIZE
        return body

    def _member(self, name: str, raw: Raw) -> Any:
        first = memoryview(raw)[0]
        if name == "instructions" and first == _QUOTE:
            return raw
        text = self._checked(raw, depth=1)
        if name != "tools" or first != ord("["):
            return jsontext.parse(text)
        return [
            _first_that_fits(_TOOL_DECODERS, tool) or jsontext.parse(bytes(tool))
            for tool in _decode_list(raw)
        ]

    def _checked(self, raw: Raw, depth: int) -> bytes:
        text = bytes(raw)
        self._count(jsontext.check_shape(text, self._limits, depth))
        return text

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > self._limits.max_json_items and not self._checked_whole:
            # Our count is only an estimate, so the exact one decides.
            jsontext.check_shape(self._data, self._limits)
            self._checked_whole = True
        self._reservation.resize(self._text_size + ITEM_SIZE * self._values)


def _first_that_fits(decoders: Any, data: bytes | Raw) -> Any:
    for decode in decoders:
        try:
            return decode(data)
        except (ValueError, RecursionError):
            pass  # The ordinary parser takes it, or says what is wrong with it.
    return None


def _check_utf8(data: bytes) -> None:
    """Raise ValueError unless `data` is UTF-8, which msgspec does not check in a `Raw`."""
    if len(data) <= _UTF8_SLICE:
        data.decode()
    elif not data.isascii():
        view, start = memoryview(data), 0
        while start < len(data):
            end = start + _UTF8_SLICE
            try:
                start += utf_8_decode(view[start:end], "strict", end >= len(data))[1]
            except UnicodeDecodeError as error:
                raise ValueError(f"byte {start + error.start} is not UTF-8") from None
