"""The one HTTP exchange that comes before a connection changes protocol: upgrade or CONNECT."""

from collections.abc import Iterator

import h11

from jac_proto._transport.http.heads import AnyHeaders
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits


class Handshake:
    """An h11 connection that reads `max_head_size` bytes at most, however they are split."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], limits: Limits) -> None:
        self._http = h11.Connection(role, max_incomplete_event_size=limits.max_head_size)
        self._limits = limits
        self._room = limits.max_head_size
        self._beyond = b""

    def request(self, method: str, target: str, headers: AnyHeaders) -> bytes:
        """Return the bytes of a request that has no body. Raises LocalProtocolError."""
        try:
            head = h11.Request(method=method, target=target, headers=list(headers))
        except (h11.LocalProtocolError, UnicodeError):
            # h11's own message would quote the header, and so perhaps a key.
            raise LocalProtocolError("the request's path or a header is not valid HTTP") from None
        return self._http.send(head) + self._http.send(h11.EndOfMessage())

    def read(self, data: bytes | memoryview) -> Iterator[object]:
        """Yield the h11 events in `data`. The caller stops at the one that ends the exchange.

        Raises LimitExceeded, or h11.RemoteProtocolError, whose text may quote the peer's key.
        """
        allowed, self._beyond = bytes(data[: self._room]), bytes(data[self._room :])
        self._room -= len(allowed)
        if allowed:  # h11 would take empty data for the end of the stream.
            self._http.receive_data(allowed)
        yield from iter(self._http.next_event, h11.NEED_DATA)
        if not self._room:
            raise self._limits.exceeded("max_head_size")

    def rest(self) -> bytes:
        """Return what followed the last event, which is the start of the next protocol."""
        return self._http.trailing_data[0] + self._beyond
