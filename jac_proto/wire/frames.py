"""`file.data` as a binary message. The guide names it but gives no layout, so this one is ours."""

import struct

from jac_proto.wire.codec import Malformed

_HEADER = struct.Struct(">IIQ")
_VERSION_1 = 1 << 24  # A version byte, then three zero bytes.


class FrameCodec:
    """A 16-byte big-endian header: version, transfer id, offset. Subclass it for another layout."""

    def header(self, transfer_id: int, offset: int, size: int) -> bytes:
        """What goes before `size` file bytes."""
        return _HEADER.pack(_VERSION_1, transfer_id, offset)

    def decode(self, message: bytes | bytearray) -> tuple[int, int, memoryview]:
        """The transfer id, the offset and the file bytes. Raises Malformed."""
        if len(message) < _HEADER.size:
            raise Malformed("a binary message is shorter than its 16-byte header")
        version, transfer_id, offset = _HEADER.unpack_from(message)
        if version != _VERSION_1:
            raise Malformed("a binary message's `version` is not 1 and three zero bytes")
        return transfer_id, offset, memoryview(message)[_HEADER.size :]
