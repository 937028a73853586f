"""From messages to the bytes that wait for the peer. Urgent ones overtake, between frames."""

from collections.abc import Callable

from jac_proto.websocket import lane
from jac_proto.websocket.masking import mask_in_place, masked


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
