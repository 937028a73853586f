"""Replays a trace: gives its inputs to a fresh engine, and compares the outputs with the trace's.

A session has no clock, disk or randomness of its own, so its outputs follow from what it is told. A
trace holds all of that. Here the trace plays the peer, the application, the model and the disk, and
the first output that differs is reported. A trace may be hostile, so a record that makes no sense
is reported as a difference too.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from itertools import zip_longest
from typing import IO, Any, NamedTuple, TypeVar, cast

import attrs
import msgspec

from jac_proto.errors import ConnectionLost, JacError, LimitExceeded, ModelError, TransferError
from jac_proto.limits import MIB, Limits
from jac_proto.model import Memo, Reply, SendFile, StoredFile, Thinking, ToolSpec
from jac_proto.model.conversation import RelayedMemo
from jac_proto.session.attachments import from_user
from jac_proto.session.base import MessageSession
from jac_proto.session.client import ClientOptions, ClientSession
from jac_proto.session.client_turn import TurnResult
from jac_proto.session.options import SessionOptions
from jac_proto.session.recorder import YIELDS, Recorder
from jac_proto.session.resume import ResumeWanted
from jac_proto.session.server import ServerSession
from jac_proto.session.server_turn import ReplyWanted
from jac_proto.session.tool_messages import attached
from jac_proto.session.trace import START, Binary, Outcome, Setup, TraceReader, TraceRecord
from jac_proto.tools.output import Returned
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Data, Offer, Sink, Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.transfer.window import AdaptiveWindow, FixedWindow, Window
from jac_proto.wire.codec import FrameCodec, decode
from jac_proto.wire.codes import CAP_RESUME, Code
from jac_proto.wire.messages import (
    IDLE,
    Reasoning,
    SessionCompact,
    SessionDeclare,
    SessionResume,
    ToolEntry,
    ToolOutput,
    ToolUpdate,
    Unknown,
    UserMessage,
    has_cap,
)

_T = TypeVar("_T")
_FRAMES = FrameCodec()
# Later releases may add these fields to a message, or add to them, so they are not compared.
_ADDED_LATER = (
    "client_caps",
    "server_caps",
    "more",
    "owner",
    "resume_token",
    "status",
    "retry_after",
)
# A record can claim any size for file bytes that it leaves out, and we have to allocate them. So
# the bytes of one record are limited.
_MOST_FILE_BYTES = 256 * MIB


@attrs.frozen
class Difference:
    """The first place at which a replay departs from its trace."""

    number: int
    """The number of the record."""
    recorded: str
    """What the trace has there."""
    replayed: str
    """What the engine did instead."""

    def __str__(self) -> str:
        return f"record {self.number}: the trace has {self.recorded}, the engine {self.replayed}"


@attrs.frozen
class Replayed:
    """The result of `replay`."""

    sessions: int
    """The number of sessions that were replayed, up to any difference."""
    records: int
    """The number of records that were replayed, up to any difference."""
    difference: Difference | None
    """The first difference, or None if the engine did just what the trace says."""
    cut_short: bool
    """True if the trace ends in the middle of a record, as it may after a crash."""


def replay(
    trace: bytes | bytearray | IO[bytes], window: Callable[[], Window] | None = None
) -> Replayed:
    """Replay each session in a trace, and stop at the first difference.

    It compares each message that the engine sends, each file job that it starts, and how it closes.
    It runs no model or tool, and touches no file.

    Args:
        trace: The trace's bytes, or a binary file.
        window: A function that makes the window policy, if the session had one of your own.

    Raises:
        TraceError: The trace is damaged, is of a newer version, or is not a trace.
    """
    reader, sessions, number = TraceReader(trace), 0, 0
    for record in reader:
        number = record.number
        try:
            if record.kind == START:
                sessions += 1
                engine = _Engine(record.fields["setup"], record.time, window)
            else:
                engine.apply(record)
        except _Differs as differs:
            return Replayed(sessions, number, Difference(number, *differs.args), False)
        except (JacError, msgspec.ValidationError) as error:
            found = Difference(number, f"`{record.kind}`", f"a refusal: {error}")
            return Replayed(sessions, number, found, False)
    return Replayed(sessions, number, None, reader.cut_short)


class _Engine:
    """One session, with the application around it played by the trace."""

    def __init__(self, setup: Setup, now: float, window: Callable[[], Window] | None) -> None:
        self._files = files = _RecordedFiles()
        self._jobs: dict[int, Job] = {}
        self._sent = _SentFiles()
        self._reply: Reply | None = None
        self._turn: TurnResult | None = None
        self._close_seen = False
        self._policy = ""
        options: SessionOptions = {
            "limits": _limits(setup["limits"]),
            "inbox": files.inbox if setup["inbox"] else None,
            "window": window() if window else self._window(*setup["window"]),
            "new_hash": lambda: files,
            "trace": self._sent,
            "caps": setup.get("caps", ()),
        }
        self._session: MessageSession[Any]
        if setup["role"] == "client":
            # A history that went in parts is whole here, and may be beyond the limits.
            roomy = attrs.evolve(options["limits"], max_json_items=2**40, max_json_depth=200)
            declare = decode(setup.get("declare", ""), roomy)
            self._session = ClientSession(now, **_client_options(declare, setup, options))
        else:
            # The session's first random bytes are its id. The trace lacks those of its token.
            known = iter([_parsed(bytes.fromhex, setup.get("session_id", ""))])
            self._session = ServerSession(
                now,
                setup.get("user", "default"),
                random=lambda size: next(known, bytes(range(size))),
                find_upload=files.find,
                resumable=CAP_RESUME in setup.get("caps", ()),
                **options,
            )

    def _window(self, name: str, size: int) -> Window:
        if name not in ("AdaptiveWindow", "FixedWindow"):
            self._policy = f" (with a fixed window in place of {name})"
        window: Window = AdaptiveWindow() if name == "AdaptiveWindow" else FixedWindow()
        window.size = size
        return window

    def apply(self, record: TraceRecord) -> None:
        session, now, fields = self._session, record.time, record.fields
        if record.kind == "closed":
            self._close_seen = True
            return _compare(
                _describe_close(fields["code"], fields["cause"]), self._describe_state()
            )
        if session.closed and not self._close_seen:
            raise _Differs(f"`{record.kind}`", self._describe_state())
        match record.kind:
            case "in":
                session.receive_messages(_messages(fields["messages"]), now)
            case "out":
                self._output(fields["messages"], fields["budget"])
            case "timer":
                session.handle_timer(now)
            case "transport":
                cause = fields["cause"]
                if isinstance(session, ClientSession) and session.hanging_up:
                    session.abort(now)  # It would outlive any other end of that connection.
                session.receive_close(None if cause is None else JacError(cause), now)
            case "drop":
                cause = fields["cause"]
                session.receive_close(None if cause is None else ConnectionLost(cause), now)
            case "open":
                self._client().open(now)
            case "listen":
                self._client().listen(fields["listening"], now)
            case "resume":
                self._resume(fields["message"], now)
            case "no_session":
                self._server().refuse_resume(now)
            case "shut_down":
                self._server().shut_down(now, wait=fields["wait"])
            case "end":
                session.end(now, fields["reason"], wait=fields["wait"])
            case "send":
                self._send(fields["message"], now)
            case "refuse":
                self._refuse(fields["code"], fields["message"], now)
            case "cancel":
                self._client().cancel_turn(now)
            case "hold":
                self._client().hold(fields["held"], now)
            case "file":
                self._file(fields["name"], fields["mime"], fields["from_model"], now)
            case "stop":
                self._stop(fields["sending"], fields["transfer"], fields["keep"], now)
            case "job":
                self._job(fields["job"], now)
            case "result":
                self._result(fields["job"], fields["outcome"], now)
            case _:
                self._model(record.kind, fields, now)
        # A lost session's turn that is queued again has a new `send` record if it is ever sent.
        if self._turn and session.detached and session.state is IDLE:
            self._client().cancel_turn(now, self._turn)
        for event in session.events():
            if isinstance(event, ReplyWanted):
                self._reply = event.reply

    def _describe_state(self) -> str:
        if not (closed := self._session.closed):
            return "an open session"
        return _describe_close(self._session.close_code, str(closed.cause or ""))

    def _output(self, recorded: list[str | Binary], budget: int) -> None:
        replayed = map(_describe, self._session.messages_to_send(budget))
        for was, now in zip_longest(
            map(_describe, recorded), replayed, fillvalue="no more messages"
        ):
            if was != now and not _same_json(was, now):
                raise _Differs(was, now + (self._policy if '"credit"' in now else ""))

    # The client's application

    def _client(self) -> ClientSession:
        if not isinstance(self._session, ClientSession):
            raise JacError("only a client can do that")
        return self._session

    def _send(self, text: str, now: float) -> None:
        message = decode(text, self._session.limits)
        if isinstance(message, Unknown):
            fields = _parsed(lambda _: message.fields, text)
            return self._session.send_extension(message.type, fields, now)
        client = self._client()
        match message:
            case UserMessage():
                uploads = {transfer.transfer_id: transfer for transfer in self._sent.transfers}
                parts = [
                    _required(uploads.get(each), "upload")
                    if isinstance(each, int)
                    else from_user(each)
                    for each in message.attachments or ()
                ]
                self._turn = client.send_message(
                    message.content,
                    now,
                    parts,
                    options=message.options,
                    request_id=message.request_id,
                    traceparent=message.traceparent,
                )
            case SessionCompact():
                self._turn = client.compact(
                    now, request_id=message.request_id, traceparent=message.traceparent
                )
            case ToolOutput():
                output = Returned(message.output, attached(message))
                client.send_tool_output(
                    message.call_id, output, now, is_error=bool(message.is_error)
                )
            case ToolUpdate():
                client.update_tools(now, _specs(message.add), message.remove)
            case _:
                raise JacError("no command sends that message")

    # The server's application

    def _server(self) -> ServerSession:
        if not isinstance(self._session, ServerSession):
            raise JacError("only a server can do that")
        return self._session

    def _resume(self, text: str, now: float) -> None:
        server, request = self._server(), decode(text, self._session.limits)
        if not isinstance(request, SessionResume):
            raise JacError("that is not a session.resume")
        request = attrs.evolve(request, resume_token=server.resume_token or "")
        if not server.take_over(ResumeWanted(server.user, request), now):
            raise JacError("the session cannot be resumed")

    def _refuse(self, code: int, text: str, now: float) -> None:
        self._server().refuse_extension(_Exceeded(text) if code == Code.LIMIT else text, now)

    def _open_reply(self) -> Reply:
        return _required(self._reply if self._reply and self._reply.active else None, "open reply")

    def _model(self, kind: str, fields: dict[str, Any], now: float) -> None:
        reply = self._open_reply()
        if kind == "finish":
            reply.finish(now)
        elif kind == "fail":
            reply.fail(fields["message"], now)
        elif kind == "yield" and fields["type"] == "ModelError":
            text, status, code, wait = msgspec.convert(
                _parsed(json.loads, fields["value"]), _Failure
            )
            reply.fail(ModelError(text, status=status, code=code, retry_after=wait), now)
        elif kind == "yield":
            cls = _required(YIELDS.get(fields["type"]), "output of a model")
            output: Any = msgspec.convert(_parsed(json.loads, fields["value"]), cls)
            # Traces from version 0.2.0 have a relayed reply as a plain memo of this shape.
            match output:
                case Memo({"responses": {"items": [_, *_], "answers": [_, *_]} as relayed}):
                    output = msgspec.convert(relayed, RelayedMemo)
            reply.add(output, now)
        else:
            for piece in fields["pieces"]:
                reply.add(Thinking(piece) if kind == "thinking" else piece, now)

    # Files

    def _file(self, name: str, mime: str | None, from_model: bool, now: float) -> None:
        source = self._files.source(name, mime)
        if from_model:
            self._open_reply().add(SendFile(source), now)
        else:
            self._session.send_file(source, now)

    def _stop(self, sending: bool, number: int, keep: bool, now: float) -> None:
        if sending:
            chosen = _required(self._sent.transfers[number : number + 1] or None, "file")
        # An incoming transfer that has ended is no longer listed, and stopping it changed nothing.
        else:
            started = self._session.transfers
            chosen = [each for each in started if each.transfer_id == number and not each.sending]
        for transfer in chosen:
            self._session.cancel_transfer(transfer, now, keep=keep)

    def _job(self, number: int | None, now: float) -> None:
        job = self._session.next_job(now)
        _compare(*("no file job" if each is None else "a file job" for each in (number, job)))
        if job and number is not None:
            self._jobs[number] = job

    def _result(self, number: int, outcome: Any, now: float) -> None:
        job = _required(self._jobs.pop(number, None), "job")
        self._files.run(job, outcome, self._sent.sources.get(job.owner))
        if job.error and "error" not in outcome:
            raise _Differs("a file job that succeeds", f"one that fails: {job.error}")
        self._session.finish_job(job, now)


class _Failure(NamedTuple):
    """A `ModelError` as a trace holds it. Version 1 has no `retry_after`."""

    text: str
    status: int | None
    code: str | None
    retry_after: int | float | None = None


class _Differs(Exception):
    """Ends a replay. Its arguments are what was recorded and what was replayed."""


class _Exceeded(LimitExceeded):
    """Stands for a limit that a binding reported, of which a trace has only the text."""

    def __init__(self, text: str) -> None:
        super().__init__(text, 0)

    def __str__(self) -> str:
        return self.limit


class _SentFiles(Recorder):
    """A recorder that collects the files that a session queues, since a reply returns none."""

    def __init__(self) -> None:
        super().__init__(lambda record: None)
        self.transfers: list[Transfer] = []
        self.sources: dict[Transfer, Source] = {}

    def sending(self, transfer: Transfer, source: Source) -> None:
        super().sending(transfer, source)
        self.transfers.append(transfer)
        self.sources[transfer] = source


class _RecordedFiles:
    """Stands in for a session's sources, inbox and hash, and answers each job from the trace."""

    def __init__(self) -> None:
        self.outcome: Outcome = {}

    def run(self, job: Job, outcome: Outcome, source: Source | None) -> None:
        """Run `job` so that it finds `outcome`. `source` is its file if this end is the sender."""
        self.outcome = outcome
        if "error" in outcome:
            job.error, job.ran = TransferError(outcome["error"]), True
        else:
            job.run()
        if source and "source" in outcome:
            source.mime, source.token = outcome["source"]

    def source(self, name: str, mime: str | None) -> Source:
        """Return a file to send."""
        return _Source(self, name, mime)

    def inbox(self, offer: Offer) -> Sink:
        """Accept any file."""
        return _Sink(self)

    def find(self, user: str, name: str) -> list[StoredFile]:
        """Return the uploads that the recorded job found."""
        return [StoredFile(name, size, sha256) for size, sha256 in self.outcome.get("found", ())]

    def update(self, data: Data, /) -> None:
        """Ignore the bytes to hash, since a trace may lack them."""

    def hexdigest(self) -> str:
        """Return the digest that the recorded job found."""
        value = self.outcome["file"][2] if "file" in self.outcome else self.outcome.get("value")
        return value if isinstance(value, str) else ""


