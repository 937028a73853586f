"""The client session as users see it: once async, once blocking."""

from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from typing import Any, Self, Unpack

from jac_bindings._driver.jac.connect import ConnectOptions, Connector, FileLike
from jac_bindings._driver.jac.session import BaseSession, BaseTurn
from jac_bindings._driver.jac.turns import SessionEvent
from jac_bindings._driver.runtime.base import run_sync
from jac_bindings._driver.runtime.feed import AsyncReader, SyncReader
from jac_proto.model import StoredFile
from jac_proto.session.client import TurnEvent
from jac_proto.session.result import TurnResult
from jac_proto.transfer.transfer import Transfer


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
