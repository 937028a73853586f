"""How `jac-proto ask` reads what is typed and pasted on a terminal."""

import sys
import zlib

import pytest

from tests.cli.terminals import on_terminal
from tests.commands import environment

READER = """
import zlib
from jac_bindings.cli.prompt import questions
for text in questions():
    print(f"<{text!a}>" if len(text) < 100 else f"<{zlib.crc32(text.encode())}>")
print("left")
"""
BLOCK = "def f():\r\treturn '恐龙'\r\r  # end"
SHOWN = "<" + ascii(BLOCK.replace("\r", "\n")) + ">"
READLINE, PLAIN = {"LC_ALL": "C.UTF-8"}, {"LC_ALL": "C"}
either = pytest.mark.parametrize("mode", [READLINE, PLAIN], ids=["readline", "plain"])


def reading(mode, term="dumb"):
    return on_terminal([sys.executable, "-c", READER], environment(TERM=term, **mode))


@either
def test_a_pasted_block_is_one_question_and_typed_lines_are_one_each(mode):
    with reading(mode) as user:
        for typed, shown in [(BLOCK + "\r", SHOWN), ("one\r", "<'one'>"), ("two\r", "<'two'>")]:
            user.expect("> ")
            user.type(typed)
            user.expect(shown)
        user.expect("> ")
        user.type("\x04")
        user.expect("left")
    assert user.screen.count(b"# end\r\n") == 1


@either
def test_a_block_that_ends_inside_a_line_waits_for_enter(mode):
    with reading(mode) as user:
        user.expect("> ")
        user.type(BLOCK[:-2])
        user.expect("# e")
        with pytest.raises(AssertionError):
            user.expect("<", timeout=0.3)
        user.type("nd\r")
        user.expect(SHOWN)


@either
def test_a_block_larger_than_the_terminals_buffer_arrives_whole(mode):
    block = "".join(f"line {number}\n" for number in range(3000)) + "x" * 10_000
    with reading(mode) as user:
        user.expect("> ")
        user.type(block.replace("\n", "\r") + "\r")
        user.expect(f"<{zlib.crc32(block.encode())}>")


def test_a_bracketed_paste_can_be_added_to_before_enter():
    if "libedit" in pytest.importorskip("readline").__doc__:
        pytest.skip("needs GNU readline")
    with reading(READLINE, "xterm") as user:
        user.expect("\x1b[?2004h")
        user.type("\x1b[200~one\rtwo\r\x1b[201~")
        with pytest.raises(AssertionError):
            user.expect("<", timeout=0.3)
        user.type("why?\r")
        user.expect("<'one\\ntwo\\nwhy?'>")


@either
def test_ctrl_d_straight_after_a_line_leaves_after_that_question(mode):
    with reading(mode) as user:
        user.expect("> ")
        user.type("last\r\x04")
        user.expect("<'last'>\r\n\r\nleft")


@pytest.mark.skipif(sys.platform != "linux", reason="other terminals refuse the input")
def test_a_line_that_the_terminal_has_cut_short_is_not_sent():
    with reading(PLAIN) as user:
        user.expect("> ")
        user.type("x" * 5000 + "\r")
        user.expect("not sent: the terminal cut a line")
        user.type("next\r")
        assert "<" not in user.expect("<'next'>")
