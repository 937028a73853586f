"""Background responses, which go on without their client, and which any worker can report on.

A `BackgroundRun` is the machine for one such response. It gathers the events in an `EventLog`. On
its own worker, clients read that log directly. With a database, `BackgroundRuns` also copies the
new events of all runs there a few times a second, in one transaction. That renews their leases, and
brings back any request to cancel. A client on another worker polls the database.

The invariant is that a response ends once, and is never run again. If a lease runs out, the first
reader revokes it and reports the response as failed. Its worker can then no longer store an end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Protocol

from jac_proto._support import jsontext
from jac_proto._support.budget import Hold, OverBudget
from jac_proto._support.machine import earliest
from jac_proto._transport.http.exchange import Answer
from jac_proto.errors import ModelError
from jac_proto.limits import KIB, Limits
from jac_proto.model.runs import RunLimiter
from jac_proto.responses.response import JSONObject
from jac_proto.responses.server.database import Database, Stop, Unfinished
from jac_proto.responses.server.event_log import Batch, EventLog, by_type, read_batches, size_of
from jac_proto.responses.server.framing import SseFramer
from jac_proto.responses.server.steps import EndsByItself, Sleep, Steps, StoreJob
from jac_proto.responses.server.storage import Storage, Unavailable, describe
from jac_proto.responses.server.store import StoredResponse
from jac_proto.responses.server.writer import one_line, response_json

_TICK = 0.2  # Seconds between two batches of a run, and between two looks at its cancel flag.
_LOCAL_POLL = Sleep(0.02)
_DATABASE_POLL = Sleep(0.1)
_CANCEL_WAIT = 5.0
_MOST_UNSENT = 256 * KIB
_WORKER_LOST = {"code": "worker_lost", "message": "the server stopped while it ran this response"}
_LAST_EVENTS = {"completed": b"response.completed", "failed": b"response.failed"}


class _Reply(Protocol):
    """The part of a `ResponseReply` that its `BackgroundRun` drives."""

    active: bool
    unwritten: int

    def flush(self) -> None: ...

    def fail(self, error: ModelError, now: float) -> None: ...

    def cancel(self, now: float) -> None: ...

    def handle_timer(self, now: float) -> None: ...

    def next_deadline(self) -> float | None: ...

    def next_job(self) -> StoreJob | None: ...


class BackgroundRun:
    """The machine of a response that outlives its request. A reply has it as `background`.

    Run the model for that reply as usual, but apart from the client's connection. Call `flush`
    after adding outputs, run each `next_job`, and call `handle_timer` at `next_deadline()`, until
    the run is `finished`. Each `now` is in seconds, on a clock that does not go back.
    """

    def __init__(
        self, runs: BackgroundRuns, user: str, response_id: str, reservation: Hold, now: float
    ) -> None:
        self.user = user
        """The user whose response this is."""
        self.id = response_id
        """The response's id."""
        self.finished = False
        """True once the response has ended, and its end has been stored or given up."""
        # The attributes below are for the library's own use. Other threads read and set them.
        self.log = EventLog()
        self.fields = b""
        self.final = b""
        self.status = ""
        self.stop_wanted: Stop | None = None
        self.copied = 0  # This many batches are in the database.
        self.renewed_at = 0.0
        self._runs = runs
        self._reservation = reservation
        self._reply: _Reply | None = None
        self._tick_at = now + _TICK
        self._job: StoreJob | None = None

    def start(self, reply: _Reply) -> None:
        """Take the `reply` whose events this run gathers, for the library's own use."""
        self._reply = reply

    def flush(self) -> None:
        """Make the events of the model's latest outputs, so that clients can read them."""
        if self._reply and self._reply.unwritten:
            self._reply.flush()

    def next_job(self) -> StoreJob | None:
        """Return a call of the database to run, if one is due. Call it until it returns None."""
        job, self._job = self._job, None
        return job or (self._reply.next_job() if self._reply else None)

    def next_deadline(self) -> float | None:
        """Return when `handle_timer` is next needed. A time that has passed means at once."""
        return earliest(self._tick_at, self._reply.next_deadline()) if self._reply else None

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines that have passed by `now`. It is harmless when early or repeated."""
        if not (reply := self._reply):
            return
        if self.stop_wanted == "lapsed":
            reply.fail(ModelError(_WORKER_LOST["message"], code=_WORKER_LOST["code"]), now)
        elif self.stop_wanted:
            reply.cancel(now)
        reply.handle_timer(now)
        self.flush()
        if now >= self._tick_at and not self.finished:
            self._tick_at = now + _TICK
            self.log.seal()
            self._job = self._job or self._runs.copy_job(now)
            try:
                self._reservation.resize(self.log.size)
            except OverBudget as error:
                reply.fail(error.refusal(), now)

    # The reply writes its events here, as to any other `EventSink`.

    def event(self, name: bytes, *pieces: bytes) -> None:
        """Log the event of the type `name`, whose JSON is in `pieces`."""
        if not self.status:
            self.log.add(name, [b"".join(pieces)])

    def events(self, name: bytes, texts: list[bytes]) -> None:
        """Log an event of the type `name` for each of `texts`."""
        self.log.add(name, texts)

    def ending(self, status: str) -> None:
        """Close the log, because only the last event is left. It will have this `status`."""
        self.log.seal()
        self.status = status

    def end(self, *response: bytes) -> None:
        """Take the JSON of the final `response`, and let go of all that the run has held."""
        self.final, self.finished, self._reply = b"".join(response), True, None
        self._reservation.release()
        self._runs.remove(self)


class BackgroundRuns:
    """The background responses that run in this process, and the way to those of other workers."""

    def __init__(
        self,
        storage: Storage,
        limits: Limits,
        wall_time: Callable[[], float],
        lock: AbstractContextManager[object],
        limiter: RunLimiter | None,
    ) -> None:
        self._storage = storage
        self._lease = limits.background_lease
        self._store_timeout = limits.store_timeout
        self._wall_time = wall_time
        self._lock = lock
        self.limiter = limiter
        """Counts each run from its request on. Without it, the site has no background runs."""
        self._runs: dict[str, BackgroundRun] = {}
        self._copy: StoreJob | None = None
        self._copied_at = 0.0
        self._failing = False

    def begin(self, run: BackgroundRun) -> Steps[None]:
        """Make a new run known to every worker. Raises ModelError if there is no room or store."""
        assert self.limiter
        self.limiter.acquire(run.user)
        try:
            if database := self._storage.database:
                now = run.renewed_at = self._wall_time()
                begin = partial(
                    database.begin, run.user, run.id, run.fields, now + self._lease, now
                )
                yield from self._storage.ask(begin, "a background response could not be started")
        except BaseException:  # That includes a client that has left meanwhile.
            self.limiter.release(run.user)
            raise
        self._runs[run.id] = run

    def remove(self, run: BackgroundRun) -> None:
        """Forget a run that has ended."""
        assert self.limiter
        del self._runs[run.id]
        self.limiter.release(run.user)

    # What clients ask for

    def find(
        self, user: str, response_id: str, now: float
    ) -> Steps[StoredResponse | Unfinished | None]:
        """Return a response of `user`, whether it is stored or still running.

        A database is asked even about a run of this process. Its client may have learnt from
        another worker that it has ended, or have deleted it there, before the run itself knows.
        """
        if not (run := self._local(user, response_id)):
            return (yield from self._storage.find(user, response_id, now))
        if self._storage.database:
            with suppress(Unavailable):
                return (yield from self._storage.find(user, response_id, now, runs_here=True))
        return Unfinished(run.fields, alive=True)

    def delete(self, user: str, response_id: str, now: float) -> Steps[bool]:
        """Delete a response, and stop it if it is running. Return whether there was one."""
        run = self._local(user, response_id)
        if run and not self._storage.database:
            run.stop_wanted = "deleted"
            while run.status and not run.finished:  # Its thread may be storing it at this moment.
                yield _LOCAL_POLL
        existed = yield from self._storage.delete(user, response_id, now)
        if run:
            run.stop_wanted = "deleted"
        return existed or bool(run)

    def cancel(
        self, user: str, response_id: str, now: float
    ) -> Steps[StoredResponse | Unfinished | None]:
        """Cancel a running response, and return it when it has ended or a few seconds later."""
        if run := self._local(user, response_id):
            run.stop_wanted = run.stop_wanted or "cancelled"
        found = yield from self.find(user, response_id, now)
        if not run and isinstance(found, Unfinished) and (database := self._storage.database):
            cancel = partial(database.cancel, user, response_id)
            yield from self._storage.ask(cancel, f"{response_id} could not be cancelled")
        for _ in range(round(_CANCEL_WAIT / _DATABASE_POLL.seconds)):
            if not (isinstance(found, Unfinished) and found.alive):
                break
            yield _DATABASE_POLL
            found = yield from self.find(user, response_id, now)
        return found

    def stream(
        self, user: str, response_id: str, first: int, answer: Answer, reservation: Hold, now: float
    ) -> Steps[None]:
        """Answer with the events of a background response, from number `first` to its end.

        The stream stops without a last event if its memory does not fit `reservation`. So does that
        of another worker's response, if the database fails or the response is deleted. A client
        then asks again, and gets the error.
        """
        stream = _Stream(answer, first, reservation)
        if run := self._local(user, response_id):
            yield EndsByItself()
            while True:
                finished = run.finished  # It is read first, so that no event can come after it.
                # A run that has finished no longer counts its own memory.
                held = run.log.size + len(run.final) if finished else 0
                if not (yield from stream.send(run.log.read(stream.next), held)):
                    if finished:
                        return stream.end(run.status, run.final, run.log.batches)
                    yield _LOCAL_POLL
        found = yield from self._storage.find(user, response_id, now, stream.next)
        while isinstance(found, Unfinished):
            if not (yield from stream.send_batches(found.batches)):
                if not found.alive:
                    return stream.end("failed", unfinished_json(found), ())
                yield _DATABASE_POLL
            found = yield from self._storage.find(user, response_id, now, stream.next)
        if not found:
            raise not_found()
        status, response, batches = found.status, b"".join(found.json()), found.events or ()
        del found  # A slow client must not keep the whole conversation in memory.
        yield EndsByItself()
        yield from stream.send_batches(batches, len(response))
        return stream.end(status, response, batches)

    def _local(self, user: str, response_id: str) -> BackgroundRun | None:
        run = self._runs.get(response_id)
        mine = run and run.user == user and run.stop_wanted not in ("deleted", "lapsed")
        return run if mine else None

    # Keeping the database up to date

    def copy_job(self, now: float) -> StoreJob | None:
        """Return the job that copies every run's news to the database, if it is time for one."""
        if not (database := self._storage.database):
            return None
        with self._lock:
            # A copy that hangs is not awaited for ever, since every lease depends on the next.
            busy = self._copy and not self._copy.finished
            if now < self._copied_at + (self._store_timeout if busy else _TICK * 0.9):
                return None
            self._copy, self._copied_at = StoreJob(partial(self._copy_news, database), 0.0), now
            return self._copy

    def _copy_news(self, database: Database) -> None:
        now, runs = self._wall_time(), list(self._runs.values())
        sealed = {run.id: len(run.log.batches) for run in runs}
        news = {
            run.id: run.log.batches[run.copied : sealed[run.id]]
            for run in runs
            if run.copied < sealed[run.id] or now > run.renewed_at + self._lease / 4
        }
        try:
            stops = database.renew(news, sealed, now + self._lease)
        except Exception as error:
            if not self._failing:
                self._storage.on_error(f"background responses cannot be updated: {describe(error)}")
            self._failing = True
            return
        self._failing = False
        for run in runs:
            if run.id in news:
                run.copied, run.renewed_at = sealed[run.id], now
            # A run that has stored its end has no row of its own, and would seem to be deleted.
            if run.id in stops and not (run.stop_wanted or run.status):
                run.stop_wanted = stops[run.id]


