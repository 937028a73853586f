"""Turns a client's wishes about reasoning into the settings in force."""

from jac_proto.model import DEPTHS
from jac_proto.wire.codec import Malformed
from jac_proto.wire.messages import Reasoning

_EXPOSURES = ("always", "on_done", "never")


def resolve(wanted: Reasoning) -> Reasoning:
    """All three fields, with defaults. A given depth wins over the effort. Raises Malformed."""
    expose, effort, depth = wanted.expose or "never", wanted.effort or "medium", wanted.depth
    if expose not in _EXPOSURES:
        raise Malformed(f"`reasoning.expose` must be one of {', '.join(_EXPOSURES)}")
    if effort not in DEPTHS:
        raise Malformed(f"`reasoning.effort` must be one of {', '.join(DEPTHS)}")
    if depth is None:
        return Reasoning(expose, effort, DEPTHS[effort])
    if depth not in range(9):
        raise Malformed("`reasoning.depth` must be from 0 to 8")
    return Reasoning(expose, min(DEPTHS, key=lambda name: abs(DEPTHS[name] - depth - 0.1)), depth)
