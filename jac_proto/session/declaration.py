"""What a client declares: at the start, and again whenever it has to restore its session."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attrs

from jac_proto._support.jsontext import check_shape
from jac_proto.errors import LimitExceeded, LocalProtocolError
from jac_proto.limits import Limits
from jac_proto.session.history_parts import PART_SIZE, split_history
from jac_proto.wire.codec import encode, encode_checked
from jac_proto.wire.codes import (
    CAP_HISTORY,
    CAP_HISTORY_PARTS,
    CAP_INSTRUCTIONS,
    CAP_OPTIONS,
    CAP_RESUME,
)
from jac_proto.wire.messages import SessionDeclare, SessionReady, ToolUpdate, has_cap

_WHAT = {
    CAP_HISTORY: "history",
    CAP_HISTORY_PARTS: "history in parts, as it is too large for one message",
    CAP_INSTRUCTIONS: "instructions",
    CAP_OPTIONS: "options",
}


class Declaration:
    """A client's `declare`, without its history, and with its tools as they are now."""

    __slots__ = ("_limits", "_needs", "declare")

    def __init__(self, declare: SessionDeclare, limits: Limits) -> None:
        self.declare = declare
        self._limits = limits
        # A server that lacks one of these capabilities would silently ignore part of the declare.
        self._needs: tuple[str, ...] = ()

    @property
    def asks_to_resume(self) -> bool:
        """Whether the client wants a session that can be resumed."""
        return has_cap(self.declare.client_caps or [], CAP_RESUME)

    @property
    def has_parts(self) -> bool:
        """Whether the history went in parts. The server's acks then show that it is arriving."""
        return CAP_HISTORY_PARTS in self._needs

    def update_tools(self, update: ToolUpdate) -> None:
        """Follow an update as the server will. It refuses one that removes an unknown tool."""
        tools = {entry.spec.name: entry for entry in self.declare.tools if entry.spec}
        if tools.keys() >= set(update.remove):
            tools = {name: entry for name, entry in tools.items() if name not in update.remove}
            tools |= {entry.spec.name: entry for entry in update.add if entry.spec}
            if len(tools) <= self._limits.max_tools:
                self.declare = attrs.evolve(self.declare, tools=tuple(tools.values()))

    def messages(self, history: Mapping[str, Any] | None, takes_parts: bool = False) -> list[bytes]:
        """Return the messages that open a session with this `history`.

        A server waits only `declare_timeout` for the first of them. So if it is known that the
        server `takes_parts`, a long history goes in parts even though one message could hold it.
        Raises LocalProtocolError if a server would refuse them.
        """
        declare, limits = self.declare, self._limits
        ours = declare.environment, declare.options
        needs = [CAP_INSTRUCTIONS] if declare.instructions else []
        needs += [CAP_OPTIONS] if declare.options else []
        alone = encode_checked(declare, ours, limits)
        if not (history and history["items"]):
            self._needs = tuple(needs)
            return [alone]
        # All but the history has just been checked, and we wrote that, so it only has to fit.
        whole = encode(attrs.evolve(declare, history=dict(history)))
        if len(whole) <= limits.max_message_size and (not takes_parts or len(whole) <= PART_SIZE):
            with suppress(LimitExceeded):
                check_shape(whole, limits)
                self._needs = (CAP_HISTORY, *needs)
                return [whole]
        self._needs = (CAP_HISTORY_PARTS, *needs)
        first = encode_checked(attrs.evolve(declare, history_follows=True), ours, limits)
        try:
            return [first, *split_history(history, limits)]
        except LimitExceeded as error:
            raise LocalProtocolError(f"the history is too large: {error}") from None

    def accepted(self, ready: SessionReady) -> SessionReady:
        """Return the server's answer. Raises LocalProtocolError if it lacks what we need."""
        if lacking := [cap for cap in self._needs if not has_cap(ready.server_caps, cap)]:
            what, caps = " or ".join(map(_WHAT.__getitem__, lacking)), " or ".join(lacking)
            raise LocalProtocolError(f"the server cannot take the {what}: it does not list {caps}")
        # Some servers only count the tools that they accept. A full count tells us their names.
        offered = tuple([entry.spec.name for entry in self.declare.tools if entry.spec])
        if not ready.accepted_tools and 0 < len(offered) == ready.accepted_count:
            raw, ready = ready.raw, attrs.evolve(ready, accepted_tools=offered)
            object.__setattr__(ready, "_raw", raw)
        return ready
