import ntpath
import unicodedata
from pathlib import PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jac_proto.transfer.names import folder_name, free_name, hashed, numbered, safe_name

PIECES = [*"./\\ :\0\n\u202e\ud800e\u0301化🦕", "CON", "nul", "com¹", ".jacpart", ".tar", " " * 197]
texts = st.lists(st.sampled_from([*PIECES, "x" * 190]) | st.text(max_size=5)).map("".join)


def is_reserved(name):
    if hasattr(ntpath, "isreserved"):
        return ntpath.isreserved(name)
    return PureWindowsPath(name).is_reserved()


@pytest.mark.parametrize(
    "name", ["photo.png", "三叶虫 化石.png", "👩‍🔬.txt", "a.tar.gz", "console.log", "x" * 200]
)
def test_an_ordinary_name_is_kept(name):
    assert safe_name(name) == name


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("../../etc/passwd", "passwd"),
        ("C:\\Users\\a\\b.txt", "b.txt"),
        ("C:b.txt", "C_b.txt"),
        ("", "unnamed"),
        ("..", "unnamed"),
        ("folder/", "unnamed"),
        (".bashrc", "_.bashrc"),
        (" .jac", "_.jac"),
        ("a.JacPart", "a_JacPart"),
        ("a.txt. . ", "a.txt"),
        ("con", "_con"),
        ("NUL .tar.gz", "_NUL .tar.gz"),
        ("LPT².txt", "_LPT².txt"),
        ("conout$", "_conout$"),
        ("con" + " " * 300 + "x", "_con"),
        ("a\x1b[2J\n\0.txt", "a_[2J__.txt"),
        ("photo\u202egnp.exe", "photo_gnp.exe"),
        ("\udcff.bin", "_.bin"),
        ('<>:"|?*', "_______"),
        ("e\u0301.txt", "é.txt"),
        ("化" * 100 + ".png", "化" * 65 + ".png"),
        ("x" * 5000 + ".tar.gz", "x" * 193 + ".tar.gz"),
        ("a." + "x" * 300, "a." + "x" * 198),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_an_unsafe_name_is_defused(text, name):
    assert safe_name(text) == name


@given(texts, st.integers(0, 10**6))
def test_any_text_gives_one_safe_visible_component(text, number):
    name = numbered(safe_name(text), number)
    assert 0 < len(name.encode()) <= 200
    assert not set(name) & set('/\\<>:"|?*')
    assert not {unicodedata.category(character) for character in name} & {"Cc", "Cs"}
    assert name[0] not in ". "
    assert name[-1] not in ". "
    assert not name.lower().endswith(".jacpart")
    assert not is_reserved(name)
    assert unicodedata.is_normalized("NFC", name)
    assert safe_name(name) == name
    assert not number or f"({number})" in name


def test_megabytes_of_combining_marks_are_cut_before_they_are_sorted():
    assert safe_name("x" + "\u0315\u0316" * 4_000_000 + ".txt").endswith(".txt")


@pytest.mark.parametrize(
    ("name", "second"),
    [
        ("a.png", "a (2).png"),
        ("a", "a (2)"),
        ("a.tar.gz", "a (2).tar.gz"),
        ("x" * 196 + ".png", "x" * 192 + " (2).png"),
    ],
)
def test_the_number_goes_before_the_extension(name, second):
    assert numbered(name, 2) == second


@pytest.mark.parametrize("count", [0, 1, 2, 3, 10_000])
def test_the_next_free_number_is_found_in_few_questions(count):
    names, asked = {numbered("a.txt", number) for number in range(count)}, []
    free = free_name("a.txt", lambda name: asked.append(name) or name in names)
    assert free == (f"a ({count}).txt" if count else "a.txt")
    assert len(asked) <= 30


def test_each_user_has_a_safe_folder_of_their_own_whatever_the_case():
    users = ["ann", "Ann", "ann.", "x/ann", "", ".", "..", ".jac", "con", "李", "é", "e\u0301"]
    users += ["\ud800", "a" * 300, "a" * 301, folder_name("Ann")]
    names = [folder_name(user) for user in users]
    assert len({name.casefold() for name in names}) == len(users)
    assert [safe_name(name) for name in names] == names
    assert names[0] == "ann"
    assert folder_name("李").startswith("李~")


def test_hashing_keeps_the_parts_apart():
    assert hashed("ab", "c") != hashed("a", "bc")
