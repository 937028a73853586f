"""Publishing, quotas and sweeping."""

import errno
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from jac_bindings.store import Folder, Store, disk
from jac_proto.errors import TransferError
from jac_proto.limits import Limits
from jac_proto.model import StoredFile
from jac_proto.transfer.storage import Offer
from tests.store.support import (
    DATA,
    await_sweeps,
    digest,
    failing,
    finish,
    interrupt,
    offer,
    private,
    visible,
)


@pytest.fixture(params=["links", "no links", "no links or safe rename"])
def any_filesystem(request, monkeypatch):
    if request.param != "links":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    if "rename" in request.param:
        if sys.platform == "win32":
            pytest.skip("every rename is safe on Windows")
        monkeypatch.setattr(disk, "_rename_new", lambda old, new: False)


@pytest.mark.parametrize("data", [b"", b"x", b"\r\n\x1a" * 2**19], ids=len)
def test_a_file_appears_only_when_published(tmp_path, data, any_filesystem):
    path = tmp_path / "new" / "inbox"
    sink = Folder(path)(Offer("a.png", len(data), "image/png"))
    sink.write(data)
    assert visible(path) == {}
    stored = sink.publish(digest(data))
    sink.close(keep=True)
    assert stored == StoredFile("a.png", len(data), digest(data), "image/png", path / "a.png")
    assert visible(path) == {"a.png": data}
    assert private(path) == []


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("三叶虫🦕.png", "三叶虫🦕.png"),
        ("../../out", "out"),
        ("NUL", "_NUL"),
        (".jac", "_.jac"),
        ("长" * 500 + ".txt", "长" * 65 + ".txt"),
    ],
    ids=range(5),
)
def test_a_peer_never_chooses_a_path(tmp_path, name, stored):
    assert finish(Folder(tmp_path)(offer(name=name))).path == tmp_path / stored
    assert visible(tmp_path) == {stored: DATA}


def test_uploads_of_one_name_at_once_all_survive(tmp_path, any_filesystem):
    def upload(number):
        return finish(Folder(tmp_path)(offer(size=1)), bytes([number])).name

    with ThreadPoolExecutor(4) as pool:
        names = list(pool.map(upload, range(24)))
    assert visible(tmp_path) == {name: bytes([number]) for number, name in enumerate(names)}
    assert {"a.bin", "a (23).bin"} < set(names)
    assert len(set(names)) == 24


def test_a_name_taken_at_the_last_moment_is_not_overwritten(tmp_path, monkeypatch, any_filesystem):
    publish = disk.publish

    def raced(partial, path):
        (tmp_path / "a.bin").write_bytes(b"theirs")
        publish(partial, path)

    monkeypatch.setattr(disk, "publish", raced)
    finish(Folder(tmp_path)(offer()))
    assert visible(tmp_path) == {"a.bin": b"theirs", "a (1).bin": DATA}


