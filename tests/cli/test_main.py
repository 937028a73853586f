"""Usage, failures and the demo."""

import re
from importlib.metadata import version

import pytest

from jac_bindings.cli import COMMANDS, main
from tests.commands import command


def test_the_demo_shows_every_part(tmp_path):
    run = command("demo", cwd=tmp_path, JAC_API_KEY=None)
    assert (run.status, run.err) == (0, "")
    assert "Each |word |of |" in run.out
    assert '{"era":"Triassic","fossils":3}' in run.out
    resumed = int(re.search(r"resumed fossil.bin at ([\d,]+)", run.out)[1].replace(",", ""))
    assert 4 << 20 <= resumed < 16 << 20
    assert run.out.count("verified: 16,777,216 bytes") == 2
    assert "response.output_text.delta 'again'" in run.out
    assert not list(tmp_path.iterdir())


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"jac-proto {version('jac-proto')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as caught:
        main([name, "--help"])
    assert caught.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: jac-proto {name}")


@pytest.mark.parametrize(
    "line, status, cause",
    [
        ("", 2, "name a command"),
        ("fly", 2, "invalid choice"),
        ("ask", 2, "URL"),
        ("ask localhost:1 hi", 2, "must start with ws://"),
        ("ask http://127.0.0.1:1 hi --files in", 2, "--files needs"),
        ("ask ws://127.0.0.1:1 hi --attach missing", 1, "missing: "),
        ("ask ws://service.invalid hi", 1, "--allow-cleartext"),
        ("send ws://127.0.0.1:1 .", 1, ".: not a regular file"),
        ("serve --port 70000", 2, "0 to 65535"),
        ("serve --model m", 2, "go together"),
        ("serve --upstream ws://127.0.0.1:1 --model m", 2, "http://"),
        ("serve --cert-key plain", 2, "needs --cert"),
        ("serve --cert plain", 1, "plain: not a PEM certificate"),
        ("serve --files plain", 1, "not a folder"),
        ("serve --key-file missing", 1, "missing: No such file"),
    ],
)
def test_a_failure_is_one_line(line, status, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAC_API_KEY", "some-key")
    (tmp_path / "plain").write_text("text")
    assert main(line.split()) == status
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("jac-proto: ") and err.count("\n") == 1
    assert cause in err
