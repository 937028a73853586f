"""The records by which a server tells its operator who used it, for what, and how that ended."""

from collections.abc import Callable
from typing import Literal, Self, TypeAlias

import attrs

_LONGEST_TEXT = 200


@attrs.define(weakref_slot=False)
class AccessRecord:
    """The record of one turn, response, transfer or refusal.

    It holds no content, file name or key, so it is safe to log.
    """

    kind: Literal["turn", "response", "upload", "download", "refusal"]
    """What the record is about."""
    user: str | None
    """The user's name, or None for a refusal that came before a valid key."""
    outcome: str
    """`completed`, `incomplete`, `cancelled`, or the code or reason of what went wrong."""
    seconds: float = 0.0
    """The time from the request or the offer to its end."""
    model: str | None = None
    """The name of the model that the client asked for. The client chose this text."""
    input_tokens: int = 0
    """The input tokens that the model reported."""
    output_tokens: int = 0
    """The output tokens that the model reported."""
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
        """Return the record of a turn or response, with the texts that a peer chose cut short.

        Args:
            kind: Which of the two it was.
            user: The user's name.
            outcome: How it ended.
            seconds: How long it took.
            model: The name of the model that the client asked for.
            tokens: The counts of input and output tokens.
        """
        return cls(
            kind, user, outcome[:_LONGEST_TEXT], seconds, model and model[:_LONGEST_TEXT], *tokens
        )


OnRecord: TypeAlias = Callable[[AccessRecord], object]
"""A function that takes each `AccessRecord` as it is made.

A machine calls it in the middle of its work, so it must neither raise nor call that machine.
"""
