"""The gateway without its I/O: what goes to an upstream Responses server, and what comes back.

`Gateway` holds the operator's settings, and starts an `UpstreamCall` for each request of a model.
The call says what to send and when, and turns the upstream's events into the model's outputs.
"""

from jac_proto.gateway.machine import Attempt, Gateway, RequestSize, UpstreamCall

__all__ = ["Attempt", "Gateway", "RequestSize", "UpstreamCall"]
