"""Things to send, and the memory of their tokens."""

import contextlib
import io
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jac_bindings.store import Store, Tokens, as_source, state_folder
from jac_proto.errors import LocalProtocolError
from jac_proto.limits import Limits
from tests.store.support import DATA, await_sweeps, digest, private


@pytest.fixture
def path(tmp_path):
    (tmp_path / "化石.PNG").write_bytes(DATA)
    return tmp_path / "化石.PNG"


@pytest.fixture
def tokens(tmp_path):
    return Tokens(tmp_path / "state" / "tokens", "peer")


@pytest.fixture(params=["path", "str", "bytes", "bytearray", "file", "BytesIO", "spooled"])
def thing(request, path):
    with path.open("rb") as file, tempfile.SpooledTemporaryFile() as spooled:
        spooled.write(DATA)
        things = {"path": path, "str": str(path), "bytes": DATA, "bytearray": bytearray(DATA)}
        yield (things | {"file": file, "BytesIO": io.BytesIO(DATA), "spooled": spooled})[
            request.param
        ]


def attempt(thing, tokens, new=None, name="a"):
    """The token that an attempt starts with. It is then given `new`."""
    source = as_source(thing, name, tokens)
    source.open()
    token = source.token
    if new is not None:
        source.remember(new or None)
    source.close()
    return token


def test_every_kind_of_source_reads_whole_and_can_be_opened_again(thing, tokens):
    source = as_source(thing, "a.txt", tokens)
    assert as_source(source, None, tokens) is source
    for _ in range(2):
        assert source.open() == 100
        assert (source.read(90, 20), source.read(0, 5)) == (DATA[90:], DATA[:5])
        assert not source.changed()
        source.close()


def test_every_kind_of_source_finds_its_token_again_until_it_is_void(thing, tokens):
    assert attempt(thing, tokens, "first") is None
    assert attempt(thing, tokens, "") == "first"
    assert attempt(thing, tokens) is None


def test_the_name_and_type_come_from_the_file(path, tokens):
    with path.open("rb") as file:
        for source in (as_source(path, None, tokens), as_source(file, None, tokens)):
            assert (source.name, source.mime) == ("化石.PNG", "image/png")
    assert as_source(b"", "data:text/html,x", tokens).mime is None


@pytest.mark.parametrize(
    ("thing", "cause"),
    [(b"x", "need a name"), (io.BytesIO(), "need a name"), (io.StringIO(), "binary"), (3, "int")],
)
def test_what_cannot_be_sent_is_refused_at_once(thing, cause, tokens):
    with pytest.raises(LocalProtocolError, match=cause):
        as_source(thing, None, tokens)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (str, r"(Errno|WinError) 2\]"),
        (os.mkdir, "folder"),
        (getattr(os, "mkfifo", None), "regular"),
    ],
)
def test_a_path_that_is_no_regular_file_fails_by_name(tmp_path, tokens, make, cause):
    if make is None:
        pytest.skip("needs mkfifo")
    make(str(tmp_path / "odd"))
    source = as_source(tmp_path / "odd", None, tokens)
    with pytest.raises(OSError, match=f"{cause}.*odd"):
        source.open()


def test_a_pipe_a_closed_file_and_a_write_only_one_fail_by_name(path, tokens):
    reader, writer = os.pipe()
    os.close(writer)
    with open(reader, "rb") as pipe, path.open("ab") as write_only:
        for file in (pipe, write_only):
            with pytest.raises(OSError, match="odd must be open"):
                as_source(file, "odd", tokens).open()
    with pytest.raises(OSError, match="odd must be open"):
        as_source(write_only, "odd", tokens).open()


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("data", [DATA[:50], DATA[::-1], DATA * 2], ids=len)
def test_a_change_while_sending_is_noticed(path, tokens, data, opened):
    os.utime(path, (1, 1))
    with path.open("rb") as file:
        source = as_source(file if opened else path, None, tokens)
        source.open()
        path.write_bytes(data)
        assert source.changed()
        source.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_that_only_claims_to_be_empty_is_not_sent_as_empty(tokens):
    source = as_source("/proc/self/status", None, tokens)
    assert (source.open(), source.changed()) == (0, True)
    source.close()


