"""The answer of a server that is full."""

from jac_proto.http.errors import error_body
from jac_proto.limits import Limits


class Refusal:
    """A machine that answers the first bytes of any request with 503. Close once it is `done`."""

    def __init__(self, limits: Limits, now: float) -> None:
        self.done = False
        self._limits = limits
        self._deadline = now + limits.head_timeout
        self._answer = b""

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """A client that has not spoken yet may still be in its TLS handshake, so we wait for it."""
        if not self.done:
            self.done = True
            body = error_body(str(self._limits.exceeded("max_connections")), type="server_error")
            self._answer = (
                b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
                b"Retry-After: 1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b"
            ) % (len(body), body)

    def receive_eof(self, now: float) -> None:
        """The client has left."""
        self.done = True

    def handle_timer(self, now: float) -> None:
        """Give up on a silent client."""
        self.done = self.done or now >= self._deadline

    def data_to_send(self, max_bytes: int = 0) -> bytes:
        """The answer, whole and once."""
        answer, self._answer = self._answer, b""
        return answer

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return None if self.done else self._deadline
