"""`jac-proto send`."""

import hashlib
import os
import re

from benchmarks.relay import Relay
from jac_bindings.models import echo
from jac_bindings.threads import serve
from tests.cli.terminals import terminal
from tests.commands import KEY, command


def test_it_prints_digests_and_sending_again_makes_no_second_copy(server, tmp_path):
    files = {"空.txt": b"", "some.bin": os.urandom(100_000)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    expected = {f"{hashlib.sha256(data).hexdigest()} {name}" for name, data in files.items()}
    runs = [command("send", server.ws_url, *files, cwd=tmp_path) for _ in range(2)]
    for run in runs:
        assert (run.status, set(run.out.splitlines())) == (0, expected)
    assert runs[0].err == ""  # No bar where there is no terminal.
    assert [path.read_bytes() for path in server.folder.glob("*/some*")] == [files["some.bin"]]


def test_one_refused_file_fails_the_command_but_not_the_others(tmp_path):
    for name in ("no", "yes"):
        (tmp_path / name).write_text(name)
    options = {"files": tmp_path / "server", "accept_file": lambda offer: offer.name == "yes"}
    with serve(echo, keys=KEY, **options) as server:
        run = command("send", server.ws_url, "no", "yes", cwd=tmp_path)
    assert run.status == 1 and run.out.endswith(" yes\n")
    assert re.search(r"jac-proto: no: .*\(refused\)\n$", run.err)


def test_it_says_when_it_reconnects(server, tmp_path):
    (path := tmp_path / "cut.bin").write_bytes(data := os.urandom(4_000_000))
    with Relay(server.port) as relay:
        relay.cut_after(2_000_000, "up")
        run = command("send", f"ws://127.0.0.1:{relay.port}", path)
    assert run.status == 0
    assert re.fullmatch(r".*connection.*; connecting again\n", run.err)
    assert [path.read_bytes() == data for path in server.folder.glob("*/cut*")] == [True]


def test_a_terminal_gets_a_bar_and_ctrl_c_keeps_the_partial(server, tmp_path):
    (path := tmp_path / "slow.bin").write_bytes(data := os.urandom(20_000_000))
    with Relay(server.port, rate=2_000_000) as relay:
        url = f"ws://127.0.0.1:{relay.port}"
        with terminal("send", url, path) as user:
            user.expect("MB/s]")
            user.type("\x03")
            user.expect("run the same command again")
            assert user.process.wait(20) == 130
        assert re.search(rb"slow.bin: +\d+%.*<\d\d:\d\d", user.screen)
        relay.rate = 1e9
        run = command("send", url, path)
    assert run.status == 0 and "resuming slow.bin at" in run.err
    assert [path.read_bytes() == data for path in server.folder.glob("*/slow*")] == [True]


def test_names_keep_their_spaces(server, tmp_path):
    names = ["two  spaces", "全角\u3000空格", "9.41\u202fAM.png"]
    for name in names:
        (tmp_path / name).touch()
    run = command("send", server.ws_url, *names, cwd=tmp_path)
    assert {line[65:] for line in run.out.splitlines()} == set(names)
