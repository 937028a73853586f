"""Which scenarios a check runs, in what order, and for how long."""

from jac_proto._transport.http.credentials import bearer_headers
from jac_proto._transport.http.url import Url
from jac_proto.check import files, sessions, turns
from jac_proto.check.probe import Probe, Scenario, Target
from jac_proto.check.rules import Result
from jac_proto.errors import ConnectionLost

DURATION = 25.0

# Lanes run side by side. Each starts with the guide's rules, in case time runs out.
_LANES = (
    (sessions.late_declare, turns.hidden_thinking, turns.deferred_thinking),
    (sessions.ending, sessions.wrong_key, turns.two_turns, sessions.harmless_messages),
    (turns.tool_loop, sessions.slow_declare, turns.cancelled_turn),
    (
        files.binary_upload,
        files.text_upload,
        files.five_offers,
        files.cut_upload,
        files.resumed_upload,
        files.damaged_uploads,
        sessions.no_subprotocol,
        sessions.early_message,
        sessions.not_json,
    ),
)


class Check:
    """One run against the server at `url`. It decides everything but opens no connection.

    Connect and drive each probe that `start` returns, and call it again whenever one has
    finished. The run is over when none is left, by `deadline` at the latest.
    """

    def __init__(
        self,
        url: Url,
        now: float,
        *,
        api_key: str | None = None,
        allow_cleartext: bool = False,
        model: str | None = None,
    ) -> None:
        bearer_headers(url, api_key, allow_cleartext)
        self.url = url
        self.deadline = now + DURATION
        self._target = Target(url, api_key, model, self.deadline)
        self._first: Probe | None = None
        self._waiting: list[list[Scenario]] = [list(lane) for lane in _LANES]
        self._running: dict[int, Probe] = {}

    def start(self, now: float) -> list[Probe]:
        """The probes that want a connection now. At most four run at once."""
        if self._first is None:
            self._first = Probe(self._target, sessions.first_session, now)
            return [self._first]
        if not (self._first.finished and self._has_session()) or now >= self.deadline:
            return []
        started = []
        for number, lane in enumerate(self._waiting):
            while lane and (number not in self._running or self._running[number].finished):
                self._running[number] = probe = Probe(self._target, lane.pop(0), now)
                if not probe.finished:
                    started.append(probe)
        return started

    def results(self) -> list[Result]:
        """A verdict on each rule. Raises ConnectionLost if not even a WebSocket could be opened."""
        first = self._first
        if not (first and first.socket.opened):
            closed = first and first.socket.closed
            raise ConnectionLost(first.describe(None) if first and closed else "no answer came")
        why = "the check ran out of time" if self._has_session() else "no session could be opened"
        return self._target.findings.results(why)

    def _has_session(self) -> bool:
        return self._target.findings.passed("ready")
