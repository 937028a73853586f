"""HTTP proxies: choosing one from the environment, and the two ways to go through it.

A plain HTTP request is sent to the proxy itself, with the whole URL as its target, and the proxy
forwards it. TLS and WebSockets need a stream of bytes, so they ask for a tunnel with CONNECT.
Plain HTTP is not tunnelled, because proxies such as Squid allow CONNECT only to port 443.
"""

import base64
import ipaddress
import sys
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import unquote_to_bytes

import attrs
import h11

from jac_proto._transport.http.errors import error_message
from jac_proto._transport.http.handshake import Handshake
from jac_proto._transport.http.url import Url, ascii_host, parse_url
from jac_proto.errors import (
    ConnectionLost,
    HandshakeError,
    JacError,
    LimitExceeded,
    LocalProtocolError,
)
from jac_proto.limits import DEFAULT_LIMITS, Limits


@attrs.frozen
class Proxy:
    """An `http://` proxy, and how one connection goes through it."""

    host: str
    """The proxy's host name or address."""
    port: int
    """The proxy's port."""
    authorization: bytes | None = attrs.field(default=None, repr=False)
    """The value of the Proxy-Authorization header."""
    forwards: bool = attrs.field(default=False, repr=False)
    """True if requests are sent to the proxy itself. Otherwise a CONNECT tunnel is needed."""

    @property
    def name(self) -> str:
        """The words for this proxy in an error message. They hold no credentials."""
        return f"the proxy {Url('http', self.host, self.port).host_and_port}"

    @property
    def headers(self) -> dict[bytes, bytes]:
        """The headers to add to a request that the proxy itself reads."""
        return {b"Proxy-Authorization": self.authorization} if self.authorization else {}

    @property
    def secrets(self) -> dict[bytes, bytes]:
        """The credentials to hide in errors, encoded and plain, since a proxy may quote either."""
        token = (self.authorization or b"").partition(b" ")[2]
        password = base64.b64decode(token).partition(b":")[2]
        return self.headers | ({b"proxy-password": password} if password else {})

    def refusal(self, what: str, status: int) -> str:
        """Return the error message for a refusal by this proxy.

        It leaves out the body of the proxy's answer, which may quote the credentials.

        Args:
            what: What was refused, such as `"the tunnel"`.
            status: The status of the proxy's answer.
        """
        message = f"{self.name} refused {what}: {error_message(status, b'')}"
        if status != HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            return message
        advice = "check the" if self.authorization else "put a"
        return f"{message} ({advice} user and password in the proxy's URL)"


def choose_proxy(
    url: str | Url, environ: Mapping[str, str], websocket: bool = True
) -> Proxy | None:
    """Choose the proxy for a connection, from the usual environment variables.

    It reads `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`, in lower case first and then
    in upper case. Loopback is always reached directly.

    Args:
        url: The server to reach.
        environ: The environment, such as `os.environ`.
        websocket: False for a connection that will carry only HTTP requests. The URL's scheme does
            not settle that, since either kind of connection can be made from either kind of URL.

    Returns:
        The proxy, or None to connect directly.

    Raises:
        LocalProtocolError: A URL is malformed, or the proxy's scheme is not `http://`.
    """
    url = parse_url(url) if isinstance(url, str) else url
    name, value = _variable("https_proxy" if url.secure else "http_proxy", environ)
    if not value:
        name, value = _variable("all_proxy", environ)
    exempt = _variable("no_proxy", environ)[1].replace(",", " ").split()
    if not value or url.is_loopback or any(_covers(entry, url) for entry in exempt):
        return None
    scheme, found, address = value.partition("://")
    if found and scheme.lower() != "http":
        kind = f"a {scheme}://" if scheme.isalnum() else "an unknown kind of"
        raise LocalProtocolError(f"{name} names {kind} proxy, and only http:// ones can be used")
    credentials, _, address = (address if found else value).rpartition("@")
    try:
        where = parse_url(f"http://{address}")
    except LocalProtocolError as error:
        raise LocalProtocolError(f"{name} is not usable: {error}") from None
    forwards = not (url.secure or websocket)
    if not credentials:
        return Proxy(where.host, where.port, None, forwards)
    user, _, password = credentials.encode(errors="surrogateescape").partition(b":")
    token = base64.b64encode(unquote_to_bytes(user + b":" + password))
    return Proxy(where.host, where.port, b"Basic " + token, forwards)


