"""Decides which scenarios a check runs, in what order, and for how long.

One session goes first, alone. If the server gives none, there is no point in trying the rest.
"""

from jac_proto._transport.http.credentials import bearer_headers
from jac_proto._transport.http.url import Url
from jac_proto.check import files, sessions, turns
from jac_proto.check.probe import Probe, Scenario, Target
from jac_proto.check.rules import Result
from jac_proto.errors import ConnectionLost

DURATION = 25.0
"""The seconds after which a check skips the rules that it has not reached."""

# These sequences run side by side, each on one connection at a time. Each starts with the guide's
# rules, in case time runs out.
_SEQUENCES = (
    (sessions.late_declare, turns.hidden_thinking, turns.deferred_thinking),
    (sessions.ending, sessions.wrong_key, turns.two_turns, sessions.harmless_messages),
    (
        turns.tool_loop,
        sessions.slow_declare,
        turns.cancelled_turn,
        sessions.cut_session,
        sessions.resumed_session,
    ),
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
    """One run of the conformance check. It decides everything, but opens no connection.

    Connect and drive each probe that `start` returns, and call `start` again whenever one has
    finished. The run is over when none is left, and then `results` has the verdicts. It runs six
    short turns, and leaves three tiny files on the server.

    Args:
        url: The server, as `parse_url` gives it.
        now: The current time.
        api_key: The bearer key.
        allow_cleartext: Send the key without TLS to a host that is not loopback.
        model: The name of the model to declare.

    Raises:
        LocalProtocolError: The key is not valid in a header, or would be sent in the clear.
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
        # This raises now if the key may not be sent, before any probe has started.
        bearer_headers(url, api_key, allow_cleartext)
        self.url = url
        """The server to connect each probe to."""
        self.deadline = now + DURATION
        """The time at which every probe gives up."""
        self._target = Target(url, api_key, model, self.deadline)
        self._first: Probe | None = None
        self._waiting: list[list[Scenario]] = [list(sequence) for sequence in _SEQUENCES]
        self._running: dict[int, Probe] = {}

    def start(self, now: float) -> list[Probe]:
        """Return the probes that want a connection now. At most four run at once."""
        if self._first is None:
            self._first = Probe(self._target, sessions.first_session, now)
            return [self._first]
        if not (self._first.finished and self._has_session()) or now >= self.deadline:
            return []
        started = []
        for number, sequence in enumerate(self._waiting):
            while sequence and (number not in self._running or self._running[number].finished):
                self._running[number] = probe = Probe(self._target, sequence.pop(0), now)
                if not probe.finished:
                    started.append(probe)
        return started

    def results(self) -> list[Result]:
        """Return a verdict on each of the `RULES`, in their order.

        Raises:
            ConnectionLost: Not even a WebSocket could be opened, as with a wrong key.
        """
        first = self._first
        if not (first and first.socket.opened):
            closed = first and first.socket.closed
            raise ConnectionLost(first.describe(None) if first and closed else "no answer came")
        why = "the check ran out of time" if self._has_session() else "no session could be opened"
        return self._target.findings.results(why)

    def _has_session(self) -> bool:
        return self._target.findings.passed("ready")
