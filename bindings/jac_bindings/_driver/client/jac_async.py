"""The calls of a JAC client session that wait. `jac_blocking.py` is generated from this file."""

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Self, Unpack

from jac_bindings._driver.client.jac_client import check_sent
from jac_bindings._driver.client.jac_connect import ConnectOptions, Connector, FileLike
from jac_bindings._driver.client.jac_session import AsyncTurn, BaseSession, lists_connect_options
from jac_bindings._driver.client.jac_turns import SessionEvent
from jac_bindings._driver.feed import AsyncReader
from jac_proto.errors import LocalProtocolError
from jac_proto.model import StoredFile
from jac_proto.session.client import Attachable
from jac_proto.session.client_turn import TurnResult
from jac_proto.transfer.transfer import Transfer


class AsyncSession(BaseSession):
    """A JAC session. It is open inside `async with`, or from `open` to `close`."""

    async def open(self) -> Self:
        """Connect, declare, and wait until the server is ready. Cancelling drops the connection.

        Returns:
            This session.

        Raises:
            HandshakeError: The server has refused the connection, for example over the key.
            ConnectionLost: The server cannot be reached, or does not answer in time.
            SessionError: The server has refused what was declared.
            LocalProtocolError: The session was opened before, or an option cannot be used.
        """
        if self._opened:
            raise LocalProtocolError("a session can be opened only once")
        self._opened = await self._connector.connect()
        return self

    def ask(
        self,
        content: str,
        attachments: Iterable[Attachable] = (),
        *,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> AsyncTurn:
        """Start a turn, after any earlier ones. Its tools see this call's context variables.

        Args:
            content: What the user says.
            attachments: What `send_file` or `upload` has returned, and `Image` values.
            options: Settings for the model in this turn, on top of the session's `options`.
            timeout: Seconds from now after which the turn is cancelled, and raises `TurnError` with
                the code `"timeout"`. They cover the wait behind earlier turns, the tools, and the
                files that the model sends. The session and its other turns go on.
            request_id: The id under which the server logs the turn: up to 64 letters, digits, dots,
                hyphens and underscores. The default is a random one.

        Returns:
            The turn. Keep it, because dropping it cancels it.

        Raises:
            LocalProtocolError: The session is not open, or an argument is wrong.
            JacError: The session has failed, and this is the reason.
        """
        return self._ask(AsyncTurn, content, attachments, options, timeout, request_id)

    async def compact(self, *, timeout: float | None = None) -> TurnResult:
        """Replace the older part of the conversation with a summary, here and on the server.

        The model writes the summary, in parts if its context has overflowed. At most the latest
        turn is kept as it is. This waits behind earlier turns, and cancelling the wait cancels it.

        Args:
            timeout: Seconds from now after which it is cancelled, and raises `TurnError`.

        Returns:
            A result with the summary as its `text`, and the `usage` of writing it.

        Raises:
            TurnError: The model has failed. The conversation is unchanged, and the session goes on.
            LocalProtocolError: The session is not open, or the server cannot compact.
            JacError: The session has failed, and this is the reason.
        """
        return await self._client.compact(timeout)

    async def send_file(self, file: FileLike, name: str | None = None) -> Transfer:
        """Upload a file, or resume its upload, and wait until the server has verified it.

        Cancelling interrupts the upload, and sending the file again resumes it.

        Args:
            file: A path, bytes, a seekable binary file, a `Source` or a `SendFile`.
            name: The name for the server to use, by default the file's own. Bytes need one.

        Returns:
            The finished transfer, which `ask` takes as an attachment.

        Raises:
            TransferError: The file was refused, could not be read, or did not arrive.
            LocalProtocolError: The session is not open, or the server takes no files.
        """
        return await self._client.send_file(file, name)

    async def send_files(self, files: Iterable[FileLike]) -> list[Transfer]:
        """Upload any number of files, several at a time. Cancelling interrupts them all.

        Args:
            files: Anything that `send_file` takes. Use `SendFile` to give one a name.

        Returns:
            The finished transfers, in the order of `files`.

        Raises:
            TransferError: A file has failed. The first failure is raised once all have ended.
            LocalProtocolError: The session is not open, or the server takes no files.
        """
        return check_sent(await self._client.send_files(self._connector.sources(files)))

    def events(self) -> AsyncIterator[SessionEvent]:
        """Iterate over file events, extensions, `Reconnected`, and other events outside a turn.

        Until you iterate, the session keeps only the newest `event_queue_size` bytes of these, and
        no `FileProgress`. While you iterate, even an idle session reconnects at once. Cancelling
        the loop affects nothing else.

        Returns:
            An iterator that ends with the session, and raises the reason if the session has failed.
        """
        return AsyncReader(self._client.feed, self)

    async def close(self) -> None:
        """Cancel the turns, let running transfers finish, and end the session.

        Cancelling this wait interrupts the transfers, and the session still ends. So does an
        exception inside `async with`.
        """
        await self._close(graceful=True)

    __aenter__ = open

    async def __aexit__(self, kind: object, *error: object) -> None:
        await self._close(graceful=kind is None)

    @classmethod
    @lists_connect_options
    async def upload(
        cls, url: str, sources: Iterable[FileLike], **options: Unpack[ConnectOptions]
    ) -> list[StoredFile]:
        """Upload files in a session of their own, which reconnects and resumes by itself.

        It takes every option of `connect`. Cancelling interrupts the uploads, and a later call with
        the same `tokens` folder resumes them.

        Args:
            url: The server's URL, as for `connect`.
            sources: The files. Each is anything that `send_file` takes.

        Returns:
            The name, size and hash of each file, as the server has verified it.

        Raises:
            TransferError: A file has failed in a way that trying again did not mend.
            JacError: No session could be opened, or reconnecting has failed.
        """
        return await Connector(cls.runtime, url, options).upload(sources)

    async def _close(self, graceful: bool) -> None:
        # In a forked child the connection belongs to the parent, so it must be left open.
        if self._opened and not self._opened.rt.inherited:
            await self._opened.close(graceful)
