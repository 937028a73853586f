"""The built-in models. Both work on every runtime."""

from jac_bindings.models.scripted import echo
from jac_bindings.models.upstream import Upstream

__all__ = ["Upstream", "echo"]
