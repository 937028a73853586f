"""The folders that receive files: a client's `Folder`, and a server's `Store` of one for each user.

A folder answers each offer with a sink. If the offer's token names a record of the same user, name
and size, the sink resumes that transfer. In every other case it starts a new one. `Uploads` reads
and deletes the files that have been published.
"""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import time
import weakref
from pathlib import Path

from jac_bindings.store import disk
from jac_bindings.store.ledger import PRIVATE, Ledger, Slot
from jac_bindings.store.sink import FileSink
from jac_bindings.store.space import Space
from jac_bindings.store.sweeper import Sweeper, log, sweeping
from jac_bindings.store.tokens import Tokens
from jac_proto.errors import TransferError
from jac_proto.limits import DEFAULT_LIMITS, Limits
from jac_proto.model import StoredFile
from jac_proto.transfer.names import folder_name, hashed, safe_name
from jac_proto.transfer.record import Record, Recovery, check_size, expired, recover
from jac_proto.transfer.storage import Offer, Sink

_SLOT_FILE = re.compile(r"([0-9a-f]{32})\.(jacpart|record|draft|lock)")

# The sinks that are open, by the path of their partial. This is shared by the whole process, since
# a client that reconnects may make a new Folder.
_open_sinks: weakref.WeakValueDictionary[str, FileSink] = weakref.WeakValueDictionary()


