"""One request and its answer, as whole messages. A socket or an ASGI server can drive it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from jac_proto._transport.http.errors import error_body

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]
Work = TypeVar("Work")


class Answer:
    """A response on its way out. `status` is None until it starts."""

    __slots__ = (
        "_code",
        "_headers",
        "_pieces",
        "_watcher",
        "cors",
        "ended",
        "size",
        "status",
        "written_at",
    )

    def __init__(self, now: float) -> None:
        self.status: int | None = None
        self.cors: Headers = ()
        """What lets a web page read it, whatever it turns out to be."""
        self.size = 0
        self.ended = False
        self.written_at = now
        # Pieces are joined only as they leave, so a text that several events repeat is kept once.
        self._pieces: deque[bytes | memoryview] = deque()
        self._headers: Headers = ()
        self._code: str | None = None
        self._watcher: Callable[[str], object] | None = None

    @property
    def headers(self) -> Headers:
        """The headers to send with `status`."""
        return [*self._headers, *self.cors] if self.cors else self._headers

    @headers.setter
    def headers(self, headers: Headers) -> None:
        self._headers = headers

    def watch(self, watcher: Callable[[str], object]) -> None:
        """Tell `watcher` the code of a refusal, now if there has been one."""
        self._watcher = watcher
        if self._code:
            watcher(self._code)

    def write(self, *pieces: bytes) -> None:
        """Add to the body."""
        self._pieces += pieces
        self.size += sum(map(len, pieces))

    def json(self, status: int, *pieces: bytes, headers: Headers = ()) -> None:
        """Make `pieces` the whole body."""
        self.write(*pieces)
        self.status = status
        self.headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % self.size),
            (b"cache-control", b"no-store"),
            *headers,
        ]
        self.ended = True

    def error(
        self, status: int, message: str, code: str, param: str | None = None, headers: Headers = ()
    ) -> None:
        """Answer with the JSON error shape."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        if status == 503 and b"retry-after" not in dict(headers):
            headers = [*headers, (b"retry-after", b"1")]
        self.json(status, error_body(message, type=kind, code=code, param=param), headers=headers)
        self._code = code
        if self._watcher:
            self._watcher(code)

    def take(self, max_bytes: int) -> bytes:
        """Remove and return the next bytes of the body."""
        pieces = self._pieces
        if self.size <= max_bytes:
            data = b"".join(pieces)
            pieces.clear()
        else:
            taken = []
            while len(pieces[0]) <= max_bytes:
                max_bytes -= len(pieces[0])
                taken.append(pieces.popleft())
            cut = memoryview(pieces[0])
            pieces[0] = cut[max_bytes:]
            data = b"".join([*taken, cut[:max_bytes]])
        self.size -= len(data)
        return data


class Exchange(Generic[Work]):
    """A request whose head was enough to answer it. Subclasses read the body.

    Feed the body until `answer.status` is set. Then send the status and `answer.headers`, and
    whatever `take` gives, until `done`.
    """

    def __init__(self, now: float) -> None:
        self.answer = Answer(now)

    @property
    def pending(self) -> int:
        """About how many bytes wait to be taken."""
        return self.answer.size

    @property
    def done(self) -> bool:
        """Whether the whole answer has been taken."""
        return self.answer.ended and not self.answer.size

    def receive_body(self, data: bytes | bytearray | memoryview, now: float) -> None:
        """Take a piece of the request's body."""

    def end_body(self, now: float, paced: bool = False) -> Work | None:
        """The request is whole. Returns what the application must do to answer it, if anything.

        If `paced`, `handle_timer` may read a large one in slices, and `take_work` then gives that.
        """
        return None

    def take_work(self) -> Work | None:
        """What the application must do, once, when a paced request has been read."""
        return None

    def abandon(self) -> None:
        """The client has left."""

    def take(self, max_bytes: int) -> bytes:
        """The next bytes of the answer's body. Empty when there are none yet."""
        return self.answer.take(max_bytes)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed. Harmless when early or repeated."""

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return None