class _Source(Source):
    def __init__(self, files: _RecordedFiles, name: str, mime: str | None) -> None:
        self.name = name
        self.mime = mime
        self._files = files

    def open(self) -> int:
        return int(self._files.outcome["value"])

    def read(self, offset: int, size: int) -> Data:
        return bytes(size)


class _Sink(Sink):
    def __init__(self, files: _RecordedFiles) -> None:
        self._files = files
        self.offset, self.sha256, self.token = files.outcome["sink"]

    def read(self, offset: int, size: int) -> Data:
        return bytes(size)

    def write(self, data: Data) -> None:
        pass

    def publish(self, sha256: str) -> StoredFile:
        return StoredFile(*self._files.outcome["file"])


def _limits(changed: dict[str, Any]) -> Limits:
    # This only checks the types. Its result would turn 9 into 9.0, and so change the text of errors
    # that quote a limit.
    msgspec.convert(changed, Limits, strict=False)
    return Limits(**{name: v for name, v in changed.items() if name in attrs.fields_dict(Limits)})


def _client_options(declare: object, setup: Setup, options: SessionOptions) -> ClientOptions:
    if not isinstance(declare, SessionDeclare):
        raise JacError("a client starts with session.declare")
    names = "model", "environment", "modules", "instructions", "history", "options"
    context = {name: getattr(declare, name) for name in names}
    context["caps"] = declare.client_caps
    resumes = has_cap(declare.client_caps or [], CAP_RESUME)
    context["reconnect"] = "always" if setup.get("always") else resumes
    context |= attrs.asdict(declare.reasoning or Reasoning())
    return cast(ClientOptions, {**options, **context, "tools": _specs(declare.tools)})


