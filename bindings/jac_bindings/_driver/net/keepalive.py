"""TCP keepalive, for clients' sockets and accepted ones.

An unstreamed request sends nothing while the model works, and a NAT or a firewall forgets a
connection that is silent for minutes. The systems' own default is a first probe after two hours.
"""

import contextlib
import socket
import sys

_IDLE = 30  # Seconds of silence before the first probe.
_INTERVAL = 15  # Seconds between probes that get no answer.


def enable_keepalive(sock: socket.socket) -> None:
    """Have the system probe `sock` while it is silent. A refusal leaves the connection usable."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "win32":  # Windows has the options below only in its later versions.
            sock.ioctl(socket.SIO_KEEPALIVE_VALS, (1, _IDLE * 1000, _INTERVAL * 1000))
        else:
            idle = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
            for name, seconds in ((idle, _IDLE), ("TCP_KEEPINTVL", _INTERVAL)):
                if hasattr(socket, name):  # OpenBSD has neither.
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
