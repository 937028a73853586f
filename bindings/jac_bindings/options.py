"""The types of the options that every binding takes, for code that passes them on."""

from jac_bindings._driver.client.dial import ApiKey, Dial
from jac_bindings._driver.client.jac_connect import ConnectOptions, FileLike
from jac_bindings._driver.client.responses import (
    AnyTool,
    CallOptions,
    ReasoningSettings,
    RequestFields,
)
from jac_bindings._driver.server.service import ServiceOptions

__all__ = [
    "AnyTool",
    "ApiKey",
    "CallOptions",
    "ConnectOptions",
    "Dial",
    "FileLike",
    "ReasoningSettings",
    "RequestFields",
    "ServiceOptions",
]
