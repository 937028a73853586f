"""What all the connections of one server share: its options, its keys and its access records.

`serve` and the ASGI app each make one `Service`. It checks the options at once, so that a mistake
fails at start-up and not at the first request.
"""

import inspect
import logging
import os
import re
import secrets
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias, TypedDict, Unpack, cast

import attrs

from jac_bindings._driver.callbacks import (
    AcceptFile,
    AsyncInbox,
    CallbackQueue,
    OnTransfer,
    check_callbacks,
    guarded,
)
from jac_bindings._driver.runtime.base import Cancel, Runtime, log, needs_a_loop
from jac_bindings._driver.runtime.workers import run_blocking
from jac_bindings._driver.server.background import BackgroundTasks
from jac_bindings._driver.server.extensions import OnExtension
from jac_bindings._driver.server.model_runs import ModelRunner, ServedModel
from jac_bindings._driver.server.store_jobs import StoreJobs
from jac_bindings._driver.tracing import TraceFolder
from jac_bindings.store import Store, Uploads
from jac_bindings.store.database import open_database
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
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import Model, StoredFile
from jac_proto.model.runs import RunLimiter, may_queue
from jac_proto.responses.server import ResponseReply, Site
from jac_proto.session.extensions import with_caps
from jac_proto.session.recorder import Recorder
from jac_proto.session.resume import SessionTable
from jac_proto.tools.signature import is_async
from jac_proto.transfer.storage import Inbox, Offer, Sink
from jac_proto.transfer.window import Window
from jac_proto.wire.codes import RESUMABLE_CAPS

FixedKeys: TypeAlias = str | Mapping[str, str | Iterable[str]]
KeyFunction: TypeAlias = Callable[[str | None], Awaitable[str | None] | str | None]


access_log = logging.getLogger("jac_proto.access")
_FIELDS = [name for name in attrs.fields_dict(AccessRecord) if name != "kind"]
_values = attrgetter(*_FIELDS)
_PLAIN = re.compile(r"[\w.:@/+-]+")


class ServiceOptions(TypedDict, total=False):
    """The options that `serve` and the ASGI `App` have in common."""

    keys: FixedKeys | KeyFunction | None
    """Who may use the server: one key, each user's key or keys, or a function.

    The user of a single key is named `default`. A function takes a key, or None if the request has
    none, and returns the user's name or None to refuse. It may be async, except on threads. A plain
    one must not block. Without `keys`, the server makes a key and shows it as `key`.
    """
    origins: Iterable[str]
    """The origins whose web pages may use the server, such as `https://app.example`.

    `*` allows every origin. By default no other origin's page is allowed.
    """
    on_record: OnRecord | None
    """Called with the `AccessRecord` of each turn, response, transfer and refusal.

    Records come in order, and on asyncio and trio the function may be async. While it is far
    behind, the server refuses new runs of the model with 503.
    """
    files: str | os.PathLike[str] | Inbox | AsyncInbox | None
    """The folder that holds each user's uploads, or an inbox of your own.

    Without it, every upload is refused.
    """
    accept_file: AcceptFile | None
    """Decides on the `Offer` of each upload, and only True accepts it.

    A plain function runs in a worker thread. On asyncio and trio it may be async.
    """
    on_transfer: OnTransfer | None
    """Called with each file event, in order. `event.transfer.user` says whose it is."""
    caps: Iterable[str]
    """JAC capabilities of your own, to declare beside the built-in ones."""
    on_extension: OnExtension | None
    """Called with each JAC message of an unknown type, and the `Peer` that sent it.

    A plain function runs in a worker thread. On asyncio and trio it may be async.
    """
    window: Callable[[], Window] | None
    """Makes each session's flow-control policy for uploads. The default is `AdaptiveWindow`."""
    model_name: str | Sequence[str] | None
    """The name or names that `GET /v1/models` lists.

    By default they are the model's attribute `names`, which an `Upstream` has, or else its name.
    """
    store: str | os.PathLike[str] | None
    """Where stored responses are kept: a SQLite file's path, a `postgresql://` URL, or `memory`.

    The default is the memory of this process. PostgreSQL needs the extra `postgres`.
    """
    traces: str | os.PathLike[str] | None
    """A folder in which to record a trace of each JAC session. By default none is recorded."""
    trace_files: bool
    """True to record the bytes of files in those traces too."""
    limits: Limits
    """The server's sizes, counts and timeouts. The default is `DEFAULT_LIMITS`."""


