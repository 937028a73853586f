"""The format of a trace, which holds all that went into a session and came out of it.

A trace is a CBOR sequence (RFC 8742) without tags. Each record is an array of its kind, its time,
and the fields that `KINDS` lists for that kind. A trace may come from anyone, so the reader checks
every record against that table. `session.recorder` writes the records.
"""

import io
from collections.abc import Iterator
from typing import IO, Annotated, Any, Literal, NotRequired, TypeAlias, TypedDict

import attrs
import cbor2
import msgspec
from msgspec import Meta

from jac_proto._support.jsontext import utf8
from jac_proto.errors import JacError

VERSION = 2
START = "jac-trace"
"""The kind of the record that begins each session."""

_SIGNATURE = cbor2.dumps(START)
_Time: TypeAlias = Annotated[float, Meta(ge=-1e15, le=1e15)]
_Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class TraceError(JacError):
    """The data is not a trace, or the trace is damaged or of a newer version."""


class Binary(TypedDict):
    """Stands for a `file.data` message. Without an `id`, it is an unreadable binary message."""

    size: Annotated[int, Meta(ge=0, le=2**31)]
    id: NotRequired[Annotated[int, Meta(ge=0, le=2**32 - 1)]]
    offset: NotRequired[Annotated[int, Meta(ge=0)]]
    text: NotRequired[bool]
    data: NotRequired[bytes]


class Setup(TypedDict):
    """The settings of a session, from which a replay makes an equal one."""

    role: Literal["client", "server"]
    limits: dict[str, int | float]
    inbox: bool
    window: tuple[str, _Count]
    text_data: bool
    files: bool
    declare: NotRequired[str]
    always: NotRequired[bool]
    session_id: NotRequired[str]
    user: NotRequired[str]
    caps: NotRequired[list[str]]


class Outcome(TypedDict, total=False):
    """What a file job found, so that a replay needs no file."""

    error: str
    value: _Count | str
    sink: tuple[_Count, str | None, str | None]
    file: tuple[str, _Count, str]
    source: tuple[str | None, str | None]
    found: list[tuple[_Count, str]]


KINDS: dict[str, dict[str, Any]] = {
    START: {"version": Literal[1, 2], "setup": Setup},
    "in": {"messages": list[str | Binary]},
    "out": {"messages": list[str | Binary], "budget": int},
    "timer": {},
    "transport": {"cause": str | None},
    "drop": {"cause": str | None},
    "open": {},
    "listen": {"listening": bool},
    "resume": {"message": str},
    "no_session": {},
    "shut_down": {"wait": bool},
    "closed": {"code": int, "cause": str | None},
    "send": {"message": str},
    "refuse": {"code": Literal[4903, 4904], "message": str},
    "cancel": {},
    "hold": {"held": bool},
    "end": {"reason": str | None, "wait": bool},
    "text": {"pieces": list[str]},
    "thinking": {"pieces": list[str]},
    "yield": {"type": str, "value": str},
    "finish": {},
    "fail": {"message": str},
    "file": {"name": str, "mime": str | None, "from_model": bool},
    "stop": {"sending": bool, "transfer": _Count, "keep": bool},
    "job": {"job": _Count | None},
    "result": {"job": _Count, "outcome": Outcome},
}
"""Each kind of record, and the fields that follow its kind and time."""


@attrs.frozen
class TraceRecord:
    """One record of a trace."""

    number: int
    """The record's position in the trace, counted from 1."""
    kind: str
    """What it records, such as `in`, `out` or `send`."""
    time: float
    """When it happened, in seconds on the session's own clock."""
    fields: dict[str, Any]
    """The fields of this kind of record, by name."""


def encode_record(kind: str, time: float, *fields: Any) -> bytes:
    """Return the bytes of one record. A text among the `fields` may be given as UTF-8."""
    try:
        return cbor2.dumps((kind, time, *fields))
    except UnicodeEncodeError:  # A CBOR text cannot hold a lone surrogate, but bytes can.
        return cbor2.dumps((kind, time, *_texts_as_bytes(fields)))


class TraceReader:
    """Iterates over the records of a trace, and gives a `TraceRecord` for each.

    Args:
        trace: The trace's bytes, or a binary stream that you have opened.

    Raises:
        TraceError: The iteration has reached something that it cannot read. The records before it
            have been given.
    """

    def __init__(self, trace: bytes | bytearray | IO[bytes]) -> None:
        self.cut_short = False
        """Whether the last record was incomplete and was left out. The iteration sets it."""
        self._stream = io.BytesIO(trace) if isinstance(trace, bytes | bytearray) else trace

    def __iter__(self) -> Iterator[TraceRecord]:
        first = self._stream.read(1 + len(_SIGNATURE))
        if not first:
            raise TraceError("the trace is empty")
        # The first byte starts an array. Any length is allowed, since later versions may differ.
        if not (0x80 < first[0] < 0x98 and _SIGNATURE.startswith(first[1:])):
            raise TraceError("this is not a jac-proto trace")
        number, stream = 1, _PeekableStream(first, self._stream)
        while stream.more():
            try:
                record = _record(number, _decode(stream))
            except cbor2.CBORDecodeEOF:
                self.cut_short = True
                return
            except (cbor2.CBORDecodeError, msgspec.ValidationError, ValueError) as error:
                raise TraceError(f"the trace is damaged at record {number}: {error}") from None
            yield record
            number += 1


class _PeekableStream(io.RawIOBase):
    """Reads one byte ahead to tell whether another record follows, since a pipe cannot seek."""

    def __init__(self, ahead: bytes, stream: IO[bytes]) -> None:
        self._ahead = ahead
        self._stream = stream

    def more(self) -> bool:
        self._ahead = self._ahead or self._stream.read(1)
        return bool(self._ahead)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        return data + self._stream.read(size - len(data))


class _NoTags(dict[int, Any]):
    """Refuses every CBOR tag. A trace has none, and some are costly to decode."""

    def __missing__(self, tag: int) -> Any:
        raise ValueError(f"it holds the CBOR tag {tag}")


def _decode(stream: Any) -> Any:
    return cbor2.load(stream, max_depth=6, semantic_decoders=_NoTags())


def _record(number: int, item: Any) -> TraceRecord:
    if not (isinstance(item, list) and len(item) >= 2 and isinstance(item[0], str)):
        raise ValueError("it is not an array that starts with a kind and a time")
    kind, time, *values = item
    if kind == START and values and type(values[0]) is int and values[0] > VERSION:
        raise TraceError(
            f"the trace has the newer version {values[0]}, and this jac-proto reads {VERSION}"
        )
    if kind not in KINDS or len(values) != len(KINDS[kind]):
        raise ValueError(f"no {kind[:40]!r} record has {len(values)} fields")
    fields = {
        name: msgspec.convert(_bytes_as_texts(value), hint, builtin_types=(bytes,))
        for (name, hint), value in zip(KINDS[kind].items(), values, strict=True)
    }
    return TraceRecord(number, kind, msgspec.convert(time, _Time), fields)


def _texts_as_bytes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_texts_as_bytes(element) for element in value]
    if isinstance(value, dict):
        return {key: _texts_as_bytes(member) for key, member in value.items()}
    return utf8(value) if isinstance(value, str) else value


def _bytes_as_texts(value: Any) -> Any:
    if isinstance(value, list):
        return [_bytes_as_texts(element) for element in value]
    if isinstance(value, dict):
        return {key: v if key == "data" else _bytes_as_texts(v) for key, v in value.items()}
    return value.decode("utf-8", "surrogatepass") if isinstance(value, bytes) else value