def test_a_buffer_may_be_reused_at_once(tokens):
    buffer = bytearray(DATA)
    source = as_source(buffer, "a", tokens)
    buffer.clear()
    assert source.read(0, source.open()) == DATA
    source.close()


def test_two_transfers_of_one_file_object_do_not_disturb_each_other(path, tokens):
    def read(offset):
        source = as_source(file, None, tokens)
        return {source.read(offset, 10) for _ in range(2000)}

    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read, [0, 50])) == [{DATA[:10]}, {DATA[50:60]}]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_token_belongs_to_one_peer_file_and_name_and_expires(path, on_disk, pass_days):
    def tokens(peer="one"):
        return Tokens(path.parent / "state" if on_disk else None, peer)

    attempt(path, tokens(), "\ud800token")
    assert attempt(path, tokens("two")) is None
    assert attempt(path, tokens(), name="b") is None
    assert attempt(DATA, tokens()) is None
    with contextlib.chdir(path.parent):
        assert attempt(path.name, tokens()) == "\ud800token"
    pass_days(8)
    assert attempt(path, tokens()) is None


def test_a_token_left_by_version_1_is_found(path, tmp_path):
    real = os.path.realpath(path)
    key = digest(f"4:peer1:a{len(real)}:{real}".encode())[:32]
    stored = b"\xa3\x61v\x01\x65token\x43abc\x64time\x1a\xff\xff\xff\xff"
    (tmp_path / f"{key}.token").write_bytes(stored)
    assert attempt(path, Tokens(tmp_path, "peer")) == "abc"
    (tmp_path / f"{key}.token").write_bytes(stored.replace(b"abc", b"\xff\xff\xff"))
    assert attempt(path, Tokens(tmp_path, "peer")) is None


def test_a_file_sent_twice_at_once_does_not_take_over_from_itself(path):
    first = as_source(path, "a", Tokens(None, "peer"))
    first.open()
    first.remember("first")
    assert attempt(path, Tokens(None, "peer"), "second") is None
    first.close()
    assert attempt(path, Tokens(None, "peer")) == "first"


def test_a_servers_new_session_takes_over_from_one_that_seems_alive(path, tmp_path):
    store = Store(tmp_path)
    first = as_source(path, "a", store.tokens("ann"))
    first.open()
    first.remember("first")
    assert attempt(path, store.tokens("ann")) == "first"
    assert attempt(path, store.tokens("bob")) is None
    first.close()


def test_memory_is_bounded_in_count_and_size(path):
    tokens = Tokens(None, "peer", Limits(max_session_files=2))
    for name in "abc":
        attempt(path, tokens, name, name)
    attempt(path, tokens, "x" * 5000, "d")
    assert [attempt(path, tokens, name=name) for name in "abcd"] == [None, "b", "c", None]


def test_new_tokens_sweep_old_ones(path, tokens, tmp_path, pass_days):
    attempt(path, tokens, "old")
    [old] = private(tmp_path, "token")
    pass_days(8)
    attempt(path, tokens, "new", "b")
    await_sweeps()
    assert not old.exists()


def test_a_state_folder_that_cannot_be_written_costs_one_warning(path, caplog):
    tokens = Tokens(path / "state", "peer")
    attempt(path, tokens, "first")
    assert attempt(path, tokens, "secret") == "first"
    assert len(caplog.records) == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("platform", "usual"),
    [("linux", ".local/state"), ("darwin", "Library/Application Support"), ("win32", "Local")],
)
def test_the_state_folder_is_the_platforms_unless_xdg_says(monkeypatch, tmp_path, platform, usual):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("LOCALAPPDATA", str(Path.home() / "Local"))
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert state_folder() == Path.home() / usual / "jac-proto"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert state_folder() == tmp_path / "jac-proto"
