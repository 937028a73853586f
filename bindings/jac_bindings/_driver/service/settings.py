"""A server's settings, checked, and what is made from them."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

from jac_bindings._driver.runtime.base import Runtime
from jac_bindings._driver.service.keys import FixedKeys, KeyFunction, Keyring
from jac_bindings._driver.service.records import Records
from jac_bindings._driver.work.callbacks import (
    AcceptFile,
    AsyncInbox,
    OnTransfer,
    check_callbacks,
    guarded,
)
from jac_bindings._driver.work.extensions import OnExtension
from jac_bindings._driver.work.models import ServedModel
from jac_bindings._driver.work.tracing import TraceFolder
from jac_bindings.store import Store, Uploads
from jac_proto.access import OnRecord
from jac_proto.budget import Budget
from jac_proto.http.gate import Guest
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Model, StoredFile
from jac_proto.session.extensions import with_caps
from jac_proto.session.recorder import Recorder
from jac_proto.transfer.storage import Inbox, Offer, Sink
from jac_proto.transfer.window import Window
from jac_proto.wire.codes import SERVER_CAPS


class ServiceOptions(TypedDict, total=False):
    """The settings that `serve` and the ASGI app have in common."""

    keys: FixedKeys | KeyFunction | None
    """One key, each user's key or keys, or a function from a key to its user's name or None."""
    origins: Iterable[str]
    """The origins whose web pages may use the server, such as `https://app.example`."""
    on_record: OnRecord | None
    """Called on the runtime with the record of each turn, response, transfer and refusal."""
    files: str | os.PathLike[str] | Inbox | AsyncInbox | None
    """The folder that holds each user's uploads, or your own inbox. Without it, none is taken."""
    accept_file: AcceptFile | None
    """Decides on each offer, and only True accepts. A plain function runs in a worker thread."""
    on_transfer: OnTransfer | None
    """Called on the runtime with each file event. `event.transfer.user` says whose it is."""
    caps: Iterable[str]
    """Capabilities of your own, to declare beside the built-in ones."""
    on_extension: OnExtension | None
    """Gets each message of an unknown type, and its `Peer`. A plain one runs in a worker thread."""
    window: Callable[[], Window] | None
    """Makes each session's flow-control policy."""
    model_name: str | Sequence[str] | None
    """The name or names in `GET /v1/models`. By default the model's `names`, or its own name."""
    traces: str | os.PathLike[str] | None
    """A folder in which to record each JAC session."""
    trace_files: bool
    """Record the bytes of files too."""
    limits: Limits


class Service:
    """A server's settings, checked."""

    def __init__(self, model: Model, blocking: bool, **options: Unpack[ServiceOptions]) -> None:
        if unknown := options.keys() - ServiceOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        check_callbacks(options, blocking)
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self.records = Records(options.get("on_record"))
        self.model = ServedModel(model, blocking, self.limits, self.records.admit)
        self.model_name: str | Sequence[str] = (
            options.get("model_name")
            or getattr(model, "names", None)
            or str(getattr(model, "name", None) or getattr(model, "__name__", "model"))
        )
        self.on_transfer = options.get("on_transfer")
        self.caps = with_caps(SERVER_CAPS, options.get("caps"))
        self.on_extension = options.get("on_extension")
        self.window = options.get("window")

        self.keys = Keyring(options.get("keys"), blocking)
        self.origins = options.get("origins") or ()
        self.budget = Budget(self.limits, threading.Lock())

        files = options.get("files")
        self.store = None if files is None or callable(files) else Store(Path(files), self.limits)
        inbox = files if files is None or callable(files) else self._store_upload
        self.inbox = None if inbox is None else guarded(inbox, options.get("accept_file"))
        """Where every session's uploads go."""
        self.find_upload = self._find_stored if self.store else getattr(files, "find", None)

        traces, with_files = options.get("traces"), options.get("trace_files", False)
        self._traces = None if traces is None else TraceFolder(traces, with_files)

    def recorder(self, rt: Runtime, guest: Guest) -> Recorder | None:
        """The recorder for one new JAC session, which hides its key."""
        return self._traces.recorder(rt, guest.key) if self._traces else None

    def _store_upload(self, offer: Offer) -> Sink:
        assert self.store
        return self.store.folder(offer.user or "")(offer)

    def _find_stored(self, user: str, name: str) -> list[StoredFile]:
        assert self.store
        file = Uploads(self.store.folder(user).path).find(name)
        return [file] if file else []

    def folder(self, user: str) -> Path | None:
        """The folder of this user's uploads, for `ModelRequest.folder`."""
        return self.store.folder(user).path if self.store else None
