"""The names and numbers that appear on JAC's wire: its path, capabilities, reasons and codes."""

from enum import IntEnum

PATH = "/jac/v1/session"
SUBPROTOCOL = "jac.v1"
VERSION = "1.1"

CAP_FILES = "file.transfer"
CAP_CANCEL = "turn.cancel"
CAP_ATTACHMENTS = "tool.attachments"
CAP_HISTORY = "session.history"
CAP_INSTRUCTIONS = "session.instructions"
CAP_HISTORY_PARTS = "session.history.parts"
CAP_OPTIONS = "session.options"
CAP_COMPACT = "session.compact"
CAP_MESSAGE_ATTACHMENTS = "message.attachments"
CAP_IDS = "turn.ids"
SERVER_CAPS = (
    CAP_FILES,
    CAP_CANCEL,
    CAP_ATTACHMENTS,
    CAP_HISTORY,
    CAP_INSTRUCTIONS,
    CAP_HISTORY_PARTS,
    CAP_OPTIONS,
    CAP_COMPACT,
    CAP_MESSAGE_ATTACHMENTS,
    CAP_IDS,
)
CAP_RESUME = "session.resume"
"""Each side lists this one only if its application has asked for it."""
RESUMABLE_CAPS = (*SERVER_CAPS, CAP_RESUME)

DISCARDING_REASONS = frozenset(
    {"cancelled", "checksum_mismatch", "source_changed", "bad_partial", "flow_violation"}
)
"""The reasons in `file.cancel` after which the partial file and its resume token are deleted."""
RESTARTING_REASONS = frozenset({"checksum_mismatch", "source_changed", "bad_partial"})
"""The reasons after which a failed resume is tried once more, from the start of the file."""
DETACHED = "detached"
"""The reason for which a session with no connection has closed an upload. It is offered again."""
TEMPORARY_REASONS = frozenset({"too_many", "busy"})
"""The reasons in `file.reject` that are temporary, so that the sender offers the file again."""


class Code(IntEnum):
    """The codes of JAC's errors. The protocol fixes 4002 and 4302, and this library the rest."""

    DECLARED_TWICE = 4002
    """The client sent a second `session.declare`. This ends the session."""
    TOOL_LOOP_TOO_DEEP = 4302
    """The model wanted more than `max_tool_rounds` rounds of tools. This ends the turn."""
    MALFORMED = 4900
    """A message, a history or a binary frame could not be read. This ends the session."""
    NO_DECLARE = 4901
    """No `session.declare` came within `declare_timeout`. This ends the session."""
    OUT_OF_ORDER = 4902
    """A message came from the wrong role, or in the wrong state. This ends the session."""
    NOT_POSSIBLE = 4903
    """A request cannot be carried out, for example because it names an unknown attachment."""
    LIMIT = 4904
    """A limit was exceeded. The error's text names it."""
    TOOL_TIMEOUT = 4905
    """A tool's output did not come within `tool_timeout`. This ends the turn."""
    MODEL_FAILED = 4906
    """The model failed. This ends the turn."""
    NO_SESSION = 4907
    """The session that a client wants to resume is unknown. This ends the new connection."""