def _specs(entries: tuple[ToolEntry, ...]) -> list[ToolSpec]:
    return [spec for entry in entries if (spec := entry.spec)]


def _messages(entries: list[str | Binary]) -> list[str | bytes]:
    if sum(entry["size"] for entry in entries if isinstance(entry, dict)) > _MOST_FILE_BYTES:
        raise JacError("that is more file data than one read can bring")
    return [entry if isinstance(entry, str) else _frame(entry) for entry in entries]


def _frame(entry: Binary) -> bytes:
    if "id" not in entry:
        return entry.get("data") or bytes(entry["size"])
    offset = min(entry.get("offset", 0), 2**64 - 1)
    return _FRAMES.header(entry["id"], offset, entry["size"]) + bytes(entry["size"])


def _describe(message: str | bytes | Binary) -> str:
    if isinstance(message, str):
        return message
    if isinstance(message, bytes):
        transfer_id, offset, data = _FRAMES.decode(message)
        message = Binary(id=transfer_id, offset=offset, size=len(data))
    return f"file.data of {message['size']} bytes at {message.get('offset')} in {message.get('id')}"


def _describe_close(code: int, cause: str | None) -> str:
    return f"a close with code {code}" + (f" ({cause})" if cause else "")


def _same_json(one: str, other: str) -> bool:
    """True if two messages agree, apart from the order of their keys and `_ADDED_LATER`."""
    try:
        both = [json.loads(text) | dict.fromkeys(_ADDED_LATER) for text in (one, other)]
        return len({json.dumps(fields, sort_keys=True) for fields in both}) == 1
    except (ValueError, TypeError, RecursionError):
        return False


def _compare(recorded: str, replayed: str) -> None:
    if recorded != replayed:
        raise _Differs(recorded, replayed)


def _required(value: _T | None, what: str) -> _T:
    if value is None:
        raise JacError(f"there is no such {what}")
    return value


def _parsed(parse: Callable[[str], _T], text: str) -> _T:
    try:
        return parse(text)
    except (ValueError, RecursionError) as error:
        raise JacError(f"it cannot be read: {error}") from None
