"""One connection of a check: a WebSocket, and a script that says what to send and expect.

A script is a generator that reads like blocking code. Wherever it has to wait, it yields the time
at which it gives up, and the probe resumes it at each input and at that time. It sends and reads
raw JSON and uses no session, since it has to break rules and see them broken.

Evidence is meant to be shared, so whatever it quotes of the server goes through `quote` or
`describe`, which remove the key and resume tokens.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

import attrs

from jac_proto._support.jsontext import as_text, dumps, loads
from jac_proto._support.machine import earliest
from jac_proto._support.redaction import Redactor
from jac_proto._transport.http.credentials import bearer_headers
from jac_proto._transport.http.url import Url
from jac_proto._transport.websocket import ClientWebSocket
from jac_proto.check.rules import Findings
from jac_proto.errors import JacError, LimitExceeded
from jac_proto.limits import MIB, Limits
from jac_proto.wire.codec import Malformed, decode
from jac_proto.wire.codes import PATH, SUBPROTOCOL

T = TypeVar("T")
Json: TypeAlias = dict[str, Any]
Script: TypeAlias = Generator[float, None, T]
"""A generator that yields the time until which it waits. Any input resumes it earlier."""

LIMITS = Limits(max_message_size=MIB, max_json_items=10_000, connect_timeout=8, close_timeout=1)
PATIENCE = 3.0
"""The seconds to wait for an answer that needs no model."""
_MOST_BYTES = MIB  # This is far more than any honest server sends in answer to one script.
_LONGEST_QUOTE = 120
_WRONG_KEY = "jac-proto-check-wrong-key"


class Skip(Exception):
    """Ends a script. Its text says why the scenario's remaining rules were not tested."""


@attrs.frozen
class Scenario:
    """A script, the rules that it tests, and how its connection asks for the upgrade."""

    script: Callable[[Probe], Script[None]]
    rules: tuple[str, ...]
    wrong_key: bool = False
    subprotocol: str | None = SUBPROTOCOL


def scenario(*rules: str, **upgrade: Any) -> Callable[[Callable[[Probe], Script[None]]], Scenario]:
    """Return a decorator that makes a script the scenario which tests `rules`."""
    return lambda script: Scenario(script, rules, **upgrade)


@attrs.define
class Target:
    """What all the probes of one run share."""

    url: Url
    api_key: str | None = attrs.field(repr=False)
    model: str | None
    deadline: float
    findings: Findings = attrs.Factory(Findings)
    tokens: deque[str] = attrs.field(factory=lambda: deque(maxlen=32), repr=False)
    """The resume tokens seen so far. A server may quote them, and a report must not."""
    notes: dict[str, Any] = attrs.field(factory=dict, repr=False)
    """What a scenario leaves for a later one."""


