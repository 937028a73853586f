"""`jac-proto serve` and its key file."""

import json
import logging
import signal
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from jac_bindings.cli.keyfile import read_keys
from jac_bindings.cli.logs import _TextFormatter
from jac_bindings.threads import connect
from jac_proto import HandshakeError, LocalProtocolError
from tests.commands import KEY, command, serving


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot signal one process")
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


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
def test_sighup_takes_new_keys_and_a_new_certificate_or_if_either_is_bad_neither(tmp_path):
    def reload(key_lines, chain):
        keys.write_text(key_lines)
        cert.write_bytes(chain)
        server.process.send_signal(signal.SIGHUP)
        return next(line for line in server.process.stderr if "reloaded" in line)

    def identity():
        authority, context = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(context)
        return authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes(), context

    (old_chain, old), (new_chain, new) = identity(), identity()
    (keys := tmp_path / "keys").write_text("ann first\nann second\n")
    (cert := tmp_path / "cert.pem").write_bytes(old_chain)
    with (
        serving("--cert", cert, "--key-file", keys, stderr=subprocess.PIPE) as server,
        connect(server.ws_url, api_key="first", ssl=old) as first,
        connect(server.ws_url, api_key="second", ssl=old) as second,
    ):
        assert "nothing was reloaded" in reload("ann second\n", b"no certificate")
        assert "line 2" in reload("ann second\nbroken\n", new_chain)
        with connect(server.ws_url, api_key="first", ssl=old):
            assert first.ask("hi").result().text == "hi"
        assert "nothing" not in reload("ann second\nbob third\n", new_chain)
        assert (list(first.events()), second.ask("hi").result().text) == ([], "hi")
        with (
            connect(server.ws_url, api_key="third", ssl=new),
            pytest.raises(HandshakeError, match="401"),
        ):
            connect(server.ws_url, api_key="first", ssl=new).open()


@pytest.mark.parametrize("as_json", [False, True])
def test_each_request_is_one_line_on_stderr(as_json):
    words = ["--origin", "https://app.example", "--max-user-memory", "1", *["--log-json"] * as_json]
    with serving(*words, stderr=subprocess.PIPE) as server:
        headers = {"Authorization": f"Bearer {KEY}", "Origin": "https://app.example"}
        for text in ("hush hush", "a" * 500_000):
            fields = {"input": text, "model": "a\nb"}
            reply = httpx.post(server.url + "/v1/responses", json=fields, headers=headers)
            assert reply.headers["access-control-allow-origin"] == "https://app.example"
        server.process.terminate()
        served, refused = server.process.stderr.read().splitlines()
    assert KEY not in served and "hush" not in served
    if as_json:
        assert json.loads(served).items() >= {"model": "a\nb", "input_tokens": 2}.items()
        assert json.loads(refused)["outcome"] == "max_user_memory"
    else:
        assert " response user=default outcome=completed " in served
        assert refused.endswith(" refusal user=default outcome=max_user_memory")


def test_an_exception_that_quotes_a_peer_cannot_forge_a_line():
    record = logging.makeLogRecord({"msg": "failed: a\n2027 turn\u2028turn\rturn"})
    assert _TextFormatter().format(record) == "failed: a\n    2027 turn\n    turn\\rturn"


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
