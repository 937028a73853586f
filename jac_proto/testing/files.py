"""Simulated files, which take no memory, and a simulated disk, which takes virtual time."""

from collections import deque
from typing import Any

from jac_proto._transport.websocket.masking import load_numpy
from jac_proto.limits import MIB
from jac_proto.model import StoredFile
from jac_proto.session.base import MessageSession
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Data, Offer, Sink, Source


class Zeros(Source):
    """A source of zero bytes that takes no memory, for files too large to keep.

    Both ends still hash every byte.

    Args:
        size: The file's size in bytes.
        name: The name to offer it under.
    """

    def __init__(self, size: int, name: str = "zeros") -> None:
        self.name = name
        self._size = size

    def open(self) -> int:
        """Return the file's size."""
        return self._size

    def read(self, offset: int, size: int) -> Data:
        """Return `size` zero bytes, whatever the `offset`."""
        return bytes(size)


def discard(offer: Offer) -> Sink:
    """An inbox that accepts every `offer`, has the file verified, and keeps none of its bytes."""
    return _NullSink(offer)


class _NullSink(Sink):
    def __init__(self, offer: Offer) -> None:
        self._offer = offer

    def write(self, data: Data) -> None:
        pass

    def publish(self, sha256: str) -> StoredFile:
        return StoredFile(self._offer.name, self._offer.size, sha256, self._offer.mime)


class Disk:
    """Runs a session's file jobs, each of which takes `job_time` on the virtual clock."""

    def __init__(self, session: MessageSession[Any], job_time: float) -> None:
        self._session = session
        self._job_time = job_time
        self._running: deque[tuple[float, Job]] = deque()

    def work(self, now: float) -> None:
        """Finish the jobs whose time is up, and start those that are due."""
        while True:
            while job := self._session.next_job(now):
                self._running.append((now + self._job_time, job))
            if not self._running or self._running[0][0] > now:
                return
            job = self._running.popleft()[1]
            if job.owner.size >= 16 * MIB:
                # Masking imports numpy by itself only for large chunks. A large file on a slow link
                # has small ones, and would take long to simulate without it.
                load_numpy()
            job.run()
            self._session.finish_job(job, now)

    def next_deadline(self) -> float | None:
        """Return the time at which the next job ends, or None."""
        return self._running[0][0] if self._running else None
