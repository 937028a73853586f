"""A client session's settings, and opening it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from ssl import SSLContext
from time import monotonic
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Self, TypeAlias, Unpack, cast

from jac_bindings._driver.jac.client import Client, check_sent
from jac_bindings._driver.net.dial import dial
from jac_bindings._driver.net.keys import ApiKey, check_credentials, current_key
from jac_bindings._driver.runtime.base import Runtime, log
from jac_bindings._driver.work.callbacks import (
    AcceptFile,
    AsyncInbox,
    OnTransfer,
    check_callbacks,
    guarded,
)
from jac_bindings._driver.work.hashing import ThreadedHash
from jac_bindings._driver.work.tools import check_tools
from jac_proto.errors import JacError, LocalProtocolError
from jac_proto.http.url import Url, parse_url
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import SendFile, StoredFile, ToolSpec
from jac_proto.session.client import ClientOptions, Context
from jac_proto.session.connection import ClientConnection
from jac_proto.tools import Approve, Toolbox, ToolLike
from jac_proto.transfer.reconnect import Reconnects
from jac_proto.transfer.storage import Inbox, Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.transfer.window import Window
from jac_proto.wire.frames import FrameCodec
from jac_proto.wire.messages import SessionReady

if TYPE_CHECKING:
    from jac_bindings._driver.work.tracing import TraceFile
    from jac_bindings.store import Tokens

FileLike: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | Source | SendFile
"""A path, bytes, a seekable binary file or a `Source`. `SendFile` gives one of those a name."""


class ConnectOptions(Context, total=False):
    """The settings of `connect`, beside the context that it declares."""

    api_key: ApiKey
    """A function is called for each connection. On an event loop it may be async."""
    headers: Mapping[str, str] | None
    """Sent with the upgrade, and guarded as the key is."""
    allow_cleartext: bool
    """Send the key without TLS to a host that is not loopback."""
    ssl: SSLContext | None
    tools: Iterable[ToolLike | ToolSpec]
    """The session runs functions. Answer a `ToolSpec`'s calls with `send_tool_output`."""
    approve: Approve | None
    """Asked before each tool runs. Only `True` lets it."""
    files: str | os.PathLike[str] | Inbox | AsyncInbox | None
    """The folder for incoming files, or your own inbox. Without it, none is taken."""
    accept_file: AcceptFile | None
    """Decides on each offer, and only True accepts. A plain function runs in a worker thread."""
    on_transfer: OnTransfer | None
    """Called on the runtime with each file event, progress included."""
    tokens: str | os.PathLike[str] | None
    """A folder for resume tokens, so that a new process resumes. By default they are in memory."""
    trace: str | os.PathLike[str] | None
    """A new file in which to record the session."""
    trace_files: bool
    """Record the bytes of files too."""
    caps: Iterable[str]
    """Capabilities of your own, to declare beside the built-in ones."""
    window: Window | None
    frames: FrameCodec
    text_data: bool
    limits: Limits


_PASSED_ON = Context.__optional_keys__ | {"caps", "window", "frames", "text_data", "limits"}


class _Uploads:
    """Makes one session's uploads, which share their tokens."""

    def __init__(self, url: Url, folder: str | os.PathLike[str] | None, limits: Limits) -> None:
        self._settings = folder, url.origin + url.prefix, limits
        self._tokens: Tokens | None = None

    def __call__(self, file: FileLike, name: str | None) -> Source:
        from jac_bindings.store import Tokens, as_source

        if self._tokens is None:
            self._tokens = Tokens(*self._settings)
        if isinstance(file, SendFile):
            file, name = file.source, name or file.name
        return as_source(file, name, self._tokens)


