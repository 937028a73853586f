"""The built-in models. Both work on every runtime."""

from jac_bindings._driver.server.outputs import Outputs
from jac_bindings.models.scripted import echo
from jac_bindings.models.upstream import Upstream

__all__ = ["Outputs", "Upstream", "echo"]
