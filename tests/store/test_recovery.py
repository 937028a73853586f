"""Resuming: each kind of damage, failing disks, and who holds a transfer."""

import errno
import os
import subprocess
import sys
import threading

import pytest

from jac_bindings.store import Folder, Store, disk
from jac_proto.errors import TransferError
from jac_proto.limits import Limits
from tests.store.support import (
    DATA,
    await_checkpoints,
    digest,
    failing,
    finish,
    interrupt,
    offer,
    private,
    visible,
)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def assert_starts_again(folder, token):
    sink = folder(offer(token))
    assert sink.offset == 0
    assert sink.token != token
    assert finish(sink).path.read_bytes() == DATA
    assert private(folder.path) == []


@pytest.mark.parametrize("at", [1, 40, 100])
def test_a_new_process_resumes_at_the_checkpoint_with_the_same_token(folder, at):
    token = interrupt(folder, at)
    assert visible(folder.path) == {}
    sink = Folder(folder.path)(offer(token))
    assert (sink.offset, sink.token) == (at, token)
    finish(sink)
    assert visible(folder.path) == {"a.bin": DATA}


def test_a_folder_left_by_version_1_resumes(folder):
    stem = folder.path / ".jac" / digest(b"5:token")[:32]
    stem.parent.mkdir()
    stem.with_suffix(".jacpart").write_bytes(DATA[:40])
    stem.with_suffix(".record").write_bytes(
        b"\xa8\x61v\x01\x64user\x60\x64name\x65a.bin\x64size\x18\x64\x64time\x1a\xff\xff\xff\xff"
        b"\x66offset\x18\x28\x66sha256\x78\x40" + digest(DATA[:40]).encode() + b"\x66stored\x60"
    )
    sink = folder(offer("token"))
    assert sink.offset == 40
    finish(sink)


def test_bytes_past_the_record_are_dropped(folder):
    token = interrupt(folder)
    private(folder.path)[0].write_bytes(DATA[:40] + b"unrecorded")
    assert finish(folder(offer(token))).path.read_bytes() == DATA


def test_a_short_partial_starts_again(folder):
    token = interrupt(folder)
    private(folder.path)[0].write_bytes(DATA[:39])
    assert_starts_again(folder, token)


def test_a_partial_whose_digest_differs_shows_it_and_can_be_deleted(folder):
    token = interrupt(folder)
    private(folder.path)[0].write_bytes(bytes(40))
    sink = folder(offer(token))
    assert digest(sink.read(0, 40)) != sink.sha256
    sink.close(keep=False)
    assert private(folder.path) == private(folder.path, "record") == []
    assert_starts_again(folder, token)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(b"\xff")])
def test_a_missing_or_unreadable_record_starts_again(folder, damage):
    token = interrupt(folder)
    damage(private(folder.path, "record")[0])
    assert_starts_again(folder, token)


def test_a_partial_with_a_second_name_is_never_truncated(folder):
    token = interrupt(folder)
    [partial] = private(folder.path)
    partial.write_bytes(DATA)
    os.link(partial, folder.path / "renamed.bin")
    assert_starts_again(folder, token)
    assert (folder.path / "renamed.bin").read_bytes() == DATA


@pytest.mark.parametrize("data", [b"", DATA])
def test_a_lost_confirmation_is_given_again_without_a_second_copy(folder, data):
    first = folder(offer(size=len(data)))
    stored = finish(first, data)
    again = Folder(folder.path)(offer(first.token, size=len(data)))
    assert again.offset == len(data)
    assert finish(again, data) == stored
    assert visible(folder.path) == {"a.bin": data}


def test_forgetting_a_finished_transfer_leaves_its_file(folder):
    first = folder(offer())
    finish(first)
    folder(offer(first.token)).close(keep=False)
    assert visible(folder.path) == {"a.bin": DATA}
    assert_starts_again(folder, first.token)


@pytest.mark.parametrize("change", [os.unlink, lambda path: path.write_bytes(b"edited")])
def test_a_published_file_that_changed_is_not_confirmed(folder, change):
    first = folder(offer())
    change(finish(first).path)
    assert_starts_again(folder, first.token)


@pytest.mark.skipif(sys.platform == "win32", reason="making a symlink takes a privilege")
def test_a_published_file_replaced_by_a_symlink_is_not_read(folder):
    first = folder(offer())
    path = finish(first).path
    path.symlink_to(path.rename(folder.path / "elsewhere"))
    assert_starts_again(folder, first.token)


@pytest.mark.parametrize("token", ["unknown", "../../x", "\ud800", "x" * 100_000], ids=len)
def test_an_unknown_token_starts_from_zero(folder, token):
    assert_starts_again(folder, token)


@pytest.mark.parametrize("change", [{"size": 99}, {"name": "b.bin"}])
def test_a_token_for_another_name_or_size_starts_again_and_frees_the_partial(folder, change):
    token = interrupt(folder)
    sink = folder(offer(token, **change))
    assert (sink.offset, sink.token == token) == (0, False)
    sink.close(keep=False)
    assert private(folder.path) == []


def test_another_users_token_starts_from_zero_and_harms_nothing(tmp_path):
    store = Store(tmp_path)
    token = interrupt(store.folder("ann"))
    assert_starts_again(store.folder("bob"), token)
    foreign = Folder(tmp_path / "ann")(offer(token))
    assert foreign.offset == 0
    foreign.close(keep=False)
    own = store.folder("ann")(offer(token))
    assert own.offset == 40
    finish(own)


