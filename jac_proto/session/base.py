"""What a JAC session is for both roles: its inputs, its outputs, its files and its end.

A session takes and gives whole messages, and knows nothing of what carries them. It does no I/O and
reads no clock. It is made of five parts:

- The `Channel` holds the state, the outgoing messages and the events.
- `Files` runs the transfers.
- The role's `Turns` run the conversation.
- The role's `Recovery` carries the session over a lost connection.
- The `Dispatcher` decodes each incoming message, and passes it to one of the others.

Each part calls only those above it in this list. News that must go the other way, such as a file
event or the close, comes to the session, which passes it on.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from jac_proto._support.machine import earliest
from jac_proto.errors import JacError, LocalProtocolError, SessionError
from jac_proto.limits import DEFAULT_LIMITS, MIB
from jac_proto.session.account import NO_ACCOUNT, Account
from jac_proto.session.channel import Channel, Closed
from jac_proto.session.delivery import ACK_SIZE
from jac_proto.session.dispatch import Dispatcher, Recovery, Turns
from jac_proto.session.extensions import encode_extension
from jac_proto.session.files import Files
from jac_proto.session.options import SessionOptions
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import FileEvent, Transfer
from jac_proto.wire.codes import CAP_FILES
from jac_proto.wire.messages import READY, SessionEnd, State

EventT = TypeVar("EventT")


class MessageSession(Generic[EventT]):
    """A JAC session over whole WebSocket messages. Both roles derive from it.

    Every `now` is the time in seconds, on any clock that does not go back. No call waits, and a
    session is not thread-safe. A command that raises `LocalProtocolError` changes nothing.
    """

    def __init__(
        self,
        role: Literal["client", "server"],
        make_role: Callable[[Channel, Files], tuple[Turns, Recovery]],
        now: float,
        options: SessionOptions,
        account: Account = NO_ACCOUNT,
    ) -> None:
        if unknown := options.keys() - SessionOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        self.role = role
        """`client` or `server`."""
        self.limits = options.get("limits", DEFAULT_LIMITS)
        """The sizes and timeouts in force."""
        self._channel = channel = Channel(
            role, self.limits, account, now, busy=self._busy, on_close=self._on_close
        )
        self._files = files = Files(
            channel, options, on_offer=self._on_offer, on_event=self._on_file_event
        )
        self._turns, self._recovery = make_role(channel, files)
        self._dispatcher = Dispatcher(channel, self._turns, files, self._recovery)
        self._delivery = channel.delivery
        self._transfers = files.transfers
        self._recorder = options.get("trace")
        self._close_listeners: tuple[Callable[[Closed, float], None], ...] = ()
        self._reported_close = False

    @property
    def state(self) -> State:
        """The session's state: `new`, `declared`, `idle`, `turn` or `closed`."""
        return self._channel.state

    @property
    def closed(self) -> Closed | None:
        """How the session ended, or None while it is open.

        It is set as soon as the session is over. The same value comes as an event after the last
        file job.
        """
        return self._channel.closed

    @property
    def detached(self) -> bool:
        """Whether the session has lost its connection, and is waiting to go on over another."""
        return self._delivery.suspended and not self._channel.closed

    @property
    def close_code(self) -> int:
        """The code with which to close the WebSocket, once the last messages have been sent."""
        return self._channel.close_code

    def when_closed(self, listener: Callable[[Closed, float], None]) -> None:
        """Have a function called from inside the call that closes the session.

        Args:
            listener: It gets the `Closed` value and the time.
        """
        self._close_listeners += (listener,)

    # Input

    def receive_message(self, message: str | bytes, now: float) -> bool:
        """Take one WebSocket message. A fault of the peer becomes an event, and never raises.

        Args:
            message: A text message as `str`, or a binary one as `bytes`.
            now: The time.

        Returns:
            True if it was only a chunk of a reply, which brings no output, job or earlier deadline.
        """
        return self.receive_messages((message,), now)

    def receive_messages(self, messages: Sequence[str | bytes | bytearray], now: float) -> bool:
        """Take several messages that arrived together, as `receive_message` takes one.

        Args:
            messages: The messages, in order.
            now: The time.

        Returns:
            True if they were only chunks of a reply, which bring no output, job or earlier
                deadline.
        """
        for message in messages:
            if not self._channel.closed:
                self._dispatcher.receive(message, now)
        self._settle(now)
        return False

    def receive_close(self, cause: JacError | None, now: float) -> None:
        """Say that the WebSocket has closed. The session closes too, or becomes `detached`.

        Args:
            cause: What went wrong, or None if the WebSocket closed properly.
            now: The time.
        """
        if isinstance(cause, SessionError):
            cause = SessionError(cause.code, self._dispatcher.all_secrets().hide(cause.message))
        if self.closed:
            return
        if self._recovery.survives(cause):
            self._channel.note("drop", now, cause and str(cause))
            self._recovery.on_drop(cause, now)
            self._settle(now)
        else:
            self._channel.note("transport", now, cause and str(cause))
            self._channel.close(Closed(cause), now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. An early or repeated call is harmless."""
        self._channel.note("timer", now)
        self._transfers.handle_timer(now)
        # The link comes first, so that it cannot depend on a `timeout`, which a trace lacks.
        if not self.closed and (deadline := self._link_deadline()) is not None and now >= deadline:
            if self._delivery.suspended:
                self._recovery.on_deadline(now)
            else:
                self._delivery.acknowledge()
        if not self.closed and (deadline := self._turns.deadline()) is not None and now >= deadline:
            self._turns.on_deadline(now)
        self._settle(now)

    # Output

    def events(self) -> list[EventT]:
        """Return the events that have happened since the last call."""
        channel = self._channel
        events, channel.events = channel.events, []
        if channel.closed and not self._reported_close and not self._transfers.started:
            self._reported_close = True
            events.append(channel.closed)
        return events

    def messages_to_send(self, max_bytes: int = MIB) -> list[str | bytes]:
        """Take the next messages for the peer. Call it until it returns none.

        Args:
            max_bytes: About how much file data to include. All other messages come first, and do
                not count.

        Returns:
            Each text message as `str`, and each binary one as `bytes`.
        """
        texts, frames = self.parts_to_send(max_bytes)
        return [*map(bytes.decode, texts), *map(b"".join, frames)]

    def parts_to_send(self, max_bytes: int) -> tuple[list[bytes], list[tuple[bytes, memoryview]]]:
        """Do what `messages_to_send` does, without decoding or copying the messages.

        Args:
            max_bytes: About how much file data to include.

        Returns:
            The text messages as UTF-8, and the binary messages that follow them, each as its header
                and its file bytes.
        """
        channel, delivery = self._channel, self._delivery
        texts, channel.outbox = channel.outbox, []
        if delivery.unusual:
            texts = delivery.take(texts)
        elif delivery.enabled:
            delivery.kept += texts
        if not delivery.full:
            self._dispatcher.unread = 0
        if self._transfers.started or channel.trace:
            return texts, self._files.add_output(texts, max_bytes)
        return texts, []

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed, which may be in the past, or None."""
        if self._channel.closed:
            return None
        files = self._transfers.next_deadline() if self._transfers.started else None
        return earliest(self._turns.deadline(), self._link_deadline(), files)

    # Commands

    def send_extension(self, type: str, fields: Mapping[str, Any], now: float) -> None:
        """Send a message of your own, in or between turns. The peer gets it as `Unknown`.

        Args:
            type: The message's type, which must not be that of a built-in message.
            fields: Its other fields, which must be JSON.
            now: The time.

        Raises:
            LocalProtocolError: The session is not ready, the type is built in, a field is called
                `type`, JSON cannot carry a value, or the message exceeds the limits.
        """
        channel = self._channel
        if channel.state not in READY:
            channel.require_ready()
        text = encode_extension(type, fields, self.limits)
        if channel.trace:
            channel.trace.extension(text, now)
        channel.outbox.append(text)

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file, which is offered as soon as `max_transfers` allows.

        Args:
            source: The file's name and content.
            now: The time.

        Returns:
            The transfer. Its last event is `FileDone` or `FileFailed`.

        Raises:
            LocalProtocolError: The session is not ready or is ending, the peer takes no files, or
                `source` is not a `Source`.
            LimitExceeded: A server's `budget` has no room for another transfer.
        """
        if not self._files.peer_takes_files:
            peer = "server" if self.role == "client" else "client"
            raise LocalProtocolError(f"the {peer} does not list {CAP_FILES}")
        self._channel.require_ready()
        if not isinstance(source, Source):
            raise LocalProtocolError(f"a file must be a Source, not {type(source).__name__}")
        self._channel.note("file", now, source.name, source.mime, False)
        return self._files.add(source, now)

    def cancel_transfer(self, transfer: Transfer, now: float, *, keep: bool = False) -> None:
        """End a transfer, and have its partial file deleted.

        Once the whole file has been sent, this has no effect and the receiver decides the outcome.

        Args:
            transfer: A transfer of this session, in either direction.
            now: The time.
            keep: Keep the partial file, so that the transfer can resume.

        Raises:
            LocalProtocolError: The transfer belongs to another session.
        """
        self._files.cancel(transfer, now, keep)

    def end(self, now: float, reason: str | None = None, *, wait: bool = True) -> None:
        """End the session by sending `session.end`.

        Args:
            now: The time.
            reason: A reason for the peer.
            wait: First let running transfers finish, and on a server the open turn too. With False
                they are interrupted. A `detached` session never waits.

        Raises:
            LocalProtocolError: `reason` is not a string.
        """
        if not isinstance(reason, str | None):
            raise LocalProtocolError(f"a reason must be a str, not {type(reason).__name__}")
        self._channel.note("end", now, reason, bool(wait))
        self._end(SessionEnd(reason), wait, now)

    @property
    def ended_here(self) -> bool:
        """Whether `end` has been called."""
        return self._channel.ending is not None

    # File work

    @property
    def transfers(self) -> list[Transfer]:
        """The transfers that are running or cleaning up."""
        return list(self._transfers.started)

    @property
    def transferring(self) -> bool:
        """Whether any transfer is queued, running or cleaning up, or other file work is due."""
        return bool(self._transfers.started or self._files.lookups)

    def next_job(self, now: float) -> Job | None:
        """Advance the transfers to the time `now`, and return their next job, or None.

        Call it until it returns None. Call each job's `run()` on any thread, and give the job back
        to `finish_job`. Keep doing so until the `Closed` event, because the last jobs save what a
        resume needs.
        """
        if not (self._transfers.started or self._files.lookups):
            return None
        job = self._files.next_job(now)
        self._settle(now)
        return job

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run. The next call of `next_job` acts on its result.

        Args:
            job: A job that `next_job` returned.
            now: The time.

        Raises:
            LocalProtocolError: The job has not run, or this session is not waiting for it.
        """
        self._files.finish_job(job, now)

    def run_jobs(self, now: float) -> None:
        """Do all file work that waits at `now` on this thread, which a slow disk will block."""
        while job := self.next_job(now):
            job.run()
            self.finish_job(job, now)

    # Internals

    def _open(self, now: float, **setup: Any) -> None:
        """Start the wait for the peer, and start the trace with the role's `setup`."""
        self._channel.waiting_since = now
        if trace := self._recorder:
            files, window = self._files, self._transfers.window
            setup |= {"role": self.role, "window": (type(window).__name__, window.size)}
            setup |= {"inbox": files.has_inbox, "text_data": files.text_data}
            trace.start(now, self.limits, setup)
            self._channel.trace = trace

    def _end(self, message: SessionEnd, wait: bool, now: float) -> None:
        self._channel.ending = message
        if not wait or self._delivery.suspended:
            self._channel.end(message, None, now)
        self._settle(now)

    def _link_deadline(self) -> float | None:
        return self._recovery.deadline() if self._delivery.suspended else self._delivery.ack_at

    def _settle(self, now: float) -> None:
        """Finish an input, by doing whatever was waiting for it."""
        if self._channel.trace:
            self._channel.trace.flush()
        if self._delivery.unacknowledged >= ACK_SIZE:
            self._delivery.acknowledge()
        self._turns.settle(now)
        self._channel.end_if_idle(now)

    def _busy(self) -> bool:
        return bool(self._transfers.started) or self._turns.busy

    def _on_offer(self, transfer: Transfer, now: float) -> None:
        self._turns.on_offer(transfer, now)

    def _on_file_event(self, event: FileEvent) -> None:
        self._channel.events.append(event)
        self._turns.on_file_event(event)

    def _on_close(self, closed: Closed, now: float) -> None:
        self._turns.on_close(closed, now)
        self._transfers.close(str(closed.cause or "the session ended"))
        self._delivery.release()
        for listener in self._close_listeners:
            listener(closed, now)
