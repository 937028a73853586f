"""Lets a test drop, delay, alter or add to the messages that one end of a pair sends.

The hook sits between an end and the link, and works on bytes. So the sender needs no special mode,
and the receiver meets the result just as it would from a real peer.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from jac_proto._support.jsontext import dumps, loads, utf8
from jac_proto._transport.websocket import lane
from jac_proto._transport.websocket.frames import FrameWriter
from jac_proto._transport.websocket.masking import masked
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.testing.server import Pause, require_plain
from jac_proto.wire.codec import FrameCodec

Hook: TypeAlias = Callable[[dict[str, Any]], Iterable[dict[str, Any] | str | bytes | Pause]]
"""A generator function that takes each message that an end sends, and yields what replaces it.

The message is a dict. Yield a dict to pass it on, nothing to drop it, or `Pause` first to delay it.
A `str` or `bytes` goes as a raw text or binary message. Binary file data is a dict too, with
`type`, `transfer_id`, `offset` and the bytes in `data`.
"""

_END_OF_HEAD = b"\r\n\r\n"
# The JSON that is parsed here comes from our own engine, so it needs no limits.
_ANY_JSON = Limits(max_json_depth=10**9, max_json_items=10**12)


class HookFilter:
    """Splits an end's bytes into messages for the hook, and encodes what the hook yields."""

    def __init__(self, hook: Hook, frames: FrameCodec, *, client: bool) -> None:
        require_plain(hook, "hook")
        self._hook = hook
        self._frames = frames
        self._mask_bit = lane.MASKED if client else 0
        # A client must mask its frames, and `bytes` gives it a valid key of zeros.
        self._writer = FrameWriter(bytes if client else None)
        self._unread = bytearray()
        self._upgraded = False
        self._waiting: list[tuple[float, int, bytes]] = []
        self._order = itertools.count()

    def pass_on(self, data: bytes | bytearray, now: float) -> bytes:
        """Take `data` from the end, and return the bytes that are due to enter the link."""
        self._unread += data
        if not self._upgraded and _END_OF_HEAD in self._unread:
            head, blank, self._unread = self._unread.partition(_END_OF_HEAD)
            self._upgraded = True
            self._send(bytes(head + blank), now)
        while self._upgraded and (frame := self._take_frame()):
            first, payload = frame
            if first in (lane.TEXT, lane.BINARY):
                self._ask_hook(self._decode(first, payload), now)
            else:
                self._send(self._writer.frame(first, payload), now)
        due = []
        while self.next_deadline() <= now:
            due.append(heapq.heappop(self._waiting)[2])
        return b"".join(due)

    def next_deadline(self) -> float:
        """Return the time at which the next delayed message is due."""
        return self._waiting[0][0] if self._waiting else math.inf

    def _take_frame(self) -> tuple[int, bytes] | None:
        """Return the next frame's first byte and payload. Our ends never fragment a message."""
        unread = self._unread
        header = lane.read_header(bytes(unread[: lane.LONGEST_HEADER]), self._mask_bit)
        if header is None or len(unread) < (end := header[0] + header[1]):
            return None
        first, payload = unread[0], bytes(unread[header[0] : end])
        if self._mask_bit:
            payload = bytes(masked(payload, bytes(unread[header[0] - 4 : header[0]])))
        del unread[:end]
        return first, payload

    def _ask_hook(self, message: dict[str, Any], at: float) -> None:
        steps = self._hook(message)
        if not isinstance(steps, Iterable) or isinstance(steps, dict | str | bytes):
            raise LocalProtocolError(f"a hook must yield messages, not return {steps!r:.80}")
        for step in steps:
            if isinstance(step, Pause):
                at += step.seconds
            else:
                self._send(self._writer.frame(*self._encode(step)), at)

    def _send(self, data: bytes, at: float) -> None:
        heapq.heappush(self._waiting, (at, next(self._order), data))

    def _decode(self, first: int, payload: bytes) -> dict[str, Any]:
        if first == lane.TEXT:
            return dict(loads(payload, _ANY_JSON))
        number, offset, data = self._frames.decode(payload)
        return {"type": "file.data", "transfer_id": number, "offset": offset, "data": bytes(data)}

    def _encode(self, message: object) -> tuple[int, bytes]:
        match message:
            case {"type": "file.data", "transfer_id": number, "offset": at, "data": bytes(data)}:
                return lane.BINARY, self._frames.header(number, at, len(data)) + data
            case dict():
                return lane.TEXT, dumps(message)
            case str():
                return lane.TEXT, utf8(message)
            case bytes():
                return lane.BINARY, message
        raise LocalProtocolError(f"a hook yields a dict, str, bytes or Pause, not {message!r:.80}")
