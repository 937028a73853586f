"""What a client can ask of a Responses server, ready for a connection to send."""

from collections.abc import Mapping
from typing import Literal, Self
from urllib.parse import quote, urlencode

import attrs

from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.responses.errors import BadResponse
from jac_proto.responses.request import encode_request, is_stored
from jac_proto.responses.response import JSONObject, Response, member, whole_number
from jac_proto.responses.stream import EventReader

_PAGE_SIZE = 100  # OpenAI allows no larger page.


@attrs.frozen(slots=False)
class Operation:
    """One request, and what is needed to read its reply.

    Make one with a class method, and give it to a connection's `send_request`.
    """

    body: bytes = attrs.field(default=b"", repr=False)
    """The request's JSON, or no bytes if it has none."""
    method: str = "POST"
    """The HTTP method."""
    path: str = ""
    """The part of the path that follows `/v1/responses`."""
    query: str = ""
    """The query, which is sent beside any that the server's URL has."""
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """Headers for this request. They win over the connection's."""
    reply: Literal["answer", "state", "object"] = "answer"
    """What the reply must be.

    An `answer` is a response whose failure is an error. A `state` is a response of any status. An
    `object` is any JSON object.
    """
    streamed: bool = False
    """Whether the request asks for an event stream."""
    background: bool = False
    """Whether the server goes on working without a connection, so the stream can be resumed."""
    max_output_tokens: int = 0
    """The request's limit, or 0. It shows when a `completed` response was really cut short."""
    partway: bool = False
    """Whether the stream starts after events that the caller has already had."""
    reader: EventReader | None = None
    """The reader of the cut stream that this operation continues, if any."""
    websocket: bool = False
    """Whether `body` is a message for a `ResponsesWebSocket`."""
    stored: bool = True
    """Whether the request lets the server store the response."""
    follows: str | None = None
    """The id of the response that the request continues, if any."""
    short_body: bytes = attrs.field(default=b"", repr=False)
    """The request with only its new items, for a WebSocket that holds the response `follows`."""
    model: str | None = None
    """The name of the model that the request asks for, if any."""

    @classmethod
    def create(
        cls, request: JSONObject, websocket: bool = False, continuation: JSONObject | None = None
    ) -> Self:
        """Ask for a response.

        Args:
            request: The request's JSON, such as `build_request` gives.
            websocket: Make the operation for a `ResponsesWebSocket`.
            continuation: A `ToolLoop`'s `continuation`. A WebSocket that holds the previous
                response sends it in place of `request`.

        Raises:
            LocalProtocolError: The request is not JSON, or has a field that WebSocket mode lacks.
        """
        encode = _message if websocket else encode_request
        return cls(
            encode(request),
            streamed=bool(request.get("stream")),
            background=bool(request.get("background")),
            max_output_tokens=whole_number(request, "max_output_tokens"),
            websocket=websocket,
            stored=is_stored(request),
            follows=member(continuation or request, "previous_response_id", str) or None,
            short_body=encode(continuation) if websocket and continuation else b"",
            model=member(request, "model", str) or None,
        )

    @classmethod
    def compact(cls, request: JSONObject) -> Self:
        """Ask for a shorter form of the history that is the `input` of `request`.

        Raises:
            LocalProtocolError: The request is not JSON.
        """
        model = member(request, "model", str) or None
        return cls(encode_request(request), path="/compact", model=model)

    @classmethod
    def retrieve(cls, response_id: str, judged: bool = False) -> Self:
        """Ask for a stored response.

        Args:
            response_id: The response's `id`.
            judged: End in `Failed` if the response has failed, as a new response would.

        Raises:
            LocalProtocolError: The id is empty or not a string.
        """
        return cls(method="GET", path=_path(response_id), reply="answer" if judged else "state")

    @classmethod
    def resume(cls, response_id: str, starting_after: int | None = None) -> Self:
        """Ask for a background response's events.

        Args:
            response_id: The response's `id`.
            starting_after: The `sequence_number` of the last event that you have had, if any.

        Raises:
            LocalProtocolError: The id or the number is not valid.
        """
        if starting_after is not None and (type(starting_after) is not int or starting_after < 0):
            raise LocalProtocolError("starting_after must be an event's sequence_number")
        query = "stream=true" + (
            "" if starting_after is None else f"&starting_after={starting_after}"
        )
        path, partway = _path(response_id), starting_after is not None
        return cls(b"", "GET", path, query, streamed=True, background=True, partway=partway)

    @classmethod
    def delete(cls, response_id: str) -> Self:
        """Ask the server to forget the stored response `response_id`.

        Raises:
            LocalProtocolError: The id is empty or not a string.
        """
        return cls(method="DELETE", path=_path(response_id), reply="object")

    @classmethod
    def cancel(cls, response_id: str) -> Self:
        """Ask the server to stop the background response `response_id`.

        Raises:
            LocalProtocolError: The id is empty or not a string.
        """
        return cls(path=f"{_path(response_id)}/cancel", reply="state")

    @classmethod
    def input_items(cls, response_id: str, after: str = "") -> Self:
        """Ask for a page of a stored response's input, oldest first.

        Args:
            response_id: The response's `id`.
            after: The id of the last item of the page before, if any.

        Raises:
            LocalProtocolError: The response's id is empty or not a string.
        """
        query = {"order": "asc", "limit": _PAGE_SIZE} | ({"after": after} if after else {})
        path = f"{_path(response_id)}/input_items"
        return cls(b"", "GET", path, urlencode(query, errors="replace"), reply="object")

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """Return a copy that has `headers` in place of its own."""
        # Every request is copied once, and `attrs.evolve` is several times slower than this.
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), headers=headers)
        return copy

    def resumed(self, response_id: str, starting_after: int, reader: EventReader) -> Self:
        """Return the operation that continues this one's stream after it was cut.

        Args:
            response_id: The id of the response that was being read.
            starting_after: The `sequence_number` of its last event.
            reader: The reader of the cut stream, which has the output so far.
        """
        resume = self.resume(response_id, starting_after)
        return attrs.evolve(resume, headers=self.headers, reader=reader)

    def next_round(self, request: JSONObject, continuation: JSONObject | None) -> Self:
        """Return the operation for a `ToolLoop`'s next round, with this transport and headers.

        Args:
            request: The loop's `request`.
            continuation: The loop's `continuation`.
        """
        return self.create(request, self.websocket, continuation).with_headers(self.headers)

    def new_reader(self, limits: Limits) -> EventReader:
        """Return a new reader for the reply with these `limits`, or that of the cut stream."""
        return self.reader or EventReader(limits, self.max_output_tokens, self.partway)


class ItemPages:
    """Gathers the pages of `input_items`, up to `max_output_size` in all."""

    def __init__(self, response_id: str, limits: Limits) -> None:
        self.items: list[JSONObject] = []
        self._id = response_id
        self._limits = limits
        self._room = limits.max_output_size
        self._cursors = {""}

    def receive(self, page: Response) -> Operation | None:
        """Take a page, and return the operation for the next, if any. Raises BadResponse."""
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
    """Encode a request for a WebSocket. Its reply is always a stream, so `stream` is left out."""
    for name in ("background", "stream_options", "type"):
        if request.get(name):
            raise LocalProtocolError(f"`{name}` cannot be used with websocket=True")
    unsent = ("background", "stream_options", "type", "stream")
    fields = {name: value for name, value in request.items() if name not in unsent}
    return encode_request({"type": "response.create", **fields})
