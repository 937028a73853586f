"""The simulator, which joins a real client and a real server in memory on a virtual clock.

It uses no socket, thread or sleep. Use a `Pair` to test your tools and models, or to study the
protocol on a `Link`. `replay` runs a recorded session through a fresh engine.
"""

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
