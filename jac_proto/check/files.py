"""The scenarios that upload files.

The guide names the file messages but not their fields. So a rule of the guide is judged only once
the server has shown that it understands our fields.
"""

import base64
import hashlib

import attrs

from jac_proto.check.probe import Json, Probe, Script, Skip, dig, is_count, scenario
from jac_proto.check.sessions import open_session, require_cap
from jac_proto.wire.codec import FrameCodec
from jac_proto.wire.codes import CAP_FILES

_DATA = b"Sent by jac-proto check. Safe to delete.\n" * 2
_SHA256 = hashlib.sha256(_DATA).hexdigest()
_HALF = len(_DATA) // 2
_AT_ONCE = 4
_ACK_WAIT = 1.5
_RETRIES = 8


@attrs.define
class _Upload:
    """One transfer of `_DATA`, as its sender."""

    probe: Probe
    id: int
    sent: int = 0
    allowed: int = 0
    max_chunk: int = len(_DATA)
    token: object = attrs.field(default=None, repr=False)

    def offer(self, name: str, token: object = None) -> Script[Json]:
        """Offer the file, and return the answer."""
        meta = {"meta": {"resume": {"token": token}}} if token else {}
        self.send_message("file.offer", name=f"jac-check-{name}.txt", size=len(_DATA), **meta)
        answer = yield from self.probe.expect("file.accept", "file.reject")
        if self.accepted(answer):
            self.sent = answer["offset"] if is_count(answer.get("offset")) else 0
            self.allowed = self.sent + answer["credit"]
            if is_count(answer.get("max_chunk")):
                self.max_chunk = max(1, answer["max_chunk"])
            self.token = dig(answer, "meta", "resume", "token")
        return answer

    def accepted(self, answer: Json) -> bool:
        """True if `answer` accepts this transfer with the fields that we expect."""
        ours = answer.get("transfer_id") == self.id and is_count(answer.get("credit"))
        return answer.get("type") == "file.accept" and ours

    def start(self, name: str) -> Script[None]:
        """Offer the file, and skip the scenario unless it is accepted."""
        answer = yield from self.offer(name)
        evidence = _describe_answer(self.probe, answer)
        if answer.get("type") != "file.reject":
            self.probe.judge("file-offer", self.accepted(answer), evidence)
        if not self.accepted(answer):
            raise Skip(f"the offer was not accepted: {evidence}")

    def send(self, end: int, binary: bool) -> Script[None]:
        """Send the file up to the offset `end`, and wait for credit where it is needed."""
        while self.sent < end:
            if self.sent >= self.allowed:
                yield from self._await_credit()
            stop = min(end, self.allowed, self.sent + self.max_chunk)
            self.send_chunk(self.sent, stop, binary)
            self.sent = stop

    def send_chunk(self, start: int, stop: int, binary: bool) -> None:
        """Send one chunk."""
        piece = _DATA[start:stop]
        if binary:
            self.probe.socket.send_binary(FrameCodec().header(self.id, start, len(piece)), piece)
        else:
            self.send_message("file.data", offset=start, data=base64.b64encode(piece).decode())

    def finish(self, binary: bool, sha256: str = _SHA256) -> Script[Json]:
        """Send the rest and the digest, and return the receiver's verdict."""
        yield from self.send(len(_DATA), binary)
        self.send_message("file.complete", sha256=sha256)
        return (yield from self.expect("file.complete"))

    def expect(self, *types: str, **options: float) -> Script[Json]:
        """Wait for the next message of these types about this transfer, or for its cancel."""
        return self.probe.expect(*types, "file.cancel", transfer_id=self.id, **options)

    def send_message(self, type: str, **fields: object) -> None:
        """Send a message about this transfer."""
        self.probe.send(type, transfer_id=self.id, **fields)

    def take_ack(self, ack: Json) -> bool:
        """Take the credit in `ack`, and return whether it is an ack with our fields."""
        offset, credit = ack.get("offset"), ack.get("credit")
        if ack.get("type") != "file.ack" or not (is_count(offset) and is_count(credit)):
            return False
        if (allowed := ack["offset"] + ack["credit"]) > self.allowed:
            self.allowed = allowed
            self.probe.judge("file-credit", True, f"offset {offset}, credit {credit}")
        return True

    def _await_credit(self) -> Script[None]:
        while self.sent >= self.allowed:
            ack = yield from self.expect("file.ack")
            if not self.take_ack(ack):
                evidence = f"with the credit used up, {self.probe.describe(ack)}"
                if not (ack or self.probe.socket.closed):
                    self.probe.judge("file-credit", False, evidence)
                raise Skip(evidence)


def _describe_answer(probe: Probe, answer: Json) -> str:
    """Return the answer to an offer as evidence.

    An accept may hold a token under any name, so only its numbers are shown.
    """
    if answer.get("type") == "file.accept":
        answer = {name: value if is_count(value) else "..." for name, value in answer.items()}
        answer["type"] = "file.accept"
    return probe.describe(answer)


def _open(probe: Probe) -> Script[None]:
    require_cap((yield from open_session(probe)), CAP_FILES)


