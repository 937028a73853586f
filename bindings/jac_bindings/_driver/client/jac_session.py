"""A JAC client session and its turns, as applications see them.

`BaseSession` has the options and the calls that never wait. `jac_async.py` adds those that do.
"""

import re
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any, ClassVar, Self, TypeVar, Unpack, cast

from jac_bindings._driver.client.jac_client import Client
from jac_bindings._driver.client.jac_connect import ConnectOptions, Connector
from jac_bindings._driver.client.jac_turns import TurnFeed, new_request_id
from jac_bindings._driver.client.tools import check_tools
from jac_bindings._driver.feed import AsyncReader, SyncReader
from jac_bindings._driver.runtime.base import Runtime, run_sync
from jac_proto.errors import LocalProtocolError
from jac_proto.model import ToolSpec
from jac_proto.session.client import Attachable, TurnEvent
from jac_proto.session.client_turn import TurnResult
from jac_proto.session.mailbox import Mailbox
from jac_proto.tools import Toolbox, ToolLike, ToolRunner
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import SessionReady

TurnT = TypeVar("TurnT", bound="BaseTurn")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class BaseSession:
    """The part of a session that is the same on every runtime. A subclass names its `runtime`."""

    runtime: ClassVar[type[Runtime]]
    _opened: Client | None = None

    def __init__(self, url: str, **options: Unpack[ConnectOptions]) -> None:
        """Make a session with a JAC server. It is open inside `with`, or from `open` to `close`.

        Args:
            url: The server's URL. It may have a prefix, and works with or without `/v1`,
                `/jac/v1/session` or a final slash.

        Keyword Args:
            api_key (ApiKey): The bearer key, or a function that gives one for each connection. On
                an event loop the function may be async.
            headers (Mapping[str, str]): Sent with the WebSocket upgrade. Their values are hidden in
                errors and traces, as the key is.
            allow_cleartext (bool): The key and headers are sent only over TLS or to loopback. True
                sends them over `ws://` to any host.
            ssl (SSLContext): An `SSLContext`. The default verifies against the system's
                certificates.
            dial (Dial): A function from the URL's host and port to a connected socket, such as a
                Unix socket or one through SOCKS. It is called for each connection.
            reconnect (bool | str): By default a session dials again when its connection is lost, if
                the server can resume it. False makes such a loss end the session. With `"always"`,
                a session with any other server goes on from its history.
            model (str): The name of the model to use.
            instructions (str): The model's system prompt.
            history (Mapping[str, Any]): An earlier session's `history`, to carry on from.
            environment (Mapping[str, Any]): Any JSON object, as more context for the model.
            modules (Iterable[Module]): Source code as `Module` values, as more context for the
                model.
            effort (str): How hard the model thinks: `minimal`, `low`, `medium` (the default) or
                `high`.
            depth (int): The effort as a number from 0 to 8. It wins over `effort`.
            expose (str): When you are sent the thinking: `always` as it comes, `on_done` after the
                answer, or `never` (the default).
            options (Mapping[str, Any]): Settings such as `temperature`, by their names in the
                Responses API. The model finds them in `ModelRequest.options`.
            caps (Iterable[str]): Capabilities of your own, to declare beside the built-in ones.
            tools (Iterable[ToolLike | ToolSpec]): Functions and `Tool` values, which the session
                runs, and `ToolSpec` values, whose calls you answer with `send_tool_output`.
            approve (Approve): A function of a `ToolCall` that is asked before each tool runs. Only
                True lets the tool run.
            files (str | PathLike | Inbox): The folder for the files that the server sends, or an
                inbox of your own. Without it, each file is refused.
            accept_file (Callable): A function that decides on each `Offer`. Only True accepts. A
                plain function runs in a worker thread.
            on_transfer (Callable): A function that is called with each file event, progress
                included.
            tokens (str | PathLike): A folder for resume tokens, so that a new process can resume an
                upload. By default they are kept in memory.
            window (Window): The window policy for downloads.
            frames (FrameCodec): A `FrameCodec` with another layout for binary file data.
            text_data (bool): Whether to send file data as base64 text.
            trace (str | PathLike): The path of a new file in which to record the session.
            trace_files (bool): Whether the trace holds the bytes of files too.
            limits (Limits): The sizes and timeouts, as a `Limits` value.

        Raises:
            LocalProtocolError: The URL, a tool or another option cannot be used.
            TypeError: An option is unknown.
        """
        self._connector = Connector(self.runtime, url, options)
        self.limits = self._connector.limits
        """The sizes and timeouts of this session."""

    def __del__(self) -> None:
        if (client := self._opened) and not (client.session.closed or client.rt.inherited):
            client.rt.call_soon(partial(client.end, wait=False))
            warnings.warn(f"{self!r} was not closed", ResourceWarning, stacklevel=1, source=self)

    def __repr__(self) -> str:
        return f"<Session {self._connector.url.origin}>"

    @property
    def ready(self) -> SessionReady:
        """The server's answer to our declare: accepted tools, reasoning and capabilities."""
        return cast(SessionReady, self._client.session.ready)

    @property
    def closed(self) -> bool:
        """Whether the session is over, for whatever reason."""
        return self._client.connection.closed is not None

    @property
    def history(self) -> dict[str, Any]:
        """The conversation as plain JSON, for `connect(history=...)`. It outlives the session."""
        client = self._client
        with client.link.lock:
            return client.session.history

    def update_tools(
        self, add: Iterable[ToolLike | ToolSpec] = (), remove: Iterable[str] = ()
    ) -> None:
        """Change the tools, from the model's next reply on.

        Args:
            add: Tools to add, or to put in the place of others with their names.
            remove: The names of tools to take away.

        Raises:
            LocalProtocolError: The session is not open, a tool cannot be used, or a name to remove
                is unknown.
        """
        if isinstance(remove, str):
            raise LocalProtocolError("`remove` takes a list of names, not one name")
        added, removed = check_tools(Toolbox(add), self.runtime.blocking), list(remove)
        client = self._client

        def update() -> None:
            client.check_open()
            client.session.update_tools(monotonic(), added, removed)

        client.command(update)

    def send_tool_output(self, call_id: str, output: Any, *, is_error: bool = False) -> None:
        """Answer a call to a `ToolSpec`. An answer that comes after its turn's end is dropped.

        Args:
            call_id: The call's id.
            output: Anything that a tool may return. A file must be given as bytes with a name.
            is_error: Whether to tell the model that the call failed.

        Raises:
            LocalProtocolError: No such call is waiting, the session runs that tool itself, or the
                output cannot be sent.
        """
        client = self._client
        client.command(
            lambda: client.session.send_tool_output(call_id, output, monotonic(), is_error=is_error)
        )

    def send_extension(self, type: str, fields: Mapping[str, Any]) -> None:
        """Send a message of your own. The server's extensions come in `events()` as `Unknown`.

        Args:
            type: The message's type, which must not be one of JAC's own.
            fields: Its other fields, as JSON values.

        Raises:
            LocalProtocolError: The session is not open, or the message cannot be sent.
        """
        client = self._client

        def send() -> None:
            client.check_open()
            client.session.send_extension(type, fields, monotonic())

        client.command(send)

    def cancel_transfer(self, transfer: Transfer) -> None:
        """End a transfer for good, and have the part that has arrived deleted.

        Args:
            transfer: An upload or a download, as a file event gives it.
        """
        client = self._client
        client.command(lambda: client.connection.cancel_transfer(transfer, monotonic()))

    def abort(self) -> None:
        """End the session with no goodbye, as a failing link would. It does not dial again."""
        client = self._client
        if not (client.link.stopped and client.session.closed):
            client.rt.call_soon(client.abort)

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
        attachments: Iterable[Attachable],
        options: Mapping[str, Any] | None,
        timeout: float | None,
        request_id: str | None,
    ) -> TurnT:
        if isinstance(attachments, str | bytes) or not isinstance(attachments, Iterable):
            raise LocalProtocolError("`attachments` takes a list of uploads and images")
        client, parts = self._client, list(attachments)

        def begin(
            now: float, mailbox: Mailbox, runner: ToolRunner, trace: str | None
        ) -> TurnResult:
            return client.session.send_message(
                content,
                now,
                parts,
                options=options,
                mailbox=mailbox,
                timeout=timeout,
                runner=runner,
                request_id=new_request_id() if request_id is None else request_id,
                traceparent=trace,
            )

        started: list[TurnT] = []  # A return value would be lost if Ctrl-C came at that moment.
        try:
            client.rt.protected(lambda: started.append(kind(client.ask(begin, timeout), self)))
            return started[0]
        except BaseException:  # After Ctrl-C the caller has no turn that it could cancel.
            for turn in started:
                turn.cancel()
            raise


