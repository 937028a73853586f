"""`jac-proto ask --history`, and `/compact`."""

import json
import os
import re
import sys
import time

import pytest

from jac_bindings.cli import main
from jac_bindings.cli.history_file import HistoryFile
from jac_bindings.store import disk
from jac_bindings.threads import connect, serve
from jac_proto import Message, ModelError
from tests.cli.terminals import terminal
from tests.commands import KEY

both = pytest.mark.parametrize("scheme", ["ws_url", "url"])
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes and symlinks")
HISTORY = {"version": 1, "items": [{"type": "message", "role": "user", "content": "恐龙"}]}
PRETTY = json.dumps(HISTORY, indent=2, ensure_ascii=False)


def model(request):
    said = [i.text for i in request.conversation if isinstance(i, Message) and i.role == "user"]
    if said[-1].startswith("Write a summary"):
        yield "short"
    elif "long" in said[:-1] and not any(text.endswith("short") for text in said):
        raise ModelError("too long", status=400, code="context_length_exceeded")
    elif said[-1] == "fail":
        yield "so far"
        raise ModelError("broken")
    elif said[-1] == "go":
        while True:
            yield "more "
            time.sleep(0.01)
    else:
        yield "+".join(text.split()[-1] for text in said) + "."


@pytest.fixture(scope="module")
def scripted():
    with serve(model, keys=KEY) as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


@pytest.fixture
def ask(scripted, path, capsys, monkeypatch):
    monkeypatch.setenv("JAC_API_KEY", KEY)

    def ask(text, scheme="ws_url", path=path):
        status = main(["ask", getattr(scripted, scheme), text, "--history", str(path)])
        return status, *capsys.readouterr()

    return ask


@both
def test_a_later_run_carries_on_from_a_private_file(ask, scheme, path):
    assert [ask(text, scheme)[:2] for text in ("一", "two")] == [(0, "一.\n"), (0, "一+two.\n")]
    assert list(path.parent.iterdir()) == [path]
    assert sys.platform == "win32" or path.stat().st_mode & 0o777 == 0o600


def test_a_program_can_carry_on_from_the_file(ask, scripted, path):
    ask("one")
    with connect(scripted.ws_url, api_key=KEY, history=json.loads(path.read_bytes())) as session:
        assert session.ask("two").result().text == "one+two."


def test_a_failed_turn_is_kept_as_far_as_it_came(ask, path):
    assert ask("fail")[:2] == (1, "so far\n")
    items = json.loads(path.read_bytes())["items"]
    assert [item["content"] for item in items] == ["fail", "so far"]


def test_each_turn_is_saved_as_it_ends_even_by_ctrl_c(scripted, ask, path):
    with terminal("ask", scripted.ws_url, "--history", path) as user:
        user.expect("> ")
        user.type("one\n")
        user.expect("one.\r\n> ")
        assert "one." in path.read_text()
        user.type("go\n")
        user.expect("more more")
        user.type("\x03")
        user.expect("[cancelled]\r\n> ")
    assert "more more" in path.read_text()
    assert ask("two")[1] == "one+go+two.\n"


def test_ctrl_c_in_a_single_question_keeps_what_had_come(scripted, path):
    with terminal("ask", scripted.ws_url, "go", "--history", path) as user:
        user.expect("more more")
        user.type("\x03")
        assert user.process.wait(20) == 130
    assert "more more" in path.read_text()


@pytest.mark.parametrize(
    "data, answer",
    [
        (b"", "next.\n"),
        (b"\xef\xbb\xbf\r\n", "next.\n"),
        (PRETTY.replace("\n", "\r\n").encode("utf-8-sig"), "恐龙+next.\n"),
        (PRETTY.encode("utf-16"), "恐龙+next.\n"),
    ],
    ids=["empty", "blank", "notepad", "powershell"],
)
def test_a_file_that_an_editor_has_saved_is_read(ask, path, data, answer):
    path.write_bytes(data)
    assert ask("next")[:2] == (0, answer)


@pytest.mark.parametrize(
    "scheme, data, why",
    [
        ("ws_url", PRETTY[:-9].encode(), "not JSON: .* line 8"),
        ("ws_url", PRETTY.encode("gbk"), "not JSON: 'utf-8'"),
        ("ws_url", b"[" * 100_000, "not JSON"),
        ("ws_url", b"null", "not a conversation"),
        ("ws_url", b'{"name": "left-pad", "version": "1.0.0"}', "malformed"),
        ("ws_url", b'{"version": 1, "items": [], "shop": "x"}', "not a conversation"),
        ("ws_url", b'{"version": 1, "items": [{"type": "tool_result"}]}', "malformed"),
        ("ws_url", b'{"version": 3, "turns": []}', "newer version 3"),
        ("ws_url", b'{"version": 1, "input": []}', "needs an http://"),
        ("url", PRETTY.encode(), "needs a ws://"),
        ("url", b'{"version": 2, "input": []}', "newer version 2"),
        ("url", b'{"version": 1, "input": [], "output": "dist"}', "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_by_name_and_left_alone(ask, path, scheme, data, why):
    path.write_bytes(data)
    status, out, err = ask("next", scheme)
    assert (status, out) == (1, "") and re.fullmatch(f"jac-proto: .*chat.json: .*{why}.*\n", err)
    assert path.read_bytes() == data


def test_an_item_that_a_responses_server_refuses_is_traced_to_the_file(ask, path):
    path.write_text(text := '{ "version": 1, "input": [{"type": "mesage"}] }')
    status, _, err = ask("next", "url")
    assert status == 1 and "input[0].type" in err and f"the conversation in {path}" in err
    assert path.read_text() == text


@both
@pytest.mark.parametrize("name", [".", "missing/chat.json"])
def test_a_file_that_cannot_be_written_fails_before_the_question(ask, tmp_path, scheme, name):
    status, out, err = ask("one", scheme, tmp_path / name)
    assert (status, out) == (1, "") and err.startswith(f"jac-proto: {tmp_path / name}: ")


@posix
def test_a_symlink_stays_one(ask, path):
    (link := path.with_name("link")).symlink_to(path)
    ask("one", path=link)
    assert link.is_symlink() and "one." in path.read_text()


def test_a_turn_that_another_run_has_saved_is_not_overwritten(ask, path):
    ask("one")
    first = HistoryFile(str(path), jac=True)
    ask("two")
    with pytest.raises(OSError, match=r"chat\.json: another program has changed it"):
        first.save(HISTORY)
    assert "one+two." in path.read_text()


def test_a_full_disk_leaves_the_old_file_and_no_draft(path, monkeypatch):
    def fill(fd, data):
        os.write(fd, data[:5])
        raise OSError(28, "No space left on device")

    path.write_text(PRETTY, "utf-8")
    monkeypatch.setattr(disk, "write_all", fill)
    with pytest.raises(OSError, match=r"No space.*chat\.json"):
        HistoryFile(str(path), jac=True).save({"version": 1, "items": []})
    assert list(path.parent.iterdir()) == [path] and path.read_text("utf-8") == PRETTY


@both
def test_compacting_a_new_conversation_is_no_error(ask, scheme):
    assert ask("/compact", scheme)[:2] == (0, "")


@both
def test_an_overflow_names_the_command_that_mends_it(ask, scheme):
    ask("long", scheme)
    status, _, err = ask("next", scheme)
    assert status == 1 and err.endswith(
        "too long; send /compact to make room, and then ask again\n"
    )
    assert ask("/compact", scheme) == (0, "", "[the conversation was compacted]\n")
    assert ask("next", scheme)[1].endswith("short+next.\n")
