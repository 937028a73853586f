"""Running transfers reserve their room on the disk, across users and processes."""

import errno
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jac_bindings.store import Store
from jac_proto.errors import TransferError
from jac_proto.limits import MIB, Limits
from tests.store.support import digest, failing, finish, offer

LARGE = offer(size=200 * MIB)


@pytest.fixture
def usage(monkeypatch):
    usage = SimpleNamespace(total=300 * MIB, free=300 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return usage


@pytest.mark.parametrize("stores", [1, 2], ids=["one process", "two"])
def test_the_second_user_is_refused_until_the_first_stops(tmp_path, usage, stores):
    stores = [Store(tmp_path) for _ in range(stores)]
    ann, bob = stores[0].folder("ann"), stores[-1].folder("bob")
    running = ann(LARGE)
    with pytest.raises(TransferError, match="no_space"):
        bob(LARGE)
    assert finish(bob(offer())).size == 100
    running.close(keep=True)
    bob(LARGE).close(keep=False)
    assert list(tmp_path.glob(".jac/reserved/*")) == list(tmp_path.glob("bob/.jac/*.jacpart")) == []


def test_written_bytes_are_not_counted_twice(tmp_path, usage):
    ann, bob = [Store(tmp_path, Limits(min_free_space=1)).folder(user) for user in ("ann", "bob")]
    running = ann(offer(size=4 * MIB))
    running.write(data := bytes(2 * MIB))
    running.checkpoint(len(data), digest(data))
    usage.free = 2 * MIB + 101
    assert finish(bob(offer())).size == 100
    running.close(keep=False)


def test_a_process_that_died_reserves_nothing(tmp_path, usage):
    program = (
        "import os, sys; from jac_bindings.store import Store; from jac_proto import Offer;"
        f"sink = Store(sys.argv[1]).folder('ann')(Offer('a', {LARGE.size})); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert len(list(tmp_path.glob(".jac/reserved/*"))) == 1
    Store(tmp_path).folder("bob")(LARGE).close(keep=False)
    assert list(tmp_path.glob(".jac/reserved/*")) == []


@pytest.mark.parametrize(
    "answer", [lambda _: SimpleNamespace(total=0, free=0), failing(errno.ENOSYS)]
)
def test_a_mount_that_reports_no_size_is_not_full(tmp_path, monkeypatch, answer):
    monkeypatch.setattr(shutil, "disk_usage", answer)
    assert finish(Store(tmp_path).folder("ann")(offer())).size == 100
