"""Opens JAC client sessions: it checks the options, connects, and waits for `session.ready`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from ssl import SSLContext
from time import monotonic
from typing import TYPE_CHECKING, BinaryIO, Literal, TypeAlias, cast

from jac_bindings._driver.callbacks import (
    AcceptFile,
    AsyncInbox,
    OnTransfer,
    check_callbacks,
    guarded,
)
from jac_bindings._driver.client.dial import ApiKey, Dial, check_credentials, current_key, open_link
from jac_bindings._driver.client.jac_client import Client, check_sent
from jac_bindings._driver.client.tools import check_tools
from jac_bindings._driver.file_jobs import ThreadedHash
from jac_bindings._driver.link import SocketLink
from jac_bindings._driver.runtime.base import Runtime
from jac_proto._transport.http.proxy import choose_proxy
from jac_proto._transport.http.url import parse_url
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import SendFile, StoredFile, ToolSpec
from jac_proto.session.client import ClientOptions, Context
from jac_proto.session.connection import ClientConnection
from jac_proto.tools import Approve, Toolbox, ToolLike
from jac_proto.transfer.storage import Inbox, Source
from jac_proto.transfer.window import Window
from jac_proto.wire.codec import FrameCodec

if TYPE_CHECKING:
    from jac_bindings._driver.tracing import TraceFile
    from jac_bindings.store import Tokens

FileLike: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | Source | SendFile
"""A path, bytes, a seekable binary file or a `Source`. `SendFile` gives one of those a name."""


# These options go to the core unchanged.
_PASSED_ON = Context.__optional_keys__ | {"caps", "window", "frames", "text_data", "limits"}


class ConnectOptions(Context, total=False):
    """The keyword options of `connect` and `upload`, whose documentation describes each one."""

    api_key: ApiKey
    headers: Mapping[str, str] | None
    allow_cleartext: bool
    ssl: SSLContext | None
    dial: Dial | None
    reconnect: bool | Literal["always"]
    tools: Iterable[ToolLike | ToolSpec]
    approve: Approve | None
    files: str | os.PathLike[str] | Inbox | AsyncInbox | None
    accept_file: AcceptFile | None
    on_transfer: OnTransfer | None
    tokens: str | os.PathLike[str] | None
    trace: str | os.PathLike[str] | None
    trace_files: bool
    caps: Iterable[str]
    window: Window | None
    frames: FrameCodec
    text_data: bool
    limits: Limits


class Connector:
    """Opens a session with the server at `url`, and dials again for it."""

    def __init__(self, runtime: type[Runtime], url: str, options: ConnectOptions) -> None:
        if unknown := options.keys() - ConnectOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self._address = url
        self.url = parse_url(url)
        key, cleartext = options.get("api_key"), options.get("allow_cleartext", False)
        check_credentials(
            self.url, key, options.get("headers"), cleartext, runtime.blocking, options.get("dial")
        )
        check_callbacks(options, runtime.blocking)
        self._options = options
        toolbox = Toolbox(options.get("tools", ()), options.get("approve"))
        self._toolbox = check_tools(toolbox, runtime.blocking)
        self._runtime = runtime
        self._tokens: Tokens | None = None
        self._trace: TraceFile | None = None

    async def upload(self, files: Iterable[FileLike]) -> list[StoredFile]:
        """Send files in a session of their own. It has no turn to lose, so any server will do."""
        sources = self.sources(files)
        client = await self.connect("always")
        try:
            sent = await client.send_files(sources)
            if not all(each.file for each in sent) and client.session.closed:
                client.check_open()
        finally:
            await client.close(graceful=False)
        return [each.file for each in check_sent(sent) if each.file]

    async def connect(self, reconnect: Literal[True, "always"] = True) -> Client:
        """Connect, declare, and wait until the server is ready."""
        rt, options = self._runtime(), self._options
        passed = cast(ClientOptions, {k: v for k, v in options.items() if k in _PASSED_ON})
        passed |= {"tools": self._toolbox, "inbox": self._inbox(), "new_hash": ThreadedHash}
        wanted = options.get("reconnect", True)
        passed["reconnect"] = reconnect if wanted is True else wanted
        if trace := self._trace_file():
            passed["trace"] = trace.recorder_on(rt)
        try:
            link, key = await self._dial(rt, again=False)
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
                needs_approval = self._toolbox.approve is not None
                redial = partial(self._dial, rt, again=True)
                client = Client(
                    link,
                    connection,
                    needs_approval,
                    self._source,
                    on_transfer,
                    redial,
                    self.url,
                    options.get("model"),
                )
                link.start(connection, client.react)
                await link.wait(lambda: connection.session.ready or connection.closed)
                if not connection.session.ready:
                    client.check_open()
            except BaseException:
                link.drop()
                raise
        except BaseException:
            if trace:
                trace.remove_if_unused()
            await rt.join(monotonic() + self.limits.close_timeout)
            raise
        return client

    async def _dial(self, rt: Runtime, again: bool) -> tuple[SocketLink, str | None]:
        key = await current_key(rt, self._options.get("api_key"), background=again)
        dial, tls = self._options.get("dial"), self._options.get("ssl")
        proxy = None if dial else choose_proxy(self.url, os.environ)
        return await open_link(rt, self.url, tls, self.limits, proxy, dial), key

    def sources(self, files: Iterable[FileLike]) -> list[Source]:
        """Return a source for each of these files."""
        if isinstance(files, str | bytes | os.PathLike) or hasattr(files, "read"):
            raise LocalProtocolError("give a list of files, not one file")
        return [self._source(file, None) for file in files]

    # The methods below import on first use, so that a program which only chats starts sooner.

    def _trace_file(self) -> TraceFile | None:
        options = self._options
        if (path := options.get("trace")) is not None:
            from jac_bindings._driver.tracing import TraceFile

            files = options.get("trace_files", False)
            self._trace = self._trace or TraceFile(path, files)
            self._trace.create()
        return self._trace

    def _inbox(self) -> Inbox | None:
        files = self._options.get("files")
        if isinstance(files, str | os.PathLike):
            from jac_bindings.store import Folder

            files = Folder(files, self.limits)
        return None if files is None else guarded(files, self._options.get("accept_file"))

    def _source(self, file: FileLike, name: str | None) -> Source:
        from jac_bindings.store import Tokens, as_source

        if self._tokens is None:
            peer = self.url.origin + self.url.prefix
            self._tokens = Tokens(self._options.get("tokens"), peer, self.limits)
        if isinstance(file, SendFile):
            file, name = file.source, name or file.name
        return as_source(file, name, self._tokens)
