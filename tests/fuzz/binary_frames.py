"""Binary `file.data`: a frame is refused or read exactly, and only the right bytes make a file."""

import hashlib
import json

from jac_proto import FrameCodec, MemoryInbox, ServerSession
from jac_proto.wire.codec import Malformed

CONTENT = b"trilobite"
BETWEEN = b"\xff\xfe"
_header = FrameCodec().header
SEEDS = [
    _header(1, 0, 9) + CONTENT,
    BETWEEN.join(
        [_header(1, 0, 4) + CONTENT[:4], _header(1, 4, 0), _header(1, 4, 5) + CONTENT[4:]]
    ),
    _header(1, 2**64 - 1, 1) + b"x",
    _header(2**32 - 1, 0, 0),
    b"\1\0",
]


def run(data: bytes) -> None:
    inbox = MemoryInbox()
    session = ServerSession(0, inbox=inbox)

    def send(type, **fields):
        session.receive_message(json.dumps({"type": type, "transfer_id": 1, **fields}), 0)
        session.run_jobs(0)

    send("session.declare")
    send("file.offer", name="a", size=len(CONTENT))
    ours, malformed = b"", False
    for frame in data.split(BETWEEN):
        session.receive_message(frame, 0)
        try:
            transfer_id, offset, payload = FrameCodec().decode(frame)
        except Malformed:
            malformed = True
        else:
            assert _header(transfer_id, offset, len(payload)) + payload == frame
            ours += payload if transfer_id == 1 else b""
    send("file.complete", sha256=hashlib.sha256(CONTENT).hexdigest())
    assert bool(session.closed) == malformed
    assert [file.data for file in inbox.files] in ([], [CONTENT] if ours == CONTENT else [])