class Folder:
    """An `Inbox` that keeps files in one folder, and resumes them after an interruption or a crash.

    Several processes may share a folder. Unfinished files are kept in `.jac` inside it.

    Args:
        path: The folder, which is created if need be.
        limits: The quotas, and how long an unfinished file is kept.

    Raises:
        OSError: The folder cannot be created.
    """

    def __init__(self, path: str | os.PathLike[str], limits: Limits = DEFAULT_LIMITS) -> None:
        root = _created(path, 0o777)
        private = root / PRIVATE
        self._set_up(root, limits, "", Space(private, limits), Sweeper(private, limits, self.sweep))

    def _set_up(
        self, path: Path, limits: Limits, user: str, space: Space, sweeper: Sweeper
    ) -> None:
        self.path = path
        """The folder's absolute path."""
        self._limits = limits
        self._user = user
        self._space = space
        self._sweeper = sweeper
        self._ledger = Ledger(path, limits, on_server=bool(user))

    def __call__(self, offer: Offer) -> Sink:
        """Return the sink for `offer`, which resumes the transfer that its token names, if any.

        Raises:
            TransferError: The file is too large, a quota or the disk has no room for it, or another
                process is receiving it.
            OSError: The disk has failed.
        """
        check_size(offer.size, self._limits)
        disk.make_private(self._ledger.private)
        self._sweeper.start_if_due()
        try:
            return self._take(offer)
        except TransferError as error:
            if error.reason != "no_space" or not self._sweeper.wait():
                raise
        return self._take(offer)

    def sweep(self) -> None:
        """Remove the partials and records that have expired or could never be resumed.

        Running transfers are left alone. By default an offer starts a sweep in the background about
        once an hour, so this need not be called.
        """
        ledger = self._ledger
        if not os.path.lexists(ledger.private):
            return
        disk.make_private(ledger.private)
        for key in self._keys_to_sweep():
            slot = Slot(ledger, key)
            with sweeping(slot.partial), ledger.locked():
                if slot.try_lock():
                    try:
                        record, recovery = self._recover(slot)
                        if record and recovery is Recovery.RESUME and not record.offset:
                            slot.discard(record)  # Its sender may never have seen the token.
                    finally:
                        slot.unlock()
            time.sleep(0)  # This lets an offer that is waiting for the lock go first.
        with ledger.locked():
            ledger.recount()

    def _keys_to_sweep(self) -> set[str]:
        keys = set()
        for match in map(_SLOT_FILE.fullmatch, os.listdir(self._ledger.private)):
            if match and match[2] == "record":
                # Most records belong to finished files, and need not be read until they are old.
                status = disk.regular(os.path.join(self._ledger.private, match[0]))
                if status and not expired(status.st_mtime, time.time(), self._limits):
                    continue
            if match:
                keys.add(match[1])
        return keys

    def _take(self, offer: Offer) -> FileSink:
        new = Record(self._user, safe_name(offer.name), offer.size, int(time.time()))
        resumed = self._resume(offer.token, new, offer.mime) if offer.token else None
        return resumed or self._start(new, offer.mime)

    def _start(self, record: Record, mime: str | None) -> FileSink:
        """Make a token, an empty partial and a record for a new transfer."""
        token = secrets.token_urlsafe(24)
        slot = Slot(self._ledger, hashed(token))
        with self._ledger.locked():
            slot.try_lock()
            try:
                slot.create(record)
                return self._sink(slot, record, token, mime, published=False)
            except BaseException:
                try:
                    slot.discard(record)
                finally:
                    slot.unlock()
                raise

    def _resume(self, token: str, new: Record, mime: str | None) -> FileSink | None:
        """Return a sink that goes on with the transfer of `token`, or None to start a new one."""
        slot = Slot(self._ledger, hashed(token))
        if open_sink := _open_sinks.get(slot.partial):
            # The old connection may be dead without our knowing, so the new one takes over.
            # A client's download folder, which has no `_user`, differs. A server gives the same
            # token to all of a user's sessions, so a running download is left alone there.
            if not self._user and open_sink.is_in_use():
                return None
            open_sink.revoke()
        with self._ledger.locked(), contextlib.ExitStack() as unless_resumed:
            if not slot.try_lock():
                raise TransferError("busy", f"another process is receiving {new.name}")
            unless_resumed.callback(slot.unlock)
            record, recovery = self._recover(slot)
            if record is None or recovery is Recovery.DISCARD or record.user != new.user:
                return None
            if (record.name, record.size) != (new.name, new.size):
                slot.discard(record)  # The sender is about to replace this token.
                return None
            if recovery is Recovery.RESUME:
                os.truncate(slot.partial, record.offset)
            sink = self._sink(slot, record, token, mime, published=recovery is Recovery.CONFIRM)
            unless_resumed.pop_all()
            return sink

    def _recover(self, slot: Slot) -> tuple[Record | None, Recovery]:
        """Decide what can be done with a slot, and finish any removal that a crash cut short."""
        record = slot.load()
        found = slot.inspect(record)
        recovery = recover(record, found, time.time(), self._limits)
        if found.partial_linked:
            disk.sync_folder(self.path)
        if record is None or recovery is Recovery.DISCARD:
            slot.discard(record)
        elif found.partial_linked:
            slot.finish(record)
        return record, recovery

    def _sink(
        self, slot: Slot, record: Record, token: str, mime: str | None, *, published: bool
    ) -> FileSink:
        sink = _open_sinks[slot.partial] = FileSink(
            slot, record, self._space, token, mime, published=published
        )
        return sink


class Store:
    """A server's files, in one private folder for each user.

    Args:
        path: The folder that holds the users' folders. It is created if need be.
        limits: Each user's quotas, and how long an unfinished file is kept.

    Raises:
        OSError: The folder cannot be created.
    """

    def __init__(self, path: str | os.PathLike[str], limits: Limits = DEFAULT_LIMITS) -> None:
        self.path = _created(path, 0o700)
        """The store's absolute path."""
        self._limits = limits
        self._folders: dict[str, _UserFolder] = {}
        self._space = Space(self.path / PRIVATE, limits)
        # One sweeper serves all users, or the partials of a user who never returns would stay for
        # ever.
        self._sweeper = Sweeper(self.path / PRIVATE, limits, self.sweep)
        for name in os.listdir(self.path):
            if os.path.isdir(self.path / name / PRIVATE):  # Other folders are not ours to change.
                self._folder(name).close_to_others()

    def folder(self, user: str) -> Folder:
        """Return the inbox for the uploads of `user`. This call does no I/O."""
        return self._folder(folder_name(user))

    def tokens(self, user: str) -> Tokens:
        """Return the tokens for one session's downloads to `user`. This call does no I/O."""
        return Tokens(self.path / PRIVATE / "tokens", user, self._limits, take_over=True)

    def sweep(self) -> None:
        """Remove what has expired from every user's folder, and the expired tokens."""
        for name in os.listdir(self.path):
            if name != PRIVATE:
                with sweeping(self.path / name):
                    self._folder(name).sweep()
        self.tokens("").sweep()

    def _folder(self, name: str) -> "_UserFolder":
        return self._folders.get(name) or self._folders.setdefault(
            name, _UserFolder(self.path / name, self._limits, self._space, self._sweeper)
        )