class BaseTurn:
    """The part of a turn that is the same on every runtime."""

    def __init__(self, feed: TurnFeed, session: BaseSession) -> None:
        self._feed = feed
        self._session = session  # Dropping the session would close it.

    def cancel(self) -> None:
        """Stop the model and this turn's tools. The turn then ends with what has come so far.

        Once this returns, no further tool or `approve` of the turn starts.
        """
        self._feed.cancel()

    def __del__(self) -> None:
        self._feed.drop()


class AsyncTurn(BaseTurn):
    """One turn, as `ask` returns it. Iterate over it for its events, or wait for its `result`.

    A loop raises the turn's error after its last event. Use one loop at a time. Cancelling a task
    that waits for the turn or loops over it cancels the turn.

    So does leaving its `async with` block, dropping it, or asking again after leaving its loop.
    """

    def __aiter__(self) -> AsyncIterator[TurnEvent]:
        self._feed.begin_loop()
        return AsyncReader(self._feed, self)

    def result(self) -> Coroutine[Any, Any, TurnResult]:
        """Skip the remaining events, and wait for the turn and its files.

        Cancelling this wait cancels the turn.

        Raises:
            TurnError: The turn or one of its files has failed. The session goes on.
            LocalProtocolError: The turn has a call that only you can answer, it was cancelled
                before it was sent, or the caller is a tool of the same session.
            JacError: The session has failed.
        """
        return self._feed.rt.if_never_started(self._result(), self._feed.cancel)

    async def _result(self) -> TurnResult:
        return await self._feed.finish()  # This frame keeps the turn from being dropped meanwhile.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._feed.cancel()


