"""Two engines joined in memory on a virtual clock, for tests and for protocol research."""

from jac_proto.testing.files import Zeros, discard
from jac_proto.testing.hooks import Hook
from jac_proto.testing.network import Link
from jac_proto.testing.pair import Pair
from jac_proto.testing.replay import Difference, Replayed, replay
from jac_proto.testing.server import Pause, ScriptedServer, SimulatedModel, script

__all__ = [
    "Difference",
    "Hook",
    "Link",
    "Pair",
    "Pause",
    "Replayed",
    "ScriptedServer",
    "SimulatedModel",
    "Zeros",
    "discard",
    "replay",
    "script",
]
