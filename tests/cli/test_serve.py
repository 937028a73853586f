"""`jac-proto serve`."""

import json
import logging
import signal
import ssl
import subprocess
import sys

import attrs
import httpx
import pytest
import trustme

from jac_bindings.cli.serve import _TextFormatter
from jac_bindings.threads import connect
from jac_proto import HandshakeError, Limits
from tests.bindings.scripted import Scripted
from tests.commands import KEY, command, serving
from tests.responses.support import completed, delta, streamed

FIRST, SECOND, THIRD = (f"the-{which}-key-7Hq2x9" for which in ("first", "second", "third"))
needs_sighup = pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")


def hang_up(server, last_words="reloaded"):
    """Sends SIGHUP, and returns the log up to the line that has `last_words`."""
    server.process.send_signal(signal.SIGHUP)
    log = ""
    while last_words not in log:
        line = server.process.stderr.readline()
        assert line, log
        log += line
    return log


def admits(server, key):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.get(server.url + "/v1/models", headers=headers).status_code == 200


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot signal one process")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_prints_the_key_that_it_made_and_a_signal_ends_its_sessions_properly(number):
    with serving(JAC_API_KEY=None) as server:
        assert server.url == f"http://127.0.0.1:{server.port}"
        key = server.process.stdout.readline().strip().removeprefix("export JAC_API_KEY=")
        with connect(server.ws_url, api_key=key, reconnect=False) as session:
            server.process.send_signal(number)
            assert list(session.events()) == []
        assert server.process.wait(20) == 0


def test_tls_and_a_key_file(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(roots := tmp_path / "roots.pem")
    chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    chain.write_to_path(tmp_path / "cert.pem")
    (tmp_path / "keys").write_text(f"ann {FIRST}\n")
    with serving("--cert", tmp_path / "cert.pem", "--key-file", tmp_path / "keys") as server:
        good = command("ask", server.ws_url, "hi", SSL_CERT_FILE=roots, JAC_API_KEY=FIRST + "\n")
        wrong_key = command("ask", server.url, "hi", SSL_CERT_FILE=roots)
        untrusted = command("ask", server.ws_url, "hi", JAC_API_KEY=FIRST)
    assert (good.status, good.out) == (0, "hi\n")
    for run, cause in ((wrong_key, "401"), (untrusted, "certificate was refused")):
        assert (run.status, run.err.count("\n")) == (1, 1) and cause in run.err


@needs_sighup
def test_sighup_takes_new_keys_and_a_new_certificate_each_by_itself(tmp_path):
    def identity():
        authority, context = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(context)
        return authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes(), context

    (old_chain, old), (new_chain, new) = identity(), identity()
    (keys := tmp_path / "keys").write_text(f"ann {FIRST}\nann {SECOND}\n")
    (cert := tmp_path / "cert.pem").write_bytes(old_chain)
    with (
        serving("--cert", cert, "--key-file", keys, stderr=subprocess.PIPE) as server,
        connect(server.ws_url, api_key=FIRST, ssl=old) as first,
        connect(server.ws_url, api_key=SECOND, ssl=old) as second,
    ):
        keys.write_text(f"ann {SECOND}\nbob {THIRD}\n")
        cert.write_bytes(b"no certificate")
        assert "not reloaded" in hang_up(server, "not a PEM certificate")
        with pytest.raises(HandshakeError, match="401"):
            connect(server.ws_url, api_key=FIRST, ssl=old).open()
        assert (list(first.events()), second.ask("hi").result().text) == ([], "hi")
        keys.unlink()
        cert.write_bytes(new_chain)
        assert "the old ones still work" in hang_up(server, "cert.pem")
        with connect(server.ws_url, api_key=THIRD, ssl=new) as third:
            assert third.ask("hi").result().text == "hi"


@needs_sighup
@pytest.mark.parametrize(
    "line",
    [
        "bob REVOKED",
        "bob",
        f'bob "{SECOND}"',
        f"{SECOND} bob",
        f"{SECOND} robert.the.builder",
        f"b\udcf6b {SECOND}",
        f"bob {SECOND}\neve {SECOND}",
    ],
)
def test_at_sighup_a_bad_line_admits_nobody_and_the_others_take_effect(line, tmp_path):
    (keys := tmp_path / "keys").write_text(f"ann {FIRST}\nbob {SECOND}\n")
    with (
        serving("--key-file", keys, stderr=subprocess.PIPE) as server,
        connect(server.ws_url, api_key=FIRST) as ann,
        connect(server.ws_url, api_key=SECOND) as bob,
    ):
        keys.write_text(f"ann {FIRST}\n{line}\ncy {THIRD}\n", "utf-8", "surrogateescape")
        log = hang_up(server).replace(str(keys), "FILE")
        assert "FILE, line 2 admits nobody: " in log
        assert SECOND not in log and "REVOKED" not in log and "robert" not in log
        assert not any(admits(server, key) for key in (SECOND, line.split()[-1]))
        assert (list(bob.events()), ann.ask("hi").result().text) == ([], "hi")
        assert admits(server, THIRD)


@needs_sighup
@pytest.mark.parametrize("text", ["bob REVOKED\n", ""])
def test_at_sighup_a_file_with_no_valid_key_shuts_everyone_out_until_it_is_mended(text, tmp_path):
    (keys := tmp_path / "keys").write_text(f"bob {FIRST}\n")
    with (
        serving("--key-file", keys, stderr=subprocess.PIPE) as server,
        connect(server.ws_url, api_key=FIRST) as bob,
    ):
        keys.write_text(text)
        assert "every client is refused" in hang_up(server)
        assert not any(admits(server, key) for key in (FIRST, "REVOKED", KEY))
        assert list(bob.events()) == []
        keys.write_text(f"bob {SECOND}\n")
        hang_up(server)
        assert admits(server, SECOND)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "host.test"])
