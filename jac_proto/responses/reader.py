"""The body of one HTTP reply: an event stream, a plain response or an error."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping

from jac_proto.errors import LimitExceeded
from jac_proto.http.errors import error_message
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.redaction import Redactor
from jac_proto.responses.errors import BadResponse, ResponseError
from jac_proto.responses.events import Event, Failed, Finished
from jac_proto.responses.operation import Operation
from jac_proto.responses.response import Response, member
from jac_proto.responses.stream import MAX_ERROR_BODY, EventReader, header_dict, parse_object
from jac_proto.sse import SSEDecoder

_STATUSES = {"completed", "incomplete", "failed", "cancelled", "queued", "in_progress"}
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?[\r\n]{0,64}(data|event|id|retry|):").match
_NO_ENDPOINT = " (the URL may be wrong, or the server may have only Chat Completions)"


class ResponseReader:
    """Gives events that end in exactly one `Finished` or `Failed`. The peer cannot make it raise.

    `api_key` is only kept out of error messages. `operation` is what was asked, and `into` is
    the `EventReader` to use, for a caller that has one.
    """

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str] | Iterable[tuple[bytes, bytes]],
        *,
        api_key: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
        operation: Operation | None = None,
        into: EventReader | None = None,
    ) -> None:
        self._operation = operation or Operation()
        self._reader = into or self._operation.new_reader(limits)
        self._reader.status, self._reader.headers = status, header_dict(headers)
        if api_key:
            self._reader.secrets = Redactor([(b"api-key", api_key.encode())])
        self._status = status
        self._limits = limits
        self._body = bytearray()
        self._succeeded = 200 <= status < 300
        content_type = self._reader.headers.get("content-type", "")
        self._media_type = content_type.partition(";")[0].strip().lower()
        streamed = self._succeeded and self._media_type == "text/event-stream"
        self._sse = SSEDecoder(limits) if streamed else None

    @property
    def outcome(self) -> Finished | Failed | None:
        """The last event, once it has come. Later input is ignored."""
        return self._reader.outcome

    def receive_data(self, data: bytes | memoryview) -> None:
        """Take the next bytes of the body."""
        if self._reader.outcome:
            return
        try:
            if sse := self._sse:
                self._reader.read(sse.feed_data(data))
                if sse.error:
                    raise sse.error
            else:
                self._add_to_body(data)
        except LimitExceeded as error:
            self.fail(BadResponse, str(error), error.limit)

    def receive_eof(self) -> None:
        """The body has ended."""
        if self._sse or self.outcome:
            self._reader.end()
        elif self._succeeded:
            self._read_plain_body()
        else:
            self._read_error_body()

    def fail(self, kind: type[ResponseError], message: str, code: str | None = None) -> None:
        """End the reply, unless it has ended, because the transport failed."""
        if self._succeeded or self.outcome:
            self._reader.fail(kind, message, code)
        else:
            self._read_error_body()

    def events(self) -> list[Event]:
        """The events since the last call."""
        return self._reader.events()

    def result(self) -> Response:
        """The response of a reply that has ended. Raises its ResponseError if it failed."""
        return self._reader.result()

    def _add_to_body(self, data: bytes | memoryview) -> None:
        self._body += data
        if not self._succeeded:
            if len(self._body) > MAX_ERROR_BODY:
                self._read_error_body()
        elif not self._media_type and _STREAM_START(self._body):
            self._sse, start, self._body = SSEDecoder(self._limits), self._body, bytearray()
            self.receive_data(bytes(start))
        elif len(self._body) > self._limits.max_body_size:
            raise self._limits.exceeded("max_body_size")

    def _read_plain_body(self) -> None:
        body, reply = bytes(self._body).removeprefix(BOM_UTF8), self._operation.reply
        try:
            data = parse_object(body or b"{}", self._limits)
        except LimitExceeded as error:
            return self.fail(BadResponse, str(error), error.limit)
        if data is not None:
            status = member(data, "status", str) or ("completed" if "output" in data else "")
            if data.get("error"):
                judged = reply == "answer" or status not in _STATUSES
                return self._reader.read_whole(data, "failed" if judged else status, judged)
            if status in _STATUSES or reply == "object":
                return self._reader.read_whole(data, status or "completed", reply == "answer")
        seen = error_message(self._status, self._body[:MAX_ERROR_BODY], self._reader.secrets)
        self.fail(BadResponse, f"the reply is not a response ({seen})")

    def _read_error_body(self) -> None:
        lost = self._status == 404 and not self._operation.path
        self._reader.read_refusal(self._status, bytes(self._body), _NO_ENDPOINT if lost else "")
