import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jac_bindings.cli import main
from jac_proto import uai
from tests.uai.support import TEXT, changed, found, request

AT = "--at=2027-01-15T08:00:00Z"


@pytest.fixture
def run(tmp_path, monkeypatch, capsysbinary):
    """Runs the command in a folder with a good and a bad packet. Gives status, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    Path("good.json").write_bytes(TEXT)
    Path("bad.json").write_text(json.dumps(changed(TEXT, {"body.intent": "delete"})))

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(["uai", *words])
        out, err = capsysbinary.readouterr()
        return status, out, err.decode()

    return run


def test_unchecked_claims_are_listed_and_are_no_error(run):
    status, out, _ = run("validate", "good.json", AT)
    assert (status, out.splitlines()[0]) == (0, b"good.json: valid, at level sealed")
    assert b"not checked $.trust.credential_ref" in out


def test_every_file_is_checked_and_any_error_exits_1(run):
    status, out, err = run("validate", "bad.json", "missing.json", "-", AT, stdin=TEXT)
    assert (status, err) == (1, "jac-proto: missing.json: No such file or directory\n")
    assert b"bad.json: invalid\n  error $.integrity.checksum: " in out
    assert b"-: valid" in out


def test_without_at_the_time_is_now(run):
    status, out, _ = run("validate", "-", stdin=uai.encode(request(now=0, expires_in=1)))
    assert (status, b"(expired)" in out) == (1, True)


def test_json_gives_a_valid_conformance_result_for_each_file(run):
    status, out, _ = run("validate", "good.json", "bad.json", AT, "--json")
    good, bad = (uai.parse(line).body for line in out.splitlines())
    assert (status, good.status, bad.status) == (1, "pass", "fail")
    assert good.artifacts == [uai.Artifact("good.json", uai.digest(TEXT))]
    assert [found(line, None) for line in out.splitlines()] == [[], []]


def test_an_oversized_file_is_refused_by_name_and_gets_no_digest(run):
    status, out, _ = run("validate", "-", "--json", stdin=TEXT + b" " * 2**24)
    body = uai.parse(out).body
    assert (status, body.artifacts[0].digest) == (1, None)
    assert "max_packet_size" in body.issues[0].message


@pytest.mark.parametrize("form", uai.FORMS)
def test_convert_goes_there_and_back(run, form):
    _, there, _ = run("convert", "good.json", "--to", form)
    assert run("convert", "-", "--to", "minified", stdin=there) == (0, TEXT + b"\n", "")


def test_seal_mends_the_checksum_and_leaves_the_file(run):
    status, out, _ = run("seal", "bad.json")
    assert (status, found(out), uai.parse(out).body.intent) == (0, [], "delete")
    assert found(Path("bad.json").read_bytes()) != []


@pytest.mark.parametrize("words", [["seal"], ["convert", "--to", "cbor"]])
def test_a_bad_packet_gives_one_line_and_no_output(run, words):
    status, out, err = run(*words, "-", stdin=TEXT.replace(b"12.5", b"NaN"))
    assert (status, out, err.count("\n")) == (1, b"", 1)
    assert "-: $.body.parameters.depth" in err


def test_keygen_sign_and_verify(run):
    Path("public.jwk").write_bytes(run("keygen", "private.jwk")[1])
    Path("other.jwk").write_bytes(run("keygen", "other-private.jwk")[1])
    assert "d" not in json.loads(Path("public.jwk").read_bytes())
    signature = run("sign", "good.json", "--key", "private.jwk")[1]
    Path("good.jws").write_bytes(signature.decode().replace("\n", "\r\n").encode("utf-16"))
    verify = ["verify", "good.json", AT, "--signature", "good.jws", "--key"]
    status, out, _ = run(*verify, "public.jwk")
    assert (status, b"at level signed" in out) == (0, True)
    status, out, _ = run(*verify, "other.jwk")
    assert (status, b"(bad_signature)" in out) == (1, True)


def test_keygen_is_private_and_never_overwrites(run):
    run("keygen", "private.jwk")
    assert os.name != "posix" or Path("private.jwk").stat().st_mode & 0o077 == 0
    assert run("keygen", "good.json")[0] == 1
    assert Path("good.json").read_bytes() == TEXT


def test_a_bad_key_file_is_named_and_not_quoted(run):
    status, _, err = run("sign", "good.json", "--key", "bad.json")
    assert (status, "bad.json: the key is neither" in err, "delete" in err) == (1, True, False)


@pytest.mark.parametrize("profile", uai.DEFAULT_REGISTRY.profiles)
def test_a_draft_of_each_profile_is_valid_and_can_be_edited_and_sealed(run, profile):
    status, draft, _ = run("draft", profile)
    assert (status, uai.parse(draft).profile, found(draft, None)) == (0, profile, [])
    sealed = run("seal", "-", stdin=draft.replace(b"your-service", b"lab"))[1]
    assert run("validate", "-", stdin=sealed)[0] == 0


def test_the_registry_and_schemas_are_exported(run):
    assert json.loads(run("registry")[1])["error_codes"]["expired"] == 410
    assert json.loads(run("schema", "uai.error.v1")[1])["title"] == "uai.error.v1"


@pytest.mark.parametrize(
    "words",
    [
        "",
        "validate good.json --at 2027-01-15",
        "validate good.json --at 9999-12-31T23:59:59-23:00",
        "validate - -",
        "convert good.json --to yaml",
        "sign - --key -",
        "keygen -",
        "draft uai.poem.v1",
    ],
)
def test_wrong_usage_exits_2_with_one_line(run, words):
    status, out, err = run(*words.split())
    assert (status, out, err.count("\n")) == (2, b"", 1)


def test_a_terminal_gets_no_raw_controls_and_no_cbor(run, monkeypatch):
    data = uai.encode(request(parameters={"x": "\x9b2J\u202e"}))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, out, _ = run("convert", "-", "--to", "keyed", stdin=data)
    assert rb"\u009b2J\u202e" in out
    assert found(out) == []
    assert run("convert", "good.json", "--to", "cbor")[0] == 2


def test_the_real_process_writes_utf8_whatever_the_locale():
    done = subprocess.run(
        [sys.executable, "-m", "jac_bindings.cli", "uai", "seal", "-", "--to", "minified"],
        input=TEXT,
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (done.returncode, done.stdout) == (0, TEXT + b"\n")
