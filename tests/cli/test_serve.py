"""`jac-proto serve` and its key file."""

import signal

import pytest
import trustme

from jac_bindings.cli.keyfile import read_keys
from jac_bindings.threads import connect
from jac_proto import LocalProtocolError
from tests.commands import command, serving


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_prints_the_key_that_it_made_and_a_signal_ends_its_sessions_properly(number):
    with serving(JAC_API_KEY=None) as server:
        assert server.url == f"http://127.0.0.1:{server.port}"
        key = server.process.stdout.readline().strip().removeprefix("export JAC_API_KEY=")
        with connect(server.ws_url, api_key=key) as session:
            server.process.send_signal(number)
            assert list(session.events()) == []
        assert server.process.wait(20) == 0


def test_tls_and_a_key_file(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(roots := tmp_path / "roots.pem")
    chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    chain.write_to_path(tmp_path / "cert.pem")
    (tmp_path / "keys").write_text("ann key-of-ann\n")
    with serving("--cert", tmp_path / "cert.pem", "--key-file", tmp_path / "keys") as server:
        good = command("ask", server.ws_url, "hi", SSL_CERT_FILE=roots, JAC_API_KEY="key-of-ann\n")
        wrong_key = command("ask", server.url, "hi", SSL_CERT_FILE=roots)
        untrusted = command("ask", server.ws_url, "hi", JAC_API_KEY="key-of-ann")
    assert (good.status, good.out) == (0, "hi\n")
    for run, cause in ((wrong_key, "401"), (untrusted, "certificate was refused")):
        assert (run.status, run.err.count("\n")) == (1, 1) and cause in run.err


@pytest.mark.parametrize(
    "data",
    [
        "ann a=1\n小明 b:2\n",
        "\ufeffann a=1\r\n\r\n小明\tb:2",
        "# keys\n  ann   a=1  \r小明\u00a0b:2\n\n",
    ],
)
def test_a_key_file_reads_the_same_however_it_was_saved(data, tmp_path):
    (path := tmp_path / "keys").write_bytes(data.encode())
    assert read_keys(path) == {"ann": ["a=1"], "小明": ["b:2"]}


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"\nhush-hush==\n", "line 2: expected a user's name, a space"),
        (b"ann: hush-hush\n", "line 1: expected"),
        (b"ann hush\nbob hush\n", "line 2: another user has the same key"),
        (b"User Key\nann hush\n", "line 1: this looks like a heading"),
        (b"# none yet\n", "has no keys"),
        ("ann hush".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_key_file_names_the_cause_and_no_key(data, cause, tmp_path):
    (path := tmp_path / "keys").write_bytes(data)
    with pytest.raises(LocalProtocolError, match=cause) as caught:
        read_keys(path)
    assert "hush" not in str(caught.value).replace(str(path), "")
