"""`jac-proto ask`."""

import re
import time

import pytest

from benchmarks.relay import Relay
from jac_bindings.threads import serve
from jac_proto import Finish, Image, Memo, MemorySource, Message, ModelError, SendFile, Thinking
from tests.bindings.scripted import Scripted
from tests.cli.terminals import terminal
from tests.commands import KEY, command, serving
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
        case "memo":
            yield from (Memo({"mine": 1}), "noted.")
        case "refused":
            raise ModelError("the upstream's key is wrong", status=401)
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


def test_a_round_of_tools_is_one_line_and_the_usage_is_shown_once(server):
    run = command("ask", server.ws_url, "/call dig {}", "--effort", "minimal")
    assert (run.status, run.out) == (0, "there is no tool named dig\n")
    assert run.err == "[the tool 'dig' failed]\n[tokens: 6 in, 7 out]\n"


def test_a_models_own_401_is_not_blamed_on_our_key(scripted):
    run = command("ask", scripted.ws_url, "refused")
    assert run.status == 1 and "JAC_API_KEY" not in run.err


def test_a_cut_in_mid_answer_is_one_line_on_stderr_and_leaves_no_mark_on_stdout(server):
    question = " ".join(map(str, range(500)))
    with Relay(server.port) as relay:
        relay.cut_after(10_000, "down")
        run = command("ask", f"ws://127.0.0.1:{relay.port}", question, "--effort", "minimal")
    assert (run.status, run.out) == (0, question + "\n")
    assert re.fullmatch(r"\[.*; connecting again]\n\[tokens: 500 in, 500 out]\n", run.err)


@both
def test_a_conversation_outlives_a_killed_server(scheme):
    with serving() as old, terminal("ask", getattr(old, scheme)) as user:
        user.expect("> ")
        user.type("one\n")
        user.expect("out")
        user.expect("> ")
        old.process.kill()
        old.process.wait()
        user.type("two\n")
        user.expect("; connecting again]" if scheme == "ws_url" else "jac-proto: ")
        with serve(model, keys=KEY, port=old.port):
            if scheme == "url":
                user.type("two\n")
            user.expect("one+two.\r\n> ")
    assert user.screen.count(b"connecting again") <= 1


@pytest.fixture
def moving(tmp_path):
    """A relay, and a function that moves it to a server which has the same files and no session."""
    options = {"keys": KEY, "files": tmp_path / "files"}
    with serve(model, **options) as old, serve(model, **options) as new, Relay(old.port) as relay:

        def move():
            relay.target = new.port
            relay.cut()

        yield f"ws://127.0.0.1:{relay.port}", move


def test_a_lost_turn_is_named_and_the_conversation_goes_on(moving):
    url, move = moving
    with terminal("ask", url) as user:
        user.expect("> ")
        user.type("go\n")
        user.expect("more more")
        move()
        user.expect("\r\n[")
        user.expect("lost the session in mid-turn")
        user.expect("so you can ask again\r\n> ")
        user.type("next\n")
        user.expect("go+next.")


def test_an_attachment_outlives_the_session_that_uploaded_it(moving, tmp_path):
    url, move = moving
    (path := tmp_path / "a.png").write_bytes(PNG)
    with terminal("ask", url, "--attach", path, "--model", "m", "--effort", "low") as user:
        user.expect(">")  # The upload's progress bar may come between the prompt's characters.
        move()
        user.type("parts\n")
        user.expect("m low image/png", timeout=10)


def test_after_a_session_that_cannot_be_restored_the_next_question_opens_another(moving):
    url, move = moving
    with terminal("ask", url) as user:
        user.expect("> ")
        user.type("memo\n")
        user.expect("noted.\r\n> ")
        move()
        user.type("lost\n")
        user.expect("Memo\r\n> ")
        user.type("next\n")
        user.expect("a new one goes on from its history]\r\nmemo+next.")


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