def test_a_full_disk_fails_one_transfer_which_then_resumes(folder, monkeypatch):
    sink, other = folder(offer()), folder(offer(name="b.bin"))
    sink.write(DATA[:40])
    write, room, full = os.write, iter([3]), failing(errno.ENOSPC)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda fd, data: write(fd, data[: next(room, 0) or full()]))
        with pytest.raises(OSError, match="No space"):
            sink.write(DATA[40:])
    sink.checkpoint(40, digest(DATA[:40]))
    sink.close(keep=True)
    finish(other)
    resumed = folder(offer(sink.token))
    assert resumed.offset == 40
    finish(resumed)
    assert visible(folder.path) == {"a.bin": DATA, "b.bin": DATA}


@pytest.mark.parametrize("call", ["write", "publish", "close"])
def test_a_failed_checkpoint_is_reported_next_and_never_trusted(folder, monkeypatch, call):
    sink = folder(offer(interrupt(folder)))
    sink.write(DATA[40:])
    with monkeypatch.context() as patch:
        patch.setattr(disk, "sync", failing())
        sink.checkpoint(100, digest(DATA))
        await_checkpoints()
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        getattr(sink, call)({"write": b"", "publish": digest(DATA), "close": True}[call])
    sink.close(keep=True)
    resumed = folder(offer(sink.token))
    assert (resumed.offset, visible(folder.path)) == (40, {})
    finish(resumed)


def test_a_failed_last_fsync_falls_back_to_the_checkpoint(folder, monkeypatch):
    sink = folder(offer(interrupt(folder)))
    sink.write(DATA[40:])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(disk, "sync", failing())
        sink.publish(digest(DATA))
    sink.checkpoint(100, digest(DATA))
    sink.close(keep=True)
    resumed = folder(offer(sink.token))
    assert (resumed.offset, visible(folder.path)) == (40, {})
    finish(resumed)


def test_a_slow_checkpoint_holds_up_no_write_and_ends_before_close(folder, monkeypatch):
    sink, go = folder(offer()), threading.Event()
    monkeypatch.setattr(disk, "sync", lambda fd: go.wait())
    for end in (10, 20, 30):
        sink.write(DATA[end - 10 : end])
        sink.checkpoint(end, digest(DATA[:end]))
    go.set()
    sink.close(keep=True)
    assert "jac-checkpoint" not in [thread.name for thread in threading.enumerate()]
    resumed = folder(offer(sink.token))
    assert resumed.offset == 30
    finish(resumed)


def test_a_reconnect_takes_over_and_the_old_sink_can_do_no_harm(folder):
    old = folder(offer(interrupt(folder)))
    old.write(DATA[40:50])
    new = Folder(folder.path)(offer(old.token))
    for call in (lambda: old.write(b"x"), lambda: old.checkpoint(50, ""), lambda: old.publish("")):
        with pytest.raises(TransferError, match="interrupted"):
            call()
    old.close(keep=False)
    assert new.offset == 40
    assert finish(new).path.read_bytes() == DATA


def test_a_takeover_waits_for_the_running_write(folder, monkeypatch):
    old = folder(offer(interrupt(folder)))
    writing, taken, write_all = threading.Event(), threading.Event(), disk.write_all

    def late(fd, data):
        if data == b"late":
            writing.set()
            taken.wait(0.1)
        write_all(fd, data)

    monkeypatch.setattr(disk, "write_all", late)
    thread = threading.Thread(target=old.write, args=(b"late",))
    thread.start()
    writing.wait()
    new = folder(offer(old.token))
    taken.set()
    thread.join()
    assert finish(new).path.read_bytes() == DATA


HOLDER = """
import sys
from jac_bindings.store import Folder
from jac_proto.transfer.storage import Offer
sink = Folder(sys.argv[1])(Offer("a.bin", 100, token=input()))
print(sink.offset, flush=True)
input()
"""


def test_a_holder_in_another_process_means_busy_until_it_dies(folder):
    token = interrupt(folder)
    command = [sys.executable, "-c", HOLDER, folder.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        print(token, file=it.stdin, flush=True)
        assert it.stdout.readline() == "40\n"
        with pytest.raises(TransferError, match="busy"):
            folder(offer(token))
        Folder(folder.path, Limits(resume_lifetime=1e-9)).sweep()
        it.kill()
    resumed = folder(offer(token))
    assert resumed.offset == 40
    finish(resumed)


def test_a_folder_locked_for_too_long_is_busy(folder):
    interrupt(folder)
    lock = disk.try_lock(str(folder.path / ".jac" / "tally"))
    with pytest.raises(TransferError, match="busy"):
        Folder(folder.path, Limits(stall_timeout=0.01))(offer())
    disk.unlock(lock)


def test_a_record_is_replaced_and_removed_while_someone_reads_it(tmp_path):
    def read_slowly():
        threading.Timer(0.05, path.open("rb").close).start()

    (path := tmp_path / "record").write_bytes(b"old")
    read_slowly()
    disk.save(str(path), b"new", str(tmp_path / "draft"), durable=False)
    assert disk.load(str(path)) == b"new"
    read_slowly()
    disk.remove(str(path))
    assert os.listdir(tmp_path) == []
