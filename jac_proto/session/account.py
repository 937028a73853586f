"""A session's dealings with its server: what it takes of the budget, and what it records."""

import re
from collections.abc import Collection

from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import Budget, Hold
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import KIB
from jac_proto.model import Usage
from jac_proto.transfer.side import BLOCK
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import Code

_UPLOAD = 256 * KIB  # Its threads, and the least credit that it gets.
_DOWNLOAD = _UPLOAD + 2 * BLOCK  # It reads ahead.
SMALL_THING = 512  # A remembered upload, a message that waits to be sent, or some headers.
_REASON = re.compile("[a-z_]{1,30}")
_FEW = 16  # So many of those are part of what a connection counts for.


class Account:
    """Charges one user, and reports on that user. Without a budget everything fits."""

    __slots__ = ("_budget", "_on_record", "_work", "user")

    def __init__(self, budget: Budget | None, on_record: OnRecord | None) -> None:
        self.user = ""
        self._budget = budget
        self._on_record = on_record
        self._work: _Work | None = None  # An idle session should be small.

    def hold(self) -> Hold | None:
        """A new part of the user's share."""
        return Hold(self._budget, self.user) if self._budget else None

    def refused(self, outcome: str) -> None:
        """Record that a message, or the session, was turned down."""
        if self._on_record:
            self._on_record(AccessRecord("refusal", self.user, outcome))

    def turn_ended(self, outcome: str, seconds: float, model: str | None, usage: Usage) -> None:
        """Record a turn."""
        if self._on_record:
            tokens = usage.input_tokens, usage.output_tokens
            self._on_record(
                AccessRecord.of_model("turn", self.user, outcome, seconds, model, tokens)
            )

    def make_room(self, started: Collection[Transfer], sending: bool) -> None:
        """Pay for one more transfer. Raises OverBudget."""
        work = self._at_work()
        if work.hold:
            work.hold.resize(work.kept + _cost(started) + (_DOWNLOAD if sending else _UPLOAD))

    def credit(self, wanted: int) -> int:
        """How much of `wanted` the session's uploads may have on the way. It slows them at most."""
        window = self._at_work().window
        return window.stretch(wanted, window=True) if window else wanted

    def settle(self, started: Collection[Transfer], things: int, now: float) -> None:
        """Count the transfers that run and the small `things` that are kept. Record what ended."""
        if not (self._work or started or things > _FEW):
            return
        work = self._at_work()
        for transfer in started:
            work.since.setdefault(transfer, now)
        ended, work.ended = work.ended, []
        for transfer in ended:
            self._transfer_ended(transfer, now - work.since.pop(transfer, now))
        if work.hold and work.window:
            work.kept = SMALL_THING * max(0, things - _FEW)
            work.hold.force(work.kept + _cost(started))
            if not started:
                work.window.release()
        if not started and things <= _FEW:
            self._work = None

    def on_end(self, transfer: Transfer) -> None:
        """A transfer has ended. `settle`, which knows the time, records it."""
        self._at_work().ended.append(transfer)

    def _at_work(self) -> "_Work":
        self._work = self._work or _Work(self.hold(), self.hold())
        return self._work

    def _transfer_ended(self, transfer: Transfer, seconds: float) -> None:
        if self._on_record:
            outcome = transfer.error.reason if transfer.error else "completed"
            if not _REASON.fullmatch(outcome):
                outcome = "failed"  # A peer may give any text as its reason.
            size = (transfer.size if transfer.file else transfer.offset) - transfer.resumed_at
            record = AccessRecord("upload", self.user, outcome, seconds, size=size)
            if transfer.sending:
                record.kind = "download"
            self._on_record(record)


NO_ACCOUNT = Account(None, None)
"""A client's. Only `refused` is ever called on it, and does nothing."""


def outcome_of(code: Code, why: object) -> str:
    """The word for an error in a record, which is the same as over Responses where both have it."""
    if isinstance(why, LimitExceeded):
        return why.limit
    if isinstance(why, ModelError):
        return str(why.code or "model_error")
    return code.name.lower()


class _Work:
    def __init__(self, hold: Hold | None, window: Hold | None) -> None:
        self.hold = hold
        self.window = window
        self.kept = 0
        self.since: dict[Transfer, float] = {}
        self.ended: list[Transfer] = []


def _cost(started: Collection[Transfer]) -> int:
    return sum([_DOWNLOAD if transfer.sending else _UPLOAD for transfer in started])
