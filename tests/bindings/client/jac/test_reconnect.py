"""A session outlives its connection, over real sockets and through a relay that fails."""

import contextlib
import gc
import logging
import socket
import ssl
import threading
import time
from random import Random

import pytest
import trustme

from benchmarks.relay import Relay
from jac_bindings.models import echo
from jac_proto import (
    AssistantChunk,
    ConnectionLost,
    HandshakeError,
    Limits,
    LocalProtocolError,
    MemoryInbox,
    Reconnected,
    SendFile,
    TurnError,
)
from jac_proto.limits import KIB
from tests.bindings.asgi_hosts import skip_unless_it_ends_connections, until
from tests.bindings.scripted import Scripted, then_close
from tests.bindings.support import KEY, Endless, answer, settled, silence

DATA = Random(0).randbytes(512 * KIB)
WORDS = [f"{number} " for number in range(300)]
CUTS = {
    "loud": Relay.cut,
    "one-sided": lambda relay: relay.cut(tell_server=False),
    "silent": silence,
}
PROBING = Limits(probe_timeout=0.3)


class Route:
    """A relay whose address stays the same while the servers behind it come and go."""

    def __init__(self, rt, relay):
        self.rt, self.relay = rt, relay
        self.url = f"ws://127.0.0.1:{relay.port}"
        self.dials = 0

    @contextlib.asynccontextmanager
    async def to(self, serve, model=echo, **options):
        async with serve(model, **{"keys": KEY, **options}) as server:
            self.relay.target = server.port
            yield server

    def connect(self, **options):
        return self.rt.connect(self.url, **{"api_key": self._key, **options})

    async def cut(self, session):
        """Cuts the link, and waits until the session has noticed."""
        self.relay.cut()
        await self.rt.until(lambda: session._client.session.detached)

    def _key(self):
        self.dials += 1
        return KEY


@pytest.fixture
def route(rt):
    with Relay(None) as relay:
        yield Route(rt, relay)


def refusal(status):
    return then_close(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)


def recall(request):
    yield "|".join(item.text for item in request.conversation)


async def next_reconnect(session):
    async for event in session.events():
        if isinstance(event, Reconnected):
            return event


# Nothing is lost, and nothing runs twice


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
async def test_an_answer_and_a_tool_round_survive_cuts(rt, served, route, cut):
    runs, paid, begun = [], [], threading.Event()

    def model(request):
        runs.append(request.session_id)
        if len(runs) == 1:
            yield from echo(request)
        else:
            yield from WORDS[:100]
            begun.wait(20)
            cut(route.relay)
            yield from WORDS[100:]

    def pay():
        paid.append(cut(route.relay))

    chunks = []
    async with route.to(served, model), route.connect(tools=[pay], limits=PROBING) as session:
        async for event in session.ask("/call pay"):
            if isinstance(event, AssistantChunk) and event.content:
                chunks.append(event.content)
                begun.set()
        assert [await next_reconnect(session) for _ in "12"] == [Reconnected(resumed=True)] * 2
        assert runs == [session.ready.session_id] * 2
    assert ("".join(chunks), len(paid)) == ("".join(WORDS), 1)


