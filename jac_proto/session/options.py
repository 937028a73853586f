"""The settings that both roles of a session share: keyword options, and the model's."""

from collections.abc import Callable, Iterable
from typing import TypedDict

from jac_proto.limits import Limits
from jac_proto.model import DEPTHS
from jac_proto.model.request import NOT_OPTIONS
from jac_proto.session.recorder import Recorder
from jac_proto.transfer.jobs import Hash
from jac_proto.transfer.storage import Inbox
from jac_proto.transfer.window import Window
from jac_proto.wire.codec import FrameCodec, Malformed
from jac_proto.wire.messages import Reasoning

_EXPOSURES = ("always", "on_done", "never")


class SessionOptions(TypedDict, total=False):
    """The keyword arguments that every session and connection takes."""

    limits: Limits
    """The sizes and timeouts. The default is `Limits()`."""
    caps: Iterable[str]
    """Capabilities of your own, which are declared beside the built-in ones."""
    inbox: Inbox | None
    """A plain function from an `Offer` to a `Sink`. Without one, every offer is refused."""
    window: Window | None
    """The flow-control policy for incoming files. The default is `AdaptiveWindow()`.

    A policy has state, so give each session its own.
    """
    frames: FrameCodec
    """The layout of binary file data. The default is `FrameCodec()`."""
    text_data: bool
    """Whether to send file data as base64 text and not as binary. Both forms are always read."""
    new_hash: Callable[[], Hash]
    """Makes the SHA-256 object for each transfer. The default is `hashlib.sha256`."""
    trace: Recorder | None
    """Records the session. A connection's trace starts after the WebSocket upgrade."""


def option_fault(options: Iterable[object]) -> str | None:
    """Return why these names cannot be a model's `options`, or None if they can.

    `store` is an option although a Responses server acts on it, since it binds the model too.
    """
    for name in options:
        if not isinstance(name, str) or (name in NOT_OPTIONS and name != "store"):
            return f"{name!r:.100} cannot be among the `options`"
    return None


def resolve(wanted: Reasoning) -> Reasoning:
    """Return the reasoning settings in force, with all three fields set. Raises Malformed.

    A given depth takes precedence, and the effort is then the nearest one to it.
    """
    expose, effort, depth = wanted.expose or "never", wanted.effort or "medium", wanted.depth
    if expose not in _EXPOSURES:
        raise Malformed(f"`reasoning.expose` must be one of {', '.join(_EXPOSURES)}")
    if effort not in DEPTHS:
        raise Malformed(f"`reasoning.effort` must be one of {', '.join(DEPTHS)}")
    if depth is None:
        return Reasoning(expose, effort, DEPTHS[effort])
    if depth not in range(9):
        raise Malformed("`reasoning.depth` must be from 0 to 8")
    # Subtracting 0.1 makes a depth that lies halfway between two efforts take the higher one.
    return Reasoning(expose, min(DEPTHS, key=lambda name: abs(DEPTHS[name] - depth - 0.1)), depth)
