"""Listing, finding and deleting one user's finished files."""

import hashlib
import sys

import pytest

from jac_bindings.store import Store, Uploads
from jac_bindings.store.ledger import Ledger
from jac_proto import Limits, MemorySource
from jac_proto.testing import Pair


@pytest.fixture
def folder(tmp_path):
    inbox = Store(tmp_path).folder("ann")
    pair = Pair(server={"inbox": inbox})
    for name, data in ("b", b"tooth"), ("a", b"rib"):
        assert pair.upload(MemorySource(name, data)).file
    return inbox.path


def counted(folder):
    ledger = Ledger(folder, Limits(), on_server=True)
    with ledger.locked():
        return ledger._read().published_bytes


def test_a_deletion_lowers_the_tally_by_the_files_size(folder):
    uploads = Uploads(folder)
    assert list(uploads.sizes().items()) == [("a", 3), ("b", 5)] and counted(folder) == 8
    assert [uploads.delete("b"), uploads.delete("b")] == [True, False]
    assert counted(folder) == 3
    (folder / "by hand").write_bytes(bytes(100))
    assert uploads.delete("by hand") and counted(folder) == 3


def test_the_digest_is_that_of_the_bytes_that_are_there_now(folder):
    assert Uploads(folder).find("a").sha256 == hashlib.sha256(b"rib").hexdigest()
    (folder / "new").write_bytes(b"jaw")
    (folder / "new").replace(folder / "a")
    assert Uploads(folder).find("a").sha256 == hashlib.sha256(b"jaw").hexdigest()


@pytest.mark.skipif(sys.platform == "win32", reason="making a symlink takes a privilege")
def test_no_name_reaches_a_link_a_folder_or_the_private_files(folder):
    (folder / "link").symlink_to(folder / "a")
    (folder / "sub").mkdir()
    uploads = Uploads(folder)
    for name in "link", "sub", ".jac/tally", "../ann/a", "sub/../a", "", "a\0", "a" * 999, None:
        assert (uploads.path(name), uploads.find(name), uploads.delete(name)) == (None, None, False)
    assert list(uploads.sizes()) == ["a", "b"]
