"""Makes a server's listening socket. Each function raises an OSError that names the address."""

import contextlib
import errno
import os
import socket
import stat
import sys
from collections.abc import Callable

BACKLOG = 2048


def listen_tcp(host: str, port: int) -> socket.socket:
    """Return a non-blocking socket that listens on this address."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError, UnicodeError) as error:
        raise _cannot_listen(f"{host}:{port}", error) from None
    listener.setblocking(False)
    return listener


def listen_unix(path: str) -> tuple[socket.socket, Callable[[], None]]:
    """Return a non-blocking Unix socket for this account alone, and a function that removes it."""
    if sys.platform == "win32":
        raise OSError(f"cannot listen on {path}: Python has no Unix sockets on Windows")
    listener = socket.socket(socket.AF_UNIX)
    try:
        if not path or "\0" in path:
            raise OSError("a socket that is not a file has no permissions")
        if _is_left_over(path):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)  # Nobody can connect before `listen`.
        listener.listen(BACKLOG)
        whole, ours = os.path.abspath(path), os.stat(path)
    except OSError as error:
        listener.close()
        raise _cannot_listen(path, error) from None
    listener.setblocking(False)

    def remove() -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(whole), ours):  # Another server may have the path by now.
                os.unlink(whole)

    return listener, remove


def _is_left_over(path: str) -> bool:
    """Whether `path` is the socket of a server that was killed."""
    if sys.platform != "win32" and os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(path) == errno.ECONNREFUSED
    return False


def _cannot_listen(address: str, error: Exception) -> OSError:
    why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
    return OSError(f"cannot listen on {address}: {why}")
