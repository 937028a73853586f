"""Serves one JAC session over any transport, by running its model, file jobs and extensions."""

from typing import Protocol

from jac_bindings._driver.file_jobs import FileJobs, ThreadedHash
from jac_bindings._driver.monitor import Monitor
from jac_bindings._driver.runtime.base import log
from jac_bindings._driver.server.extensions import Extensions
from jac_bindings._driver.server.model_runs import ModelRunner
from jac_bindings._driver.server.service import Service
from jac_bindings.store import Tokens, as_source
from jac_bindings.store.sources import pinned
from jac_proto.model import SendFile
from jac_proto.session.channel import Closed
from jac_proto.session.recorder import Recorder
from jac_proto.session.resume import ResumeWanted
from jac_proto.session.server import ServerOptions, ServerSession
from jac_proto.session.server_turn import ReplyWanted
from jac_proto.transfer.storage import Source
from jac_proto.transfer.transfer import FileEvent
from jac_proto.wire.messages import SessionDeclare, Unknown


def session_options(service: Service, trace: Recorder | None = None) -> ServerOptions:
    """Return the options for one new `ServerSession` or `ServerConnection`."""
    return {
        "limits": service.limits,
        "caps": service.caps,
        "inbox": service.inbox,
        "window": service.window() if service.window else None,
        "new_hash": ThreadedHash,
        "folder": service.folder,
        "make_source": _Sources(service),
        "find_upload": service.find_upload,
        "trace": trace,
        "budget": service.budget,
        "on_record": service.records.add,
        "resumable": True,
        "model_names": service.model_names,
    }


class Owner(Protocol):
    """The connection or the ASGI call that carries a session."""

    def hand_over(self, home: object, wanted: ResumeWanted, now: float) -> bool:
        """Give the transport to `home`, the owner of the `wanted` session, or return False."""


class JacHandler:
    """Acts on the events of `session`. Every call must hold the lock of `monitor`."""

    __slots__ = (
        "_extensions",
        "_files",
        "_monitor",
        "_owner",
        "_runner",
        "_service",
        "_session",
        "done",
    )

    def __init__(
        self, monitor: Monitor, session: ServerSession, service: Service, owner: Owner
    ) -> None:
        self.done = False
        """Whether the session has closed and its files have been cleaned up."""
        self._monitor = monitor
        self._session = session
        self._service = service
        self._owner = owner
        self._runner = ModelRunner(monitor, service.model)
        # These two are made on first use, so that an idle session takes little memory.
        self._files: FileJobs | None = None
        self._extensions: Extensions | None = None

    def react(self, now: float) -> None:
        """Start and stop the work that the session asks for. The monitor's `react` calls it."""
        session, monitor, sessions = self._session, self._monitor, self._service.sessions
        if session.transferring:
            self._file_jobs().start(now)
        self._runner.stop_if_ended()
        for event in session.events():
            if isinstance(event, ReplyWanted):
                self._runner.start(event.reply)
            elif isinstance(event, FileEvent):
                self._file_jobs().report(event)
            elif isinstance(event, Unknown):
                self._on_extension(event, now)
            elif isinstance(event, SessionDeclare) and session.resume_token:
                sessions.add(session.user, session.resume_token, self._owner)
            elif isinstance(event, ResumeWanted):
                if not self._owner.hand_over(sessions.find(event), event, now):
                    session.refuse_resume(now)
            elif isinstance(event, Closed):
                self.done = True
                sessions.remove(session.user, session.resume_token or "")
                log.debug("a session has closed: %r", event.cause)
        monitor.backlogged = session.backlogged
        monitor.set_detached(session.detached)

    def shut_down(self, now: float, wait: bool) -> None:
        """End the session when its turn and files have finished, or at once without `wait`."""
        self._session.shut_down(now, wait=wait)
        self._monitor.advance(now)

    def _on_extension(self, message: Unknown, now: float) -> None:
        service = self._service
        if handler := service.on_extension:
            if self._extensions is None:
                self._extensions = Extensions(self._monitor, self._session, handler, service.budget)
            self._extensions.put(message, now)

    def _file_jobs(self) -> FileJobs:
        if self._files is None:
            self._files = FileJobs(self._monitor, self._session, self._service.on_transfer)
        return self._files


class _Sources:
    """Makes the sources of one session's downloads, which share one set of resume tokens."""

    __slots__ = ("_service", "_tokens")

    def __init__(self, service: Service) -> None:
        self._service = service
        self._tokens: Tokens | None = None

    def __call__(self, user: str, file: SendFile) -> Source:
        if self._tokens is None:
            store, limits = self._service.store, self._service.limits
            self._tokens = (
                store.tokens(user) if store else Tokens(None, user, limits, take_over=True)
            )
        return pinned(as_source(file.source, file.name, self._tokens))