class Probe:
    """The state machine of one connection of a check. `Check.start` makes it.

    Open a new connection for it, or call `connect_failed`. Drive it with `receive_data`,
    `receive_eof`, `handle_timer`, `data_to_send` and `next_deadline`, and close the connection once
    it is `finished`. Its other members are for the check's own scripts.
    """

    def __init__(self, target: Target, scenario: Scenario, now: float) -> None:
        self.target = target
        self.judge = target.findings.judge
        self.skip = target.findings.skip
        self.now = now
        self.finished = False
        """True once the script has ended. Send what `data_to_send` still has, and then close."""
        self.declared = False
        self.cut = False
        """A script sets this to drop the connection without a closing handshake."""
        key = _WRONG_KEY if scenario.wrong_key else target.api_key
        self.socket = ClientWebSocket(
            target.url,
            now,
            target=target.url.target(PATH),
            subprotocol=scenario.subprotocol,
            # `Check` has already refused a key that may not go in the clear.
            headers=bearer_headers(target.url, key, allow_cleartext=True),
            limits=LIMITS,
        )
        self._unreachable: JacError | None = None
        self._messages: deque[Json] = deque()
        self._received = 0
        self._waited = 0.0
        self._script = self._run_scenario(scenario)
        self._step(now)

    # For the caller

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take `data`, which came from the server at `now`. Bad input never raises."""
        if self.finished:
            return
        self._received += len(data)
        if self._received <= _MOST_BYTES:
            for message in self.socket.receive_data(data, now):
                if isinstance(message, str):
                    self._read(message)
        self._step(now)

    def receive_eof(self, now: float) -> None:
        """Take the news that the connection has ended at `now`."""
        # Once the script has ended, it is the caller who hangs up, and that is no evidence.
        if not self.finished:
            self.socket.receive_eof(now)
            self._step(now)

    def connect_failed(self, error: JacError, now: float) -> None:
        """Take the `error` with which opening the connection has failed at `now`."""
        self._unreachable = error
        self.receive_eof(now)

    def handle_timer(self, now: float) -> None:
        """Act on the deadlines up to `now`. An early or repeated call is harmless."""
        self.socket.handle_timer(now)
        self._step(now)

    def data_to_send(self, max_bytes: int = MIB) -> bytes | bytearray:
        """Return the next bytes for the server, up to about `max_bytes` of them."""
        return self.socket.data_to_send(max_bytes)

    def next_deadline(self) -> float | None:
        """Return the time at which `handle_timer` is next needed, or None."""
        return None if self.finished else earliest(self._wake_at, self.socket.next_deadline())

    # For scripts

    def send(self, type: str, **fields: Any) -> None:
        """Send a message of this `type` with these `fields`."""
        self.send_text(dumps({"type": type, **fields}))

    def send_text(self, text: bytes) -> None:
        """Send `text` as it is, or skip the scenario if the connection has closed."""
        if self.socket.closed:
            raise Skip(self.describe(None))
        self.socket.send_texts([text])

    def wait(self, ready: Callable[[], object], seconds: float) -> Script[None]:
        """Wait until `ready()` is true, the connection closes, or `seconds` pass."""
        self._waited, until = seconds, self.now + seconds
        while not (ready() or self.socket.closed or self.now >= until):
            if self._received > _MOST_BYTES:
                raise Skip("the server sent more than 1 MiB")
            if self.now >= self.target.deadline:
                raise Skip("the check ran out of time")
            yield min(until, self.target.deadline)

    def wait_closed(self, seconds: float = PATIENCE) -> Script[bool]:
        """Wait up to `seconds` for the connection to end, and return whether it has."""
        yield from self.wait(lambda: False, seconds)
        return self.socket.closed

    def upgrade(self) -> Script[None]:
        """Wait for the upgrade, and skip the scenario if it is refused."""
        yield from self.wait_upgrade()
        if not self.socket.opened:
            raise Skip(self.describe(None))

    def wait_upgrade(self) -> Script[None]:
        """Wait for the upgrade or its refusal."""
        yield from self.wait(lambda: self.socket.opened, 2 * LIMITS.head_timeout)

    def expect(self, *types: str, seconds: float = PATIENCE, **match: Any) -> Script[Json]:
        """Wait for a message and return it, or return an empty dict if none comes.

        An `error` is always returned. Any other message that does not fit is dropped.

        Args:
            *types: The types to wait for.
            seconds: The longest time to wait.
            **match: The values that the message's fields must have.
        """

        def arrived() -> bool:
            while self._messages:
                message = self._messages[0]
                fits = all(message.get(name) == value for name, value in match.items())
                if message["type"] == "error" or (message["type"] in types and fits):
                    return True
                self._messages.popleft()
            return False

        yield from self.wait(arrived, seconds)
        return self._messages.popleft() if self._messages else {}

    def describe(self, message: Json | None) -> str:
        """Return `message` as evidence. If there is none, say what happened in its place."""
        if message and message["type"] == "error" and "code" in message:
            return f"error {self.quote(message['code'])}: {self.quote(message.get('message'))}"
        if message:
            fields = {name: value for name, value in message.items() if name != "type"}
            return f"{self.quote(message['type'])} {self.quote(fields)}"
        if not self.socket.closed:
            return f"nothing came in {self._waited:g} s"
        if self.socket.peer_close_code is not None:
            return f"closed with code {self.socket.peer_close_code}"
        return self._redact(str(self._unreachable or self.socket.cause))

    def quote(self, value: Any) -> str:
        """Return a server's `value` as short text with no secret in it."""
        text = self._redact(as_text(value))
        return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."

    def _redact(self, text: str) -> str:
        redactor = Redactor()
        for secret in (self.target.api_key, *self.target.tokens):
            redactor.add(secret)
        return redactor.hide(text, "[secret]")

    def _read(self, text: str) -> None:
        try:
            message = loads(text, LIMITS)
        except ValueError:
            message = None
        except LimitExceeded:
            return
        if not isinstance(dig(message, "type"), str):
            # The text is not quoted, because a token could not be found in it and removed.
            self.judge("json", False, f"a message of {len(text)} characters is not")
            return
        self.judge("json", True, "all were")
        for token in (dig(message, "meta", "resume", "token"), message.get("resume_token")):
            if isinstance(token, str) and token:
                self.target.tokens.append(token)
        try:
            decode(text, LIMITS)
        except (Malformed, LimitExceeded) as error:
            self.judge("readable", False, self.quote(str(error)))
        self.judge("readable", True, "all were decoded")
        self._messages.append(message)

    def _step(self, now: float) -> None:
        self.now = now
        self._wake_at = next(self._script, None)
        self.finished = self._wake_at is None

    def _run_scenario(self, scenario: Scenario) -> Script[None]:
        """Run the script, and then close the session properly."""
        try:
            yield from scenario.script(self)
        except Skip as why:
            for name in scenario.rules:
                self.skip(name, str(why))
        if self.socket.opened and not (self.cut or self.socket.closed):
            if self.declared:
                self.send("session.end")
            self.socket.close(1000, "", self.now)
            with contextlib.suppress(Skip):
                yield from self.wait_closed()


def dig(value: Any, *path: str) -> Any:
    """Return the value at `path` in nested objects, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def search(value: Any, *names: str) -> Any:
    """Return the first count with one of these names, at any depth.

    The guide names some counts without saying where in a message they stand.
    """
    for name, inner in value.items() if isinstance(value, dict) else ():
        found = inner if name in names and is_count(inner) else search(inner, *names)
        if found is not None:
            return found
    return None


def is_count(value: Any) -> bool:
    """True if `value` is a whole number that could count something."""
    return type(value) is int and 0 <= value < 2**63


def is_error(message: Json, code: int) -> bool:
    """True if `message` is an `error` with this code, as a number or a string."""
    codes = (message.get("code"), dig(message, "error", "code"))
    return message.get("type") == "error" and (code in codes or str(int(code)) in codes)
