"""From a peer's bytes to whole messages. Each frame goes to the lane or to wsproto.

From messages to the bytes that wait for the peer. Urgent ones overtake, between frames.
"""

from collections.abc import Callable

from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Ping, TextMessage

from jac_proto._support.machine import RateMeter
from jac_proto._transport.websocket import lane
from jac_proto._transport.websocket.lane import Payload
from jac_proto._transport.websocket.masking import mask_in_place, masked
from jac_proto.errors import RemoteProtocolError
from jac_proto.limits import KIB, Limits


class FrameWriter:
    """Frames messages straight into the buffer that `take` gives away."""

    def __init__(self, masks: Callable[[int], bytes] | None) -> None:
        self.urgent = bytearray()
        """The upgrade, pings and pongs."""
        self.queued = bytearray()
        """Messages, and the Close that follows them."""
        self._masks = masks  # Only a client masks its frames.
        self._batches: list[int] = []  # the sizes of runs of whole frames in `queued`
        self._begun = 0  # what is left of a batch that was taken in part

    def frame(self, first: int, payload: bytes) -> bytes:
        """One whole frame."""
        if not self._masks:
            return lane.write_header(first, len(payload), 0) + payload
        key = self._masks(4)
        return lane.write_header(first, len(payload), lane.MASKED) + key + masked(payload, key)

    def add_frames(self, frames: bytes) -> None:
        """Queue whole frames."""
        self.queued += frames
        self._batches.append(len(frames))

    def text_frames(self, texts: list[bytes]) -> bytes:
        """A message for each of these UTF-8 texts."""
        if self._masks:
            return b"".join([self.frame(lane.TEXT, text) for text in texts])
        return lane.write_texts(texts)

    def add_binary(self, header: bytes, payload: bytes | bytearray | memoryview) -> None:
        """Queue one message made of both parts. Each is copied once."""
        queued, size = self.queued, len(header) + len(payload)
        before = len(queued)
        key = self._masks(4) if self._masks else b""
        queued += lane.write_header(lane.BINARY, size, lane.MASKED if key else 0) + key + header
        queued += payload
        if key:
            mask_in_place(queued, len(queued) - size, key)
        self._batches.append(len(queued) - before)

    def take(self, max_bytes: int) -> bytearray:
        """The next bytes to send, which the caller may keep."""
        if not self.urgent:
            return self._take_queued(max_bytes)
        data = self._take_queued(min(self._begun, max_bytes))
        room = max_bytes - len(data)
        data += self.urgent[:room]
        del self.urgent[:room]
        data += self._take_queued(max_bytes - len(data))
        return data

    def clear(self) -> None:
        """Forget everything, since nobody is left to read it."""
        self.urgent.clear()
        self._take_queued(len(self.queued))

    def _take_queued(self, size: int) -> bytearray:
        if len(self.queued) <= size:
            data, self.queued = self.queued, bytearray()
            self._batches.clear()
            self._begun = 0
            return data
        data = self.queued[:size]
        del self.queued[:size]
        self._begun -= size
        reached = 0
        while self._begun < 0:
            self._begun += self._batches[reached]
            reached += 1
        del self._batches[:reached]
        return data


INVALID_DATA, POLICY_VIOLATION, TOO_BIG = 1007, 1008, 1009

# Slices of bytes decode much faster than slices of a view, so texts are read from a copy.
# Copying a window at a time spares the large binary frames in the same read.
_WINDOW = 32 * KIB
_CONTROL_BIT = 0x08
_FINAL_BIT = 0x80


