"""Access records, from both protocols, on every runtime and under ASGI."""

import contextlib
import json
import logging
import threading

import pytest
from websockets.sync.client import connect as websocket

from jac_bindings._driver.runtime.threads import ThreadsRuntime
from jac_bindings._driver.server import service
from jac_bindings.models import Upstream, echo
from jac_bindings.threads import connect
from jac_proto import AccessRecord, JacError, LocalProtocolError, TurnError, Usage
from jac_proto.model import runs
from jac_proto.responses import RetryPolicy
from tests.bindings.asgi_hosts import until
from tests.bindings.http_support import every_server, post
from tests.bindings.scripted import Scripted
from tests.bindings.server.test_keys import async_servers, pause, statuses
from tests.bindings.support import KEY, answer, talk
from tests.responses.support import completed, delta, streamed


@every_server
def test_each_turn_response_transfer_and_refusal_has_one_record(visit, tmp_path, caplog):
    records = []

    def client(port):
        url = f"ws://127.0.0.1:{port}"
        with connect(url, api_key="key-ann", model="m", files=tmp_path / "in") as session:
            session.send_file(b"hush", "hush.txt")
            session.ask("/send hush.txt").result()
        post(port, input="hush hush", model="m")
        post(port, input=1)
        with websocket(
            url + "/v1/responses", subprotocols=["bearer.key-bob", "responses"], proxy=None
        ) as socket:
            assert socket.subprotocol == "responses" and "key-bob" not in str(
                socket.response.headers
            )
            socket.send('{"type": "response.create", "input": "hush"}')
            while json.loads(socket.recv(30))["type"] != "response.completed":
                pass
            socket.send("hush")
            socket.recv(30)
        statuses(port, "hush-key")

    caplog.set_level(logging.INFO, "jac_proto")
    visit(client, echo, files=tmp_path / "up", on_record=records.append)
    seen = [(r.kind, r.user, r.outcome, r.model, r.input_tokens, r.size) for r in records]
    assert sorted(seen, key=str) == [
        ("download", "ann", "completed", None, 0, 4),
        ("refusal", "ann", "invalid_type", None, 0, 0),
        ("refusal", "bob", "invalid_json", None, 0, 0),
        *[("refusal", None, "invalid_api_key", None, 0, 0)] * 2,
        ("response", "ann", "completed", "echo", 2, 0),
        ("response", "bob", "completed", "echo", 1, 0),
        ("turn", "ann", "completed", "echo", 2, 0),
        ("upload", "ann", "completed", None, 0, 4),
    ]
    logged = [each for each in caplog.records if each.name == "jac_proto.access"]
    assert sorted(id(each.access) for each in logged) == sorted(map(id, records))
    text = repr(records) + "".join(each.message for each in logged)
    assert "hush" not in text and "key-" not in text


@async_servers
def test_an_async_callback_gets_every_record_in_order_before_the_server_has_closed(visit, caplog):
    models = []

    async def note(record):
        await pause(0.03)
        models.append(record.model)
        assert record.model != "2"

    def client(port):
        for name in "01234":
            post(port, input="a", model=name)

    visit(client, echo, on_record=note, model_name=list("01234"))
    assert models == list("01234") and caplog.text.count("on_record failed") == 1


async def test_a_callback_that_cannot_run_is_refused_at_set_up(rt):
    async def note(record): ...

    for callback in ["note", *[note] * rt.blocking]:
        with pytest.raises(LocalProtocolError, match="on_record"):
            rt.serve(echo, on_record=callback)


async def test_a_peers_text_cannot_forge_a_line(rt, caplog):
    caplog.set_level(logging.INFO, "jac_proto.access")
    forged = "m user=bob\nturn\u2028\x1b[2J"
    with Scripted(streamed(delta("hi"), completed(model=forged))) as behind:
        async with talk(rt, Upstream(behind.url, "m")) as session:
            await session.ask("hi").result()
    [line] = caplog.messages
    assert line.isprintable() and f" model={forged!r} " in line
    assert line.startswith("turn user=default outcome=completed ")


def test_a_callback_that_falls_far_behind_misses_refusals_first(monkeypatch, caplog):
    monkeypatch.setattr(runs, "_MAX_WAITING_RECORDS", 20)
    kinds, go_on = [], threading.Event()
    records = service.Records(lambda record: (kinds.append(record.kind), go_on.wait(30)))
    records.run_on(ThreadsRuntime())
    records.add(AccessRecord("upload", "ann", "completed"))
    until(lambda: kinds)
    for kind in ["refusal"] * 30 + ["turn"] * 30:
        records.add(AccessRecord(kind, "ann", "completed"))
    records.add(AccessRecord("response", "ann", "completed", output_tokens=1))
    go_on.set()
    until(lambda: kinds[21:] == ["response"])
    assert kinds.count("refusal") == 2 and caplog.text.count("will miss some") == 1


async def test_no_model_runs_while_its_callback_is_far_behind_and_no_tokens_are_missed(
    rt, monkeypatch
):
    def model(request):
        ran.append(request)
        yield Usage(1, 2)

    def blocking(record):
        go_on.wait(30)
        records.append(record)

    async def awaiting(record):
        await rt.until(go_on.is_set)
        records.append(record)

    monkeypatch.setattr(runs, "_MAX_WAITING_RECORDS", 6)
    ran, records, go_on = [], [], threading.Event()
    async with (
        rt.serve(model, keys=KEY, on_record=blocking if rt.blocking else awaiting) as server,
        rt.connect(server.ws_url, api_key=KEY) as session,
        rt.Responses(server.url, api_key=KEY, retry=RetryPolicy(retries=0)) as client,
    ):
        for _ in range(10):
            with contextlib.suppress(TurnError):
                await answer(session, "hi")
        with pytest.raises(JacError, match="behind with its records"):
            await client.create(input="hi")
        assert 3 <= len(ran) <= 4
        go_on.set()
        await rt.until(lambda: len(records) >= 6)
        await answer(session, "hi")
    assert sum(record.output_tokens for record in records) == 2 * len(ran)
