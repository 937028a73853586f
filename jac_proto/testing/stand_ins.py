"""Files for a replay: whatever a job asks, the answer is the one that the trace holds."""

from jac_proto.errors import TransferError
from jac_proto.model import StoredFile
from jac_proto.trace import Outcome
from jac_proto.transfer.jobs import Job
from jac_proto.transfer.storage import Data, Offer, Sink, Source


class StandIns:
    """One session's sources, inbox and hash."""

    def __init__(self) -> None:
        self.outcome: Outcome = {}

    def run(self, job: Job, outcome: Outcome, source: Source | None) -> None:
        """Run `job` so that it finds `outcome`. `source` is its file, if we send that."""
        self.outcome = outcome
        if "error" in outcome:
            job.error, job.ran = TransferError(outcome["error"]), True
        else:
            job.run()
        if source and "source" in outcome:
            source.mime, source.token = outcome["source"]

    def source(self, name: str, mime: str | None) -> Source:
        """A file to send."""
        return _Source(self, name, mime)

    def inbox(self, offer: Offer) -> Sink:
        """Takes every file."""
        return _Sink(self)

    def find(self, user: str, name: str) -> list[StoredFile]:
        """The uploads that the running job found."""
        return [StoredFile(name, size, sha256) for size, sha256 in self.outcome.get("found", ())]

    def update(self, data: Data, /) -> None:
        """As a hash, it ignores the bytes: a trace may lack them."""

    def hexdigest(self) -> str:
        """The digest that the running job found."""
        value = self.outcome["file"][2] if "file" in self.outcome else self.outcome.get("value")
        return value if isinstance(value, str) else ""


class _Source(Source):
    def __init__(self, files: StandIns, name: str, mime: str | None) -> None:
        self.name = name
        self.mime = mime
        self._files = files

    def open(self) -> int:
        return int(self._files.outcome["value"])

    def read(self, offset: int, size: int) -> Data:
        return bytes(size)


class _Sink(Sink):
    def __init__(self, files: StandIns) -> None:
        self._files = files
        self.offset, self.sha256, self.token = files.outcome["sink"]

    def read(self, offset: int, size: int) -> Data:
        return bytes(size)

    def write(self, data: Data) -> None:
        pass

    def publish(self, sha256: str) -> StoredFile:
        return StoredFile(*self._files.outcome["file"])