@pytest.mark.parametrize("key", ["hush", "key-for-your-clients", f'"{FIRST}"'])
def test_a_weak_key_is_refused_beyond_loopback(host, key, run_serve):
    status, err, servers = run_serve("--host", host, key=key)
    assert (status, servers) == (2, []) and "JAC_API_KEY" in err and key not in err


@pytest.mark.parametrize(
    "host, key",
    [("127.0.0.1", "secret"), ("::1", "secret"), ("LocalHost", "secret"), ("0.0.0.0", FIRST)],
)
def test_a_short_key_will_do_on_loopback_and_a_long_one_anywhere(host, key, run_serve):
    status, _, (server,) = run_serve("--host", host, key=key)
    assert (status, server.key) == (0, key)


def test_every_limit_can_be_set(run_serve):
    wanted = {name: 2 * value for name, value in attrs.asdict(Limits()).items()}
    _, _, (server,) = run_serve(*[f"--limit={name}={value}" for name, value in wanted.items()])
    assert server.service.limits == Limits(**wanted)


def test_limits_take_units_and_go_with_the_memory_flags(run_serve):
    words = ["--limit", "max_body_size=64 MiB", "--limit", "tool_timeout=.5s"]
    _, _, (server,) = run_serve(*words, "--max-memory", "3", "--max-user-memory", "2")
    sizes = {"max_body_size": 64 << 20, "max_memory": 3 << 20, "max_user_memory": 2 << 20}
    assert server.service.limits == Limits(tool_timeout=0.5, **sizes)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("max_tool_round=5", "no limit max_tool_round; the nearest is max_tool_rounds"),
        ("MAX-TOOLS=5", "the nearest is max_tools"),
        *[(text, "must be NAME=VALUE") for text in ("max_tools", "max_tools=", "=5")],
        *[(f"max_tools={n}", "max_tools must be a whole") for n in ("0", "-1", "1.5", "9" * 5000)],
        ("max_body_size=64MB", "KiB, MiB or GiB"),
        *[(f"tool_timeout={n}", "number of seconds") for n in ("0.0", "inf", "nan", "5m", "1,5")],
        ("max_tools=1 --limit max_tools=2", "max_tools is given twice"),
        ("max_memory=1GiB --max-memory 5", "max_memory is given twice"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_limit_is_wrong_usage(words, cause, run_serve):
    status, err, servers = run_serve("--limit", *words.split())
    assert (status, servers, err.count("\n")) == (2, [], 1) and cause in err


def test_the_limits_reach_the_gateways_upstream():
    with Scripted(streamed(delta("a" * 2000), completed())) as behind:
        words = ["--upstream", behind.url, "--model", "m", "--limit", "max_event_size=1KiB"]
        with serving(*words) as server:
            headers = {"Authorization": f"Bearer {KEY}"}
            reply = httpx.post(server.url + "/v1/responses", json={"input": "hi"}, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "max_event_size")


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
        store, served, refused = server.process.stderr.read().splitlines()
    assert "stored responses are kept in " in store
    assert KEY not in store + served and "hush" not in served
    if as_json:
        assert json.loads(served).items() >= {"model": "echo", "input_tokens": 2}.items()
        assert json.loads(refused)["outcome"] == "max_user_memory"
    else:
        assert " response user=default outcome=completed " in served
        assert " refusal user=default outcome=max_user_memory request_id=req_" in refused


def test_an_exception_that_quotes_a_peer_cannot_forge_a_line():
    record = logging.makeLogRecord({"msg": "failed: a\n2027 turn\u2028turn\rturn"})
    assert _TextFormatter().format(record) == "failed: a\n    2027 turn\n    turn\\rturn"
