"""Where a sender keeps the resume tokens that receivers have given it.

A token is filed under a key, which is a hash of the peer and of what identifies the file. Sending
the same file to the same peer again thus finds the token, even in a new process.
"""

import contextlib
import os
import re
import sys
import threading
import time
import weakref
from collections import OrderedDict
from pathlib import Path

from jac_bindings.store import disk
from jac_bindings.store.sweeper import Sweeper, log
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.transfer.names import hashed
from jac_proto.transfer.record import MAX_STORED_SIZE, SavedToken, decode, encode, expired
from jac_proto.transfer.storage import Source

_TOKEN_FILE = re.compile(r"[0-9a-f]{32}\.(token|[0-9]+\.draft)")

_lock = threading.Lock()
_memory: OrderedDict[str, bytes] = OrderedDict()
_claims: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


class Tokens:
    """A sender's resume tokens for one peer. Pass it to `as_source`, which does the rest.

    Presenting a token ends any transfer that is using it. A file that this process is already
    sending is therefore sent again without a token, as a new copy.

    Args:
        folder: Where to keep the tokens. With None they stay in this process's memory.
        peer: Any name for the receiver, such as its URL.
        limits: How long tokens are kept, and how many are kept in memory.
        take_over: If True, a token is withheld only while a source of this same object uses it. A
            server needs this, since it cannot know whether a client's older session is alive.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        peer: str,
        limits: Limits = DEFAULT_LIMITS,
        *,
        take_over: bool = False,
    ) -> None:
        self._folder = None if folder is None else Path(folder)
        self._peer = peer
        self._limits = limits
        self._claims = weakref.WeakValueDictionary[str, Source]() if take_over else _claims
        self._warned = False
        self._sweeper: Sweeper | None = None

    def claim(self, source: Source, *identity: str) -> str | None:
        """Claim the token of a file for `source`.

        Args:
            source: The source that is about to send the file.
            *identity: Texts that together identify the file.

        Returns:
            The token's key, or None while another source has claimed it.
        """
        key = hashed(self._peer, *identity)
        with _lock:
            return key if self._claims.setdefault(key, source) is source else None

    def release(self, key: str, source: Source) -> None:
        """Give up the claim of `source` on `key`."""
        with _lock:
            if self._claims.get(key) is source:
                del self._claims[key]

    def get(self, key: str) -> str | None:
        """Return the token under `key`, or None if there is none or it has expired."""
        data = _memory.get(self._place(key), b"")
        if self._folder and not data:
            with contextlib.suppress(OSError):  # `put` warns of a folder that cannot be used.
                data = disk.load(self._place(key))
        saved = decode(SavedToken, data)
        if saved is None or expired(saved.time, time.time(), self._limits):
            return None
        with contextlib.suppress(UnicodeDecodeError):
            return saved.token.decode("utf-8", "surrogatepass")
        return None

    def put(self, key: str, token: str | None) -> None:
        """Keep `token` under `key`, or forget the key if `token` is None.

        If the folder cannot be written, the token stays in memory and a warning is logged once.
        """
        data = encode(SavedToken((token or "").encode("utf-8", "surrogatepass"), int(time.time())))
        keep = bool(token) and len(data) <= MAX_STORED_SIZE
        place = self._place(key)
        with _lock:
            _memory.pop(place, None)
        if self._folder:
            try:
                if keep:
                    self._save(self._folder, key, data)
                else:
                    disk.remove(place)
                return
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    log.warning("transfers will not resume after this process ends: %s", error)
        if keep:
            with _lock:
                _memory[place] = data
                while len(_memory) > self._limits.max_session_files:
                    _memory.popitem(last=False)

    def sweep(self) -> None:
        """Remove every peer's expired tokens from the folder."""
        if self._folder and self._folder.is_dir():
            for name in filter(_TOKEN_FILE.fullmatch, os.listdir(self._folder)):
                path = os.path.join(self._folder, name)
                status = disk.regular(path)
                if status and expired(status.st_mtime, time.time(), self._limits):
                    disk.remove(path)

    def _place(self, key: str) -> str:
        return os.path.join(self._folder, key + ".token") if self._folder else key

    def _save(self, folder: Path, key: str, data: bytes) -> None:
        if not folder.is_dir():
            disk.make_private(folder)
        # The token is not synced. The system writes it out within seconds, and a power cut before
        # that loses only the little that has been sent.
        draft = os.path.join(folder, f"{key}.{threading.get_native_id()}.draft")
        disk.save(self._place(key), data, draft, durable=False)
        self._sweeper = self._sweeper or Sweeper(folder, self._limits, self.sweep)
        self._sweeper.start_if_due()


def state_folder() -> Path:
    """Return the folder in which the `jac-proto` command keeps its tokens.

    It is `jac-proto` inside `$XDG_STATE_HOME`, or else inside the system's usual folder for such
    state. It is created when the first token is stored.
    """
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):  # The XDG specification says to ignore a relative path.
        usual = {
            "win32": os.environ.get("LOCALAPPDATA") or "~/AppData/Local",
            "darwin": "~/Library/Application Support",
        }
        base = os.path.expanduser(usual.get(sys.platform, "~/.local/state"))
    return Path(base, "jac-proto")
