"""The types of the options that every binding takes, for code that passes them on."""

from jac_bindings._driver.jac.connect import ConnectOptions, FileLike
from jac_bindings._driver.net.keys import ApiKey
from jac_bindings._driver.responses.client import AnyTool, CallOptions
from jac_bindings._driver.service.settings import ServiceOptions

__all__ = ["AnyTool", "ApiKey", "CallOptions", "ConnectOptions", "FileLike", "ServiceOptions"]
