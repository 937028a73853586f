"""Where a session stands, and the form of the rules that move it."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal, NamedTuple

from jac_proto.wire.codes import Code


class State(StrEnum):
    """Both roles go through the same states, moved by the messages that they send and receive."""

    NEW = "new"
    DECLARED = "declared"
    IDLE = "idle"
    TURN = "turn"
    CLOSED = "closed"


NEW, DECLARED, IDLE, TURN, CLOSED = State

READY = {IDLE: IDLE, TURN: TURN}
"""The moves of a message that may come once the session is ready, and changes no state."""
ALWAYS = {NEW: NEW, DECLARED: DECLARED, **READY}


class Row(NamedTuple):
    """One row of the dispatch table."""

    name: str
    sender: Literal["client", "server", "both"]
    moves: Mapping[State, State]
    """Each state in which the message is allowed, and the state that follows it."""
    handler: str
    """The part of the receiving session that acts on it, and that part's method."""
    otherwise: Code = Code.OUT_OF_ORDER
    """The error that ends the session if it comes in any other state."""
