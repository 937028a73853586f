"""Stops the store at every disk step, by a kill, a power cut or an error, and starts it again."""

import contextlib
import errno
import itertools
import os
import stat
import sys
from dataclasses import dataclass, replace

import pytest

from jac_bindings.store import Folder, disk
from jac_proto.limits import Limits
from tests.store.support import (
    DATA,
    await_checkpoints,
    digest,
    failing,
    finish,
    offer,
    private,
    visible,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the disk model watches fsync")

STEPS = ["open", "write", "fsync", "replace", "link", "unlink", "truncate", "mkdir"]
OLD = {"a.bin": b"was here first"}
LIMITS = Limits(max_partials=1)


@dataclass
class Told:
    """What the store has promised so far."""

    token: str | None = None
    durable: int = 0
    confirmed: bool = False


def transfer(path, told):
    """A transfer that is interrupted once, with bytes past its checkpoint, and then finishes."""
    for end in (30, 70, None):
        sink = Folder(path, LIMITS)(offer(told.token))
        told.token = sink.token
        try:
            sink.write(DATA[sink.offset : end])
            if end:
                sink.checkpoint(end, digest(DATA[:end]))
                await_checkpoints()
                sink.write(DATA[end : end + 5])
                told.durable = end
            else:
                sink.publish(digest(DATA))
                told.confirmed = True
        finally:
            sink.close(keep=True)


def check_promise(path, told):
    before = visible(path)
    assert before.pop("a.bin") == OLD["a.bin"]
    assert list(before.values()) in ([[DATA]] if told.confirmed else [[], [DATA]])

    folder = Folder(path, LIMITS)
    if not told.token:
        folder.sweep()
    sink = folder(offer(told.token))
    assert sink.offset >= told.durable
    stored = finish(sink)
    folder.sweep()
    assert visible(path) == OLD | before | {stored.name: DATA}
    assert stored.name == "a (1).bin"
    assert private(path) == private(path, "lock") == private(path, "draft") == []
    finish(folder(offer(name="the quota is free again")))


class Disk:
    """Watches a folder, and keeps every state in which a kill or a power cut could leave it."""

    def __init__(self, path, told):
        self.folders = [path, path / ".jac"]
        self.told = told
        self.synced_names = [self.names(path), {}]
        self.synced_bytes = {(path / name).stat().st_ino: data for name, data in OLD.items()}
        self.private_is_synced = False
        self.files = {}  # Held open, so that no inode number is used twice.
        self.kills, self.power_cuts = {}, {}

    def names(self, folder):
        files = folder.iterdir() if folder.exists() else []
        return {file: file.stat().st_ino for file in files if file.is_file()}

    def on_fsync(self, fd):
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            self.synced_bytes[status.st_ino] = self.read(status.st_ino)
        elif os.path.samestat(status, self.folders[0].stat()):
            self.synced_names[0] = self.names(self.folders[0])
            self.private_is_synced = self.folders[1].exists()
        else:
            self.synced_names[1] = self.names(self.folders[1])

    def read(self, inode):
        return os.pread(self.files[inode].fileno(), 10_000, 0)

    def observe(self):
        public, hidden = [self.names(folder) for folder in self.folders]
        for file, inode in (public | hidden).items():
            if inode not in self.files:
                self.files[inode] = file.open("rb")
        current = {inode: self.read(inode) for inode in self.files}
        synced = {inode: self.synced_bytes.get(inode, b"") for inode in self.files}
        zeroed = {inode: data.ljust(len(current[inode]), b"\0") for inode, data in synced.items()}
        self.keep(self.kills, public | hidden, current)
        for outer, inner, contents in itertools.product(
            [public, self.synced_names[0]],
            [hidden, self.synced_names[1] if self.private_is_synced else {}],
            [current, synced, zeroed],
        ):
            self.keep(self.power_cuts, outer | inner, contents)

    def keep(self, states, names, contents):
        root = self.folders[0]
        state = [(file.relative_to(root), inode, contents[inode]) for file, inode in names.items()]
        states[frozenset(state)] = replace(self.told)  # The latest promise is the strongest.


def restore(state, path):
    (path / ".jac").mkdir(parents=True)
    first_names = {}
    for name, inode, data in state:
        if inode in first_names:
            os.link(first_names[inode], path / name)
        else:
            first_names[inode] = path / name
            (path / name).write_bytes(data)
    return path


def occupied(path):
    path.mkdir()
    (path / "a.bin").write_bytes(OLD["a.bin"])
    return path


@contextlib.contextmanager
def before_each_step(action):
    def wrap(name, real):
        def step(*args, **kwargs):
            action(name, *args)
            return real(*args, **kwargs)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        yield


def watch(path):
    told = Told()
    model = Disk(occupied(path), told)

    def observe(name, target, *rest):
        model.observe()
        if name == "fsync":
            model.on_fsync(target)

    with before_each_step(observe):
        transfer(path, told)
    model.observe()
    for file in model.files.values():
        file.close()
    return model


@pytest.fixture(autouse=True)
def no_real_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def test_a_kill_at_any_step_keeps_the_promise(tmp_path):
    kills = watch(tmp_path / "watched").kills
    assert len(kills) > 25
    for number, (state, told) in enumerate(kills.items()):
        check_promise(restore(state, tmp_path / str(number)), told)


def test_a_power_cut_at_any_step_keeps_the_promise(tmp_path):
    cuts = watch(tmp_path / "watched").power_cuts
    assert len(cuts) > 60
    for number, (state, told) in enumerate(cuts.items()):
        path = restore(state, tmp_path / str(number))
        check_promise(path, told)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_an_error_at_any_step_keeps_the_promise(tmp_path, code):
    descriptors = len(os.listdir("/proc/self/fd"))
    for number in itertools.count():
        path, told, steps = occupied(tmp_path / str(number)), Told(), itertools.count()

        def fail_once(*args, steps=steps, number=number):
            if next(steps) == number:
                failing(code)()

        with before_each_step(fail_once), contextlib.suppress(OSError):
            transfer(path, told)
        check_promise(path, told)
        if next(steps) <= number:
            break
    assert number > 60
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_without_hard_links_a_kill_keeps_the_promise(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    for number, (state, told) in enumerate(watch(tmp_path / "watched").kills.items()):
        check_promise(restore(state, tmp_path / str(number)), told)


def test_with_no_safe_rename_either_a_kill_leaves_at_worst_an_empty_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(disk, "_rename_new", lambda old, new: False)
    outcomes = set()
    for number, (state, told) in enumerate(watch(tmp_path / "watched").kills.items()):
        path = restore(state, tmp_path / str(number))
        Folder(path).sweep()
        finish(Folder(path, LIMITS)(offer(told.token)))
        outcomes.add(tuple(sorted(visible(path).values())))
    assert outcomes == {(DATA, OLD["a.bin"]), (b"", DATA, OLD["a.bin"])}


def test_a_small_file_costs_four_fsyncs(tmp_path, monkeypatch):
    folder, synced = Folder(tmp_path), []
    finish(folder(offer()))
    monkeypatch.setattr(disk, "sync", synced.append)
    finish(folder(offer()))
    assert len(synced) == 4
