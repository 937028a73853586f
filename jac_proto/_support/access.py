"""What a server tells its operator: who used it, for what, and how that ended."""

from collections.abc import Callable
from typing import Literal, Self, TypeAlias

import attrs

_LONGEST = 200


@attrs.define(weakref_slot=False)
class AccessRecord:
    """One turn, response, transfer or refusal. It holds no content, file name or key."""

    kind: Literal["turn", "response", "upload", "download", "refusal"]
    user: str | None
    """None for a refusal that came before a valid key."""
    outcome: str
    """`completed`, `incomplete`, `cancelled`, or the code or reason of what went wrong."""
    seconds: float = 0.0
    """From the request or the offer to its end."""
    model: str | None = None
    """The name that the client asked for, which is a peer's text."""
    input_tokens: int = 0
    output_tokens: int = 0
    size: int = 0
    """The bytes of a file that moved in this transfer."""

    @classmethod
    def of_model(
        cls,
        kind: Literal["turn", "response"],
        user: str,
        outcome: str,
        seconds: float,
        model: str | None,
        tokens: tuple[int, int],
    ) -> Self:
        """The record of a model's work. Peers chose its texts, so they are cut short."""
        return cls(kind, user, outcome[:_LONGEST], seconds, model and model[:_LONGEST], *tokens)


OnRecord: TypeAlias = Callable[[AccessRecord], object]
"""Takes each record as it is made. A machine calls it, so it must not raise or call that back."""