@pytest.mark.parametrize("cut", ["loud", "silent"])
async def test_transfers_both_ways_survive_cuts(rt, served, route, monkeypatch, cut):
    there, here, offers, relay = MemoryInbox(), MemoryInbox(), [], route.relay

    def model(request):
        yield SendFile(DATA, "down.bin")

    def accept(offer):
        offers.append(offer.name)
        return True

    async with (
        route.to(served, model, files=there, accept_file=accept),
        route.connect(files=here, accept_file=accept, limits=PROBING) as session,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(relay, "cut", lambda tell_server=True: CUTS[cut](relay))
            relay.cut_after(len(DATA) // 2, "up")
            await session.send_file(DATA, "up.bin")
            relay.cut_after(len(DATA) // 2, "down")
            await answer(session, "send")
    assert [file.data for file in there.files + here.files] == [DATA, DATA]
    assert offers == ["up.bin", "down.bin"] and route.dials >= 3


async def test_an_answer_survives_a_cut_under_tls(rt, route, tls):
    route.url, text = route.url.replace("ws:", "wss:"), "".join(WORDS) * 10
    async with route.to(rt.serve, ssl=tls[0]), route.connect(ssl=tls[1]) as session:
        route.relay.cut_after(5000, "down", tell_server=False)
        assert await answer(session, text) == text
        assert await next_reconnect(session) == Reconnected(resumed=True)


async def test_a_model_pauses_while_its_client_is_away_and_then_goes_on(rt, served, route):
    model = Endless("x" * 10_000)
    async with route.to(served, model) as server, route.connect() as session:
        route.relay.target = 0
        route.relay.cut_after(1000, "down")
        turn = session.ask("go")
        paused_at = await settled(rt, lambda: model.count)
        assert paused_at < 1000
        route.relay.target = server.port
        async for _ in turn:
            if model.count > paused_at + 300:
                turn.cancel()
        assert await answer(session, "more") == "more"


async def test_upload_resumes_its_session(rt, served, route):
    offers = []
    inbox, accept = MemoryInbox(), lambda offer: not offers.append(offer.name)
    async with route.to(served, files=inbox, accept_file=accept):
        route.relay.cut_after(len(DATA) // 2, "up")
        [file] = await rt.upload(route.url, [SendFile(DATA, "a.bin")], api_key=route._key)
    assert (file.size, inbox.files[0].data, offers, route.dials) == (len(DATA), DATA, ["a.bin"], 2)


# When a session dials


async def test_an_idle_session_dials_only_when_it_is_used(rt, route):
    async with route.to(rt.serve), route.connect() as session:
        await route.cut(session)
        await rt.sleep(0.2)
        assert (route.dials, session.closed) == (1, False)
        assert await answer(session, "hello") == "hello"
        assert route.dials == 2


async def test_reading_events_is_a_use(rt, route):
    async with route.to(rt.serve), route.connect() as session:
        await route.cut(session)
        assert await next_reconnect(session) == Reconnected(resumed=True)


async def test_without_reconnect_a_cut_ends_the_session_and_its_model(rt, served, route):
    async with route.to(served, model := Endless()), route.connect(reconnect=False) as session:
        route.relay.cut_after(1000, "down")
        with pytest.raises(ConnectionLost):
            await answer(session, "go")
        await rt.until(model.stopped.is_set)
    assert route.dials == 1


async def test_the_key_function_gives_the_key_for_each_connection(rt, route):
    keys = iter(["first", OSError("the vault is away too"), "second"])

    def key():
        if isinstance(value := next(keys), OSError):
            raise value
        return value

    async with (
        route.to(rt.serve, keys={"ann": ["first", "second"]}) as server,
        route.connect(api_key=key) as session,
    ):
        await route.cut(session)
        assert await next_reconnect(session) == Reconnected(resumed=True)
        server.replace_keys({"ann": "second"})
        assert await answer(session, "still here") == "still here"


# When the server has lost the session


async def test_after_a_restart_the_session_goes_on_from_its_history(rt, served, route, request):
    skip_unless_it_ends_connections(request.node.callspec.params["served"])
    async with contextlib.AsyncExitStack() as stack:
        async with route.to(served, recall):
            session = await stack.enter_async_context(route.connect())
            assert await answer(session, "one") == "one"
            before = session.ready.session_id
        async with route.to(served, recall):
            assert await answer(session, "two") == "one|one|two"
            assert await next_reconnect(session) == Reconnected(resumed=False)
            assert session.ready.session_id != before
            await session.close()


async def test_a_turn_that_another_server_does_not_know_fails_with_what_had_come(rt, route):
    async with (
        rt.serve(echo, keys=KEY) as other,
        route.to(rt.serve, model := Endless()),
        route.connect() as session,
    ):
        route.relay.target = other.port
        route.relay.cut_after(2000, "down")
        with pytest.raises(TurnError) as caught:
            await answer(session, "go")
        assert caught.value.code == "session_lost"
        assert session.history["items"][-1]["content"].startswith(model.piece)
        assert await answer(session, "next") == "next"


async def test_a_goodbye_lets_the_turn_finish_and_the_next_goes_to_another_server(rt, route):
    started = threading.Event()

    def model(request):
        started.set()
        until(lambda: server._listener.fileno() == -1)
        yield "last words"

    async def close():
        await rt.until(started.is_set)
        await server.close()

    async with (
        rt.serve(recall, keys=KEY) as other,
        route.to(rt.serve, model) as server,
        route.connect() as session,
    ):
        route.relay.target = other.port
        assert (await rt.gather(lambda: answer(session, "one"), close))[0] == "last words"
        assert await answer(session, "two") == "one|last words|two"
        assert await next_reconnect(session) == Reconnected(resumed=False)


async def test_a_session_whose_client_stays_away_lapses(rt, served, route):
    limits = Limits(detached_lifetime=0.1)
    async with route.to(served, model := Endless(), limits=limits), route.connect() as session:
        turn = session.ask("go")
        await rt.until(lambda: model.count)
        session.abort()
        await rt.until(model.stopped.is_set)
        with pytest.raises(ConnectionLost, match="aborted"):
            await turn.result()
    assert route.dials == 1


async def test_a_shutdown_does_not_wait_for_a_detached_session(rt, served, route):
    model, limits = Endless(), Limits(close_timeout=60)
    async with route.to(served, model, limits=limits), route.connect() as session:
        turn = session.ask("go")
        await rt.until(lambda: model.count)
        session.abort()
        await settled(rt, lambda: model.count)
        started = time.monotonic()
    await rt.until(model.stopped.is_set)
    assert turn and time.monotonic() - started < 20


# When reconnecting fails


@pytest.mark.parametrize("status", [401, 403])
async def test_a_refused_key_or_origin_raises_at_once(rt, route, status):
    async with route.to(rt.serve), route.connect() as session:
        with Scripted(refusal(status)) as other:
            route.relay.target = other.port
            await route.cut(session)
            with pytest.raises(HandshakeError) as caught:
                await answer(session, "hello")
        assert (caught.value.status, route.dials, session.closed) == (status, 2, True)


async def test_a_bad_certificate_raises_at_once(rt, route, tls):
    stranger = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(stranger)
    route.url = route.url.replace("ws:", "wss:")
    async with route.to(rt.serve, ssl=tls[0]) as server, route.connect(ssl=tls[1]) as session:
        (server._value if rt.blocking else server).ssl = stranger
        await route.cut(session)
        with pytest.raises(HandshakeError, match="certificate"):
            await answer(session, "hello")
    assert route.dials == 2


async def test_a_hang_up_and_a_5xx_are_tried_again(rt, route):
    def recover(sock, request):
        route.relay.target = server.port
        refusal(502)(sock, request)

    async with route.to(rt.serve) as server, route.connect() as session:
        with Scripted(then_close(b""), recover) as other:
            route.relay.target = other.port
            await route.cut(session)
            assert await answer(session, "hello") == "hello"
        assert (await next_reconnect(session), route.dials) == (Reconnected(resumed=True), 4)


async def test_a_refused_connection_is_tried_again_until_reconnect_timeout(rt):
    async with rt.serve(echo, keys=KEY) as server:
        with contextlib.ExitStack() as stack:
            route = Route(rt, stack.enter_context(Relay(server.port)))
            session = route.connect(limits=Limits(reconnect_timeout=1))
            await session.open()
            # On Windows the relay ends only once its peers have closed, so their loop must run.
            await rt.in_thread(stack.close)
        with pytest.raises(ConnectionLost, match=r"reconnect_timeout.*cannot connect"):
            await answer(session, "hello")
        await session.close()
    assert route.dials > 2


async def test_a_revoked_key_ends_its_detached_session_and_cannot_resume(rt, route):
    async with route.to(rt.serve, model := Endless()) as server, route.connect() as session:
        route.relay.target = 0
        route.relay.cut_after(1000, "down")
        turn = session.ask("go")
        await settled(rt, lambda: model.count)
        server.replace_keys("another")
        await rt.until(model.stopped.is_set)
        route.relay.target = server.port
        with pytest.raises(HandshakeError) as caught:
            await turn.result()
    assert caught.value.status == 401


async def test_another_user_cannot_resume_the_session(rt, served, route):
    keys = iter(["ann's", "bob's", "bob's"])
    async with (
        route.to(served, keys={"ann": "ann's", "bob": "bob's"}),
        route.connect(api_key=lambda: next(keys)) as session,
    ):
        await route.cut(session)
        assert await next_reconnect(session) == Reconnected(resumed=False)


# Closing


@pytest.mark.parametrize("end", ["close", "abort"])
@pytest.mark.parametrize("stage", ["idle", "key", "tls", "upgrade"])
async def test_closing_neither_dials_nor_waits(rt, route, tls, stage, end):
    release, limits = threading.Event(), Limits(close_timeout=60, connect_timeout=60)

    def key():
        if route._key() and route.dials > 1 and stage == "key":
            release.wait(60)
        return KEY

    server_tls, client_tls = tls if stage == "tls" else (None, None)
    route.url = route.url.replace("ws:", "wss:") if client_tls else route.url
    async with route.to(rt.serve, ssl=server_tls):
        with socket.create_server(("127.0.0.1", 0)) as mute:
            async with route.connect(api_key=key, ssl=client_tls, limits=limits) as session:
                route.relay.target = mute.getsockname()[1]
                await route.cut(session)
                if stage != "idle":
                    sent, turn = route.relay.carried["up"], session.ask("hello")
                    await rt.until(lambda: route.dials == 2)
                    await rt.until(lambda: stage == "key" or route.relay.carried["up"] > sent)
                started = time.monotonic()
                if end == "abort":
                    session.abort()
                    await rt.until(lambda: session.closed)
            release.set()
            assert time.monotonic() - started < 20
            if stage != "idle":
                with pytest.raises((ConnectionLost, LocalProtocolError, TurnError)):
                    await turn.result()
    assert route.dials == (1 if stage == "idle" else 2)


async def test_closing_does_not_wait_for_a_link_that_has_been_given_up(rt, route):
    limits = Limits(close_timeout=60, probe_timeout=0.1)
    async with route.to(rt.serve):
        async with route.connect(limits=limits) as session:
            route.relay.target = 0
            silence(route.relay)
            turn = session.ask("hello")
            await rt.until(lambda: route.dials > 1)
            started = time.monotonic()
        assert turn and time.monotonic() - started < 20
        route.relay.cut()


async def test_a_detached_session_that_is_dropped_stops_dialling(rt, route):
    async with route.to(rt.serve):
        await (session := route.connect()).open()
        route.relay.target = 0
        await route.cut(session)
        session.send_extension("app.note", {})
        await rt.until(lambda: route.dials > 1)
        client = session._client
        with pytest.warns(ResourceWarning):
            del session
            gc.collect()
        await rt.until(lambda: client.session.closed)
        await client.rt.join(time.monotonic() + 20)


# What a server holds


async def test_a_detached_session_does_not_keep_its_client_out_of_a_full_server(rt, route):
    limits = Limits(max_connections=1)
    async with route.to(rt.serve, limits=limits), route.connect() as session:
        for _ in range(2):
            await route.cut(session)
            assert await next_reconnect(session) == Reconnected(resumed=True)
        with pytest.raises(HandshakeError, match="max_connections"):
            await route.connect().open()


async def test_a_detached_session_counts_in_the_budget_until_it_ends(rt, route):
    async with route.to(rt.serve) as server:
        held = server.service.budget.held
        async with route.connect() as session:
            connected = held()
            for cut in CUTS["loud"], CUTS["one-sided"]:
                cut(route.relay)
                await next_reconnect(session)
                assert held() == connected > 0
            await route.cut(session)
            await rt.until(lambda: not server._lobby.clients)
            assert held() == connected
            await answer(session, "hello")
        await rt.until(lambda: not (held() or server.service.sessions.owners()))


async def test_the_resume_token_is_in_no_log_trace_or_error(rt, served, route, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "jac_proto")
    options = {"trace": tmp_path / "client.jactrace"}
    async with route.to(served, traces=tmp_path / "first"), route.connect(**options) as session:
        tokens = [session.ready.resume_token]
        await route.cut(session)
        await answer(session, "resumed")
        async with route.to(served, traces=tmp_path / "second"):
            await route.cut(session)
            await answer(session, "restored")
            tokens.append(session.ready.resume_token)
            with Scripted(refusal(401)) as other:
                route.relay.target = other.port
                await route.cut(session)
                with pytest.raises(HandshakeError) as caught:
                    await answer(session, "lost")
    traces = [path.read_bytes() for path in tmp_path.rglob("*.jactrace")]
    assert len(traces) == 5 and "connecting again" in caplog.text
    shown = f"{caplog.text} {caught.value!r} {session!r} {session.ready!r} {traces}"
    assert all(token and token not in shown for token in tokens)
