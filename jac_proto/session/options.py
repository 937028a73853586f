"""The settings that both roles of a session take.

Turns a client's wishes about reasoning into the settings in force.
"""

from collections.abc import Callable, Iterable
from typing import TypedDict

from jac_proto.limits import Limits
from jac_proto.model import DEPTHS
from jac_proto.session.recorder import Recorder
from jac_proto.transfer.jobs import Hash
from jac_proto.transfer.storage import Inbox
from jac_proto.transfer.window import Window
from jac_proto.wire.codec import FrameCodec, Malformed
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


class SessionOptions(TypedDict, total=False):
    """Keyword arguments for any session or connection."""

    limits: Limits
    caps: Iterable[str]
    """Capabilities of your own, to declare beside the built-in ones."""
    inbox: Inbox | None
    """Where incoming files go. Without one, every offer is rejected."""
    window: Window | None
    """The flow-control policy for incoming files. Adaptive by default."""
    frames: FrameCodec
    """The layout of binary `file.data`."""
    text_data: bool
    """Send `file.data` as base64 text. Both forms are always read."""
    new_hash: Callable[[], Hash]
    """Makes a SHA-256."""
    trace: Recorder | None
    """Records the session. A connection's trace starts at the upgrade."""