class Reader:
    """Reassembles one peer's frames, within limits. It is done after a Close or a fault."""

    def __init__(self, client: bool, limits: Limits, now: float) -> None:
        self.controls: list[Ping | CloseConnection] = []
        """What needs an answer. The owner empties it."""
        self._limits = limits
        self._mask_bit = 0 if client else lane.MASKED
        self._read_texts = lane.read_texts if client else lane.read_masked_texts
        # No text inside a window can be too large, so the lane need not look.
        self._window = min(_WINDOW, limits.max_message_size)
        self._wsproto = Connection(ConnectionType.CLIENT if client else ConnectionType.SERVER)
        self._control_rate = RateMeter(limits.max_control_rate, now)
        self._between_messages = True
        self._cut_header = b""
        self._lane_header = b""  # of the current frame; empty if that is wsproto's
        self._for_wsproto = bytearray()  # A call costs, so a run of fragments goes in one.
        self._in_run = False  # the current frame is a fragment, and not the last
        self._missing = 0  # bytes of the current frame's payload
        self._payload = bytearray()  # of the current message
        self._fragments = 0
        self._fragments_size = 0

    def read(self, data: bytes | memoryview, now: float, messages: list[Payload]) -> None:
        """Add the messages that `data` completes. Raises RemoteProtocolError after those."""
        at, total = 0, len(data)
        if self._between_messages and total <= self._window:
            at = self._read_texts(data if type(data) is bytes else bytes(data), messages)
            if at == total:
                return
        view = memoryview(data)
        while at < total and self._wsproto.state is ConnectionState.OPEN:
            if self._between_messages and view[at] == lane.TEXT:
                used = self._read_texts(bytes(view[at : at + self._window]), messages)
                if used:
                    at += used
                    continue
            if not self._missing:
                at += self._start_frame(view[at : at + lane.LONGEST_HEADER], now, messages)
            piece = view[at : at + self._missing]
            at += len(piece)
            self._missing -= len(piece)
            if self._lane_header:
                self._payload += piece
                if not self._missing:
                    self._finish_lane_frame(messages)
            else:
                self._for_wsproto += piece
                if self._for_wsproto and (at == total or not self._in_run):
                    self._run_wsproto(now, messages)
            self._between_messages = not (self._missing or self._fragments or self._cut_header)

    @property
    def unfinished(self) -> int:
        """The size of the message that is arriving, as far as its frames have announced it."""
        return len(self._payload) + self._missing

    def discard(self) -> None:
        """Free the message that will never be whole."""
        self._payload = bytearray()

    def _start_frame(self, view: memoryview, now: float, messages: list[Payload]) -> int:
        earlier = len(self._cut_header)
        data = self._cut_header + view
        found = lane.read_header(data, self._mask_bit)
        if found is None:
            self._cut_header = data
            return len(view)
        self._cut_header = b""
        length, self._missing, plain = found
        self._in_run = not data[0] & (_FINAL_BIT | _CONTROL_BIT)
        if plain and not self._fragments:
            self._lane_header = data[:length]
            if self._missing > self._limits.max_message_size:
                raise past_limit(self._limits, "max_message_size", TOO_BIG)
        else:
            self._for_wsproto += data[:length]
            if not data[0] & _CONTROL_BIT and (fault := self._count_fragment(data[0])):
                self._run_wsproto(now, messages)  # A malformed frame is the earlier fault.
                raise fault
        return length - earlier

    def _count_fragment(self, first: int) -> RemoteProtocolError | None:
        self._fragments += 1
        self._fragments_size += self._missing
        # Senders that stream mark the end with an empty frame, which is no fragment.
        end_mark = first == _FINAL_BIT and not self._missing
        if self._fragments > self._limits.max_fragments and not end_mark:
            return past_limit(self._limits, "max_fragments")
        if self._fragments_size > self._limits.max_message_size:
            return past_limit(self._limits, "max_message_size", TOO_BIG)
        return None

    def _finish_lane_frame(self, messages: list[Payload]) -> None:
        header, self._lane_header = self._lane_header, b""
        if self._mask_bit:
            mask_in_place(self._payload, 0, header[-4:])
        messages.append(self._take_message(header[0] == lane.TEXT))

    def _take_message(self, text: bool) -> Payload:
        payload, self._payload = self._payload, bytearray()
        try:
            return payload.decode() if text else payload
        except UnicodeDecodeError:
            raise RemoteProtocolError(INVALID_DATA, "a text message is not UTF-8") from None

    def _run_wsproto(self, now: float, messages: list[Payload]) -> None:
        self._wsproto.receive_data(bytes(self._for_wsproto))
        self._for_wsproto.clear()
        for event in self._wsproto.events():
            if isinstance(event, (TextMessage, BytesMessage)):
                # One buffer, because a list of tiny pieces takes many times their size.
                self._payload += event.data.encode() if isinstance(event.data, str) else event.data
                if event.message_finished:
                    self._fragments = self._fragments_size = 0
                    messages.append(self._take_message(isinstance(event, TextMessage)))
            elif isinstance(event, CloseConnection):
                # wsproto reports a malformed frame as a Close, but leaves its state open.
                if self._wsproto.state is ConnectionState.OPEN:
                    raise RemoteProtocolError(int(event.code), f"bad frame: {event.reason}")
                self.controls.append(event)
            elif not self._control_rate.allow(now):
                raise past_limit(self._limits, "max_control_rate")
            elif isinstance(event, Ping):
                self.controls.append(event)


def past_limit(limits: Limits, name: str, code: int = POLICY_VIOLATION) -> RemoteProtocolError:
    """The fault of a peer that went past the field `name`."""
    return RemoteProtocolError(code, str(limits.exceeded(name)))
