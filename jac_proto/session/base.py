"""The calls that both roles of a session offer: input, output, files and the end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from jac_proto._support.machine import earliest
from jac_proto.errors import JacError, LocalProtocolError, SessionError
from jac_proto.limits import DEFAULT_LIMITS, MIB
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.dispatch import Dispatcher, Turns
from jac_proto.session.extensions import encode_extension
from jac_proto.session.files import Files
from jac_proto.session.options import SessionOptions
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import CAP_FILES
from jac_proto.wire.messages import READY, SessionEnd, State

EventT = TypeVar("EventT")


class MessageSession(Generic[EventT]):
    """A JAC session over whole WebSocket messages. It has a channel, files, and a role's turns."""

    def __init__(
        self,
        role: Literal["client", "server"],
        make_turns: Callable[[Channel, Files], Turns],
        now: float,
        options: SessionOptions,
    ) -> None:
        if unknown := options.keys() - SessionOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        self.role = role
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self._channel = channel = Channel(role, self.limits, now)
        self._files = files = Files(channel, options)
        self._dispatcher = Dispatcher(channel, make_turns(channel, files), files)
        self._transfers = files.transfers
        self._recorder = options.get("trace")
        self._reported_close = False
        channel.on_close.append(files.on_close)

    def _open(self, now: float, **setup: Any) -> None:
        """The WebSocket is open: the wait for the peer starts, and so does the trace."""
        self._channel.waiting_since = now
        if trace := self._recorder:
            files, window = self._files, self._transfers.window
            setup |= {"role": self.role, "window": (type(window).__name__, window.size)}
            setup |= {"inbox": files.has_inbox, "text_data": files.text_data}
            trace.start(now, self.limits, setup)
            self._channel.trace = trace

    @property
    def state(self) -> State:
        """`new`, `declared`, `idle`, `turn` or `closed`."""
        return self._channel.state

    @property
    def closed(self) -> Closed | None:
        """Set as soon as the session is over. As an event it follows the last file job."""
        return self._channel.closed

    @property
    def close_code(self) -> int:
        """Once `closed`, send the remaining messages and close the WebSocket with this code."""
        return self._channel.close_code

    def when_closed(self, listener: Callable[[Closed, float], None]) -> None:
        """Have `listener` called, with the time, from inside the call that closes the session."""
        self._channel.on_close.append(listener)

    # Input

    def receive_message(self, message: str | bytes, now: float) -> bool:
        """Take one WebSocket message. Never raises because of the peer."""
        return self.receive_messages((message,), now)

    def receive_messages(self, messages: Sequence[str | bytes | bytearray], now: float) -> bool:
        """Take several messages that arrived together. True if they brought only chunks."""
        for message in messages:
            if not self._channel.closed:
                self._dispatcher.receive(message, now)
        self._settle(now)
        return False

    def receive_close(self, cause: JacError | None, now: float) -> None:
        """The WebSocket has closed: properly if `cause` is None."""
        if isinstance(cause, SessionError):
            cause = SessionError(cause.code, self._dispatcher.secrets.hide(cause.message))
        if not self.closed:
            self._channel.note("transport", now, cause and str(cause))
            self._channel.close(Closed(cause), now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        turns = self._dispatcher.turns
        self._channel.note("timer", now)
        self._transfers.handle_timer(now)
        if not self.closed and (deadline := turns.deadline()) is not None and now >= deadline:
            turns.on_deadline(now)
        self._settle(now)

    def _settle(self, now: float) -> None:
        if self._channel.trace:
            self._channel.trace.flush()
        self._dispatcher.turns.settle(now)
        self._channel.end_if_idle(now)

    # Output

    def events(self) -> list[EventT]:
        """What has happened since the last call."""
        channel = self._channel
        events, channel.events = channel.events, []
        if channel.closed and not self._reported_close and not self._transfers.started:
            self._reported_close = True
            events.append(channel.closed)
        return events

    def messages_to_send(self, max_bytes: int = MIB) -> list[str | bytes]:
        """All waiting chat and control, then about `max_bytes` of file data. Call until empty."""
        texts, frames = self.parts_to_send(max_bytes)
        return [*map(bytes.decode, texts), *map(b"".join, frames)]

    def parts_to_send(self, max_bytes: int) -> tuple[list[bytes], list[tuple[bytes, memoryview]]]:
        """The same with no copying: texts as UTF-8, then binary messages as header and bytes."""
        channel = self._channel
        texts, channel.outbox, self._dispatcher.unread = channel.outbox, [], 0
        if self._transfers.started or channel.trace:
            return texts, self._files.add_output(texts, max_bytes)
        return texts, []

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        if self._channel.closed:
            return None
        if self._transfers.started:
            return earliest(self._dispatcher.turns.deadline(), self._transfers.next_deadline())
        return self._dispatcher.turns.deadline()

    # Commands

    def send_extension(self, type: str, fields: Mapping[str, Any], now: float) -> None:
        """Send a message of your own, in or between turns. The peer gets it as `Unknown`."""
        channel = self._channel
        if channel.state not in READY:
            channel.require_ready()
        text = encode_extension(type, fields, self.limits)
        if channel.trace:
            channel.trace.extension(text, now)
        channel.outbox.append(text)

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file. It is offered when the limit on transfers allows."""
        if not self._files.wanted:
            peer = "server" if self.role == "client" else "client"
            raise LocalProtocolError(f"the {peer} does not list {CAP_FILES}")
        self._channel.require_ready()
        if not isinstance(source, Source):
            raise LocalProtocolError(f"a file must be a Source, not {type(source).__name__}")
        self._channel.note("file", now, source.name, source.mime, False)
        return self._files.add(source, now)

    def cancel_transfer(self, transfer: Transfer, now: float, *, keep: bool = False) -> None:
        """End a transfer and delete its partial; with `keep`, interrupt it so that it can resume.

        Too late once the whole file has been sent: the receiver's verdict then stands.
        """
        self._files.cancel(transfer, now, keep)

    def end(self, now: float, reason: str | None = None, *, wait: bool = True) -> None:
        """Send `session.end`: after running work has finished, or without `wait` at once."""
        if not isinstance(reason, str | None):
            raise LocalProtocolError(f"a reason must be a str, not {type(reason).__name__}")
        channel = self._channel
        channel.note("end", now, reason, bool(wait))
        channel.ending = SessionEnd(reason)
        if not wait:
            channel.end(channel.ending, None, now)
        self._settle(now)

    @property
    def ended_here(self) -> bool:
        """Whether `end` has been called."""
        return self._channel.ending is not None

    # File work

    @property
    def transfers(self) -> list[Transfer]:
        """Those that are running or cleaning up."""
        return list(self._transfers.started)

    @property
    def transferring(self) -> bool:
        """Whether any transfer is queued, running or cleaning up, or other file work is due."""
        return bool(self._transfers.started or self._files.lookups)

    def next_job(self, now: float) -> Job | None:
        """File work to run on any thread and give to `finish_job`. Call until None."""
        if not (self._transfers.started or self._files.lookups):
            return None
        job = self._files.next_job(now)
        self._settle(now)
        return job

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run. `next_job` then acts on its result."""
        self._files.finish_job(job, now)

    def run_jobs(self, now: float) -> None:
        """Do all waiting file work here and now. Right for files in memory."""
        while job := self.next_job(now):
            job.run()
            self.finish_job(job, now)
