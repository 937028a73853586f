"""JAC over bytes: a session, and the WebSocket that carries it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Unpack

from jac_proto._support.machine import earliest
from jac_proto._support.redaction import Redactor, header_secrets
from jac_proto._transport.http.credentials import user_headers
from jac_proto._transport.http.url import parse_url
from jac_proto._transport.websocket import ClientWebSocket, WebSocket
from jac_proto.limits import MIB
from jac_proto.model import ToolSpec
from jac_proto.session.base import EventT, MessageSession
from jac_proto.session.channel import Closed
from jac_proto.session.client import ClientEvent, ClientOptions, ClientSession
from jac_proto.session.client_turn import Mailbox, TurnResult
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import PATH, SUBPROTOCOL
from jac_proto.wire.messages import SessionReady

_ALL = 64 * MIB


class Connection(Generic[EventT]):
    """What both roles do with bytes. Its commands are those of its `session`."""

    def __init__(
        self,
        session: MessageSession[EventT],
        socket: WebSocket,
        on_upgrade: Callable[[float], None],
    ) -> None:
        self.session = session
        self.limits = session.limits
        self._socket = socket
        self._on_upgrade: Callable[[float], None] | None = on_upgrade
        session.when_closed(self._close_socket)

    @property
    def finished(self) -> bool:
        """Nothing more will be read. Send what `data_to_send` still gives, then close."""
        return self._socket.closed

    def receive_data(self, data: bytes | memoryview, now: float) -> bool:
        """Take bytes from the peer. Never raises because of them, and keeps no reference.

        True if they brought only chunks, and so no output, job or earlier deadline.
        """
        socket = self._socket
        messages = socket.receive_data(data, now)
        if not socket.needs_attention:
            return self.session.receive_messages(messages, now) if messages else False
        socket.needs_attention = False
        if self._on_upgrade and socket.opened:
            self._on_upgrade(now)
            self._on_upgrade = None
        self.session.receive_messages(messages, now)
        if socket.closed:
            self.session.receive_close(socket.cause, now)
        return False

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        self._socket.receive_eof(now)
        self.session.receive_close(self._socket.cause, now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""
        self._socket.handle_timer(now)
        if self._socket.closed:
            self.session.receive_close(self._socket.cause, now)
        elif self._socket.opened:
            self.session.handle_timer(now)

    def data_to_send(self, max_bytes: int = _ALL) -> bytes | bytearray:
        """The next bytes for the peer, chosen now: pongs, chat and acks, then file chunks."""
        socket = self._socket
        if not socket.pending:
            if not socket.writable:
                return b""
            texts, frames = self.session.parts_to_send(min(max_bytes, MIB // 2))
            if not frames:
                return socket.take_texts(texts, max_bytes) if texts else b""
            self._queue(texts, frames)
        return socket.data_to_send(max_bytes)

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        if self._socket.opened and (ours := self.session.next_deadline()) is not None:
            return earliest(ours, self._socket.next_deadline())
        return self._socket.next_deadline()

    def _queue(self, texts: list[bytes], frames: list[tuple[bytes, memoryview]]) -> None:
        if texts:
            self._socket.send_texts(texts)
        for header, chunk in frames:
            self._socket.send_binary(header, chunk)

    def _close_socket(self, closed: Closed, now: float) -> None:
        self._queue(*self.session.parts_to_send(0))
        self._socket.close(self.session.close_code, getattr(closed.cause, "message", ""), now)

    @property
    def closed(self) -> Closed | None:
        """Set as soon as the session is over."""
        return self.session.closed

    def events(self) -> list[EventT]:
        """What has happened since the last call."""
        return self.session.events()

    def send_extension(self, type: str, fields: Mapping[str, Any], now: float) -> None:
        """Send a message of your own."""
        self.session.send_extension(type, fields, now)

    def send_file(self, source: Source, now: float) -> Transfer:
        """Queue a file."""
        return self.session.send_file(source, now)

    def cancel_transfer(self, transfer: Transfer, now: float, *, keep: bool = False) -> None:
        """End a transfer. With `keep` it can resume."""
        self.session.cancel_transfer(transfer, now, keep=keep)

    def end(self, now: float, reason: str | None = None, *, wait: bool = True) -> None:
        """End the session: after running work has finished, or without `wait` at once."""
        self.session.end(now, reason, wait=wait)

    def next_job(self, now: float) -> Job | None:
        """File work to run on any thread and give to `finish_job`. Call until None."""
        return self.session.next_job(now)

    def finish_job(self, job: Job, now: float) -> None:
        """Take back a job that has run."""
        self.session.finish_job(job, now)

    def run_jobs(self, now: float) -> None:
        """Do all waiting file work here and now."""
        self.session.run_jobs(now)


class ClientConnection(Connection[ClientEvent]):
    """A client over bytes. Connect a socket to `url.host` and `url.port`, with TLS if secure."""

    session: ClientSession

    def __init__(
        self,
        url: str,
        now: float,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        **options: Unpack[ClientOptions],
    ) -> None:
        self.url = parse_url(url)
        lines = user_headers(self.url, api_key, headers, allow_cleartext).items()
        secrets = Redactor(lines)
        if trace := options.get("trace"):
            for value in header_secrets(lines):
                trace.hide(value)
        session = ClientSession(now, opened=False, **options)
        socket = ClientWebSocket(
            self.url,
            now,
            target=self.url.target(PATH),
            subprotocol=SUBPROTOCOL,
            headers=lines,
            limits=session.limits,
        )
        super().__init__(session, socket, lambda now: session.open(now, secrets))

    @property
    def ready(self) -> SessionReady | None:
        """The server's `session.ready`, once it has come."""
        return self.session.ready

    @property
    def history(self) -> dict[str, Any]:
        """The conversation so far as plain JSON, from which a later session can carry on."""
        return self.session.history

    def send_message(
        self,
        content: str,
        now: float,
        attachments: Iterable[Transfer] = (),
        *,
        mailbox: Mailbox | None = None,
        timeout: float | None = None,
    ) -> TurnResult:
        """Start a turn, after any earlier ones."""
        return self.session.send_message(
            content, now, attachments, mailbox=mailbox, timeout=timeout
        )

    def send_tool_output(
        self, call_id: str, output: Any, now: float, *, is_error: bool = False
    ) -> None:
        """Answer a `ToolCall`."""
        self.session.send_tool_output(call_id, output, now, is_error=is_error)

    def update_tools(
        self, now: float, add: Iterable[ToolSpec] = (), remove: Iterable[str] = ()
    ) -> None:
        """Change the tools from the next round on."""
        self.session.update_tools(now, add, remove)

    def cancel_turn(self, now: float, turn: TurnResult | None = None) -> bool:
        """Give up `turn`, or the open one."""
        return self.session.cancel_turn(now, turn)

    def hold(self, held: bool, now: float) -> None:
        """Say that you have stopped reading, or started again. Pings go on."""
        self.session.hold(held, now)
        self._socket.hold(held, now)
