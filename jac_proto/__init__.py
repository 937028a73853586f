"""State machines for JAC-1.1, the Responses API and UAI-1, which do no I/O.

This module has JAC's machines, events, tools and errors, and the values that a model takes and
yields. They are loaded on first use, so that importing a small part such as `jac_proto.sse` stays
fast. `jac_bindings` runs the machines on asyncio, trio or threads.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jac_proto._api import *  # noqa: F403
else:

    def __getattr__(name):
        # `from jac_proto import sse` calls this before it imports the submodule. Only exported
        # names are looked up in `_api`, so that such an import loads nothing else.
        if not (name[0].isupper() or name in ("__all__", "estimate_usage")):
            raise AttributeError(f"module 'jac_proto' has no attribute {name!r}")
        from jac_proto import _api

        return getattr(_api, name)

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
