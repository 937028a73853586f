"""Joins a session's transfers to its channel and its trace.

Finds the uploads that a history names among its user's own files, with a job for each name.
"""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from operator import index
from typing import TypeAlias, cast

import attrs

from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.model import Message, StoredFile, weigh
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.conversation import Conversation
from jac_proto.session.history import uploads_in
from jac_proto.session.options import SessionOptions
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.manager import Transfers
from jac_proto.transfer.side import as_bytes
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.transfer.window import AdaptiveWindow
from jac_proto.wire.codec import FrameCodec, Malformed, encode
from jac_proto.wire.codes import Code
from jac_proto.wire.messages import FileData, FileMessage, FileOffer

FindUpload: TypeAlias = Callable[[str, str], Iterable[StoredFile]]
"""Gives a user's own files of one name, each with the digest of the bytes that it has now."""


class Lookups:
    """Until it is `done`, the conversation holds names in place of files and no model may run."""

    def __init__(self, conversation: Conversation, user: str, find: FindUpload | None) -> None:
        self._conversation = conversation
        self._user = user
        self._find = find
        self._names = list({f.name: None for item in conversation.items for f in uploads_in(item)})
        self._found: dict[tuple[str, int, str], StoredFile] = {}
        self._unreadable: set[str] = set()
        self.job: Job | None = None
        """The one that is out."""
        self.done = False

    def next_job(self) -> Job | None:
        """The next name's job. After the last, the files take their places.

        Raises LimitExceeded, since a file in memory weighs more than its name.
        """
        if self.job:
            return None
        if self._names and self._conversation.items:  # A session that has closed has no items.
            name = self._names.pop()
            self.job = Job(Transfer(name, False, self._user), partial(self._files_named, name))
        else:
            self._fill_in()
        return self.job

    def finish_job(self, job: Job) -> None:
        """Take back `job`."""
        self.job, name = None, job.owner.name
        if job.error:
            self._unreadable.add(name)
        for file in job.value or ():
            self._found[name, file.size, file.sha256] = file

    def _files_named(self, name: str) -> list[StoredFile]:
        return list(self._find(self._user, name)) if self._find else []

    def _fill_in(self) -> None:
        self.done, conversation = True, self._conversation
        for position, item in enumerate(conversation.items):
            if isinstance(item, Message) and (files := uploads_in(item)):
                filled = Message(item.role, (item.text, *map(self._file_or_note, files)))
                conversation.reserve(weigh(filled) - weigh(item))
                conversation.items[position] = filled

    def _file_or_note(self, named: StoredFile) -> StoredFile | str:
        if file := self._found.get((named.name, named.size, named.sha256)):
            return attrs.evolve(file, mime=file.mime or named.mime)
        gone = self._find and named.name not in self._unreadable
        why = "is no longer on the server" if gone else "cannot be read"
        return f"\n[The attachment {named.name} {why}.]"


_FRAMES = FrameCodec()


class Files:
    """The part of a session that moves files."""

    def __init__(self, channel: Channel, options: SessionOptions) -> None:
        self.transfers = Transfers(
            is_client=channel.role == "client",
            limits=channel.limits,
            inbox=options.get("inbox"),
            window=options.get("window") or AdaptiveWindow(),
            new_hash=options.get("new_hash", hashlib.sha256),
            send=channel.send,
            emit=self._emit,
        )
        self.wanted = True
        """Whether the peer lists file transfer among its capabilities."""
        self.has_inbox = options.get("inbox") is not None
        self.text_data = bool(options.get("text_data"))
        self.watcher: Callable[[Transfer, float], None] | None = None
        """Hears of each file that the peer offers."""
        self.listener: Callable[[FileEvent], None] = lambda event: None
        """Hears of each event."""
        self.lookups: Lookups | None = None
        """On a server, the search for a history's uploads, while it lasts."""
        self._channel = channel
        self._frames = options.get("frames", _FRAMES)
        if not isinstance(header := self._frames.header(1, 0, 0), bytes | bytearray):
            raise LocalProtocolError(f"a frame's header must be bytes, not {type(header).__name__}")

    def add(self, source: Source, now: float) -> Transfer:
        """Queue a file."""
        transfer = self.transfers.add(source, now)
        if self._channel.trace:
            self._channel.trace.sending(transfer, source)
        return transfer

    def cancel(self, transfer: Transfer, now: float, keep: bool) -> None:
        """End a transfer for the application."""
        if not self.transfers.owns(transfer):
            raise LocalProtocolError("that transfer belongs to another session")
        if self._channel.trace and not transfer.ended:
            self._channel.trace.stop(transfer, now, keep)
        self.transfers.stop(transfer, "interrupted" if keep else "cancelled")

    def next_job(self, now: float) -> Job | None:
        """Move the lookups and the transfers on, until one wants a job."""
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
            # A view, to spare a copy.
            return FileData(index(transfer_id), index(offset), cast(bytes, as_bytes(data)))
        except Malformed:
            raise
        except Exception as error:  # A user's codec has not foreseen these bytes.
            raise Malformed(f"a binary message cannot be read: {type(error).__name__}") from error

    def add_output(self, texts: list[bytes], budget: int) -> list[tuple[bytes, memoryview]]:
        """Add what is due as text to `texts`, and give binary messages as header and bytes."""
        data, frames = [], []
        if self.transfers.started and not self._channel.closed:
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

    def on_offer(self, offer: FileOffer, now: float) -> None:
        """The peer offers a file."""
        transfer = self.transfers.receive_offer(offer, now, refuse=bool(self._channel.ending))
        if not transfer:
            self._channel.within_rate(now)
        elif self.watcher:
            self.watcher(transfer, now)

    def on_message(self, message: FileMessage, now: float) -> None:
        """Any later message of a transfer."""
        self.transfers.receive(message, now)

    def on_close(self, closed: Closed, now: float) -> None:
        """Interrupt every transfer."""
        self.transfers.close(str(closed.cause or "the session ended"))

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

    def _emit(self, event: FileEvent) -> None:
        self._channel.events.append(event)
        self.listener(event)
