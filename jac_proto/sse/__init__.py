"""Server-sent events, as the WHATWG HTML standard defines them."""

from jac_proto.sse.decoder import SSEDecoder, SSEEvent
from jac_proto.sse.encoder import encode_comment, encode_event

__all__ = ["SSEDecoder", "SSEEvent", "encode_comment", "encode_event"]