def test_a_failed_rename_gives_the_reserved_name_back(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with pytest.raises(FileNotFoundError):
        disk.publish(str(tmp_path / "missing"), str(tmp_path / "a.bin"))
    assert visible(tmp_path) == {}


@pytest.mark.skipif(sys.platform == "win32", reason="making a symlink takes a privilege")
def test_a_symlink_at_the_destination_is_not_followed(tmp_path, any_filesystem):
    folder = Folder(tmp_path / "inbox")
    (tmp_path / "target").write_bytes(b"mine")
    (folder.path / "a.bin").symlink_to(tmp_path / "target")
    (folder.path / "a (1).bin").symlink_to(tmp_path / "dangling")
    assert finish(folder(offer())).name == "a (2).bin"
    assert visible(tmp_path) == {"target": b"mine"}


@pytest.mark.skipif(sys.platform == "win32", reason="making a symlink takes a privilege")
def test_a_symlink_in_place_of_the_private_folder_is_refused(tmp_path):
    folder = Folder(tmp_path / "inbox")
    (folder.path / ".jac").symlink_to(tmp_path)
    with pytest.raises(OSError, match="must be a real folder"):
        folder(offer())
    assert visible(tmp_path) == {}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_partials_are_private_and_the_token_is_not_on_the_disk(tmp_path):
    token = interrupt(Folder(tmp_path))
    assert len(token) >= 22
    assert (tmp_path / ".jac").stat().st_mode & 0o777 == 0o700
    assert token not in repr(visible(tmp_path / ".jac"))


def test_a_partial_that_something_else_changed_is_not_published(tmp_path):
    sink = Folder(tmp_path)(offer())
    sink.write(DATA)
    os.truncate(private(tmp_path)[0], 50)
    with pytest.raises(TransferError, match="bad_partial"):
        sink.publish(digest(DATA))
    sink.close(keep=False)
    assert visible(tmp_path) == {}


@pytest.mark.parametrize("kind", [Folder, Store])
@pytest.mark.parametrize("path", ["file", "file/below"])
def test_a_path_that_cannot_be_a_folder_is_named(tmp_path, kind, path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"^cannot keep files in .*file.*: .+$"):
        kind(tmp_path / path)


def test_a_folder_deleted_while_serving_comes_back(tmp_path):
    folder = Store(tmp_path / "files").folder("ann")
    finish(folder(offer()))
    shutil.rmtree(tmp_path / "files")
    assert finish(folder(offer())).path == tmp_path / "files" / "ann" / "a.bin"


def test_asking_for_a_users_folder_and_tokens_touches_nothing(tmp_path):
    store = Store(tmp_path)
    assert store.folder("../ann") is store.folder("../ann")
    assert store.folder("../ann").path.parent == tmp_path
    store.tokens("ann")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("limit", ["max_file_size", "max_partial_bytes"])
def test_a_file_past_a_size_limit_is_too_large(tmp_path, limit):
    folder = Folder(tmp_path, Limits(**{limit: 100}))
    with pytest.raises(TransferError, match=f"{limit}.*too_large"):
        folder(offer(size=101))
    assert finish(folder(offer())).size == 100


@pytest.mark.parametrize(
    ("limit", "value"),
    [("max_partials", 2), ("max_partial_bytes", 200), ("max_published_bytes", 200)],
)
def test_a_quota_binds_one_user_across_processes_and_lets_resumes_in(tmp_path, limit, value):
    one, two = [Store(tmp_path, Limits(**{limit: value})) for _ in range(2)]
    token = interrupt(one.folder("ann"))
    interrupt(two.folder("ann"))
    with pytest.raises(TransferError, match=f"{limit}.*no_space"):
        one.folder("ann")(offer(size=1))
    finish(one.folder("bob")(offer()))
    two.folder("ann")(offer(token)).close(keep=False)
    assert finish(one.folder("ann")(offer())).size == 100


def test_published_files_count_on_a_server_until_they_are_deleted(tmp_path):
    limits = Limits(max_published_bytes=250)
    folder = Store(tmp_path, limits).folder("ann")
    first, _ = finish(folder(offer())), finish(folder(offer()))
    with pytest.raises(TransferError, match="max_published_bytes"):
        folder(offer())
    first.path.unlink()
    finish(folder(offer()))
    assert finish(Folder(folder.path, limits)(offer())).name == "a (2).bin"


def test_neither_offers_nor_refusals_count_the_folder_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fd: None)
    folders = [Store(tmp_path, Limits(max_published_bytes=1000)).folder("ann") for _ in range(2)]
    listdir, listed = os.listdir, []
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(listdir(path)) or listdir(path))
    for number in range(500):
        finish(folders[number % 2](offer(name=str(number), size=1)), b"x")
    assert len(listed) < 20
    for _ in range(100):
        with pytest.raises(TransferError, match="no_space"):
            folders[0](offer(size=600))
    assert len(listed) < 100 * 150


def test_free_space_must_cover_the_file_the_running_ones_and_the_margin(tmp_path, monkeypatch):
    usage = SimpleNamespace(total=9999, free=1150)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    folder = Folder(tmp_path, Limits(min_free_space=1000))
    token = interrupt(folder)
    running = folder(offer())
    for refused in (offer(size=51), offer(token)):
        with pytest.raises(TransferError, match=r"min_free_space.*no_space"):
            folder(refused)
    running.close(keep=False)
    usage.free = 1060
    assert finish(folder(offer(token))).size == 100


