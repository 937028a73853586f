"""Connects the transfer engine to a session's channel, its binary frames and its trace.

The engine, `jac_proto.transfer`, knows nothing of sessions. Every command and job passes through
here on its way to it, so that the trace has all that a replay needs.
"""

import hashlib
from collections.abc import Callable
from operator import index
from typing import TypeAlias, cast

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.model import SendFile
from jac_proto.session.channel import Channel
from jac_proto.session.options import SessionOptions
from jac_proto.session.uploads import UploadLookups
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.manager import Transfers
from jac_proto.transfer.side import as_bytes
from jac_proto.transfer.storage import MemorySource, Source
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.transfer.window import AdaptiveWindow
from jac_proto.wire.codec import FrameCodec, Malformed, encode
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import FileData, FileOffer

MakeSource: TypeAlias = Callable[[str, SendFile], Source]
"""Turns a user's name and a model's `SendFile` into the source of a download."""

_FRAMES = FrameCodec()


class Files:
    """The part of a session that moves files.

    `on_offer` is called with each transfer that the peer's offer starts, and `on_event` with each
    file event.
    """

    def __init__(
        self,
        channel: Channel,
        options: SessionOptions,
        *,
        on_offer: Callable[[Transfer, float], None],
        on_event: Callable[[FileEvent], None],
    ) -> None:
        self.transfers = Transfers(
            is_client=channel.role == "client",
            limits=channel.limits,
            inbox=options.get("inbox"),
            window=options.get("window") or AdaptiveWindow(),
            new_hash=options.get("new_hash", hashlib.sha256),
            send=channel.send,
            emit=on_event,
            account=channel.account if channel.role == "server" else None,
        )
        self.peer_takes_files = True
        """Whether the peer lists file transfer among its capabilities."""
        self.has_inbox = options.get("inbox") is not None
        self.text_data = bool(options.get("text_data"))
        self.lookups: UploadLookups | None = None
        """On a server, the search for named uploads, while it lasts."""
        self._channel = channel
        self._on_offer = on_offer
        self._frames = options.get("frames", _FRAMES)
        if not isinstance(header := self._frames.header(1, 0, 0), bytes | bytearray):
            raise LocalProtocolError(f"a frame's header must be bytes, not {type(header).__name__}")

    def add(self, source: Source, now: float) -> Transfer:
        """Queue a file for sending."""
        transfer = self.transfers.add(source, now)
        if self._channel.trace:
            self._channel.trace.sending(transfer, source)
        return transfer

    def cancel(self, transfer: Transfer, now: float, keep: bool) -> None:
        """End a transfer at the application's request. With `keep` it can resume later."""
        if not self.transfers.owns(transfer):
            raise LocalProtocolError("that transfer belongs to another session")
        if self._channel.trace and not transfer.ended:
            self._channel.trace.stop(transfer, now, keep)
        self.transfers.stop(transfer, "interrupted" if keep else "cancelled")

    def next_job(self, now: float) -> Job | None:
        """Advance the lookups and the transfers until one of them needs a job, and return it."""
        job = self._next_lookup(now) or self.transfers.next_job(now)
        if self._channel.trace:
            self._channel.trace.job(job, now)
        return job

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run."""
        if self.lookups and job is self.lookups.job:
            self.lookups.finish_job(job)
        else:
            self.transfers.finish_job(job, now)
        if self._channel.trace:
            self._channel.trace.result(job, now)

    def decode(self, message: bytes | bytearray) -> FileData:
        """Read a binary message. Raises Malformed."""
        try:
            transfer_id, offset, data = self._frames.decode(message)
            # The data stays a view of the message, which saves a copy.
            return FileData(index(transfer_id), index(offset), cast(bytes, as_bytes(data)))
        except Malformed:
            raise
        except Exception as error:  # A user's codec may raise anything for bytes that it rejects.
            raise Malformed(f"a binary message cannot be read: {type(error).__name__}") from error

    def add_output(self, texts: list[bytes], budget: int) -> list[tuple[bytes, memoryview]]:
        """Append the acks that are due to `texts`, and take about `budget` bytes of file data.

        The data is returned as pairs of a header and its bytes, or with `text_data` is appended to
        `texts`.
        """
        data, frames = [], []
        if self.transfers.started and not (
            self._channel.closed or self._channel.delivery.suspended
        ):
            texts += map(encode, self.transfers.acks())
            data = list(self.transfers.chunks(budget))
        if self._channel.trace:
            self._channel.trace.sent(texts, data, budget)
        for transfer_id, offset, chunk in data:
            if self.text_data:
                texts.append(encode(FileData(transfer_id, offset, bytes(chunk))))
            else:
                frames.append((self._frames.header(transfer_id, offset, len(chunk)), chunk))
        return frames

    def receive_offer(self, offer: FileOffer, now: float) -> None:
        """Start an incoming transfer. An offer that starts none counts as a control message."""
        transfer = self.transfers.receive_offer(offer, now, refuse=bool(self._channel.ending))
        if not transfer:
            self._channel.within_rate(now)
        else:
            self._on_offer(transfer, now)

    def _next_lookup(self, now: float) -> Job | None:
        if not (lookups := self.lookups):
            return None
        try:
            job = lookups.next_job()
        except LimitExceeded as error:
            job = None
            self._channel.fail(Code.LIMIT, error, now)
        if lookups.done:
            self.lookups = None
        return job


def memory_source(user: str, file: SendFile) -> Source:
    """Make a download's source on a server that has no disk. It is the default `MakeSource`."""
    if isinstance(file.source, Source):
        return file.source
    if isinstance(file.source, bytes) and file.name:
        return MemorySource(file.name, file.source)
    raise LocalProtocolError("this server sends only a Source, or bytes with a name")
