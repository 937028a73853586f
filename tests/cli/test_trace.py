"""`jac-proto trace`, and `--trace` on the other commands."""

import base64
import json
import re

import pytest

from jac_bindings.cli import main
from jac_bindings.cli.terminal import printable
from jac_proto.session.trace import encode_record
from tests.bindings.asgi_hosts import until
from tests.commands import command, serving
from tests.traces import DATA, full_session, opening, records

HOSTILE = "\x1b]0;x\x07\x9b2J\u202e\r\nclient->>server: y; %%{init: {}}%% <b>#35;</b> $$x$$ \ud83e"


@pytest.fixture(scope="module")
def pair():
    return full_session(files=True)


@pytest.fixture
def run(tmp_path, capsys):
    """Runs `jac-proto trace` on a file with these bytes."""

    def run(data, action, *options):
        (path := tmp_path / "t.jactrace").write_bytes(data)
        return main(["trace", action, str(path), *options]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("role", ["client", "server"])
def test_a_timeline_has_a_line_for_each_message(run, pair, role):
    status, out, err = run(pair.trace(role), "show")
    lines = [line[18:] for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert out.startswith(f"     1     0.000        opened, as seen by the {role}\n")
    assert 'C->S  user.message content="count them" attachments=[1]' in lines
    assert 'S->C  tool.call name="dig" arguments={"era": "三叠纪"} call_id="call_1"' in lines
    assert 'S->C  assistant.chunk content="fossils"' in lines
    assert "C->S  file.data transfer_id=1 offset=0 size=1400" in lines
    assert lines[-2:] == ["C->S  session.end", "      closed with 1000"]


def test_a_timeline_shows_drops_and_how_the_session_went_on(run):
    request = '{"type":"session.resume","resume_token":"","received":7,"attempt":1}'
    notes = [
        ("drop", "the link is down"),
        ("listen", True),
        ("open",),
        ("resume", request),
        ("drop", None),
        ("no_session",),
        ("shut_down", False),
    ]
    trace = opening() + b"".join(encode_record(kind, 1, *fields) for kind, *fields in notes)
    assert [line[18:] for line in run(trace, "show")[1].splitlines()[1:]] == [
        "      no connection: the link is down",
        "      connected again",
        "C->S  session.resume received=7 attempt=1",
        "      no connection",
        "      no such session to resume",
        "      the server is shutting down",
    ]
    diagram = run(trace, "show", "--format", "mermaid")[1]
    assert "    Note over client,server: connected again\n" in diagram


def test_json_lines_hold_every_record_whole(run, pair):
    trace = pair.trace("client")
    lines = [json.loads(line) for line in run(trace, "show", "--format", "jsonl")[1].splitlines()]
    assert [(r["number"], r["kind"], r["time"]) for r in lines] == [
        (r.number, r.kind, r.time) for r in records(trace)
    ]
    sent = [m for r in lines if r["kind"] == "out" for m in r["messages"] if isinstance(m, dict)]
    assert base64.b64decode(sent[0]["data"]) == DATA[:1400]


def test_a_diagram_folds_what_streams(run, pair):
    lines = run(pair.trace("server"), "show", "--format", "mermaid")[1].splitlines()
    assert lines[0] == "sequenceDiagram"
    assert "    server->>client: assistant.chunk x2" in lines
    assert "    client->>server: tool.output call_id=#34;call_1#34; output=3" in lines
    assert any(re.fullmatch(r" +client->>server: file.data x\d+, [\d,]+ bytes", s) for s in lines)


@pytest.mark.parametrize("form", ["timeline", "jsonl", "mermaid"])
def test_a_peers_text_is_neither_an_escape_nor_syntax(run, form):
    said = [HOSTILE, json.dumps({"type": HOSTILE}), json.dumps({"type": "", HOSTILE: HOSTILE})]
    said += [json.dumps({"type": HOSTILE[n:]}) for n in (30, 50)] + ['{"type":""}', {"size": 3}]
    trace = opening() + encode_record("in", 1, said) + encode_record("closed", 1, 1, HOSTILE)
    status, out, _ = run(trace, "show", "--format", form)
    assert status == 0 and printable(out) == out
    assert len(out.splitlines()) == {"timeline": 9, "jsonl": 3, "mermaid": 12}[form]
    if form == "mermaid":
        for line in out.splitlines()[3:]:
            assert not set(re.sub(r"#\d+;", "", line.partition(": ")[2])) & set('#;:%<>{}$"`&\\')


def test_replay_counts_what_it_has_compared(run, pair):
    out = f"no difference in {len(pair.written['server']):,} records of 2 sessions\n"
    assert run(pair.trace("server"), "replay") == (0, out, "")


def test_replay_shows_the_place_where_long_messages_part(run):
    declare = json.dumps({"type": "session.declare", "model": "a" * 999 + "\x9bb" + "c" * 999})
    trace = opening("client", declare=declare)
    status, out, _ = run(trace + encode_record("out", 0, ['{"type":"x","y":"\x1b"}'], 1), "replay")
    assert status == 1 and printable(out) == out
    assert out.startswith('first difference at record 2\n  trace:  {"type":"x","y":"\\x1b"}\n')
    said = '{"type":"session.declare","version":"1.1","model":"' + "a" * 999 + "z"
    out = run(trace + encode_record("out", 0, [said], 1), "replay")[1]
    assert out.splitlines()[1:] == [
        f"  trace:  …{'a' * 100}z",
        f"  engine: …{'a' * 100}\\x9bb{'c' * 198}…",
    ]


@pytest.mark.parametrize("action", ["show", "replay"])
def test_a_trace_cut_short_is_read_with_a_warning(run, pair, action):
    status, out, err = run(pair.trace("client")[:-1], action)
    assert status == 0 and out and "cut short" in err


@pytest.mark.parametrize("words", [["show"], ["show", "--format", "mermaid"], ["replay"]])
@pytest.mark.parametrize(
    "data, why",
    [(b"", "is empty"), (b"hello", "not a jac-proto trace"), (opening(version=3), "newer version")],
)
def test_a_file_that_we_cannot_read_is_named(run, words, data, why):
    status, out, err = run(data, *words)
    assert (status, out) == (1, "") and re.fullmatch(f"jac-proto: .*t.jactrace: .*{why}.*\n", err)


@pytest.mark.parametrize(
    "words",
    [
        "trace",
        "ask http://127.0.0.1:1 hi --trace t",
        "ask ws://127.0.0.1:1 hi --trace-files",
        "serve --trace-files",
    ],
)
def test_wrong_usage(words):
    assert main(words.split()) == 2


def test_each_command_records_and_a_killed_server_leaves_its_traces(tmp_path):
    (tmp_path / "a.txt").write_text("old bones")
    with serving("--files", tmp_path / "store", "--trace", tmp_path / "traces") as server:
        url = server.ws_url
        assert command("ask", url, "hello", "--trace", "ask", cwd=tmp_path).status == 0
        words = "send", url, "a.txt", "--trace", "send", "--trace-files"
        assert command(*words, cwd=tmp_path).status == 0
        again = command(*words, cwd=tmp_path)
        served = list((tmp_path / "traces").iterdir())
        until(lambda: all(b"session.end" in path.read_bytes() for path in served))
        server.process.kill()
    assert again.status == 1 and again.err.endswith("a trace never overwrites a file\n")
    paths = [tmp_path / "ask", tmp_path / "send", *served]
    assert [b"old bones" in path.read_bytes() for path in paths] == [False, True, False, False]
    assert [main(["trace", "replay", str(path)]) for path in paths] == [0] * 4
    assert 'content="hello"' in command("trace", "show", "-", stdin=paths[0].read_bytes()).out