def test_a_sweep_removes_the_expired_and_keeps_the_rest(tmp_path, pass_days):
    folder = Folder(tmp_path)
    interrupt(folder)
    finish(folder(offer()))
    running = folder(offer(name="running"))
    pass_days(6)
    fresh = interrupt(folder)
    assert len(private(tmp_path)) == 3
    pass_days(2)
    folder.sweep()
    assert len(private(tmp_path)) == len(private(tmp_path, "record")) == 2
    finish(running)
    finish(folder(offer(fresh)))
    assert visible(tmp_path) == dict.fromkeys(["a.bin", "a (1).bin", "running"], DATA)


def test_a_sweep_removes_orphans_and_empty_partials_but_no_stranger(tmp_path):
    folder = Folder(tmp_path)
    folder.sweep()
    assert list(tmp_path.iterdir()) == []
    interrupt(folder)
    private(tmp_path, "record")[0].unlink()
    interrupt(folder, at=0)
    (tmp_path / ".jac" / "notes.record").touch()
    folder.sweep()
    assert sorted(os.listdir(tmp_path / ".jac")) == ["notes.record", "swept", "tally"]


def test_an_offer_sweeps_for_users_who_never_came_back(tmp_path, pass_days, caplog):
    store = Store(tmp_path)
    interrupt(store.folder("Ann"))
    store.tokens("Ann").put("0" * 32, "token")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / ".jac").touch()
    pass_days(8)
    finish(Store(tmp_path).folder("bob")(offer()))
    await_sweeps()
    assert private(tmp_path) == private(tmp_path, "token") == []
    assert "could not sweep" in caplog.text


def test_a_filesystem_that_cannot_sync_a_folder_still_works(tmp_path, monkeypatch):
    def sync(fd):
        if os.path.samestat(os.fstat(fd), tmp_path.stat()):
            failing(errno.EINVAL)()

    monkeypatch.setattr(disk, "sync", sync)
    assert finish(Folder(tmp_path)(offer())).path.read_bytes() == DATA


@pytest.mark.parametrize("code", [errno.EXDEV, errno.EMLINK, errno.EROFS, errno.EIO, None])
def test_any_system_without_links_takes_the_rename_path(tmp_path, monkeypatch, code):
    if code:
        monkeypatch.setattr(os, "link", failing(code))
    else:
        monkeypatch.delattr(os, "link")
    assert finish(Folder(tmp_path)(offer())).path.read_bytes() == DATA


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_users_folders_are_private_and_so_are_those_of_earlier_releases(tmp_path):
    for path in ("old/.jac", "bare", "not ours"):
        (tmp_path / path).mkdir(parents=True)
    for path in tmp_path.iterdir():
        path.chmod(0o755)
    store = Store(tmp_path)
    for user in ("new", "bare"):
        finish(store.folder(user)(offer()))
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys([".jac", "old", "bare", "new"], 0o700) | {"not ours": 0o755}


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_a_mount_without_permissions_works_and_is_reported_once(tmp_path, monkeypatch, caplog):
    (tmp_path / "ann").mkdir()
    (tmp_path / "ann").chmod(0o777)
    monkeypatch.setattr(type(tmp_path), "chmod", failing(errno.EPERM))
    folder = Store(tmp_path).folder("ann")
    assert [finish(folder(offer())).size for _ in range(2)] == [100, 100]
    assert caplog.text.count("other accounts can read") == 1


def test_an_offer_does_not_wait_for_the_sweep(tmp_path, pass_days, monkeypatch):
    interrupt(Store(tmp_path).folder("ann"))
    pass_days(8)
    sweep, uploaded = Folder.sweep, threading.Event()
    monkeypatch.setattr(Folder, "sweep", lambda self: uploaded.wait(5) and sweep(self))
    finish(Store(tmp_path).folder("bob")(offer()))
    uploaded.set()
    await_sweeps()
    assert private(tmp_path) == []


def test_an_offer_that_needs_the_room_of_expired_partials_gets_it(tmp_path, pass_days):
    folder = Folder(tmp_path, Limits(max_partials=1))
    interrupt(folder)
    pass_days(8)
    assert finish(folder(offer())).size == 100
    await_sweeps()
