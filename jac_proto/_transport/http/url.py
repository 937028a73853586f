"""Parses a server's base URL, and builds request targets from it.

No error quotes the URL, since people do put keys in them.
"""

import ipaddress
import re
from urllib.parse import SplitResult, quote, urlsplit

import attrs

from jac_proto.errors import LocalProtocolError

_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}
_HOST = re.compile(r"[a-z0-9_.-]+|[a-f0-9:.]+(%[a-z0-9_.-]+)?")
# People often paste an endpoint's URL. These endings are cut off to find its prefix.
_HTTP_ENDING = re.compile(r"(/jac/v1/session|/v1/responses|/v1)\Z")
_WEBSOCKET_ENDING = re.compile(r"(/jac/v1/session|/jac/v1|/v1/responses|/v1)\Z")
_VERSION = re.compile(r"/v\d+(\.\d+)?((alpha|beta)\d*)?\Z")
_ZONE = re.compile(r"%[^\]]*")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_LEGAL_IN_TARGET = "/?%:@!$&'()*+,;="


@attrs.frozen
class Url:
    """A server's base URL, as `parse_url` gives it. All parts are ASCII."""

    scheme: str
    """`http`, `https`, `ws` or `wss`."""
    host: str
    """The host's name or address. An IPv6 address has no brackets."""
    port: int
    """The port, which is the scheme's default if the URL gave none."""
    prefix: str = ""
    """The path in front of every endpoint, with no final slash."""
    query: str = attrs.field(default="", repr=False)
    """The query without its `?`. It is added to every request target."""
    path: str = attrs.field(default="", eq=False)
    """The whole path as it was given, with no final slash."""

    @property
    def secure(self) -> bool:
        """Whether the connection uses TLS."""
        return self.scheme in ("https", "wss")

    @property
    def is_loopback(self) -> bool:
        """Whether the host is this machine, as far as can be told without a name lookup."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    @property
    def host_and_port(self) -> str:
        """`host:port`, with the port even if it is the default."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """The Host header's value. It omits an IPv6 zone, which means nothing to the server."""
        return _ZONE.sub("", self.origin.partition("://")[2])

    @property
    def origin(self) -> str:
        """The scheme, host and port, which are safe to show in a message."""
        default_port = f":{_DEFAULT_PORTS[self.scheme]}"
        return f"{self.scheme}://{self.host_and_port.removesuffix(default_port)}"

    def target(self, endpoint: str) -> str:
        """Return the request target for an endpoint.

        Args:
            endpoint: A path below the prefix, such as `/v1/responses`.
        """
        return f"{self.prefix}{endpoint}?{self.query}" if self.query else self.prefix + endpoint

    def absolute(self, target: str) -> str:
        """Return a request target in the absolute form that a proxy needs (RFC 9112 section 3.2.2).

        Args:
            target: A path with any query.
        """
        return f"{self.scheme}://{self.authority}{target}"

    def responses_target(self, below: str = "", query: str = "") -> str:
        """Return the request target for the Responses endpoint, or for a path below it.

        Args:
            below: What follows `/responses`, with its leading slash.
            query: Escaped parameters to add to the URL's own.
        """
        if self.path.endswith("/responses"):
            path = self.path
        elif _VERSION.search(self.path):
            path = f"{self.path}/responses"
        else:
            path = f"{self.prefix}/v1/responses"
        query = "&".join(filter(None, (self.query, query)))
        return f"{path}{below}?{query}" if query else path + below


def parse_url(text: str) -> Url:
    """Parse a server's base URL.

    Args:
        text: The URL. It may have a prefix, and may end in `/v1`, an endpoint's full path or a
            slash.

    Raises:
        LocalProtocolError: The URL is malformed, has another scheme than `http`, `https`, `ws` or
            `wss`, or holds a user or password.
    """
    try:
        parts = urlsplit(text.strip())
    except ValueError:
        raise LocalProtocolError("the URL's host is malformed") from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise LocalProtocolError("the URL must start with ws://, wss://, http:// or https://")
    if parts.username is not None:
        raise LocalProtocolError("the URL must not hold a user or password; give an API key")
    try:
        port = _DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        port = 0
    if not port:
        raise LocalProtocolError("the URL's port must be a number from 1 to 65535")
    websocket = parts.scheme.startswith("ws")
    if websocket and "#" in text:  # RFC 6455 section 3
        raise LocalProtocolError("a WebSocket URL cannot have a fragment; write # as %23")
    ending = _WEBSOCKET_ENDING if websocket else _HTTP_ENDING
    path = _escape(parts.path.rstrip("/"))
    return Url(parts.scheme, _host(parts), port, ending.sub("", path), _escape(parts.query), path)


def ascii_host(name: str) -> str:
    """Return a host name in the ASCII form that DNS uses. Raises UnicodeError."""
    if name.isascii():
        return name.lower().encode("idna").decode()  # This only checks the labels' lengths.
    # Python's own codec is IDNA 2003, which turns faß.example into another host, fass.example.
    import idna

    return idna.encode(name, uts46=True).decode()


def _host(parts: SplitResult) -> str:
    if not (name := parts.hostname):
        raise LocalProtocolError("the URL has no host")
    try:
        # `hostname` has been put in lower case by other rules than those of UTS 46, so we start
        # from the name as it was written.
        written = parts.netloc.partition(":")[0]
        name = str(ipaddress.IPv6Address(name)) if ":" in name else ascii_host(written)
    except ValueError:
        name = ""
    if not _HOST.fullmatch(name):
        raise LocalProtocolError("the URL's host is malformed")
    return name


def _escape(part: str) -> str:
    return quote(_LONE_PERCENT.sub("%25", part), _LEGAL_IN_TARGET, errors="surrogatepass")