class SyncTurn(BaseTurn):
    """One turn, as `ask` returns it. Iterate over it for its events, or wait for its `result`.

    A loop raises the turn's error after its last event. Use one loop at a time. Ctrl-C while you
    wait for the result or the next event cancels the turn.

    So does leaving its `with` block, dropping it, or asking again after leaving its loop.
    """

    def __iter__(self) -> Iterator[TurnEvent]:
        self._feed.begin_loop()
        return SyncReader(self._feed, self)

    def result(self) -> TurnResult:
        """Skip the remaining events, and wait for the turn and its files.

        Ctrl-C during this wait cancels the turn.

        Raises:
            TurnError: The turn or one of its files has failed. The session goes on.
            LocalProtocolError: The turn has a call that only you can answer, it was cancelled
                before it was sent, or the caller is a tool of the same session.
            JacError: The session has failed.
        """
        return run_sync(self._feed.finish())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._feed.cancel()


def lists_connect_options(function: FunctionT) -> FunctionT:
    """Add the list of `connect`'s options to a method's docstring, so that `help` shows it."""
    # There are no docstrings under `python -OO`.
    if options := re.search(r" *Keyword Args:.*?\n\n", BaseSession.__init__.__doc__ or "", re.S):
        start, returns, rest = re.split(r"( *Returns:)", function.__doc__ or "")
        function.__doc__ = start + options[0] + returns + rest
    return function