class Uploads:
    """Lists, finds and deletes one user's finished uploads. Its methods block.

    A name may come straight from a client. It reaches only a regular file directly in the folder,
    and never a link, a partial or another user's file. Any other name is treated like a file that
    is not there.

    Args:
        folder: The user's folder, such as `ModelRequest.folder`, `Peer.folder` or
            `store.folder(user).path`.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def sizes(self) -> dict[str, int]:
        """Return each file's size in bytes, by name and sorted by name."""
        names = sorted(os.listdir(self._folder)) if self._folder.is_dir() else []
        return {name: status.st_size for name in names if (status := self._status(name))}

    def path(self, name: str) -> Path | None:
        """Return the path of the file `name`, or None if it is not there."""
        return self._folder / name if self._status(name) else None

    def find(self, name: str) -> StoredFile | None:
        """Return the file `name` with the digest that it has now, or None if it is not there."""
        if not (status := self._status(name)):
            return None
        path, version = self._folder / name, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        return StoredFile(name, status.st_size, _digest(path, status.st_size, version), path=path)

    def delete(self, name: str) -> bool:
        """Delete the file `name`, and give its room back to the user's quota.

        Returns:
            False if the file was not there.
        """
        if not self._status(name):
            return False
        ledger = Ledger(self._folder, DEFAULT_LIMITS, on_server=True)
        disk.make_private(ledger.private)
        with ledger.locked():
            if status := self._status(name):
                disk.remove(str(self._folder / name))
                # Syncing first means that a crash can leave the tally only too high.
                disk.sync_folder(self._folder)
                ledger.remove_published(status.st_size)
        return status is not None

    def _status(self, name: object) -> os.stat_result | None:
        if isinstance(name, str) and name == safe_name(name):
            return disk.regular(str(self._folder / name))
        return None


class _UserFolder(Folder):
    """A user's folder in a store, which has a quota for published files and is private.

    It is created by its first offer, and shares the store's space and sweeper.
    """

    def __init__(self, path: Path, limits: Limits, space: Space, sweeper: Sweeper) -> None:
        self._set_up(path, limits, path.name, space, sweeper)
        self._shared = path.parent / PRIVATE
        self._warned = False

    def __call__(self, offer: Offer) -> Sink:
        disk.make_private(self._shared)
        disk.make_folder(self.path, 0o700)
        self.close_to_others()
        return super().__call__(offer)

    def close_to_others(self) -> None:
        try:
            disk.close_to_others(self.path)
        except OSError as error:  # A USB stick or a network share may have no permissions to set.
            if not self._warned:
                self._warned = True
                log.warning("other accounts can read %s: %s", self.path, error.strerror)


# A client may connect for each message, and name the same files every time.
@functools.lru_cache(4096)
def _digest(path: Path, size: int, version: tuple[int, ...]) -> str:
    """Hash a file. `size` and `version` serve only to keep a stale digest from being reused."""
    with disk.opened(str(path), os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _created(path: str | os.PathLike[str], mode: int) -> Path:
    try:
        disk.make_folder(Path(path).absolute(), mode)
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(f"cannot keep files in {os.fspath(path)}: {cause}") from None
    return Path(path).resolve()
