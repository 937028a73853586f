"""The client session as users see it: once async, once blocking.

The calls of a client session and its turns that are the same whether they block or not.
"""

import warnings
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any, ClassVar, Self, TypeVar, Unpack, cast

from jac_bindings._driver.client.jac_client import Client, check_sent
from jac_bindings._driver.client.jac_connect import ConnectOptions, Connector, FileLike
from jac_bindings._driver.client.jac_turns import SessionEvent, TurnFeed
from jac_bindings._driver.client.tools import check_tools
from jac_bindings._driver.feed import AsyncReader, SyncReader
from jac_bindings._driver.runtime.base import Runtime, run_sync
from jac_proto.errors import LocalProtocolError
from jac_proto.model import StoredFile, ToolSpec
from jac_proto.session.client import TurnEvent
from jac_proto.session.client_turn import TurnResult
from jac_proto.tools import Toolbox, ToolLike
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import SessionReady


class BaseTurn:
    """What a turn has on every runtime."""

    def __init__(self, feed: TurnFeed, session: "BaseSession") -> None:
        self._feed = feed
        self._session = session  # Dropping the session would close it.

    def cancel(self) -> None:
        """Stop the model and this turn's tools. The turn then ends with what has come so far.

        Once this returns, no further tool or `approve` of the turn starts.
        """
        self._feed.cancel()

    def __del__(self) -> None:
        self._feed.drop()


TurnT = TypeVar("TurnT", bound=BaseTurn)


class BaseSession:
    """A JAC session with the server at `url`. A subclass names its `runtime`."""

    runtime: ClassVar[type[Runtime]]
    _opened: Client | None = None

    def __init__(self, url: str, **options: Unpack[ConnectOptions]) -> None:
        self._connector = Connector(self.runtime, url, options)
        self.limits = self._connector.limits

    def __del__(self) -> None:
        if (client := self._opened) and not (client.session.closed or client.rt.inherited):
            client.rt.call_soon(partial(client.end, wait=False))
            warnings.warn(f"{self!r} was not closed", ResourceWarning, stacklevel=1, source=self)

    def __repr__(self) -> str:
        return f"<Session {self._connector.url.origin}>"

    @property
    def ready(self) -> SessionReady:
        """The server's answer to our declare: accepted tools, reasoning and capabilities."""
        return cast(SessionReady, self._client.connection.ready)

    @property
    def closed(self) -> bool:
        """Whether the session is over, for whatever reason."""
        return self._client.connection.closed is not None

    @property
    def history(self) -> dict[str, Any]:
        """The conversation as plain JSON, for `connect(history=...)`; also once closed."""
        client = self._client
        with client.link.lock:
            return client.session.history

    def update_tools(
        self, add: Iterable[ToolLike | ToolSpec] = (), remove: Iterable[str] = ()
    ) -> None:
        """Change the tools from the next round on. Adding a known name replaces it."""
        if isinstance(remove, str):
            raise LocalProtocolError("`remove` takes a list of names, not one name")
        added, removed = check_tools(Toolbox(add), self.runtime.blocking), list(remove)
        client = self._client

        def update() -> None:
            client.check_open()
            client.tools.update(added, removed)

        client.command(update)

    def send_tool_output(self, call_id: str, output: Any, *, is_error: bool = False) -> None:
        """Answer a call to a `ToolSpec`. An answer that comes after its turn's end is dropped."""
        client = self._client
        client.command(partial(client.tools.answer, call_id, output, is_error))

    def send_extension(self, type: str, fields: Mapping[str, Any]) -> None:
        """Send a message of your own. The server's extensions come in `events()` as `Unknown`."""
        client = self._client

        def send() -> None:
            client.check_open()
            client.session.send_extension(type, fields, monotonic())

        client.command(send)

    def cancel_transfer(self, transfer: Transfer) -> None:
        """End a transfer for good, and have its partial deleted."""
        client = self._client
        client.command(lambda: client.connection.cancel_transfer(transfer, monotonic()))

    def abort(self) -> None:
        """Drop the connection with no goodbye, as a failing link would. Transfers can resume."""
        link = self._client.link
        if not link.stopped:
            link.rt.call_soon(link.drop)

    @property
    def _client(self) -> Client:
        if self._opened is None:
            raise LocalProtocolError("the session is not open; use it in a `with` block")
        self._opened.rt.check_process()
        return self._opened

    def _ask(
        self,
        kind: type[TurnT],
        content: str,
        attachments: Iterable[Transfer],
        timeout: float | None,
    ) -> TurnT:
        if isinstance(attachments, str | bytes) or not isinstance(attachments, Iterable):
            raise LocalProtocolError("`attachments` takes a list of what send_file has returned")
        client, uploads = self._client, list(attachments)
        started: list[TurnT] = []
        try:
            client.rt.protected(
                lambda: started.append(kind(client.ask(content, uploads, timeout), self))
            )
            return started[0]
        except BaseException:  # After Ctrl-C the caller has no turn that it could cancel.
            for turn in started:
                turn.cancel()
            raise

    async def _open(self) -> Self:
        if self._opened:
            raise LocalProtocolError("a session can be opened only once")
        self._opened = await self._connector.connect()
        return self

    async def _close(self, graceful: bool) -> None:
        if self._opened and not self._opened.rt.inherited:  # A forked child's is its parent's.
            await self._opened.close(graceful)

    async def _send_files(self, files: Iterable[FileLike]) -> list[Transfer]:
        return check_sent(await self._client.send_files(self._connector.sources(files)))


