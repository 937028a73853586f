"""What a client can ask of a Responses server, ready for a connection to send."""

from collections.abc import Mapping
from typing import Literal, Self
from urllib.parse import quote, urlencode

import attrs

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses.errors import BadResponse
from jac_proto.responses.request import encode_request, is_kept
from jac_proto.responses.response import JSONObject, Response, member, whole_number
from jac_proto.responses.stream import EventReader

_PAGE_SIZE = 100  # The most that OpenAI allows.


@attrs.frozen(slots=False)
class Operation:
    """One request, and what is needed to read its reply. Make it with a class method."""

    body: bytes = attrs.field(default=b"", repr=False)
    method: str = "POST"
    path: str = ""
    """What follows `/v1/responses`."""
    query: str = ""
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """Sent beside the connection's own."""
    reply: Literal["answer", "state", "object"] = "answer"
    """A response whose failure is an error, a response in any state, or any JSON object."""
    streamed: bool = False
    background: bool = False
    max_output_tokens: int = 0
    partway: bool = False
    """The stream starts after events that the caller has had."""
    reader: EventReader | None = None
    """The reader of a cut stream that this one continues."""
    websocket: bool = False
    """`body` is a message for `ResponsesWebSocket`."""
    stored: bool = True
    """The request lets the server store the response."""
    follows: str | None = None
    """The id of the response that it continues."""
    short_body: bytes = attrs.field(default=b"", repr=False)
    """What to send in place of `body` on a WebSocket whose latest response is `follows`."""

    @classmethod
    def create(
        cls, request: JSONObject, websocket: bool = False, continuation: JSONObject | None = None
    ) -> Self:
        """Ask for a response. `continuation` is a `ToolLoop`'s."""
        encode = _message if websocket else encode_request
        return cls(
            encode(request),
            streamed=bool(request.get("stream")),
            background=bool(request.get("background")),
            max_output_tokens=whole_number(request, "max_output_tokens"),
            websocket=websocket,
            stored=is_kept(request),
            follows=member(continuation or request, "previous_response_id", str) or None,
            short_body=encode(continuation) if websocket and continuation else b"",
        )

    @classmethod
    def compact(cls, request: JSONObject) -> Self:
        """Ask for a shorter history."""
        return cls(encode_request(request), path="/compact")

    @classmethod
    def retrieve(cls, response_id: str, judged: bool = False) -> Self:
        """Ask for a stored response. If `judged`, a failed one is an error."""
        return cls(method="GET", path=_path(response_id), reply="answer" if judged else "state")

    @classmethod
    def resume(cls, response_id: str, starting_after: int | None = None) -> Self:
        """Ask for a background response's events, after the one with that `sequence_number`."""
        if starting_after is not None and (type(starting_after) is not int or starting_after < 0):
            raise LocalProtocolError("starting_after must be an event's sequence_number")
        query = "stream=true" + (
            "" if starting_after is None else f"&starting_after={starting_after}"
        )
        path, partway = _path(response_id), starting_after is not None
        return cls(b"", "GET", path, query, streamed=True, background=True, partway=partway)

    @classmethod
    def delete(cls, response_id: str) -> Self:
        """Have a stored response forgotten."""
        return cls(method="DELETE", path=_path(response_id), reply="object")

    @classmethod
    def cancel(cls, response_id: str) -> Self:
        """Have a background response stopped."""
        return cls(path=f"{_path(response_id)}/cancel", reply="state")

    @classmethod
    def input_items(cls, response_id: str, after: str = "") -> Self:
        """Ask for a page of a stored response's input, oldest first."""
        query = {"order": "asc", "limit": _PAGE_SIZE} | ({"after": after} if after else {})
        path = f"{_path(response_id)}/input_items"
        return cls(b"", "GET", path, urlencode(query, errors="replace"), reply="object")

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """A copy with other headers. Every request takes one, and `attrs.evolve` is slow."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), headers=headers)
        return copy

    def resumed(self, response_id: str, starting_after: int, reader: EventReader) -> Self:
        """The operation that continues this one's stream."""
        resume = self.resume(response_id, starting_after)
        return attrs.evolve(resume, headers=self.headers, reader=reader)

    def next_round(self, request: JSONObject, continuation: JSONObject | None) -> Self:
        """The operation for a `ToolLoop`'s next request, with the same transport and headers."""
        return self.create(request, self.websocket, continuation).with_headers(self.headers)

    def new_reader(self, limits: Limits) -> EventReader:
        """What reads the reply."""
        return self.reader or EventReader(limits, self.max_output_tokens, self.partway)


class ItemPages:
    """Gathers the pages of `input_items`."""

    def __init__(self, response_id: str, limits: Limits) -> None:
        self.items: list[JSONObject] = []
        self._id = response_id
        self._limits = limits
        self._room = limits.max_output_size
        self._cursors = {""}

    def receive(self, page: Response) -> Operation | None:
        """Take a page, and give the operation for the next if there is one. Raises BadResponse."""
        if not isinstance(items := page.data.get("data"), list):
            raise BadResponse("the reply is not a list of items", 200)
        self._room -= len(encode_request(page.data))
        if self._room < 0:
            error = self._limits.exceeded("max_output_size")
            raise BadResponse(str(error), 200, code=error.limit)
        self.items += items
        if not page.data.get("has_more"):
            return None
        after = member(page.data, "last_id", str) or member(items and items[-1], "id", str)
        if after in self._cursors:
            raise BadResponse("the server has more items, but gives no way to reach them", 200)
        self._cursors.add(after)
        return Operation.input_items(self._id, after)


def _path(response_id: str) -> str:
    if not (isinstance(response_id, str) and response_id.strip(".")):
        raise LocalProtocolError("a response's id must be a str, and not empty")
    return "/" + quote(response_id, safe="", errors="surrogatepass")


def _message(request: JSONObject) -> bytes:
    for name in ("background", "stream_options", "type"):
        if request.get(name):
            raise LocalProtocolError(f"`{name}` cannot be used with websocket=True")
    unsent = ("background", "stream_options", "type", "stream")
    fields = {name: value for name, value in request.items() if name not in unsent}
    return encode_request({"type": "response.create", **fields})
