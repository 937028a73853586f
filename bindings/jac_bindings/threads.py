"""JAC and the Responses API on plain threads."""

from jac_bindings._driver.client.jac_blocking import SyncSession
from jac_bindings._driver.client.jac_session import SyncTurn as Turn
from jac_bindings._driver.client.responses_blocking import SyncResponses
from jac_bindings._driver.client.responses_blocking import SyncResponseStream as ResponseStream
from jac_bindings._driver.runtime.threads import ThreadsRuntime
from jac_bindings._driver.server.listener import SyncServer

__all__ = [
    "ResponseStream",
    "Responses",
    "Server",
    "Session",
    "Turn",
    "connect",
    "serve",
    "upload",
]


class Session(SyncSession):
    """A JAC client session on plain threads. Threads may share it."""

    runtime = ThreadsRuntime


class Server(SyncServer):
    """A server for JAC and the Responses API on plain threads."""

    runtime = ThreadsRuntime


class Responses(SyncResponses):
    """A client for the Responses API on plain threads."""

    runtime = ThreadsRuntime


connect = Session
"""Make a JAC client session. This is another name for `Session`."""
serve = Server
"""Make a server for both protocols. This is another name for `Server`."""
upload = Session.upload
"""Upload files, and resume them after a lost connection. This is `Session.upload`."""
