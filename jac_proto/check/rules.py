"""The rules that a check tests, and the evidence that a run has found for each."""

from typing import Literal, TypeAlias

import attrs

from jac_proto._transport.http.errors import one_line
from jac_proto.wire.codes import Code

Verdict: TypeAlias = Literal["pass", "fail", "skip"]

_STRONGEST_FIRST: tuple[Verdict, ...] = ("fail", "pass", "skip")


@attrs.frozen
class Rule:
    """Something that a JAC server should do."""

    source: Literal["guide", "ours"]
    """`guide` for a rule of the JAC guide, or `ours` for our choice where it is silent."""
    name: str
    """A short name, such as `declare-twice`."""
    text: str
    """The rule in words."""
    code: int | None = None
    """The JAC error code that the rule expects, if it expects one."""


@attrs.frozen
class Result:
    """The verdict on one rule."""

    rule: Rule
    """The rule that was tested."""
    verdict: Verdict
    """`pass` or `fail`, or `skip` if the rule could not be tested."""
    evidence: str
    """What was seen, as one short printable line with no key or token in it."""

    @property
    def fails_server(self) -> bool:
        """True if a rule of the guide is broken. A server is free to differ from our choices."""
        return self.verdict == "fail" and self.rule.source == "guide"


RULES = (
    Rule("guide", "subprotocol", "The upgrade selects jac.v1"),
    Rule("guide", "key", "A wrong key gets no session"),
    Rule("guide", "json", "Each text message is a JSON object with a type"),
    Rule("guide", "ready", "A declare gets session.ready"),
    Rule("guide", "ready-fields", "session.ready has accepted_tools and server_caps"),
    Rule("guide", "effort", "The four efforts mean depth 0, 2, 5 and 8"),
    Rule("guide", "declare-in-time", "A declare within 5 seconds is accepted"),
    Rule("guide", "declare-late", "A declare after 5 seconds is not"),
    Rule("guide", "declare-twice", "A second declare gets an error and a close", 4002),
    Rule("guide", "chunks", "The answer comes in chunks, each with seq and delta"),
    Rule("guide", "done", "A turn ends in assistant.done with its usage"),
    Rule("guide", "expose-always", "With expose always, thinking is streamed"),
    Rule("guide", "expose-on-done", "With expose on_done, thinking follows the answer"),
    Rule("guide", "expose-never", "With expose never, no thinking is sent"),
    Rule("guide", "thinking-tokens", "Thinking is counted in thinking_tokens"),
    Rule("guide", "tool-call", "tool.call has call_id, name and an arguments object"),
    Rule("guide", "tool-output", "The same turn goes on after tool.output"),
    Rule("guide", "tool-depth", "A tool loop is stopped after 8 rounds", 4302),
    Rule("guide", "end", "A WebSocket Close follows session.end"),
    Rule("guide", "file-credit", "file.ack renews the sender's credit"),
    Rule("guide", "file-checksum", "A file with a wrong SHA-256 is not confirmed"),
    Rule("guide", "file-resume", "meta.resume.token resumes after a reconnect"),
    Rule("guide", "file-too-many", "A fifth transfer at once is rejected with too_many"),
    Rule("ours", "key-status", "A wrong key gets HTTP 401"),
    Rule("ours", "subprotocol-status", "An upgrade without jac.v1 gets HTTP 400"),
    Rule("ours", "readable", "Our client can decode every message"),
    Rule("ours", "ready-shape", "session.ready has tool names and reasoning.depth"),
    Rule("ours", "no-declare", "A missing declare gets an error", Code.NO_DECLARE),
    Rule("ours", "order", "A message before the declare gets an error", Code.OUT_OF_ORDER),
    Rule("ours", "malformed", "Text that is not JSON gets an error", Code.MALFORMED),
    Rule("ours", "close-code", "A fatal error's code is also the close code"),
    Rule("ours", "unknown-type", "An unknown message type is ignored"),
    Rule("ours", "tool-update", "tool.update with add and remove gets no error"),
    Rule("ours", "unknown-call", "An output for no call gets an error", Code.NOT_POSSIBLE),
    Rule("ours", "seq", "seq counts from 1 in each turn"),
    Rule("ours", "total-tokens", "total_tokens sums the session's input and output"),
    Rule("ours", "cancel", "turn.cancel is answered by assistant.done"),
    Rule("ours", "session-resume", "session.resume brings what a cut connection missed"),
    Rule("ours", "file-offer", "An offer gets file.accept with transfer_id and credit"),
    Rule("ours", "file-binary", "A file in our binary frames is confirmed"),
    Rule("ours", "file-text", "A file in base64 file.data is confirmed"),
    Rule("ours", "file-mismatch", "A wrong SHA-256 is cancelled with checksum_mismatch"),
    Rule("ours", "file-gap", "A gap in the data is cancelled with flow_violation"),
    Rule("ours", "file-token", "file.accept carries meta.resume.token"),
)
"""Every rule that a check tests, with the guide's first."""


class Findings:
    """The evidence from all connections. For each rule a fail beats a pass, and a pass a skip."""

    def __init__(self) -> None:
        self._evidence: dict[str, dict[Verdict, str]] = {rule.name: {} for rule in RULES}

    def judge(self, name: str, holds: object, evidence: str, *, add: bool = False) -> bool:
        """Record a pass if `holds` is true and otherwise a fail, and return which.

        The first evidence for that verdict is kept. With `add`, this evidence is appended to it.
        """
        known = self._evidence[name]
        verdict: Verdict = "pass" if holds else "fail"
        earlier = known.setdefault(verdict, evidence)
        if add and evidence not in earlier:
            known[verdict] = f"{earlier}, {evidence}"
        return bool(holds)

    def skip(self, name: str, why: str) -> None:
        """Record why a rule could not be tested."""
        self._evidence[name].setdefault("skip", why)

    def passed(self, name: str) -> bool:
        """True if the rule has been tested and has held so far."""
        return "pass" in self._evidence[name] and "fail" not in self._evidence[name]

    def results(self, otherwise: str) -> list[Result]:
        """Return a result for each rule. `otherwise` is the reason to skip those not reached."""
        results = []
        for rule in RULES:
            known = self._evidence[rule.name] or {"skip": otherwise}
            verdict = min(known, key=_STRONGEST_FIRST.index)
            results.append(Result(rule, verdict, one_line(known[verdict])))
        return results
