"""Two engines joined in memory on a virtual clock, for tests and for protocol research."""

from jac_proto.testing.files import Zeros, discard
from jac_proto.testing.link import Link
from jac_proto.testing.pair import Pair
from jac_proto.testing.replay import Difference, Replayed, replay
from jac_proto.testing.server import Pause, ScriptedServer, script

__all__ = [
    "Difference",
    "Link",
    "Pair",
    "Pause",
    "Replayed",
    "ScriptedServer",
    "Zeros",
    "discard",
    "replay",
    "script",
]
