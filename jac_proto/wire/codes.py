"""Names and numbers that appear on the wire."""

from enum import IntEnum

PATH = "/jac/v1/session"
SUBPROTOCOL = "jac.v1"
VERSION = "1.1"

CAP_FILES = "file.transfer"
CAP_CANCEL = "turn.cancel"
CAP_ATTACHMENTS = "tool.attachments"
CAP_HISTORY = "session.history"
CAP_INSTRUCTIONS = "session.instructions"
SERVER_CAPS = (CAP_FILES, CAP_CANCEL, CAP_ATTACHMENTS, CAP_HISTORY, CAP_INSTRUCTIONS)

DISCARDING_REASONS = frozenset(
    {"cancelled", "checksum_mismatch", "source_changed", "bad_partial", "flow_violation"}
)
"""Reasons in `file.cancel` that delete the partial and the token. All others keep them."""
RESTARTING_REASONS = frozenset({"checksum_mismatch", "source_changed", "bad_partial"})
"""Reasons after which a resumed attempt is tried once more, from zero."""
PASSING_REASONS = frozenset({"too_many", "busy"})
"""Reasons in `file.reject` after which the file is offered again."""


class Code(IntEnum):
    """Error codes. The guide fixes 4002 and 4302; the 49xx codes are ours."""

    DECLARED_TWICE = 4002
    TOOL_LOOP_TOO_DEEP = 4302
    MALFORMED = 4900
    NO_DECLARE = 4901
    OUT_OF_ORDER = 4902
    NOT_POSSIBLE = 4903
    LIMIT = 4904
    TOOL_TIMEOUT = 4905
    MODEL_FAILED = 4906
