"""Turns a peer's frames into messages, and messages into frames (RFC 6455, section 5).

The reader looks at each frame's header first, so that it can enforce the limits before the payload
arrives. A well-formed message of one frame then takes the fast lane. Every other frame goes to
wsproto, which alone judges whether a frame is malformed. A property test checks that the result is
always what wsproto would have given.

The writer has two queues. Pings and pongs overtake the waiting messages, but only between frames.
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

INVALID_DATA, POLICY_VIOLATION, TOO_BIG = 1007, 1008, 1009

# Slices of bytes decode much faster than slices of a view, so texts are read from a copy.
# Copying a window at a time spares the large binary frames in the same read.
_WINDOW = 32 * KIB
_CONTROL_BIT = 0x08
_FINAL_BIT = 0x80


class FrameReader:
    """Reassembles one peer's frames, within limits. It must not be fed after a Close or a fault."""

    def __init__(self, client: bool, limits: Limits, now: float) -> None:
        self.controls: list[Ping | CloseConnection] = []
        """The pings and the Close that need an answer. The owner empties this list."""
        self._limits = limits
        self._mask_bit = 0 if client else lane.MASKED
        self._read_texts = lane.read_texts if client else lane.read_masked_texts
        # A text that fits in a window is within `max_message_size`, so the lane need not check it.
        self._window = min(_WINDOW, limits.max_message_size)
        # wsproto has no state between messages, so an idle connection does without its kilobyte.
        self._wsproto: Connection | None = None
        self._saw_close = False
        self._control_rate = RateMeter(limits.max_control_rate, now)
        self._between_messages = True
        self._cut_header = b""
        # This is the current frame's header if the lane has the frame, and empty if wsproto has it.
        self._lane_header = b""
        # Each call of wsproto is slow, so consecutive fragments are gathered for one call.
        self._for_wsproto = bytearray()
        self._in_run = False  # This is true if the current frame is a fragment, and not the last.
        self._missing = 0  # This counts the bytes still to come of the current frame's payload.
        self._payload = bytearray()  # This gathers the current message.
        self._fragments = 0
        self._fragments_size = 0

    def read(self, data: bytes | memoryview, now: float, messages: list[Payload]) -> None:
        """Append to `messages` those that `data` completes.

        Raises RemoteProtocolError at a fault, after appending the messages that came before it.
        """
        at, total = 0, len(data)
        if self._between_messages and total <= self._window:
            at = self._read_texts(data if type(data) is bytes else bytes(data), messages)
            if at == total:
                return
        view = memoryview(data)
        while at < total and not self._saw_close:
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
        if self._between_messages:
            self._wsproto = None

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
                # If an earlier frame is malformed, that fault must be reported first.
                self._run_wsproto(now, messages)
                raise fault
        return length - earlier

    def _count_fragment(self, first: int) -> RemoteProtocolError | None:
        self._fragments += 1
        self._fragments_size += self._missing
        # Senders that stream end a message with an empty frame, which is not counted.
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
        role = ConnectionType.SERVER if self._mask_bit else ConnectionType.CLIENT
        self._wsproto = self._wsproto or Connection(role)
        self._wsproto.receive_data(bytes(self._for_wsproto))
        self._for_wsproto.clear()
        for event in self._wsproto.events():
            if isinstance(event, (TextMessage, BytesMessage)):
                # The pieces go into one buffer, because a list of tiny ones takes many times their
                # size.
                self._payload += event.data.encode() if isinstance(event.data, str) else event.data
                if event.message_finished:
                    self._fragments = self._fragments_size = 0
                    messages.append(self._take_message(isinstance(event, TextMessage)))
            elif isinstance(event, CloseConnection):
                # wsproto reports a malformed frame as a Close, but leaves its state open.
                if self._wsproto.state is ConnectionState.OPEN:
                    raise RemoteProtocolError(int(event.code), f"bad frame: {event.reason}")
                self._saw_close = True
                self.controls.append(event)
            elif not self._control_rate.allow(now):
                raise past_limit(self._limits, "max_control_rate")
            elif isinstance(event, Ping):
                self.controls.append(event)


class FrameWriter:
    """Frames messages straight into the buffer that `take` returns, which saves a copy."""

    def __init__(self, masks: Callable[[int], bytes] | None) -> None:
        self.urgent = bytearray()
        """The bytes that go first: the upgrade, pings and pongs."""
        self.queued = bytearray()
        """The frames of messages, and the Close that follows them."""
        self._masks = masks  # Only a client masks its frames.
        # These are the sizes of the batches of whole frames in `queued`. Urgent bytes may go only
        # between two batches.
        self._batches: list[int] = []
        self._begun = 0  # This many bytes are left of a batch that was taken in part.

    def frame(self, first: int, payload: bytes) -> bytes:
        """Return one whole frame, whose first byte is `first`."""
        if not self._masks:
            return lane.write_header(first, len(payload), 0) + payload
        key = self._masks(4)
        return lane.write_header(first, len(payload), lane.MASKED) + key + masked(payload, key)

    def add_frames(self, frames: bytes) -> None:
        """Queue whole frames."""
        self.queued += frames
        self._batches.append(len(frames))

    def text_frames(self, texts: list[bytes]) -> bytes:
        """Return the frames of one message for each of these UTF-8 texts."""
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


def past_limit(limits: Limits, name: str, code: int = POLICY_VIOLATION) -> RemoteProtocolError:
    """Return the error for a peer that has exceeded the limit called `name`."""
    return RemoteProtocolError(code, str(limits.exceeded(name)))
