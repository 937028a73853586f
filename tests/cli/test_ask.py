"""`jac-proto ask`."""

import time

import pytest

from jac_bindings.threads import serve
from jac_proto import Finish, Image, MemorySource, Message, ModelError, SendFile, Thinking
from tests.bindings.scripted import Scripted
from tests.cli.terminals import terminal
from tests.commands import KEY, command
from tests.responses.support import completed, delta, event, streamed

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
both = pytest.mark.parametrize("scheme", ["ws_url", "url"])


def model(request):
    match request.message.text:
        case "go":
            while True:
                yield "more "
                time.sleep(0.01)
        case "fail":
            yield "so far"
            raise ModelError("no\x1b[2J more")
        case "escape":
            yield from (Thinking("hm\x1b]0;x\x07"), "a\x1b[2J\r", "\nb")
        case "parts":
            yield from ("\ud83e", "\udd95 ", request.model, " ", request.effort, " ")
            for part in request.attachments:
                yield part.url[:15] if isinstance(part, Image) else part.mime
            yield Finish("length")
        case _:
            said = [item for item in request.conversation if isinstance(item, Message)]
            yield "+".join(item.text for item in said if item.role == "user") + "."


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with serve(model, keys=KEY, files=tmp_path_factory.mktemp("files")) as server:
        yield server


@both
def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(server, scheme):
    run = command("ask", getattr(server, scheme), stdin="\ufeff你好 two\r\nlines\r\n".encode())
    assert (run.status, run.out) == (0, "你好 two\nlines\n")
    assert run.err.endswith("[tokens: 3 in, 9 out, 6 of them thinking]\n")


@pytest.mark.parametrize(
    "stdin, status, cause", [(b"\n", 2, "the question is empty"), (b"\xff\xfeh\0", 1, "not UTF-8")]
)
def test_unusable_stdin_is_named(server, stdin, status, cause):
    run = command("ask", server.ws_url, stdin=stdin)
    assert run.status == status and cause in run.err


@pytest.mark.parametrize("scheme, shown", [("ws_url", "image/png"), ("url", "data:image/png;")])
def test_the_model_effort_and_attachments_reach_the_server(scripted, scheme, shown, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    options = ["--attach", path, "--model", "m", "--effort", "low"]
    run = command("ask", getattr(scripted, scheme), *options, "parts")
    assert (run.status, run.out) == (0, f"🦕 m low {shown}\n")
    assert "cut short" in run.err


@both
def test_a_failed_turn_keeps_its_output_and_exits_1(scripted, scheme):
    run = command("ask", getattr(scripted, scheme), "fail")
    assert (run.status, run.out) == (1, "so far\n")
    assert run.err.count("\n") == 1 and "more" in run.err and "\x1b" not in run.err


def test_a_file_from_the_server_is_kept_only_with_a_folder(server, tmp_path):
    (path := tmp_path / "gift.txt").write_text("gift")
    run = command("ask", server.ws_url, "/send gift.txt", "--attach", path)
    assert run.status == 0 and "pass --files DIR" in run.err
    run = command("ask", server.ws_url, "/send gift.txt", "--files", tmp_path / "in")
    assert run.status == 0 and (tmp_path / "in" / "gift.txt").read_text() == "gift"


@both
def test_a_conversation_survives_ctrl_c_and_errors_and_shows_no_escapes(scripted, scheme):
    with terminal("ask", getattr(scripted, scheme)) as user:
        for typed, shown in [
            ("one\n", "one."),
            ("two\n", "one+two."),
            ("escape\n", "a\\x1b[2J\r\nb"),
            ("fail\n", "jac-proto: "),
        ]:
            user.expect("> ")
            user.type(typed)
            user.expect(shown)
        user.expect("> ")
        user.type("go\n")
        user.expect("more more")
        user.type("\x03")
        user.expect("[cancelled]\r\n> ")
        user.type("three\n")
        user.expect("+three.\r\n> ")
        user.type("\x04")
        assert user.process.wait(20) == 0
    assert b"\x1b" not in user.screen and b"\x07" not in user.screen


def test_ctrl_c_at_the_prompt_drops_the_line_and_keeps_the_conversation(scripted):
    with terminal("ask", scripted.ws_url, LC_ALL="C") as user:
        user.expect("> ")
        user.type("你好\n")
        user.expect("你好.\r\n> ")
        user.type("dropped")
        user.expect("dropped")
        user.interrupt_prompt("[Ctrl-D leaves]\r\n> ")
        user.type("two\n")
        user.expect("你好+two.")


@both
@pytest.mark.parametrize("key, hint", [(None, "(set JAC_API_KEY)"), ("no", "(check JAC_API_KEY)")])
def test_a_refused_key_names_its_variable(server, scheme, key, hint):
    run = command("ask", getattr(server, scheme), "hi", JAC_API_KEY=key)
    assert run.status == 1 and run.err.endswith(f"{hint}\n")


def test_a_failed_download_fails_the_command_and_the_others_are_named(tmp_path):
    class Edited(MemorySource):
        def changed(self):
            return True

    def model(request):
        yield from [SendFile(Edited("bad.txt", b"x")), SendFile(b"y", "good.txt"), "Here."]

    with serve(model, keys=KEY) as server:
        run = command("ask", server.ws_url, "go", "--files", tmp_path)
    assert (run.status, run.out) == (1, "Here.\n")
    assert f"saved {tmp_path / 'good.txt'}" in run.err
    assert "jac-proto: the file bad.txt did not arrive" in run.err


def test_commentary_is_kept_out_of_the_answer():
    aside = event("output_item.added", output_index=0, item={"phase": "commentary"})
    pieces = delta("Looking.", output_index=0), delta("Three.", output_index=1)
    with Scripted(streamed(aside, *pieces, completed())) as server:
        run = command("ask", server.url, "q")
    assert run.out == "Three.\n" and "Looking." in run.err
