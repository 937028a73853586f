"""A server's settings, checked, and what is made from them.

A server's keys: fixed ones, or the user's function, plain or async.

Hands the core's access records to `logging` and to the user's callback.
"""

import inspect
import logging
import os
import re
import secrets
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias, TypedDict, Unpack, cast

import attrs

from jac_bindings._driver.callbacks import (
    AcceptFile,
    AsyncInbox,
    OnTransfer,
    Reports,
    check_callbacks,
    guarded,
)
from jac_bindings._driver.runtime.base import Cancel, Runtime, log, needs_a_loop
from jac_bindings._driver.server.extensions import OnExtension
from jac_bindings._driver.server.model_runs import ServedModel
from jac_bindings._driver.tracing import TraceFolder
from jac_bindings.store import Store, Uploads
from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import Budget
from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.admission import (
    AuthenticatedClient,
    KeyLookup,
    key_fault,
    verdict_on,
)
from jac_proto._transport.http.credentials import Authenticate, Keys
from jac_proto.errors import LocalProtocolError, ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Model, StoredFile
from jac_proto.session.extensions import with_caps
from jac_proto.session.recorder import Recorder
from jac_proto.tools.signature import is_async
from jac_proto.transfer.storage import Inbox, Offer, Sink
from jac_proto.transfer.window import Window
from jac_proto.wire.codes import SERVER_CAPS

FixedKeys: TypeAlias = str | Mapping[str, str | Iterable[str]]
KeyFunction: TypeAlias = Callable[[str | None], Awaitable[str | None] | str | None]


class Keyring:
    """Checks keys, and logs a key function's faults. Given no keys, it makes one."""

    def __init__(self, keys: FixedKeys | KeyFunction | None, blocking: bool) -> None:
        self.made_key = keys is None
        self.key: str | None = None
        """The key, if there is just one."""
        self._blocking = blocking
        self._function: Authenticate
        if keys is None or isinstance(keys, str | Mapping):
            self.replace("jac-" + secrets.token_urlsafe(24) if keys is None else keys)
        elif not callable(keys):
            raise LocalProtocolError("keys must be a key, a mapping of users to keys or a function")
        elif blocking and is_async(keys):
            raise needs_a_loop("an async key function")
        else:
            self._function = cast(Authenticate, keys)

    def replace(self, keys: FixedKeys) -> Keys:
        """Take these keys from now on. Bad ones raise LocalProtocolError, and change nothing."""
        self._function = fixed = Keys({"default": keys} if isinstance(keys, str) else keys)
        self.key = keys if isinstance(keys, str) else None
        return fixed

    def check(self, key: str | None) -> object:
        """The verdict on `key`: a `KeyLookup` if it has to be awaited."""
        verdict = verdict_on(self._function, key)
        if type(verdict) is not str and inspect.isawaitable(verdict) and not self._blocking:
            return KeyLookup(verdict, key)
        return _logged(verdict, key)


def look_up(rt: Runtime, lookup: KeyLookup, then: Callable[[object], object]) -> Cancel:
    """Await `lookup` in the background, and hand its verdict to `then`."""

    async def run() -> None:
        try:
            verdict = await lookup.result
        except BaseException as error:
            if not rt.is_failure(error):
                raise
            verdict = error if isinstance(error, Exception) else RuntimeError(repr(error))
        then(_logged(verdict, lookup.key))

    return rt.spawn(run)


def _logged(verdict: object, key: str | None) -> object:
    if fault := key_fault(verdict):
        # As text, since an exception such as KeyError quotes the key.
        text = "".join(traceback.format_exception(fault)).rstrip()
        redactor = Redactor()
        redactor.add(key)
        log.error("the key check failed: %s", redactor.hide(text))
    return verdict


access_log = logging.getLogger("jac_proto._support.access")

_MOST_WAITING = 100_000
_FIELDS = [name for name in attrs.fields_dict(AccessRecord) if name != "kind"]
_values = attrgetter(*_FIELDS)
_PLAIN = re.compile(r"[\w.:@/+-]+")


class Records:
    """Takes records on any thread. The callback gets them in order, outside every lock."""

    def __init__(self, callback: OnRecord | None) -> None:
        self._callback = callback
        self._reports: Reports[AccessRecord] | None = None
        self._behind = False

    def run_on(self, rt: Runtime) -> None:
        """Call the callback on `rt` from now on."""
        if self._callback and not (self._reports and self._reports.rt is rt):
            self._reports = Reports(rt, self._callback, "on_record")

    def admit(self) -> None:
        """Raise ModelError while the callback is so far behind that no more work should begin."""
        if self._reports and self._reports.waiting >= _MOST_WAITING // 2:
            text = "the server is too far behind with its records"
            raise ModelError(text, status=503, code="records_behind", retry_after=1.0)

    def add(self, record: AccessRecord) -> None:
        """Log `record`, and queue it for the callback."""
        if access_log.isEnabledFor(logging.INFO):
            # `info` would search the stack for its caller, which is always the same.
            line, extra = describe(record), {"access": record}
            name, level = access_log.name, logging.INFO
            access_log.handle(access_log.makeRecord(name, level, "", 0, line, (), None, "", extra))
        if reports := self._reports:
            # Strangers can cause refusals, so those give way first.
            most = _MOST_WAITING // 10 if record.kind == "refusal" else _MOST_WAITING
            # Only a model's run counts tokens, and `admit` lets no more of those begin.
            if reports.waiting < most or record.input_tokens or record.output_tokens:
                self._behind = self._behind and reports.waiting > 0
                reports.put(record, on_runtime=False)
            elif not self._behind:
                self._behind = True
                log.error("on_record is %d records behind, and will miss some without tokens", most)


def describe(record: AccessRecord) -> str:
    """One line, such as `turn user=ann outcome=completed`. Odd text is quoted and escaped."""
    words: list[str] = [record.kind]
    for name, value in zip(_FIELDS, _values(record), strict=True):
        if type(value) is float:
            value = round(value, 3)
        if value:
            odd = type(value) is str and not _PLAIN.fullmatch(value)
            words.append(f"{name}={value!r}" if odd else f"{name}={value}")
    return " ".join(words)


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

    def recorder(self, rt: Runtime, guest: AuthenticatedClient) -> Recorder | None:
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