def _binary_works(probe: Probe) -> bool:
    """True if binary uploads work, and False if only text does. Skips if neither has worked."""
    passed = probe.target.findings.passed
    if not (passed("file-binary") or passed("file-text")):
        raise Skip("no upload was confirmed")
    return passed("file-binary")


def _confirmed(verdict: Json) -> bool:
    return verdict.get("type") == "file.complete"


def _whole_file(probe: Probe, form: str) -> Script[None]:
    yield from _open(probe)
    yield from (upload := _Upload(probe, 1)).start(form)
    verdict = yield from upload.finish(binary=form == "binary")
    evidence = f"stored as {probe.quote(verdict.get('name'))}"
    confirmed = _confirmed(verdict)
    probe.judge(f"file-{form}", confirmed, evidence if confirmed else probe.describe(verdict))


@scenario("file-offer", "file-binary")
def binary_upload(probe: Probe) -> Script[None]:
    """Send a file in binary frames."""
    return _whole_file(probe, "binary")


@scenario("file-text")
def text_upload(probe: Probe) -> Script[None]:
    """Send a file as base64."""
    return _whole_file(probe, "text")


@scenario("file-checksum", "file-mismatch", "file-gap")
def damaged_uploads(probe: Probe) -> Script[None]:
    """Claim a wrong digest, then leave a gap."""
    yield from _open(probe)
    binary = _binary_works(probe)
    yield from (upload := _Upload(probe, 1)).start("damaged")
    verdict = yield from upload.finish(binary, sha256="0" * 64)
    evidence = probe.describe(verdict)
    if probe.judge("file-checksum", not _confirmed(verdict), evidence):
        probe.judge("file-mismatch", verdict.get("reason") == "checksum_mismatch", evidence)
    else:
        probe.skip("file-mismatch", "the file was confirmed")
    yield from (upload := _Upload(probe, 3)).start("gap")
    upload.send_chunk(1, 2, binary)
    verdict = yield from upload.expect()
    probe.judge("file-gap", verdict.get("reason") == "flow_violation", probe.describe(verdict))
    upload.send_message("file.cancel", reason="cancelled")


@scenario("file-too-many")
def five_offers(probe: Probe) -> Script[None]:
    """Keep four transfers open and offer a fifth."""
    yield from _open(probe)
    uploads = [_Upload(probe, 2 * number + 1) for number in range(_AT_ONCE + 1)]
    for count, upload in enumerate(uploads):
        answer = yield from upload.offer(f"slot-{count}")
        if not upload.accepted(answer):
            break
    evidence = f"offer {count + 1}: {_describe_answer(probe, answer)}"
    too_many = answer.get("type") == "file.reject" and "too_many" in answer.values()
    if count == _AT_ONCE or too_many:
        probe.judge("file-too-many", count == _AT_ONCE and too_many, evidence)
    else:
        probe.skip("file-too-many", evidence)
    for upload in uploads[: count + 1]:  # Leave no partial behind.
        upload.send_message("file.cancel", reason="cancelled")


@scenario("file-credit", "file-token", "file-resume")
def cut_upload(probe: Probe) -> Script[None]:
    """Send half a file, and drop the connection."""
    yield from _open(probe)
    binary = _binary_works(probe)
    yield from (upload := _Upload(probe, 1)).start("resumed")
    has_token = isinstance(upload.token, str) and upload.token
    probe.judge("file-token", has_token, "it did" if has_token else "it did not")
    yield from upload.send(_HALF, binary)
    acked = False
    while not acked:
        ack = yield from upload.expect("file.ack", seconds=_ACK_WAIT)
        if not upload.take_ack(ack):
            break
        acked = ack["offset"] >= _HALF
    probe.skip("file-credit", "a tiny file needed no new credit")
    if not has_token:
        upload.send_message("file.cancel", reason="cancelled")
        raise Skip("found no token in file.accept")
    probe.target.notes["cut"] = upload.token, acked
    probe.cut = True


@scenario("file-resume")
def resumed_upload(probe: Probe) -> Script[None]:
    """Offer the file of `cut_upload` again, with its token."""
    if "cut" not in probe.target.notes:
        raise Skip("no upload was interrupted")
    token, acked = probe.target.notes["cut"]
    yield from _open(probe)
    for attempt in range(_RETRIES):
        yield from probe.wait_closed(0.25)  # The server needs a moment to notice the cut.
        answer = yield from (upload := _Upload(probe, 2 * attempt + 1)).offer("resumed", token)
        if answer.get("reason") != "busy":
            break
    if not upload.accepted(answer):
        raise Skip(f"the second offer was not accepted: {_describe_answer(probe, answer)}")
    if not 0 < (offset := upload.sent) <= _HALF:
        if acked or offset:
            probe.judge("file-resume", False, f"offset {offset} after {_HALF} bytes")
        upload.send_message("file.cancel", reason="cancelled")
        raise Skip("the server had acknowledged nothing, and began again")
    verdict = yield from upload.finish(_binary_works(probe))
    outcome = "confirmed" if _confirmed(verdict) else probe.describe(verdict)
    probe.judge("file-resume", _confirmed(verdict), f"from offset {offset}: {outcome}")
