"""The life of a WebSocket in either role: its states, keepalive and closing handshake.

A WebSocket is `opening` until its upgrade ends, and then `open`. If we close first, it is `closing`
until the peer's Close comes. If the peer closes first or breaks a rule, it is `answering` until our
Close has been taken for sending. That delay lets the owner still answer the messages that came
before the peer's Close. `closed` is final.

The invariant is that nothing a peer sends raises an exception. A fault closes the WebSocket and is
left in `cause`.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable

from wsproto.events import CloseConnection, Ping

from jac_proto._support.machine import Table
from jac_proto._transport.http.errors import one_line
from jac_proto._transport.websocket import lane
from jac_proto._transport.websocket.frames import FrameReader, FrameWriter, past_limit
from jac_proto._transport.websocket.lane import Payload
from jac_proto.errors import (
    ConnectionLost,
    JacError,
    LocalProtocolError,
    RemoteProtocolError,
    SessionError,
)
from jac_proto.limits import Limits

WEBSOCKET = Table(
    "WebSocket",
    {
        ("opening", "upgrade"): "open",
        ("opening", "we close"): "closed",
        ("opening", "abort"): "closed",
        ("open", "we close"): "closing",
        ("open", "peer closes or errs"): "answering",
        ("open", "abort"): "closed",
        ("closing", "peer closes or errs"): "closed",
        ("closing", "abort"): "closed",
        ("answering", "answer"): "closed",
    },
)

NORMAL, GOING_AWAY, NO_CODE = 1000, 1001, 1005
_LONGEST_REASON = 123


class WebSocket(ABC):
    """What a client's and a server's WebSocket share. Read the attributes after each call."""

    def __init__(self, now: float, limits: Limits, masks: Callable[[int], bytes] | None) -> None:
        """`masks` is a client's source of random bytes. A server has none."""
        self.opened = False
        """True once the upgrade has succeeded, even after the WebSocket has closed."""
        self.writable = False
        """True while messages can be sent. At other times they are silently dropped."""
        self.closed = False
        """True once nothing more will be received. Send what is pending, then close the socket."""
        self.cause: JacError | None = None
        """The error that closed it, or None after a clean close."""
        self.peer_close_code: int | None = None
        """The code in the peer's Close, once one has come."""
        self.heard_at = now
        """When the last byte arrived."""
        self.needs_attention = False
        """Set when the state changes or a pong is queued. The caller must clear it."""
        self.patience: float | None = None
        """While this is set, a silence of so many seconds loses the peer, in place of the usual
        longer one. A ping goes out after the first third of it."""
        self._state = "opening"
        self._limits = limits
        self._reader = FrameReader(masks is not None, limits, now)
        self._writer = FrameWriter(masks)
        # This is the deadline of the upgrade, of the next ping or of the close, by the state.
        self._due = now + limits.head_timeout
        # This is when we sent the first ping that the peer has been silent since.
        self._pinged_at: float | None = None
        self._paused = False
        self._unread_pongs = 0
        self._our_code = NORMAL
        self._close_reply = b""

    def receive_data(self, data: bytes | memoryview, now: float) -> list[Payload]:
        """Return the messages that `data` completes, which the caller may keep. Never raises."""
        messages: list[Payload] = []
        if self.closed or not data:
            return messages
        self.heard_at = now
        self._pinged_at = None
        if not self.opened:
            rest = self._read_upgrade(data)
            if rest is None:
                return messages
            self._open(now)
            data = rest
        try:
            try:
                self._reader.read(data, now, messages)
            finally:  # Pings that came before a fault are still answered.
                if self._reader.controls:
                    self._answer_controls()
        except RemoteProtocolError as fault:
            self._end(fault, int(fault.code), fault.message)
        return messages

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        missing = "without a WebSocket Close" if self.opened else "during the WebSocket upgrade"
        self._lose(f"the connection ended {missing}")

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        deadline = self.next_deadline()
        if deadline is None or now < deadline:
            return
        if self._state != "open":
            step, limit = ("Close", "close_timeout") if self.opened else ("upgrade", "head_timeout")
            self._lose(f"no WebSocket {step} came: {self._limits.exceeded(limit)}")
        elif now >= self._silent_at():
            limit = "probe_timeout" if self.patience else "ping_timeout"
            self._lose(f"the peer went silent: {self._limits.exceeded(limit)}")
        else:
            # We ping even while data arrives. The peer's own ping may be stuck behind that data,
            # and ours tells it that we are alive.
            self._due = now + self._limits.ping_interval
            if self._pinged_at is None:
                self._pinged_at = now
            if not self._writer.urgent:
                self._writer.urgent += self._writer.frame(lane.PING, b"")

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        if self.closed:
            return None
        if not self.writable:
            return self._due
        if self._pinged_at is not None:
            return min(self._due, self._silent_at())
        return min(self._due, self.heard_at + self.patience / 3) if self.patience else self._due

    def send_texts(self, texts: list[bytes]) -> None:
        """Send a text message for each item, which must be UTF-8."""
        if self.writable:
            self._writer.add_frames(self._writer.text_frames(texts))

    def take_texts(self, texts: list[bytes], max_bytes: int) -> bytes | bytearray:
        """Do `send_texts` and `data_to_send` in one step, which saves a copy for each token.

        Call it only while `writable` is true and nothing is `pending`.
        """
        frames = self._writer.text_frames(texts)
        if len(frames) <= max_bytes:
            return frames
        self._writer.add_frames(frames)
        return self.data_to_send(max_bytes)

    def send_binary(self, header: bytes, payload: bytes | bytearray | memoryview) -> None:
        """Send `header + payload` as one binary message. The caller may reuse `payload` at once."""
        if self.writable:
            self._writer.add_binary(header, payload)

    def close(self, code: int, reason: str, now: float) -> None:
        """Start the closing handshake, after the messages that wait. Harmless if repeated."""
        if not (1000 <= code <= 1003 or 1007 <= code <= 1013 or 3000 <= code <= 4999):
            raise LocalProtocolError(f"{code} cannot be sent as a WebSocket close code")
        if not self._move("we close"):
            return
        if self.opened:
            self._our_code = code
            self._due = now + self._limits.close_timeout
            self._writer.add_frames(self._close_frame(code, reason))
        else:
            self._writer.clear()

    def hold(self, held: bool, now: float) -> None:
        """Say whether the caller has paused reading. The peer cannot time out during a pause."""
        if self._paused and not held:
            self._pinged_at = None
        self._paused = held

    @property
    def pending(self) -> int:
        """How many bytes wait to be sent."""
        return len(self._writer.queued) + len(self._writer.urgent) + len(self._close_reply)

    def data_to_send(self, max_bytes: int = sys.maxsize) -> bytes | bytearray:
        """Up to `max_bytes` for the peer, pongs first. The caller may keep them."""
        if self._close_reply:
            self._move("answer")
            self._writer.add_frames(self._close_reply)
            self._close_reply = b""
        data = self._writer.take(max_bytes)
        if not self._writer.urgent:
            self._unread_pongs = 0
        return data

    @abstractmethod
    def _read_upgrade(self, data: bytes | memoryview) -> bytes | None:
        """Read more of the upgrade. Once it has succeeded, return the bytes that followed it."""

    def _open(self, now: float) -> None:
        self._move("upgrade")
        self.opened = True
        self.heard_at = now
        self._due = now + self._limits.ping_interval

    def _move(self, trigger: str) -> bool:
        state = WEBSOCKET.after(self._state, trigger)
        if state is None:
            return False
        self._state, self.needs_attention = state, True
        self.writable = state in ("open", "answering")
        self.closed = state in ("answering", "closed")
        if self.closed:
            self._reader.discard()
        return True

    def _silent_at(self) -> float:
        """Return when the peer will count as gone if nothing more arrives."""
        if self._pinged_at is None or self._paused:
            return float("inf")
        quiet_until = self.heard_at + self._limits.ping_interval
        usual = max(self._pinged_at, quiet_until) + self._limits.ping_timeout
        return min(usual, self._pinged_at + self.patience * 2 / 3) if self.patience else usual

    def _answer_controls(self) -> None:
        controls, self._reader.controls = self._reader.controls, []
        for control in controls:
            if isinstance(control, CloseConnection):
                self._peer_closed(int(control.code), control.reason or "")
            else:  # A ping is answered even after our own Close (RFC 6455, section 5.5.2).
                self._pong(control)

    def _pong(self, ping: Ping) -> None:
        self._unread_pongs += 1
        self.needs_attention = True
        if self._unread_pongs > self._limits.max_unread_replies:
            raise past_limit(self._limits, "max_unread_replies")
        self._writer.urgent += self._writer.frame(lane.PONG, bytes(ping.payload))

    def _peer_closed(self, code: int, reason: str) -> None:
        self.peer_close_code = code
        clean = code in (NORMAL, GOING_AWAY, NO_CODE, self._our_code)
        message = one_line(reason) or "the peer closed the WebSocket"
        self._end(None if clean else SessionError(code, message), code, "")

    def _end(self, cause: JacError | None, code: int, reason: str) -> None:
        self._move("peer closes or errs")
        self.cause = cause
        if self.writable:
            self._close_reply = self._close_frame(code, reason)

    def _abort(self, cause: JacError, final_bytes: bytes = b"") -> None:
        if self._move("abort"):
            self.cause = cause
            self._writer.clear()
            self._writer.urgent += final_bytes

    def _lose(self, message: str) -> None:
        self._abort(ConnectionLost(message))

    def _close_frame(self, code: int, reason: str) -> bytes:
        # Decoding drops a character that the cut has split.
        fitted = reason.encode(errors="replace")[:_LONGEST_REASON].decode(errors="ignore")
        payload = b"" if code == NO_CODE else code.to_bytes(2) + fitted.encode()
        return self._writer.frame(lane.CLOSE, payload)