class AsyncTurn(BaseTurn):
    """One turn. Cancelling a task that waits for it or loops over it cancels the turn.

    So does leaving its `async with` block, dropping it, or asking again after leaving its loop.
    """

    def __aiter__(self) -> AsyncIterator[TurnEvent]:
        self._feed.begin_loop()
        return AsyncReader(self._feed, self)

    def result(self) -> Coroutine[Any, Any, TurnResult]:
        """Skip the remaining events, and wait for the turn and its files. Raises TurnError.

        Cancelling this wait cancels the turn.
        """
        return self._feed.rt.if_never_started(self._result(), self._feed.cancel)

    async def _result(self) -> TurnResult:
        return await self._feed.finish()  # This frame keeps the turn from being dropped meanwhile.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._feed.cancel()


class SyncTurn(BaseTurn):
    """One turn. Ctrl-C while you wait for its result or its next event cancels the turn.

    So does leaving its `with` block, dropping it, or asking again after leaving its loop.
    """

    def __iter__(self) -> Iterator[TurnEvent]:
        self._feed.begin_loop()
        return SyncReader(self._feed, self)

    def result(self) -> TurnResult:
        """Skip the remaining events, and wait for the turn and its files. Raises TurnError.

        Ctrl-C during this wait cancels the turn.
        """
        return run_sync(self._feed.finish())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._feed.cancel()


class AsyncSession(BaseSession):
    """A JAC session. It is open inside `async with`, or from `open` to `close`."""

    async def open(self) -> Self:
        """Connect, declare, and wait until the server is ready."""
        return await self._open()

    def ask(
        self, content: str, attachments: Iterable[Transfer] = (), *, timeout: float | None = None
    ) -> AsyncTurn:
        """Start a turn, after any earlier ones. `attachments` come from `send_file`.

        If it has not ended after `timeout` seconds, it is cancelled and raises TurnError.
        """
        return self._ask(AsyncTurn, content, attachments, timeout)

    async def send_file(self, file: FileLike, name: str | None = None) -> Transfer:
        """Upload a file, or resume its upload. Raises TransferError."""
        return await self._client.send_file(file, name)

    async def send_files(self, files: Iterable[FileLike]) -> list[Transfer]:
        """Upload any number of files. When all have ended, the first failure is raised."""
        return await self._send_files(files)

    def events(self) -> AsyncIterator[SessionEvent]:
        """File events, and messages outside turns, until the session ends."""
        return AsyncReader(self._client.feed, self)

    async def close(self) -> None:
        """Cancel the open turn, let running transfers finish, and end the session."""
        await self._close(graceful=True)

    __aenter__ = open

    async def __aexit__(self, kind: object, *error: object) -> None:
        await self._close(graceful=kind is None)

    @classmethod
    async def upload(
        cls, url: str, sources: Iterable[FileLike], **options: Unpack[ConnectOptions]
    ) -> list[StoredFile]:
        """Upload files in a session of their own, which reconnects and resumes by itself."""
        return await Connector(cls.runtime, url, options).upload(sources)


class SyncSession(BaseSession):
    """A JAC session. It is open inside `with`, or from `open` to `close`. Threads may share it."""

    def open(self) -> Self:
        """Connect, declare, and wait until the server is ready."""
        return run_sync(self._open())

    def ask(
        self, content: str, attachments: Iterable[Transfer] = (), *, timeout: float | None = None
    ) -> SyncTurn:
        """Start a turn, after any earlier ones. `attachments` come from `send_file`.

        If it has not ended after `timeout` seconds, it is cancelled and raises TurnError.
        """
        return self._ask(SyncTurn, content, attachments, timeout)

    def send_file(self, file: FileLike, name: str | None = None) -> Transfer:
        """Upload a file, or resume its upload. Raises TransferError."""
        return run_sync(self._client.send_file(file, name))

    def send_files(self, files: Iterable[FileLike]) -> list[Transfer]:
        """Upload any number of files. When all have ended, the first failure is raised."""
        return run_sync(self._send_files(files))

    def events(self) -> Iterator[SessionEvent]:
        """File events, and messages outside turns, until the session ends."""
        return SyncReader(self._client.feed, self)

    def close(self) -> None:
        """Cancel the open turn, let running transfers finish, and end the session."""
        run_sync(self._close(graceful=True))

    __enter__ = open

    def __exit__(self, kind: object, *error: object) -> None:
        run_sync(self._close(graceful=kind is None))

    @classmethod
    def upload(
        cls, url: str, sources: Iterable[FileLike], **options: Unpack[ConnectOptions]
    ) -> list[StoredFile]:
        """Upload files in a session of their own, which reconnects and resumes by itself."""
        return run_sync(Connector(cls.runtime, url, options).upload(sources))
