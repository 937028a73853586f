"""The trace format, and what a recorder puts into it and leaves out."""

import base64
import io
import json
from pathlib import Path

import cbor2
import pytest

from jac_proto import (
    Limits,
    LocalProtocolError,
    Memo,
    Recorder,
    ServerSession,
    Thinking,
    ToolCall,
    TraceError,
    TraceReader,
)
from jac_proto.session.trace import KINDS, encode_record
from jac_proto.testing import replay
from tests.traces import DATA, ROLES, Recorded, full_session, messages, opening, records

VERSION_1 = Path(__file__).with_name("version-1.jactrace")
VERSION_2 = Path(__file__).with_name("version-2.jactrace")
SECRET = "c2VjcmV0IGJ5dGVz"


@pytest.fixture(scope="module")
def pair():
    return full_session()


def heard(*said, files=False, **options):
    """The trace of a server that is told these things."""
    written = []
    session = ServerSession(0, trace=Recorder(written.append, files=files), **options)
    for message in ('{"type":"session.declare"}', *said):
        session.receive_message(message, 1)
        session.run_jobs(1)
        session.messages_to_send()
    return b"".join(written)


def test_a_trace_is_a_cbor_sequence_with_one_item_for_each_write(pair):
    items = [cbor2.loads(record) for record in pair.written["client"]]
    assert items[0][0::2] == ["jac-trace", 2] and items[0][3]["role"] == "client"
    assert [item[:2] for item in items] == [[r.kind, r.time] for r in records(pair.trace("client"))]


def test_a_trace_of_version_1_still_opens():
    """Never record this file again: it stands for the traces that users have kept."""
    trace = VERSION_1.read_bytes()
    assert {record.kind for record in records(trace)} >= {
        *("jac-trace", "in", "out", "timer", "transport", "closed", "send", "cancel", "hold"),
        *("end", "text", "thinking", "yield", "finish", "fail", "file", "stop", "job", "result"),
    }
    assert [r.fields["setup"]["role"] for r in records(trace, "jac-trace")] == [*ROLES]
    assert '{"type":"user.message","content":"三叠纪"}' in messages(trace, "in")
    assert {"id": 1, "offset": 0, "size": 5, "data": b"bones"} in messages(trace, "out")


def test_a_trace_of_version_2_still_opens():
    """Never record this file again either."""
    trace = VERSION_2.read_bytes()
    kinds = {record.kind for record in records(trace)}
    assert kinds >= {"drop", "open", "listen", "resume", "no_session", "shut_down"}
    assert {record.fields["version"] for record in records(trace, "jac-trace")} == {2}
    assert '{"type":"session.compact"}' in messages(trace, "in")
    assert (replay(trace).sessions, replay(trace).difference) == (4, None)


def test_a_lone_surrogate_among_a_sessions_settings_is_kept():
    assert records(heard(user="\ud83e"))[0].fields["setup"]["user"] == "\ud83e"


def test_each_end_hears_what_the_other_says(pair):
    said, got = messages(pair.trace("server"), "out"), messages(pair.trace("client"), "in")
    assert said[-8:] == got[-8:]


@pytest.mark.parametrize("role", ROLES)
def test_a_token_becomes_the_same_alias_wherever_it_stands(pair, role):
    trace = pair.trace(role)
    assert pair.source.token.encode() not in trace
    texts = [m for kind in ("in", "out") for m in messages(trace, kind) if isinstance(m, str)]
    tokens = [json.loads(text)["meta"]["resume"]["token"] for text in texts if '"resume"' in text]
    assert sorted(tokens) == ["token-1"] * 3 + ["token-2"]


@pytest.mark.parametrize("text_data", [False, True])
@pytest.mark.parametrize("files", [False, True])
def test_file_bytes_are_there_only_when_asked_for(files, text_data):
    pair = full_session(files=files, both={"text_data": text_data})
    for role in ROLES:
        assert (DATA[:30] in pair.trace(role)) == files
        assert base64.b64encode(DATA[:30]) not in pair.trace(role)
        assert replay(pair.trace(role)).difference is None


@pytest.mark.parametrize("files", [False, True])
@pytest.mark.parametrize(
    "message, is_token",
    [
        ('{"type":"file.offer","meta":{"resume":{"token":"%s"}}}', True),
        ('{"type":"file.cancel","transfer_id":1,"meta":{"resume":{"token":"%s"}}}', True),
        ('{"type":"file.new", "token" : "%s"}', True),
        ('{"type":"file.accept","meta":{"resume":{"token":"%s', True),
        ('{"type":"file.data","data":"%s"}', False),
        ('{"type":"file.data","transfer_id":1,"offset":0,"data":"%s\\n!"}', False),
        (b"%b", False),
    ],
)
def test_a_message_that_cannot_be_read_gives_nothing_away(message, is_token, files):
    trace = heard(message % (SECRET if isinstance(message, str) else SECRET.encode()), files=files)
    assert (SECRET.encode() in trace) == (files and not is_token)
    assert replay(trace).difference is None


