"""The order of a session's and a turn's messages. Both roles follow these tables."""

from enum import Enum

from jac_proto.machine import Table


class SessionState(Enum):
    """Where a session stands."""

    NEW = "new"
    DECLARED = "declared"
    READY = "ready"
    CLOSED = "closed"


class TurnState(Enum):
    """Where the conversation stands."""

    IDLE = "idle"
    REPLYING = "replying"
    TOOLS = "tools"


NEW, DECLARED, READY, CLOSED = SessionState
IDLE, REPLYING, TOOLS = TurnState

SESSION = Table(
    "session",
    {
        (NEW, "session.declare"): DECLARED,
        (NEW, "close"): CLOSED,
        (DECLARED, "session.ready"): READY,
        (DECLARED, "close"): CLOSED,
        (READY, "turns and files"): READY,
        (READY, "close"): CLOSED,
    },
)

TURN = Table(
    "turn",
    {
        (IDLE, "user.message"): REPLYING,
        (REPLYING, "tool.call"): TOOLS,
        (REPLYING, "assistant.done"): IDLE,
        (REPLYING, "error"): IDLE,
        (TOOLS, "tool.call"): TOOLS,
        (TOOLS, "last tool.output"): REPLYING,
        (TOOLS, "assistant.done"): IDLE,
        (TOOLS, "error"): IDLE,
    },
)
