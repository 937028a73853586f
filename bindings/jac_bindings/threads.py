"""JAC and the Responses API on plain threads."""

from jac_bindings._driver.facades import SyncSession
from jac_bindings._driver.facades import SyncTurn as Turn
from jac_bindings._driver.responses_sync import SyncResponses
from jac_bindings._driver.server import SyncServer
from jac_bindings._driver.threads_runtime import ThreadsRuntime

__all__ = ["Responses", "Server", "Session", "Turn", "connect", "serve", "upload"]


class Session(SyncSession):
    """A JAC client session on plain threads."""

    runtime = ThreadsRuntime


class Server(SyncServer):
    """A server for JAC and the Responses API on plain threads."""

    runtime = ThreadsRuntime


class Responses(SyncResponses):
    """A client for the Responses API on plain threads."""

    runtime = ThreadsRuntime


connect = Session
serve = Server
upload = Session.upload
