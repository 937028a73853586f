import hashlib

import pytest

from jac_proto import FrameCodec, MemoryInbox, MemorySource
from jac_proto.wire.codec import Malformed
from tests.session.peers import RawClient, RawServer

HEADER = bytes.fromhex("01000000 00000102 0000000300000004")


def test_the_header_is_version_id_and_offset_in_big_endian():
    assert FrameCodec().header(0x102, 0x3_0000_0004, 99) == HEADER
    assert FrameCodec().decode(HEADER + b"abc") == (0x102, 0x3_0000_0004, b"abc")
    assert FrameCodec().decode(HEADER)[2] == b""


@pytest.mark.parametrize("frame", [b"", HEADER[:15], b"\2" + HEADER[1:], b"\1\0\0\1" + HEADER[4:]])
def test_a_short_frame_or_another_version_is_malformed(frame):
    with pytest.raises(Malformed):
        FrameCodec().decode(frame)


class Tiny(FrameCodec):
    def header(self, transfer_id, offset, size):
        return bytes([transfer_id, offset])

    def decode(self, message):
        return message[0], message[1], memoryview(message)[2:]


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({}, b"\1\0\0\0\0\0\0\1" + bytes(8) + b"abc"),
        ({"frames": Tiny()}, b"\1\0abc"),
        ({"text_data": True}, {"type": "file.data", "transfer_id": 1, "offset": 0, "data": "YWJj"}),
    ],
)
def test_an_argument_chooses_the_form_of_file_data(options, data):
    sender = RawServer(**options).accept()
    sender.ours.send_file(MemorySource("a", b"abc"), 0)
    (offer,) = sender.read()
    assert sender.send("file.accept", transfer_id=1, credit=9) == [data]

    receiver = RawClient(inbox=(inbox := MemoryInbox()), **options).declare()
    receiver.send(**offer)
    receiver.send_raw(data) if isinstance(data, bytes) else receiver.send(**data)
    receiver.send("file.complete", transfer_id=1, sha256=hashlib.sha256(b"abc").hexdigest())
    assert [file.data for file in inbox.files] == [b"abc"]