def test_a_message_over_the_limit_gives_nothing_away():
    offer = {"type": "file.offer", "name": "x" * 300, "meta": {"resume": {"token": SECRET}}}
    trace = heard(json.dumps(offer), limits=Limits(max_message_size=300))
    assert SECRET.encode() not in trace
    assert records(trace, "closed")[0].fields["code"] == 4904


@pytest.mark.parametrize("key", ["jac-0123456789", 'jac-"01234\\56789'])
def test_a_key_that_a_message_quotes_is_starred_out(key):
    pair = Recorded(secret=key)
    assert pair.ask(f"is {key} valid?").text == f"is {key} valid?"
    for role in ROLES:
        assert b"56789" not in pair.trace(role) and b"* valid?" in pair.trace(role)


def test_a_short_key_is_starred_out_only_as_a_word_of_a_text():
    pair = Recorded(secret="in")
    pair.ask("come in, winter")
    for role in ROLES:
        assert b"come **, winter" in pair.trace(role) and b"in, " not in pair.trace(role)
        assert replay(pair.trace(role)).difference is None


def test_a_servers_key_check_tells_the_recorder_what_to_hide():
    written = []
    recorder = Recorder(written.append)
    assert recorder.hiding({SECRET: "ann"}.get)(SECRET) == "ann"
    ServerSession(0, trace=recorder).end(0, SECRET)
    assert records(b"".join(written), "end")[0].fields["reason"] == "*" * len(SECRET)


def test_a_lone_surrogate_is_kept():
    pair = Recorded()
    pair.ask("half \ud83e")
    assert records(pair.trace("server"), "text")[0].fields["pieces"] == ["half \ud83e"]
    assert replay(pair.trace("server")).difference is None


def test_an_output_that_the_session_refuses_or_ignores_is_left_out():
    written = []
    session = ServerSession(0, trace=Recorder(written.append))
    session.receive_messages(
        ['{"type":"session.declare"}', '{"type":"user.message","content":""}'], 0
    )
    reply = session.events()[-1].reply
    for output in (ToolCall("a", []), ToolCall("a", {"b": {1j}}), 5):
        with pytest.raises(LocalProtocolError):
            reply.add(output, 0)
    reply.add(Thinking(""), 0)
    reply.add(Memo({"a": 1}), 0)
    [record] = records(b"".join(written))[2:]
    assert record.fields == {"type": "Memo", "value": '{"data":{"a":1}}'}


def test_a_trace_cut_anywhere_reads_up_to_its_last_whole_record():
    written = Recorded().written["client"]
    trace, ends = b"".join(written), [len(b"".join(written[: n + 1])) for n in range(len(written))]
    for size in range(1, len(trace) + 1):
        reader = TraceReader(trace[:size])
        assert len(list(reader)) == sum(end <= size for end in ends)
        assert reader.cut_short == (size not in ends)


def test_a_stream_that_cannot_seek_is_read_too(pair):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    assert records(Pipe(pair.trace("client"))) == records(pair.trace("client"))


@pytest.mark.parametrize(
    "data, why",
    [
        (b"", "the trace is empty"),
        (b"{", "not a jac-proto trace"),
        (b'{"type":"session.declare"}', "not a jac-proto trace"),
        (cbor2.dumps(["other", 0, 1]), "not a jac-proto trace"),
        (opening(version=3), "newer version 3, and this jac-proto reads 2"),
        (cbor2.dumps(["jac-trace", None, 7, "of", "another", "shape"]), "newer version 7"),
        (opening(version=0), "damaged at record 1"),
        (opening(role="spy"), "damaged at record 1"),
    ],
)
def test_what_is_no_trace_of_ours_is_named(data, why):
    with pytest.raises(TraceError, match=why):
        records(data)


@pytest.mark.parametrize(
    "damage",
    [
        b"\0",
        b"\xff",
        encode_record("novel", 0),
        encode_record("timer", 0, "extra"),
        encode_record("timer", float("nan")),
        encode_record("in", 0, [5]),
        encode_record("in", 0, [{"id": 1, "offset": -1, "size": 0}]),
        encode_record("fail", 0, b"\xff"),
        cbor2.dumps(["timer", cbor2.CBORTag(35, "a*")]),
        b"\x81" * 1000,
    ],
)
def test_damage_is_reported_after_the_records_before_it(damage):
    reader = iter(TraceReader(opening() + damage))
    assert next(reader).kind == "jac-trace"
    with pytest.raises(TraceError, match="damaged at record 2"):
        next(reader)


@pytest.mark.parametrize("head", [b"\x5b", b"\x7b", b"\x9b"])
def test_a_length_that_lies_is_only_a_trace_cut_short(head, tmp_path):
    (path := tmp_path / "t").write_bytes(opening() + head + (2**60).to_bytes(8, "big"))
    with path.open("rb") as file:
        reader = TraceReader(file)
        assert len(list(reader)) == 1 and reader.cut_short


def test_the_manual_names_every_kind_of_record():
    manual = (Path(__file__).parents[2] / "docs" / "traces.md").read_text("utf-8")
    assert [kind for kind in KINDS if f"`{kind}`" not in manual] == []
