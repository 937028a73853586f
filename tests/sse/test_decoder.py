import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jac_proto.errors import LimitExceeded
from jac_proto.limits import Limits
from jac_proto.sse import SSEDecoder, SSEEvent
from tests.sse.reference import by_the_standard, cut_at, decode, in_reads

WORDS = [
    *(b"data", b"data:", b"data: ", b"event", b"event: ", b"id", b"id: ", b"retry: ", b":", b" "),
    *(b"\n", b"\n", b"\n\n", b"\r", b"\r\n", b"\0", b"x", b"12", b"\xef\xbb\xbf", b"\xff", b"\xe4"),
    *("侏🦖\u2028\x85\x0b\x0c\x1c".encode(), b"event: e\ndata: d\n\n", b"data: d\n\n"),
]
streams = st.lists(st.sampled_from(WORDS), max_size=40).map(b"".join)
cuts = st.lists(st.integers(0, 120), max_size=8)


def test_the_web_platform_cases_hold_at_every_split(shared_data):
    cases = json.loads((shared_data / "sse-cases.json").read_text("utf-8"))
    assert len(cases) >= 24
    for case in cases:
        data = bytes.fromhex(case["input_hex"])
        expected = [(event["event"], event["data"], event["id"]) for event in case["events"]]
        assert by_the_standard(data) == expected, case["name"]
        for pieces in [in_reads(data, 1), *(cut_at(data, [at]) for at in range(len(data) + 1))]:
            decoder = SSEDecoder()
            assert decode(pieces, decoder) == expected, case["name"]
            assert decoder.retry == case.get("retry"), case["name"]


def test_each_block_of_every_recording_decodes_at_every_split(shared_data):
    paths = sorted((shared_data / "streams").glob("*.sse"))
    assert len(paths) >= 18
    for path in paths:
        feed = SSEDecoder().feed
        for block in path.read_bytes().split(b"\n\n"):
            block += b"\n\n"
            expected = [SSEEvent(*event) for event in by_the_standard(block)]
            for at in range(len(block)):
                assert feed(block[:at]) + feed(block[at:]) == expected, (path.name, at)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_every_recording_decodes_in_reads_of_any_size(shared_data, line_end):
    for path in (shared_data / "streams").glob("*.sse"):
        expected = by_the_standard(path.read_bytes())
        assert len(expected) >= 4
        data = path.read_bytes().replace(b"\n", line_end)
        for size in (1 if len(data) < 8000 else 7, 61, 1460, 65536):
            assert decode(in_reads(data, size)) == expected, (path.name, size)


@settings(max_examples=400)
@given(streams | st.binary(max_size=60), cuts)
def test_any_bytes_split_anywhere_give_what_the_standard_says(data, places):
    expected = by_the_standard(data)
    assert decode(cut_at(data, places)) == expected
    decoder = SSEDecoder()
    texts = [text for piece in cut_at(data, places) for text in decoder.feed_data(piece)]
    assert [text.decode("utf-8", "replace") for text in texts] == [text for _, text, _ in expected]


@pytest.mark.parametrize("character", "\u2028\u2029\x85\x0b\x0c\x1c\x1d\x1e")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_only_cr_and_lf_end_a_line(character, end):
    data = f"data: a{character}b{end}{end}".encode()
    assert decode([data]) == [("message", f"a{character}b", "")]


def test_a_character_split_across_reads_is_whole():
    assert decode(in_reads("data: 侏🦖\n\n".encode(), 1)) == [("message", "侏🦖", "")]


def test_a_cr_ends_its_line_at_once_and_a_later_lf_is_not_another():
    decoder = SSEDecoder()
    assert decode([b"data: a\r\r"], decoder) == [("message", "a", "")]
    assert decode([b"\ndata: b\r", b"", b"\ndata: c\r\n\r"], decoder) == [("message", "b\nc", "")]


def test_a_block_with_no_data_gives_no_event_but_keeps_its_id_and_retry():
    decoder = SSEDecoder()
    assert decode([b"id: 7\n\n: ping\n\nretry: 250\n\nevent: lost\n\n"], decoder) == []
    assert (decoder.last_id, decoder.retry) == ("7", 250)
    assert decode([b"data: x\n\n"], decoder) == [("message", "x", "7")]


def test_a_run_of_like_events_ends_where_any_other_line_comes():
    like = b"event: a\ndata: 1\n\n"
    others = [
        b"event: a\ndata: 1\ndata: 2\n\n",
        b"event: a\ndata: 1\nevent: b\n\n",
        b"id: 7\n\n",
        b"\n",
    ]
    run = b"".join(like * 2 + other for other in others) + like
    assert decode([like, run, like, run]) == by_the_standard((like + run) * 2)


def test_a_retry_of_thousands_of_digits_does_not_raise():
    decoder = SSEDecoder()
    decoder.feed(b"retry: " + b"9" * 5000 + b"\n\n")
    assert decoder.retry >= 10**17


def test_the_callers_buffer_may_be_reused():
    buffer, decoder = bytearray(b"data: one"), SSEDecoder()
    decoder.feed(memoryview(buffer))
    buffer[:] = b" and two\n\n"
    assert decode([buffer], decoder) == [("message", "one and two", "")]


def test_a_large_event_is_not_rescanned_at_every_read():
    # Rescanning would read two terabytes here, and run into the test's timeout.
    decoder, piece = SSEDecoder(), b"x" * 128
    decoder.feed(b"event: big\ndata: ")
    assert not any(decoder.feed(piece) for _ in range(180_000))
    assert decode([b"\n\n"], decoder) == [("big", "x" * 128 * 180_000, "")]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_an_event_at_the_limit_passes_and_one_byte_more_is_refused_by_name(size):
    limits = Limits(max_event_size=100)
    fits = b"data: " + b"x" * 93 + b"\n\n"
    assert len(decode(in_reads(b"\n" + fits * 3, size), SSEDecoder(limits))) == 3
    with pytest.raises(LimitExceeded, match="max_event_size"):
        decode(in_reads(b"data: x" + fits[6:], size), SSEDecoder(limits))


@pytest.mark.parametrize("piece", [b"x" * 40, b"data: x\n", b": comment\r\n"])
def test_an_event_that_never_ends_is_refused(piece):
    with pytest.raises(LimitExceeded, match="max_event_size"):
        decode([piece] * 20, SSEDecoder(Limits(max_event_size=100)))


def test_events_before_an_oversized_one_are_given_and_the_error_stays():
    decoder = SSEDecoder(Limits(max_event_size=20))
    assert decode([b"data: a\n\ndata: " + b"x" * 30 + b"\n\ndata: b\n\n"], decoder) == [
        ("message", "a", "")
    ]
    assert decoder.error.limit == "max_event_size"
    for _ in range(2):
        with pytest.raises(LimitExceeded):
            decoder.feed(b"data: c\n\n")


def test_importing_sse_loads_no_other_protocol():
    code = "import sys, jac_proto.sse; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "jac_proto.sse" in loaded.split()
    assert not {"h11", "wsproto", "jac_proto._transport.http", "jac_proto.session"} & set(
        loaded.split()
    )
