"""Carries a history that is too large for one message, in `session.history` messages.

The history is written as lines of JSON: first its fields other than `items`, and then one line for
each item. That text is cut wherever a message is full, since even one item can be larger than a
message. The server reads each line as soon as it is whole, so the limits on JSON apply to each item
as they did when it was first sent, and an oversized history is refused before it has all arrived.
"""

from collections.abc import Mapping
from typing import Any

from jac_proto._support.budget import Hold
from jac_proto._support.jsontext import check_shape, dumps, loads
from jac_proto.limits import KIB, Limits
from jac_proto.model import ITEM_SIZE, Item, weigh
from jac_proto.session import history
from jac_proto.wire.codec import Malformed, encode
from jac_proto.wire.messages import HistoryPart

PART_SIZE = 64 * KIB
"""The most characters in a part. The server confirms each, so a slow link is seen to work."""

_LONGEST_ESCAPE = 6  # JSON takes up to this many characters for one.


def split_history(value: Mapping[str, Any], limits: Limits) -> list[bytes]:
    """Return the messages that carry a history. Raises LimitExceeded."""
    head = {name: field for name, field in value.items() if name != "items"}
    lines = [dumps(each) for each in (head, *value["items"])]
    for line in lines:
        check_shape(line, limits)
    text = b"\n".join(lines).decode()
    step = max(1, min(PART_SIZE, (limits.max_message_size - 64) // 4))
    return [
        encode(HistoryPart(text[start : start + step], start + step < len(text) or None))
        for start in range(0, len(text), step)
    ]


class HistoryAssembler:
    """Reads the parts on a server. `reservation` pays for them until the conversation does."""

    def __init__(self, limits: Limits, reservation: Hold | None) -> None:
        self._limits = limits
        self._reservation = reservation
        self._head: tuple[str | None] | None = None
        self._items: list[Item] = []
        self._items_size = 0
        self._pieces: list[str] = []  # These make up the line that is still arriving.
        self._pieces_size = 0

    def add(self, part: HistoryPart) -> tuple[list[Item], str | None] | None:
        """Take a part. After the last, return what `history.read` would.

        Raises Malformed or LimitExceeded.
        """
        *ends, rest = (part.text if part.more else part.text + "\n").split("\n")
        for end in ends:
            line, self._pieces, self._pieces_size = "".join([*self._pieces, end]), [], 0
            self._read_line(line)
        self._pieces.append(rest)
        self._pieces_size += weigh(rest) + ITEM_SIZE
        self._reserve()
        if part.more or not self._head:
            return None
        history.check_rounds(self._items, self._limits)
        return self._items, *self._head

    def release(self) -> None:
        """Give the reservation back."""
        if self._reservation:
            self._reservation.release()

    def _read_line(self, line: str) -> None:
        try:
            value = loads(line, self._limits)
        except ValueError as error:
            raise Malformed(f"the history is malformed: {error!s:.300}") from None
        if self._head:
            self._items.append(item := history.read_item(value))
            self._items_size += weigh(item)
        else:
            fields = value | {"items": []} if isinstance(value, dict) else value
            self._head = (history.read(fields, self._limits)[1],)

    def _reserve(self) -> None:
        least = self._items_size + self._pieces_size // _LONGEST_ESCAPE
        if least > self._limits.max_conversation_size:
            raise self._limits.exceeded("max_conversation_size")
        if self._reservation:
            self._reservation.resize(self._items_size + self._pieces_size)
