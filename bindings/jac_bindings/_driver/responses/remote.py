"""The settings for reaching one Responses server."""

from collections.abc import Mapping
from ssl import SSLContext
from time import monotonic

import attrs

from jac_bindings._driver.net.keys import ApiKey, check_credentials
from jac_proto.http.headers import user_headers
from jac_proto.http.proxy import Proxy
from jac_proto.http.url import Url, parse_url
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.responses import Operation, ResponsesConnection, ResponsesWebSocket, RetryPolicy
from jac_proto.responses.connection import check_http_url


class Remote:
    """A bad URL, key or header is refused when this is made, not at a request."""

    def __init__(
        self,
        url: str | Url,
        *,
        api_key: ApiKey = None,
        headers: Mapping[str, str] | None = None,
        allow_cleartext: bool = False,
        ssl: SSLContext | None = None,
        retry: RetryPolicy | None = None,
        limits: Limits = DEFAULT_LIMITS,
        websocket: bool = False,
        blocking: bool = False,
    ) -> None:
        self.url = parse_url(url) if isinstance(url, str) else url
        if not websocket:
            check_http_url(self.url)
        check_credentials(self.url, api_key, headers, allow_cleartext, blocking)
        self.api_key = api_key
        self.ssl = ssl
        self.retry = retry or RetryPolicy()
        self.limits = limits
        self.websocket = websocket
        self._headers = dict(headers or {})
        self._allow_cleartext = allow_cleartext
        self._last_signed: tuple[object, dict[str, str]] = None, {}

    def check_headers(self, headers: Mapping[str, str] | None) -> dict[str, str]:
        """A copy of one call's headers. Raises LocalProtocolError if they cannot be sent."""
        user_headers(self.url, None, headers, self._allow_cleartext)
        return dict(headers or {})

    def signed(self, operation: Operation, key: str | None) -> Operation:
        """`operation` with the key and the client's headers, over which its own win."""
        given, (last, checked) = (key, dict(operation.headers)), self._last_signed
        if given != last:  # Nearly every request has the key and headers of the one before.
            lines = user_headers(self.url, key, self._headers | given[1], self._allow_cleartext)
            checked = {name.decode(): value.decode() for name, value in lines.items()}
            self._last_signed = given, checked
        return operation.with_headers(checked)

    def machine(
        self, operation: Operation, proxy: Proxy | None
    ) -> ResponsesConnection | ResponsesWebSocket:
        """The machine for a new connection that takes the signed `operation`."""
        url, cleartext, limits = self.url, self._allow_cleartext, self.limits
        if operation.websocket:
            return ResponsesWebSocket(
                url,
                monotonic(),
                headers=operation.headers,
                allow_cleartext=cleartext,
                limits=limits,
            )
        # A client in WebSocket mode has only `create` there, and may have been given a ws:// URL.
        url = attrs.evolve(url, scheme="https" if url.secure else "http")
        return ResponsesConnection(url, allow_cleartext=cleartext, limits=limits, proxy=proxy)
