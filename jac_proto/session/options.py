"""The settings that both roles of a session take."""

from collections.abc import Callable, Iterable
from typing import TypedDict

from jac_proto.limits import Limits
from jac_proto.session.recorder import Recorder
from jac_proto.transfer.jobs import Hash
from jac_proto.transfer.storage import Inbox
from jac_proto.transfer.window import Window
from jac_proto.wire.frames import FrameCodec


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