class Service:
    """One server's checked options, and the parts that are made from them.

    `blocking` is true on threads, where nothing async can run.
    """

    def __init__(self, model: Model, blocking: bool, **options: Unpack[ServiceOptions]) -> None:
        if unknown := options.keys() - ServiceOptions.__optional_keys__:
            raise TypeError(f"unknown option {', '.join(sorted(unknown))}")
        check_callbacks(options, blocking)
        self.limits = options.get("limits", DEFAULT_LIMITS)
        self.records = Records(options.get("on_record"))
        limiter = RunLimiter(self.limits, threading.Lock(), self.records.waiting)
        self.model = ServedModel(model, blocking, limiter)
        self.on_transfer = options.get("on_transfer")
        self.caps = with_caps(RESUMABLE_CAPS, options.get("caps"))
        self.on_extension = options.get("on_extension")
        self.window = options.get("window")

        self.sessions: SessionTable[object] = SessionTable()
        """The connection or the ASGI call that owns each resumable JAC session."""
        self.keys = Keyring(options.get("keys"), blocking)
        self.budget = Budget(self.limits, threading.Lock())

        files = options.get("files")
        self.store = None if files is None or callable(files) else Store(Path(files), self.limits)
        inbox = files if files is None or callable(files) else self._store_upload
        self.inbox = None if inbox is None else guarded(inbox, options.get("accept_file"))
        """Where every session's uploads go."""
        self.find_upload = self._find_stored if self.store else getattr(files, "find", None)

        traces, with_files = options.get("traces"), options.get("trace_files", False)
        self._traces = None if traces is None else TraceFolder(traces, with_files)

        store = options.get("store")
        database = None if store is None or store == "memory" else open_database(store, self.limits)
        self.store_jobs = StoreJobs(database) if database else None
        self.background = BackgroundTasks(self.model, self.store_jobs)
        names = options.get("model_name") or _names_of(model)
        self.model_names = (names,) if isinstance(names, str) else tuple(names)

        self.site = Site(
            cast(Authenticate, self.keys.check),
            time.time,
            model_name=self.model_names,
            limits=self.limits,
            lock=threading.Lock(),
            budget=self.budget,
            origins=options.get("origins") or (),
            on_record=self.records.add,
            folder=self.folder,
            database=database,
            on_store_error=partial(log.error, "%s"),
            limiter=limiter,
        )
        """The core of the Responses server, which also admits JAC's upgrades."""

    def start(self, reply: ResponseReply, runner: ModelRunner, rt: Runtime) -> None:
        """Run the model for `reply`, with its connection's `runner` unless it outlives that."""
        if reply.background:
            self.background.start(rt, reply, reply.background)
        else:
            runner.start(reply)

    async def close(self, rt: Runtime, deadline: float) -> None:
        """Fail the background responses on `rt`, let the store finish, and close the model."""
        try:
            self.background.shut_down(rt)
            await self.background.wait(rt, deadline)
        finally:
            self.background.abandon(rt)
            threads = self.store_jobs.stop() if self.store_jobs else []
            self.model.close(rt)

        def join() -> None:
            for thread in threads:
                thread.join(max(0.0, deadline - time.monotonic()))

        if threads:
            await run_blocking(rt, join)

    def recorder(self, rt: Runtime, client: AuthenticatedClient) -> Recorder | None:
        """Return the recorder for a new JAC session, if traces are on. It hides the key."""
        return self._traces.recorder(rt, client.key) if self._traces else None

    def folder(self, user: str) -> Path | None:
        """Return the folder of this user's uploads, for `ModelRequest.folder`."""
        return self.store.folder(user).path if self.store else None

    def _store_upload(self, offer: Offer) -> Sink:
        assert self.store
        return self.store.folder(offer.user or "")(offer)

    def _find_stored(self, user: str, name: str) -> list[StoredFile]:
        assert self.store
        file = Uploads(self.store.folder(user).path).find(name)
        return [file] if file else []


