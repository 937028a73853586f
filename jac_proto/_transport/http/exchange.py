"""One HTTP request and its answer, apart from any framing.

`HttpServer` drives an exchange from a socket's bytes, and an ASGI call drives it from messages.
Both use `StallTimer` to give up on a client that does not read.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from jac_proto._transport.http.errors import error_body

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]
Work = TypeVar("Work")


class StoreJob:
    """One call of a site's `Database`, which a machine's `next_job` gives you.

    Call `run` on any thread. Then call that machine's `handle_timer`, under your lock.

    Args:
        call: The function to call.
        timeout: The seconds for which the machine waits.
    """

    __slots__ = ("_call", "error", "finished", "timeout", "value")

    def __init__(self, call: Callable[[], Any], timeout: float) -> None:
        self._call: Callable[[], Any] | None = call
        self.timeout = timeout
        """The seconds for which the machine waits, before it goes on without the result."""
        self.finished = False
        """Whether `run` has returned."""
        self.value: Any = None
        """What the call has returned."""
        self.error: Exception | None = None
        """What the call has raised."""

    def run(self) -> None:
        """Make the call, unless the machine has stopped waiting. This blocks, and never raises."""
        call, self._call = self._call, None
        try:
            self.value = call() if call else None
        except Exception as error:
            self.error = error.with_traceback(None)
        self.finished = True

    def withdraw(self) -> None:
        """Drop a call that has not begun, so that jobs cannot pile up behind a stuck database."""
        self._call = None


class Exchange(Generic[Work]):
    """One HTTP request and its answer, for use inside an HTTP server of your own.

    `Site.route` makes it from the request's head. Feed it the body until `answer.status` is set.
    Then send that status, `answer.headers`, and whatever `take` gives, until `done`. Call
    `handle_timer` at `next_deadline()`, and `abandon` if the client leaves.

    Args:
        now: The time at which the request's head arrived.
    """

    def __init__(self, now: float) -> None:
        self.answer = Answer(now)
        """The response. Its `status` is None until it starts, and then it has `headers` too."""

    @property
    def pending(self) -> int:
        """About how many bytes wait to be taken. Pause the model while this is large."""
        return self.answer.size

    @property
    def done(self) -> bool:
        """Whether the whole answer has been taken."""
        return self.answer.ended and not self.answer.size

    def receive_body(self, data: bytes | bytearray | memoryview, now: float) -> None:
        """Take a piece of the request's body. A body that is too large is refused in `answer`.

        Args:
            data: The next bytes, without any chunked framing. No reference to them is kept.
            now: The time in seconds, on a clock that does not go back.
        """

    def end_body(self, now: float, paced: bool = False) -> Work | None:
        """Say that the request's body is complete.

        Args:
            now: The current time.
            paced: Parse a large request in slices, so that it does not stall other clients.
                `handle_timer` then does the slices, and `take_work` gives the reply at the end.

        Returns:
            The reply to run a model for. It is None if the request was refused, needs no model, is
                still being parsed or waits for a job.
        """
        return None

    def take_work(self) -> Work | None:
        """Return the reply of a paced request once it has been parsed. It is given only once."""
        return None

    def next_job(self) -> StoreJob | None:
        """Return a job to run, if one is due. Only a site that has a `database` gives any."""
        return None

    def shut_down(self, now: float) -> None:
        """Cut the request short at the time `now`, with a 503 or an error event. Then send that."""

    def abandon(self) -> None:
        """Say that the client has left. The reply stops being active, and frees its memory."""

    def take(self, max_bytes: int) -> bytes:
        """Remove and return the next bytes of the answer's body, which are empty if none wait.

        Args:
            max_bytes: The most to return.
        """
        return self.answer.take(max_bytes)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. It is harmless when early or repeated."""

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed, or None if there is no deadline."""
        return None


class Answer:
    """An HTTP response on its way to the client."""

    __slots__ = (
        "_code",
        "_headers",
        "_pieces",
        "_watcher",
        "cors",
        "ended",
        "request_id",
        "size",
        "status",
        "written_at",
    )

    def __init__(self, now: float) -> None:
        self.status: int | None = None
        """The HTTP status, or None until the response starts."""
        self.cors: Headers = ()
        """The CORS headers, which are added to whatever response this turns out to be."""
        self.request_id: str | None = None
        """The request's id, which is added as `x-request-id` in the same way."""
        self.size = 0
        """How many bytes of the body wait to be taken."""
        self.ended = False
        """True once the whole body has been written."""
        self.written_at = now
        """When the body was last written to. The keep-alive wait counts from then."""
        # Pieces are joined only as they leave, so a text that several events repeat is kept once.
        self._pieces: deque[bytes | memoryview] = deque()
        self._headers: Headers = ()
        self._code: str | None = None
        self._watcher: Callable[[str], object] | None = None

    @property
    def headers(self) -> Headers:
        """The headers to send with `status`."""
        request_id = [(b"x-request-id", self.request_id.encode())] if self.request_id else ()
        return [*self._headers, *self.cors, *request_id]

    @headers.setter
    def headers(self, headers: Headers) -> None:
        self._headers = headers

    def watch(self, watcher: Callable[[str], object]) -> None:
        """Have `watcher` called with the error's code if this answer is, or becomes, a refusal."""
        self._watcher = watcher
        if self._code:
            watcher(self._code)

    def write(self, *pieces: bytes) -> None:
        """Add to the body."""
        for piece in pieces:
            self._pieces.append(piece)
            self.size += len(piece)

    def json(self, status: int, *pieces: bytes, headers: Headers = ()) -> None:
        """Answer with the JSON text in `pieces` as the whole body."""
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
        """Refuse the request with a JSON error, and tell the watcher."""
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


class StallTimer:
    """Tells when a client has stopped reading, so that it cannot keep a model waiting for ever.

    A client has stalled if output waits for it and it has taken none for `timeout` seconds. The
    owner reports progress by setting an attribute, because it does so for every token.
    """

    __slots__ = ("_timeout", "progressed", "since")

    def __init__(self, timeout: float, now: float) -> None:
        self.since = now
        """When the wait began. Set it to the current time whenever the client takes output."""
        self.progressed = False
        """Set this instead if the time is not known. The wait then restarts at its deadline."""
        self._timeout = timeout

    @property
    def deadline(self) -> float:
        """When `expired` should next be called."""
        return self.since + self._timeout

    def expired(self, now: float, output_waits: bool) -> bool:
        """Whether the client has stalled. If it has not, the deadline is now in the future."""
        if now < self.deadline:
            return False
        if output_waits and not self.progressed:
            return True
        self.since, self.progressed = now, False
        return False
