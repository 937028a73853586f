"""Charges a server session's memory to its user, and writes the session's access records."""

import re
from collections.abc import Collection, Sequence

from jac_proto._support.access import AccessRecord, OnRecord
from jac_proto._support.budget import Budget, Hold
from jac_proto.errors import LimitExceeded, ModelError
from jac_proto.limits import KIB
from jac_proto.model import Usage
from jac_proto.model.meter import Meter
from jac_proto.transfer.side import BLOCK
from jac_proto.transfer.transfer import Transfer
from jac_proto.wire.codes import Code

SMALL_ITEM_SIZE = 512
"""The bytes charged for a remembered upload, an unsent message, or this much header text."""

_FREE_ITEMS = 16  # The fixed charge for a connection already covers this many small items.
_UPLOAD_SIZE = 256 * KIB  # This covers an upload's threads and the least credit that it gets.
_DOWNLOAD_SIZE = _UPLOAD_SIZE + 2 * BLOCK  # A download also reads two blocks ahead.
_REASON = re.compile("[a-z_]{1,30}")


class Account:
    """One session's share of the server's budget, and its line to the access log.

    Without a `budget` everything fits, and without `on_record` nothing is recorded.
    """

    __slots__ = ("_activity", "_budget", "_model_names", "_on_record", "user")

    def __init__(
        self, budget: Budget | None, on_record: OnRecord | None, model_names: Sequence[str] = ()
    ) -> None:
        self._model_names = model_names
        self.user = ""
        self._budget = budget
        self._on_record = on_record
        self._activity: _Activity | None = None  # It is dropped when idle, to save memory.

    def new_reservation(self) -> Hold | None:
        """Return an empty reservation in the user's name, or None if there is no budget."""
        return Hold(self._budget, self.user) if self._budget else None

    def refused(self, outcome: str) -> None:
        """Record that a message, or the whole session, was refused."""
        if self._on_record:
            self._on_record(AccessRecord("refusal", self.user, outcome))

    def turn_ended(self, record: AccessRecord, meter: Meter, usage: Usage) -> None:
        """Complete and pass on the `record` of a turn that has ended."""
        if self._on_record:
            self._on_record(meter.fill(record, usage, self._model_names))

    def make_room(self, started: Collection[Transfer], sending: bool) -> None:
        """Reserve memory for one more transfer beside those `started`. Raises OverBudget."""
        activity = self._open_activity()
        if activity.reservation:
            size = _DOWNLOAD_SIZE if sending else _UPLOAD_SIZE
            activity.reservation.resize(activity.items_size + _cost(started) + size)

    def credit(self, wanted: int) -> int:
        """Reserve up to `wanted` bytes for the uploads' window, and return how many fit.

        A shortage makes uploads slower, and never fails them.
        """
        window = self._open_activity().window
        return window.stretch(wanted, window=True) if window else wanted

    def update(self, started: Collection[Transfer], small_items: int, now: float) -> None:
        """Bring the reservations up to date, and record the transfers that have ended.

        `started` are the running transfers, and `small_items` is how many the session keeps.
        """
        if not (self._activity or started or small_items > _FREE_ITEMS):
            return
        activity = self._open_activity()
        for transfer in started:
            activity.started_at.setdefault(transfer, now)
        ended, activity.ended = activity.ended, []
        for transfer in ended:
            self._record_transfer(transfer, now - activity.started_at.pop(transfer, now))
        self.charge(started, small_items)
        if activity.window and not started:
            activity.window.release()
        if not started and small_items <= _FREE_ITEMS:
            self._activity = None

    def charge(self, started: Collection[Transfer], small_items: int) -> None:
        """Do the part of `update` that needs no time, which is to reserve for what is kept."""
        activity = self._open_activity()
        if activity.reservation:
            activity.items_size = SMALL_ITEM_SIZE * max(0, small_items - _FREE_ITEMS)
            activity.reservation.force(activity.items_size + _cost(started))

    def on_end(self, transfer: Transfer) -> None:
        """Remember that a transfer has ended, so that `update`, which has the time, records it."""
        self._open_activity().ended.append(transfer)

    def _open_activity(self) -> "_Activity":
        self._activity = self._activity or _Activity(self.new_reservation(), self.new_reservation())
        return self._activity

    def _record_transfer(self, transfer: Transfer, seconds: float) -> None:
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
"""The account that all clients share. It charges nothing and records nothing."""


def outcome_of(code: Code, why: object) -> str:
    """Return an error's `outcome` for a record, in the words that the Responses server uses."""
    if isinstance(why, LimitExceeded):
        return why.limit
    if isinstance(why, ModelError):
        return str(why.code or "model_error")
    return code.name.lower()


class _Activity:
    """What an account needs only while it has transfers or many small items."""

    def __init__(self, reservation: Hold | None, window: Hold | None) -> None:
        self.reservation = reservation
        self.window = window
        self.items_size = 0
        self.started_at: dict[Transfer, float] = {}
        self.ended: list[Transfer] = []


def _cost(started: Collection[Transfer]) -> int:
    return sum([_DOWNLOAD_SIZE if transfer.sending else _UPLOAD_SIZE for transfer in started])