class Tunnel:
    """Asks a proxy to CONNECT to `url`.

    Once `done` is true and `cause` is None, the same socket leads to the server.
    """

    def __init__(self, proxy: Proxy, url: Url, now: float, limits: Limits = DEFAULT_LIMITS) -> None:
        self.done = False
        """True once the proxy has answered or the attempt has failed."""
        self.cause: JacError | None = None
        """The error, if no tunnel was opened."""
        self._proxy = proxy
        self._limits = limits
        self._deadline = now + limits.connect_timeout
        self._handshake = Handshake(h11.CLIENT, limits)
        headers = [(b"Host", url.host_and_port.encode()), *proxy.headers.items()]
        self._request = self._handshake.request("CONNECT", url.host_and_port, headers)

    def receive_data(self, data: bytes | memoryview, now: float) -> None:
        """Take bytes from the proxy. Never raises."""
        if self.done:
            return
        try:
            for event in self._handshake.read(data):
                if isinstance(event, h11.Response):
                    self._finish(self._failure_for(event.status_code))
                    break
        except h11.RemoteProtocolError:
            self._finish(HandshakeError(f"{self._proxy.name} did not answer in HTTP"))
        except LimitExceeded as error:
            self._finish(
                HandshakeError(f"{self._proxy.name} answered at too great a length: {error}")
            )

    def receive_eof(self, now: float) -> None:
        """The transport has ended."""
        self._finish(ConnectionLost(f"{self._proxy.name} closed the connection without an answer"))

    def handle_timer(self, now: float) -> None:
        """Give up if the deadline has passed."""
        if now >= self._deadline:
            late = self._limits.exceeded("connect_timeout")
            self._finish(ConnectionLost(f"{self._proxy.name} did not answer: {late}"))

    def data_to_send(self, max_bytes: int = sys.maxsize) -> bytes:
        """The next bytes for the proxy."""
        data, self._request = self._request[:max_bytes], self._request[max_bytes:]
        return data

    def next_deadline(self) -> float | None:
        """When `handle_timer` is next needed."""
        return None if self.done else self._deadline

    def _failure_for(self, status: int) -> JacError | None:
        if status >= 300:
            return HandshakeError(self._proxy.refusal("the tunnel", status), status)
        # In TLS and in HTTP the client speaks first, so these bytes cannot be the server's.
        if self._handshake.rest():
            return HandshakeError(f"{self._proxy.name} sent stray bytes after its answer", status)
        return None

    def _finish(self, cause: JacError | None) -> None:
        if not self.done:
            self.done, self.cause = True, cause


def _variable(name: str, environ: Mapping[str, str]) -> tuple[str, str]:
    # Under CGI, a request's own Proxy header arrives as HTTP_PROXY.
    untrusted = name == "http_proxy" and "REQUEST_METHOD" in environ
    if name not in environ and not untrusted:
        name = name.upper()
    return name, environ.get(name, "").strip()


def _covers(entry: str, url: Url) -> bool:
    """Whether one entry of NO_PROXY is `*`, or the URL's host, domain or network."""
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, port = entry.rpartition(":")
        if port != str(url.port):
            return False
    try:
        address = ipaddress.ip_address(url.host)
    except ValueError:
        return entry == "*" or _in_domain(url.host, entry.strip("*."))
    try:
        return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return entry == "*"


def _in_domain(host: str, domain: str) -> bool:
    try:
        return f".{host.rstrip('.')}".endswith(f".{ascii_host(domain)}")
    except UnicodeError:
        return False
