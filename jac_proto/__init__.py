"""Pure state machines for JAC-1.1, the Responses API and UAI-1.

The names here are JAC's. They load on first use, so that importing `jac_proto.sse` stays light.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jac_proto._api import *  # noqa: F403
else:

    def __getattr__(name):
        # `from jac_proto import sse` asks here first; classes and `__all__` are all we offer.
        if not (name[0].isupper() or name == "__all__"):
            raise AttributeError(f"module 'jac_proto' has no attribute {name!r}")
        from jac_proto import _api

        return getattr(_api, name)

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