def not_found() -> ModelError:
    """Return the refusal for an id that names none of the user's responses."""
    return ModelError("this server has no response of that id", status=404, code="not_found")


def unfinished_json(response: Unfinished) -> bytes:
    """Return the JSON of a response that is running, or has failed with its worker."""
    outcome: JSONObject = {
        "status": "in_progress" if response.alive else "failed",
        "store": True,
        "output": [],
    }
    return response_json(
        response.fields, outcome if response.alive else outcome | {"error": _WORKER_LOST}
    )


class _Stream:
    """Writes logged events to one client. `next` is the number of the event that it needs next."""

    def __init__(self, answer: Answer, first: int, reservation: Hold) -> None:
        self.next = first
        self._answer = answer
        self._framer = SseFramer(answer)
        self._reservation = reservation

    def send_batches(self, batches: Sequence[Batch], held: int = 0) -> Steps[bool]:
        """Do as `send` does, with each event in `batches` that the client has not had."""
        before, held = self.next, held + size_of(batches)
        while (yield from self.send(read_batches(batches, self.next), held)):
            pass
        return self.next > before

    def send(self, lines: list[bytes], held: int) -> Steps[bool]:
        """Send these events, wait until the client has room, and return whether there were any.

        `held` is the memory that the caller keeps for this stream meanwhile. Raises OverBudget.
        """
        size = sum(map(len, lines))
        self._reservation.resize(held + self._answer.size + 2 * size, overdraft=True)
        self._write(lines)
        yield 4 * size
        while self._answer.size > _MOST_UNSENT:
            yield _LOCAL_POLL
        return bool(lines)

    def end(self, status: str, response: bytes, batches: Sequence[Batch]) -> None:
        """Send the last event, unless the client has had it.

        It follows the last of `batches`. Without those its number is unknown, so it is always sent.
        """
        if not batches or self.next <= batches[-1].end:
            # The API has no event for a cancelled response, so that ends as an incomplete one.
            name = _LAST_EVENTS.get(status, b"response.incomplete")
            head = jsontext.dumps({"type": name.decode(), "sequence_number": self.next})
            self._framer.event(name, head[:-1], b',"response":', one_line(response), b"}")
        self._framer.end()

    def _write(self, lines: list[bytes]) -> None:
        self._framer.start()
        for name, texts in by_type(lines):
            self._framer.events(name, texts)
        self.next += len(lines)