class Keyring:
    """Checks keys, and logs a key function's faults. Given no keys, it makes one."""

    def __init__(self, keys: FixedKeys | KeyFunction | None, blocking: bool) -> None:
        self.made_key = keys is None
        """True if no keys were given, so that the operator has to be shown `key`."""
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
        """Return the verdict on `key`, or a `KeyLookup` if the verdict has to be awaited."""
        verdict = verdict_on(self._function, key)
        if type(verdict) is str:
            return verdict
        if inspect.isawaitable(verdict) and not self._blocking:
            return KeyLookup(verdict, key)
        return _logged(verdict, key)


class Records:
    """Passes access records to `logging` and to the operator's callback.

    Any thread may add one. The callback gets them in order, outside every lock.
    """

    def __init__(self, callback: OnRecord | None) -> None:
        self._callback = callback
        self._reports: CallbackQueue[AccessRecord] | None = None
        self._behind = False

    def run_on(self, rt: Runtime) -> None:
        """Call the callback on `rt` from now on."""
        if self._callback and not (self._reports and self._reports.rt is rt):
            self._reports = CallbackQueue(rt, self._callback, "on_record")

    def waiting(self) -> int:
        """Return how many records the callback has yet to get."""
        return self._reports.waiting if self._reports else 0

    def add(self, record: AccessRecord) -> None:
        """Log `record`, and queue it for the callback."""
        if access_log.isEnabledFor(logging.INFO):
            # `access_log.info` would search the stack for its caller, which is slow and always
            # finds this line.
            line, extra = _describe(record), {"access": record}
            name, level = access_log.name, logging.INFO
            access_log.handle(access_log.makeRecord(name, level, "", 0, line, (), None, "", extra))
        if reports := self._reports:
            if may_queue(record, reports.waiting):
                self._behind = self._behind and reports.waiting > 0
                reports.put(record, on_runtime=False)
            elif not self._behind:
                self._behind = True
                message = "on_record is %d records behind, and will miss some without tokens"
                log.error(message, reports.waiting)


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


def _names_of(model: Model) -> str | Sequence[str]:
    """Return the names to list for `model`, which may be a function or any callable object."""
    name = getattr(model, "name", None) or getattr(model, "__name__", "model")
    return getattr(model, "names", None) or str(name)


def _describe(record: AccessRecord) -> str:
    """Return one line, such as `turn user=ann outcome=completed`.

    Unusual text is quoted and escaped, so that a client cannot forge a field or a line.
    """
    words: list[str] = [record.kind]
    for name, value in zip(_FIELDS, _values(record), strict=True):
        if type(value) is float:
            value = round(value, 3)
        if value:
            odd = type(value) is str and not _PLAIN.fullmatch(value)
            words.append(f"{name}={value!r}" if odd else f"{name}={value}")
    return " ".join(words)


def _logged(verdict: object, key: str | None) -> object:
    """Return `verdict`, after logging any fault of the key function that it shows."""
    if fault := key_fault(verdict):
        # The traceback is logged as redacted text, since an exception such as KeyError quotes the
        # key.
        text = "".join(traceback.format_exception(fault)).rstrip()
        redactor = Redactor()
        redactor.add(key)
        log.error("the key check failed: %s", redactor.hide(text))
    return verdict
