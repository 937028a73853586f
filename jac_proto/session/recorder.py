"""Writes a session's inputs and outputs as the records of a trace.

A fresh session that is given the recorded inputs must produce the recorded outputs. So whatever is
hidden here is replaced with something that a session treats alike: a secret with as many stars, a
resume token with a stable alias, and file bytes with their size. `session.trace` has the format.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import attrs

from jac_proto._support.jsontext import dumps, loads, utf8
from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.credentials import Authenticate
from jac_proto.errors import ModelError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import (
    Finish,
    Memo,
    Output,
    StoredFile,
    Thinking,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from jac_proto.model.conversation import RelayedMemo
from jac_proto.session.trace import START, VERSION, Binary, Outcome, encode_record
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Data, Sink, Source
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.messages import (
    MESSAGES,
    FileAccept,
    FileData,
    FileMessage,
    FileOffer,
    SessionReady,
    SessionResume,
)

_JSON_KINDS = ("in", "out", "send")
_PROSE_KINDS = ("text", "thinking", "fail", "end", "transport", "drop", "closed", "refuse")
# The closing quote is optional, so that an unclosed string is scanned only once.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_FORMAT = (
    "type|version|scope|role|name|mime|token|resume_token|data|sha256|owner|session_id|id|call_id"
)
# Group 1 matches a JSON string that is safe to change. The other branches skip what a session acts
# on: the fields in `_FORMAT`, lists of capabilities and tool names, and the keys of objects.
_VALUES = re.compile(
    rf'"(?:{_FORMAT})"\s*:\s*{_STRING}|"(?:\w+_caps|accepted_tools|remove)"\s*:\s*\[[^\]]*+'
    rf"|{_STRING}\s*:|({_STRING})"
)

YIELDS: dict[str, type] = {
    c.__name__: c for c in (ToolCall, ToolCallDelta, Memo, RelayedMemo, Usage, Finish)
}
"""What a model may yield besides text, thinking and files."""

_PRIVATE = re.compile(r'("(?:resume_)?(token|data)"\s*:\s*")((?:[^"\\]|\\.)*+)')
# Only valid base64 characters are masked, so that invalid data is still invalid in a replay.
_BASE64 = re.compile(r"(\\u....|\\.)|[A-Za-z0-9+/]+")
_MAY_HAVE_TOKEN: TypeAlias = FileMessage | SessionReady | SessionResume
_WITH_TOKEN = b'{"type":"file.offer"', b'{"type":"file.accept"'

# Any other message that we send is an extension or holds a session's token, and is masked.
_WRITTEN_AS_SENT = tuple(
    b'{"type":"%b"' % rule.name.encode()
    for cls, rule in sorted(MESSAGES.items(), key=lambda pair: pair[1].name)
    if cls not in (SessionReady, SessionResume)
)


class Recorder:
    """Records a trace of a session. Pass it as the option `trace`.

    The resume tokens of files become `token-1`, `token-2` and so on. A session's is masked.

    Args:
        write: Called with the bytes of one whole record at a time.
        files: Whether to record the bytes of files. By default only offsets and sizes are kept.
        secret: A key to replace with stars, in case a message quotes it. A `ClientConnection` gives
            its own key and headers to its recorder.
    """

    def __init__(
        self, write: Callable[[bytes], object], *, files: bool = False, secret: str | None = None
    ) -> None:
        self.closed = False
        """Whether the session has ended, so that only its last few records are still to come."""
        self._write = write
        self._files = files
        self._redactor = Redactor()
        self._limits = DEFAULT_LIMITS
        self._now = 0.0
        self._run_kind = ""
        self._run: list[Any] = []
        self._aliases: dict[bytes, str] = {}
        self._sources: WeakKeyDictionary[Transfer, tuple[int, Source]] = WeakKeyDictionary()
        self._jobs: WeakKeyDictionary[Job, int] = WeakKeyDictionary()
        self._file_count = self._job_count = 0
        self.hide(secret)

    def hiding(self, authenticate: Authenticate) -> Authenticate:
        """Wrap a server's key function, so that the key of each client is kept out of the trace.

        Args:
            authenticate: The function from a key to its user.

        Returns:
            A function to use in its place.
        """

        def check(key: str | None) -> str | None:
            self.hide(key)
            return authenticate(key)

        return check

    # The session calls the methods below. Applications have no need of them.

    def start(self, now: float, limits: Limits, setup: dict[str, Any]) -> None:
        """Record that a session starts at `now`, with the `limits` and `setup` for its replay."""
        self._limits, self._file_count, self._job_count = limits, 0, 0
        usual = attrs.asdict(DEFAULT_LIMITS)
        changed = {name: v for name, v in attrs.asdict(limits).items() if v != usual[name]}
        self.add(START, now, VERSION, {**setup, "limits": changed, "files": self._files})

    def add(self, kind: str, now: float, *fields: Any) -> None:
        """Write a record of this `kind` with these `fields` at `now`, after any unwritten run."""
        self.flush()
        self._now, self.closed = now, kind == "closed" or (self.closed and kind != START)
        self._put(kind, *fields)

    def extend(self, kind: str, now: float, entry: Any) -> None:
        """Add `entry` to a run of its `kind`. A run is one record, at its first entry's `now`."""
        if kind != self._run_kind:
            self.flush()
            self._run_kind, self._now = kind, now
        self._run.append(entry)

    def flush(self) -> None:
        """Write the run that is being collected, if there is one."""
        if self._run:
            kind, run, self._run_kind, self._run = self._run_kind, self._run, "", []
            self._put(kind, run)

    def received(self, message: Any, data: str | bytes | bytearray, now: float) -> None:
        """Record `data`, which came at `now`. It was read as `message`, or None if that failed."""
        self.extend("in", now, self._entry(message, data))

    def received_chunks(self, chunks: list[Any], now: float) -> None:
        """Record `chunks`, which came together at `now`."""
        self.add("in", now, [chunk.raw for chunk in chunks])

    def extension(self, text: bytes, now: float) -> None:
        """Record the `text` of an extension sent at `now`, masked as its receiver will mask it."""
        self.add("send", now, _PRIVATE.sub(self._mask, text.decode()))

    def sent(self, texts: list[bytes], data: list[tuple[int, int, Any]], budget: int) -> None:
        """Record the `texts` and file `data` that were taken with room for `budget` file bytes.

        The record has the time of the latest input, since a session is not told the time here.
        """
        entries: list[Any] = texts.copy()
        for index, text in enumerate(texts):
            if not text.startswith(_WRITTEN_AS_SENT):
                entries[index] = _PRIVATE.sub(self._mask, text.decode())
        if self._job_count:  # Resume tokens and file data both come from jobs.
            for index, text in enumerate(texts):
                if text.startswith(_WITH_TOKEN) and b'"resume":{"token":' in text:
                    entries[index] = self._aliased(text, DEFAULT_LIMITS)
            entries += [self._binary(*chunk) for chunk in data]
        if entries:
            self.add("out", self._now, entries, budget)

    def yielded(self, output: Output, now: float) -> None:
        """Record an `output` of the model at `now`. A file is recorded when it is queued."""
        if isinstance(output, Thinking):
            if output.text:
                self.extend("thinking", now, output.text)
        elif type(output).__name__ in YIELDS:
            self.add("yield", now, type(output).__name__, dumps(output))

    def failed(self, error: ModelError, now: float) -> None:
        """Record that the model failed with `error` at `now`."""
        if error.code or error.status or error.retry_after is not None:
            fields = str(error), error.status, error.code, error.retry_after
            self.add("yield", now, "ModelError", dumps(fields))
        else:
            self.add("fail", now, str(error))

    def sending(self, transfer: Transfer, source: Source) -> None:
        """Number a queued `transfer`, and keep its `source` for the records of its jobs."""
        self._sources[transfer] = self._file_count, source
        self._file_count += 1

    def stop(self, transfer: Transfer, now: float, keep: bool) -> None:
        """Record a call of `cancel_transfer` with this `transfer`, `now` and `keep`."""
        number = self._sources[transfer][0] if transfer.sending else transfer.transfer_id
        self.add("stop", now, transfer.sending, number, bool(keep))

    def job(self, job: Job | None, now: float) -> None:
        """Record a call of `next_job` at `now`. It advances the transfers even if `job` is None."""
        if job:
            self._jobs[job] = self._job_count = self._job_count + 1
        self.add("job", now, job and self._job_count)

    def result(self, job: Job, now: float) -> None:
        """Record what `job` had found at `now`, so that a replay needs no file."""
        outcome: Outcome = {}
        value = job.value
        if job.error:
            outcome["error"] = job.error.reason
        elif isinstance(value, int | str):
            outcome["value"] = value
        elif isinstance(value, Sink):
            outcome["sink"] = value.offset, value.sha256, self._alias(value.token)
        elif isinstance(value, StoredFile):
            outcome["file"] = value.name, value.size, value.sha256
        elif isinstance(value, list):
            outcome["found"] = [(file.size, file.sha256) for file in value]
        if job.owner.sending:
            source = self._sources[job.owner][1]
            outcome["source"] = source.mime, self._alias(source.token)
        self.add("result", now, self._jobs.pop(job), outcome)

    def hide(self, secret: str | None) -> None:
        """Keep one more secret out of the trace."""
        self._redactor.add(secret)

    def _put(self, kind: str, *fields: Any) -> None:
        # A secret becomes stars of the same length, so that the trace replays alike.
        if self._redactor.has_short:
            fields = _star_short_secrets(self._redactor, kind, fields)
        self._write(self._redactor.star_long(encode_record(kind, self._now, *fields)))

    def _entry(self, message: Any, data: str | bytes | bytearray) -> str | Binary:
        if isinstance(message, FileData):
            entry = self._binary(message.transfer_id, message.offset, message.data)
            return {**entry, "text": True} if isinstance(data, str) else entry
        if not isinstance(data, str):
            return {"size": len(data), "data": bytes(data)} if self._files else {"size": len(data)}
        if (
            isinstance(message, FileOffer | FileAccept)
            and message.meta
            and message.meta.resume.token
        ):
            return self._aliased(data, self._limits)
        # Another implementation may put its token into any file message.
        if type(message) in MESSAGES and not isinstance(message, _MAY_HAVE_TOKEN):
            return data
        return _PRIVATE.sub(self._mask, data)

    def _aliased(self, text: str | bytes, limits: Limits) -> str:
        fields = loads(text, limits)
        resume = fields["meta"]["resume"]
        resume["token"] = self._alias(resume["token"])
        return dumps(fields).decode()

    def _mask(self, found: re.Match[str]) -> str:
        """Mask a `token` or `data` string. Its length stays, so errors name the same position."""
        if found[2] == "token":
            return found[1] + "A" * len(found[3])
        if self._files:
            return found[0]
        return found[1] + _BASE64.sub(lambda part: part[1] or "A" * len(part[0]), found[3])

    def _binary(self, transfer_id: int, offset: int, data: Data) -> Binary:
        entry: Binary = {"id": transfer_id, "offset": offset, "size": len(data)}
        if self._files:
            entry["data"] = bytes(data)
        return entry

    def _alias(self, token: str | None) -> str | None:
        if not token:
            return token
        digest = hashlib.sha256(utf8(token)).digest()  # A peer's token can be of any size.
        return self._aliases.setdefault(digest, f"token-{len(self._aliases) + 1}")


def _star_short_secrets(redactor: Redactor, kind: str, value: Any) -> Any:
    """Return `value`, the fields of a record of this `kind`, with stars for the short secrets.

    A short secret could also be a word of the format, such as `turn`, and a trace in which that was
    replaced would not replay. So it is replaced only in texts that a session does not act on.
    """
    if isinstance(value, list | tuple):
        return [_star_short_secrets(redactor, kind, each) for each in value]
    if isinstance(value, dict) and kind == START and "declare" in value:
        return {**value, "declare": _star_short_secrets(redactor, kind, value["declare"])}
    if isinstance(value, bytes):
        return _star_short_secrets(redactor, "in", value.decode()).encode()
    if isinstance(value, str) and kind in _JSON_KINDS:
        return _VALUES.sub(lambda it: redactor.star_short_in_json(it[1]) if it[1] else it[0], value)
    if isinstance(value, str) and kind in _PROSE_KINDS:
        return redactor.star_short(value)
    return value
