"""The calls that both roles of a session offer: input, output, files and the end."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import attrs

from jac_proto.errors import JacError, LimitExceeded, LocalProtocolError, SessionError
from jac_proto.http.auth import hide_key
from jac_proto.jsontext import utf8
from jac_proto.limits import MIB
from jac_proto.pacing import earliest
from jac_proto.session.router import Closed, Router
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.chunk import read_chunks
from jac_proto.wire.codec import Malformed, decode, encode
from jac_proto.wire.messages import AssistantChunk, ErrorMessage, FileCancel, FileReject, SessionEnd

__all__ = ["Closed", "EventT", "Session"]

EventT = TypeVar("EventT")

_EXPLANATIONS = {
    ErrorMessage: "message",
    SessionEnd: "reason",
    FileReject: "reason",
    FileCancel: "reason",
}
_LONGEST_EXPLANATION = 10_000  # Looking for a key is slow. `raw` has the rest.


class Session(Router, Generic[EventT]):
    """A JAC session over whole WebSocket messages."""

    _api_key: str | None = None

    # Input

    def receive_message(self, message: str | bytes, now: float) -> None:
        """Take one WebSocket message. Never raises because of the peer."""
        self.receive_messages((message,), now)

    def receive_messages(self, messages: Sequence[str | bytes | bytearray], now: float) -> None:
        """Take several messages that arrived together."""
        done = 0
        while done < len(messages) and not self.closed:
            # A run of chunks is handled in one go, for speed.
            if self.role == "client" and (chunks := read_chunks(messages, done, self.limits)):
                self._receive_chunks(chunks, now)
                done += len(chunks)
            else:
                self._receive_one(messages[done], now)
                done += 1
        if self._trace:
            self._trace.flush()
        self._settle(now)

    def _receive_one(self, data: str | bytes | bytearray, now: float) -> None:
        limits = self.limits
        most = limits.max_message_size
        message: Any
        try:
            if 4 * len(data) > most and _size(data) > most:  # A character takes up to four bytes.
                raise limits.exceeded("max_message_size")
            message = decode(data, limits) if isinstance(data, str) else self._frames.decode(data)
        except (Malformed, LimitExceeded) as error:
            message = error
        if type(message) is AssistantChunk:
            return self._receive_chunks([message], now)
        if self._api_key and type(message) in _EXPLANATIONS:
            message, data = self._without_key(message, data)
        if self._trace:
            self._trace.received(message, data, now)
        self._receive(message, data, now)

    def _without_key(self, message: Any, data: str | bytes | bytearray) -> tuple[Any, Any]:
        """A server may quote the key. The trace gets the changed text, so that it replays alike."""
        field = _EXPLANATIONS[type(message)]
        said = getattr(message, field) or ""
        if (shown := hide_key(said[:_LONGEST_EXPLANATION], self._api_key)) == said:
            return message, data
        message = attrs.evolve(message, **{field: shown})
        object.__setattr__(message, "_raw", data)
        return message, encode(message).decode()

    def receive_close(self, cause: JacError | None, now: float) -> None:
        """The WebSocket has closed: properly if `cause` is None."""
        if isinstance(cause, SessionError) and self._api_key:
            cause = SessionError(cause.code, hide_key(cause.message, self._api_key))
        if not self.closed:
            self._note("transport", now, cause and str(cause))
            self._close(Closed(cause), now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        self._note("timer", now)
        self._files.handle_timer(now)
        if not self.closed and (deadline := self._deadline()) is not None and now >= deadline:
            self._on_deadline(now)
        self._settle(now)

    # Output

    def events(self) -> list[EventT]:
        """What has happened since the last call."""
        events, self._events = self._events, []
        if self.closed and not self._reported_close and not self._files.started:
            self._reported_close = True
            events.append(self.closed)
        return events

    def messages_to_send(self, max_bytes: int = MIB) -> list[str | bytes]:
        """All waiting chat and control, then about `max_bytes` of file data. Call until empty."""
        texts, frames = self._take_output(max_bytes)
        return [*map(bytes.decode, texts), *map(b"".join, frames)]

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        if self.closed:
            return None
        if self._files.started:
            return earliest(self._deadline(), self._files.next_deadline())
        return self._deadline()

    # Commands

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file. It is offered when the limit on transfers allows."""
        self._require_ready()
        if not isinstance(source, Source):
            raise LocalProtocolError(f"a file must be a Source, not {type(source).__name__}")
        self._note("file", now, source.name, source.mime, False)
        return self._add_file(source, now)

    def cancel_transfer(self, transfer: Transfer, now: float, *, keep: bool = False) -> None:
        """End a transfer and delete its partial; with `keep`, interrupt it so that it can resume.

        Too late once the whole file has been sent: the receiver's verdict then stands.
        """
        if not self._files.owns(transfer):
            raise LocalProtocolError("that transfer belongs to another session")
        if self._trace:
            self._trace.stop(transfer, now, keep)
        self._files.stop(transfer, "interrupted" if keep else "cancelled")

    def end(self, now: float, reason: str | None = None, *, wait: bool = True) -> None:
        """Send `session.end`: after running work has finished, or without `wait` at once."""
        if not isinstance(reason, str | None):
            raise LocalProtocolError(f"a reason must be a str, not {type(reason).__name__}")
        self._note("end", now, reason, bool(wait))
        self._ending = SessionEnd(reason)
        if not wait:
            self._end_now(self._ending, now)
        self._settle(now)

    @property
    def ended_here(self) -> bool:
        """Whether `end` has been called."""
        return self._ending is not None

    # File work

    @property
    def transferring(self) -> bool:
        """Whether any transfer is queued, running or cleaning up."""
        return bool(self._files.started)

    def next_job(self, now: float) -> Job | None:
        """File work to run on any thread and give to `finish_job`. Call until None."""
        if not self._files.started:
            return None
        job = self._files.next_job(now)
        if self._trace:
            self._trace.job(job, now)
        self._settle(now)
        return job

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run. `next_job` then acts on its result."""
        self._files.finish_job(job, now)
        if self._trace:
            self._trace.result(job, now)

    def run_jobs(self, now: float) -> None:
        """Do all waiting file work here and now. Right for files in memory."""
        while job := self.next_job(now):
            job.run()
            self.finish_job(job, now)


def _size(data: str | bytes | bytearray) -> int:
    return len(utf8(data) if isinstance(data, str) and not data.isascii() else data)
