"""`on_extension` on every runtime and under ASGI, and the example that manages uploads."""

import runpy
import threading
from pathlib import Path

import pytest

from jac_bindings.models import echo
from jac_bindings.threads import serve
from jac_proto import ErrorMessage, FileDone, Limits, LocalProtocolError, TransferError, Unknown
from jac_proto.testing import replay
from tests.bindings.support import KEY, answer, talk

EXAMPLE = runpy.run_path(str(Path(__file__).parents[4] / "docs/examples/my_uploads.py"))
KEYS = {"ann": KEY, "bob": "the-key-of-bob"}


async def heard(session, count=1):
    found = []
    async for event in session.events():
        fetched = isinstance(event, FileDone) and not event.transfer.sending
        if fetched or isinstance(event, Unknown | ErrorMessage):
            found.append(event)
            if len(found) == count:
                return found


def pong(message, peer):
    peer.send_extension("pong", {"user": peer.user, "n": message.fields["n"]})


async def async_pong(message, peer):
    pong(message, peer)


@pytest.mark.parametrize("handler", [pong, async_pong])
async def test_a_handler_answers_in_order_and_its_failure_ends_nothing(
    rt, served, handler, tmp_path, caplog, request
):
    options = {"keys": KEYS, "caps": ["ping"], "on_extension": handler, "traces": tmp_path}
    if handler is async_pong and "threads-serve" in request.node.name:
        pytest.skip("threads take no async handler")
    async with served(echo, **options) as server, rt.connect(server.ws_url, api_key=KEY) as session:
        assert "ping" in session.ready.server_caps
        turn = session.ask("hi")
        for number in range(2, 30):
            session.send_extension("ping", {"n": number} if number < 29 else {})
        assert (await turn.result()).text == "hi"
        *pongs, error = await heard(session, 28)
        assert [each.fields for each in pongs] == [{"user": "ann", "n": n} for n in range(2, 29)]
        assert (error.code, error.message) == (4903, "the handler of 'ping' failed")
        assert await answer(session, "still here") == "still here"
    assert "KeyError" in caplog.text
    assert [replay(path.read_bytes()).difference for path in tmp_path.iterdir()] == [None]


def test_a_handler_that_cannot_run_is_refused_at_set_up():
    for options in {"on_extension": async_pong}, {"on_extension": "pong"}, {"caps": "ping"}:
        with pytest.raises(LocalProtocolError, match=next(iter(options))):
            serve(echo, keys=KEY, **options)


async def test_a_slow_handler_holds_up_no_turn_and_has_a_bounded_queue_that_outlives_the_client(rt):
    release, handled = threading.Event(), []

    def slow(message, peer):
        release.wait(20)
        handled.append(message.fields["n"])
        peer.send_extension("late", {})

    options = {"on_extension": slow, "limits": Limits(max_event_queue_size=3000)}
    async with rt.serve(echo, keys=KEY, **options) as server:
        async with rt.connect(server.ws_url, api_key=KEY) as session:
            for number in range(3):
                session.send_extension("work", {"n": number, "load": "x" * 1000})
            (error,) = await heard(session)
            assert error.code == 4904 and "max_event_queue_size" in error.message
            assert await answer(session, "hi") == "hi"
        release.set()
        await rt.until(lambda: handled == [0, 1])


async def test_a_large_answer_waits_for_its_reader(rt):
    server = {"on_extension": lambda message, peer: peer.send_extension("big", {"a": "a" * 5000})}
    async with talk(rt, server=server, limits=Limits(event_queue_size=1000), caps=["x"]) as session:
        session.send_extension("x", {})
        await rt.sleep(0.1)
        assert (await heard(session))[0].type == "big"


async def test_the_example_reaches_only_ones_own_files_and_frees_the_quota(rt, served, tmp_path):
    async def do(session, verb, name=""):
        session.send_extension(f"uploads.{verb}", {"name": name})
        return (await heard(session))[0]

    options = {"files": tmp_path / "stored", "limits": Limits(max_published_bytes=10)}
    async with (
        served(echo, keys=KEYS, on_extension=EXAMPLE["on_extension"], **options) as server,
        rt.connect(server.ws_url, api_key=KEY, files=tmp_path / "fetched") as ann,
        rt.connect(server.ws_url, api_key=KEYS["bob"]) as bob,
    ):
        await ann.send_file(b"a femur", "a.txt")
        assert (await do(bob, "list")).fields == {"sizes": {}}
        for name in "a.txt", "../ann/a.txt", str(tmp_path / "stored/ann/a.txt"), "..", ["a.txt"]:
            for verb in "fetch", "delete":
                assert (await do(bob, verb, name)).type == "uploads.missing"
        assert (await do(ann, "list")).fields == {"sizes": {"a.txt": 7}}
        assert (await do(ann, "fetch", "a.txt")).file.path.read_bytes() == b"a femur"
        with pytest.raises(TransferError, match="no_space"):
            await ann.send_file(b"a tooth", "b.txt")
        assert (await do(ann, "delete", "a.txt")).type == "uploads.deleted"
        assert (await ann.send_file(b"a femur", "a.txt")).file.name == "a.txt"
        assert (await do(ann, "list")).fields == {"sizes": {"a.txt": 7}}


def test_the_example_runs(capsys):
    EXAMPLE["main"]()
    assert capsys.readouterr().out.splitlines() == [
        "uploads.listed {'sizes': {'notes.txt': 7}}",
        "fetched notes.txt 7",
        "uploads.deleted {'name': 'notes.txt'}",
        "uploads.missing {'name': 'notes.txt'}",
    ]
