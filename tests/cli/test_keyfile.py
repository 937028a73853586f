"""The key file of `jac-proto serve`."""

import base64
import random
import re
import uuid
from pathlib import Path

import pytest

from jac_bindings.cli.keyfile import read_keys
from jac_proto import LocalProtocolError

ROOT = Path(__file__).parents[2]
A, B = "hush-7Hq2x9Lm4Zp1=", "hush:Vb8n3Rt6Yw0c"
RANDOM = "hush7Hq2x9Lm4Zp1Vb8n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "keys").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_keys(path)

    return read


@pytest.mark.parametrize(
    "data",
    [
        f"ann {A}\n小明 {B}\n",
        f"\ufeffann {A}\r\n\r\n小明\t{B}",
        f"# keys\n  ann   {A}  \r小明\u00a0{B}\nann {A}\n\n",
    ],
)
def test_a_key_file_reads_the_same_however_it_was_saved(data, read):
    assert read(data) == {"ann": [A], "小明": [B]}


@pytest.mark.parametrize(
    "data, cause",
    [
        (f"\n{A}\n", "line 2: expected a user's name, a space"),
        (f"ann: {A}\n", "line 1: expected"),
        (f"ann {A}\nbob {A}\n", r"line 1: another user has the same key \(other bad lines: 2\)"),
        *[
            (f"ann {A}\n{line}\n", "line 2: .* under 16 characters")
            for line in ("bob REVOKED", "Marketing team", "Bob Smith", "User Key", f"{RANDOM} bob")
        ],
        (f"ann {RANDOM[:15]}", "line 1: .* under 16"),
        *[(f"ann {left}{A}{right}", "line 1: .* in quotes") for left, right in ('""', "''", "“”")],
        ("---- " + "-" * 20, "line 1: .* no letter or digit"),
        (f"ann {A}\u200b", "line 1: .* not printable ASCII"),
        (f"{RANDOM} hush.hamilton@example.com", "line 1: .* email address"),
        (f"{RANDOM} hush-department-2", "line 1: .* reads as words"),
        (f"{RANDOM} {RANDOM}", "line 1: .* swapped"),
        ("hush-horse-battery-staple marketing-department", "line 1: .* reads as words"),
        *[
            (f"bob {key}", "line 1: .* begins or ends with a sign")
            for key in (
                *("#revoked-on-monday", "${BOB_API_KEY_PROD}", "%BOB_API_KEY_PROD%"),
                *(form.format(RANDOM) for form in ("#{}", ";{}", '"{}",', "{},", "<{}>", '"{}')),
            )
        ],
        *[
            (line, "line 1: .* reads as words")
            for line in (
                "bob REVOKED-2026-01-04",
                f"bob REVOKED-{RANDOM}",
                "bob left-on-2026-01-04T12:00",
                "bob env:BOB_API_KEY_PROD",
                "bob /run/secrets/bob.key",
                "Maria Papadopoulos-Smith",
                "Sean O'Shaughnessy-McDonald",
            )
        ],
        ("Contact https://example.com/keys", "line 1: .* is a URL"),
        *[
            (f"bob {key}", "line 1: .* repeats or counts")
            for key in ("a" * 16, "x" * 32, "ad" * 8, "0123456789abcdef")
        ],
        ("# none yet\n", "has no keys"),
        (f"ann {A}".encode("utf-16"), "line 1: this is not UTF-8"),
        (f"ann {A}".encode("utf-16-le"), "line 1: this is not UTF-8"),
        (f"ann {A}\nzoë {B}".encode("latin-1"), "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_key_file_names_the_line_and_the_cause_and_quotes_nothing(
    data, cause, read, tmp_path
):
    with pytest.raises(LocalProtocolError, match=cause) as caught:
        read(data)
    assert not re.search("hush|REVOKED|Smith|team", str(caught.value).replace(str(tmp_path), ""))


@pytest.mark.parametrize(
    "name",
    [
        *("marketing-department", "MargaretHamilton2", "m.hamilton1936@example.com", "玛" * 16),
        *("ci-runner-eu-west-1a", "k8s-prod-cluster-01", "build-7f3a9c2e-runner"),
    ],
)
def test_a_long_name_works_with_a_random_key_and_never_with_the_columns_swapped(name, read):
    source = random.Random(1)
    for _ in range(50):
        data = source.randbytes(32)
        token = base64.urlsafe_b64encode(data).decode().rstrip("=")
        for key in (token, token[:16], data.hex(), str(uuid.UUID(bytes=data[:16]))):
            assert read(f"{name} {key}") == {name: [key]}
            with pytest.raises(LocalProtocolError, match="line 1"):
                read(f"{key} {name}")


def test_generated_keys_are_accepted(read):
    source, keys = random.Random(1), []
    for _ in range(1000):
        for data in (source.randbytes(16), source.randbytes(32)):
            token = base64.urlsafe_b64encode(data).decode().rstrip("=")
            keys += [token, f"sk-proj-{token}", base64.b64encode(data).decode(), data.hex()]
            keys += [data[:8].hex(), str(uuid.UUID(bytes=data[:16], version=4))]
    assert read("".join(f"ann {key}\n" for key in keys)) == {"ann": keys}


def test_no_key_that_the_manual_shows_is_accepted(read):
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "docs").rglob("*.py")]
    manual = "\n".join(page.read_text("utf-8") for page in pages)
    in_file = re.search(r"^# user +key\n(.*?)^```", manual, re.M | re.S)[1].split()[1::2]
    in_commands = re.findall(r'\b(?:JAC_\w*KEY|api_key|keys) ?= ?"?([\w-]+)(?=["\s;])', manual)
    assert len(in_file) >= 3 and {"secret", "key-for-your-clients"} <= set(in_commands)
    for key in {*in_file, *in_commands}:
        with pytest.raises(LocalProtocolError, match=r"placeholder|under 16"):
            read(f"ann {key}")