class BaseSession:
    """A JAC session with the server at `url`. A subclass names its `runtime`."""

    runtime: ClassVar[type[Runtime]]
    _opened: Client | None = None

    def __init__(self, url: str, **options: Unpack[ConnectOptions]) -> None:
        if unknown := options.keys() - ConnectOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self._address = url
        self._url = parse_url(url)
        key, cleartext = options.get("api_key"), options.get("allow_cleartext", False)
        check_credentials(self._url, key, options.get("headers"), cleartext, self.runtime.blocking)
        check_callbacks(options, self.runtime.blocking)
        self._options = options
        toolbox = Toolbox(options.get("tools", ()), options.get("approve"))
        self._toolbox = check_tools(toolbox, self.runtime.blocking)
        self._source = _Uploads(self._url, options.get("tokens"), self.limits)
        self._trace: TraceFile | None = None

    def __del__(self) -> None:
        if (client := self._opened) and not (client.session.closed or client.rt.inherited):
            client.rt.call_soon(partial(client.end, wait=False))
            warnings.warn(f"{self!r} was not closed", ResourceWarning, stacklevel=1, source=self)

    def __repr__(self) -> str:
        return f"<Session {self._url.origin}>"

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
        added, removed = check_tools(Toolbox(add), self.runtime.blocking), list(remove)
        client = self._client
        with client.link.lock:
            client.check_open()
            client.tools.update(added, removed)
            client.link.soon()

    def send_tool_output(self, call_id: str, output: Any, *, is_error: bool = False) -> None:
        """Answer a call to a `ToolSpec`. An answer that comes after its turn's end is dropped."""
        client = self._client
        with client.link.lock:
            client.tools.answer(call_id, output, is_error)
            client.link.soon()

    def send_extension(self, type: str, fields: Mapping[str, Any]) -> None:
        """Send a message of your own. The server's extensions come in `events()` as `Unknown`."""
        client = self._client
        with client.link.lock:
            client.check_open()
            client.session.send_extension(type, fields, monotonic())
            client.link.soon()

    def cancel_transfer(self, transfer: Transfer) -> None:
        """End a transfer for good, and have its partial deleted."""
        link = self._client.link
        with link.lock:
            self._client.connection.cancel_transfer(transfer, monotonic())
            link.soon()

    def abort(self) -> None:
        """Drop the connection with no goodbye, as a failing link would. Transfers can resume."""
        link = self._client.link

        def drop() -> None:
            with link.lock:
                link.abort(monotonic())

        if not link.stopped:
            link.rt.call_soon(drop)

    @property
    def _client(self) -> Client:
        if self._opened is None:
            raise LocalProtocolError("the session is not open; use it in a `with` block")
        self._opened.rt.check_process()
        return self._opened

    async def _open(self) -> Self:
        if self._opened:
            raise LocalProtocolError("a session can be opened only once")
        self._opened = await self._connect()
        return self

    async def _close(self, graceful: bool) -> None:
        if self._opened and not self._opened.rt.inherited:  # A forked child's is its parent's.
            await self._opened.close(graceful)

    async def _send_files(self, files: Iterable[FileLike]) -> list[Transfer]:
        return check_sent(await self._client.send_files(self._sources(files)))

    async def _upload(self, files: Iterable[FileLike]) -> list[StoredFile]:
        """Send files over as many sessions as it takes."""
        sources = self._sources(files)
        latest: dict[int, Transfer] = {}
        waiting, reconnects = list(range(len(sources))), Reconnects(self.limits)
        while True:
            try:
                client = await self._connect()
                try:
                    sent = await client.send_files([sources[index] for index in waiting])
                    lost = client.connection.closed
                finally:
                    await client.close(graceful=False)
            except JacError as error:
                if (wait := reconnects.wait(cause := error)) is None:
                    raise
            else:
                latest.update(zip(waiting, sent, strict=True))
                waiting = [index for index in waiting if reconnects.worth_resuming(latest[index])]
                reconnects.reached(sum(each.offset + bool(each.file) for each in latest.values()))
                if not waiting or (wait := reconnects.wait(lost.cause if lost else None)) is None:
                    return [each.file for each in check_sent([*latest.values()]) if each.file]
                cause = cast(JacError, latest[waiting[0]].error)
            log.warning("%s; connecting again in %g s", cause, wait)
            await self.runtime().sleep_until(monotonic() + wait)

    async def _connect(self) -> Client:
        rt, options = self.runtime(), self._options
        passed = cast(ClientOptions, {k: v for k, v in options.items() if k in _PASSED_ON})
        passed |= {"tools": self._toolbox.specs, "inbox": self._inbox(), "new_hash": ThreadedHash}
        if trace := self._trace_file(rt):
            passed["trace"] = trace.recorder
        try:
            key = await current_key(rt, options.get("api_key"))
            link = await dial(rt, self._url, options.get("ssl"), self.limits)
            try:
                connection = ClientConnection(
                    self._address,
                    monotonic(),
                    api_key=key,
                    headers=options.get("headers"),
                    allow_cleartext=options.get("allow_cleartext", False),
                    **passed,
                )
                on_transfer = options.get("on_transfer")
                client = Client(link, connection, self._toolbox, self._source, on_transfer)
                with link.lock:
                    link.install(connection, client.react)
                    link.advance(monotonic())
                await link.wait(lambda: connection.ready or connection.closed)
                if not connection.ready:
                    client.check_open()
            except BaseException:
                with link.lock:
                    link.abort(monotonic())
                raise
        except BaseException:
            if trace:
                trace.remove_if_unused()
            await rt.join(monotonic() + self.limits.close_timeout)
            raise
        return client

    # Traces and the store load on first need, since chat alone should not pay for their imports.

    def _trace_file(self, rt: Runtime) -> TraceFile | None:
        options = self._options
        if (path := options.get("trace")) is not None:
            from jac_bindings._driver.work.tracing import TraceFile

            files = options.get("trace_files", False)
            self._trace = self._trace or TraceFile(path, files)
            self._trace.rt = rt
            self._trace.create()
        return self._trace

    def _inbox(self) -> Inbox | None:
        files = self._options.get("files")
        if isinstance(files, str | os.PathLike):
            from jac_bindings.store import Folder

            files = Folder(files, self.limits)
        return None if files is None else guarded(files, self._options.get("accept_file"))

    def _sources(self, files: Iterable[FileLike]) -> list[Source]:
        if isinstance(files, str | bytes | os.PathLike) or hasattr(files, "read"):
            raise LocalProtocolError("give a list of files, not one file")
        return [self._source(file, None) for file in files]
