"""What all the connections of one server share, under `serve` or ASGI."""

import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict, Unpack

from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.work.files import AcceptFile, OnTransfer, guarded
from jac_bindings._driver.work.models import BuiltinModel, check_model
from jac_bindings._driver.work.tracing import TraceFolder
from jac_bindings.store import Store
from jac_proto.http.auth import Authenticate, Keys
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Model
from jac_proto.session.recorder import Recorder
from jac_proto.transfer.storage import Inbox, Offer, Sink
from jac_proto.transfer.window import Window


class ServiceOptions(TypedDict, total=False):
    """The settings that `serve` and the ASGI app have in common."""

    keys: str | Mapping[str, str] | Authenticate | None
    """One key, a key for each user name, or a function from a key to its user or None."""
    files: str | os.PathLike[str] | Inbox | None
    """The folder that holds each user's uploads, or your own inbox. Without it, none is taken."""
    accept_file: AcceptFile | None
    """Decides on each offer, in a worker thread."""
    on_transfer: OnTransfer | None
    """Called on the runtime with each file event. `event.transfer.user` says whose it is."""
    window: Callable[[], Window] | None
    """Makes each session's flow-control policy."""
    model_name: str | None
    """The name in `GET /v1/models`. By default the model's own."""
    traces: str | os.PathLike[str] | None
    """A folder in which to record each JAC session."""
    trace_files: bool
    """Record the bytes of files too."""
    limits: Limits


class Service:
    """A server's settings, checked. With no keys it makes one and keeps it as `key`."""

    def __init__(
        self, model: Model | BuiltinModel, blocking: bool, **options: Unpack[ServiceOptions]
    ) -> None:
        if unknown := options.keys() - ServiceOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        check_model(model, blocking)
        self.model = model
        self.model_name: str = options.get("model_name") or str(
            getattr(model, "name", None) or getattr(model, "__name__", "model")
        )
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self.on_transfer = options.get("on_transfer")
        self.window = options.get("window")

        keys = options.get("keys")
        self.made_key = keys is None
        if keys is None:
            keys = "jac-" + secrets.token_urlsafe(24)
        self.key = keys if isinstance(keys, str) else None
        if isinstance(keys, str):
            keys = {"default": keys}
        self.authenticate: Authenticate = Keys(keys) if isinstance(keys, Mapping) else keys

        files = options.get("files")
        self.store = None if files is None or callable(files) else Store(Path(files), self.limits)
        inbox = files if files is None or callable(files) else self._store_upload
        self.inbox = None if inbox is None else guarded(inbox, options.get("accept_file"))
        """Where every session's uploads go."""

        traces, with_files = options.get("traces"), options.get("trace_files", False)
        self._traces = None if traces is None else TraceFolder(traces, with_files)

    def admit(self, rt: Runtime) -> tuple[Authenticate, Recorder | None]:
        """The key check for one new JAC session, and its recorder, which hides that key."""
        if self._traces is None:
            return self.authenticate, None
        recorder = self._traces.recorder(rt)
        return recorder.hiding(self.authenticate), recorder

    def _store_upload(self, offer: Offer) -> Sink:
        assert self.store
        return self.store.folder(offer.user or "")(offer)

    def folder(self, user: str) -> Path | None:
        """The folder of this user's uploads, for `ModelRequest.folder`."""
        return self.store.folder(user).path if self.store else None
