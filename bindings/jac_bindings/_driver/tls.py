"""TLS on bytes in memory, so that one implementation serves every runtime."""

import contextlib
import ssl

from jac_proto.errors import HandshakeError

_RECORD_SIZE = 16 * 1024


class Tls:
    """One end of a TLS connection: the client's if `hostname` is given, else the server's."""

    def __init__(self, context: ssl.SSLContext, hostname: str | None) -> None:
        self.ended = False
        self.error: HandshakeError | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        name = hostname and hostname.removesuffix(".")  # Certificates and SNI have no final dot.
        self._tls = context.wrap_bio(self._incoming, self._outgoing, name is None, name)
        self._handshake_done = False
        self._unsent = b""
        self.decrypt(b"")

    @property
    def ready(self) -> bool:
        """True when the handshake is done and `encrypt` can take more."""
        return self._handshake_done and not self._unsent

    @property
    def has_output(self) -> bool:
        """True when TLS has bytes of its own to send, such as those of a handshake."""
        return bool(self._outgoing.pending or self._unsent)

    def decrypt(self, data: bytes | memoryview) -> bytes:
        """Return the plain text that `data` completes. A failure sets `ended` and `error`."""
        self._incoming.write(data)
        pieces = []
        try:
            if not self._handshake_done:
                self._tls.do_handshake()
                self._handshake_done = True
            while self._incoming.pending and not self.ended:
                pieces.append(piece := self._tls.read(_RECORD_SIZE))
                self.ended = not piece
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.ended = True
            self.error = HandshakeError(_explain(error))
        return b"".join(pieces)

    def encrypt(self, data: bytes | bytearray) -> bytes:
        """Return the bytes to send for `data`, preceded by any that TLS itself has to send."""
        if self._unsent:
            data, self._unsent = self._unsent + data, b""
        if data:
            try:
                self._tls.write(data)
            except ssl.SSLWantReadError:  # The peer has begun another handshake, as TLS 1.2 allows.
                self._unsent = bytes(data)
            except ssl.SSLError:
                pass  # Writing fails only after a failure that `decrypt` has reported.
        return self._outgoing.read()

    def close(self) -> None:
        """Queue the close_notify alert, without waiting for the peer's."""
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()


def _explain(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's certificate was refused: {error.verify_message}"
    if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "the server does not speak TLS on this port; try ws:// or http://"
    return f"TLS failed: {(error.reason or str(error)).lower().replace('_', ' ')}"
